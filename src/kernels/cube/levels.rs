//! Maps one value to its code and back, given its column's bounds.

use cubecl::prelude::*;

use crate::layout::RecordFormat;

const MIN_RANGE: f32 = RecordFormat::MIN_RANGE;

/// A [`RecordFormat`] in the terms that a kernel is specialised on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Codes {
    pub bits: usize,
    pub is_verbatim: bool,
    /// These two are meaningless at 64 bits.
    pub top: u32,
    cells: u32,
}

impl From<RecordFormat> for Codes {
    fn from(format: RecordFormat) -> Self {
        Self {
            bits: format.bits as usize,
            is_verbatim: format.is_verbatim(),
            top: format.top_code() as u32,
            cells: format.cells() as u32,
        }
    }
}

#[cube]
pub(super) fn cells<F: Float>(#[comptime] codes: Codes) -> F {
    if comptime!(codes.bits == 64) {
        // Not every adapter that runs the other widths can take a 64-bit constant.
        F::new(comptime!(u64::MAX as f32))
    } else {
        F::cast_from(comptime!(codes.cells))
    }
}

#[derive(CubeType)]
pub(super) struct Levels<F: Float> {
    lower: F,
    upper: F,
    /// The width of a cell, and its inverse.
    cell: F,
    per_cell: F,
}

#[cube]
pub(super) fn read_levels<F: Float, W: Int>(
    records: &[W],
    record: usize,
    #[comptime] codes: Codes,
) -> Levels<F> {
    let lower = F::reinterpret(records[record]);
    levels_between::<F>(lower, F::reinterpret(records[record + 1]), codes)
}

#[cube]
pub(super) fn levels_between<F: Float>(lower: F, upper: F, #[comptime] codes: Codes) -> Levels<F> {
    let range = upper - lower;
    let cells = cells::<F>(codes);
    let is_flat = range < F::new(MIN_RANGE);
    Levels::<F> {
        lower,
        upper,
        cell: select(is_flat, F::new(0.0f32), range / cells),
        per_cell: select(is_flat, F::new(0.0f32), cells / range),
    }
}

#[cube]
pub(super) fn code_of<F: Float, W: Int>(
    levels: &Levels<F>,
    value: F,
    #[comptime] codes: Codes,
    #[comptime] splits_at_zero: bool,
) -> W {
    let zero = F::new(0.0f32);
    if comptime!(codes.is_verbatim) {
        W::reinterpret(value)
    } else if comptime!(splits_at_zero) {
        W::cast_from(value >= zero)
    } else if comptime!(codes.bits == 1) {
        W::cast_from(value >= F::new(0.5f32) * (levels.upper + levels.lower))
    } else {
        let top = F::cast_from(comptime!(codes.top));
        // The `min` is for ranges so narrow that `per_cell` overflows.
        let inside = min((value - levels.lower) * levels.per_cell, top);
        let capped = select(value >= levels.upper, top, inside);
        W::cast_from(select(value > levels.lower, capped, zero))
    }
}

#[cube]
pub(super) fn value_of<F: Float, W: Int>(
    levels: &Levels<F>,
    code: W,
    #[comptime] codes: Codes,
) -> F {
    if comptime!(codes.is_verbatim) {
        F::reinterpret(code)
    } else {
        (F::cast_from(code) + F::new(0.5f32)) * levels.cell + levels.lower
    }
}
