//! Decodes bands of any bits.

use cubecl::prelude::*;

use super::tile::{QUAD, ROWS, TILE_WIDTH, band_of, factor_of, is_live};
use crate::kernels::cube::bf16::value_of;
use crate::kernels::cube::columns::{ITEMS, Table, column_of};

/// A unit takes one vector in each of a few rows.
#[cube(launch_unchecked)]
pub(super) fn decode_bands<F: Float, N: Size>(
    records: &[u32],
    values: &mut [Vector<F, N>],
    table: &Table,
    vectors: usize,
    width: usize,
    payload_words: usize,
    #[comptime] bits: usize,
    #[define(F)] _type: ElemType,
) {
    if ABSOLUTE_POS < vectors {
        let lanes = N::value();
        let place = column_of(table, ABSOLUTE_POS * lanes, ITEMS);
        let item = ABSOLUTE_POS * lanes - place.first_item;
        let (first_row, column) = (item / width * ROWS, item % width);
        let band = band_of(&place, width, column / TILE_WIDTH, bits);
        let (first_word, shift) = (
            band.codes + first_row * bits / 32 * width + column,
            (first_row * bits % 32) as u32,
        );

        let mut sums = Array::<F>::new(comptime!(ROWS * lanes));
        #[unroll]
        for index in 0..comptime!(ROWS * lanes) {
            sums[index] = F::new(0.0f32);
        }
        for payload in range_stepped(0, records.len(), payload_words) {
            let factors = records[payload + band.factors + column / QUAD];
            let mut scales = Array::<F>::new(ROWS);
            #[unroll]
            for row in 0..ROWS {
                let pair = records[payload + band.scales + min(first_row + row, band.rows - 1) / 2];
                scales[row] = value_of::<F>(pair >> (16 * (row % 2) as u32));
            }
            #[unroll]
            for lane in 0..lanes {
                let factor = factor_of::<F>(factors >> (8 * ((column + lane) % QUAD) as u32));
                let mut codes = records[payload + first_word + lane] >> shift;
                if comptime!(bits == 3) {
                    // The codes may go on in the next word. A band's last word has no next, and needs none.
                    let next = min(first_word + width + lane, band.factors);
                    codes |= (records[payload + next] << 1) << (31 - shift);
                }
                #[unroll]
                for row in 0..ROWS {
                    sums[row * lanes + lane] +=
                        code_at::<F>(codes, row, bits) * (scales[row] * factor);
                }
            }
        }
        #[unroll]
        for row in 0..ROWS {
            let mut vector = Vector::<F, N>::new(F::new(0.0f32));
            #[unroll]
            for lane in 0..lanes {
                vector.insert(lane, sums[row * lanes + lane]);
            }
            if is_live(&band, first_row + row, column) {
                values[(band.start + (first_row + row) * width + column) / lanes] = vector;
            }
        }
    }
}

/// The code number `index` in `codes`.
#[cube]
fn code_at<F: Float>(codes: u32, #[comptime] index: usize, #[comptime] bits: usize) -> F {
    let code = (codes >> comptime!((index * bits) as u32)) & comptime!((1u32 << bits) - 1);
    if comptime!(bits == 1) {
        select(code == 1, F::new(-1.0f32), F::new(1.0f32))
    } else {
        let half = comptime!(1u32 << (bits - 1));
        F::cast_from(code ^ half) - F::cast_from(half)
    }
}
