//! The tensors and sizes that every matmul kernel takes.

use burn::backend::cubecl::dtype_to_storage_type;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::sums::Terms;
use crate::kernels::cube::launch::{Grid, allocate, buffer};
use crate::kernels::cube::symmetric::encode_rows;
use crate::layout::{Precision, Product, Width};

/// Up to this many rows, a tile would be mostly empty.
pub(super) const FEW_ROWS: usize = 16;

#[derive(Clone)]
pub(super) struct Operands {
    /// Words or floats, padded like the weights.
    pub input: CubeTensor,
    /// Not read if the input is floats.
    pub row_scales: CubeTensor,
    pub weights: CubeTensor,
    pub scales: CubeTensor,
    pub bias: CubeTensor,
    pub output: CubeTensor,
    pub rows: usize,
    pub channels: usize,
    pub row_words: usize,
    pub terms: Terms,
    pub is_row_first: bool,
}

impl Operands {
    /// Encodes or pads the input, and makes room for the output.
    pub fn new(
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

    pub fn chunks(&self) -> usize {
        self.row_words / Width::CHUNK_WORDS
    }

    pub fn element_types(&self) -> [ElemType; 2] {
        [self.input.dtype, self.output.dtype].map(dtype_to_storage_type)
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
