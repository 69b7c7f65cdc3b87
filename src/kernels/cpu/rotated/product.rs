//! A layer's whole product: it rounds the input, multiplies, and applies any activation.

use super::encode_input;
use super::rows::{Terms, encode_here};
use crate::kernels::cpu::isa::Cpu;
use crate::kernels::cpu::matmul::block::{Cuts, in_bands};
use crate::kernels::cpu::matmul::{Codes, Weights, multiply_block, multiply_codes};
use crate::kernels::cpu::tasks;
use crate::layout::{Product, WeightTerms};

/// Changes a piece of the output in place, and is told the index of its first value.
pub(crate) type Activation<'a> = &'a (dyn Fn(usize, &mut [f32]) + Sync);

pub(crate) fn multiply(
    cpu: Cpu,
    values: &[f32],
    (weights, terms): (&Weights<f32>, WeightTerms),
    activation: Option<Activation>,
) -> Vec<f32> {
    let len = terms.spreads.len();
    let cuts = Cuts::wide(values.len() / len, weights);
    let Some(band_rows) = cuts.band_rows() else {
        let rows = encode_input(cpu.level, values, terms);
        return multiply_rounded(cpu, rows.codes(), weights, activation);
    };
    // One thread takes a band from its floats to its activations, so no thread waits between those.
    let terms = &Terms::new(cpu.level, terms.spreads, Some(terms.direction));
    in_bands(
        &cuts,
        band_rows,
        |block| {
            let own = &values[block.rows.start * len..block.rows.end * len];
            let rows = encode_here(cpu.level, own, terms);
            multiply_block(cpu, block, rows.codes(), weights, Product::INT8)
        },
        activation.unwrap_or(&|_, _| {}),
    )
}

/// The same for an input that is rounded already.
pub(crate) fn multiply_rounded(
    cpu: Cpu,
    codes: Codes<f32>,
    weights: &Weights<f32>,
    activation: Option<Activation>,
) -> Vec<f32> {
    let cuts = Cuts::wide(codes.scales.len(), weights);
    let Some(band_rows) = cuts.band_rows() else {
        let mut output = multiply_codes(cpu, codes, weights, Product::INT8);
        if let Some(activation) = activation {
            tasks::in_pieces(&mut output, activation);
        }
        return output;
    };
    in_bands(
        &cuts,
        band_rows,
        |block| {
            let own = codes.select(block.rows.clone());
            multiply_block(cpu, block, own, weights, Product::INT8)
        },
        activation.unwrap_or(&|_, _| {}),
    )
}
