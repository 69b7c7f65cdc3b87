//! The compression ops for any backend that keeps its tensors in host memory.

use std::borrow::Cow;
use std::iter;

use burn::backend::{Backend, BackendTypes, TensorMetadata};
use burn::tensor::{Element, Shape, TensorData};
use bytemuck::Pod;
use fearless_simd::Level;

use super::CompressionOps;
use crate::kernels::cpu::{
    Input, Real, Word, bands, bf16, dense, low_rank, quantize, scan, sketch, spare, top_k,
};
use crate::layout::{
    BandFormat, Basis, Columns, LowRank, Precision, RecordFormat, ScanSum, SparseFormat, Statistic,
    WriteMode,
};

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

    /// For a layer's output, whose memory the next one may get.
    fn from_product<T: Real>(values: Vec<T>, shape: Shape) -> Self::Tensor {
        let bytes = spare::reusable(values);
        Self::from_data(TensorData::from_bytes(bytes, shape, T::dtype()))
    }

    fn is_contiguous(tensor: &Self::Tensor) -> bool;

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

/// Pairs each payload of `len` words with its mode. All but the first are added.
fn payloads<W>(
    words: &[W],
    len: usize,
    mode: WriteMode,
) -> impl Iterator<Item = (&[W], WriteMode)> {
    let modes = iter::once(mode).chain(iter::repeat(WriteMode::Add));
    words.chunks_exact(len).zip(modes)
}

impl<B: HostBackend> CompressionOps for B {
    fn quantize_columns(
        mut values: B::Tensor,
        scale: f64,
        addend: B::Tensor,
        columns: Columns,
        format: RecordFormat,
        statistic: Statistic,
    ) -> (B::Tensor, B::Tensor) {
        let records = with_float!(format.precision, T => {
            let (values, addend) = (B::modify(&mut values), B::read::<T>(&addend));
            let input = Input { addend: &addend, scale: T::of(scale) };
            B::from_vec(quantize::quantize(Level::new(), values, input, &columns, format, statistic))
        });
        (records, values)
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
            for (payload, mode) in payloads(&records, format.words(&columns), mode) {
                quantize::unquantize(Level::new(), payload, values, &columns, format, mode);
            }
        });
        values
    }

    fn select_columns(
        mut values: B::Tensor,
        scale: f64,
        addend: B::Tensor,
        columns: Columns,
        format: SparseFormat,
    ) -> (B::Tensor, B::Tensor) {
        let records = with_float!(format.precision, T => {
            let (values, addend) = (B::modify(&mut values), B::read::<T>(&addend));
            let input = Input { addend: &addend, scale: T::of(scale) };
            top_k::top_k(Level::new(), values, input, &columns, format)
        });
        (B::from_vec(records), values)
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
            for (payload, mode) in payloads(&B::read(&records), format.words(&columns), mode) {
                top_k::scatter(payload, values, &columns, format, mode);
            }
        });
        values
    }

    fn encode_bands(
        mut values: B::Tensor,
        scale: f64,
        addend: B::Tensor,
        bands: Columns,
        format: BandFormat,
    ) -> (B::Tensor, B::Tensor) {
        let records = with_float!(format.precision, T => {
            let (values, addend) = (B::modify(&mut values), B::read::<T>(&addend));
            let input = Input { addend: &addend, scale: T::of(scale) };
            bands::encode(Level::new(), values, input, &bands, format)
        });
        (B::from_vec(records), values)
    }

    fn decode_bands(
        records: B::Tensor,
        mut values: B::Tensor,
        bands: Columns,
        format: BandFormat,
    ) -> B::Tensor {
        with_float!(format.precision, T => {
            let values = destination::<B, T>(&mut values, WriteMode::Overwrite);
            bands::decode(Level::new(), &B::read(&records), values, &bands, format);
        });
        values
    }

    fn multiply_rows(
        mut values: B::Tensor,
        scale: f64,
        addend: B::Tensor,
        right: B::Tensor,
        format: LowRank,
    ) -> (B::Tensor, B::Tensor) {
        let left = with_float!(format.precision, T => {
            let (values, addend) = (B::modify(&mut values), B::read::<T>(&addend));
            let input = Input { addend: &addend, scale: T::of(scale) };
            B::from_vec(low_rank::multiply_rows(Level::new(), values, input, &B::read(&right), format))
        });
        (left, values)
    }

    fn multiply_columns(matrix: B::Tensor, left: B::Tensor, format: LowRank) -> B::Tensor {
        with_float!(format.precision, T => {
            let (matrix, left) = (B::read::<T>(&matrix), B::read(&left));
            B::from_vec(low_rank::multiply_columns(Level::new(), &matrix, &left, format))
        })
    }

    fn expand_factors(
        left: B::Tensor,
        right: B::Tensor,
        scale: f64,
        mut values: B::Tensor,
        format: LowRank,
        mode: WriteMode,
    ) -> B::Tensor {
        with_float!(format.precision, T => {
            let (left, right) = (B::read(&left), B::read(&right));
            let values = destination::<B, T>(&mut values, mode);
            low_rank::expand(Level::new(), [&left, &right], T::of(scale), values, format, mode);
        });
        values
    }

    fn orthonormalize(vectors: B::Tensor, basis: Basis) -> B::Tensor {
        with_float!(basis.precision, T => {
            B::from_vec(low_rank::orthonormalize(Level::new(), &B::read::<T>(&vectors), basis))
        })
    }

    fn narrow_to_bf16(
        mut values: B::Tensor,
        scale: f64,
        addend: B::Tensor,
        precision: Precision,
    ) -> (B::Tensor, B::Tensor) {
        let words = with_float!(precision, T => {
            let (values, addend) = (B::modify(&mut values), B::read::<T>(&addend));
            let input = Input { addend: &addend, scale: T::of(scale) };
            bf16::narrow(Level::new(), values, input)
        });
        (B::from_vec(words), values)
    }

    fn widen_from_bf16(
        words: B::Tensor,
        mut values: B::Tensor,
        precision: Precision,
        mode: WriteMode,
    ) -> B::Tensor {
        with_float!(precision, T => {
            let values = destination::<B, T>(&mut values, mode);
            for (payload, mode) in payloads(&B::read(&words), values.len().div_ceil(2), mode) {
                bf16::widen(Level::new(), payload, values, mode);
            }
        });
        values
    }

    fn add_rows(rows: B::Tensor, len: usize, precision: Precision) -> B::Tensor {
        with_float!(precision, T => {
            B::from_vec(dense::add_rows(Level::new(), &B::read::<T>(&rows), len))
        })
    }

    fn sketch(values: B::Tensor, scale: f64, seed: u32, precision: Precision) -> B::Tensor {
        with_float!(precision, T => {
            B::from_vec(sketch::sketch(Level::new(), &B::read::<T>(&values), T::of(scale), seed))
        })
    }

    fn scan_bits(
        first: B::Tensor,
        second: B::Tensor,
        third: B::Tensor,
        fourth: B::Tensor,
        count: usize,
        sum: ScanSum,
        precision: Precision,
    ) -> B::Tensor {
        let tensors = &[first, second, third, fourth][..count];
        with_float!(precision, T => {
            let scan = |tensor| scan::scan(Level::new(), &B::read::<T>(tensor), sum);
            B::from_vec(tensors.iter().flat_map(scan).collect())
        })
    }
}
