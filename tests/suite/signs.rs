//! The `signs` codec against a plain reference, and what it promises of each kind of tensor.

use burn::prelude::*;
use burn_compress::Compression;

use crate::sums::{assert_unused_get_zero, sums, uneven};
use crate::support::{Real, for_each_float, random, tensor};

on_every_backend!(
    matrices_match_the_plain_reference,
    a_tensor_goes_as_the_matrix_that_sends_least,
    unused_rows_and_columns_get_exactly_zero,
    extreme_values_stay_finite,
);

/// What arrives of one tile, given as its rows.
fn through_a_tile(tile: &[&[f64]]) -> Vec<Vec<f64>> {
    let sum_of = |column: usize| tile.iter().map(|row| row[column].abs()).sum();
    let sums: Vec<f64> = (0..tile[0].len()).map(sum_of).collect();
    let mean = sums.iter().sum::<f64>() / sums.len() as f64;
    let to_four_bits = |sum: &f64| {
        let step = ((sum / mean).log2().floor() - 3.0).exp2();
        (sum / mean / step).round() * step
    };
    let factors: Vec<f64> = sums.iter().map(to_four_bits).collect();
    let weigh = |row: &[f64]| {
        row.iter()
            .zip(&factors)
            .map(|(value, factor)| value.abs() * factor)
            .sum::<f64>()
    };
    let through_a_row = |row: &&[f64]| {
        let scale = half::bf16::from_f64(1.3 * weigh(row) / weigh(&factors)).to_f64();
        let signed = |(&value, factor): (&f64, &f64)| {
            if value < 0.0 {
                -scale * factor
            } else {
                scale * factor
            }
        };
        row.iter().zip(&factors).map(signed).collect()
    };
    tile.iter().map(through_a_row).collect()
}

/// What arrives of `values + residual`. The rest stays in `residual`.
fn send<T: Real>(values: &[T], residual: &mut [T], [band_rows, width]: [usize; 2]) -> Vec<T> {
    let wanted: Vec<f64> = values
        .iter()
        .zip(&*residual)
        .map(|(&a, &b)| (a + b).wide())
        .collect();
    let mut arrived = Vec::new();
    for band in wanted.chunks(band_rows * width) {
        let mut rows = vec![Vec::new(); band.len() / width];
        for first in (0..width).step_by(256) {
            let tile: Vec<&[f64]> = band
                .chunks(width)
                .map(|row| &row[first..width.min(first + 256)])
                .collect();
            for (row, part) in rows.iter_mut().zip(through_a_tile(&tile)) {
                row.extend(part);
            }
        }
        arrived.extend(rows.concat().into_iter().map(T::of));
    }
    for (index, left) in residual.iter_mut().enumerate() {
        *left = T::of(wanted[index]) - arrived[index];
    }
    arrived
}

/// For each step, which of the values of all `shapes` differ from the reference.
fn misses<T: Real>(
    device: &Device,
    shapes: &[[usize; 2]],
    band_rows: usize,
    ranks: usize,
    seed: usize,
) -> Vec<bool> {
    const STEPS: usize = 2;
    let input = |index: usize, rank, step| {
        uneven::<T>(
            shapes[index],
            10_000 * seed + 100 * index + 10 * rank + step,
        )
    };
    let (actual, _) = sums::<T, 2>(Compression::signs(), (ranks, STEPS), |rank, step| {
        let upload = |index| tensor(&input(index, rank, step), shapes[index], device);
        (0..shapes.len()).map(upload).collect()
    });
    let mut misses = Vec::new();
    for (index, &[rows, width]) in shapes.iter().enumerate() {
        let mut residuals = vec![vec![T::zero(); rows * width]; ranks + 1];
        for (step, actual) in actual.iter().enumerate() {
            let mut sum = vec![T::zero(); rows * width];
            for (rank, residual) in residuals[..ranks].iter_mut().enumerate() {
                let sent = send(&input(index, rank, step), residual, [band_rows, width]);
                sum.iter_mut()
                    .zip(sent)
                    .for_each(|(sum, sent)| *sum = *sum + sent);
            }
            let expected = send(&sum, &mut residuals[ranks], [band_rows, width]);
            misses.extend(actual[index].iter().zip(expected).map(|(&a, e)| a != e));
        }
    }
    misses
}

fn matrices_match_the_plain_reference(device: &Device) {
    fn run<T: Real>(device: &Device, shapes: &[[usize; 2]], band_rows: usize, ranks: usize) {
        // A sum in another order now and then rounds a scale the other way, but not in one place twice.
        let first = misses::<T>(device, shapes, band_rows, ranks, 1);
        let count = first.iter().filter(|&&is_missed| is_missed).count();
        if count > 0 {
            let second = misses::<T>(device, shapes, band_rows, ranks, 2);
            let twice = first
                .iter()
                .zip(second)
                .position(|(&first, second)| first && second);
            assert_eq!(twice, None, "{shapes:?}, {:?}", T::dtype());
            assert!(20 * count < first.len(), "{count} of {shapes:?} differ");
        }
    }
    // Around a word of signs, a band, a vector and a tile. Those of one width share a bucket.
    let shapes = [
        [31, 24],
        [32, 24],
        [33, 24],
        [261, 24],
        [129, 17],
        [18, 255],
        [21, 256],
        [17, 257],
        [19, 520],
    ];
    for_each_float!(run(device, &shapes, 128, 3));
    // Too wide for one owner.
    run::<f32>(device, &[[40, 4100]], 32, 2);
}

fn a_tensor_goes_as_the_matrix_that_sends_least(device: &Device) {
    fn sum<const D: usize>(
        compression: Compression,
        dims: [usize; D],
        device: &Device,
    ) -> Vec<f32> {
        let input = |rank: usize, _| {
            vec![tensor(
                &random::<f32>(dims.iter().product(), rank as u64),
                dims,
                device,
            )]
        };
        sums(compression, (2, 1), input).0.concat().concat()
    }
    let (signs, four_bits) = (Compression::signs(), Compression::bits(4).unwrap());
    let matrix = sum(signs, [32, 72], device);
    assert_ne!(matrix, sum(four_bits, [32, 72], device));
    assert_eq!(sum(signs, [32, 8, 3, 3], device), matrix, "a convolution");
    assert_eq!(sum(signs, [2, 16, 72], device), matrix, "a stack");
    assert_eq!(sum(signs, [1, 32, 72, 1], device), matrix, "axes of one");

    let vector = sum(four_bits, [1200], device);
    assert_eq!(sum(signs, [1200], device), vector);
    for thin in [[1, 1200], [8, 150], [300, 4], [1200, 1]] {
        assert_eq!(sum(signs, thin, device), vector, "{thin:?}");
    }
}

fn unused_rows_and_columns_get_exactly_zero(device: &Device) {
    assert_unused_get_zero(Compression::signs(), device);
}

fn extreme_values_stay_finite(device: &Device) {
    let dims = [32, 300];
    let sizes = [0.0, 1e-44, 1e-36, 1e-25, 1.0, 1e30];
    let (sums, _) = sums::<f32, 2>(Compression::signs(), (2, 3), |rank, step| {
        let values = random::<f32>(32 * 300, (10 * rank + step) as u64);
        let scaled = |size: f32| {
            tensor(
                &values.iter().map(|value| value * size).collect::<Vec<_>>(),
                dims,
                device,
            )
        };
        let mut spike: Vec<f32> = values.iter().map(|value| value * 1e-30).collect();
        spike[5] = 2e30;
        sizes
            .map(scaled)
            .into_iter()
            .chain([tensor(&spike, dims, device)])
            .collect()
    });
    assert!(sums.concat().concat().iter().all(|value| value.is_finite()));
    for (sum, size) in sums[0].iter().zip(sizes) {
        let mean = sum.iter().map(|&value| f64::from(value.abs())).sum::<f64>() / sum.len() as f64;
        // What is too small for a scale waits in the residual.
        let expected = if size < 1e-30 { 0.0 } else { f64::from(size) };
        assert!(
            (0.5 * expected..=2.0 * expected).contains(&mean),
            "{mean:e} for {size:e}"
        );
    }
}

#[cfg(feature = "flex")]
mod on_a_cpu {
    use burn_compress::AllReduce;

    use super::*;
    use crate::support::assert_mentions;
    use crate::transports::run_tapped;

    #[test]
    fn a_large_matrix_takes_a_bit_and_an_eighth_for_each_value() {
        let input = |_, _| vec![Tensor::<2>::ones([256, 512], &Device::flex())];
        let [first, both] =
            [1, 2].map(|steps| sums::<f32, 2>(Compression::signs(), (2, steps), input).1);
        // Each rank sends half of the matrix twice, and the agreement.
        let payloads = 2 * 256 * 512 * 9 / 64;
        assert!(
            (payloads..payloads + 200).contains(&(both - first)),
            "{}",
            both - first
        );
    }

    #[test]
    fn a_scale_that_no_encoder_makes_is_refused() {
        // Infinite, NaN, negative, and so small that a product would be subnormal.
        for half in [0x7f80u16, 0x7fc0, 0xbf80, 0x0080] {
            let tap = move |rank, _, outgoing: &mut [Vec<u8>]| {
                let record_bytes = 4 * 64 + 64 + 2 * 32;
                if rank == 1 && outgoing[0].len() == record_bytes {
                    outgoing[0][record_bytes - 2..].copy_from_slice(&half.to_le_bytes());
                }
                Ok(())
            };
            let results = run_tapped(2, tap, |worker| {
                let mut all_reduce = AllReduce::sum(Compression::signs(), &worker)?;
                all_reduce
                    .start(vec![Tensor::<2>::ones([32, 64], &Device::flex())])
                    .wait()
            });
            assert_mentions(
                results[0].as_ref().unwrap_err(),
                &["rank 1", "band 0 has the scale"],
            );
        }
    }

    #[test]
    fn the_residual_stays_bounded_for_20_000_steps() {
        crate::sums::assert_bounded_residual(Compression::signs(), 20_000, 30.0);
    }
}
