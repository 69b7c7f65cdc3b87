//! The rotated ops for any backend that keeps its tensors in host memory.

use burn::backend::TensorMetadata;
use burn::tensor::Shape;
use fearless_simd::Level;

use super::RotatedOps;
use super::host::HostBackend;
use super::host_blocks::check_ids;
use super::host_integer::from_panels;
use crate::kernels::cpu::isa::Cpu;
use crate::kernels::cpu::matmul::{Codes, Weights, multiply_codes};
use crate::kernels::cpu::rotated::{self, Activation, Matrix};
use crate::layout::{Product, WeightTerms};

/// A transposed view is read where it lies, as a table's or a column layout's weights are.
fn with_matrix<B: HostBackend, T>(matrix: B::Tensor, work: impl FnOnce(Matrix) -> T) -> T {
    let (rows, swapped) = (matrix.shape()[0], B::float_swap_dims(matrix.clone(), 0, 1));
    let is_transposed = B::is_contiguous(&swapped);
    let values = &B::read(if is_transposed { &swapped } else { &matrix });
    work(Matrix {
        values,
        rows,
        is_transposed,
    })
}

/// What `multiply` makes of the weights. It has `shape`, but with the channels as its last dimension.
fn output_of<B: HostBackend>(
    mut shape: Shape,
    [packed, scales, terms, bias]: [B::Tensor; 4],
    multiply: impl FnOnce(&Weights<f32>, WeightTerms) -> Vec<f32>,
) -> B::Tensor {
    let (last, channels, terms) = (shape.num_dims() - 1, scales.shape()[0], B::read(&terms));
    shape[last] = channels;
    let terms = WeightTerms::new(&terms, (terms.len() - channels) / 2);
    let weights = Weights {
        panels: &B::read(&packed),
        scales: &B::read(&scales),
        bias: &B::read(&bias),
        parts: Some(terms.parts),
    };
    B::from_product(multiply(&weights, terms), shape)
}

pub(super) fn multiply<B: HostBackend>(
    input: B::Tensor,
    weights: [B::Tensor; 4],
    activation: Option<Activation>,
) -> B::Tensor {
    output_of::<B>(input.shape(), weights, |weights, terms| {
        rotated::multiply(
            Cpu::detect(),
            &B::read(&input),
            (weights, terms),
            activation,
        )
    })
}

pub(super) fn multiply_rounded<B: HostBackend>(
    [words, row_scales, offsets]: [B::Tensor; 3],
    weights: [B::Tensor; 4],
    activation: Option<Activation>,
) -> B::Tensor {
    let codes = Codes {
        words: &B::read(&words),
        scales: &B::read(&row_scales),
        offsets: &B::read(&offsets),
        sums: &[],
    };
    output_of::<B>(row_scales.shape(), weights, |weights, _| {
        rotated::multiply_rounded(Cpu::detect(), codes, weights, activation)
    })
}

impl<B: HostBackend> RotatedOps for B {
    fn mean_magnitudes(matrix: B::Tensor) -> B::Tensor {
        B::from_vec(with_matrix::<B, _>(matrix, |matrix| {
            rotated::mean_magnitudes(Level::new(), matrix)
        }))
    }

    fn count_nonzero(matrix: B::Tensor) -> B::Tensor {
        B::from_vec(with_matrix::<B, _>(matrix, |matrix| {
            rotated::count_nonzero(Level::new(), matrix)
        }))
    }

    fn weight_terms(matrix: B::Tensor) -> B::Tensor {
        B::from_vec(with_matrix::<B, _>(matrix, |matrix| {
            rotated::weight_terms(Level::new(), matrix)
        }))
    }

    fn pack_rotated_weights(matrix: B::Tensor, terms: B::Tensor) -> (B::Tensor, B::Tensor) {
        let terms = B::read(&terms);
        let (panels, scales) = with_matrix::<B, _>(matrix, |matrix| {
            rotated::pack_weights(Level::new(), matrix, WeightTerms::new(&terms, matrix.rows))
        });
        (from_panels::<B>(panels), B::from_vec(scales))
    }

    fn multiply_rotated(
        input: B::Tensor,
        packed: B::Tensor,
        scales: B::Tensor,
        terms: B::Tensor,
        bias: B::Tensor,
    ) -> B::Tensor {
        multiply::<B>(input, [packed, scales, terms, bias], None)
    }

    fn round_input(input: B::Tensor, terms: B::Tensor) -> (B::Tensor, B::Tensor, B::Tensor) {
        let (mut shape, terms) = (input.shape(), B::read(&terms));
        let last = shape.num_dims() - 1;
        let terms = WeightTerms::new(&terms, std::mem::replace(&mut shape[last], 1));
        let rows = rotated::encode_input(Level::new(), &B::read(&input), terms);
        let row_scales = B::shaped(rows.scales, shape);
        (
            B::from_vec(rows.words),
            row_scales,
            B::from_vec(rows.offsets),
        )
    }

    fn multiply_rounded(
        words: B::Tensor,
        row_scales: B::Tensor,
        offsets: B::Tensor,
        packed: B::Tensor,
        scales: B::Tensor,
        terms: B::Tensor,
        bias: B::Tensor,
    ) -> B::Tensor {
        multiply_rounded::<B>(
            [words, row_scales, offsets],
            [packed, scales, terms, bias],
            None,
        )
    }

    fn decode_rotated(
        wanted: B::Tensor,
        packed: B::Tensor,
        scales: B::Tensor,
        terms: B::Tensor,
        is_rotated: bool,
    ) -> B::Tensor {
        let (wanted, scales, terms) = (B::read(&wanted), B::read(&scales), B::read(&terms));
        check_ids(&wanted, scales.len());
        let len = (terms.len() - scales.len()) / 2;
        let terms = WeightTerms::new(&terms, len);
        let rows = rotated::decode(
            Level::new(),
            (&B::read(&packed), &scales),
            terms,
            &wanted,
            is_rotated,
        );
        B::shaped(rows, Shape::new([wanted.len(), len]))
    }

    fn encode_rotated_columns(
        matrix: B::Tensor,
        factors: B::Tensor,
        is_packed: bool,
    ) -> (B::Tensor, B::Tensor) {
        let (level, factors) = (Level::new(), &B::read(&factors));
        with_matrix::<B, _>(matrix, |matrix| {
            if is_packed {
                let (panels, scales) = rotated::pack_columns(level, matrix, factors);
                return (from_panels::<B>(panels), B::from_vec(scales));
            }
            let (words, scales) = rotated::encode_columns(level, matrix, factors);
            (B::from_vec(words), B::from_vec(scales))
        })
    }

    fn multiply_encoded(
        words: B::Tensor,
        row_scales: B::Tensor,
        packed: B::Tensor,
        scales: B::Tensor,
    ) -> B::Tensor {
        let shape = Shape::new([row_scales.shape()[0], scales.shape()[0]]);
        let codes = Codes::<f32> {
            words: &B::read(&words),
            scales: &B::read(&row_scales),
            offsets: &[],
            sums: &[],
        };
        let weights = Weights {
            panels: &B::read(&packed),
            scales: &B::read(&scales),
            bias: &vec![0.0; shape[1]],
            parts: None,
        };
        B::from_product(
            multiply_codes(Cpu::detect(), codes, &weights, Product::INT8),
            shape,
        )
    }
}
