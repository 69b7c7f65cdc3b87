//! Cuts a product into blocks for the cache and the threads, and scales each block's sums.

// The output is not zeroed first, which would be one more pass over it.
#![allow(unsafe_code)]

use std::hint::black_box;
use std::mem::MaybeUninit;
use std::ops::Range;

use fearless_simd::{Level, dispatch};
use num_traits::AsPrimitive;

use super::tile::{Lines, Sums};
use crate::kernels::cpu::panels::{LANES, Step};
use crate::kernels::cpu::prefetch::prefetch;
use crate::kernels::cpu::spare::room_for;
use crate::kernels::cpu::tasks;
use crate::kernels::cpu::vector::Real;
use crate::layout::Product;

/// The panels that a kernel gets at once: the width of the widest tile.
const GROUP: usize = 4;
/// A multiple of every tile's height.
pub(crate) const ROW_UNIT: usize = 24;
/// The words of a block's rows. Widened, they fill half of a 512 KiB L2 cache.
const BLOCK_WORDS: usize = 36 << 10;
/// How many rows ahead the output's cache lines are asked for.
const ROWS_AHEAD: usize = 8;

pub(crate) struct Weights<'a, T> {
    pub panels: &'a [i32],
    pub scales: &'a [T],
    pub bias: &'a [T],
    /// Rotated weights have these. Each is multiplied by the row's offset, and added to the bias.
    pub parts: Option<&'a [T]>,
}

impl<T> Weights<'_, T> {
    pub(super) fn panels(&self) -> Lines<'_, Step> {
        let steps = self.panels.as_chunks().0;
        Lines::new(steps, steps.len() / self.scales.len().div_ceil(LANES))
    }
}

/// Some rows of the output, for some channels.
pub(crate) struct Block<'a, T> {
    pub rows: Range<usize>,
    first_channel: usize,
    outputs: Vec<&'a mut [MaybeUninit<T>]>,
}

/// Shows that all of a [`Block`] has been written. Only its two `fill` methods make one.
pub(crate) struct Filled(());

/// How a kernel wants its output cut.
pub(crate) struct Cuts {
    pub rows: usize,
    pub channels: usize,
    pub most_rows: usize,
    /// Channels are cut at multiples of this, and so at whole panels.
    pub channel_unit: usize,
    /// Of the whole product, in values of a codec.
    pub cost: usize,
}

impl Cuts {
    /// For kernels that prepare a block's rows at some cost, and have tiles of several panels.
    pub(crate) fn wide<T>(rows: usize, weights: &Weights<T>) -> Self {
        let panels = weights.panels();
        Self {
            rows,
            channels: weights.scales.len(),
            most_rows: (BLOCK_WORDS / panels.len).clamp(2 * ROW_UNIT, 10 * ROW_UNIT),
            channel_unit: GROUP * LANES,
            cost: cost_of(rows, panels.count * panels.len),
        }
    }

    /// The rows of a band, if there are enough for each thread to get as many bands of whole rows.
    pub(crate) fn band_rows(&self) -> Option<usize> {
        let threads = tasks::wanted(self.cost).div_ceil(2);
        let bands = self.rows.div_ceil(self.most_rows).next_multiple_of(threads);
        // A single row that is left over from the tiles takes as long as three.
        (threads == 1 || self.rows >= threads * 2 * ROW_UNIT)
            .then(|| self.rows.div_ceil(bands).next_multiple_of(2))
    }
}

/// The cost of multiplying `rows` with weights of so many steps, in values of a codec.
pub(crate) fn cost_of(rows: usize, steps: usize) -> usize {
    /// Reading a step from memory takes as long as this many rows.
    const READ: usize = 8;
    tasks::in_a_model((rows + READ).saturating_mul(steps))
}

/// Makes the output by calling `work` on each of its blocks.
pub(crate) fn in_blocks<T: Real>(
    cuts: Cuts,
    work: impl Fn(Block<T>) -> Filled + Send + Sync,
) -> Vec<T> {
    let Cuts {
        rows,
        channels,
        most_rows,
        channel_unit,
        cost,
    } = cuts;
    let block_rows = rows
        .div_ceil(rows.div_ceil(most_rows))
        .next_multiple_of(ROW_UNIT);
    // Each cut prepares its rows again, so only the last bands are cut, for the threads to end
    // together.
    let (bands, wanted) = (rows.div_ceil(block_rows), tasks::wanted(cost));
    let cut_bands = wanted.div_ceil(2).min(bands);
    let (units, threads) = (channels.div_ceil(channel_unit), wanted.div_ceil(2));
    let least = units.div_ceil(wanted.div_ceil(cut_bands));
    // Fewer and larger cuts can come out even, where three would leave one of two threads idle.
    let time_of = |&size: &usize| (cut_bands * units.div_ceil(size)).div_ceil(threads) * size;
    let sizes = least..=(2 * least).min(units).min(least + 16);
    let cut_channels = channel_unit * sizes.min_by_key(time_of).unwrap_or(least);

    let mut result = room_for(rows * channels);
    let output = &mut result.spare_capacity_mut()[..rows * channels];
    if bands == 1 && cut_channels >= channels {
        // A tiny layer would spend a tenth of its time on being cut.
        let outputs = output.chunks_mut(channels).collect();
        work(Block {
            rows: 0..rows,
            first_channel: 0,
            outputs,
        });
    } else {
        let outputs = output.chunks_mut(block_rows * channels).enumerate();
        let blocks = outputs.flat_map(|(band, output)| {
            let is_cut = band + cut_bands >= bands;
            let block_channels = if is_cut { cut_channels } else { channels };
            let cuts = tasks::tiles(output, channels, block_channels).enumerate();
            cuts.map(move |(cut, outputs)| Block {
                rows: band * block_rows..band * block_rows + outputs.len(),
                first_channel: cut * block_channels,
                outputs,
            })
        });
        tasks::run(cost, blocks, work);
    }
    // SAFETY: the blocks cover the output, and `work` has returned `Filled` for each.
    unsafe { result.set_len(rows * channels) };
    result
}

/// Like [`in_blocks`], with blocks of whole rows. `then` gets each one's first index and its values,
/// while they are still in the cache.
pub(crate) fn in_bands<T: Real>(
    cuts: &Cuts,
    band_rows: usize,
    work: impl Fn(Block<T>) -> Filled + Send + Sync,
    then: impl Fn(usize, &mut [T]) + Send + Sync,
) -> Vec<T> {
    let (channels, len) = (cuts.channels, cuts.rows * cuts.channels);
    let mut result = room_for(len);
    let bands = result.spare_capacity_mut()[..len].chunks_mut(band_rows * channels);
    tasks::run(cuts.cost, bands.enumerate(), |(band, output)| {
        let first = band * band_rows;
        work(Block {
            rows: first..first + output.len() / channels,
            first_channel: 0,
            outputs: output.chunks_mut(channels).collect(),
        });
        // SAFETY: `work` has returned `Filled` for this band.
        then(first * channels, unsafe { output.assume_init_mut() });
    });
    // SAFETY: the bands cover the output.
    unsafe { result.set_len(len) };
    result
}

/// The scale of each of a block's rows, and whether it is applied before the channel's.
#[derive(Clone, Copy)]
pub(super) struct RowScales<'a, T> {
    pub scales: &'a [T],
    pub are_first: bool,
    /// They are read only if the weights have parts.
    pub offsets: &'a [T],
}

impl<T: Real> Block<'_, T> {
    /// Starts each row's sums at `start(row)`, lets `add_products` add to them, and writes them out.
    pub(super) fn fill<S: AsPrimitive<T> + Default>(
        self,
        level: Level,
        (weights, row_scales): (&Weights<T>, RowScales<T>),
        start: impl Fn(usize) -> S,
        add_products: impl Fn(Lines<Step>, &mut [Sums<S>]),
    ) -> Filled {
        let starts: Vec<S> = (0..self.rows.len()).map(start).collect();
        self.in_groups(level, &starts, |block, group, sums| {
            // A pass through a model has long pushed these out of the cache.
            for floats in [weights.scales, weights.bias, weights.parts.unwrap_or(weights.bias)] {
                for panel in 0..=GROUP {
                    prefetch(floats.as_ptr().wrapping_add(group.start + panel * LANES));
                }
            }
            let panels = group.start / LANES..group.end.div_ceil(LANES);
            add_products(weights.panels().select(panels), sums);
            dispatch!(level, _simd => {
                let scales = padded(&weights.scales[group.clone()]);
                let bias = padded(&weights.bias[group.clone()]);
                let Some(parts) = weights.parts else {
                    return block.write(group, sums, #[inline(always)] |row| row_scales.of(row), #[inline(always)] |scale, panel, sums| {
                        scale.apply(sums, &scales[panel], &bias[panel])
                    });
                };
                let parts = padded(&parts[group.clone()]);
                block.write(group, sums, #[inline(always)] |row| (row_scales.of(row), row_scales.offsets[row]),
                #[inline(always)] |(scale, offset), panel, sums| {
                    let mut bias = bias[panel];
                    for (bias, part) in bias.iter_mut().zip(parts[panel]) {
                        *bias = offset * part + *bias;
                    }
                    scale.apply(sums, &scales[panel], &bias)
                })
            });
        })
    }

    /// The same for a kernel that applies the scales itself. It is told its first panel.
    pub fn fill_with_totals(
        self,
        level: Level,
        starts: &[T],
        bias: &[T],
        add_products: impl Fn(usize, &mut [Sums<T>]),
    ) -> Filled {
        self.in_groups(level, starts, |block, group, totals| {
            add_products(group.start / LANES, totals);
            let bias = padded(&bias[group.clone()]);
            dispatch!(level, _simd => block.write(group, totals, |_| (), #[inline(always)] |(), panel, &totals| {
                let mut output = bias[panel];
                for (output, total) in output.iter_mut().zip(totals) {
                    *output = total + *output;
                }
                output
            }));
        })
    }

    /// Gives `write_group` each group of channels, with its sums at their starts.
    fn in_groups<S: Copy + Default>(
        mut self,
        level: Level,
        starts: &[S],
        write_group: impl Fn(&mut Self, Range<usize>, &mut [Sums<S>]),
    ) -> Filled {
        let (rows, end) = (self.rows.len(), self.first_channel + self.outputs[0].len());
        // One more, to start on a cache line.
        let mut buffer = vec![S::default(); (GROUP * rows + 1) * LANES];
        let skipped = buffer.as_ptr().align_offset(size_of::<Step>()).min(LANES);
        let sums = buffer[skipped..].as_chunks_mut().0;
        for first in (self.first_channel..end).step_by(GROUP * LANES) {
            let group = first..end.min(first + GROUP * LANES);
            let sums = &mut sums[..group.len().div_ceil(LANES) * rows];
            dispatch!(level, _simd => for sums in sums.chunks_mut(rows) {
                for (sums, &start) in sums.iter_mut().zip(starts) {
                    // Or the compiler takes many rows at once, with scatters that are ten times as slow.
                    *black_box(sums) = [start; LANES];
                }
            });
            write_group(&mut self, group, sums);
        }
        Filled(())
    }

    /// `output_of` takes what `of_row` gives for a row, a panel of the group, and their sums.
    #[inline(always)]
    fn write<S, R: Copy>(
        &mut self,
        group: Range<usize>,
        sums: &[Sums<S>],
        of_row: impl Fn(usize) -> R,
        output_of: impl Fn(R, usize, &Sums<S>) -> [T; LANES],
    ) {
        let (offset, outputs) = (group.start - self.first_channel, &mut self.outputs[..]);
        let count = outputs.len();
        if group.len() < GROUP * LANES {
            for (row, output) in outputs.iter_mut().enumerate() {
                let (whole, last) = output[offset..][..group.len()].as_chunks_mut::<LANES>();
                let (own, panel) = (of_row(row), whole.len());
                for (panel, output) in whole.iter_mut().enumerate() {
                    *output =
                        output_of(own, panel, &sums[panel * count + row]).map(MaybeUninit::new);
                }
                if !last.is_empty() {
                    last.write_copy_of_slice(
                        &output_of(own, panel, &sums[panel * count + row])[..last.len()],
                    );
                }
            }
            return;
        }
        // With a constant number of panels, their scales stay in registers.
        let sums: [_; GROUP] = std::array::from_fn(|panel| &sums[panel * count..][..count]);
        for row in 0..count {
            if let Some(ahead) = outputs.get(row + ROWS_AHEAD) {
                for panel in 0..GROUP {
                    // A panel can straddle two cache lines, and its first is the last one's second.
                    prefetch(
                        ahead
                            .as_ptr()
                            .wrapping_add(offset + (panel + 1) * LANES - 1),
                    );
                }
            }
            let (own, output) = (
                of_row(row),
                outputs[row][offset..][..GROUP * LANES].as_chunks_mut().0,
            );
            for (panel, output) in output.iter_mut().enumerate() {
                *output = output_of(own, panel, &sums[panel][row]).map(MaybeUninit::new);
            }
        }
    }
}

#[inline(always)]
fn padded<T: Real>(values: &[T]) -> [[T; LANES]; GROUP] {
    if let Some(whole) = values.as_chunks().0.first_chunk() {
        return *whole;
    }
    let mut panels = [[T::of(0.0); LANES]; GROUP];
    panels.as_flattened_mut()[..values.len()].copy_from_slice(values);
    panels
}

#[derive(Clone, Copy)]
struct RowScale<T> {
    scale: T,
    /// It is applied before any channel's scale that is above this.
    precedes_above: T,
}

impl<T: Real> RowScales<'_, T> {
    #[inline(always)]
    fn of(self, row: usize) -> RowScale<T> {
        let (scale, huge) = (self.scales[row], T::of(Product::HUGE_SCALE.into()));
        let precedes_above = match self.are_first {
            true if scale <= huge => T::neg_infinity(),
            true => T::infinity(),
            false => huge,
        };
        RowScale {
            scale,
            precedes_above,
        }
    }
}

impl<T: Real> RowScale<T> {
    /// Whole arrays by value and no branch, or the compiler does not vectorise this.
    #[inline(always)]
    fn apply<S: AsPrimitive<T>>(
        self,
        &sums: &Sums<S>,
        &scales: &[T; LANES],
        &bias: &[T; LANES],
    ) -> [T; LANES] {
        let mut output = bias;
        for ((output, sum), channel) in output.iter_mut().zip(sums).zip(scales) {
            let is_first = channel > self.precedes_above;
            let first = if is_first { self.scale } else { channel };
            let second = if is_first { channel } else { self.scale };
            *output = sum.as_() * first * second + *output;
        }
        output
    }
}
