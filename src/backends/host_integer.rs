//! The integer ops for any backend that keeps its tensors in host memory.

use burn::backend::TensorMetadata;
use burn::tensor::{DType, Element, FloatDType};
use bytemuck::Pod;
use fearless_simd::Level;
use half::bf16;
use half::slice::HalfFloatSliceExt;

use super::IntegerOps;
use super::host::{HostBackend, with_float};
use crate::kernels::cpu::isa::Cpu;
use crate::kernels::cpu::matmul::{Codes, Weights, multiply_codes, multiply_floats};
use crate::kernels::cpu::panels::{self, Panels};
use crate::kernels::cpu::{halves, symmetric};
use crate::layout::{Encoding, Precision, Product, Width};

/// Returns a view and not a copy, so that the panels stay aligned.
pub(super) fn from_panels<B: HostBackend>(panels: Panels) -> B::Tensor {
    B::int_slice(B::from_vec(panels.words), &[panels.range.into()])
}

fn converted<B: HostBackend, Old: Element + Pod, New: Element + Pod>(
    tensor: &B::Tensor,
    convert: impl FnOnce(&[Old], &mut [New]),
) -> B::Tensor {
    let mut values = vec![New::zeroed(); tensor.shape().num_elements()];
    convert(&B::read(tensor), &mut values);
    B::shaped(values, tensor.shape())
}

impl<B: HostBackend> IntegerOps for B {
    fn convert_floats(tensor: B::Tensor, dtype: FloatDType) -> B::Tensor {
        match (tensor.dtype(), dtype) {
            (DType::F16, FloatDType::F32) => converted::<B, _, _>(&tensor, halves::widen),
            (DType::BF16, FloatDType::F32) => {
                converted::<B, bf16, _>(&tensor, <[_]>::convert_to_f32_slice)
            }
            (DType::F32, FloatDType::F16) => converted::<B, _, _>(&tensor, halves::narrow),
            (DType::F32, FloatDType::BF16) => converted::<B, _, bf16>(&tensor, |floats, halves| {
                halves.convert_from_f32_slice(floats)
            }),
            _ => B::float_cast(tensor, dtype),
        }
    }

    fn encode_rows(
        matrix: B::Tensor,
        encoding: Encoding,
        precision: Precision,
    ) -> (B::Tensor, B::Tensor) {
        with_float!(precision, T => {
            let (values, len) = (B::read::<T>(&matrix), matrix.shape()[1]);
            let (words, scales) = symmetric::encode_rows(Level::new(), &values, len, encoding);
            (B::from_vec(words), B::from_vec(scales))
        })
    }

    fn pack_columns(
        matrix: B::Tensor,
        encoding: Encoding,
        precision: Precision,
    ) -> (B::Tensor, B::Tensor) {
        with_float!(precision, T => {
            let (values, columns) = (B::read::<T>(&matrix), matrix.shape()[1]);
            let (panels, scales) = symmetric::encode_columns(Level::new(), &values, columns, encoding);
            (from_panels::<B>(panels), B::from_vec(scales))
        })
    }

    fn pack_rows(rows: B::Tensor, row_words: usize, width: Width) -> B::Tensor {
        from_panels::<B>(Panels::from_rows(&B::read(&rows), row_words, width))
    }

    fn unpack_rows(packed: B::Tensor, channels: usize, width: Width) -> B::Tensor {
        B::from_vec(panels::to_rows(&B::read(&packed), channels, width))
    }

    fn multiply_packed(
        input: B::Tensor,
        packed: B::Tensor,
        scales: B::Tensor,
        bias: B::Tensor,
        product: Product,
        precision: Precision,
    ) -> B::Tensor {
        let (cpu, mut shape) = (Cpu::detect(), input.shape());
        let last = shape.num_dims() - 1;
        let len = std::mem::replace(&mut shape[last], scales.shape()[0]);
        let panels = &B::read(&packed);
        let Some(encoding) = product.input else {
            let (scales, bias) = (&B::read(&scales), &B::read(&bias));
            let weights = Weights {
                panels,
                scales,
                bias,
                parts: None,
            };
            return B::from_product(
                multiply_floats(cpu.level, &B::read(&input), len, &weights),
                shape,
            );
        };
        with_float!(precision, T => {
            let weights = Weights { panels, scales: &B::read(&scales), bias: &B::read(&bias), parts: None };
            let (words, scales) = symmetric::encode_rows(cpu.level, &B::read::<T>(&input), len, encoding);
            let codes = Codes { words: &words, scales: &scales, offsets: &[], sums: &[] };
            B::from_product(multiply_codes(cpu, codes, &weights, product), shape)
        })
    }
}
