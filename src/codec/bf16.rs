use burn::tensor::{DType, Tensor, TensorData};

use super::{Codec, encode_with};
use crate::Result;
use crate::layout::{Columns, Precision, WriteMode};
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

    fn decode(&self, payload: &[u8], values: Tensor<1>, _: &Columns, mode: WriteMode) -> Tensor<1> {
        let padding = &[0, 0][..payload.len() % 4];
        let words = flat::upload([payload, padding].concat(), DType::U32, &values.device());
        flat::widen_from_bf16(words, values, self.0, mode)
    }
}
