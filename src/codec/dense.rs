use burn::tensor::{Tensor, TensorData};

use super::{Codec, Payload, Target, validate_finite};
use crate::Result;
use crate::layout::{Columns, Precision};
use crate::ops::device::download;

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
        download(values)
    }

    fn validate(&self, payload: &[u8], _: &Columns) -> Result<(), String> {
        match self.0 {
            Precision::F32 => validate_finite(payload, f32::INFINITY.to_bits()),
            Precision::F64 => validate_finite(payload, f64::INFINITY.to_bits()),
        }
    }

    fn decode(&self, payload: Payload, _: &Columns, target: Target) -> Tensor<1> {
        let upload = |device: &_| payload.upload(self.0.float(), device);
        match target {
            Target::New(device) => upload(device),
            Target::Over(values) => upload(&values.device()),
            Target::Onto(values) => {
                let decoded = upload(&values.device());
                values + decoded
            }
        }
    }

    fn decodes_in_place(&self) -> bool {
        false
    }
}
