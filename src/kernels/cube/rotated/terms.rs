//! Finds a layer's [`WeightTerms`] as the CPU's kernels do, from sums along its rows and its columns.

use burn::tensor::DType;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use crate::kernels::cube::cube_shape::{CubeShape, sum_over};
use crate::kernels::cube::floats::{divide, is_finite};
use crate::kernels::cube::launch::{Grid, allocate, buffer, cube_units};
use crate::kernels::cube::quads::Quad;
use crate::layout::{Precision, WeightTerms};

const RUN_LEN: usize = WeightTerms::SAMPLE_RUN_LEN;
const SPREAD_FLOOR: f32 = WeightTerms::SPREAD_FLOOR;
const PEAK_SHARE: f32 = WeightTerms::PEAK_SHARE;
const CHANCE: f32 = WeightTerms::CHANCE;
const SMALLEST_NORMAL: u32 = f32::MIN_POSITIVE.to_bits();
/// The units that reach memory together.
const NEIGHBOURS: usize = 16;

/// What one launch finds. The first three are of each column, and the others of each row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Fold {
    Sizes,
    MeanMagnitudes,
    Parts,
    /// It is not yet a unit vector.
    Direction,
    Spreads,
}

/// A matrix whose rows or whose columns lie one after another.
struct Dense {
    values: CubeTensor,
    dims: [usize; 2],
    is_transposed: bool,
}

impl Dense {
    fn new(matrix: CubeTensor) -> Self {
        let (dims, mut swapped) = (matrix.meta.shape().dims(), matrix.clone());
        swapped.meta.swap(0, 1);
        let is_transposed = swapped.is_contiguous();
        let values = if is_transposed {
            swapped
        } else {
            into_contiguous(matrix)
        };
        Self {
            values,
            dims,
            is_transposed,
        }
    }

    fn fold(&self, fold: Fold, sizes: &CubeTensor, results: &CubeTensor) {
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
        let (units, lie_whole) = (cube_units(results), of_columns == self.is_transposed);
        let neighbours = NEIGHBOURS.min(units);
        let team = if lie_whole {
            neighbours
        } else {
            units / neighbours
        };
        let Grid { count, dim } = Grid::of_cubes(results, lines.div_ceil(units / team), units);
        fold_lines::launch(
            &results.client,
            count,
            dim,
            buffer(&self.values),
            buffer(sizes),
            buffer(results),
            lines,
            len,
            runs[0].start,
            jump,
            runs.iter().map(ExactSizeIterator::len).sum::<usize>(),
            fold,
            lie_whole,
            team,
            units,
        );
    }

    fn of_columns(&self, fold: Fold) -> CubeTensor {
        let results = allocate(&self.values, self.dims[1], DType::F32);
        self.fold(fold, &self.values, &results);
        results
    }
}

/// One for each column.
pub(crate) fn mean_magnitudes(matrix: CubeTensor) -> CubeTensor {
    Dense::new(matrix).of_columns(Fold::MeanMagnitudes)
}

/// `matrix` has a column for each channel.
pub(crate) fn weight_terms(matrix: CubeTensor) -> CubeTensor {
    let matrix = Dense::new(matrix);
    let ([len, channels], sizes) = (matrix.dims, matrix.of_columns(Fold::Sizes));
    let terms = allocate(&sizes, channels + 2 * len, DType::F32);
    matrix.fold(Fold::Direction, &sizes, &terms);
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
    matrix.fold(Fold::Parts, &sizes, &terms);
    matrix.fold(Fold::Spreads, &sizes, &terms);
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
#[cube(launch)]
fn fold_lines(
    patterns: &[u32],
    sizes: &[u32],
    results: &mut [u32],
    lines: usize,
    len: usize,
    start: usize,
    jump: usize,
    steps: usize,
    #[comptime] fold: Fold,
    #[comptime] lie_whole: bool,
    #[comptime] team: usize,
    #[comptime] units: usize,
) {
    let (unit, per_cube) = (UNIT_POS as usize, comptime!(units / team));
    let (member, own) = if lie_whole {
        (unit % team, unit / team)
    } else {
        (unit / per_cube, unit % per_cube)
    };
    let line = min(CUBE_POS * per_cube + own, lines - 1);
    let mut widest = 0u32;
    let mut sum = 0.0f32;
    let mut squares = 0.0f32;
    for step in range_stepped(member, steps, team) {
        let place = start + step + select(step < RUN_LEN, 0, jump);
        let pattern = patterns[if lie_whole {
            line * len + place
        } else {
            place * lines + line
        }];
        let value = f32::reinterpret(pattern);
        if comptime!(fold == Fold::Sizes) {
            widest = max(widest, (pattern << 1) >> 1);
        } else if comptime!(fold == Fold::MeanMagnitudes) {
            sum += value.abs() * (1.0f32 / len as f32);
        } else if comptime!(fold == Fold::Parts) {
            sum += value * f32::reinterpret(results[lines + place]);
        } else if comptime!(fold == Fold::Direction) {
            let factor = inverse(sizes[place]);
            let scaled = select(factor > 0.0f32, value * factor, 0.0f32);
            sum += scaled;
            squares += scaled * scaled;
        } else {
            let (factor, part) = (inverse(sizes[place]), results[place]);
            let rest =
                (value - f32::reinterpret(part) * f32::reinterpret(results[len + line])) * factor;
            let counts = factor > 0.0f32 && is_finite::<f32, u32>((part << 1) >> 1);
            let square = select(counts, rest * rest, 0.0f32);
            sum += square;
            widest = max(widest, u32::reinterpret(square));
        }
    }

    let mut shared = Shared::<[u32]>::new_slice(comptime!(2 * units));
    shared[own * team + member] = u32::reinterpret(sum);
    // Only one of the two is not zero.
    shared[units + own * team + member] = widest | u32::reinterpret(squares);
    sync_cube();
    if member == 0 && CUBE_POS * per_cube + own < lines {
        for other in 1..team {
            widest = max(widest, shared[units + own * team + other]);
            squares += f32::reinterpret(shared[units + own * team + other]);
            sum += f32::reinterpret(shared[own * team + other]);
        }
        if comptime!(fold == Fold::Sizes) {
            results[line] = widest;
        } else if comptime!(fold == Fold::Parts || fold == Fold::MeanMagnitudes) {
            results[line] = u32::reinterpret(sum);
        } else if comptime!(fold == Fold::Direction) {
            let chance = CHANCE * max(squares - sum * sum / steps as f32, 0.0f32);
            let is_shared = sum * sum > chance;
            let beyond = sum - chance / select(is_shared, sum, 1.0f32);
            results[len + line] = u32::reinterpret(select(is_shared, beyond, 0.0f32));
        } else {
            let floor = SPREAD_FLOOR * f32::reinterpret(results[len + line]).abs();
            let square = max(
                sum / len as f32,
                PEAK_SHARE * PEAK_SHARE * f32::reinterpret(widest),
            );
            results[len + lines + line] = u32::reinterpret(max(square.sqrt(), floor));
        }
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
