//! Cuts a product into blocks for the cache and the threads, and scales each block's sums.

use std::ops::Range;

use fearless_simd::{Level, dispatch};
use num_traits::AsPrimitive;

use super::Weights;
use super::tile::{Lines, Sums};
use crate::kernels::cpu::panels::{LANES, Step};
use crate::kernels::cpu::tasks;
use crate::kernels::cpu::vector::Real;
use crate::layout::Product;

/// The panels that a kernel gets at once: the width of the widest tile.
const GROUP: usize = 4;
/// A multiple of every tile's height.
const ROW_UNIT: usize = 24;
/// The words of a block's rows. Widened, they fill half of a 512 KiB L2 cache.
const BLOCK_WORDS: usize = 36 << 10;

/// Some rows of the output, for some channels.
pub(super) struct Block<'a, T> {
    pub rows: Range<usize>,
    first_channel: usize,
    outputs: Vec<&'a mut [T]>,
}

/// Makes the output of `rows` rows by calling `work` on each of its blocks.
pub(super) fn in_blocks<T: Real>(
    rows: usize,
    weights: &Weights<T>,
    work: impl Fn(Block<T>) + Send + Sync,
) -> Vec<T> {
    let (channels, panels) = (weights.scales.len(), weights.panels());
    let most_rows = (BLOCK_WORDS / panels.len).clamp(2 * ROW_UNIT, 10 * ROW_UNIT);
    let block_rows = rows
        .div_ceil(rows.div_ceil(most_rows))
        .next_multiple_of(ROW_UNIT);
    // A step of one row costs about what a value costs a codec.
    let cost = rows * panels.count * panels.len;
    // Each cut prepares its rows again, so cut only as far as the threads need.
    let cuts = tasks::wanted(cost).div_ceil(rows.div_ceil(block_rows));
    let block_channels = channels.div_ceil(cuts).next_multiple_of(GROUP * LANES);

    let mut output = vec![T::of(0.0); rows * channels];
    if block_rows >= rows && block_channels >= channels {
        // A tiny layer would spend a tenth of its time on being cut.
        let outputs = output.chunks_mut(channels).collect();
        work(Block {
            rows: 0..rows,
            first_channel: 0,
            outputs,
        });
        return output;
    }
    let bands = output.chunks_mut(block_rows * channels).enumerate();
    let blocks = bands.flat_map(|(band, output)| {
        let cuts = tasks::tiles(output, channels, block_channels).enumerate();
        cuts.map(move |(cut, outputs)| Block {
            rows: band * block_rows..band * block_rows + outputs.len(),
            first_channel: cut * block_channels,
            outputs,
        })
    });
    tasks::run(cost, blocks, work);
    output
}

/// The scale of each of a block's rows, and whether it is applied before the channel's.
#[derive(Clone, Copy)]
pub(super) struct RowScales<'a, T> {
    pub scales: &'a [T],
    pub are_first: bool,
}

impl<T: Real> Block<'_, T> {
    /// Starts each row's sums at `start(row)`, lets `add_products` add to them, and writes them out.
    pub fn fill<S: AsPrimitive<T> + Default>(
        mut self,
        level: Level,
        (weights, row_scales): (&Weights<T>, RowScales<T>),
        start: impl Fn(usize) -> S,
        add_products: impl Fn(Lines<Step>, &mut [Sums<S>]),
    ) {
        let (rows, channels) = (self.rows.len(), self.outputs[0].len());
        let starts: Vec<S> = (0..rows).map(start).collect();
        let mut sums = vec![[S::default(); LANES]; GROUP * rows];
        for offset in (0..channels).step_by(GROUP * LANES) {
            let first = self.first_channel + offset;
            let group = first..first + (channels - offset).min(GROUP * LANES);
            let panels = weights
                .panels()
                .select(first / LANES..group.end.div_ceil(LANES));
            let sums = &mut sums[..panels.count * rows];
            for sums in sums.chunks_mut(rows) {
                for (sums, &start) in sums.iter_mut().zip(&starts) {
                    *sums = [start; LANES];
                }
            }
            add_products(panels, sums);
            let channels = (&weights.scales[group.clone()], &weights.bias[group]);
            dispatch!(level, _simd => self.write(offset, sums, row_scales, channels));
        }
    }

    #[inline(always)]
    fn write<S: AsPrimitive<T>>(
        &mut self,
        offset: usize,
        sums: &[Sums<S>],
        rows: RowScales<T>,
        (scales, bias): (&[T], &[T]),
    ) {
        let (scales, last_scales) = scales.as_chunks::<LANES>();
        let (bias, last_bias) = bias.as_chunks::<LANES>();
        let count = self.outputs.len();
        for (row, output) in self.outputs.iter_mut().enumerate() {
            let (output, last_output) = output[offset..].split_at_mut(scales.len() * LANES);
            let row_scale = (rows.scales[row], rows.are_first);
            for (panel, output) in output.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
                write_panel(
                    &sums[panel * count + row],
                    row_scale,
                    &scales[panel],
                    &bias[panel],
                    output,
                );
            }
            if !last_scales.is_empty() {
                let sums = &sums[scales.len() * count + row];
                write_panel(sums, row_scale, last_scales, last_bias, last_output);
            }
        }
    }
}

#[inline(always)]
fn write_panel<T: Real, S: AsPrimitive<T>>(
    sums: &[S],
    (row_scale, is_row_first): (T, bool),
    scales: &[T],
    bias: &[T],
    output: &mut [T],
) {
    for ((output, sum), (&scale, &bias)) in output.iter_mut().zip(sums).zip(scales.iter().zip(bias))
    {
        *output = scaled(sum.as_(), [scale, row_scale], is_row_first) + bias;
    }
}

#[inline(always)]
fn scaled<T: Real>(sum: T, [channel, row]: [T; 2], is_row_first: bool) -> T {
    let huge = T::of(Product::HUGE_SCALE.into());
    let is_row_first = (is_row_first & (row <= huge)) | (!is_row_first & (channel > huge));
    let first = if is_row_first { row } else { channel };
    let second = if is_row_first { channel } else { row };
    sum * first * second
}
