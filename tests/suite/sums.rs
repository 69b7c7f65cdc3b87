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
