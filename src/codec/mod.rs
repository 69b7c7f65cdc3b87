//! Turns values and a residual into bytes, and back. Knows nothing of ranks.

mod bf16;
mod compression;
mod dense;
mod payload;
mod quantized;
mod sparse;

use std::ops::BitAnd;

use burn::tensor::{Device, Int, Tensor, TensorData};
use bytemuck::Pod;
pub use compression::Compression;
pub(crate) use payload::Payload;

use crate::Result;
use crate::layout::{Columns, Precision, WriteMode};
use crate::ops::device::download;
use crate::ops::flat;

/// A way to send flat tensors of one precision.
///
/// A payload is its columns' bytes back to back, and a column's size follows from its length
/// alone. So the all-reduce can cut and join payloads without knowing the codec.
pub(crate) trait Codec: Send {
    fn column_bytes(&self, len: usize) -> usize;

    /// Encodes `scale * values + residual` and updates the residual, where `None` is zero.
    /// The result may have padding after the payload.
    fn encode(
        &self,
        input: (Tensor<1>, f64),
        residual: &mut Option<Tensor<1>>,
        columns: &Columns,
    ) -> Result<TensorData>;

    /// Says why a payload of the right length cannot have come from `encode`.
    fn validate(&self, _payload: &[u8], _columns: &Columns) -> Result<(), String> {
        Ok(())
    }

    fn decode(&self, payload: Payload, columns: &Columns, target: Target) -> Tensor<1>;

    /// Whether `Target::Over` saves an allocation.
    fn decodes_in_place(&self) -> bool {
        true
    }
}

/// Where decoded values go.
pub(crate) enum Target<'a> {
    New(&'a Device),
    Over(Tensor<1>),
    /// They are added.
    Onto(Tensor<1>),
}

impl Target<'_> {
    fn resolve(self, columns: &Columns, precision: Precision) -> (Tensor<1>, WriteMode) {
        match self {
            Self::New(device) => {
                let values = flat::zeros(columns.values(), precision.float(), device);
                (values, WriteMode::Overwrite)
            }
            Self::Over(values) => (values, WriteMode::Overwrite),
            Self::Onto(values) => (values, WriteMode::Add),
        }
    }
}

/// [`Codec::validate`] for bare floats, whose `exponent` bits are all set unless they are finite.
fn validate_finite<W>(payload: &[u8], exponent: W) -> Result<(), String>
where
    W: Pod + PartialEq + BitAnd<Output = W>,
{
    let words = payload
        .chunks_exact(size_of::<W>())
        .map(bytemuck::pod_read_unaligned::<W>);
    // No early exit, so that it vectorises.
    match words.fold(false, |found, word| found | (word & exponent == exponent)) {
        true => Err("a value is not finite".into()),
        false => Ok(()),
    }
}

/// [`Codec::encode`] for a kernel that returns its payload and the new residual.
fn encode_with(
    input: (Tensor<1>, f64),
    residual: &mut Option<Tensor<1>>,
    kernel: impl FnOnce((Tensor<1>, f64), Tensor<1>) -> (Tensor<1, Int>, Tensor<1>),
) -> Result<TensorData> {
    let zeros = || flat::zeros(input.0.dims()[0], input.0.dtype(), &input.0.device());
    let before = residual.take().unwrap_or_else(zeros);
    let (payload, after) = kernel(input, before);
    *residual = Some(after);
    download(payload)
}
