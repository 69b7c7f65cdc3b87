use burn::tensor::{DType, Tensor};

use super::interface::{HEADROOM, decode_with, encode_with};
use super::{Choice, Codec, Compression, Encoded, Family, Input, Payload, Subject, Turn};
use crate::Result;
use crate::layout::{Columns, Precision, SignFormat};
use crate::ops::flat;

/// A band of up to this many values keeps all its rows, since its owner has little to do.
const LIGHT_BAND: usize = 1 << 17;

impl Compression {
    /// Sends each value's sign, with a scale for each row and each column of its matrix.
    ///
    /// It is the 1-bit codec to put before Adam, whose settings can stay as they are. A tensor for
    /// which 4 bits are no larger, such as a vector, goes at 4 bits.
    pub fn signs() -> Self {
        Self::new(&SignsFamily, 0.0)
    }
}

pub(super) struct SignsFamily;

impl Family for SignsFamily {
    fn names(&self) -> &'static str {
        "signs"
    }

    fn parse(&self, name: &str) -> Option<Result<Compression>> {
        (name == self.names()).then(|| Ok(Compression::signs()))
    }

    fn fit(&self, plain: Choice, subject: Subject) -> Choice {
        subject.smallest_matrix(plain, |matrix| {
            matrix.bytes(
                subject.shape.num_elements(),
                matrix.width * SignFormat::BAND_ROWS,
            )
        })
    }

    fn codec(&self, choice: Choice) -> Box<dyn Codec> {
        Box::new(Signs(SignFormat {
            width: choice.width,
            precision: choice.precision,
        }))
    }
}

/// Sends one record for each band of rows.
struct Signs(SignFormat);

impl Codec for Signs {
    fn column_bytes(&self, len: usize) -> usize {
        4 * self.0.record_words(len)
    }

    /// A wide matrix with fewer bands than ranks gets lower bands, though each must send its scales.
    fn own_block(&self, len: usize, ranks: usize) -> Option<usize> {
        let (width, most) = (self.0.width, SignFormat::BAND_ROWS);
        let rows = len.div_ceil(ranks).max(LIGHT_BAND).div_ceil(width);
        Some(width * most.min(rows.next_multiple_of(SignFormat::GROUP_ROWS)))
    }

    fn payload_type(&self) -> DType {
        DType::U32
    }

    fn largest_input(&self) -> f64 {
        Precision::F32.max() / HEADROOM
    }

    fn encode(&self, input: Input, bands: &Columns, _: Turn) -> Encoded {
        encode_with(input, |operands| {
            flat::encode_signs(operands, bands, self.0)
        })
    }

    fn validate(&self, payload: &[u8], bands: &Columns) -> Result<(), String> {
        self.0.validate(payload, bands)
    }

    fn decode(
        &self,
        payloads: Payload,
        bands: &Columns,
        spare: Option<Tensor<1>>,
        _: Turn,
    ) -> Tensor<1> {
        let dtype = self.0.precision.float();
        decode_with(payloads, spare, bands, dtype, |records, values| {
            flat::decode_signs(records, values, bands, self.0)
        })
    }
}
