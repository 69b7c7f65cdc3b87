//! Plain descriptions of compressed data, shared by every layer from the kernels up.

mod bands;
mod blocks;
mod columns;
mod integer;
mod low_rank;
mod precision;
mod quantization;
mod record;
mod rotation;
mod scan;
mod sketch;
mod sparse;
mod top_k;
mod transformer;
mod version;

pub(crate) use bands::BandFormat;
pub(crate) use blocks::{BlockCodes, Blocks};
pub(crate) use columns::Columns;
pub(crate) use integer::{Encoding, Product, Width};
pub(crate) use low_rank::{Basis, LowRank};
pub(crate) use precision::Precision;
pub(crate) use quantization::Statistic;
pub use quantization::{Quantization, RangeRule, Threshold};
pub(crate) use record::RecordFormat;
pub(crate) use rotation::{Rotation, WeightTerms, rotation_sign};
pub(crate) use scan::{SCAN_GROUP, ScanSum, scan_parts};
pub(crate) use sketch::{SIGN_MIXERS, SKETCH_LEN, sketch_parts};
pub(crate) use sparse::{Quota, SparseFormat};
pub use top_k::{TopK, ValueFormat};
#[cfg(feature = "flex")]
pub(crate) use transformer::Mask;
pub(crate) use transformer::{Curve, Scoring};
pub(crate) use version::Version;

/// What decoding does with the values already in its destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum WriteMode {
    Overwrite,
    Add,
}

/// A name as people type it, in the form that the crate writes.
pub(crate) fn plain_name(name: &str) -> String {
    name.trim().to_lowercase()
}
