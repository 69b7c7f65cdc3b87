use burn_cubecl::CubeBackend;
use burn_cubecl::tensor::CubeTensor;

use super::{BlockOps, CompressionOps, GradientOps, IntegerOps, RotatedOps};
use crate::kernels::cube::rotated::{self, Role};
use crate::kernels::cube::{
    bands, basis, bf16, blocks, dense, low_rank, matmul, quantize, scan, sketch, symmetric, top_k,
    unquantize,
};
use crate::layout::{
    BandFormat, Basis, Blocks, Columns, Encoding, LowRank, Precision, Product, RecordFormat,
    ScanSum, SparseFormat, Statistic, WriteMode,
};

impl CompressionOps for CubeBackend {
    fn quantize_columns(
        values: CubeTensor,
        scale: f64,
        addend: CubeTensor,
        columns: Columns,
        format: RecordFormat,
        statistic: Statistic,
    ) -> (CubeTensor, CubeTensor) {
        quantize::quantize(values, scale, addend, &columns, format, statistic)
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
        values: CubeTensor,
        scale: f64,
        addend: CubeTensor,
        columns: Columns,
        format: SparseFormat,
    ) -> (CubeTensor, CubeTensor) {
        top_k::top_k(values, scale, addend, &columns, format)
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

    fn encode_bands(
        values: CubeTensor,
        scale: f64,
        addend: CubeTensor,
        bands: Columns,
        format: BandFormat,
    ) -> (CubeTensor, CubeTensor) {
        bands::encode(values, scale, addend, &bands, format)
    }

    fn decode_bands(
        records: CubeTensor,
        values: CubeTensor,
        bands: Columns,
        format: BandFormat,
    ) -> CubeTensor {
        bands::decode(records, values, &bands, format)
    }

    fn multiply_rows(
        values: CubeTensor,
        scale: f64,
        addend: CubeTensor,
        right: CubeTensor,
        format: LowRank,
    ) -> (CubeTensor, CubeTensor) {
        low_rank::multiply_rows(values, scale, addend, right, format)
    }

    fn multiply_columns(matrix: CubeTensor, left: CubeTensor, format: LowRank) -> CubeTensor {
        low_rank::multiply_columns(matrix, left, format)
    }

    fn expand_factors(
        left: CubeTensor,
        right: CubeTensor,
        scale: f64,
        values: CubeTensor,
        format: LowRank,
        mode: WriteMode,
    ) -> CubeTensor {
        low_rank::expand([left, right], scale, values, format, mode)
    }

    fn orthonormalize(vectors: CubeTensor, basis: Basis) -> CubeTensor {
        basis::orthonormalize(vectors, basis)
    }

    fn narrow_to_bf16(
        values: CubeTensor,
        scale: f64,
        addend: CubeTensor,
        precision: Precision,
    ) -> (CubeTensor, CubeTensor) {
        bf16::narrow(values, scale, addend, precision)
    }

    fn widen_from_bf16(
        words: CubeTensor,
        values: CubeTensor,
        _: Precision,
        mode: WriteMode,
    ) -> CubeTensor {
        bf16::widen(words, values, mode)
    }

    fn add_rows(rows: CubeTensor, len: usize, _: Precision) -> CubeTensor {
        dense::add_rows(rows, len)
    }

    fn sketch(values: CubeTensor, scale: f64, seed: u32, precision: Precision) -> CubeTensor {
        sketch::sketch(values, scale, seed, precision)
    }

    fn scan_bits(
        first: CubeTensor,
        second: CubeTensor,
        third: CubeTensor,
        fourth: CubeTensor,
        count: usize,
        sum: ScanSum,
        precision: Precision,
    ) -> CubeTensor {
        scan::scan([first, second, third, fourth], count, sum, precision)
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

impl RotatedOps for CubeBackend {
    fn mean_magnitudes(matrix: CubeTensor) -> CubeTensor {
        rotated::mean_magnitudes(matrix)
    }

    fn weight_terms(matrix: CubeTensor) -> CubeTensor {
        rotated::weight_terms(matrix)
    }

    fn pack_rotated_weights(mut matrix: CubeTensor, terms: CubeTensor) -> (CubeTensor, CubeTensor) {
        matrix.meta.swap(0, 1);
        let [words, scales, _] = rotated::encode(matrix, terms, Role::Weights);
        (words, scales)
    }

    fn multiply_rotated(
        input: CubeTensor,
        packed: CubeTensor,
        scales: CubeTensor,
        terms: CubeTensor,
        bias: CubeTensor,
    ) -> CubeTensor {
        let (words, row_scales, offsets) = Self::round_input(input, terms.clone());
        Self::multiply_rounded(words, row_scales, offsets, packed, scales, terms, bias)
    }

    fn round_input(input: CubeTensor, terms: CubeTensor) -> (CubeTensor, CubeTensor, CubeTensor) {
        matmul::round_input(input, terms).into()
    }

    fn multiply_rounded(
        words: CubeTensor,
        row_scales: CubeTensor,
        offsets: CubeTensor,
        packed: CubeTensor,
        scales: CubeTensor,
        terms: CubeTensor,
        bias: CubeTensor,
    ) -> CubeTensor {
        matmul::multiply_rounded([words, row_scales, offsets], [packed, scales, bias], terms)
    }

    fn decode_rotated(
        wanted: CubeTensor,
        packed: CubeTensor,
        scales: CubeTensor,
        terms: CubeTensor,
        is_rotated: bool,
    ) -> CubeTensor {
        rotated::decode(wanted, [packed, scales, terms], is_rotated)
    }

    fn encode_rotated_columns(
        mut matrix: CubeTensor,
        factors: CubeTensor,
        _is_packed: bool,
    ) -> (CubeTensor, CubeTensor) {
        matrix.meta.swap(0, 1);
        let [words, scales, _] = rotated::encode(matrix, factors, Role::Scaled);
        (words, scales)
    }

    fn multiply_encoded(
        words: CubeTensor,
        row_scales: CubeTensor,
        packed: CubeTensor,
        scales: CubeTensor,
    ) -> CubeTensor {
        matmul::multiply_encoded([words, row_scales], [packed, scales])
    }
}

impl BlockOps for CubeBackend {
    fn encode_blocks(
        rows: CubeTensor,
        terms: CubeTensor,
        format: Blocks,
    ) -> (CubeTensor, CubeTensor) {
        blocks::encode(rows, terms, format)
    }

    fn decode_blocks(
        wanted: CubeTensor,
        codes: CubeTensor,
        scales: CubeTensor,
        terms: CubeTensor,
        _channels: usize,
        format: Blocks,
    ) -> CubeTensor {
        blocks::decode(wanted, [codes, scales, terms], format)
    }

    fn multiply_blocks(
        input: CubeTensor,
        codes: CubeTensor,
        scales: CubeTensor,
        terms: CubeTensor,
        bias: CubeTensor,
        format: Blocks,
    ) -> CubeTensor {
        blocks::multiply(input, [codes, scales, terms], bias, format)
    }
}

impl GradientOps for CubeBackend {}
