use burn::tensor::{DType, Device, Tensor};

use crate::backends::check_support;
use crate::layout::{Precision, Product};
use crate::ops::PackedWeights;
use crate::{Error, Result, SymmetricQuantizer};

const NAME: &str = "QuantizedMultiplier";

/// CNTK's product of two float matrices through 16-bit integers.
///
/// `a` is `[m, k]` and `b` is `[k, n]`. Each has its own [`SymmetricQuantizer`], and an output is
/// `sum * scale_b * scale_a`. Sums are exact for any `k`, where CNTK's overflow from 8.
///
/// One operand can be a constant, which is quantized and packed once. Products have no gradient;
/// [`QuantizedLinear`](crate::QuantizedLinear) has one. NaN or infinity anywhere in an operand makes
/// the whole product NaN, since the operand has one scale.
///
/// ```
/// use burn::prelude::*;
/// use burn_compress::QuantizedMultiplier;
///
/// let device = Device::default();
/// let mut multiplier = QuantizedMultiplier::default();
/// multiplier.set_constant_b(Tensor::from_floats([[1.0], [2.0]], &device))?;
///
/// let product = multiplier.multiply_constant(Tensor::from_floats([[3.0, 4.0]], &device))?;
/// assert!((product.into_scalar::<f32>() - 11.0).abs() < 1e-3);
/// # Ok::<(), burn_compress::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct QuantizedMultiplier {
    quantizer_a: SymmetricQuantizer,
    quantizer_b: SymmetricQuantizer,
    constant: Option<Operand>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Side {
    A,
    B,
}

/// A quantized operand.
#[derive(Clone, Debug)]
struct Operand {
    side: Side,
    dims: [usize; 2],
    dtype: DType,
    device: Device,
    /// The packed matrix, unless it is empty. The operand `a` is packed transposed.
    packed: Option<PackedWeights>,
}

impl QuantizedMultiplier {
    /// A multiplier with no constant.
    pub fn new(quantizer_a: SymmetricQuantizer, quantizer_b: SymmetricQuantizer) -> Self {
        Self {
            quantizer_a,
            quantizer_b,
            constant: None,
        }
    }

    /// Makes `a` the constant, in place of any earlier `a`. Fails if `b` is constant.
    pub fn set_constant_a(&mut self, a: Tensor<2>) -> Result<()> {
        self.set_constant(Side::A, a)
    }

    /// Makes `b` the constant, in place of any earlier `b`. Fails if `a` is constant.
    pub fn set_constant_b(&mut self, b: Tensor<2>) -> Result<()> {
        self.set_constant(Side::B, b)
    }

    /// Forgets the constant.
    pub fn clear_constant(&mut self) {
        self.constant = None;
    }

    /// Quantizes both operands and multiplies them, whether or not there is a constant.
    ///
    /// # Panics
    ///
    /// If their inner sizes, types or devices differ.
    #[track_caller]
    pub fn multiply(&self, a: Tensor<2>, b: Tensor<2>) -> Result<Tensor<2>> {
        self.multiply_operand(&self.quantize(Side::B, b)?, a)
    }

    /// Multiplies the constant with `other`, which takes the free side. Fails if there is none.
    ///
    /// # Panics
    ///
    /// If their inner sizes, types or devices differ.
    #[track_caller]
    pub fn multiply_constant(&self, other: Tensor<2>) -> Result<Tensor<2>> {
        let reason = "there is none; call `set_constant_a` or `set_constant_b` first";
        let constant = self.constant.as_ref();
        self.multiply_operand(
            constant.ok_or_else(|| Error::setting("constant", reason))?,
            other,
        )
    }

    fn set_constant(&mut self, side: Side, matrix: Tensor<2>) -> Result<()> {
        if self
            .constant
            .as_ref()
            .is_some_and(|constant| constant.side != side)
        {
            let reason = "the other operand is constant already; call `clear_constant` first, or \
                          multiply two constants once and keep the product";
            return Err(Error::setting("constant", reason));
        }
        self.constant = Some(self.quantize(side, matrix)?);
        Ok(())
    }

    fn quantize(&self, side: Side, matrix: Tensor<2>) -> Result<Operand> {
        let matrix = matrix.without_autodiff();
        let (dims, dtype, device) = (matrix.dims(), matrix.dtype(), matrix.device());
        let precision = Precision::of(dtype)?;
        check_support(&device, precision, 0)?;
        let (matrix, quantizer) = match side {
            Side::A => (matrix.transpose(), self.quantizer_a),
            Side::B => (matrix, self.quantizer_b),
        };
        let pack = || PackedWeights::encode(matrix, quantizer.encoding(), precision);
        let packed = (!dims.contains(&0)).then(pack).transpose()?;
        Ok(Operand {
            side,
            dims,
            dtype,
            device,
            packed,
        })
    }

    #[track_caller]
    fn multiply_operand(&self, operand: &Operand, other: Tensor<2>) -> Result<Tensor<2>> {
        let other = other.without_autodiff();
        let mut sides = [
            (other.dims(), other.dtype(), other.device()),
            (operand.dims, operand.dtype, operand.device.clone()),
        ];
        if operand.side == Side::A {
            sides.reverse();
        }
        let [a, b] = sides;
        assert!(
            a.0[1] == b.0[0] && a.1 == b.1 && a.2 == b.2,
            "{NAME}: cannot multiply {a:?} with {b:?}"
        );
        // CubeCL's CPU runtime cannot read an empty tensor that has been transposed.
        let has_values = !other.dims().contains(&0);
        let Some(packed) = operand.packed.as_ref().filter(|_| has_values) else {
            return Ok(Tensor::zeros(
                [a.0[0], b.0[1]],
                (&operand.device, operand.dtype),
            ));
        };
        let product = |quantizer: SymmetricQuantizer| Product {
            input: Some(quantizer.encoding()),
            is_input_scale_first: operand.side == Side::A,
        };
        match operand.side {
            Side::B => packed.multiply(NAME, other, product(self.quantizer_a)),
            // The kernels want the packed side on the right, and (ab)' = b'a'.
            Side::A => packed
                .multiply(NAME, other.transpose(), product(self.quantizer_b))
                .map(Tensor::transpose),
        }
    }
}
