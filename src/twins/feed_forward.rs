use burn::module::Module;
use burn::nn::activation::Activation;
use burn::nn::{self, Dropout, transformer};
use burn::tensor::Tensor;

use super::{Gelu, Linear};
use crate::layout::Curve;
use crate::ops::transformer::activate_and_multiply;

/// The twin of [`transformer::PositionWiseFeedForward`].
#[derive(Module, Debug)]
#[allow(missing_docs, reason = "they are Burn's")]
#[non_exhaustive]
pub struct PositionWiseFeedForward {
    pub linear_inner: Linear,
    pub linear_outer: Linear,
    pub dropout: Dropout,
    #[module(skip)]
    pub activation: Activation,
}

twin_of!(transformer::PositionWiseFeedForward => PositionWiseFeedForward:
    linear_inner, linear_outer, dropout, activation);

impl PositionWiseFeedForward {
    /// As Burn's.
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        let hidden = self.linear_inner.forward(input);
        let hidden = match &self.activation {
            Activation::Gelu(gelu) => Gelu::from(gelu.clone()).forward(hidden),
            other => other.forward(hidden),
        };
        self.linear_outer.forward(self.dropout.forward(hidden))
    }
}

/// The twin of [`nn::SwiGlu`].
#[derive(Module, Debug)]
#[allow(missing_docs, reason = "they are Burn's")]
#[non_exhaustive]
pub struct SwiGlu {
    pub linear_inner: Linear,
    pub linear_outer: Linear,
}

twin_of!(nn::SwiGlu => SwiGlu: linear_inner, linear_outer);

impl SwiGlu {
    /// As Burn's.
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        let gates = self.linear_inner.forward(input.clone());
        activate_and_multiply(gates, self.linear_outer.forward(input), Curve::Silu)
    }
}
