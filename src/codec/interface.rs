//! The trait that every codec implements, and the helpers that the codecs share.

use std::ops::BitAnd;

use burn::tensor::{DType, Int, Tensor};
use bytemuck::Pod;

use super::Payload;
use crate::layout::{BandFormat, Columns};
use crate::ops::flat::{self, Operands};

/// A way to send flat tensors of one precision.
///
/// A payload is its columns' bytes back to back, and a column's size follows from its length
/// alone. So the all-reduce can cut and join payloads without knowing the codec.
pub(crate) trait Codec: Send + Sync {
    fn column_bytes(&self, len: usize) -> usize;

    /// The values in a block of a tensor of `len`, if the codec cannot take the usual size.
    fn own_block(&self, _len: usize, _ranks: usize) -> Option<usize> {
        None
    }

    /// The type of the tensor that holds a payload.
    fn payload_type(&self) -> DType;

    /// The largest magnitude that is sure not to overflow inside the codec.
    fn largest_input(&self) -> f64;

    /// Whether a GPU needs more than one launch to encode or decode.
    fn takes_many_launches(&self) -> bool {
        false
    }

    /// What to multiply values by so that they arrive at about their full size.
    fn unshrinking_gain(&self) -> f64 {
        1.0
    }

    /// The format of a codec that sends bands of rows. Its residual can be kept in the same rows, with more bits.
    fn band_format(&self) -> Option<BandFormat> {
        None
    }

    /// May write over the values, but not over the old residual, which a failed step still needs.
    /// The same input must give the same bytes, since a commit may encode again.
    fn encode(&self, input: Input, columns: &Columns, turn: Turn) -> Encoded;

    /// Says why a payload of the right length cannot have come from `encode`.
    fn validate(&self, payload: &[u8], columns: &Columns) -> Result<(), String>;

    /// The sum of one or more payloads that lie back to back, added in that order. `spare` is a
    /// tensor of that size whose memory it may take.
    fn decode(
        &self,
        payloads: Payload,
        columns: &Columns,
        spare: Option<Tensor<1>>,
        turn: Turn,
    ) -> Tensor<1>;
}

/// When and where a codec is called, for one that needs random numbers. What `decode` must repeat, such
/// as a rotation, may depend only on the exchange. What `encode` alone draws may depend on the rank too.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Turn {
    /// How many exchanges have come before. It is the same on all ranks, and checkpoints keep it.
    pub exchange: u64,
    /// The calling rank's number among the owners.
    pub rank: usize,
}

/// Stands for `scale * values + residual`. A missing residual counts as zero.
pub(crate) struct Input {
    pub values: Tensor<1>,
    pub scale: f64,
    pub residual: Option<Tensor<1>>,
}

impl Input {
    pub fn into_operands(self) -> Operands {
        let (values, scale) = (self.values, self.scale);
        let zeros = || flat::zeros(values.dims()[0], values.dtype(), &values.device());
        let addend = self.residual.unwrap_or_else(zeros);
        Operands {
            values,
            scale,
            addend,
        }
    }
}

pub(crate) struct Encoded {
    pub payload: Payload,
    /// What the payload lacks, if anything.
    pub residual: Option<Tensor<1>>,
}

/// Inputs stay this factor below overflow, to leave room for a block's sum and for large residuals.
pub(super) const HEADROOM: f64 = (1u64 << 26) as f64;

/// [`Codec::validate`] for bare floats, whose `exponent` bits are all set unless they are finite.
pub(super) fn validate_finite<W>(payload: &[u8], exponent: W) -> Result<(), String>
where
    W: Pod + PartialEq + BitAnd<Output = W>,
{
    let words = payload
        .chunks_exact(size_of::<W>())
        .map(bytemuck::pod_read_unaligned::<W>);
    // No early exit, so that it vectorises.
    if words.fold(false, |found, word| found | (word & exponent == exponent)) {
        return Err("a value is not finite".into());
    }
    Ok(())
}

/// [`Codec::encode`] for a kernel that returns its records and the new residual.
pub(super) fn encode_with(
    input: Input,
    kernel: impl FnOnce(Operands) -> (Tensor<1, Int>, Tensor<1>),
) -> Encoded {
    let (records, residual) = kernel(input.into_operands());
    Encoded {
        payload: Payload::Words(records),
        residual: Some(residual),
    }
}

/// [`Codec::decode`] for a kernel that takes records and a tensor of `dtype` to write over.
pub(super) fn decode_with(
    payloads: Payload,
    spare: Option<Tensor<1>>,
    columns: &Columns,
    dtype: DType,
    kernel: impl FnOnce(Tensor<1, Int>, Tensor<1>) -> Tensor<1>,
) -> Tensor<1> {
    let Payload::Words(records) = payloads else {
        unreachable!("the codec's payload type is an integer");
    };
    let values = spare.unwrap_or_else(|| flat::scratch(columns.values(), dtype, &records.device()));
    kernel(records, values)
}
