//! A layer's integer weights, at any precision.

use burn::tensor::{DType, Device, Int, Tensor};

use super::precision::{LinearPrecision, Scheme};
use crate::Result;
use crate::layout::{Encoding, Precision, Product};
use crate::ops::{
    BlockWeights, PackedWeights, RotatedWeights, with_input_gradient, with_linear_gradients,
};

#[derive(Clone, Debug)]
#[allow(
    clippy::large_enum_variant,
    reason = "a layer has one, beside its weights"
)]
pub(super) enum Weights {
    Lines(PackedWeights, Product),
    Rotated(RotatedWeights),
    Blocks(BlockWeights),
}

impl Weights {
    /// `matrix` has a column for each output. At the default precision, the device is asked whether it is
    /// masked, unless `is_masked` says so.
    pub fn encode(
        matrix: Tensor<2>,
        precision: LinearPrecision,
        is_masked: Option<bool>,
    ) -> Result<Self> {
        let matrix = matrix.without_autodiff().dequantize();
        Ok(match precision.scheme() {
            Scheme::Lines(product) => {
                let encoding = Encoding::PerLine(product.width());
                Self::Lines(
                    PackedWeights::encode(matrix, encoding, Precision::F32)?,
                    product,
                )
            }
            Scheme::Rotated => Self::Rotated(RotatedWeights::encode(matrix, is_masked)?),
            Scheme::Blocks(codes) => Self::Blocks(BlockWeights::encode(matrix, codes)?),
        })
    }

    pub fn zeros(dims: [usize; 2], precision: LinearPrecision, device: &Device) -> Result<Self> {
        Ok(match precision.scheme() {
            Scheme::Lines(product) => Self::Lines(
                PackedWeights::zeros(dims, product.width(), device)?,
                product,
            ),
            Scheme::Rotated => Self::Rotated(RotatedWeights::zeros(dims, device)?),
            Scheme::Blocks(codes) => Self::Blocks(BlockWeights::zeros(dims, codes, device)?),
        })
    }

    pub fn is_masked(&self) -> bool {
        matches!(self, Self::Rotated(weights) if weights.is_masked())
    }

    /// Returns `[d_input, d_output]`.
    pub fn dims(&self) -> [usize; 2] {
        match self {
            Self::Lines(weights, _) => weights.dims(),
            Self::Rotated(weights) => weights.dims(),
            Self::Blocks(weights) => weights.dims(),
        }
    }

    pub fn device(&self) -> Device {
        self.bias().device()
    }

    pub fn to_device(&self, device: &Device) -> Result<Self> {
        Ok(match self {
            Self::Lines(weights, product) => Self::Lines(weights.to_device(device)?, *product),
            Self::Rotated(weights) => Self::Rotated(weights.to_device(device)?),
            Self::Blocks(weights) => Self::Blocks(weights.to_device(device)?),
        })
    }

    pub fn bias(&self) -> Tensor<1> {
        match self {
            Self::Lines(weights, _) => weights.bias(),
            Self::Rotated(weights) => weights.packed().bias(),
            Self::Blocks(weights) => weights.bias(),
        }
    }

    #[track_caller]
    pub fn with_bias(self, bias: Tensor<1>) -> Self {
        match self {
            Self::Lines(weights, product) => Self::Lines(weights.with_bias(bias), product),
            Self::Rotated(weights) => {
                Self::Rotated(weights.with_packed(|packed| packed.with_bias(bias)))
            }
            Self::Blocks(weights) => Self::Blocks(weights.with_bias(bias)),
        }
    }

    /// The result has no autodiff.
    #[track_caller]
    pub fn multiply<const D: usize>(&self, layer: &str, input: Tensor<D>) -> Result<Tensor<D>> {
        match self {
            Self::Lines(weights, product) => weights.multiply(layer, input, *product),
            Self::Rotated(weights) => weights.multiply(layer, input),
            Self::Blocks(weights) => weights.multiply(layer, input),
        }
    }

    /// Returns `output`, whose gradient from now on reaches `input` through these weights.
    pub fn with_gradient<const D: usize>(&self, output: Tensor<D>, input: Tensor<D>) -> Tensor<D> {
        if input.shape().num_elements() == 0 {
            // The weights do not matter here. The call only keeps the output in the input's graph.
            let weight = self.bias().unsqueeze::<2>().expand(self.dims());
            return with_linear_gradients(output, input, (weight, self.bias()), |_| [None, None]);
        }
        let weights = self.clone();
        with_input_gradient(output, input, move || weights.decode(None))
    }

    /// Returns the f32 weights, with a column for each output.
    pub fn matrix(&self) -> Tensor<2> {
        self.decode(None).transpose()
    }

    /// These weights plus `change`, rounded again.
    ///
    /// They lie on their grid, so plain rounding would drop every change of under half a step. The rounding error
    /// of a matrix like them is noise of just that size, which makes such changes arrive on average.
    pub fn plus(&self, change: Tensor<2>, precision: LinearPrecision) -> Result<Self> {
        let matrix = self.matrix();
        let sum = matrix.clone() + change.clone();
        let size = sum.clone().abs().mean_dim(0).clamp_min(f32::MIN_POSITIVE);
        let like = matrix * ((sum.clone() / size * 1e4).sin() * 0.25 + 1.0);
        let noise = Self::encode(like.clone(), precision, None)?.matrix() - like;
        // A larger change scatters the weights by itself.
        let size_of = |values: &Tensor<2>| values.clone().abs().mean_dim(0);
        let is_large = size_of(&change).greater(size_of(&noise) * 2.0);
        let noise = noise.mask_fill(is_large.expand(self.dims()), 0.0);
        Ok(Self::encode(sum + noise, precision, None)?.with_bias(self.bias()))
    }

    /// Returns an f32 row for each of the `wanted` channels, or for all.
    fn decode(&self, wanted: Option<Tensor<1, Int>>) -> Tensor<2> {
        let all = || Tensor::arange(0..self.dims()[1] as i64, (&self.device(), DType::I32));
        match (self, wanted) {
            (Self::Lines(weights, _), None) => weights.unquantize().transpose(),
            (Self::Lines(..), Some(_)) => unreachable!("a plan gives a table no such precision"),
            (Self::Rotated(weights), wanted) => weights.decode(wanted.unwrap_or_else(all)),
            (Self::Blocks(weights), wanted) => weights.decode(wanted.unwrap_or_else(all)),
        }
    }

    /// Returns the rows `ids` of an embedding table.
    #[track_caller]
    pub fn look_up(&self, ids: Tensor<2, Int>) -> Tensor<3> {
        let ([batch, len], device) = (ids.dims(), ids.device());
        assert!(
            device.clone().without_autodiff() == self.device(),
            "Embedding: the ids are on {device:?}, and the table is on {:?}",
            self.device(),
        );
        let dims = [batch, len, self.dims()[0]];
        let rows = match batch * len {
            0 => Tensor::zeros(dims, (&self.device(), DType::F32)),
            count => self
                .decode(Some(ids.without_autodiff().reshape([count])))
                .reshape(dims),
        };
        match device.gradient_checkpointing_strategy() {
            Some(strategy) => rows
                .autodiff()
                .with_gradient_checkpointing_strategy(strategy),
            None => rows,
        }
    }
}
