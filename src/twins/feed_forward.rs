use burn::module::Module;
use burn::nn::activation::Activation;
use burn::nn::{self, Dropout, transformer};
use burn::tensor::Tensor;

use super::{Gelu, Linear, share_input};
use crate::layout::Curve;
use crate::ops::{self, SharedInput};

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
        let hidden = match &self.activation {
            Activation::Gelu(gelu) => Gelu::from(gelu.clone()).after(&self.linear_inner, input),
            other => other.forward(self.linear_inner.forward(input)),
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

twin_of!(nn::SwiGlu => SwiGlu: linear_inner, linear_outer => then with_siblings);

impl SwiGlu {
    fn with_siblings(mut self) -> Self {
        share_input([&mut self.linear_inner, &mut self.linear_outer]);
        self
    }

    /// As Burn's.
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        let input = &SharedInput::new(input);
        let (curve, factors) = (Curve::Silu, Some(self.linear_outer.0.forward_shared(input)));
        (self.linear_inner.0).forward_into(input, ops::transformer::Activation { curve, factors })
    }
}
