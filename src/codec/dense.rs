use burn::tensor::{Tensor, TensorData};

use super::Codec;
use crate::Result;
use crate::layout::{Columns, Precision, WriteMode};
use crate::ops::flat;

/// The values as they are. Nothing is lost, so it leaves no residual.
pub(super) struct Dense(pub Precision);

impl Codec for Dense {
    fn column_bytes(&self, len: usize) -> usize {
        len * self.0.bytes()
    }

    fn encode(
        &self,
        (mut values, scale): (Tensor<1>, f64),
        residual: &mut Option<Tensor<1>>,
        _: &Columns,
    ) -> Result<TensorData> {
        if scale != 1.0 {
            values = values * scale;
        }
        // One that was saved under another codec.
        if let Some(residual) = residual.take() {
            values = values + residual;
        }
        Ok(values.try_into_data()?)
    }

    fn decode(&self, payload: &[u8], values: Tensor<1>, _: &Columns, mode: WriteMode) -> Tensor<1> {
        let decoded = flat::upload(payload.to_vec(), self.0.float(), &values.device());
        match mode {
            WriteMode::Overwrite => decoded,
            WriteMode::Add => values + decoded,
        }
    }
}
