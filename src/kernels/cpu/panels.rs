//! The layout of packed weights, which is the same for every instruction set.
//!
//! A panel holds 16 output channels. Each of its steps holds one word of each channel, so a step
//! is one cache line, and a channel's sum stays in one vector lane. Int8 weights are kept with 128
//! added, because x86's byte products take one side unsigned.

// Each task fills its own panels first. One thread would take a tenth of the encoding for that.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::ops::Range;

use fearless_simd::{Level, dispatch, i32x16, prelude::*};

use super::pages::ask_for_huge_pages;
use super::tasks;
use crate::layout::Width;

pub(super) const LANES: usize = 16;
pub(super) type Step = [i32; LANES];

/// The bits that differ between a word of a row and its form in a panel.
#[inline(always)]
pub(super) fn flipped_bits(width: Width) -> i32 {
    match width {
        Width::I8 => i32::from_le_bytes([0x80; 4]),
        Width::I16 => 0,
    }
}

/// Panels that start on a cache line. Kernels read any alignment, but split loads are slower.
pub(crate) struct Panels {
    pub words: Vec<i32>,
    /// The words that hold the panels.
    pub range: Range<usize>,
}

impl Panels {
    pub(super) fn zeros(channels: usize, row_words: usize, width: Width) -> Self {
        Self::in_tasks([channels, row_words], width, (0, channels), |_, _| ()).0
    }

    /// Calls `work` with each range of so many channels, and with their panels, which hold zeros. The
    /// whole is worth `cost` values.
    pub(super) fn in_tasks<T: Send>(
        [channels, row_words]: [usize; 2],
        width: Width,
        (cost, task_channels): (usize, usize),
        work: impl Fn(Range<usize>, &mut [Step]) -> T + Send + Sync,
    ) -> (Self, Vec<T>) {
        let len = channels.next_multiple_of(LANES) * row_words;
        let mut words = Vec::<i32>::with_capacity(len + LANES);
        let start = words.as_ptr().addr().wrapping_neg() % size_of::<Step>() / size_of::<i32>();
        words.resize(start, 0);
        let room = &mut words.spare_capacity_mut()[..len];
        // One row reads all of them from memory, and would miss the TLB on every small page.
        ask_for_huge_pages(room);
        let task_channels = task_channels.next_multiple_of(LANES);
        let parts = room.chunks_mut((task_channels * row_words).max(1));
        let outputs = tasks::run(cost, parts.enumerate(), |(task, part)| {
            part.fill(MaybeUninit::new(flipped_bits(width)));
            // SAFETY: it has just been filled.
            let steps = unsafe { part.assume_init_mut() }.as_chunks_mut().0;
            let first = task * task_channels;
            work(first..channels.min(first + task_channels), steps)
        });
        // SAFETY: the tasks cover the room, and each has filled its part.
        unsafe { words.set_len(start + len) };
        let range = start..start + len;
        (Self { words, range }, outputs)
    }

    /// Lays out one row of words per channel.
    pub fn from_rows(rows: &[i32], row_words: usize, width: Width) -> Self {
        let mut panels = Self::zeros(rows.len() / row_words, row_words, width);
        for (rows, panel) in rows
            .chunks(LANES * row_words)
            .zip(panels.steps().chunks_mut(row_words))
        {
            fill_panel(rows, width, panel);
        }
        panels
    }

    pub(super) fn steps(&mut self) -> &mut [Step] {
        self.words[self.range.clone()].as_chunks_mut().0
    }
}

/// Lays out up to 16 rows as a panel. The other lanes are left as they are.
pub(super) fn fill_panel(rows: &[i32], width: Width, panel: &mut [Step]) {
    let (row_words, flipped) = (panel.len(), flipped_bits(width));
    let tiles = if rows.len() == LANES * row_words {
        row_words / LANES
    } else {
        0
    };
    dispatch!(Level::new(), simd => for tile in 0..tiles {
        let steps = transposed(simd, &rows[tile * LANES..], row_words);
        for (step, words) in panel[tile * LANES..].iter_mut().zip(steps) {
            (words ^ flipped).store_array(step);
        }
    });
    for (lane, row) in rows.chunks(row_words).enumerate() {
        for (step, &word) in panel.iter_mut().zip(row).skip(tiles * LANES) {
            step[lane] = word ^ flipped;
        }
    }
}

pub(crate) fn to_rows(panels: &[i32], channels: usize, width: Width) -> Vec<i32> {
    let (row_words, flipped) = (
        panels.len() / channels.next_multiple_of(LANES),
        flipped_bits(width),
    );
    let (mut all, tiles) = (vec![0; channels * row_words], row_words / LANES);
    for (rows, panel) in all
        .chunks_mut(LANES * row_words)
        .zip(panels.chunks(LANES * row_words))
    {
        dispatch!(Level::new(), simd => for tile in 0..tiles {
            let parts = transposed(simd, &panel[tile * LANES * LANES..], LANES);
            for (row, words) in rows.chunks_mut(row_words).zip(parts) {
                (words ^ flipped).store_slice(&mut row[tile * LANES..][..LANES]);
            }
        });
        for (lane, row) in rows.chunks_mut(row_words).enumerate() {
            for (word, step) in row.iter_mut().zip(panel.chunks(LANES)).skip(tiles * LANES) {
                *word = step[lane] ^ flipped;
            }
        }
    }
    all
}

/// The columns of 16 lines of 16 words, which start `stride` apart.
#[allow(clippy::needless_range_loop, reason = "these loops unroll")]
#[inline(always)]
fn transposed<S: Simd>(simd: S, words: &[i32], stride: usize) -> [i32x16<S>; LANES] {
    let mut lines = [i32x16::splat(simd, 0); LANES];
    for line in 0..LANES {
        lines[line] = i32x16::from_slice(simd, &words[line * stride..][..LANES]);
    }
    for _ in 0..LANES.ilog2() {
        let before = lines;
        for pair in 0..LANES / 2 {
            (lines[2 * pair], lines[2 * pair + 1]) =
                before[pair].interleave(before[pair + LANES / 2]);
        }
    }
    lines
}
