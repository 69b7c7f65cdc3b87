use burn::tensor::{Tensor, TensorData};

use super::{Codec, Payload, Target, encode_with};
use crate::layout::{Columns, Precision, RecordFormat, Statistic};
use crate::ops::flat;
use crate::{Quantization, Result};

/// One CNTK record for each column.
pub(super) struct Quantized {
    format: RecordFormat,
    statistic: Statistic,
}

impl Quantized {
    pub fn new(quantization: Quantization, precision: Precision) -> Self {
        let format = RecordFormat {
            bits: quantization.bits(),
            precision,
        };
        Self {
            format,
            statistic: quantization.statistic(),
        }
    }
}

impl Codec for Quantized {
    fn column_bytes(&self, len: usize) -> usize {
        self.format.record_words(len) * self.format.precision.bytes()
    }

    fn encode(
        &self,
        input: (Tensor<1>, f64),
        residual: &mut Option<Tensor<1>>,
        columns: &Columns,
    ) -> Result<TensorData> {
        encode_with(input, residual, |input, before| {
            flat::quantize(input, before, columns, self.format, self.statistic)
        })
    }

    fn validate(&self, payload: &[u8], columns: &Columns) -> Result<(), String> {
        self.format.validate(payload, columns)
    }

    fn decode(&self, payload: Payload, columns: &Columns, target: Target) -> Tensor<1> {
        let (values, mode) = target.resolve(columns, self.format.precision);
        let records = payload.upload(self.format.precision.word(), &values.device());
        flat::unquantize(records, values, columns, self.format, mode)
    }
}
