//! Turns values and a residual into bytes, and back. Knows nothing of ranks.

mod bf16;
mod compression;
mod dense;
mod quantized;
mod sparse;

use burn::tensor::{Int, Tensor, TensorData};
pub use compression::Compression;

use crate::Result;
use crate::layout::{Columns, WriteMode};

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

    /// Decodes over, or onto, `values`.
    fn decode(
        &self,
        payload: &[u8],
        values: Tensor<1>,
        columns: &Columns,
        mode: WriteMode,
    ) -> Tensor<1>;
}

/// [`Codec::encode`] for a kernel that returns its payload and the new residual.
fn encode_with(
    input: (Tensor<1>, f64),
    residual: &mut Option<Tensor<1>>,
    kernel: impl FnOnce((Tensor<1>, f64), Tensor<1>) -> (Tensor<1, Int>, Tensor<1>),
) -> Result<TensorData> {
    let before = residual.take().unwrap_or_else(|| input.0.zeros_like());
    let (payload, after) = kernel(input, before);
    *residual = Some(after);
    Ok(payload.try_into_data()?)
}
