//! Turns values and a residual into a payload on their device, and back. Knows nothing of ranks.

mod auto;
mod bands;
mod bf16;
mod compression;
mod dense;
mod interface;
mod low_rank;
mod payload;
mod quantized;
mod sparse;

use std::str::FromStr;

pub use compression::Compression;
pub(crate) use compression::{Choice, Family, Stage, Subject};
pub(crate) use interface::{Codec, Encoded, Input, Turn};
pub(crate) use payload::Payload;

use crate::{Error, Result};

const FAMILIES: &[&dyn Family] = &[
    &dense::DenseFamily,
    &bf16::Bf16Family,
    &quantized::QuantizedFamily,
    &bands::ScaledFamily,
    &bands::SignsFamily,
    &sparse::TOP_K,
    &sparse::FEW_BITS,
    &low_rank::LowRankFamily,
    &auto::AutoFamily,
];

impl FromStr for Compression {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let plain = crate::layout::plain_name(name);
        let parsed = FAMILIES.iter().find_map(|family| family.parse(&plain));
        parsed.unwrap_or_else(|| {
            let names: Vec<_> = FAMILIES.iter().map(|family| family.names()).collect();
            let reason = format!("`{name}` is not one of {}", names.join(", "));
            Err(Error::setting("compression", reason))
        })
    }
}
