//! Rotates and rounds the columns of a matrix. A lane keeps to one column, so nothing is shuffled.

use fearless_simd::{Level, dispatch, f32x16, prelude::*, u32x16};

use super::strip::{Matrix, PANELS, StripRow, Strips, WIDTH, across};
use super::vectors::{
    Lanes, SIGNS, WHOLE, for_each_block, gain_of, int8_factor_and_scale, magnitudes, rotation_of,
};
use crate::kernels::cpu::hadamard::mix_vectors;
use crate::kernels::cpu::panels::{LANES, Panels, Step, flipped_bits};
use crate::layout::{WeightTerms, Width};

/// Each row is multiplied by its factor. With `terms`, the columns first lose their parts.
pub(super) fn pack(
    level: Level,
    matrix: Matrix,
    factors: &[f32],
    terms: Option<WeightTerms>,
) -> (Panels, Vec<f32>) {
    let (rotation, strips) = (rotation_of(factors), Strips::default());
    let mut rows = vec![RowTerms::default(); rotation.padded_len()];
    for_each_block!(rows.len() / LANES, |first, COUNT| {
        for row in first * LANES..rotation.len.min((first + COUNT) * LANES) {
            rows[row] = RowTerms {
                factor: factors[row] * SIGNS[row / LANES % 16].0[row % LANES] * gain_of(COUNT),
                direction: terms.map_or(0.0, |terms| terms.direction[row]),
            };
        }
    });

    let (dims, cuts) = (
        [matrix.columns(), rotation.row_words()],
        (matrix.values.len(), WIDTH),
    );
    let (packed, scales) = Panels::in_tasks(dims, Width::I8, cuts, |columns, panels| {
        let parts = across(terms.map_or(&[], |terms| &terms.parts[columns.clone()]));
        let mut scales = vec![0.0; columns.len()];
        strips.with(rows.len(), |strip| {
            dispatch!(level, simd => {
                let largest = rotate(simd, (matrix, columns), (&rows, &parts), strip);
                round(simd, strip, largest, panels, &mut scales);
            });
        });
        scales
    });
    (packed, scales.concat())
}

#[derive(Clone, Copy, Default)]
struct RowTerms {
    /// It includes the rotation's sign and gain.
    factor: f32,
    direction: f32,
}

/// Fills `strip` with the rotated columns, and returns their largest magnitudes.
#[inline(always)]
fn rotate<S: Simd>(
    simd: S,
    (matrix, columns): (Matrix, std::ops::Range<usize>),
    (rows, parts): (&[RowTerms], &StripRow),
    strip: &mut [StripRow],
) -> [u32x16<S>; PANELS] {
    let (zero, panels) = (f32x16::splat(simd, 0.0), columns.len().div_ceil(LANES));
    let mut largest = [u32x16::splat(simd, 0); PANELS];
    let (strip, rows) = (
        strip.as_chunks_mut::<LANES>().0,
        rows.as_chunks::<LANES>().0,
    );
    for_each_block!(strip.len(), |first, COUNT| {
        for chunk in first..first + COUNT {
            matrix.read(chunk * LANES, columns.clone(), &mut strip[chunk]);
            mix_chunk(simd, (&rows[chunk], &parts[..panels]), &mut strip[chunk]);
        }
        let block = &mut strip[first..][..COUNT];
        for row in 0..LANES {
            for panel in 0..panels.min(PANELS) {
                let (mut vectors, mut widest) = ([zero; COUNT], largest[panel]);
                for chunk in 0..COUNT {
                    vectors[chunk] = block[chunk][row][panel].load(simd);
                }
                mix_vectors(&mut vectors);
                for chunk in 0..COUNT {
                    widest = widest.max(magnitudes(vectors[chunk]));
                    vectors[chunk].store_array(&mut block[chunk][row][panel].0);
                }
                largest[panel] = widest;
            }
        }
    });
    largest
}

/// The first half of the transform, which stays within 16 rows.
#[inline(always)]
fn mix_chunk<S: Simd>(
    simd: S,
    (rows, parts): (&[RowTerms; LANES], &[Lanes]),
    chunk: &mut [StripRow; LANES],
) {
    for (panel, parts) in parts.iter().enumerate().take(PANELS) {
        let parts = parts.load(simd);
        let mut vectors = [parts; LANES];
        for row in 0..LANES {
            let rest = chunk[row][panel].load(simd) - parts * rows[row].direction;
            vectors[row] = rest * rows[row].factor;
        }
        mix_vectors(&mut vectors);
        for row in 0..LANES {
            vectors[row].store_array(&mut chunk[row][panel].0);
        }
    }
}

#[inline(always)]
fn round<S: Simd>(
    simd: S,
    strip: &[StripRow],
    largest: [u32x16<S>; PANELS],
    panels: &mut [Step],
    scales: &mut [f32],
) {
    let mut factors = StripRow::default();
    for (column, scale) in scales.iter_mut().enumerate() {
        let (panel, lane) = (column / LANES, column % LANES);
        (factors[panel].0[lane], *scale) = int8_factor_and_scale(largest[panel].as_slice()[lane]);
    }
    let (quads, count) = (strip.as_chunks::<4>().0, scales.len().div_ceil(LANES));
    for (step, rows) in quads.iter().enumerate() {
        for panel in 0..count.min(PANELS) {
            let (factors, mut words) = (factors[panel].load(simd), u32x16::splat(simd, 0));
            for slot in 0..4 {
                let codes = (rows[slot][panel].load(simd) * factors + WHOLE).to_bits();
                words |= (codes & 0xff) << (8 * slot as u32);
            }
            let words = factors.simd_eq(0.0).select(u32x16::splat(simd, 0), words);
            let words = words ^ flipped_bits(Width::I8) as u32;
            panels[panel * quads.len() + step] = bytemuck::cast(words.to_array());
        }
    }
}
