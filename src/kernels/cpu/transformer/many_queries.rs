//! The attention kernel for prompts. Each lane is one query.
//!
//! So the softmax needs no sum across lanes, and keys and values are broadcast from where they lie.

use std::ops::Range;

use fearless_simd::{Level, dispatch, f32x16, prelude::*};

use super::exp::{LEAST_EXPONENT, exp2};
use super::operands::{Block, Operands};
use crate::kernels::cpu::tasks;
use crate::kernels::cpu::vector::{chunk_of, store_chunk};

const LANES: usize = 16;
/// With 512-bit registers, a tile of this many vectors of queries has 16 sums in flight.
const MOST_VECTORS: usize = 4;
/// The keys, or the columns of the values, in a tile.
const DEPTH: usize = 4;
/// The keys whose scores are held at once. With the queries, they fill a 32 KiB cache.
const KEYS: usize = 64;

/// Some positions of one sequence, for the heads that share one head of keys.
struct Task<'a> {
    sequence: usize,
    shared_head: usize,
    first_position: usize,
    /// One for each position.
    outputs: Vec<&'a mut [f32]>,
}

/// The position in its task and the head in its group, of each query from `first` on.
#[inline(always)]
fn places_from(first: usize, group: usize) -> impl Iterator<Item = (usize, usize)> {
    let next = move |&(position, head): &(usize, usize)| {
        Some(if head + 1 < group {
            (position, head + 1)
        } else {
            (position + 1, 0)
        })
    };
    std::iter::successors(Some((first / group, first % group)), next)
}

pub(super) fn attend(level: Level, operands: &Operands) -> Vec<f32> {
    const POSITIONS: usize = MOST_VECTORS * LANES;
    let [batch, heads, len, width] = operands.queries.dims;
    let (row_len, group) = (heads * width, operands.group());
    let mut output = vec![0.0; batch * len * row_len];
    let bands = (output.chunks_mut(len * row_len).enumerate()).flat_map(|(sequence, rows)| {
        // Under a causal mask the last positions take longest, so they go first.
        let bands = rows.chunks_mut(POSITIONS * row_len).enumerate().rev();
        bands.map(move |(band, rows)| (sequence, band * POSITIONS, rows))
    });
    let all = bands.flat_map(|(sequence, first_position, rows)| {
        let columns = tasks::tiles(rows, row_len, group * width).enumerate();
        columns.map(move |(shared_head, outputs)| Task {
            sequence,
            shared_head,
            first_position,
            outputs,
        })
    });
    tasks::run(operands.cost(), all, |mut task| {
        dispatch!(level, simd => run(simd, operands, &mut task));
    });
    output
}

#[inline(always)]
fn run<S: Simd>(simd: S, operands: &Operands, task: &mut Task) {
    let (count, width) = (
        task.outputs.len() * operands.group(),
        operands.queries.dims[3],
    );
    let vectors = count.div_ceil(LANES).min(MOST_VECTORS);
    let keys = KEYS.min(operands.keys.dims[2].next_multiple_of(DEPTH));
    let mut scratch = vec![f32x16::splat(simd, 0.0); vectors * (2 * width + keys)];
    let mut first = 0;
    while first < count {
        let (left, is_wide) = ((count - first).div_ceil(LANES), S::f32s::LEN == LANES);
        let place = (&mut *task, first..count);
        first += match left {
            4.. if is_wide => attend_tile::<S, 4>(simd, operands, place, &mut scratch),
            3 if is_wide => attend_tile::<S, 3>(simd, operands, place, &mut scratch),
            2 if is_wide => attend_tile::<S, 2>(simd, operands, place, &mut scratch),
            _ => attend_tile::<S, 1>(simd, operands, place, &mut scratch),
        };
    }
}

/// A value for each query of a tile.
type Line<S, const N: usize> = [f32x16<S>; N];

#[inline(always)]
fn lane_of<S: Simd, const N: usize>(line: &mut Line<S, N>, query: usize) -> &mut f32 {
    &mut line[query / LANES].as_mut_slice()[query % LANES]
}

#[inline(always)]
fn transposed<S: Simd>(square: [f32x16<S>; LANES]) -> [f32x16<S>; LANES] {
    shuffled(shuffled(shuffled(shuffled(square))))
}

/// Interleaves the two halves, as a deck of cards is shuffled.
#[inline(always)]
fn shuffled<S: Simd>(square: [f32x16<S>; LANES]) -> [f32x16<S>; LANES] {
    let mut mixed = square;
    for pair in 0..LANES / 2 {
        (mixed[2 * pair], mixed[2 * pair + 1]) = square[pair].interleave(square[pair + LANES / 2]);
    }
    mixed
}

/// Takes as many of `queries` as fit, and returns their number.
#[inline(always)]
fn attend_tile<S: Simd, const N: usize>(
    simd: S,
    operands: &Operands,
    (task, queries): (&mut Task, Range<usize>),
    scratch: &mut [f32x16<S>],
) -> usize {
    let (group, width) = (operands.group(), operands.queries.dims[3]);
    let count = queries.len().min(N * LANES);
    let (columns, rest) = scratch.as_chunks_mut::<N>().0.split_at_mut(width);
    let (sums, scores) = rest.split_at_mut(width);
    let (mut positions, mut rows) = ([0; MOST_VECTORS * LANES], [&[][..]; MOST_VECTORS * LANES]);
    for (query, (position, head)) in places_from(queries.start, group).take(count).enumerate() {
        positions[query] = task.first_position + position;
        let head = (task.sequence, task.shared_head * group + head);
        rows[query] = operands.queries.at(head, positions[query]);
    }
    let (positions, zero) = (&positions[..count], f32x16::splat(simd, 0.0));
    for (vector, rows) in rows[..count].chunks(LANES).enumerate() {
        for (chunk, columns) in columns.chunks_mut(LANES).enumerate() {
            let mut square = [zero; LANES];
            for (values, row) in square.iter_mut().zip(rows) {
                *values = chunk_of(simd, row, chunk) * operands.scale();
            }
            for (column, &values) in columns.iter_mut().zip(&transposed(square)) {
                column[vector] = values;
            }
        }
    }
    sums.fill([zero; N]);

    let (head, mut widened) = ((task.sequence, task.shared_head), Vec::new());
    let (largest, total) = operands.start();
    let mut softmax = Softmax {
        largest: [f32x16::splat(simd, largest); N],
        totals: [f32x16::splat(simd, total); N],
    };
    let end = operands.seen_by(positions[count - 1]);
    for first in (0..end).step_by(KEYS) {
        let block = first..end.min(first + KEYS);
        if is_all_hidden(operands, (task.sequence, positions), block.clone())
            && softmax.ignores(operands.hidden_score(), count)
        {
            continue;
        }
        let keys = operands.keys.block(head, block.clone(), &mut widened);
        score(keys, block.len(), columns, scores);
        let scores = &mut scores[..block.len()];
        hide(operands, (task.sequence, positions), block.clone(), scores);
        let decays = softmax.turn_into_weights(scores);
        let values = operands.values.block(head, block, &mut widened);
        let (tiled, rest) = sums.as_chunks_mut::<DEPTH>();
        for (tile, sums) in tiled.iter_mut().enumerate() {
            add_values(sums, decays, (values, tile * DEPTH), scores);
        }
        for (column, sums) in (DEPTH * tiled.len()..).zip(rest.as_chunks_mut::<1>().0) {
            add_values(sums, decays, (values, column), scores);
        }
    }

    for vector in 0..count.div_ceil(LANES) {
        let inverses = f32x16::splat(simd, 1.0) / softmax.totals[vector];
        for (chunk, sums) in sums.chunks(LANES).enumerate() {
            let mut square = [zero; LANES];
            for (values, sums) in square.iter_mut().zip(sums) {
                *values = sums[vector] * inverses;
            }
            let places =
                places_from(queries.start + vector * LANES, group).take(count - vector * LANES);
            for ((position, head), &values) in places.zip(&transposed(square)) {
                let output =
                    &mut task.outputs[position][head * width + chunk * LANES..][..sums.len()];
                store_chunk(values, output);
            }
        }
    }
    count
}

/// `columns` has the queries, with a line for each place in a key.
#[inline(always)]
fn score<S: Simd, const N: usize>(
    keys: Block,
    count: usize,
    columns: &[Line<S, N>],
    scores: &mut [Line<S, N>],
) {
    let (simd, last) = (columns[0][0].simd, count - 1);
    for (first, scores) in (0..count)
        .step_by(DEPTH)
        .zip(scores.as_chunks_mut::<DEPTH>().0)
    {
        let mut rows = [&[][..]; DEPTH];
        for key in 0..DEPTH {
            rows[key] = keys.at(last.min(first + key), 0..columns.len());
        }
        let mut sums = [[f32x16::splat(simd, 0.0); N]; DEPTH];
        for place in 0..columns.len() {
            for key in 0..DEPTH {
                for vector in 0..N {
                    sums[key][vector] =
                        columns[place][vector].mul_add_precise(rows[key][place], sums[key][vector]);
                }
            }
        }
        *scores = sums;
    }
}

#[inline(always)]
fn is_all_hidden(
    operands: &Operands,
    (sequence, positions): (usize, &[usize]),
    keys: Range<usize>,
) -> bool {
    operands.masks.iter().any(|mask| {
        let mut rows = positions
            .iter()
            .map(|&position| mask.row(sequence, position, keys.clone()));
        rows.all(|row| row.iter().fold(true, |all, is_hidden| all & is_hidden))
    })
}

#[inline(always)]
fn hide<S: Simd, const N: usize>(
    operands: &Operands,
    (sequence, positions): (usize, &[usize]),
    keys: Range<usize>,
    scores: &mut [Line<S, N>],
) {
    let hidden = operands.hidden_score();
    for mask in operands.masks {
        if mask.dims[1] == 1 {
            for (scores, &is_hidden) in scores.iter_mut().zip(mask.row(sequence, 0, keys.clone())) {
                if is_hidden {
                    *scores = [f32x16::splat(scores[0].simd, hidden); N];
                }
            }
            continue;
        }
        for (query, &position) in positions.iter().enumerate() {
            let row = mask.row(sequence, position, keys.clone());
            if row.iter().fold(false, |any, is_hidden| any | is_hidden) {
                for (scores, &is_hidden) in scores.iter_mut().zip(row) {
                    let score = lane_of(scores, query);
                    *score = if is_hidden { hidden } else { *score };
                }
            }
        }
    }
    if operands.seen_by(positions[0]) < keys.end {
        for (query, &position) in positions.iter().enumerate() {
            let seen = operands.seen_by(position).saturating_sub(keys.start);
            for scores in scores.iter_mut().skip(seen) {
                *lane_of(scores, query) = f32::NEG_INFINITY;
            }
        }
    }
}

/// A softmax over the keys so far. Its weights are relative to the largest score.
struct Softmax<S: Simd, const N: usize> {
    largest: Line<S, N>,
    totals: Line<S, N>,
}

impl<S: Simd, const N: usize> Softmax<S, N> {
    /// Whether `score` gives a weight of exactly zero for each of the first `count` queries.
    #[inline(always)]
    fn ignores(&mut self, score: f32, count: usize) -> bool {
        (0..count).all(|query| score - *lane_of(&mut self.largest, query) < LEAST_EXPONENT)
    }

    /// Returns what the earlier weights must be multiplied by.
    #[inline(always)]
    fn turn_into_weights(&mut self, scores: &mut [Line<S, N>]) -> Line<S, N> {
        let (mut largest, mut decays, mut totals) = (self.largest, self.largest, self.totals);
        for scores in &*scores {
            for vector in 0..N {
                largest[vector] = largest[vector].max(scores[vector]);
            }
        }
        for vector in 0..N {
            decays[vector] = exp2(decays[vector] - largest[vector]);
            totals[vector] *= decays[vector];
        }
        for scores in scores {
            for vector in 0..N {
                scores[vector] = exp2(scores[vector] - largest[vector]);
                totals[vector] += scores[vector];
            }
        }
        (self.largest, self.totals) = (largest, totals);
        decays
    }
}

/// `sums` are of the columns from `first` on.
#[inline(always)]
fn add_values<S: Simd, const N: usize, const COLUMNS: usize>(
    sums: &mut [Line<S, N>; COLUMNS],
    decays: Line<S, N>,
    (values, first): (Block, usize),
    weights: &[Line<S, N>],
) {
    let mut running = *sums;
    for column in 0..COLUMNS {
        for vector in 0..N {
            running[column][vector] *= decays[vector];
        }
    }
    for (key, weights) in weights.iter().enumerate() {
        let row = &values.at(key, first..first + COLUMNS)[..COLUMNS];
        for column in 0..COLUMNS {
            for vector in 0..N {
                running[column][vector] =
                    weights[vector].mul_add_precise(row[column], running[column][vector]);
            }
        }
    }
    *sums = running;
}
