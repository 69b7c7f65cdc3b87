//! Chooses each input's mean and factor from its weights alone.
//!
//! Trained models give large inputs small weights. Dividing an input's weights by their spread, and
//! multiplying the input by it, therefore evens out both sides.

use burn::tensor::{DType, Int, Tensor};

use crate::layout::{BlockCodes, Blocks, Precision};
use crate::ops::flat::{Operands, cast, narrow_to_bf16, norms_of};

/// A band of weights has about this many values, so that working on it takes little memory.
const BAND_LEN: usize = 1 << 18;

/// No factor below the layer's usual one makes a weight larger than this, since a huge weight
/// swamps its block. The limit is high because an input with one such weight among tiny ones is
/// often huge itself, and must be scaled down: SmolLM2 has ratios of 550.
const LARGEST_WEIGHT: f32 = 2048.0;

/// An input that has a channel's largest weight gets at least this share of the usual factor. A mean
/// over all channels would drown an input that only a few of them read.
fn peak_share(codes: BlockCodes) -> f32 {
    match codes {
        BlockCodes::Int8 => 0.5,
        // Four bits have less room for a real model's huge inputs: a half costs SmolLM2 4% more in perplexity.
        BlockCodes::Int4 => 0.125,
    }
}

/// A channel with more than this many times the smallest one's norm is scaled down for the spreads, so
/// that large channels do not decide for small ones.
const ALIKE: f32 = 8.0;

/// The channels of `matrix`, a few at a time, with a row for each.
pub(super) fn bands(matrix: &Tensor<2>) -> impl Iterator<Item = Tensor<2>> {
    let [len, channels] = matrix.dims();
    let most = BAND_LEN.div_ceil(len);
    (0..channels).step_by(most).map(move |first| {
        let count = most.min(channels - first);
        let band = matrix.clone().narrow(1, first, count).transpose();
        // Flattening makes it contiguous, which is quicker for all that follows.
        cast(band.reshape([count * len]), DType::F32).reshape([count, len])
    })
}

pub(super) fn terms_of(matrix: &Tensor<2>, codes: BlockCodes) -> Tensor<1, Int> {
    let ([len, channels], device) = (matrix.dims(), matrix.device());
    let zeros = || Tensor::<2>::zeros([1, len], (&device, DType::F32));

    let (mut sums, mut norms) = (zeros(), Vec::new());
    for band in bands(matrix) {
        sums = sums + band.clone().sum_dim(0);
        norms.push(norms_of(band));
    }
    // Every channel loses the means, so they must not swamp the smallest one that is not zero.
    let (all, means) = (Tensor::cat(norms.clone(), 0), sums / channels as f32);
    let is_zero = all.clone().lower_elem(f32::MIN_POSITIVE);
    let smallest = all
        .clone()
        .mask_fill(is_zero, f32::MAX)
        .min_dim(0)
        .min_pair(all.clone().max_dim(0));
    let room = smallest.clone() / norms_of(means.clone()).clamp_min(f32::MIN_POSITIVE);
    let means = means * room.clamp_max(1.0);
    let means = means.clone() - to_bf16(means).1.reshape([1, len]);

    // Roots are averaged, since a real model's few huge weights would decide a mean of squares. Pruned
    // weights count as they would in such a mean, or the rest of a sparse input would grow huge.
    let (mut roots, mut counts, mut largest, mut peaks) = (zeros(), zeros(), zeros(), zeros());
    let alike = (smallest * ALIKE).clamp_min(f32::MIN_POSITIVE);
    let usual_norm = all.max_pair(alike.clone()).mean_dim(0);
    for (band, norms) in bands(matrix).zip(norms) {
        let counted = band.clone().sign().abs();
        let own_peaks = band.clone().abs().max_dim(1);
        let own_peaks =
            (own_peaks.clone()).mask_fill(own_peaks.lower_elem(f32::MIN_POSITIVE), f32::MAX);
        let sizes = (band - means.clone()).abs();
        peaks = peaks.max_pair((sizes.clone() / own_peaks).max_dim(0));
        let sizes = sizes / norms.max_pair(alike.clone()) * usual_norm.clone();
        largest = largest.max_pair(sizes.clone().max_dim(0));
        roots = roots + (sizes.sqrt() * counted.clone()).sum_dim(0);
        counts = counts + counted.sum_dim(0);
    }
    let densities = counts.clone() / channels as f32;
    let spreads = (roots / counts.clamp_min(1.0)).square() * densities.sqrt();
    let usual = spreads.clone().mean_dim(1).expand([1, len]);
    let floors = (usual.clone() * peaks.clamp_max(1.0) * peak_share(codes))
        .max_pair(largest / LARGEST_WEIGHT);
    let factors = spreads.max_pair(floors.min_pair(usual));

    let signs: Vec<_> = (0..len).map(sign_of).collect();
    let signs = Tensor::<1>::from_data(signs.as_slice(), (&device, DType::F32));
    to_bf16(Tensor::cat(vec![means, factors * signs.unsqueeze()], 0).transpose()).0
}

/// The signs are a bent function, so that the transform spreads a constant block evenly, where it would
/// gather it into one value.
fn sign_of(input: usize) -> f32 {
    let index = input % Blocks::LEN;
    [1.0, -1.0][(index & index >> 3).count_ones() as usize % 2]
}

/// Returns the values two to a word, and what rounding took from each.
fn to_bf16(values: Tensor<2>) -> (Tensor<1, Int>, Tensor<1>) {
    let values = values.flatten(0, 1);
    let operands = Operands::onto_residual(values.clone(), values.zeros_like());
    narrow_to_bf16(operands, Precision::F32)
}
