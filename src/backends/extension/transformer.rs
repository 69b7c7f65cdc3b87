use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{Backend, backend_extension};

use crate::layout::{Curve, Mask, Scoring};

/// What a transformer does between its linear layers. Other backends use Burn's ops, which a GPU fuses.
///
/// No tensor is empty or has autodiff, and floats are f32.
#[backend_extension(Flex)]
pub(crate) trait TransformerOps: Backend {
    fn activate(values: FloatTensor<Self>, curve: Curve) -> FloatTensor<Self>;

    /// The activated values times `factors`, which have their shape.
    fn gate(
        values: FloatTensor<Self>,
        factors: FloatTensor<Self>,
        curve: Curve,
    ) -> FloatTensor<Self>;

    /// [`multiply_rotated`](super::RotatedOps::multiply_rotated), and then [`activate`](Self::activate).
    fn multiply_and_activate(
        input: FloatTensor<Self>,
        packed: IntTensor<Self>,
        scales: FloatTensor<Self>,
        terms: FloatTensor<Self>,
        bias: FloatTensor<Self>,
        curve: Curve,
    ) -> FloatTensor<Self>;

    /// [`multiply_rounded`](super::RotatedOps::multiply_rounded), and then [`gate`](Self::gate).
    #[allow(
        clippy::too_many_arguments,
        reason = "an op takes each tensor by itself"
    )]
    fn multiply_and_gate(
        words: IntTensor<Self>,
        row_scales: FloatTensor<Self>,
        offsets: FloatTensor<Self>,
        packed: IntTensor<Self>,
        scales: FloatTensor<Self>,
        terms: FloatTensor<Self>,
        bias: FloatTensor<Self>,
        factors: FloatTensor<Self>,
        curve: Curve,
    ) -> FloatTensor<Self>;

    /// Along the last dimension.
    fn normalise_rms(
        values: FloatTensor<Self>,
        gains: FloatTensor<Self>,
        epsilon: f32,
    ) -> FloatTensor<Self>;

    /// `values` are `[batch, positions, heads, width]`. For each position, `turns` has a cosine for each
    /// value in half a head, and then a sine.
    fn rotate_halves(values: FloatTensor<Self>, turns: FloatTensor<Self>) -> FloatTensor<Self>;

    /// From `[batch, heads, positions, width]` to `[batch, positions, heads * width]`. Keys and values
    /// may have fewer heads, and may be f16.
    fn attend(
        queries: FloatTensor<Self>,
        keys: FloatTensor<Self>,
        values: FloatTensor<Self>,
        masks: Vec<Mask>,
        scoring: Scoring,
    ) -> FloatTensor<Self>;
}
