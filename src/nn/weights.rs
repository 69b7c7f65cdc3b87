//! A layer's integer weights, at any precision.

use burn::tensor::{DType, Device, Int, Tensor, TensorData};

use super::precision::{LinearPrecision, Scheme};
use crate::Result;
use crate::layout::{Encoding, Precision, Product};
use crate::ops::{BlockWeights, PackedWeights, with_linear_gradients};

#[derive(Clone, Debug)]
#[allow(
    clippy::large_enum_variant,
    reason = "a layer has one, beside its weights"
)]
pub(super) enum Weights {
    Lines(PackedWeights, Product),
    Blocks(BlockWeights),
}

impl Weights {
    /// `matrix` has a column for each output.
    pub fn encode(matrix: Tensor<2>, precision: LinearPrecision) -> Result<Self> {
        let matrix = matrix.without_autodiff().dequantize();
        Ok(match precision.scheme() {
            Scheme::Lines(product) => {
                let encoding = Encoding::PerLine(product.width());
                Self::Lines(
                    PackedWeights::encode(matrix, encoding, Precision::F32)?,
                    product,
                )
            }
            Scheme::Blocks(codes) => Self::Blocks(BlockWeights::encode(matrix, codes)?),
        })
    }

    pub fn zeros(dims: [usize; 2], precision: LinearPrecision, device: &Device) -> Result<Self> {
        Ok(match precision.scheme() {
            Scheme::Lines(product) => Self::Lines(
                PackedWeights::zeros(dims, product.width(), device)?,
                product,
            ),
            Scheme::Blocks(codes) => Self::Blocks(BlockWeights::zeros(dims, codes, device)?),
        })
    }

    /// Returns `[d_input, d_output]`.
    pub fn dims(&self) -> [usize; 2] {
        match self {
            Self::Lines(weights, _) => weights.dims(),
            Self::Blocks(weights) => weights.dims(),
        }
    }

    pub fn device(&self) -> Device {
        self.bias().device()
    }

    pub fn to_device(&self, device: &Device) -> Result<Self> {
        Ok(match self {
            Self::Lines(weights, product) => Self::Lines(weights.to_device(device)?, *product),
            Self::Blocks(weights) => Self::Blocks(weights.to_device(device)?),
        })
    }

    pub fn bias(&self) -> Tensor<1> {
        match self {
            Self::Lines(weights, _) => weights.bias(),
            Self::Blocks(weights) => weights.bias(),
        }
    }

    #[track_caller]
    pub fn with_bias(self, bias: Tensor<1>) -> Self {
        match self {
            Self::Lines(weights, product) => Self::Lines(weights.with_bias(bias), product),
            Self::Blocks(weights) => Self::Blocks(weights.with_bias(bias)),
        }
    }

    /// The shape of [`Self::codes`].
    pub fn codes_dims(&self) -> [usize; 2] {
        match self {
            Self::Lines(weights, _) => [weights.dims()[1], weights.dims()[0]],
            Self::Blocks(weights) => weights.stored_dims(),
        }
    }

    pub fn codes(&self) -> Result<TensorData> {
        match self {
            Self::Lines(weights, _) => weights.codes(),
            Self::Blocks(weights) => weights.words(),
        }
    }

    #[track_caller]
    pub fn with_codes(self, codes: TensorData) -> Self {
        match self {
            Self::Lines(weights, product) => Self::Lines(weights.with_codes(codes), product),
            Self::Blocks(weights) => Self::Blocks(weights.with_words(codes)),
        }
    }

    /// The name and the length of [`Self::float_bits`].
    pub fn float_bits_field(&self) -> (&'static str, usize) {
        match self {
            Self::Lines(weights, _) => ("scale_bits", weights.dims()[1]),
            Self::Blocks(weights) => ("input_bits", weights.dims()[0]),
        }
    }

    /// The floats that go with the codes. They are stored as integers, because adapters and mappers
    /// round every float that they meet, and a scale is often too small for f16.
    pub fn float_bits(&self) -> Result<TensorData> {
        match self {
            Self::Lines(weights, _) => weights.scale_bits(),
            Self::Blocks(weights) => weights.terms(),
        }
    }

    #[track_caller]
    pub fn with_float_bits(self, bits: TensorData) -> Self {
        match self {
            Self::Lines(weights, product) => Self::Lines(weights.with_scale_bits(bits), product),
            Self::Blocks(weights) => Self::Blocks(weights.with_terms(bits)),
        }
    }

    /// The result has no autodiff.
    #[track_caller]
    pub fn multiply<const D: usize>(&self, layer: &str, input: Tensor<D>) -> Result<Tensor<D>> {
        match self {
            Self::Lines(weights, product) => weights.multiply(layer, input, *product),
            Self::Blocks(weights) => weights.multiply(layer, input),
        }
    }

    /// Returns `output`, whose gradient from now on reaches `input` through these weights.
    pub fn with_gradient<const D: usize>(&self, output: Tensor<D>, input: Tensor<D>) -> Tensor<D> {
        let has_rows = input.shape().num_elements() > 0;
        let weight = match self {
            Self::Blocks(weights) if has_rows => return weights.with_gradient(output, input),
            Self::Lines(weights, _) if input.is_tracked() => weights.unquantize(),
            // The weights do not matter here. The call only keeps the output in the input's graph.
            _ => self.bias().unsqueeze::<2>().expand(self.dims()),
        };
        with_linear_gradients(output, input, weight, self.bias())
    }

    /// Returns the rows `ids` of an embedding table, whose weights are always in blocks.
    #[track_caller]
    pub fn look_up(&self, ids: Tensor<2, Int>) -> Tensor<3> {
        let Self::Blocks(weights) = self else {
            unreachable!("a plan gives a table no other precision");
        };
        let ([batch, len], device) = (ids.dims(), ids.device());
        assert!(
            device.clone().without_autodiff() == self.device(),
            "Embedding: the ids are on {device:?}, and the table is on {:?}",
            self.device(),
        );
        let dims = [batch, len, self.dims()[0]];
        let rows = match batch * len {
            0 => Tensor::zeros(dims, (&self.device(), DType::F32)),
            count => weights
                .decode(ids.without_autodiff().reshape([count]))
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
