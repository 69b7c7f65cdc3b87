use burn::tensor::{DType, Tensor};

use super::interface::{HEADROOM, decode_with, encode_with};
use super::{Choice, Codec, Compression, Encoded, Family, Input, Payload, Subject, Turn};
use crate::layout::{Columns, Precision, Quota, SparseFormat, WriteMode};
use crate::ops::flat;
use crate::{Error, Result, ValueFormat};

impl Compression {
    /// Sends the largest magnitudes in each block, as bf16 with their indices.
    ///
    /// `density` is the share of values sent, above 0 and at most 1. It is rounded to a whole
    /// number of values per block, and at least one. A tensor goes whole, as bf16, if that is
    /// no larger.
    pub fn top_k(density: f64) -> Result<Self> {
        Self::of_density(&TOP_K, density)
    }

    /// Like [`top_k`](Self::top_k), with 3 bits for each value that it keeps, as in SparseLoCo.
    ///
    /// A tensor for which 4 bits are no larger goes at 4 bits, and so does a vector.
    pub fn sparse(density: f64) -> Result<Self> {
        Self::of_density(&FEW_BITS, density)
    }

    fn of_density(family: &'static SparseFamily, density: f64) -> Result<Self> {
        if density > 0.0 && density <= 1.0 {
            return Ok(Self::new(family, density));
        }
        Err(Error::setting(
            "density",
            format!("{density} is not in (0, 1]"),
        ))
    }
}

/// This family's parameter is the density.
pub(super) struct SparseFamily {
    names: &'static str,
    usual_density: f64,
    /// The format of the kept values. With `None`, the `top_k_values` setting decides.
    values: Option<ValueFormat>,
}

pub(super) static TOP_K: SparseFamily = SparseFamily {
    names: "topk[:DENSITY]",
    usual_density: 0.01,
    values: None,
};

pub(super) static FEW_BITS: SparseFamily = SparseFamily {
    names: "sparse[:DENSITY]",
    usual_density: 0.03,
    values: Some(ValueFormat::Int3),
};

impl SparseFamily {
    fn stem(&self) -> &'static str {
        self.names.trim_end_matches("[:DENSITY]")
    }
}

impl Family for SparseFamily {
    fn names(&self) -> &'static str {
        self.names
    }

    fn name(&self, density: f64) -> String {
        format!("{}:{density}", self.stem())
    }

    fn parse(&self, name: &str) -> Option<Result<Compression>> {
        let density = match name.strip_prefix(self.stem())? {
            "" => self.usual_density,
            rest => rest.strip_prefix(':')?.parse().ok()?,
        };
        Some(match self.values {
            None => Compression::top_k(density),
            Some(_) => Compression::sparse(density),
        })
    }

    /// The density halves in equal steps from at most a quarter, since each change plans the
    /// buckets again.
    fn warming_up(&self, density: f64, progress: f64) -> f64 {
        let halvings = (0.25 / density).log2().floor().max(0.0);
        density * (halvings * (1.0 - progress.min(1.0))).ceil().exp2()
    }

    fn fit(&self, plain: Choice, subject: Subject) -> Choice {
        let (shape, block, mut stage) = (subject.shape, subject.block, subject.stage);
        stage.top_k_values = self.values.unwrap_or(stage.top_k_values);
        let whole = match stage.top_k_values {
            ValueFormat::F32 => Compression::none(),
            ValueFormat::Bf16 | ValueFormat::Int8 => Compression::bf16(),
            ValueFormat::Int3 => Compression::four_bits(),
        };
        // Vectors are not thinned: they cost little, and each value acts on a whole row.
        let is_spared = self.values.is_some() && shape.len() == 1;
        let (sparse, whole) = (Choice { stage, ..plain }, whole.plain(plain.precision));
        let bytes = |choice: Choice| choice.bytes(shape.num_elements(), block);
        if bytes(sparse) < bytes(whole) && !is_spared {
            sparse
        } else {
            whole
        }
    }

    fn codec(&self, choice: Choice) -> Box<dyn Codec> {
        Box::new(Sparse(SparseFormat {
            quota: Quota::Density {
                density: choice.compression.parameter,
                times: choice.stage.quota,
            },
            values: choice.stage.top_k_values,
            precision: choice.precision,
        }))
    }
}

/// Sends each column's largest magnitudes, with their indices.
struct Sparse(SparseFormat);

impl Codec for Sparse {
    fn column_bytes(&self, len: usize) -> usize {
        4 * self.0.record_words(len)
    }

    fn payload_type(&self) -> DType {
        DType::U32
    }

    fn largest_input(&self) -> f64 {
        Precision::F32.max() / HEADROOM
    }

    fn takes_many_launches(&self) -> bool {
        true
    }

    fn encode(&self, input: Input, columns: &Columns, _: Turn) -> Encoded {
        encode_with(input, |operands| flat::top_k(operands, columns, self.0))
    }

    fn validate(&self, payload: &[u8], columns: &Columns) -> Result<(), String> {
        self.0.validate(payload, columns)
    }

    fn decode(
        &self,
        payloads: Payload,
        columns: &Columns,
        spare: Option<Tensor<1>>,
        _: Turn,
    ) -> Tensor<1> {
        let dtype = self.0.precision.float();
        decode_with(payloads, spare, columns, dtype, |records, values| {
            flat::scatter(records, values, columns, self.0, WriteMode::Overwrite)
        })
    }
}
