//! Multiplies rows with packed weights, and applies the scales and the bias.
//!
//! Integer sums are exact, so every kernel gives the same bits.

#[cfg(target_arch = "aarch64")]
mod arm;
pub(super) mod block;
mod floats;
pub(super) mod portable;
#[cfg(test)]
mod tests;
mod tile;
mod winograd;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::borrow::Cow;
use std::ops::Range;

use fearless_simd::{Level, dispatch};
use num_traits::AsPrimitive;

pub(crate) use self::block::Weights;
use self::block::{Block, Cuts, Filled, RowScales, in_blocks};
use self::portable::{Int8, Int16};
use self::tile::{Lines, MANY_ROWS, sweep};
use self::winograd::SplitRows;
use super::isa::Cpu;
use super::panels::{LANES, Step};
use super::vector::Real;
use crate::layout::{Product, Width};

/// Rows of codes, none of which is the type's minimum.
#[derive(Clone, Copy)]
pub(crate) struct Codes<'a, T> {
    pub words: &'a [i32],
    pub scales: &'a [T],
    /// One for each row if the weights have parts, and otherwise none.
    pub offsets: &'a [T],
    /// The sum of each row's codes if the encoder knew them, and otherwise none.
    pub sums: &'a [i32],
}

impl<T> Codes<'_, T> {
    pub(super) fn select(self, rows: Range<usize>) -> Self {
        let row_words = self.words.len() / self.scales.len();
        Self {
            words: &self.words[rows.start * row_words..rows.end * row_words],
            scales: &self.scales[rows.clone()],
            offsets: self.offsets.get(rows.clone()).unwrap_or_default(),
            sums: self.sums.get(rows).unwrap_or_default(),
        }
    }
}

pub(crate) fn multiply_codes<T: Real>(
    cpu: Cpu,
    codes: Codes<T>,
    weights: &Weights<T>,
    product: Product,
) -> Vec<T>
where
    i32: AsPrimitive<T>,
    i64: AsPrimitive<T>,
{
    in_blocks(Cuts::wide(codes.scales.len(), weights), |block| {
        let own = codes.select(block.rows.clone());
        multiply_block(cpu, block, own, weights, product)
    })
}

/// `codes` has the block's rows.
pub(super) fn multiply_block<T: Real>(
    cpu: Cpu,
    block: Block<T>,
    codes: Codes<T>,
    weights: &Weights<T>,
    product: Product,
) -> Filled
where
    i32: AsPrimitive<T>,
    i64: AsPrimitive<T>,
{
    let (level, width) = (cpu.level, product.width());
    let rows = Lines::new(codes.words, codes.words.len() / codes.scales.len());
    let row_scales = RowScales {
        scales: codes.scales,
        are_first: product.is_input_scale_first,
        offsets: codes.offsets,
    };
    let scales = (weights, row_scales);
    let fits_i32 = width == Width::I8 && rows.len <= Width::I32_ROW_WORDS;
    #[cfg(target_arch = "x86_64")]
    if let Some(kernel) = cpu.bytes.filter(|_| fits_i32)
        && let Some(prepared) = x86::Prepared::new(kernel, level, rows)
    {
        let start = |row| match codes.sums.get(row) {
            Some(sum) => -128 * sum,
            None => dispatch!(level, _simd => tile::start_of(rows.line(row))),
        };
        let add = |panels: Lines<Step>, sums: &mut _| prepared.add_products(panels, sums);
        return block.fill(level, scales, start, add);
    }
    #[cfg(target_arch = "aarch64")]
    if let Some(kernel) = cpu.bytes.filter(|_| fits_i32) {
        let prepared = arm::Prepared::new(kernel, rows);
        let add = |panels: Lines<Step>, sums: &mut _| prepared.add_products(panels, sums);
        return block.fill(level, scales, |row| prepared.start(row), add);
    }
    if fits_i32 && rows.count >= MANY_ROWS {
        let rows = dispatch!(level, _simd => SplitRows::new(rows));
        let add = |panels: Lines<Step>, sums: &mut _| add_winograd(level, &rows, panels, sums);
        return block.fill(level, scales, |row| rows.starts[row], add);
    }
    let add = |panels: Lines<Step>, sums: &mut _| add_portable(level, width, rows, panels, sums);
    block.fill(level, scales, |_| 0, add)
}

// These two are apart from the float type, so that they are compiled once.
fn add_winograd(level: Level, rows: &SplitRows, panels: Lines<Step>, sums: &mut [[i32; LANES]]) {
    dispatch!(level, simd => rows.add_products(simd, panels, sums));
}

fn add_portable(
    level: Level,
    width: Width,
    rows: Lines<i32>,
    panels: Lines<Step>,
    sums: &mut [[i64; LANES]],
) {
    match width {
        Width::I8 => dispatch!(level, simd => sweep::<_, 2, 1, 4>(Int8(simd), rows, panels, sums)),
        Width::I16 => {
            dispatch!(level, simd => sweep::<_, 3, 1, 2>(Int16(simd), rows, panels, sums))
        }
    }
}

/// Multiplies rows of `len` floats with int8 weights.
pub(crate) fn multiply_floats(
    level: Level,
    values: &[f32],
    len: usize,
    weights: &Weights<f32>,
) -> Vec<f32> {
    let padded_len = Width::I8.per_word() * weights.panels().len;
    in_blocks(Cuts::wide(values.len() / len, weights), |block| {
        let mut rows = Cow::from(&values[block.rows.start * len..block.rows.end * len]);
        if len < padded_len {
            let mut padded = vec![0.0; block.rows.len() * padded_len];
            for (padded, row) in padded.chunks_mut(padded_len).zip(rows.chunks(len)) {
                padded[..len].copy_from_slice(row);
            }
            rows = padded.into();
        }
        let row_scales = RowScales {
            scales: &vec![1.0; block.rows.len()],
            are_first: false,
            offsets: &[],
        };
        let add = |panels: Lines<Step>, sums: &mut _| {
            dispatch!(level, simd => floats::add_products(simd, &rows, panels, sums));
        };
        block.fill(level, (weights, row_scales), |_| 0.0, add)
    })
}
