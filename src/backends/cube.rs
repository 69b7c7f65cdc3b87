use burn_cubecl::CubeBackend;
use burn_cubecl::tensor::CubeTensor;

use crate::kernels::cube::{bf16, matmul, quantize, scan, symmetric, top_k, unquantize};
use crate::layout::{
    Columns, Encoding, Precision, Product, RecordFormat, SparseFormat, Statistic, WriteMode,
};
use crate::ops::{CompressionOps, IntegerOps, StraightThrough};

impl CompressionOps for CubeBackend {
    fn quantize_columns(
        input: CubeTensor,
        scale: f64,
        residual: CubeTensor,
        columns: Columns,
        format: RecordFormat,
        statistic: Statistic,
    ) -> (CubeTensor, CubeTensor) {
        quantize::quantize((input, scale), residual, &columns, format, statistic)
    }

    fn unquantize_columns(
        records: CubeTensor,
        values: CubeTensor,
        columns: Columns,
        format: RecordFormat,
        mode: WriteMode,
    ) -> CubeTensor {
        unquantize::unquantize(records, values, &columns, format, mode)
    }

    fn select_columns(
        input: CubeTensor,
        scale: f64,
        residual: CubeTensor,
        columns: Columns,
        format: SparseFormat,
    ) -> (CubeTensor, CubeTensor) {
        top_k::top_k((input, scale), residual, &columns, format)
    }

    fn scatter_columns(
        records: CubeTensor,
        values: CubeTensor,
        columns: Columns,
        format: SparseFormat,
        mode: WriteMode,
    ) -> CubeTensor {
        top_k::scatter(records, values, &columns, format, mode)
    }

    fn narrow_to_bf16(
        input: CubeTensor,
        scale: f64,
        residual: CubeTensor,
        precision: Precision,
    ) -> (CubeTensor, CubeTensor) {
        bf16::narrow((input, scale), residual, precision)
    }

    fn widen_from_bf16(
        words: CubeTensor,
        values: CubeTensor,
        _: Precision,
        mode: WriteMode,
    ) -> CubeTensor {
        bf16::widen(words, values, mode)
    }

    fn scan_bits(values: CubeTensor, precision: Precision) -> CubeTensor {
        scan::scan(values, precision)
    }
}

impl IntegerOps for CubeBackend {
    fn encode_rows(
        matrix: CubeTensor,
        encoding: Encoding,
        precision: Precision,
    ) -> (CubeTensor, CubeTensor) {
        symmetric::encode_rows(matrix, encoding, precision)
    }

    fn pack_columns(
        mut matrix: CubeTensor,
        encoding: Encoding,
        precision: Precision,
    ) -> (CubeTensor, CubeTensor) {
        matrix.meta.swap(0, 1);
        symmetric::encode_rows(matrix, encoding, precision)
    }

    fn multiply_packed(
        input: CubeTensor,
        packed: CubeTensor,
        scales: CubeTensor,
        bias: CubeTensor,
        product: Product,
        precision: Precision,
    ) -> CubeTensor {
        matmul::multiply(input, [packed, scales, bias], product, precision)
    }
}

impl StraightThrough for CubeBackend {}
