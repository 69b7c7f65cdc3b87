use burn::tensor::{DType, Tensor};

use super::{
    Choice, Codec, Compression, Encoded, Family, HEADROOM, Input, Payload, Subject, decode_with,
    encode_with,
};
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
        if density > 0.0 && density <= 1.0 {
            return Ok(Self::new(&SparseFamily, density));
        }
        Err(Error::setting(
            "density",
            format!("{density} is not in (0, 1]"),
        ))
    }
}

/// Its parameter is the density.
pub(super) struct SparseFamily;

impl Family for SparseFamily {
    fn names(&self) -> &'static str {
        "topk[:DENSITY]"
    }

    fn name(&self, density: f64) -> String {
        format!("topk:{density}")
    }

    fn parse(&self, name: &str) -> Option<Result<Compression>> {
        let density = match name.strip_prefix("topk")? {
            "" => 0.01,
            rest => rest.strip_prefix(':')?.parse().ok()?,
        };
        Some(Compression::top_k(density))
    }

    /// The density halves in equal steps from at most a quarter, since each change plans the
    /// buckets again.
    fn warming_up(&self, density: f64, progress: f64) -> f64 {
        let halvings = (0.25 / density).log2().floor().max(0.0);
        density * (halvings * (1.0 - progress.min(1.0))).ceil().exp2()
    }

    fn fit(
        &self,
        plain: Choice,
        Subject {
            shape,
            block,
            stage,
        }: Subject,
    ) -> Choice {
        let whole = match stage.top_k_values {
            ValueFormat::F32 => Compression::none(),
            ValueFormat::Bf16 | ValueFormat::Int8 => Compression::bf16(),
        };
        let (sparse, whole) = (Choice { stage, ..plain }, whole.plain(plain.precision));
        let bytes = |choice: Choice| choice.bytes(shape.num_elements(), block);
        if bytes(sparse) < bytes(whole) {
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

/// Each column's largest magnitudes, with their indices.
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

    fn encode(&self, input: Input, columns: &Columns) -> Encoded {
        encode_with(input, |operands| flat::top_k(operands, columns, self.0))
    }

    fn validate(&self, payload: &[u8], columns: &Columns) -> Result<(), String> {
        self.0.validate(payload, columns)
    }

    fn decode(&self, payloads: Payload, columns: &Columns, spare: Option<Tensor<1>>) -> Tensor<1> {
        let dtype = self.0.precision.float();
        decode_with(payloads, spare, columns, dtype, |records, values| {
            flat::scatter(records, values, columns, self.0, WriteMode::Overwrite)
        })
    }
}
