//! Products of rows with weights in [`Blocks`]. Every kernel gives the same bits.

#[cfg(target_arch = "aarch64")]
mod arm;
mod portable;
mod rotated;
mod rows;
#[cfg(test)]
mod tests;
mod tile;
mod weights;
#[cfg(target_arch = "x86_64")]
mod x86;

use fearless_simd::dispatch;

use self::portable::Portable;
use self::rows::Rows;
pub(crate) use self::tile::Weights;
use self::tile::{Work, sweep};
pub(crate) use self::weights::{decode, encode};
use super::isa::Cpu;
use super::matmul::block::{Cuts, ROW_UNIT, cost_of, in_blocks};
use super::panels::LANES;
use crate::layout::Blocks;

/// `bias` has a value for each channel.
pub(crate) fn multiply(cpu: Cpu, values: &[f32], weights: &Weights, bias: &[f32]) -> Vec<f32> {
    let (len, channels) = (weights.format.len, bias.len());
    let (rows, steps) = (values.len() / len, weights.format.count() * Blocks::STEPS);
    let cuts = Cuts {
        rows,
        channels,
        // Small blocks let the threads end together, and few need their rows encoded twice.
        most_rows: 3 * ROW_UNIT,
        channel_unit: LANES,
        cost: cost_of(rows, channels.div_ceil(LANES) * steps),
    };
    let encode = |values| dispatch!(cpu.level, simd => Rows::encode(simd, values, weights.terms));
    // So few rows are in every block.
    let all = (rows <= ROW_UNIT).then(|| encode(values));
    in_blocks(cuts, |output| {
        let rows = match &all {
            Some(all) => all,
            None => &encode(&values[output.rows.start * len..output.rows.end * len]),
        };
        output.fill_with_totals(cpu.level, &rows.offsets, bias, |first_panel, totals| {
            let work = Work {
                rows: &rows.blocks,
                row_count: rows.offsets.len(),
                weights,
                first_panel,
                totals,
            };
            add_products(cpu, work);
        })
    })
}

fn add_products(cpu: Cpu, work: Work) {
    #[cfg(target_arch = "x86_64")]
    if let Some(kernel) = cpu.bytes {
        return x86::add_products(kernel, work);
    }
    #[cfg(target_arch = "aarch64")]
    if let Some(kernel) = cpu.bytes {
        return arm::add_products(kernel, work);
    }
    dispatch!(cpu.level, simd => sweep::<_, 2, 1>(Portable(simd), work));
}
