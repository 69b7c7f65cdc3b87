//! The attention kernel for writing text, which is bound by reading the keys and the values.
//!
//! The lanes lie along a head. The keys are cut into runs, so that few heads keep all threads busy.

use std::ops::Range;

use fearless_simd::{Level, dispatch, f32x16, prelude::*};

use super::exp::exp2;
use super::operands::{Block, Operands};
use crate::kernels::cpu::tasks;

const LANES: usize = 16;
/// With more queries for a head of keys, a lane for each is faster.
const MOST_QUERIES: usize = 8;
const RUN: usize = 256;
/// How many keys ahead memory is asked for.
const AHEAD: usize = 48;

pub(super) fn suits(operands: &Operands) -> bool {
    let [.., len, width] = operands.queries.dims;
    len * operands.group() <= MOST_QUERIES && width.is_multiple_of(LANES)
}

/// What one run of keys gives one query. Its weights are relative to its largest score.
#[derive(Clone, Copy, Default)]
struct Weights {
    largest: f32,
    total: f32,
}

pub(super) fn attend(level: Level, operands: &Operands) -> Vec<f32> {
    let ([batch, heads, len, width], [_, shared_heads, keys, _]) =
        (operands.queries.dims, operands.keys.dims);
    let (group, runs) = (operands.group(), keys.div_ceil(RUN));
    let mut sums = vec![0.0; runs * batch * heads * len * width];
    let all = sums.chunks_mut(group * len * width).enumerate();
    // Reading a key takes as long as a dozen queries do.
    let weights = tasks::run(operands.cost().saturating_mul(12), all, |(task, sums)| {
        let (head, first) = (task / runs, task % runs * RUN);
        let place = (
            head / shared_heads,
            head % shared_heads,
            first..keys.min(first + RUN),
        );
        dispatch!(level, simd => attend_run(simd, operands, place, sums))
    });

    let mut output = vec![0.0; batch * len * heads * width];
    let of_heads = sums
        .chunks(runs * group * len * width)
        .zip(weights.chunks(runs));
    for (head, (sums, weights)) in of_heads.enumerate() {
        for query in 0..len * group {
            let row = head / shared_heads * len + query / group;
            let start = (row * heads + head % shared_heads * group + query % group) * width;
            let runs = sums
                .chunks(width)
                .skip(query)
                .step_by(len * group)
                .zip(weights.iter().map(|all| all[query]));
            dispatch!(level, simd => merge(simd, operands.start(), runs, &mut output[start..][..width]));
        }
    }
    output
}

#[inline(always)]
fn merge<'a, S: Simd>(
    simd: S,
    (least, total): (f32, f32),
    runs: impl Iterator<Item = (&'a [f32], Weights)> + Clone,
    output: &mut [f32],
) {
    let largest = runs
        .clone()
        .fold(least, |largest, (_, run)| largest.max(run.largest));
    let mut total = total * exp2(f32x16::splat(simd, least - largest))[0];
    for (sums, run) in runs {
        let decay = exp2(f32x16::splat(simd, run.largest - largest))[0];
        total += decay * run.total;
        for (output, sum) in output.iter_mut().zip(sums) {
            *output += decay * sum;
        }
    }
    for output in output {
        *output /= total;
    }
}

/// The queries go position by position, and each has a head's width of `sums`.
#[inline(always)]
fn attend_run<S: Simd>(
    simd: S,
    operands: &Operands,
    (sequence, shared_head, run): (usize, usize, Range<usize>),
    sums: &mut [f32],
) -> [Weights; MOST_QUERIES] {
    let (group, width) = (operands.group(), operands.queries.dims[3]);
    let (head, mut widened) = ((sequence, shared_head), Vec::new());
    let (count, zero) = (sums.len() / width, f32x16::splat(simd, 0.0));
    let (mut queries, scale) = ([&[][..]; MOST_QUERIES], operands.scale());
    for query in 0..count {
        let own = (sequence, shared_head * group + query % group);
        queries[query] = operands
            .queries
            .at(own, query / group)
            .as_chunks::<LANES>()
            .0;
    }
    let blocks = (run.clone().step_by(LANES)).map(|first| first..run.end.min(first + LANES));

    let mut scores = [[0.0; RUN]; MOST_QUERIES];
    operands
        .keys
        .prefetch(head, run.start..run.end.min(run.start + AHEAD));
    for block in blocks.clone() {
        match block.start + AHEAD {
            first if first < run.end => operands.keys.prefetch(head, first..first + LANES),
            first => operands
                .values
                .prefetch(head, first - run.len()..first - run.len() + LANES),
        }
        let keys = operands.keys.block(head, block.clone(), &mut widened);
        for (query, scores) in queries[..count].iter().zip(&mut scores) {
            let scores = &mut scores[block.start - run.start..][..LANES];
            (products(simd, query, keys, block.len()) * scale).store_slice(scores);
        }
    }

    let mut weights = [Weights::default(); MOST_QUERIES];
    for (query, scores) in scores[..count].iter_mut().enumerate() {
        for mask in operands.masks {
            for (score, &is_hidden) in
                scores
                    .iter_mut()
                    .zip(mask.row(sequence, query / group, run.clone()))
            {
                *score = if is_hidden {
                    operands.hidden_score()
                } else {
                    *score
                };
            }
        }
        let seen = operands.seen_by(query / group).clamp(run.start, run.end) - run.start;
        scores[seen..run.len().next_multiple_of(LANES)].fill(f32::NEG_INFINITY);
        let chunks = &mut scores.as_chunks_mut::<LANES>().0[..run.len().div_ceil(LANES)];
        let (mut largest, mut total) = (f32x16::splat(simd, f32::MIN), zero);
        for chunk in &*chunks {
            largest = largest.max(f32x16::load_array_ref(simd, chunk));
        }
        let largest = largest.reduce_max();
        for chunk in chunks {
            let weights = exp2(f32x16::load_array_ref(simd, chunk) - largest);
            total += weights;
            weights.store_array(chunk);
        }
        let total = total.reduce_sum();
        weights[query] = Weights { largest, total };
    }

    for block in blocks {
        if block.start + AHEAD < run.end {
            operands
                .values
                .prefetch(head, block.start + AHEAD..block.end + AHEAD);
        }
        let values = operands.values.block(head, block.clone(), &mut widened);
        for (sums, scores) in sums.chunks_mut(width).zip(&scores) {
            let (tiles, rest) = sums.as_chunks_mut::<LANES>().0.as_chunks_mut::<4>();
            let scores = &scores[block.start - run.start..][..block.len()];
            for (tile, sums) in tiles.iter_mut().enumerate() {
                add_values(simd, sums, (values, 4 * LANES * tile), scores);
            }
            for (chunk, sums) in (4 * tiles.len()..).zip(rest.as_chunks_mut::<1>().0) {
                add_values(simd, sums, (values, LANES * chunk), scores);
            }
        }
    }
    weights
}

/// A lane for each of `count` keys. The other lanes repeat the last.
#[inline(always)]
fn products<S: Simd>(simd: S, query: &[[f32; LANES]], keys: Block, count: usize) -> f32x16<S> {
    let mut quarters = [f32x16::splat(simd, 0.0); 4];
    for quarter in 0..4 {
        let (mut rows, mut sums) = ([query; 4], [f32x16::splat(simd, 0.0); 4]);
        for key in 0..4 {
            let row = keys.at((4 * quarter + key).min(count - 1), 0..query.len() * LANES);
            rows[key] = &row.as_chunks().0[..query.len()];
        }
        for chunk in 0..query.len() {
            let query = f32x16::load_array_ref(simd, &query[chunk]);
            for key in 0..4 {
                sums[key] = query
                    .mul_add_precise(f32x16::load_array_ref(simd, &rows[key][chunk]), sums[key]);
            }
        }
        quarters[quarter] = sums_of_fours(sums);
    }
    sums_of_fours(quarters)
}

/// Adds every four neighbouring lanes, in the order of the vectors.
#[inline(always)]
fn sums_of_fours<S: Simd>([a, b, c, d]: [f32x16<S>; 4]) -> f32x16<S> {
    let (left, right) = (
        a.unzip_low(b) + a.unzip_high(b),
        c.unzip_low(d) + c.unzip_high(d),
    );
    left.unzip_low(right) + left.unzip_high(right)
}

/// `sums` are of the columns from `first` on.
#[inline(always)]
fn add_values<S: Simd, const CHUNKS: usize>(
    simd: S,
    sums: &mut [[f32; LANES]; CHUNKS],
    (values, first): (Block, usize),
    weights: &[f32],
) {
    let mut running = [f32x16::splat(simd, 0.0); CHUNKS];
    for chunk in 0..CHUNKS {
        running[chunk] = f32x16::load_array_ref(simd, &sums[chunk]);
    }
    for (key, &weight) in weights.iter().enumerate() {
        let row = values.at(key, first..first + CHUNKS * LANES)[..CHUNKS * LANES]
            .as_chunks()
            .0;
        for chunk in 0..CHUNKS {
            running[chunk] =
                f32x16::load_array_ref(simd, &row[chunk]).mul_add_precise(weight, running[chunk]);
        }
    }
    for chunk in 0..CHUNKS {
        running[chunk].store_array(&mut sums[chunk]);
    }
}
