//! Calls every op with every setting and kind of shape that selects another kernel.

use burn::backend::cubecl::dtype_to_storage_type;
use burn::tensor::{DType, Shape};
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use crate::kernels::cube::{
    bands, basis, bf16, blocks, dense, low_rank, matmul, quantize, rotated, scan, sketch,
    symmetric, top_k, unquantize,
};
use crate::kernels::cube::{matmul::Operands, rotated::Role};
use crate::layout::{
    BandFormat, Basis, BlockCodes, Blocks, Columns, Encoding, LowRank, Precision, Product, Quota,
    RecordFormat, ScanSum, SparseFormat, Statistic, ValueFormat, Width, WriteMode,
};

/// Each with its number of payloads.
const DECODINGS: [(WriteMode, usize); 3] = [
    (WriteMode::Overwrite, 1),
    (WriteMode::Add, 1),
    (WriteMode::Overwrite, 2),
];

struct Calls<'a, F> {
    client: &'a Client,
    precision: Precision,
    done: F,
}

/// After each call, `done` gets a name for it.
pub(super) fn launch_all(client: &Client, mut done: impl FnMut(&str)) {
    for precision in [Precision::F32, Precision::F64] {
        let float = dtype_to_storage_type(precision.float());
        if !client.features().types.elem.contains_key(&float) {
            continue;
        }
        let mut calls = Calls {
            client,
            precision,
            done: &mut done,
        };
        // Lengths that are one too long cannot be read as vectors.
        for extra in [0, 1] {
            calls.quantized(extra);
            calls.bands(extra);
            calls.low_rank(extra);
            calls.sparse(extra);
            calls.plain(extra);
            calls.integer(extra);
        }
        if precision == Precision::F32 {
            calls.blocks();
            calls.rotated();
        }
    }
}

impl<F: FnMut(&str)> Calls<'_, F> {
    fn tensor<const D: usize>(&self, dims: [usize; D], dtype: DType) -> CubeTensor {
        let shape = Shape::new(dims);
        let handle = self.client.empty(shape.num_elements() * dtype.size());
        let device = cubecl::Device::Wgpu(Default::default());
        CubeTensor::new_contiguous(self.client.clone(), device, shape, handle, dtype)
    }

    fn floats(&self, len: usize) -> CubeTensor {
        self.tensor([len], self.precision.float())
    }

    fn name(&mut self, extra: usize, settings: String) {
        let reads = ["vector", "scalar"][extra];
        let name = format!("{}-{reads}-{settings}", self.precision.float().name());
        (self.done)(&name.to_lowercase());
    }

    fn quantized(&mut self, extra: usize) {
        let precision = self.precision;
        for bits in (0..=precision.bits().ilog2()).map(|power| 1 << power) {
            let format = RecordFormat { bits, precision };
            let statistics = match bits {
                1 => [Statistic::SplitAtZero, Statistic::SplitAtMean],
                _ => [Statistic::Extremes, Statistic::Squares],
            };
            for (size, len) in [("short", 512 + extra), ("long", 16_384 + extra)] {
                let columns = Columns::uniform(1, len);
                for statistic in statistics {
                    let (values, addend) = (self.floats(len), self.floats(len));
                    quantize::quantize(values, 1.0, addend, &columns, format, statistic);
                    self.name(extra, format!("{bits}bit-{statistic:?}-{size}"));
                }
                for (mode, payloads) in DECODINGS {
                    let words = payloads * format.words(&columns);
                    let records = self.tensor([words], precision.word());
                    unquantize::unquantize(records, self.floats(len), &columns, format, mode);
                    self.name(extra, format!("{bits}bit-{mode:?}-of{payloads}"));
                }
            }
        }
    }

    fn bands(&mut self, extra: usize) {
        let (width, precision) = (512 + extra, self.precision);
        for bits in [1, 2, 3, 4, 8] {
            let format = BandFormat {
                width,
                bits,
                precision,
            };
            let len = format.band_rows() * width;
            let bands = Columns::uniform(1, len);
            let (records, _) =
                bands::encode(self.floats(len), 1.0, self.floats(len), &bands, format);
            self.name(extra, format!("{bits}bit"));
            bands::decode(records, self.floats(len), &bands, format);
            self.name(extra, format!("{bits}bit"));
        }
    }

    fn low_rank(&mut self, extra: usize) {
        let (rows, width, precision) = (64, 512 + extra, self.precision);
        let (format, len) = (
            LowRank {
                rows,
                width,
                rank: 4,
                precision,
            },
            rows * width,
        );
        for rank in [4, 8, 16, 32] {
            let basis = Basis {
                len: width,
                rank,
                noise: 0.0,
                precision,
            };
            basis::orthonormalize(self.floats(basis.set_len()), basis);
            self.name(extra, format!("rank{rank}"));
        }
        let right = self.floats(format.right_len());
        let (left, matrix) =
            low_rank::multiply_rows(self.floats(len), 1.0, self.floats(len), right, format);
        let right = low_rank::multiply_columns(matrix, left.clone(), format);
        self.name(extra, "factor".into());
        for mode in [WriteMode::Overwrite, WriteMode::Add] {
            low_rank::expand(
                [left.clone(), right.clone()],
                1.0,
                self.floats(len),
                format,
                mode,
            );
            self.name(extra, format!("{mode:?}"));
        }
    }

    fn sparse(&mut self, extra: usize) {
        for values in [
            ValueFormat::F32,
            ValueFormat::Bf16,
            ValueFormat::Int8,
            ValueFormat::Int3,
        ] {
            let format = SparseFormat {
                quota: Quota::Count(5),
                values,
                precision: self.precision,
            };
            for block in [512, 1024, 2048, 4096, 8192] {
                let (len, columns) = (block - extra, Columns::uniform(1, block - extra));
                top_k::top_k(self.floats(len), 1.0, self.floats(len), &columns, format);
                for (mode, payloads) in DECODINGS {
                    let records = self.tensor([payloads * format.words(&columns)], DType::U32);
                    top_k::scatter(records, self.floats(len), &columns, format, mode);
                }
                self.name(extra, format!("{values:?}-{block}"));
            }
        }
    }

    fn plain(&mut self, extra: usize) {
        let len = 512 + extra;
        for sum in [ScanSum::Nothing, ScanSum::Checksum, ScanSum::Squares] {
            scan::scan(
                std::array::from_fn(|_| self.floats(len)),
                2,
                sum,
                self.precision,
            );
            self.name(extra, format!("{sum:?}"));
        }
        if extra == 0 {
            sketch::sketch(self.floats(len), 1.0, 1, self.precision);
            self.name(extra, "signed".into());
        }
        dense::add_rows(self.floats(2 * len), len);
        self.name(extra, "whole".into());
        let (words, _) = bf16::narrow(self.floats(len), 1.0, self.floats(len), self.precision);
        for (mode, _) in DECODINGS {
            bf16::widen(words.clone(), self.floats(len), mode);
            self.name(extra, format!("{mode:?}"));
        }
    }

    fn blocks(&mut self) {
        for codes in [BlockCodes::Int8, BlockCodes::Int4] {
            let (len, channels) = (512, 64);
            let (format, terms) = (Blocks { codes, len }, self.tensor([len], DType::U32));
            let matrix = self.tensor([channels, len], DType::F32);
            let (words, scales) = blocks::encode(matrix, terms.clone(), format);
            let weights = [words, scales, terms];
            blocks::decode(self.tensor([3], DType::I32), weights.clone(), format);
            for rows in [1, 64] {
                let input = self.tensor([rows, len], DType::F32);
                blocks::multiply(input, weights.clone(), self.floats(channels), format);
                self.name(0, format!("{codes:?}blocks-{rows}rows"));
            }
        }
    }

    fn rotated(&mut self) {
        for (extra, len) in [4096, 201].into_iter().enumerate() {
            let (channels, matrix) = (64, self.tensor([len, 64], DType::F32));
            rotated::mean_magnitudes(matrix.clone());
            let terms = rotated::weight_terms(matrix);
            let rows = self.tensor([channels, len], DType::F32);
            rotated::encode(rows.clone(), self.floats(len), Role::Scaled);
            let mut transposed = self.tensor([len, channels + extra], DType::F32);
            transposed.meta.swap(0, 1);
            rotated::mean_magnitudes(transposed.clone());
            let more_terms = self.floats(channels + extra + 2 * len);
            rotated::encode(transposed.clone(), self.floats(len), Role::Scaled);
            rotated::encode(transposed, more_terms, Role::Weights);
            let [words, scales, _] = rotated::encode(rows.clone(), terms.clone(), Role::Weights);
            for is_rotated in [true, false] {
                let weights = [words.clone(), scales.clone(), terms.clone()];
                rotated::decode(self.tensor([3], DType::I32), weights, is_rotated);
            }
            matmul::launch_every_kernel(&Operands::rotated(
                matmul::round_input(rows, terms.clone()),
                [words, scales.clone(), scales],
                terms,
            ));
            self.name(extra, format!("rotated-{len}"));
        }
    }

    fn integer(&mut self, extra: usize) {
        let (int8, int16) = (Encoding::PerLine(Width::I8), Encoding::PerLine(Width::I16));
        let (whole, longest) = (Encoding::Whole { shift: 1 }, 8 * Width::I32_ROW_WORDS);
        // The layers work in f32, and only CNTK's multiplier takes f64 or scales the input first.
        let layers = [
            ("int8", Some(int8), 4096),
            ("longint8", Some(int8), longest),
            ("int16", Some(int16), 4096),
            ("int8weights", None, 4096),
        ];
        let layers = layers
            .into_iter()
            .filter(|_| self.precision == Precision::F32);
        let cases: Vec<_> = layers.chain([("cntk", Some(whole), 4096)]).collect();
        for (name, input, len) in cases {
            let (float, encoding) = (self.precision.float(), input.unwrap_or(int8));
            let (len, channels) = (len + extra, 64 + extra);
            let encode = |len| {
                symmetric::encode_rows(
                    self.tensor([channels, len], float),
                    encoding,
                    self.precision,
                )
            };
            encode(64 + extra);
            let (words, scales) = encode(len);
            for is_input_scale_first in [false, encoding == whole] {
                let product = Product {
                    input,
                    is_input_scale_first,
                };
                for rows in [1, 64] {
                    let weights = [words.clone(), scales.clone(), scales.clone()];
                    let input = self.tensor([rows, len], float);
                    matmul::launch_every_kernel(&Operands::new(
                        input,
                        weights,
                        product,
                        self.precision,
                    ));
                    self.name(extra, format!("{name}-{rows}rows-{is_input_scale_first}"));
                }
            }
        }
    }
}
