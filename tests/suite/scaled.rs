//! The scaled codecs against a plain reference, and what the default one promises.

use burn::prelude::*;
use burn_compress::{CompressedOptimizerConfig, Compression, Method, run_threads};

use crate::sums::{sums, uneven};
use crate::support::{Real, adam, for_each_float, random, tensor, values};

on_every_backend!(
    tensors_match_the_plain_reference,
    a_value_with_no_gradient_stays_as_it_is_by_default,
    extreme_values_stay_finite,
);

fn scaled(bits: u32) -> Compression {
    Compression::scaled(bits).unwrap()
}

/// What arrives of `values + residual`, in rows of `width`. The rest stays in `residual`.
fn send<T: Real>(values: &[T], residual: &mut [T], width: usize, bits: u32) -> Vec<T> {
    let wanted = Vec::from_iter(values.iter().zip(&*residual).map(|(&a, &b)| (a + b).wide()));
    let (top, lean) = (
        f64::from((1 << (bits - 1)) - 1),
        if bits == 2 { 1.0625 } else { 1.0 },
    );
    let mut arrived = Vec::new();
    for band in wanted.chunks(32 * width) {
        let mut scales = Vec::new();
        for row in band.chunks(width) {
            for (tile, part) in row.chunks(256).enumerate() {
                let sum: f64 = part.iter().map(|value| value.abs()).sum();
                let mean = sum / (width - 256 * tile).min(256) as f64;
                scales.extend(part.iter().map(|_| half::bf16::from_f64(mean).to_f64()));
            }
        }
        let factor_of = |column: usize| {
            let units = band.iter().zip(&scales).skip(column).step_by(width);
            let factor = units.fold(1e-300, |most, (value, scale)| {
                (value / scale).abs().max(most)
            }) / top;
            let step = (factor.log2().floor() - 3.0).exp2();
            (factor / step).round() * step
        };
        let factors = Vec::from_iter((0..width).map(factor_of));
        for (index, (value, scale)) in band.iter().zip(&scales).enumerate() {
            let step = scale * factors[index % width];
            arrived.push(T::of(
                (lean * value / step).round_ties_even().clamp(-top, top) * step,
            ));
        }
    }
    for (index, left) in residual.iter_mut().enumerate() {
        *left = T::of(wanted[index]) - arrived[index];
    }
    arrived
}

fn tensors_match_the_plain_reference(device: &Device) {
    /// Each shape comes with the width that it is sent at.
    fn run<T: Real>(device: &Device, shapes: &[([usize; 2], usize)], bits: u32) {
        const RANKS: usize = 2;
        let input =
            |index: usize, rank, step| uneven::<T>(shapes[index].0, 100 * index + 10 * rank + step);
        let (actual, _) = sums::<T, 2>(scaled(bits), (RANKS, 2), |rank, step| {
            let upload = |index| tensor(&input(index, rank, step), shapes[index].0, device);
            (0..shapes.len()).map(upload).collect()
        });
        for (index, &(dims, width)) in shapes.iter().enumerate() {
            let mut residuals = vec![vec![T::zero(); dims[0] * dims[1]]; RANKS + 1];
            for (step, actual) in actual.iter().enumerate() {
                let mut sum = vec![T::zero(); dims[0] * dims[1]];
                for (rank, residual) in residuals[..RANKS].iter_mut().enumerate() {
                    let sent = send(&input(index, rank, step), residual, width, bits);
                    sum.iter_mut()
                        .zip(sent)
                        .for_each(|(sum, sent)| *sum = *sum + sent);
                }
                let expected = send(&sum, &mut residuals[RANKS], width, bits);
                // A value on the edge of two codes may round the other way, and take its row along.
                let misses = actual[index]
                    .iter()
                    .zip(&expected)
                    .filter(|(a, e)| a != e)
                    .count();
                assert!(
                    20 * misses < expected.len(),
                    "{misses} of {dims:?} at {bits} bits in step {step}"
                );
            }
        }
    }
    // Around a word of codes, a band, a vector and a tile. Those of one width share a bucket.
    let matrices = [
        [31, 24],
        [32, 24],
        [33, 24],
        [107, 24],
        [75, 17],
        [22, 255],
        [21, 256],
        [43, 257],
        [16, 2100],
    ];
    let mut shapes = Vec::from(matrices.map(|dims| (dims, dims[1])));
    // These are folded, and most end in a short row.
    shapes.extend([
        ([61, 1], 4),
        ([1, 1204], 16),
        ([1031, 1], 16),
        ([701, 3], 64),
        ([2, 4610], 256),
    ]);
    for bits in 2..=4 {
        for_each_float!(run(device, &shapes, bits));
    }
}

#[derive(Module, Debug)]
struct Sparse {
    table: burn::module::Param<Tensor<2>>,
    vector: burn::module::Param<Tensor<1>>,
}

/// Adam would turn any noise into whole steps.
fn a_value_with_no_gradient_stays_as_it_is_by_default(device: &Device) {
    let (device, len) = (&device.clone().autodiff(), 70 * 30);
    // Some weights are pruned, and some rows are never looked up.
    let is_used = |index: usize| index.count_ones() % 2 == 1 && index / 30 % 5 != 2;
    let default = CompressedOptimizerConfig::default();
    let local = |method| default.clone().with_method(method).with_local_steps(2);
    for config in [
        default.clone(),
        default.clone().with_delay(true),
        local(Method::Outer),
        local(Method::Updates),
    ] {
        run_threads(3, |worker| {
            let mut optim = adam(&config, &worker);
            let mut model = Sparse {
                table: burn::module::Param::from_tensor(Tensor::ones([70, 30], device)),
                vector: burn::module::Param::from_tensor(Tensor::ones([len], device)),
            };
            for step in 0..6 {
                let own = random::<f32>(len, 10 * step + worker.rank() as u64)
                    .into_iter()
                    .enumerate();
                let own = Vec::from_iter(
                    own.map(|(index, value)| (value + 2.0) * f32::from(is_used(index))),
                );
                let loss = (model.table.val() * tensor(&own, [70, 30], device)).sum()
                    + (model.vector.val() * tensor(&own, [len], device)).sum();
                let gradients = burn::optim::GradientsParams::from_grads(loss.backward(), &model);
                model = optim.step(0.01, model, gradients)?;
            }
            let model = optim.flush(0.01, model)?;
            for weights in [
                values::<f32, 2>(model.table.val()),
                values(model.vector.val()),
            ] {
                let wrong = (0..len).find(|&index| (weights[index] != 1.0) != is_used(index));
                assert_eq!(wrong, None, "{config:?}");
            }
            Ok(())
        })
        .unwrap();
    }
}

fn extreme_values_stay_finite(device: &Device) {
    let (dims, sizes) = ([32, 300], [0.0, 1e-44, 1e-36, 1e-25, 1.0, 1e30]);
    let plain = |rank: usize| random::<f32>(32 * 300, rank as u64);
    let (sums, _) = sums::<f32, 2>(Compression::default(), (2, 3), |rank, _| {
        let of_size = |size: f32| Vec::from_iter(plain(rank).iter().map(|value| value * size));
        let mut spike = of_size(1e-30);
        spike[5] = 2e30;
        let all = sizes.map(of_size).into_iter().chain([spike]);
        all.map(|values| tensor(&values, dims, device)).collect()
    });
    assert!(sums.concat().concat().iter().all(|value| value.is_finite()));
    let exact = Vec::from_iter(plain(0).iter().zip(plain(1)).map(|(a, b)| a + b));
    for (sum, size) in sums[0].iter().zip(sizes) {
        // What is too small for a scale waits in the residual.
        match size < 1e-30 {
            true => assert!(sum.iter().all(|&value| value == 0.0)),
            false => crate::block_reference::assert_within(
                &Vec::from_iter(sum.iter().map(|value| value / size)),
                &exact,
                0.17,
            ),
        }
    }
}

#[cfg(feature = "flex")]
mod on_a_cpu {
    use burn::tensor::Distribution;
    use burn_compress::AllReduce;

    use super::*;
    use crate::sums::assert_bounded_residual;
    use crate::support::{MatrixBag, assert_close, assert_mentions, sgd};

    #[test]
    fn names_parse_and_other_bits_are_refused() {
        assert_eq!(
            " Default".parse::<Compression>().unwrap().to_string(),
            "scaled4"
        );
        assert_eq!("scaled3".parse::<Compression>().unwrap(), scaled(3));
        assert_eq!(
            "auto:8bit".parse::<Compression>().unwrap().to_string(),
            "auto:scaled4"
        );
        assert_mentions(
            "scaled8".parse::<Compression>().unwrap_err(),
            &["8 is not one of 2, 3 and 4"],
        );
    }

    #[test]
    fn matrices_and_vectors_take_a_third_of_a_bit_for_their_scales() {
        for (bits, dims) in [
            (2, [256, 512]),
            (3, [256, 512]),
            (4, [256, 512]),
            (4, [1, 256 * 512]),
        ] {
            let input = |_, _| vec![Tensor::<2>::ones(dims, &Device::flex())];
            let [first, both] =
                [1, 2].map(|steps| sums::<f32, 2>(scaled(bits), (2, steps), input).1);
            // Each rank sends half of the matrix twice, and the agreement.
            let payloads = 2 * 256 * 512 * u64::from(16 * bits + 5) / 128;
            assert!(
                (payloads..payloads + 200).contains(&(both - first)),
                "{}",
                both - first
            );
        }
    }

    #[test]
    fn they_do_not_shrink_their_input() {
        let normal =
            Tensor::<2>::random([256, 512], Distribution::Normal(0.0, 1.0), &Device::flex());
        let uneven = tensor(&uneven::<f32>([256, 512], 1), [256, 512], &Device::flex());
        for (bits, input) in
            (2..=4).flat_map(|bits| [(bits, normal.clone()), (bits, uneven.clone())])
        {
            let own = |rank, _| vec![input.clone() * rank as f32];
            let (sent, input) = (
                sums::<f32, 2>(scaled(bits), (2, 1), own)
                    .0
                    .concat()
                    .concat(),
                values::<f32, 2>(input.clone()),
            );
            let along = |other: &[f32]| {
                input
                    .iter()
                    .zip(other)
                    .map(|(a, b)| f64::from(a * b))
                    .sum::<f64>()
            };
            let slope = along(&sent) / along(&input);
            assert!((0.97..1.2).contains(&slope), "{slope} at {bits} bits");
        }
    }

    #[test]
    fn the_residual_stays_bounded_for_5000_steps() {
        for (bits, most) in [(2, 3.0), (3, 1.0), (4, 0.5)] {
            assert_bounded_residual(scaled(bits), 5000, most);
        }
    }

    #[test]
    fn a_scale_that_could_overflow_is_refused() {
        let tap = move |rank, _, outgoing: &mut [Vec<u8>]| {
            let record_bytes = 16 * 64 + 64 + 2 * 32;
            if rank == 1 && outgoing[0].len() == record_bytes {
                let scale = half::bf16::from_f32(2f32.powi(116));
                outgoing[0][record_bytes - 2..].copy_from_slice(&scale.to_le_bytes());
            }
            Ok(())
        };
        let results = crate::transports::run_tapped(2, tap, |worker| {
            let mut all_reduce = AllReduce::sum(Compression::default(), &worker)?;
            all_reduce
                .start(vec![Tensor::<2>::ones([32, 64], &Device::flex())])
                .wait()
        });
        assert_mentions(
            results[0].as_ref().unwrap_err(),
            &["rank 1", "band 0 has the scale"],
        );
    }

    /// The default of the first release was `4bit`, whose owners have other stripes.
    #[test]
    fn residuals_of_another_codec_load_whole() {
        let sent = run_threads(2, |worker| {
            let model = MatrixBag::new(&[[40, 50]], &Device::flex());
            let mut old = sgd(
                &CompressedOptimizerConfig::new(Compression::bits(4)?),
                &worker,
            );
            let mut new = sgd(&CompressedOptimizerConfig::default(), &worker);
            let gradients = model.random_gradients(0, 0);
            let mut model = old.step(1.0, model, gradients)?;
            new.load_residuals(&model, &old.residuals()?)?;
            for _ in 0..6 {
                let zeros = model.gradients(&[Some(vec![0.0f32; 2000])]);
                model = new.step(1.0, model, zeros)?;
            }
            let gradient = model.random_values::<f32>(0, 0).remove(0).unwrap();
            Ok((
                model.weights().concat(),
                Vec::from_iter(gradient.iter().map(|one| 1.0 - one)),
            ))
        });
        let (weights, expected) = &sent.unwrap()[0];
        assert_close(weights, expected, 1e-4);
    }
}
