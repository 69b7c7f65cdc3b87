use std::fmt;
use std::panic::RefUnwindSafe;

use burn::tensor::Shape;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::Codec;
use crate::Result;
use crate::layout::{Columns, LowRank, Precision, ValueFormat};

/// How gradients travel between ranks. What a codec drops is kept and sent in later steps.
///
/// It parses from, and prints as, `none`, `bf16`, `scaled2`, `scaled3`, `scaled4`, `signs`, `1bit`, `2bit`,
/// `4bit`, `8bit`, `topk:DENSITY`, `sparse:DENSITY`, `lowrank:RANK` or `auto`. `default` is `scaled4`. A bare
/// `topk` has density 0.01, a bare `sparse` 0.03, and a bare `lowrank` rank 4. `auto:signs` is `auto`
/// once it has picked signs.
///
/// ```
/// use burn_compress::Compression;
///
/// assert_eq!("4bit".parse::<Compression>()?, Compression::bits(4)?);
/// assert_eq!(Compression::one_bit().to_string(), "1bit");
/// # Ok::<(), burn_compress::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct Compression {
    family: &'static dyn Family,
    /// The family gives this number its meaning, such as bits or density.
    pub(super) parameter: f64,
}

/// The compressions that differ in one number at most, such as their bits or their density.
pub(crate) trait Family: Sync + RefUnwindSafe {
    /// Returns all the family's names, as an error lists them.
    fn names(&self) -> &'static str;

    /// Checkpoints and settings store the name, so it must never change.
    fn name(&self, _parameter: f64) -> String {
        self.names().into()
    }

    /// Returns `None` if the name is not of this family.
    fn parse(&self, name: &str) -> Option<Result<Compression>>;

    /// The parameter when `progress`, from 0 to 1, of a density warm-up has passed.
    fn warming_up(&self, parameter: f64, _progress: f64) -> f64 {
        parameter
    }

    /// Adapts the choice to one stage of one tensor.
    fn fit(&self, plain: Choice, _subject: Subject) -> Choice {
        plain
    }

    /// Returns the factors' format, if a tensor of `len` values travels as factors.
    fn low_rank(&self, _choice: Choice, _len: usize) -> Option<LowRank> {
        None
    }

    fn codec(&self, choice: Choice) -> Box<dyn Codec>;
}

/// The settings of one stage of the all-reduce that a family may heed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Stage {
    pub top_k_values: ValueFormat,
    /// How many times its density top-K keeps.
    pub quota: usize,
}

impl Stage {
    pub const PLAIN: Self = Self {
        top_k_values: ValueFormat::Bf16,
        quota: 1,
    };
}

/// One stage of one tensor.
#[derive(Clone, Copy)]
pub(crate) struct Subject<'a> {
    pub shape: &'a Shape,
    /// The usual size of a block.
    pub block: usize,
    pub stage: Stage,
}

impl Subject<'_> {
    /// The ways to take the tensor as a matrix, whose rows are its first axes.
    pub(super) fn matrices(self, plain: Choice) -> impl Iterator<Item = Choice> {
        let shape = self.shape;
        let axes = (1..shape.len()).rev().filter(|_| shape.num_elements() > 0);
        axes.map(move |axis| Choice {
            width: shape[axis..].iter().product(),
            ..plain
        })
    }

    /// The matrix that takes the fewest `bytes`. So a convolution has a row for each filter, and a stack
    /// of matrices keeps their rows. The choice is 4 bits if those take no more, as for a vector.
    pub(super) fn smallest_matrix(self, plain: Choice, bytes: impl Fn(Choice) -> usize) -> Choice {
        let len = self.shape.num_elements();
        let four_bits = Compression::four_bits().plain(plain.precision);
        let smallest = self.matrices(plain).min_by_key(|&matrix| bytes(matrix));
        smallest
            .filter(|&matrix| bytes(matrix) < four_bits.bytes(len, self.block))
            .unwrap_or(four_bits)
    }
}

/// Says which codec a tensor gets. Tensors with equal choices can share a payload.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Choice {
    pub(super) compression: Compression,
    pub(super) precision: Precision,
    pub(super) stage: Stage,
    /// The values in a row, for a codec that takes the tensor as a matrix. Otherwise zero.
    pub(super) width: usize,
}

impl Choice {
    pub fn is_exact(self) -> bool {
        self.compression == Compression::none()
    }

    pub fn codec(self) -> Box<dyn Codec> {
        self.compression.family.codec(self)
    }

    pub fn low_rank(self, len: usize) -> Option<LowRank> {
        self.compression.family.low_rank(self, len)
    }

    /// Drops the width, so that the factors of all low-rank matrices can share a payload.
    pub fn for_factors(self) -> Self {
        Self { width: 0, ..self }
    }

    /// The size of the payload of `len` values in blocks of `block`.
    pub fn bytes(self, len: usize, block: usize) -> usize {
        let codec = self.codec();
        Columns::blocks(len, block).sum(|len| codec.column_bytes(len))
    }
}

impl Compression {
    pub(super) fn new(family: &'static dyn Family, parameter: f64) -> Self {
        Self { family, parameter }
    }

    /// This compression when `progress`, from 0 to 1, of a density warm-up has passed.
    pub(crate) fn warming_up(self, progress: f64) -> Self {
        Self::new(
            self.family,
            self.family.warming_up(self.parameter, progress),
        )
    }

    /// Returns the choice before it is fitted to a tensor or a stage.
    pub(crate) fn plain(self, precision: Precision) -> Choice {
        Choice {
            compression: self,
            precision,
            stage: Stage::PLAIN,
            width: 0,
        }
    }

    pub(crate) fn fitted(self, precision: Precision, subject: Subject) -> Choice {
        self.family.fit(self.plain(precision), subject)
    }
}

impl PartialEq for Compression {
    fn eq(&self, other: &Self) -> bool {
        (self.family.names(), self.parameter) == (other.family.names(), other.parameter)
    }
}

/// A compression is stored as its name.
impl Serialize for Compression {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Compression {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?
            .parse()
            .map_err(de::Error::custom)
    }
}

impl fmt::Display for Compression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.family.name(self.parameter))
    }
}

impl fmt::Debug for Compression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Compression({self})")
    }
}
