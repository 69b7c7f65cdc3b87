//! Turns rows of floats into symmetric integer codes.

use burn::tensor::DType;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::launch::{Grid, WARP, allocate, buffer, cube_units, element_types, scalar};
use super::scan::scan;
use crate::layout::{Encoding, Precision};

/// The words of a cube, where the scale is known beforehand and cubes can share a row.
const PIECE_WORDS: usize = 4096;

/// Encodes along the last dimension. Returns the padded words of the rows, and a scale for each.
pub(crate) fn encode_rows(
    values: CubeTensor,
    encoding: Encoding,
    precision: Precision,
) -> (CubeTensor, CubeTensor) {
    let values = into_contiguous(values);
    let len = values.meta.shape()[values.meta.num_dims() - 1];
    let (rows, row_words) = (
        values.meta.num_elements() / len,
        encoding.width().row_words(len),
    );
    let words = allocate(&values, rows * row_words, DType::I32);
    let scales = allocate(&values, rows, values.dtype);

    let is_whole = matches!(encoding, Encoding::Whole { .. });
    let (scanned, piece_words) = match is_whole {
        true => (scan(values.clone(), precision), PIECE_WORDS),
        false => (values.clone(), row_words),
    };
    let units = match row_words {
        ..=128 => WARP.min(cube_units(&values)),
        _ => cube_units(&values),
    };
    let grid = Grid::of_cubes(&values, rows * row_words.div_ceil(piece_words), units);
    let [float, word] = element_types(precision);
    let smallest = match precision {
        Precision::F32 => f32::MIN_POSITIVE.into(),
        Precision::F64 => f64::MIN_POSITIVE,
    };
    encode::launch(
        &values.client,
        grid.count,
        grid.dim,
        buffer(&values),
        buffer(&scanned),
        buffer(&words),
        buffer(&scales),
        scalar(encoding.top(), precision),
        scalar(encoding.top() * smallest, precision),
        len,
        row_words,
        piece_words,
        encoding.width().per_word(),
        is_whole,
        units,
        [float, word],
    );
    (words, scales)
}

/// Floats are read as bit patterns, since a GPU compiler may assume that none is NaN.
#[cube(launch)]
fn encode<F: Float, W: Int>(
    values: &[W],
    scanned: &[W],
    words: &mut [u32],
    scales: &mut [W],
    top: InputScalar,
    floor: InputScalar,
    len: usize,
    row_words: usize,
    piece_words: usize,
    #[comptime] per_word: usize,
    #[comptime] is_whole: bool,
    #[comptime] units: usize,
    #[define(F, W)] _types: [ElemType; 2],
) {
    let pieces = row_words.div_ceil(piece_words);
    let row = CUBE_POS / pieces;
    if row >= scales.len() {
        terminate!();
    }
    let (unit, one) = (UNIT_POS as usize, W::new(1));
    let first = CUBE_POS % pieces * piece_words + unit;
    let end = min(first - unit + piece_words, row_words);

    let mut own = W::new(0);
    if is_whole {
        for part in range_stepped(unit, scanned.len() / 2, units) {
            own = max(own, scanned[2 * part]);
        }
    } else {
        for word in range_stepped(first, end, units) {
            #[unroll]
            for slot in 0..per_word {
                let pattern = values[row * len + min(word * per_word + slot, len - 1)];
                own = max(own, (pattern << one) >> one);
            }
        }
    }
    let largest = cube_max::<W>(own, units);
    let is_finite = largest <= W::reinterpret(F::max_value());
    let factor = top.get::<F>() / max(F::reinterpret(largest), floor.get::<F>());
    if first == 0 {
        let scale = W::reinterpret(F::new(1.0f32) / factor);
        let nan = (W::new(0) - one) >> one;
        scales[row] = select(
            is_finite,
            select(largest > W::new(0), scale, W::new(0)),
            nan,
        );
    }

    let bits = comptime!(32 / per_word as u32);
    for word in range_stepped(first, end, units) {
        let mut packed = 0u32;
        #[unroll]
        for slot in 0..per_word {
            let index = word * per_word + slot;
            let value = F::reinterpret(values[row * len + min(index, len - 1)]);
            // Counting halves rounds them away from zero with no float addition to be fused.
            let halves = i32::cast_from(value * (factor + factor));
            let code = select(halves < 0, halves >> 1, (halves + 1) >> 1);
            let code = u32::reinterpret(code) & comptime!(u32::MAX >> (32 - bits));
            packed |= select(index < len, code, 0) << (slot as u32 * bits);
        }
        words[row * row_words + word] = select(is_finite, packed, 0);
    }
}

/// The largest `own` of all units. Every unit of the cube must call it.
#[cube]
fn cube_max<W: Int>(own: W, #[comptime] units: usize) -> W {
    let fan = comptime!(1usize << units.ilog2().div_ceil(2));
    let groups = comptime!(units / fan);
    let unit = UNIT_POS as usize;
    let mut shared = Shared::<[W]>::new_slice(units + groups);
    shared[unit] = own;
    sync_cube();
    let mut largest = own;
    if unit < groups {
        #[unroll]
        for member in 1..fan {
            largest = max(largest, shared[unit + member * groups]);
        }
        shared[units + unit] = largest;
    }
    sync_cube();
    #[unroll]
    for group in 0..groups {
        largest = max(largest, shared[units + group]);
    }
    largest
}
