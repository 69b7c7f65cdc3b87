use burn::tensor::Tensor;

use super::arguments::take_residual;
use super::quantize::{check_input, quantize_checked};
use crate::{Quantization, QuantizedMatrix, Result};

/// Quantizes a series of tensors of one shape, and carries what each loses into the next.
///
/// ```
/// use burn::prelude::*;
/// use burn_compress::{Quantization, Quantizer, unquantize_add};
///
/// let gradient = Tensor::<1>::from_floats([1.0, 3.0], &Device::flex());
/// let mut quantizer = Quantizer::new(Quantization::new(1)?);
/// let mut received = gradient.zeros_like();
/// for _ in 0..10 {
///     received = unquantize_add(&quantizer.quantize(gradient.clone())?, received);
/// }
///
/// let total = received + quantizer.residual().unwrap();
/// assert_eq!(total.try_into_vec_as::<f32>()?, [10.0, 30.0]);
/// # Ok::<(), burn_compress::BoxError>(())
/// ```
#[derive(Clone, Debug)]
pub struct Quantizer<const D: usize> {
    quantization: Quantization,
    residual: Option<Tensor<D>>,
}

impl<const D: usize> Quantizer<D> {
    /// A quantizer with no residual yet. The first input sets the shape and the device.
    pub fn new(quantization: Quantization) -> Self {
        Self {
            quantization,
            residual: None,
        }
    }

    /// Calls [`quantize`](crate::quantize) with the residual kept here. An error or a panic over
    /// the arguments leaves the residual as it was.
    pub fn quantize(&mut self, input: Tensor<D>) -> Result<QuantizedMatrix> {
        let format = check_input(&input, self.quantization)?;
        let residual = take_residual("quantize", &mut self.residual, &input);
        let (matrix, residual) = quantize_checked(input, residual, self.quantization, format);
        self.residual = Some(residual);
        Ok(matrix)
    }

    /// What has come in and not yet gone out, or `None` before the first input and after a reset.
    ///
    /// Holding it across the next [`quantize`](Self::quantize) costs that call a copy.
    pub fn residual(&self) -> Option<Tensor<D>> {
        self.residual.clone()
    }

    /// Discards the residual. The next input may have any shape and device.
    pub fn reset_residual(&mut self) {
        self.residual = None;
    }
}
