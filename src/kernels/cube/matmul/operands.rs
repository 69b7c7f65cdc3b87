//! The tensors and sizes that every matmul kernel takes.

use burn::backend::cubecl::dtype_to_storage_type;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::sums::{Finish, Terms};
use crate::kernels::cube::launch::{Grid, allocate, buffer};
use crate::kernels::cube::symmetric::encode_rows;
use crate::layout::{Precision, Product, Width};

/// Up to this many rows, a tile would be mostly empty.
pub(super) const FEW_ROWS: usize = 16;

#[derive(Clone)]
pub(in crate::kernels::cube) struct Operands {
    /// Words or floats, padded like the weights.
    pub input: CubeTensor,
    /// Not read if the input is floats.
    pub row_scales: CubeTensor,
    pub weights: CubeTensor,
    pub scales: CubeTensor,
    pub bias: CubeTensor,
    /// These two are read only if the weights are rotated.
    pub offsets: CubeTensor,
    pub parts: CubeTensor,
    pub output: CubeTensor,
    pub rows: usize,
    pub channels: usize,
    pub row_words: usize,
    pub(super) terms: Terms,
    pub(super) finish: Finish,
}

impl Operands {
    /// Encodes or pads the input. `weights` are the words, the scales and the bias.
    pub fn new(
        input: CubeTensor,
        weights: [CubeTensor; 3],
        product: Product,
        precision: Precision,
    ) -> Self {
        let len = input.meta.shape()[input.meta.num_dims() - 1];
        let (input, row_scales) = match product.input {
            Some(encoding) => encode_rows(input, encoding, precision),
            None => (
                padded(input, len, 4 * product.width().row_words(len)),
                weights[1].clone(),
            ),
        };
        Self::of_encoded([input, row_scales], weights, product)
    }

    /// `rows` are what [`round_input`](super::round_input) returns.
    pub fn rotated(rows: [CubeTensor; 3], weights: [CubeTensor; 3], terms: CubeTensor) -> Self {
        let ([words, row_scales, offsets], terms) = (rows, into_contiguous(terms));
        let mut operands = Self::of_encoded([words, row_scales], weights, Product::INT8);
        // The parts are the first of the terms.
        (operands.offsets, operands.parts, operands.finish.has_parts) = (offsets, terms, true);
        operands
    }

    /// Takes the input's padded rows and their scales, and makes room for the output.
    pub fn of_encoded(input: [CubeTensor; 2], weights: [CubeTensor; 3], product: Product) -> Self {
        let ([input, row_scales], [weights, scales, bias]) =
            (input.map(into_contiguous), weights.map(into_contiguous));
        let channels = scales.meta.num_elements();
        let row_words = weights.meta.num_elements() / channels;
        let terms = Terms::of(product, row_words);
        let rows = input.meta.num_elements() / (row_words * terms.quads_per_chunk());
        Self {
            output: allocate(&input, rows * channels, scales.dtype),
            offsets: scales.clone(),
            parts: scales.clone(),
            finish: Finish {
                is_row_first: product.is_input_scale_first,
                has_parts: false,
            },
            input,
            row_scales,
            weights,
            scales,
            bias,
            rows,
            channels,
            row_words,
            terms,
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
