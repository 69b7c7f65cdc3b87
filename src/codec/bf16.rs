use burn::tensor::{DType, Tensor, TensorData};

use super::{Codec, Payload, Target, encode_with, validate_finite};
use crate::Result;
use crate::layout::{Columns, Precision};
use crate::ops::flat;

/// The upper half of each f32, rounded to nearest.
pub(super) struct Bf16(pub Precision);

impl Codec for Bf16 {
    fn column_bytes(&self, len: usize) -> usize {
        2 * len
    }

    fn encode(
        &self,
        input: (Tensor<1>, f64),
        residual: &mut Option<Tensor<1>>,
        _: &Columns,
    ) -> Result<TensorData> {
        encode_with(input, residual, |input, before| {
            flat::narrow_to_bf16(input, before, self.0)
        })
    }

    fn validate(&self, payload: &[u8], _: &Columns) -> Result<(), String> {
        validate_finite(payload, (f32::INFINITY.to_bits() >> 16) as u16)
    }

    fn decode(&self, payload: Payload, columns: &Columns, target: Target) -> Tensor<1> {
        let (values, mode) = target.resolve(columns, self.0);

        let words = payload.upload(DType::U32, &values.device());
        flat::widen_from_bf16(words, values, self.0, mode)
    }
}
