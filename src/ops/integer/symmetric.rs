use burn::backend::Dispatch;
use burn::tensor::{DType, FloatDType, Int, Tensor};

use crate::backends::{IntegerOps, check_support};
use crate::layout::{Encoding, Precision, Width};
use crate::ops::flat::{cast, flatten};
use crate::{Error, Result};

/// CNTK's symmetric 16-bit quantizer: one scale for a whole tensor, and no zero point.
///
/// With `largest` the greatest magnitude, `factor = 32767 / (largest * 2^bit_shift)`. A code is
/// `value * factor`, rounded with halves away from zero, and the scale is `1 / factor`.
///
/// A tensor of zeros has scale zero. One that holds NaN or infinity has zero codes and scale NaN.
/// The scale never falls below the smallest normal float, so tinier values lose precision.
///
/// ```
/// use burn::prelude::*;
/// use burn_compress::SymmetricQuantizer;
///
/// let values = Tensor::<1>::from_floats([2.0, -1.0, 0.5], &Device::default());
/// let quantized = SymmetricQuantizer::new(1)?.quantize(values)?;
/// assert_eq!(quantized.codes().try_into_vec_as::<i16>()?, [16384, -8192, 4096]);
/// # Ok::<(), burn_compress::BoxError>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SymmetricQuantizer {
    bit_shift: u32,
}

impl SymmetricQuantizer {
    const MAX_BIT_SHIFT: u32 = 14;

    /// Leaves the top `bit_shift` bits of each code unused, up to 14.
    ///
    /// CNTK needs that room against overflow, and uses 1. Here the default of 0 is as safe, and the
    /// most precise.
    pub fn new(bit_shift: u32) -> Result<Self> {
        if bit_shift > Self::MAX_BIT_SHIFT {
            let reason = format!(
                "{bit_shift} leaves no bits; use 0 to {}",
                Self::MAX_BIT_SHIFT
            );
            return Err(Error::setting("bit shift", reason));
        }
        Ok(Self { bit_shift })
    }

    /// The unused bits of each code.
    pub fn bit_shift(self) -> u32 {
        self.bit_shift
    }

    pub(crate) fn encoding(self) -> Encoding {
        let shift = self.bit_shift;
        Encoding::Whole { shift }
    }

    /// Quantizes `tensor` on its device. The result has no gradient.
    pub fn quantize<const D: usize>(self, tensor: Tensor<D>) -> Result<SymmetricTensor<D>> {
        let (dims, dtype) = (tensor.dims(), tensor.dtype());
        let (precision, len) = (Precision::of(dtype)?, tensor.shape().num_elements());
        let device = tensor.device().without_autodiff();
        check_support(&device, precision, len)?;
        let (words, scale) = if len == 0 {
            (None, Tensor::zeros([1], (&device, precision.float())))
        } else {
            let row = flatten(tensor, precision).reshape([1, len]).into_dispatch();
            let (words, scale) = Dispatch::encode_rows(row, self.encoding(), precision);
            (
                Some(Tensor::from_dispatch(words)),
                Tensor::from_dispatch(scale),
            )
        };
        Ok(SymmetricTensor {
            words,
            scale,
            dims,
            dtype,
        })
    }
}

/// What a [`SymmetricQuantizer`] makes of a tensor. It stays on the tensor's device.
#[derive(Clone, Debug)]
pub struct SymmetricTensor<const D: usize> {
    /// An empty tensor has no words.
    words: Option<Tensor<1, Int>>,
    scale: Tensor<1>,
    dims: [usize; D],
    dtype: DType,
}

impl<const D: usize> SymmetricTensor<D> {
    /// The codes, as i32 because not every GPU has i16.
    pub fn codes(&self) -> Tensor<D, Int> {
        let len = self.dims.iter().product();
        match self.words.clone() {
            Some(words) => codes_of(words, [1, len], Width::I16).reshape(self.dims),
            None => Tensor::zeros(self.dims, (&self.scale.device(), DType::I32)),
        }
    }

    /// The one value by which a code is multiplied to decode it.
    pub fn scale(&self) -> Tensor<1> {
        self.scale.clone()
    }

    /// The codes times the scale, in the tensor's own type.
    pub fn unquantize(&self) -> Tensor<D> {
        if self.words.is_none() {
            return Tensor::zeros(self.dims, (&self.scale.device(), self.dtype));
        }
        let values =
            self.codes().cast(FloatDType::from(self.scale.dtype())) * self.scale().unsqueeze();
        cast(values, self.dtype)
    }
}

/// The codes in padded rows of words, as a matrix of i32.
pub(super) fn codes_of(
    words: Tensor<1, Int>,
    [rows, len]: [usize; 2],
    width: Width,
) -> Tensor<2, Int> {
    let (bits, row_words) = (width.bits() as i32, width.row_words(len));
    let words = words.reshape([rows, row_words]);
    // The sign is extended without a left shift, which NdArray refuses to let overflow.
    let sign = 1 << (bits - 1);
    let slots = (0..width.per_word() as i32).map(|slot| {
        let code = words.clone().bitwise_right_shift_scalar(slot * bits);
        code.bitwise_and_scalar(2 * sign - 1)
            .bitwise_xor_scalar(sign)
            - sign
    });
    let codes = Tensor::stack::<3>(slots.collect(), 2);
    codes
        .reshape([rows, row_words * width.per_word()])
        .narrow(1, 0, len)
}
