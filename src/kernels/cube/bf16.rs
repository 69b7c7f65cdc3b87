//! Rounds to bf16 with a residual, and widens again. Done on the bits, since most adapters have
//! no bf16 type.

use burn::backend::cubecl::dtype_to_storage_type;
use burn::tensor::DType;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::launch::{Grid, allocate, buffer, scalar, writable};
use crate::layout::{Precision, WriteMode};

/// Rounds `scale * values + addend`, which must be finite. Returns two values to a word, and the
/// error in place of `values`.
pub(crate) fn narrow(
    values: CubeTensor,
    scale: f64,
    addend: CubeTensor,
    precision: Precision,
) -> (CubeTensor, CubeTensor) {
    let input = into_contiguous(addend);
    let residual = writable(values, WriteMode::Add);
    let len = input.meta.num_elements().div_ceil(2);
    let words = allocate(&input, len, DType::U32);
    let grid = Grid::covering(&input, len);
    narrow_pairs::launch(
        &input.client,
        grid.count,
        grid.dim,
        buffer(&input),
        buffer(&residual),
        buffer(&words),
        scalar(scale, precision),
        dtype_to_storage_type(input.dtype),
    );
    (words, residual)
}

/// Decodes the payloads in `words` over, or onto, `values`.
pub(crate) fn widen(words: CubeTensor, values: CubeTensor, mode: WriteMode) -> CubeTensor {
    let words = into_contiguous(words);
    let values = writable(values, mode);
    let grid = Grid::covering(&values, values.meta.num_elements());
    widen_values::launch(
        &values.client,
        grid.count,
        grid.dim,
        buffer(&words),
        buffer(&values),
        mode,
        dtype_to_storage_type(values.dtype),
    );
    values
}

#[cube(launch)]
fn narrow_pairs<F: Float>(
    input: &[F],
    residual: &mut [F],
    words: &mut [u32],
    scale: InputScalar,
    #[define(F)] _type: ElemType,
) {
    if ABSOLUTE_POS < words.len() {
        let mut word = 0u32;
        #[unroll]
        for slot in 0..2usize {
            let index = 2 * ABSOLUTE_POS + slot;
            if index < input.len() {
                let value = residual[index] * scale.get::<F>() + input[index];
                let half = round_to_bf16(f32::cast_from(value));
                residual[index] = value - value_of::<F>(half);
                word |= half << (16 * slot as u32);
            }
        }
        words[ABSOLUTE_POS] = word;
    }
}

#[cube(launch)]
fn widen_values<F: Float>(
    words: &[u32],
    values: &mut [F],
    #[comptime] mode: WriteMode,
    #[define(F)] _type: ElemType,
) {
    let index = ABSOLUTE_POS;
    if index < values.len() {
        let (shift, payload_words) = (16 * (index % 2) as u32, values.len().div_ceil(2));
        let mut sum = value_of::<F>(words[index / 2] >> shift);
        if comptime!(mode == WriteMode::Add) {
            sum += values[index];
        }
        for word in range_stepped(payload_words + index / 2, words.len(), payload_words) {
            sum += value_of::<F>(words[word] >> shift);
        }
        values[index] = sum;
    }
}

/// To nearest, ties to even. Not for NaN.
#[cube]
pub(super) fn round_to_bf16(value: f32) -> u32 {
    let bits = u32::reinterpret(value);
    (bits + 0x7fff + ((bits >> 16) & 1)) >> 16
}

/// The value of the low 16 bits.
#[cube]
pub(super) fn value_of<F: Float>(half: u32) -> F {
    F::cast_from(f32::reinterpret(half << 16))
}
