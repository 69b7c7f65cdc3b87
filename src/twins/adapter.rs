//! A LoRA adapter beside a layer's weights. Its factors have the shapes and the paths of Burn's.

use burn::module::{LoraAdapter, Module, ModuleMapper, Param, ParamId};
use burn::tensor::module::{embedding, linear};
use burn::tensor::{Int, Tensor};

use crate::ops::flat::cast;

/// Burn's records have no place for the scale, but they keep ids. So the ids of the two factors differ by
/// this above the scale's bits. Those of Burn's own adapters are random, and say nothing.
const SCALE_MARK: u64 = u32::from_be_bytes(*b"LoRA") as u64;

pub(super) fn new(a: Tensor<2>, b: Tensor<2>, scale: f64) -> LoraAdapter {
    let (a, mut b) = (Param::from_tensor(a), Param::from_tensor(b));
    b.id = ParamId::from(a.id.val() ^ (SCALE_MARK << 32 | u64::from((scale as f32).to_bits())));
    LoraAdapter { a, b, scale }
}

/// A load brings the scale that the factors were trained with.
pub(super) fn map(adapter: LoraAdapter, mapper: &mut impl ModuleMapper) -> LoraAdapter {
    let mut adapter = adapter.map(mapper);
    let difference = adapter.a.id.val() ^ adapter.b.id.val();
    let stored = f32::from_bits(difference as u32);
    if difference >> 32 == SCALE_MARK && stored != adapter.scale as f32 {
        adapter.scale = stored.into();
    }
    adapter
}

/// What it adds to a layer's product. A table has a row for each output.
pub(super) fn multiply<const D: usize>(
    adapter: &LoraAdapter,
    input: Tensor<D>,
    is_table: bool,
) -> Tensor<D> {
    let (a, b) = (adapter.a.val(), adapter.b.val());
    let (first, second) = if is_table {
        (b.transpose(), a.transpose())
    } else {
        (a, b)
    };
    let narrow = linear(cast(input, first.dtype()), first, None);
    linear(narrow * adapter.scale, second, None)
}

/// What it adds to a table's rows.
pub(super) fn look_up(adapter: &LoraAdapter, ids: Tensor<2, Int>) -> Tensor<3> {
    linear(
        embedding(adapter.a.val(), ids) * adapter.scale,
        adapter.b.val(),
        None,
    )
}
