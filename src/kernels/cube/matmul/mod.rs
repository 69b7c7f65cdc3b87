//! Multiplies an input with weights that lie one padded row per channel.

mod few_rows;
mod sums;
mod tensor_cores;
#[cfg(test)]
mod tests;
mod tiled;

use burn::backend::cubecl::dtype_to_storage_type;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use self::sums::Terms;
use super::launch::{Grid, allocate, buffer, cube_units};
use super::symmetric::encode_rows;
use crate::layout::{Precision, Product, Width};

/// Up to this many rows, a tile would be mostly empty.
const FEW_ROWS: usize = 16;

#[derive(Clone)]
struct Operands {
    /// Words or floats, padded like the weights.
    input: CubeTensor,
    /// Not read if the input is floats.
    row_scales: CubeTensor,
    weights: CubeTensor,
    scales: CubeTensor,
    bias: CubeTensor,
    output: CubeTensor,
    rows: usize,
    channels: usize,
    row_words: usize,
    terms: Terms,
    is_row_first: bool,
}

impl Operands {
    /// Encodes or pads the input, and makes room for the output.
    fn new(
        input: CubeTensor,
        [weights, scales, bias]: [CubeTensor; 3],
        product: Product,
        precision: Precision,
    ) -> Self {
        let len = input.meta.shape()[input.meta.num_dims() - 1];
        let (rows, channels) = (input.meta.num_elements() / len, scales.meta.num_elements());
        let row_words = product.width().row_words(len);
        let output = allocate(&input, rows * channels, input.dtype);
        let scales = into_contiguous(scales);
        let (input, row_scales) = match product.input {
            Some(encoding) => encode_rows(input, encoding, precision),
            None => (padded(input, len, 4 * row_words), scales.clone()),
        };
        Self {
            input,
            row_scales,
            weights: into_contiguous(weights),
            scales,
            bias: into_contiguous(bias),
            output,
            rows,
            channels,
            row_words,
            terms: Terms::of(product, row_words),
            is_row_first: product.is_input_scale_first,
        }
    }

    fn chunks(&self) -> usize {
        self.row_words / Width::CHUNK_WORDS
    }

    fn element_types(&self) -> [ElemType; 2] {
        [self.input.dtype, self.output.dtype].map(dtype_to_storage_type)
    }
}

/// Maps the last dimension of `input` to the channels. `weights` are the words, scales and bias.
pub(crate) fn multiply(
    input: CubeTensor,
    weights: [CubeTensor; 3],
    product: Product,
    precision: Precision,
) -> CubeTensor {
    let (mut shape, last) = (input.meta.shape().clone(), input.meta.num_dims() - 1);
    let operands = Operands::new(input, weights, product, precision);
    launch(&operands);
    shape[last] = operands.channels;
    let output = operands.output;
    CubeTensor::new_contiguous(
        output.client,
        output.device,
        shape,
        output.handle,
        output.dtype,
    )
}

fn launch(operands: &Operands) {
    if operands.terms == Terms::Int8 && tensor_cores::launch(operands) {
        return;
    }
    if operands.rows <= FEW_ROWS || cube_units(&operands.output) < tiled::UNITS {
        few_rows::launch(operands)
    } else {
        tiled::launch(operands)
    }
}

/// Launches each kernel that [`multiply`] could pick.
#[cfg(all(test, feature = "_checks"))]
pub(super) fn launch_every_kernel(
    input: CubeTensor,
    weights: [CubeTensor; 3],
    product: Product,
    precision: Precision,
) {
    let operands = &Operands::new(input, weights, product, precision);
    few_rows::launch(operands);
    tiled::launch(operands);
    if operands.terms == Terms::Int8 {
        for strategy in tensor_cores::Strategy::all(&operands.output) {
            strategy.launch(operands);
        }
    }
}

/// The rows of `len` values, contiguous and filled up with zeros.
fn padded(input: CubeTensor, len: usize, padded_len: usize) -> CubeTensor {
    let input = into_contiguous(input);
    if len == padded_len {
        return input;
    }
    let count = input.meta.num_elements() / len * padded_len;
    let output = allocate(&input, count, input.dtype);
    let grid = Grid::covering(&input, count);
    let (source, destination) = (buffer(&input), buffer(&output));
    pad_rows::launch(
        &input.client,
        grid.count,
        grid.dim,
        source,
        destination,
        len,
        padded_len,
    );
    output
}

#[cube(launch)]
fn pad_rows(input: &[f32], output: &mut [f32], len: usize, padded_len: usize) {
    if ABSOLUTE_POS < output.len() {
        let (row, index) = (ABSOLUTE_POS / padded_len, ABSOLUTE_POS % padded_len);
        output[ABSOLUTE_POS] = select(index < len, input[row * len + min(index, len - 1)], 0.0);
    }
}
