use burn::tensor::{DType, Tensor};

use super::interface::{decode_with, encode_with, validate_finite};
use super::{Choice, Codec, Compression, Encoded, Family, Input, Payload, Turn};
use crate::Result;
use crate::layout::{Columns, Precision, WriteMode};
use crate::ops::flat;

impl Compression {
    /// Rounds every value to bf16.
    pub fn bf16() -> Self {
        Self::new(&Bf16Family, 0.0)
    }
}

pub(super) struct Bf16Family;

impl Family for Bf16Family {
    fn names(&self) -> &'static str {
        "bf16"
    }

    fn parse(&self, name: &str) -> Option<Result<Compression>> {
        (name == self.names()).then(|| Ok(Compression::bf16()))
    }

    fn codec(&self, choice: Choice) -> Box<dyn Codec> {
        Box::new(Bf16(choice.precision))
    }
}

/// Sends the upper half of each f32, rounded to nearest.
struct Bf16(Precision);

impl Codec for Bf16 {
    fn column_bytes(&self, len: usize) -> usize {
        2 * len
    }

    fn payload_type(&self) -> DType {
        DType::U32
    }

    fn largest_input(&self) -> f64 {
        Precision::F32.max() / 2.0
    }

    fn encode(&self, input: Input, _: &Columns, _: Turn) -> Encoded {
        encode_with(input, |operands| flat::narrow_to_bf16(operands, self.0))
    }

    fn validate(&self, payload: &[u8], _: &Columns) -> Result<(), String> {
        validate_finite(payload, (f32::INFINITY.to_bits() >> 16) as u16)
    }

    fn decode(
        &self,
        payloads: Payload,
        columns: &Columns,
        spare: Option<Tensor<1>>,
        _: Turn,
    ) -> Tensor<1> {
        decode_with(payloads, spare, columns, self.0.float(), |words, values| {
            flat::widen_from_bf16(words, values, self.0, WriteMode::Overwrite)
        })
    }
}
