//! Finds a layer's [`WeightTerms`] as the CPU's kernels do, from sums along its rows and its columns.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::matrix::Matrix;
use crate::kernels::cube::cube_shape::{CubeShape, max_over, sum_over};
use crate::kernels::cube::floats::{divide, is_finite, largest_lane};
use crate::kernels::cube::launch::{Grid, WARP, allocate, buffer, lanes_for};
use crate::kernels::cube::quads::{Quad, total};
use crate::layout::{Precision, WeightTerms};

const RUN_LEN: usize = WeightTerms::SAMPLE_RUN_LEN;
const SPREAD_FLOOR: f32 = WeightTerms::SPREAD_FLOOR;
const PEAK_SHARE: f32 = WeightTerms::PEAK_SHARE;
const CHANCE: f32 = WeightTerms::CHANCE;
const SMALLEST_NORMAL: u32 = f32::MIN_POSITIVE.to_bits();
/// The lines of a cube that reads across them. More would leave too few cubes to fill a device.
const NEIGHBOURS: usize = 16;
/// Vectors that a unit asks for at once, to hide the latency of memory.
const LOADS: usize = 8;

/// What one launch finds. The first three are of each column, and the others of each row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Fold {
    /// One over the largest magnitude.
    Factors,
    MeanMagnitudes,
    Parts,
    /// It is not yet a unit vector.
    Direction,
    Spreads,
}

impl Matrix {
    fn fold(&self, fold: Fold, factors: &CubeTensor, results: &CubeTensor) {
        let ([rows, columns], of_columns) =
            (self.dims, !matches!(fold, Fold::Direction | Fold::Spreads));
        let (lines, len) = if of_columns {
            (columns, rows)
        } else {
            (rows, columns)
        };
        let mut runs: Vec<_> = WeightTerms::sample(columns).collect();
        if fold != Fold::Direction {
            runs = std::iter::once(0..len).collect();
        }
        // Two runs are a start and a jump.
        const { assert!(WeightTerms::SAMPLE_RUNS == 2) };
        let jump = runs.get(1).map_or(0, |second| second.start - runs[0].end);
        let (shape, lie_whole) = (
            CubeShape::of(results, Precision::F32),
            of_columns == self.is_transposed,
        );
        // Runs start at whole vectors.
        const { assert!(RUN_LEN.is_multiple_of(4)) };
        let lanes = lanes_for(&[&self.values], if lie_whole { len } else { lines });
        let (team, across) = match lie_whole {
            true => (WARP.min(shape.units), 1),
            false => ((shape.units * lanes / NEIGHBOURS).max(1), lanes),
        };
        let cubes = lines.div_ceil(shape.units / team * across);
        let Grid { count, dim } = Grid::of_cubes(results, cubes, shape.units);
        // SAFETY: the kernel clamps its lines and its steps, and the terms have room for both axes.
        unsafe {
            fold_lines::launch_unchecked(
                &results.client,
                count,
                dim,
                lanes,
                buffer(&self.values),
                buffer(factors),
                buffer(results),
                lines,
                len,
                runs[0].start,
                jump,
                runs.iter().map(ExactSizeIterator::len).sum::<usize>(),
                fold,
                lie_whole,
                team,
                shape,
            );
        }
    }

    fn of_columns(&self, fold: Fold) -> CubeTensor {
        let results = allocate(&self.values, self.dims[1], DType::F32);
        self.fold(fold, &self.values, &results);
        results
    }
}

/// One for each column.
pub(crate) fn mean_magnitudes(matrix: CubeTensor) -> CubeTensor {
    Matrix::new(matrix).of_columns(Fold::MeanMagnitudes)
}

/// `matrix` has a column for each channel.
pub(crate) fn weight_terms(matrix: CubeTensor) -> CubeTensor {
    let matrix = Matrix::new(matrix);
    let ([len, channels], factors) = (matrix.dims, matrix.of_columns(Fold::Factors));
    let terms = allocate(&factors, channels + 2 * len, DType::F32);
    matrix.fold(Fold::Direction, &factors, &terms);
    let shape = CubeShape::of(&terms, Precision::F32);
    let Grid { count, dim } = Grid::of_cubes(&terms, 1, shape.units);
    normalise::launch(
        &terms.client,
        count,
        dim,
        buffer(&terms),
        channels,
        len,
        shape,
    );
    matrix.fold(Fold::Parts, &factors, &terms);
    matrix.fold(Fold::Spreads, &factors, &terms);
    terms
}

/// One over the size with these bits, or zero if it is zero, subnormal or not finite.
#[cube]
fn inverse(size: u32) -> f32 {
    let is_normal = size >= SMALLEST_NORMAL && is_finite::<f32, u32>(size);
    let divisor = select(is_normal, f32::reinterpret(size), 1.0f32);
    select(is_normal, divide::<f32>(1.0f32, divisor), 0.0f32)
}

/// A team takes `steps` values of a line, from `start`. After the first run, they lie `jump` further on.
#[cube(launch_unchecked)]
fn fold_lines<N: Size>(
    patterns: &[Vector<u32, N>],
    factors: &[f32],
    results: &mut [u32],
    lines: usize,
    len: usize,
    start: usize,
    jump: usize,
    steps: usize,
    #[comptime] fold: Fold,
    #[comptime] lie_whole: bool,
    #[comptime] team: usize,
    #[comptime] shape: CubeShape,
) {
    // A vector has several places along one line, or one place across several lines.
    let lanes = N::value();
    let (along, across) = comptime!(if lie_whole { (lanes, 1) } else { (1, lanes) });
    let (unit, teams) = (UNIT_POS as usize, comptime!(shape.units / team));
    let (member, own) = if lie_whole {
        (unit % team, unit / team)
    } else {
        (unit / teams, unit % teams)
    };
    let own_line = (CUBE_POS * teams + own) * across;
    let first_line = min(own_line, lines - across);
    let mut widest = Quad::<u32>::new(0u32);
    let mut sums = Quad::<f32>::new(0.0f32);
    let mut squares = Quad::<f32>::new(0.0f32);
    for first in range_stepped(member * along, steps, comptime!(LOADS * team * along)) {
        #[unroll]
        for load in 0..LOADS {
            let step = first + comptime!(load * team * along);
            let place = min(step, steps - along);
            let place = start + place + select(place < RUN_LEN, 0, jump);
            let index = if lie_whole {
                first_line * len + place
            } else {
                place * lines + first_line
            };
            let vector = patterns[index / lanes];
            #[unroll]
            for lane in 0..lanes {
                let at = (
                    first_line + comptime!(lane % across),
                    place + comptime!(lane % along),
                );
                let pattern = vector.extract(lane);
                let term = term_of(pattern, factors, &*results, at, (lines, len), fold);
                let term = select(step < steps, term, 0u32);
                let value = f32::reinterpret(term);
                widest.insert(lane, max(widest.extract(lane), term));
                sums.insert(lane, sums.extract(lane) + value);
                squares.insert(lane, squares.extract(lane) + value * value);
            }
        }
    }

    if lie_whole {
        widest = Vector::new(largest_lane(widest));
        sums = Vector::new(total(sums));
        squares = Vector::new(total(squares));
    }
    let (stride, span) = comptime!(if lie_whole {
        (1, team)
    } else {
        (teams, shape.units)
    });
    if comptime!(fold == Fold::Factors || fold == Fold::Spreads) {
        widest = max_over(widest, stride, span, shape);
    }
    if comptime!(fold != Fold::Factors) {
        sums = sum_over::<f32>(sums, stride, span, shape);
    }
    if comptime!(fold == Fold::Direction) {
        squares = sum_over::<f32>(squares, stride, span, shape);
    }
    if member == 0 && own_line < lines {
        #[unroll]
        for lane in 0..across {
            let (line, sum) = (own_line + lane, sums.extract(lane));
            if comptime!(fold == Fold::Factors) {
                results[line] = u32::reinterpret(inverse(widest.extract(lane)));
            } else if comptime!(fold == Fold::Parts || fold == Fold::MeanMagnitudes) {
                results[line] = u32::reinterpret(sum);
            } else if comptime!(fold == Fold::Direction) {
                let scatter = squares.extract(lane) - sum * sum / steps as f32;
                let chance = CHANCE * max(scatter, 0.0f32);
                let is_shared = sum * sum > chance;
                let beyond = sum - chance / select(is_shared, sum, 1.0f32);
                results[len + line] = u32::reinterpret(select(is_shared, beyond, 0.0f32));
            } else {
                let floor = SPREAD_FLOOR * f32::reinterpret(results[len + line]).abs();
                let peak = PEAK_SHARE * PEAK_SHARE * f32::reinterpret(widest.extract(lane));
                let spread = max(max(sum / len as f32, peak).sqrt(), floor);
                results[len + lines + line] = u32::reinterpret(spread);
            }
        }
    }
}

/// The bits of what one value adds to a fold. `at` has its line and its place, and `counts` how many
/// there are of each.
#[cube]
fn term_of(
    pattern: u32,
    factors: &[f32],
    terms: &[u32],
    at: (usize, usize),
    counts: (usize, usize),
    #[comptime] fold: Fold,
) -> u32 {
    let ((line, place), (lines, len)) = (at, counts);
    let value = f32::reinterpret(pattern);
    if comptime!(fold == Fold::Factors) {
        (pattern << 1) >> 1
    } else if comptime!(fold == Fold::MeanMagnitudes) {
        u32::reinterpret(value.abs() * (1.0f32 / len as f32))
    } else if comptime!(fold == Fold::Parts) {
        u32::reinterpret(value * f32::reinterpret(terms[lines + place]))
    } else if comptime!(fold == Fold::Direction) {
        let factor = factors[place];
        u32::reinterpret(select(factor > 0.0f32, value * factor, 0.0f32))
    } else {
        let (factor, part) = (factors[place], terms[place]);
        let rest = (value - f32::reinterpret(part) * f32::reinterpret(terms[len + line])) * factor;
        let is_counted = factor > 0.0f32 && is_finite::<f32, u32>((part << 1) >> 1);
        u32::reinterpret(select(is_counted, rest * rest, 0.0f32))
    }
}

/// Makes a unit vector of the `len` terms from `start`, in one cube.
#[cube(launch)]
fn normalise(terms: &mut [f32], start: usize, len: usize, #[comptime] shape: CubeShape) {
    let mut squares = 0.0f32;
    for place in range_stepped(start + UNIT_POS as usize, start + len, shape.units) {
        squares += terms[place] * terms[place];
    }
    let squares = sum_over::<f32>(Quad::<f32>::new(squares), 1usize, shape.units, shape);
    let factor = inverse(u32::reinterpret(squares.extract(0usize).sqrt()));
    for place in range_stepped(start + UNIT_POS as usize, start + len, shape.units) {
        terms[place] *= factor;
    }
}
