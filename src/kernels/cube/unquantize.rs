//! Decodes records.

use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::columns::{BOUNDS, ColumnTable, Table};
use super::cube_shape::CubeShape;
use super::launch::{Grid, buffer, element_types, writable};
use super::levels::{Codes, levels_between, values_of};
use super::tiles::{Role, Share, Teams, Tiling, place_of, role_of, word_of};
use crate::layout::{Columns, RecordFormat, WriteMode};

/// Decodes the payloads in `records` over, or onto, `values`.
pub(crate) fn unquantize(
    records: CubeTensor,
    values: CubeTensor,
    columns: &Columns,
    format: RecordFormat,
    mode: WriteMode,
) -> CubeTensor {
    let records = into_contiguous(records);
    let values = writable(values, mode);
    let table = ColumnTable::quantized(&values, columns, format);
    let tiling = Tiling::of(&[&values], &table, format);
    let Grid { count, dim } = tiling.grid(&values);
    let payload_words = format.words(columns);
    let words = records.meta.num_elements();
    assert!(
        words >= payload_words && words.is_multiple_of(payload_words),
        "unquantize: the records do not fit their columns"
    );
    // SAFETY: a unit's places and words lie within its column, and the table covers the tensors.
    // No index depends on what the records hold.
    unsafe {
        decode::launch_unchecked(
            &values.client,
            count,
            dim,
            tiling.share.lanes,
            buffer(&records),
            buffer(&values),
            table.argument(),
            tiling.argument(),
            payload_words,
            words > payload_words,
            Codes::from(format),
            mode,
            tiling.share,
            tiling.shape,
            element_types(format.precision),
        );
    }
    values
}

#[cube(launch_unchecked)]
fn decode<F: Float, W: Int, N: Size>(
    records: &[W],
    values: &mut [Vector<F, N>],
    table: &Table,
    teams: Teams,
    payload_words: usize,
    #[comptime] has_several: bool,
    #[comptime] codes: Codes,
    #[comptime] mode: WriteMode,
    #[comptime] share: Share,
    #[comptime] shape: CubeShape,
    #[define(F, W)] _types: [ElemType; 2],
) {
    let role = role_of(table, &teams, share, shape);
    let vectors = comptime!(share.vectors());

    // All loads come before any store, so that they can be in flight together.
    let mut sums = Array::<Vector<F, N>>::new(vectors);
    #[unroll]
    for turn in 0..vectors {
        sums[turn] = Vector::new(F::new(0.0f32));
        if comptime!(mode == WriteMode::Add) {
            sums[turn] = values[place_of(&role, turn, share).index];
        }
    }
    if comptime!(has_several) {
        for record in range_stepped(role.column.record, records.len(), payload_words) {
            let more = decode_share::<F, W, N>(records, record, &role, codes, share);
            #[unroll]
            for turn in 0..vectors {
                sums[turn] += more[turn];
            }
        }
    } else {
        let only = decode_share::<F, W, N>(records, role.column.record, &role, codes, share);
        #[unroll]
        for turn in 0..vectors {
            if comptime!(mode == WriteMode::Add) {
                sums[turn] += only[turn];
            } else {
                sums[turn] = only[turn];
            }
        }
    }
    #[unroll]
    for turn in 0..vectors {
        let place = place_of(&role, turn, share);
        if place.is_live {
            values[place.index] = sums[turn];
        }
    }
}

/// This unit's values of the record that starts at word `record`.
#[cube]
fn decode_share<F: Float, W: Int, N: Size>(
    records: &[W],
    record: usize,
    role: &Role,
    #[comptime] codes: Codes,
    #[comptime] share: Share,
) -> Array<Vector<F, N>> {
    let mut words = Array::<Vector<W, N>>::new(share.words);
    #[unroll]
    for turn in 0..share.words {
        let first = min(word_of(role, turn, share), role.column.items - share.lanes);
        let mut packed = Vector::<W, N>::new(W::new(0));
        #[unroll]
        for lane in 0..N::value() {
            packed.insert(lane, records[record + BOUNDS + first + lane]);
        }
        words[turn] = packed;
    }
    let levels = levels_between::<F, W>(records[record], records[record + 1], codes);

    let mut values = Array::<Vector<F, N>>::new(comptime!(share.vectors()));
    #[unroll]
    for turn in 0..comptime!(share.vectors()) {
        let mut code = words[turn / share.slots];
        if comptime!(!codes.is_verbatim) {
            code >>= Vector::new(W::cast_from(place_of(role, turn, share).slot * codes.bits));
            code &= Vector::new(W::cast_from(comptime!(codes.top)));
        }
        values[turn] = values_of::<F, W, N>(&levels, code, codes);
    }
    values
}
