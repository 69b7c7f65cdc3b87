//! The RMS norm and rotary positions.

#[cfg(feature = "flex")]
use burn::backend::Dispatch;
use burn::module::Param;
use burn::nn::RmsNorm;
use burn::tensor::Tensor;

#[cfg(feature = "flex")]
use super::has_kernels;
#[cfg(feature = "flex")]
use crate::backends::TransformerOps;

pub(crate) fn normalise_rms<const D: usize>(
    values: Tensor<D>,
    gamma: &Param<Tensor<1>>,
    epsilon: f64,
) -> Tensor<D> {
    #[cfg(feature = "flex")]
    if let gains = gamma.val()
        && has_kernels(&values)
        && has_kernels(&gains)
        && gains.dims() == [values.dims()[D - 1]]
    {
        let (values, gains) = (values.into_dispatch(), gains.into_dispatch());
        return Tensor::from_dispatch(Dispatch::normalise_rms(values, gains, epsilon as f32));
    }
    let gamma = gamma.clone();
    RmsNorm { gamma, epsilon }.forward(values)
}

/// `values` are `[batch, positions, heads, width]`, and `turns` are `[positions, width]`: the cosines of
/// half a head, and then the sines.
pub(crate) fn rotate_halves(values: Tensor<4>, turns: Tensor<2>) -> Tensor<4> {
    #[cfg(feature = "flex")]
    if has_kernels(&values) && has_kernels(&turns) {
        let (values, turns) = (values.into_dispatch(), turns.into_dispatch());
        return Tensor::from_dispatch(Dispatch::rotate_halves(values, turns));
    }
    if values.dims().contains(&0) {
        return values;
    }
    let [positions, width] = turns.dims();
    let turns = turns.cast(values.dtype()).reshape([1, positions, 1, width]);
    let halves =
        |all: Tensor<4>| [0, width / 2].map(|start| all.clone().narrow(3, start, width / 2));
    let ([a, b], [cosines, sines]) = (halves(values), halves(turns));
    let first = a.clone() * cosines.clone() - b.clone() * sines.clone();
    Tensor::cat(vec![first, b * cosines + a * sines], 3)
}
