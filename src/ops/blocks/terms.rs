//! Chooses each input's mean and factor from its weights alone.
//!
//! Trained models give large inputs small weights. Dividing an input's weights by their spread, and
//! multiplying the input by it, therefore evens out both sides.

use burn::tensor::{DType, Int, Tensor};

use crate::layout::{Blocks, Precision};
use crate::ops::flat::{Operands, cast, narrow_to_bf16};

/// A band of weights has about this many values, so that working on it takes little memory.
const BAND_LEN: usize = 1 << 18;

/// No factor below the layer's usual one makes a weight larger than this. Without the limit, the
/// few weights of a pruned input would swamp their blocks.
const LARGEST_WEIGHT: f32 = 32.0;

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

pub(super) fn terms_of(matrix: &Tensor<2>) -> Tensor<1, Int> {
    let ([len, channels], device) = (matrix.dims(), matrix.device());
    let zeros = || Tensor::<2>::zeros([1, len], (&device, DType::F32));
    let share = (channels as f32).recip();

    let sums = bands(matrix).fold(zeros(), |sums, band| sums + band.sum_dim(0));
    let means = sums * share;
    let means = means.clone() - to_bf16(means).1.reshape([1, len]);

    // Roots, because the few huge weights of a real model would decide a mean of squares.
    let (mut roots, mut largest) = (zeros(), zeros());
    for band in bands(matrix) {
        let sizes = (band - means.clone()).abs();
        largest = largest.max_pair(sizes.clone().max_dim(0));
        roots = roots + sizes.sqrt().sum_dim(0);
    }
    let spreads = (roots * share).square();
    let usual = spreads.clone().mean_dim(1).expand([1, len]);
    let factors = spreads.max_pair((largest / LARGEST_WEIGHT).min_pair(usual));

    let signs: Vec<_> = (0..len).map(sign_of).collect();
    let signs = Tensor::<1>::from_data(signs.as_slice(), (&device, DType::F32));
    to_bf16(Tensor::cat(vec![means, factors * signs.unsqueeze()], 0).transpose()).0
}

/// A bent function. With these signs the transform spreads a constant block evenly, where it would
/// gather it into one value.
fn sign_of(input: usize) -> f32 {
    let index = input % Blocks::LEN;
    [1.0, -1.0][(index & index >> 3).count_ones() as usize % 2]
}

/// The values two to a word, and what rounding took from each.
fn to_bf16(values: Tensor<2>) -> (Tensor<1, Int>, Tensor<1>) {
    let values = values.flatten(0, 1);
    let operands = Operands::onto_residual(values.clone(), values.zeros_like());
    narrow_to_bf16(operands, Precision::F32)
}
