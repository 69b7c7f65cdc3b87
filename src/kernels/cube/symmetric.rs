//! Turns rows of floats into symmetric integer codes.

use burn::tensor::DType;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::cube_shape::{CubeShape, cube_max};
use super::floats::{divide, is_finite, largest_lane, magnitudes, nan};
use super::launch::{Grid, WARP, allocate, buffer, element_types, lanes_for, scalar};
use super::quads::Quad;
use super::scan::scan;
use crate::layout::{Encoding, Precision, ScanSum};

/// The quads of a cube, where the scale is known beforehand and cubes can share a row.
const PIECE_QUADS: usize = 4096;
/// Quads that a unit asks for at once, to hide the latency of memory.
const LOADS: usize = 4;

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
    let row_quads = row_words * encoding.width().per_word() / 4;
    let (scanned, piece_quads) = if is_whole {
        (
            scan(
                std::array::from_fn(|_| values.clone()),
                1,
                ScanSum::Nothing,
                precision,
            ),
            PIECE_QUADS,
        )
    } else {
        (values.clone(), row_quads)
    };
    let shape = CubeShape::of(&values, precision);
    let shape = if row_quads <= LOADS * WARP {
        shape.with_units(WARP.min(shape.units))
    } else {
        shape
    };
    let cubes = rows * row_quads.div_ceil(piece_quads);
    let Grid { count, dim } = Grid::of_cubes(&values, cubes, shape.units);
    let smallest = match precision {
        Precision::F32 => f32::MIN_POSITIVE.into(),
        Precision::F64 => f64::MIN_POSITIVE,
    };
    // SAFETY: the kernel clamps its reads to a row, and writes only that row's words and scale.
    unsafe {
        encode_row::launch_unchecked(
            &values.client,
            count,
            dim,
            lanes_for(&[&values], len),
            buffer(&values),
            buffer(&scanned),
            buffer(&words),
            buffer(&scales),
            scalar(encoding.top(), precision),
            scalar(encoding.top() * smallest, precision),
            len,
            row_quads,
            piece_quads,
            encoding.width().per_word(),
            is_whole,
            shape,
            element_types(precision),
        );
    }
    (words, scales)
}

#[cube(launch_unchecked)]
fn encode_row<F: Float, W: Int, N: Size>(
    patterns: &[Vector<W, N>],
    scanned: &[W],
    words: &mut [u32],
    scales: &mut [W],
    top: InputScalar,
    floor: InputScalar,
    len: usize,
    row_quads: usize,
    piece_quads: usize,
    #[comptime] per_word: usize,
    #[comptime] is_whole: bool,
    #[comptime] shape: CubeShape,
    #[define(F, W)] _types: [ElemType; 2],
) {
    let pieces = row_quads.div_ceil(piece_quads);
    let (row, unit) = (CUBE_POS / pieces, UNIT_POS as usize);
    if row >= scales.len() {
        terminate!();
    }
    let start = CUBE_POS % pieces * piece_quads + unit;
    let end = min(start - unit + piece_quads, row_quads);

    let mut own = W::new(0);
    if is_whole {
        for part in range_stepped(unit, scanned.len() / 2, shape.units) {
            own = max(own, scanned[2 * part]);
        }
    } else {
        for first in range_stepped(start, end, LOADS * shape.units) {
            #[unroll]
            for load in 0..LOADS {
                let quad = quad_at::<W, N>(patterns, row, len, first + load * shape.units);
                own = max(own, largest_lane(magnitudes(quad)));
            }
        }
    }
    let largest = cube_max::<W>(own, shape);
    let is_finite = is_finite::<F, W>(largest);
    let (factor, scale) = rounding_of::<F, W>(largest, top.get::<F>(), floor.get::<F>());
    if start == 0 {
        scales[row] = scale;
    }

    let quad_words = comptime!(4 / per_word);
    for first in range_stepped(start, end, LOADS * shape.units) {
        let mut quads = Array::<Quad<W>>::new(LOADS);
        #[unroll]
        for load in 0..LOADS {
            quads[load] = quad_at::<W, N>(patterns, row, len, first + load * shape.units);
        }
        #[unroll]
        for load in 0..LOADS {
            let (quad, values) = (
                first + load * shape.units,
                Quad::<F>::reinterpret(quads[load]),
            );
            #[unroll]
            for word in 0..quad_words {
                let packed = select(is_finite, pack::<F>(values, factor, word, per_word), 0);
                if quad < end {
                    words[(row * row_quads + quad) * quad_words + word] = packed;
                }
            }
        }
    }
}

/// The factor that takes the `largest` magnitude to `top`, and the bits of the scale that undoes it.
#[cube]
pub(super) fn rounding_of<F: Float, W: Int>(largest: W, top: F, floor: F) -> (F, W) {
    let factor = divide::<F>(top, max(F::reinterpret(largest), floor));
    let scale = W::reinterpret(divide::<F>(F::new(1.0f32), factor));
    let scale = select(largest > W::new(0), scale, W::new(0));
    (
        factor,
        select(is_finite::<F, W>(largest), scale, nan::<W>()),
    )
}

/// Quad number `quad` of a row, with zeros beyond the row's end.
#[cube]
pub(super) fn quad_at<W: Int, N: Size>(
    patterns: &[Vector<W, N>],
    row: usize,
    len: usize,
    quad: usize,
) -> Quad<W> {
    let lanes = N::value();
    let mut result = Quad::<W>::new(W::new(0));
    #[unroll]
    for part in 0..comptime!(4 / lanes) {
        let index = 4 * quad + part * lanes;
        let vector = patterns[(row * len + min(index, len - lanes)) / lanes];
        #[unroll]
        for lane in 0..lanes {
            let pattern = select(index < len, vector.extract(lane), W::new(0));
            result.insert(comptime!(part * lanes + lane), pattern);
        }
    }
    result
}

/// Word number `word` of a quad's codes.
#[cube]
pub(super) fn pack<F: Float>(
    values: Quad<F>,
    factor: F,
    #[comptime] word: usize,
    #[comptime] per_word: usize,
) -> u32 {
    let bits = comptime!(32 / per_word as u32);
    let mut packed = 0u32;
    #[unroll]
    for slot in 0..per_word {
        let value = values.extract(comptime!(word * per_word + slot));
        // Counting halves rounds them away from zero with no float addition to be fused.
        let halves = i32::cast_from(value * (factor + factor));
        let code = select(halves < 0, halves >> 1, (halves + 1) >> 1);
        let code = u32::reinterpret(code) & comptime!(u32::MAX >> (32 - bits));
        packed |= code << (slot as u32 * bits);
    }
    packed
}
