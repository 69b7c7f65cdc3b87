use burn::tensor::{DType, Tensor};

use super::interface::{HEADROOM, decode_with, encode_with};
use super::{Choice, Codec, Compression, Encoded, Family, Input, Payload, Turn};
use crate::layout::{Columns, RecordFormat, Statistic, WriteMode};
use crate::ops::flat;
use crate::{Error, Quantization, Result};

const WIDTHS: [u32; 4] = [1, 2, 4, 8];

impl Compression {
    /// Sends each value's sign, and for each block the mean of either sign.
    pub fn one_bit() -> Self {
        Self::new(&QuantizedFamily, 1.0)
    }

    /// Sends 1, 2, 4 or 8 bits per value. Above 1 bit the levels are spread evenly from each
    /// block's minimum to its maximum.
    pub fn bits(bits: u32) -> Result<Self> {
        if !WIDTHS.contains(&bits) {
            return Err(Error::setting(
                "bits",
                format!("{bits} is not one of 1, 2, 4 and 8"),
            ));
        }
        Ok(Self::new(&QuantizedFamily, bits.into()))
    }

    /// What released codecs fall back to, which must keep its bits whatever the default is.
    pub(super) fn four_bits() -> Self {
        Self::new(&QuantizedFamily, 4.0)
    }
}

/// This family's parameter is the number of bits.
pub(super) struct QuantizedFamily;

impl Family for QuantizedFamily {
    fn names(&self) -> &'static str {
        "1bit, 2bit, 4bit, 8bit"
    }

    fn name(&self, bits: f64) -> String {
        format!("{bits}bit")
    }

    fn parse(&self, name: &str) -> Option<Result<Compression>> {
        let bits = WIDTHS
            .into_iter()
            .find(|&bits| self.name(bits.into()) == name);
        bits.map(Compression::bits)
    }

    fn codec(&self, choice: Choice) -> Box<dyn Codec> {
        let (bits, precision) = (choice.compression.parameter as u32, choice.precision);
        Box::new(Quantized {
            format: RecordFormat { bits, precision },
            statistic: Quantization::of_valid_width(bits).statistic(),
        })
    }
}

/// Sends one CNTK record for each column.
struct Quantized {
    format: RecordFormat,
    statistic: Statistic,
}

impl Codec for Quantized {
    fn column_bytes(&self, len: usize) -> usize {
        self.format.record_words(len) * self.format.precision.bytes()
    }

    fn payload_type(&self) -> DType {
        self.format.precision.word()
    }

    fn largest_input(&self) -> f64 {
        self.format.precision.max() / HEADROOM
    }

    fn encode(&self, input: Input, columns: &Columns, _: Turn) -> Encoded {
        encode_with(input, |operands| {
            flat::quantize(operands, columns, self.format, self.statistic)
        })
    }

    fn validate(&self, payload: &[u8], columns: &Columns) -> Result<(), String> {
        self.format.validate(payload, columns)
    }

    fn decode(
        &self,
        payloads: Payload,
        columns: &Columns,
        spare: Option<Tensor<1>>,
        _: Turn,
    ) -> Tensor<1> {
        let dtype = self.format.precision.float();
        decode_with(payloads, spare, columns, dtype, |records, values| {
            flat::unquantize(records, values, columns, self.format, WriteMode::Overwrite)
        })
    }
}
