use burn::tensor::{DType, Tensor, TensorData};

use super::{Codec, Payload, Target, encode_with};
use crate::Result;
use crate::layout::{Columns, SparseFormat};
use crate::ops::flat;

/// Each column's largest magnitudes, with their indices.
pub(super) struct Sparse(pub SparseFormat);

impl Codec for Sparse {
    fn column_bytes(&self, len: usize) -> usize {
        4 * self.0.record_words(len)
    }

    fn encode(
        &self,
        input: (Tensor<1>, f64),
        residual: &mut Option<Tensor<1>>,
        columns: &Columns,
    ) -> Result<TensorData> {
        encode_with(input, residual, |input, before| {
            flat::top_k(input, before, columns, self.0)
        })
    }

    fn validate(&self, payload: &[u8], columns: &Columns) -> Result<(), String> {
        self.0.validate(payload, columns)
    }

    fn decode(&self, payload: Payload, columns: &Columns, target: Target) -> Tensor<1> {
        let (values, mode) = target.resolve(columns, self.0.precision);
        let records = payload.upload(DType::U32, &values.device());
        flat::scatter(records, values, columns, self.0, mode)
    }
}
