//! An activation, by itself or as the end of a product.

#[cfg(feature = "flex")]
use burn::backend::Dispatch;
use burn::tensor::Tensor;
use burn::tensor::activation::{gelu, gelu_approximate, silu};

#[cfg(feature = "flex")]
use super::has_kernels;
#[cfg(feature = "flex")]
use crate::backends::{RotatedOps, TransformerOps};
use crate::layout::Curve;
#[cfg(feature = "flex")]
use crate::ops::{RotatedWeights, SharedInput};

pub(crate) struct Activation<const D: usize> {
    pub curve: Curve,
    /// A gate's result is multiplied by these.
    pub factors: Option<Tensor<D>>,
}

impl<const D: usize> From<Curve> for Activation<D> {
    fn from(curve: Curve) -> Self {
        Self {
            curve,
            factors: None,
        }
    }
}

impl<const D: usize> Activation<D> {
    pub fn of(self, values: Tensor<D>) -> Tensor<D> {
        #[cfg(feature = "flex")]
        if has_kernels(&values) && self.has_kernel_for(values.dims()) {
            let values = values.into_dispatch();
            return Tensor::from_dispatch(match self.factors {
                Some(factors) => Dispatch::gate(values, factors.into_dispatch(), self.curve),
                None => Dispatch::activate(values, self.curve),
            });
        }
        let activated = match self.curve {
            Curve::Gelu => gelu(values),
            Curve::TanhGelu => gelu_approximate(values),
            Curve::Silu => silu(values),
        };
        self.factors.into_iter().fold(activated, Tensor::mul)
    }

    /// Of the product of `input` and `weights`, if one kernel can do both.
    #[cfg(feature = "flex")]
    pub fn of_product(
        &self,
        input: &SharedInput<D>,
        weights: &RotatedWeights,
    ) -> Option<Tensor<D>> {
        let (mut dims, [len, channels]) = (input.floats().dims(), weights.dims());
        let fits =
            std::mem::replace(&mut dims[D - 1], channels) == len && self.has_kernel_for(dims);
        if !(fits && has_kernels(input.floats()) && has_kernels(&weights.packed().bias())) {
            return None;
        }
        let [packed, scales, terms, bias] = weights.dispatched();
        let floats = input.floats().clone().into_dispatch();
        Some(Tensor::from_dispatch(
            match self.factors.clone().map(Tensor::into_dispatch) {
                Some(factors) => {
                    let [words, row_scales, offsets] = (input.rounded_for(weights))
                        .unwrap_or_else(|| Dispatch::round_input(floats, terms.clone()).into());
                    Dispatch::multiply_and_gate(
                        words, row_scales, offsets, packed, scales, terms, bias, factors,
                        self.curve,
                    )
                }
                None => {
                    Dispatch::multiply_and_activate(floats, packed, scales, terms, bias, self.curve)
                }
            },
        ))
    }

    #[cfg(feature = "flex")]
    fn has_kernel_for(&self, dims: [usize; D]) -> bool {
        (self.factors.iter()).all(|factors| has_kernels(factors) && factors.dims() == dims)
    }
}
