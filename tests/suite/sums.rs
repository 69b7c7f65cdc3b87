//! Sums of matrices, for the tests of the codecs that heed a tensor's shape.

use burn::prelude::*;
use burn_compress::{AllReduce, CompressedOptimizerConfig, Compression, run_threads};

use crate::support::{Real, random, tensor, values};

pub fn config(compression: Compression) -> CompressedOptimizerConfig {
    CompressedOptimizerConfig::new(compression).with_dense_below(0)
}

/// Each step's sums of `input(rank, step)`, which all ranks must share, and the bytes that they sent.
pub fn sums<T: Real, const D: usize>(
    compression: Compression,
    (ranks, steps): (usize, usize),
    input: impl Fn(usize, usize) -> Vec<Tensor<D>> + Sync,
) -> (Vec<Vec<Vec<T>>>, u64) {
    let results = run_threads(ranks, |worker| {
        let mut all_reduce = AllReduce::sum(config(compression), &worker)?;
        let mut sums: Vec<Vec<_>> = Vec::new();
        for step in 0..steps {
            let tensors = all_reduce.start(input(worker.rank(), step)).wait()?;
            sums.push(tensors.into_iter().map(values).collect());
        }
        Ok((sums, all_reduce.stats().bytes_sent))
    });
    let (mut sums, bytes): (Vec<_>, Vec<u64>) = results.unwrap().into_iter().unzip();
    assert!(
        sums.iter().all(|other| *other == sums[0]),
        "the ranks differ"
    );
    (sums.swap_remove(0), bytes.iter().sum())
}

/// Its rows and its columns differ in size by up to a thousand times.
pub fn uneven<T: Real>([rows, width]: [usize; 2], seed: usize) -> Vec<T> {
    let size =
        |index: usize| T::of(2.7f64.powi((index / width % 8 + index % width % 7) as i32) / 1e3);
    let values = random::<T>(rows * width, seed as u64)
        .into_iter()
        .enumerate();
    values.map(|(index, value)| value * size(index)).collect()
}

/// In rows and columns that have no gradient, Adam would turn any noise into whole steps.
pub fn assert_unused_get_zero(compression: Compression, device: &Device) {
    let dims @ [_, width] = [150, 40];
    let is_used = |index: usize| (index / width).is_multiple_of(3) && index % width != 7;
    let (sums, _) = sums::<f32, 2>(compression, (3, 4), |rank, step| {
        let mut values = uneven::<f32>(dims, 10 * rank + step);
        for (index, value) in values.iter_mut().enumerate() {
            *value *= f32::from(is_used(index));
        }
        vec![tensor(&values, dims, device)]
    });
    for sum in sums.concat() {
        let wrong = sum
            .iter()
            .enumerate()
            .position(|(index, &value)| (value != 0.0) != is_used(index));
        assert_eq!(wrong, None);
    }
}

/// Row and column scales fit none of these patterns: a cross, a diagonal, heavy tails and blocks.
/// Each comes again in every step.
/// `most` is in steps' worth of gradient.
#[cfg(feature = "flex")]
pub fn assert_bounded_residual(compression: Compression, steps: usize, most: f64) {
    const DIMS: [usize; 2] = [24, 12];
    let patterns: [fn(usize, usize) -> f32; 4] = [
        |row, column| f32::from((row == 0) != (column == 0)),
        |row, column| f32::from(row % 12 == column),
        |row, column| (1.0 + (row * row + 5 * column) as f32).tan(),
        |row, column| {
            f32::from(row / 8 == column / 4)
                * (1.0 + (row + 3 * column) as f32).sin()
                * 30f32.powi(row as i32 / 8)
        },
    ];
    let pattern = |of: fn(usize, usize) -> f32| {
        (0..24 * 12)
            .map(|index| of(index / 12, index % 12))
            .collect()
    };
    let steady: [Vec<f32>; 4] = patterns.map(pattern);
    let peaks = run_threads(2, |worker| {
        let mut all_reduce = AllReduce::mean(config(compression), &worker)?;
        let tensors = Vec::from(
            steady
                .each_ref()
                .map(|values| tensor(values, DIMS, &Device::flex())),
        );
        // What has come in and not gone out is the sum of all ranks' residuals.
        let (mut owed, mut peaks) = (vec![vec![0.0f64; 24 * 12]; 4], [[0.0f64; 10]; 4]);
        for step in 0..steps {
            for (index, mean) in all_reduce
                .start(tensors.clone())
                .wait()?
                .into_iter()
                .enumerate()
            {
                let mut squares = [0.0; 2];
                for ((owed, sent), &value) in owed[index]
                    .iter_mut()
                    .zip(values::<f32, 2>(mean))
                    .zip(&steady[index])
                {
                    *owed += f64::from(value) - f64::from(sent);
                    squares = [
                        squares[0] + *owed * *owed,
                        squares[1] + f64::from(value * value),
                    ];
                }
                let peak = &mut peaks[index][10 * step / steps];
                *peak = peak.max((squares[0] / squares[1]).sqrt());
            }
        }
        Ok(peaks)
    });
    for peaks in peaks.unwrap()[0] {
        let is_level = peaks.iter().all(|&peak| peak <= 1.5 * peaks[0]);
        assert!(is_level && peaks[0] < most, "{compression}: {peaks:?}");
    }
}
