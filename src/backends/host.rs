//! The compression ops for any backend that keeps its tensors in host memory.

use std::borrow::Cow;

use burn::backend::{Backend, BackendTypes, TensorMetadata};
use burn::tensor::{Element, Shape, TensorData};
use bytemuck::Pod;
use fearless_simd::Level;

use crate::kernels::cpu::{Real, Word, bf16, quantize, scan, top_k};
use crate::layout::{Columns, Precision, RecordFormat, SparseFormat, Statistic, WriteMode};
use crate::ops::CompressionOps;

/// A backend whose tensors can be seen as slices. `E` is always the tensor's own type.
pub(crate) trait HostBackend:
    Backend + BackendTypes<FloatTensorPrimitive = Self::Tensor, IntTensorPrimitive = Self::Tensor>
{
    type Tensor: TensorMetadata;

    fn from_data(data: TensorData) -> Self::Tensor;

    fn from_vec<E: Element>(values: Vec<E>) -> Self::Tensor {
        let shape = Shape::new([values.len()]);
        Self::shaped(values, shape)
    }

    fn shaped<E: Element>(values: Vec<E>, shape: Shape) -> Self::Tensor {
        Self::from_data(TensorData::new(values, shape))
    }

    /// Copies only if the tensor is not contiguous.
    fn read<E: Element + Pod>(tensor: &Self::Tensor) -> Cow<'_, [E]>;

    /// Copies only if the tensor is shared or not contiguous.
    fn modify<E: Element + Pod>(tensor: &mut Self::Tensor) -> &mut [E];
}

/// Evaluates `$body` with `$T` as the float type.
macro_rules! with_float {
    ($precision:expr, $T:ident => $body:expr) => {
        match $precision {
            Precision::F32 => {
                type $T = f32;
                $body
            }
            Precision::F64 => {
                type $T = f64;
                $body
            }
        }
    };
}

pub(super) use with_float;

/// Like `modify`, but shared values that are about to be overwritten are not copied.
fn destination<B: HostBackend, T: Real>(tensor: &mut B::Tensor, mode: WriteMode) -> &mut [T] {
    if mode == WriteMode::Overwrite && !tensor.can_mut() {
        *tensor = B::from_vec(vec![T::of(0.0); tensor.shape().num_elements()]);
    }
    B::modify(tensor)
}

impl<B: HostBackend> CompressionOps for B {
    fn quantize_columns(
        input: B::Tensor,
        scale: f64,
        mut residual: B::Tensor,
        columns: Columns,
        format: RecordFormat,
        statistic: Statistic,
    ) -> (B::Tensor, B::Tensor) {
        let records = with_float!(format.precision, T => {
            let (input, residual) = (B::read::<T>(&input), B::modify(&mut residual));
            let input = (&*input, T::of(scale));
            B::from_vec(quantize::quantize(Level::new(), input, residual, &columns, format, statistic))
        });
        (records, residual)
    }

    fn unquantize_columns(
        records: B::Tensor,
        mut values: B::Tensor,
        columns: Columns,
        format: RecordFormat,
        mode: WriteMode,
    ) -> B::Tensor {
        with_float!(format.precision, T => {
            let records = B::read::<Word<T>>(&records);
            let values = destination::<B, T>(&mut values, mode);
            quantize::unquantize(Level::new(), &records, values, &columns, format, mode);
        });
        values
    }

    fn select_columns(
        input: B::Tensor,
        scale: f64,
        mut residual: B::Tensor,
        columns: Columns,
        format: SparseFormat,
    ) -> (B::Tensor, B::Tensor) {
        let records = with_float!(format.precision, T => {
            let (input, residual) = (B::read::<T>(&input), B::modify(&mut residual));
            top_k::top_k(Level::new(), (&input, T::of(scale)), residual, &columns, format)
        });
        (B::from_vec(records), residual)
    }

    fn scatter_columns(
        records: B::Tensor,
        mut values: B::Tensor,
        columns: Columns,
        format: SparseFormat,
        mode: WriteMode,
    ) -> B::Tensor {
        with_float!(format.precision, T => {
            let values = destination::<B, T>(&mut values, mode);
            top_k::scatter(&B::read(&records), values, &columns, format, mode);
        });
        values
    }

    fn narrow_to_bf16(
        input: B::Tensor,
        scale: f64,
        mut residual: B::Tensor,
        precision: Precision,
    ) -> (B::Tensor, B::Tensor) {
        let words = with_float!(precision, T => {
            let (input, residual) = (B::read::<T>(&input), B::modify(&mut residual));
            bf16::narrow(Level::new(), (&input, T::of(scale)), residual)
        });
        (B::from_vec(words), residual)
    }

    fn widen_from_bf16(
        words: B::Tensor,
        mut values: B::Tensor,
        precision: Precision,
        mode: WriteMode,
    ) -> B::Tensor {
        with_float!(precision, T => {
            let values = destination::<B, T>(&mut values, mode);
            bf16::widen(Level::new(), &B::read(&words), values, mode);
        });
        values
    }

    fn scan_bits(values: B::Tensor, precision: Precision) -> B::Tensor {
        with_float!(precision, T => B::from_vec(scan::scan(Level::new(), &B::read::<T>(&values))))
    }
}
