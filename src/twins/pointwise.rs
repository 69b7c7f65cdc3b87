//! The twins that have no linear layer. They are only faster than Burn's, for inference on a CPU.

use burn::module::{Module, Param};
use burn::nn;
use burn::tensor::Tensor;

use super::Linear;
use crate::layout::Curve;
use crate::ops::SharedInput;
use crate::ops::transformer::{Activation, normalise_rms};

/// The twin of [`nn::Gelu`].
#[derive(Module, Debug)]
#[allow(missing_docs, reason = "they are Burn's")]
#[non_exhaustive]
pub struct Gelu {
    pub approximate: bool,
}

twin_of!(nn::Gelu => Gelu: approximate);

impl Gelu {
    /// As Burn's.
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        self.activation().of(input)
    }

    /// Of what `layer` makes of `input`. A frozen layer then activates its outputs while they are in the cache.
    #[track_caller]
    pub fn after<const D: usize>(&self, layer: &Linear, input: Tensor<D>) -> Tensor<D> {
        layer
            .0
            .forward_into(&SharedInput::new(input), self.activation())
    }

    fn activation<const D: usize>(&self) -> Activation<D> {
        match self.approximate {
            true => Curve::TanhGelu.into(),
            false => Curve::Gelu.into(),
        }
    }
}

/// The twin of [`nn::RmsNorm`].
#[derive(Module, Debug)]
#[allow(missing_docs, reason = "they are Burn's")]
#[non_exhaustive]
pub struct RmsNorm {
    pub gamma: Param<Tensor<1>>,
    pub epsilon: f64,
}

twin_of!(nn::RmsNorm => RmsNorm: gamma, epsilon);

impl RmsNorm {
    /// As Burn's.
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        normalise_rms(input, &self.gamma, self.epsilon)
    }
}
