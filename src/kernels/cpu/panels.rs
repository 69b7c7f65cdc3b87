//! The layout of packed weights, which is the same for every instruction set.
//!
//! A panel holds 16 output channels. Each of its steps holds one word of each channel, so a step
//! is one cache line, and a channel's sum stays in one vector lane. Int8 weights are kept with 128
//! added, because x86's byte products take one side unsigned.

use std::ops::Range;

use super::prefetch::ask_for_huge_pages;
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
        let len = channels.next_multiple_of(LANES) * row_words;
        let mut words = Vec::with_capacity(len + LANES);
        // One row reads all of them from memory, and would miss the TLB on every small page.
        ask_for_huge_pages(words.spare_capacity_mut());
        words.resize(len + LANES, flipped_bits(width));
        let start = words.as_ptr().addr().wrapping_neg() % size_of::<Step>() / size_of::<i32>();
        let range = start..start + len;
        Self { words, range }
    }

    /// Lays out one row of words per channel.
    pub fn from_rows(rows: &[i32], row_words: usize, width: Width) -> Self {
        let mut panels = Self::zeros(rows.len() / row_words, row_words, width);
        for (channel, row) in rows.chunks(row_words).enumerate() {
            let panel = &mut panels.steps()[channel / LANES * row_words..];
            for (step, &word) in panel.iter_mut().zip(row) {
                step[channel % LANES] ^= word;
            }
        }
        panels
    }

    pub(super) fn steps(&mut self) -> &mut [Step] {
        self.words[self.range.clone()].as_chunks_mut().0
    }
}

pub(crate) fn to_rows(panels: &[i32], channels: usize, width: Width) -> Vec<i32> {
    let steps = panels.as_chunks::<LANES>().0;
    let row_words = steps.len() / channels.div_ceil(LANES);
    let mut rows = Vec::with_capacity(channels * row_words);
    for channel in 0..channels {
        let panel = &steps[channel / LANES * row_words..][..row_words];
        rows.extend(
            panel
                .iter()
                .map(|step| step[channel % LANES] ^ flipped_bits(width)),
        );
    }
    rows
}
