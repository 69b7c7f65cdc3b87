//! Maps values to their codes and back, given their column's bounds.

use cubecl::prelude::*;

use super::floats::shrink_for;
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
    cell: F,
    /// A distance times these two is in cells.
    shrink: F,
    per_cell: F,
}

/// The levels between two bounds, given as bit patterns.
#[cube]
pub(super) fn levels_between<F: Float, W: Int>(
    lower: W,
    upper: W,
    #[comptime] codes: Codes,
) -> Levels<F> {
    let (lower, upper) = (F::reinterpret(lower), F::reinterpret(upper));
    let range = upper - lower;
    let (cells, shrink) = (cells::<F>(codes), shrink_for::<F>(range));
    let is_flat = range < F::new(MIN_RANGE);
    Levels::<F> {
        lower,
        upper,
        cell: select(is_flat, F::new(0.0f32), range / cells),
        shrink,
        per_cell: select(is_flat, F::new(0.0f32), cells / (range * shrink)),
    }
}

#[cube]
pub(super) fn codes_of<F: Float, W: Int, N: Size>(
    levels: &Levels<F>,
    values: Vector<F, N>,
    #[comptime] codes: Codes,
    #[comptime] splits_at_zero: bool,
) -> Vector<W, N> {
    let zero = Vector::new(F::new(0.0f32));
    let (lower, upper) = (Vector::new(levels.lower), Vector::new(levels.upper));
    if comptime!(codes.is_verbatim) {
        Vector::<W, N>::reinterpret(values)
    } else if comptime!(splits_at_zero) {
        Vector::<W, N>::cast_from(values.greater_equal(&zero))
    } else if comptime!(codes.bits == 1) {
        let middle = Vector::new(F::new(0.5f32)) * (upper + lower);
        Vector::<W, N>::cast_from(values.greater_equal(&middle))
    } else {
        let top = Vector::new(F::cast_from(comptime!(codes.top)));
        let distance = (values - lower) * Vector::new(levels.shrink);
        // The `min` is for ranges so narrow that `per_cell` overflows.
        let inside = min(distance * Vector::new(levels.per_cell), top);
        let capped = select_many(values.greater_equal(&upper), top, inside);
        let code =
            Vector::<W, N>::cast_from(select_many(values.greater_than(&lower), capped, zero));
        // Whatever a NaN becomes must stay in its slot.
        code & Vector::new(W::cast_from(comptime!(codes.top)))
    }
}

/// The explicit `fma` makes the encoder and the decoder round alike.
#[cube]
pub(super) fn values_of<F: Float, W: Int, N: Size>(
    levels: &Levels<F>,
    code: Vector<W, N>,
    #[comptime] codes: Codes,
) -> Vector<F, N> {
    if comptime!(codes.is_verbatim) {
        Vector::<F, N>::reinterpret(code)
    } else {
        let cells = Vector::<F, N>::cast_from(code) + Vector::new(F::new(0.5f32));
        fma(cells, Vector::new(levels.cell), Vector::new(levels.lower))
    }
}
