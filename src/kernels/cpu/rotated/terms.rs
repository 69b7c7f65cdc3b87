//! Finds a layer's [`WeightTerms`] from its weights alone.
//!
//! Trained models give large inputs small weights. Dividing an input's weights by their spread, and
//! multiplying the input by it, therefore evens out both sides. Each channel counts after it is
//! divided by its *size*, its largest magnitude, so that large channels do not decide for small ones.

use fearless_simd::{Level, dispatch, f32x16, prelude::*, u32x16};

use super::strip::{Matrix, PANELS, StripRow, Strips, WIDTH};
use super::vectors::{Lanes, magnitudes};
use crate::kernels::cpu::panels::LANES;
use crate::kernels::cpu::tasks::{self, TASK_LEN};
use crate::kernels::cpu::vector::dot;
use crate::layout::WeightTerms;

/// `1 / size`, or zero for a size that is zero, subnormal or not finite.
#[inline(always)]
pub(super) fn inverse(size: f32) -> f32 {
    if size.is_normal() { size.recip() } else { 0.0 }
}

/// The squares of one input's weights.
#[derive(Clone, Copy, Default)]
struct Squares {
    sum: f32,
    largest: f32,
}

impl Squares {
    #[inline(always)]
    fn add(&mut self, more: Self) {
        self.sum += more.sum;
        self.largest = self.largest.max(more.largest);
    }
}

/// `matrix` has a column for each channel.
pub(crate) fn weight_terms(level: Level, matrix: Matrix) -> Vec<f32> {
    let (len, channels, strips) = (matrix.rows, matrix.columns(), Strips::default());
    let direction = strips.with(
        len,
        |strip| dispatch!(level, simd => direction_of(simd, matrix, strip)),
    );

    let (mut terms, task_columns) = (vec![0.0; channels], WIDTH * TASK_LEN.div_ceil(len * WIDTH));
    let parts = terms.chunks_mut(task_columns).enumerate();
    let squares = tasks::run(matrix.values.len(), parts, |(task, parts)| {
        let mut squares = vec![Squares::default(); len];
        strips.with(len, |strip| {
            for (index, parts) in parts.chunks_mut(WIDTH).enumerate() {
                let first = task * task_columns + index * WIDTH;
                dispatch!(level, simd => {
                    matrix.read(0, first..first + parts.len(), strip);
                    add_squares(simd, strip, &direction, parts, &mut squares);
                });
            }
        });
        squares
    });
    let mut totals = vec![Squares::default(); len];
    for squares in squares {
        (totals.iter_mut().zip(squares)).for_each(|(total, more)| total.add(more));
    }
    let spread = |(total, direction): (Squares, &f32)| {
        (total.sum / channels as f32)
            .max(WeightTerms::PEAK_SHARE.powi(2) * total.largest)
            .sqrt()
            .max(WeightTerms::SPREAD_FLOOR * direction.abs())
    };
    terms.extend(&direction);
    terms.extend(totals.into_iter().zip(&direction).map(spread));
    terms
}

/// What a sample of the channels shares, as a unit vector, or zeros.
#[inline(always)]
fn direction_of<S: Simd>(simd: S, matrix: Matrix, strip: &mut [StripRow]) -> Vec<f32> {
    let (mut sums, mut count) = (vec![[Lanes::default(); 2]; matrix.rows], 0.0);
    for columns in WeightTerms::sample(matrix.columns()) {
        let panels = columns.len().div_ceil(LANES);
        count += columns.len() as f32;
        matrix.read(0, columns, strip);
        for panel in 0..panels {
            let mut sizes = u32x16::splat(simd, 0);
            for row in &*strip {
                sizes = sizes.max(magnitudes(row[panel].load(simd)));
            }
            let inverses = inverses_of(sizes);
            for ([sum, squares], row) in sums.iter_mut().zip(&*strip) {
                let values = scaled(row[panel].load(simd), inverses);
                (sum.load(simd) + values).store_array(&mut sum.0);
                (squares.load(simd) + values * values).store_array(&mut squares.0);
            }
        }
    }
    let mut direction = Vec::with_capacity(sums.len());
    for [sum, squares] in &sums {
        let (sum, squares) = (sum.load(simd).reduce_sum(), squares.load(simd).reduce_sum());
        let chance = WeightTerms::CHANCE * (squares - sum * sum / count).max(0.0);
        direction.push(if sum * sum > chance {
            sum - chance / sum
        } else {
            0.0
        });
    }
    let squares = direction.iter().map(|&value| f64::from(value).powi(2));
    let factor = inverse(squares.sum::<f64>().sqrt() as f32);
    direction.iter_mut().for_each(|value| *value *= factor);
    direction
}

/// Finds the parts of a strip's channels, and adds the squares of what they leave to each input's total.
#[inline(always)]
fn add_squares<S: Simd>(
    simd: S,
    strip: &[StripRow],
    direction: &[f32],
    own_parts: &mut [f32],
    squares: &mut [Squares],
) {
    let (mut sizes, mut parts) = (
        [u32x16::splat(simd, 0); PANELS],
        [f32x16::splat(simd, 0.0); PANELS],
    );
    for (row, &direction) in strip.iter().zip(direction) {
        for panel in 0..PANELS {
            let values = row[panel].load(simd);
            sizes[panel] = sizes[panel].max(magnitudes(values));
            parts[panel] += values * direction;
        }
    }
    let mut inverses = parts;
    for panel in 0..PANELS {
        inverses[panel] = parts[panel]
            .is_finite()
            .select(inverses_of(sizes[panel]), f32x16::splat(simd, 0.0));
    }
    for (own, parts) in own_parts.chunks_mut(LANES).zip(parts) {
        own.copy_from_slice(&parts.as_slice()[..own.len()]);
    }
    for ((row, &direction), square) in strip.iter().zip(direction).zip(squares) {
        let (mut sum, mut largest) = (f32x16::splat(simd, 0.0), u32x16::splat(simd, 0));
        for panel in 0..PANELS {
            let rest = scaled(
                row[panel].load(simd) - parts[panel] * direction,
                inverses[panel],
            );
            sum += rest * rest;
            largest = largest.max((rest * rest).to_bits());
        }
        square.add(Squares {
            sum: sum.reduce_sum(),
            largest: f32::from_bits(largest.reduce_max()),
        });
    }
}

#[inline(always)]
fn inverses_of<S: Simd>(sizes: u32x16<S>) -> f32x16<S> {
    let sizes: f32x16<S> = sizes.bitcast();
    sizes.is_normal().select(
        f32x16::splat(sizes.simd, 1.0) / sizes,
        f32x16::splat(sizes.simd, 0.0),
    )
}

/// A channel whose inverse is zero gives zero, even where it holds NaN.
#[inline(always)]
fn scaled<S: Simd>(values: f32x16<S>, inverses: f32x16<S>) -> f32x16<S> {
    inverses.simd_eq(0.0).select(inverses, values * inverses)
}

/// One for each column.
pub(crate) fn mean_magnitudes(level: Level, matrix: Matrix) -> Vec<f32> {
    let (values, columns, share) = (
        matrix.values,
        matrix.columns(),
        (matrix.rows as f32).recip(),
    );
    let line_len = if matrix.is_transposed {
        matrix.rows
    } else {
        columns
    };
    let bands = values.chunks(line_len * TASK_LEN.div_ceil(line_len).max(LANES));
    if matrix.is_transposed {
        let shares = vec![share; matrix.rows];
        let mean =
            |column: &[f32]| dispatch!(level, simd => dot::<_, f32, true>(simd, column, &shares));
        let means = |band: &[f32]| Vec::from_iter(band.chunks(line_len).map(mean));
        return tasks::run(values.len(), bands, means).concat();
    }
    let sums = tasks::run(values.len(), bands, |band| {
        let mut sums = vec![0.0; columns];
        for row in band.chunks(columns) {
            dispatch!(level, _simd => add_magnitudes(&mut sums, row, share));
        }
        sums
    });
    sums.iter().fold(vec![0.0; columns], |mut totals, sums| {
        add_magnitudes(&mut totals, sums, 1.0);
        totals
    })
}

#[inline(always)]
fn add_magnitudes(sums: &mut [f32], values: &[f32], factor: f32) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += value.abs() * factor;
    }
}
