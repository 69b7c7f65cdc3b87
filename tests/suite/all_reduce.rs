//! The reduce step against a serial reference, and the books that it must keep.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use burn::tensor::{DType, Device};
use burn_compress::{CompressedOptimizerConfig, Compression, Residuals, run_threads};
use proptest::prelude::*;

use crate::reference::SerialAllReduce;
use crate::support::{
    Bag, CODECS, Real, assert_close, check, for_each_float, is_exact, sgd, small_config,
};
use crate::transports::run_tapped;

on_every_backend!(
    every_codec_matches_the_serial_reference,
    delivered_plus_residuals_is_what_came_in,
    bucket_size_does_not_change_the_result,
    stats_count_the_bytes_that_cross,
    half_parameters_get_half_gradients,
    an_empty_parameter_is_left_alone,
);

/// Below the worker count, below the dense limit, at it, at a block's edges, and of many blocks.
const LENS: [usize; 8] = [1, 2, 9, 10, 32, 33, 77, 300];
const STEPS: usize = 4;

/// A rank's gradients and samples. Some gradients are missing on one rank and some on all, the
/// last rank has no samples in step 1, and step 3 brings back what step 2 lacked.
fn contribution<T: Real>(
    model: &Bag,
    (rank, ranks): (usize, usize),
    step: usize,
) -> (Vec<Option<Vec<T>>>, usize) {
    let mut gradients = model.random_values(rank, step);
    for (index, gradient) in gradients.iter_mut().enumerate() {
        if (step == 2 && index % 3 == 0) || (index + rank + step) % 5 == 4 {
            *gradient = None;
        }
    }
    let is_idle = step == 1 && rank + 1 == ranks && ranks > 1;
    (gradients, if is_idle { 0 } else { 3 + 2 * rank + step })
}

/// For each step and tensor.
type Means<T> = Vec<Vec<Option<Vec<T>>>>;

/// Checks that all ranks get the same bits, and returns them with each rank's residuals.
fn reduce<T: Real>(
    device: &Device,
    config: &CompressedOptimizerConfig,
    lens: &[usize],
    ranks: usize,
) -> (Means<T>, Vec<Residuals>) {
    let results = run_threads(ranks, |worker| {
        let (mut optim, model) = (sgd(config, &worker), Bag::of_type(lens, T::dtype(), device));
        let mut means = Vec::new();
        for step in 0..STEPS {
            let (gradients, samples) = contribution::<T>(&model, (worker.rank(), ranks), step);
            let mean = optim.reduce_weighted(&model, model.gradients(&gradients), samples)?;
            means.push(model.read::<T>(&mean.unwrap()));
        }
        Ok((means, optim.residuals()?))
    });
    let (mut means, residuals): (Vec<Means<T>>, _) = results.unwrap().into_iter().unzip();
    assert!(
        means.iter().all(|other| *other == means[0]),
        "the ranks differ"
    );
    (means.swap_remove(0), residuals)
}

/// The serial results, for the codec that `codec_of` gives each length.
fn serial<T: Real>(
    device: &Device,
    codec_of: impl Fn(usize) -> &'static str,
    lens: &[usize],
    ranks: usize,
) -> Means<T> {
    let model = Bag::new(lens, device);
    let mut tensors: Vec<_> = lens
        .iter()
        .map(|&len| SerialAllReduce::new(codec_of(len), 32, len, ranks))
        .collect();
    let step = |step| {
        let all: Vec<_> = (0..ranks)
            .map(|rank| contribution::<T>(&model, (rank, ranks), step))
            .collect();
        let of_tensor = |index: usize| -> Vec<_> {
            all.iter()
                .map(|(gradients, samples)| (gradients[index].clone(), *samples))
                .collect()
        };
        tensors
            .iter_mut()
            .enumerate()
            .map(|(index, tensor)| tensor.step(&of_tensor(index)))
            .collect()
    };
    (0..STEPS).map(step).collect()
}

fn every_codec_matches_the_serial_reference(device: &Device) {
    fn run<T: Real>(device: &Device, codec: &'static str, ranks: usize) {
        println!("{codec} on {ranks} ranks, {:?}", T::dtype());
        let (actual, _) = reduce::<T>(device, &small_config(codec), &LENS, ranks);
        let expected = serial::<T>(
            device,
            |len| {
                if len < 10 || ranks == 1 {
                    "none"
                } else {
                    codec
                }
            },
            &LENS,
            ranks,
        );
        let (mut values, mut misses) = (0, 0);
        for (actual, expected) in actual
            .into_iter()
            .flatten()
            .zip(expected.into_iter().flatten())
        {
            assert_eq!(
                actual.as_ref().map(Vec::len),
                expected.as_ref().map(Vec::len)
            );
            let is_dense = codec == "none"
                || ranks == 1
                || actual.as_ref().is_some_and(|mean| mean.len() < 10);
            for (a, e) in actual
                .into_iter()
                .flatten()
                .zip(expected.into_iter().flatten())
            {
                values += 1;
                let is_close = (a - e).abs() <= T::of(64.0) * T::epsilon();
                assert!(
                    is_close || (!is_dense && a.is_finite()),
                    "{a:?} is not {e:?}"
                );
                misses += usize::from(!is_close);
            }
        }
        // A GPU's rounding can tip a value into the next cell, which then shifts its block.
        let allowed = if is_exact(device) { 0 } else { values / 50 };
        assert!(misses <= allowed, "{misses} of {values} values differ");
    }
    for codec in CODECS {
        for ranks in [1, 2, 5] {
            run::<f32>(device, codec, ranks);
        }
        for_each_float!(run(device, codec, 3));
    }
}

/// Adds a rank's residuals to `totals`, reading the documented stored form.
fn add_residuals(residuals: &Residuals, totals: &mut [Vec<f32>]) {
    for entry in serde_json::to_value(residuals).unwrap()["parameters"]
        .as_array()
        .unwrap()
    {
        let index: usize = entry["path"]
            .as_str()
            .unwrap()
            .strip_prefix("tensors.")
            .unwrap()
            .parse()
            .unwrap();
        for (field, start) in [
            ("sender", 0),
            ("owner", entry["owner_start"].as_u64().unwrap() as usize),
        ] {
            let bytes: Vec<u8> = serde_json::from_value(entry[field].clone()).unwrap();
            for (total, bytes) in totals[index][start..].iter_mut().zip(bytes.chunks(4)) {
                *total += bytemuck::pod_read_unaligned::<f32>(bytes);
            }
        }
    }
}

fn delivered_plus_residuals_is_what_came_in(device: &Device) {
    let lens = prop::collection::vec(1..150usize, 1..6);
    let codec = prop::sample::select(&CODECS[..]);
    check(
        12,
        (lens, codec, 2..7usize, 1..70usize, 1..800usize),
        |(lens, codec, ranks, block, bucket)| {
            let totals = |means: Means<f32>| {
                let mut totals: Vec<_> = lens.iter().map(|&len| vec![0.0; len]).collect();
                for step in means {
                    for (total, mean) in totals.iter_mut().zip(step) {
                        total
                            .iter_mut()
                            .zip(mean.into_iter().flatten())
                            .for_each(|(total, value)| *total += value);
                    }
                }
                totals
            };
            let config = small_config(codec)
                .with_block_size(block)
                .with_bucket_size(bucket)
                .with_dense_below(0);
            let (means, residuals) = reduce::<f32>(device, &config, &lens, ranks);
            let mut accounted = totals(means);
            residuals
                .iter()
                .for_each(|residuals| add_residuals(residuals, &mut accounted));
            assert_close(
                &accounted.concat(),
                &totals(serial(device, |_| "none", &lens, ranks)).concat(),
                1e-5,
            );
        },
    );
}

fn bucket_size_does_not_change_the_result(device: &Device) {
    // At 4 bits no sum is involved, whose order on a GPU follows the bucket's longest column.
    let codec = if is_exact(device) { "1bit" } else { "4bit" };
    let run = |bucket| {
        reduce::<f32>(
            device,
            &small_config(codec).with_bucket_size(bucket),
            &LENS,
            3,
        )
    };
    let together = run(1 << 20);
    assert_eq!(run(1), together);
    assert_eq!(run(140), together);
}

fn stats_count_the_bytes_that_cross(device: &Device) {
    let run = |compression| {
        let (bytes, exchanges) = (Arc::new(AtomicU64::new(0)), Arc::new(AtomicU64::new(0)));
        let counters = (bytes.clone(), exchanges.clone());
        let tap = move |rank: usize, _, outgoing: &mut [Vec<u8>]| {
            let sizes = outgoing.iter().enumerate().filter(|(to, _)| *to != rank);
            counters.0.fetch_add(
                sizes.map(|(_, message)| message.len() as u64).sum(),
                Ordering::Relaxed,
            );
            counters
                .1
                .fetch_add(u64::from(rank == 0), Ordering::Relaxed);
            Ok(())
        };
        let results = run_tapped(4, tap, |worker| {
            let mut optim = sgd(&CompressedOptimizerConfig::new(compression), &worker);
            let mut model = Bag::new(&[[20_480; 2].as_slice(), &[7; 30]].concat(), device);
            let before = exchanges.load(Ordering::Relaxed);
            for step in 0..3 {
                let gradients = model.random_gradients(worker.rank(), step);
                model = optim.step(0.1, model, gradients).unwrap();
            }
            assert!(
                worker.rank() != 0 || exchanges.load(Ordering::Relaxed) - before <= 3 * 3,
                "a step is three exchanges"
            );
            (optim.stats(), optim.residual_norm().unwrap())
        });
        let sent: u64 = results.iter().map(|(stats, _)| stats.bytes_sent).sum();
        // The only other traffic is the comparison of settings in `init`.
        assert!((1..12 * 700).contains(&(bytes.load(Ordering::Relaxed) - sent)));
        results[1].clone()
    };
    let ((dense, dense_norm), (one_bit, norm)) =
        (run(Compression::none()), run(Compression::one_bit()));
    assert_eq!((dense.compression_ratio(), dense_norm), (1.0, 0.0));
    assert_eq!(one_bit.dense_bytes, dense.bytes_sent);
    // Each rank sends 3/4 of the blocks in each of two stages, and a block shrinks to 72 bytes.
    assert_eq!(dense.bytes_sent - one_bit.bytes_sent, 3 * 120 * (2048 - 72));
    assert!(norm > 0.0 && one_bit.steps == 3);
    assert!(
        [
            one_bit.encode_time,
            one_bit.exchange_time,
            one_bit.decode_time
        ]
        .iter()
        .all(|time| !time.is_zero())
    );
}

fn half_parameters_get_half_gradients(device: &Device) {
    for dtype in [DType::F32, DType::F16, DType::BF16]
        .into_iter()
        .filter(|&dtype| device.supports_dtype(dtype))
    {
        run_threads(2, |worker| {
            let (mut optim, model) = (
                sgd(&small_config("1bit"), &worker),
                Bag::of_type(&[32], dtype, device),
            );
            // The 1-bit means overshoot in turn, at times to beyond what f16 holds.
            let gradient = (0..32)
                .map(|index| if index < 2 { 30_000.0f32 } else { 65_280.0 })
                .collect();
            let gradients = [Some(gradient)];
            for _ in 0..8 {
                let mean = optim.reduce(&model, model.gradients(&gradients))?.unwrap();
                assert_eq!(mean.get::<1>(model.tensors[0].id).unwrap().dtype(), dtype);
                assert!(
                    model.read::<f32>(&mean)[0]
                        .iter()
                        .flatten()
                        .all(|value| value.is_finite())
                );
            }
            Ok(())
        })
        .unwrap();
    }
}

fn an_empty_parameter_is_left_alone(device: &Device) {
    run_threads(2, |worker| {
        let mut optim = sgd(&small_config("1bit"), &worker);
        let model = optim.broadcast(Bag::new(&[0, 2], device))?;
        let gradients = model.gradients(&[Some(vec![]), Some(vec![1.0f32, 2.0])]);
        assert_eq!(
            optim.step(1.0, model, gradients)?.weights(),
            [vec![], vec![0.0, -1.0]]
        );
        Ok(())
    })
    .unwrap();
}
