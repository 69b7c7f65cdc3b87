//! The block ops for any backend that keeps its tensors in host memory.

use burn::backend::TensorMetadata;
use burn::tensor::Shape;
use fearless_simd::Level;

use super::BlockOps;
use super::host::HostBackend;
use crate::kernels::cpu::blocks::{self, Weights};
use crate::kernels::cpu::isa::Cpu;
use crate::layout::Blocks;

fn with_weights<B: HostBackend, T>(
    [codes, scales, terms]: [B::Tensor; 3],
    format: Blocks,
    work: impl FnOnce(&Weights) -> T,
) -> T {
    work(&Weights {
        codes: &B::read(&codes),
        scales: &B::read(&scales),
        terms: &B::read(&terms),
        format,
    })
}

pub(super) fn check_ids(ids: &[i32], rows: usize) {
    if let Some(id) = ids.iter().find(|&&id| id < 0 || id as usize >= rows) {
        panic!("Embedding: there is no row {id} in a table of {rows}");
    }
}

impl<B: HostBackend> BlockOps for B {
    fn encode_blocks(rows: B::Tensor, terms: B::Tensor, format: Blocks) -> (B::Tensor, B::Tensor) {
        let words = blocks::encode(Level::new(), &B::read(&rows), &B::read(&terms), format);
        words.map(B::from_vec).into()
    }

    fn decode_blocks(
        wanted: B::Tensor,
        codes: B::Tensor,
        scales: B::Tensor,
        terms: B::Tensor,
        channels: usize,
        format: Blocks,
    ) -> B::Tensor {
        let wanted = B::read::<i32>(&wanted);
        check_ids(&wanted, channels);
        let rows = with_weights::<B, _>([codes, scales, terms], format, |weights| {
            blocks::decode(Level::new(), weights, &wanted)
        });
        B::shaped(rows, Shape::new([wanted.len(), format.len]))
    }

    fn multiply_blocks(
        input: B::Tensor,
        codes: B::Tensor,
        scales: B::Tensor,
        terms: B::Tensor,
        bias: B::Tensor,
        format: Blocks,
    ) -> B::Tensor {
        let (mut shape, bias) = (input.shape(), B::read(&bias));
        let last = shape.num_dims() - 1;
        shape[last] = bias.len();
        let output = with_weights::<B, _>([codes, scales, terms], format, |weights| {
            blocks::multiply(Cpu::detect(), &B::read(&input), weights, &bias)
        });
        B::from_product(output, shape)
    }
}
