//! Weights in which some channels skip some inputs, as after pruning or behind a mask.
//!
//! A rotation would fill their zeros with rounding errors, through which a huge input reaches the
//! channels that skip it. So they are only evened out, and their inputs stay floats, unless that costs more than it saves.

use burn::backend::Dispatch;
use burn::tensor::{Tensor, TensorData};

use crate::backends::RotatedOps;
use crate::compat::device::download;

/// About one dense weight in this many rounds to zero, so fewer zeros show no mask.
const CHANCE: f32 = 64.0;
/// The worst channel of unrotated weights may have this many times the error of that of rotated ones, whose
/// input is rounded too and so adds as much again.
const MOST_LOSS: f32 = 2.0;

/// A tensor that the device has failed to make. Whatever is computed from it fails too.
pub(super) struct Spoilt(pub Box<Tensor<1>>);

fn look_at(tensor: Tensor<1>) -> Result<TensorData, Spoilt> {
    download(tensor.clone()).map_err(|_| Spoilt(tensor.into()))
}

/// Whether a channel skips more inputs than by chance, or the other way round. Waits for the device.
///
/// `matrix` is f32, and has no autodiff.
pub(super) fn has_mask(matrix: &Tensor<2>) -> Result<bool, Spoilt> {
    let counts = look_at(count_nonzero(matrix))?;
    let counts: &[f32] = bytemuck::cast_slice(counts.as_bytes());
    let (of_inputs, of_channels) = counts.split_at(matrix.dims()[0]);
    // A line of zeros stays one in the rotation, so it does not count.
    let used = |counts: &[f32]| counts.iter().filter(|&&count| count > 0.0).count() as f32;
    let skip = |counts: &[f32], all: f32| {
        let skips = |&count: &f32| (count > 0.0) & ((all - count) * CHANCE >= all);
        counts.iter().filter(|count| skips(count)).count() > 0
    };
    Ok(skip(of_inputs, used(of_channels)) || skip(of_channels, used(of_inputs)))
}

/// Returns the weights divided by their inputs' spreads, and the spreads.
///
/// A spread is its input's mean weight, among the channels that read it and by each one's own mean.
pub(super) fn evened(matrix: Tensor<2>) -> (Tensor<2>, Tensor<1>) {
    let ([len, _], counts) = (matrix.dims(), count_nonzero(&matrix));
    let readers = counts.clone().slice(..len).unsqueeze_dim::<2>(1);
    let read = counts.slice(len..).unsqueeze::<2>();
    let magnitudes = finite_magnitudes(matrix.clone());
    let shares = magnitudes.clone() * inverse(magnitudes.max_dim(0));
    let means = shares.clone().sum_dim(0) * inverse(read);
    let typical = shares.clone().matmul(inverse(means).transpose()) * inverse(readers);
    // With a smaller spread, one large weight would swamp the rest of its channel.
    let spreads = typical.max_pair(shares.max_dim(1));
    (matrix * inverse(spreads.clone()), spreads.squeeze_dim(1))
}

/// Whether the `plain` form of `matrix` is about as exact as the `rotated` one. With huge weights or a large shared
/// part it is not, for any input. Each form is its channels' scales and its inputs' spreads. Waits for the device.
pub(super) fn is_as_exact(
    matrix: Tensor<2>,
    plain: [Tensor<1>; 2],
    rotated: [Tensor<1>; 2],
) -> Result<bool, Spoilt> {
    let magnitudes = finite_magnitudes(matrix);
    let to_shares = inverse(magnitudes.clone().max_dim(0));
    let norms = (magnitudes.clone() * to_shares.clone())
        .square()
        .sum_dim(0)
        .sqrt();
    // The error of a weight goes by its channel's scale and its input's spread.
    let worst = |scales: Tensor<1>, squares: Tensor<2>| {
        let errors =
            scales.unsqueeze() * to_shares.clone() * squares.sqrt() * inverse(norms.clone());
        finite_magnitudes(errors).max()
    };
    let [plain_squares, rotated_squares] =
        [&plain, &rotated].map(|[_, spreads]| spreads.clone().square().unsqueeze::<2>());
    let ([plain, _], [rotated, _]) = (plain, rotated);
    let plain = worst(plain, plain_squares.matmul(magnitudes.sign()));
    let rotated = worst(rotated, rotated_squares.sum_dim(1));
    let excess = look_at((plain - rotated * MOST_LOSS).reshape([-1]))?;
    Ok(excess.iter::<f32>().all(|excess| excess <= 0.0))
}

/// A channel that is not finite must not spoil the others, so those values count as zeros.
fn finite_magnitudes(values: Tensor<2>) -> Tensor<2> {
    let magnitudes = values.abs();
    let is_finite = magnitudes.clone().lower_equal_elem(f32::MAX);
    magnitudes.mask_fill(is_finite.bool_not(), 0.0)
}

/// For each row, and then for each column.
fn count_nonzero(matrix: &Tensor<2>) -> Tensor<1> {
    Tensor::from_dispatch(Dispatch::count_nonzero(matrix.clone().into_dispatch()))
}

/// Zero for a size that is zero or subnormal.
fn inverse(sizes: Tensor<2>) -> Tensor<2> {
    let is_zero = sizes.clone().lower_elem(f32::MIN_POSITIVE);
    sizes.recip().mask_fill(is_zero, 0.0)
}
