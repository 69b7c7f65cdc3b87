//! The scales of a model's adapters, which are no tensors. Under another one, the same factors give another model.

use std::collections::BTreeMap;

use burn::module::Module;
use serde::{Deserialize, Serialize};

use crate::checkpoint::file::File;
use crate::checkpoint::reader::StateReader;
use crate::layout::Version;
use crate::twins::adapter_scales;
use crate::{Error, Result};

const NAME: &str = "adapters.cbor";

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Stored {
    version: Version<1>,
    /// By the layer's path.
    scales: BTreeMap<String, f32>,
}

pub(in crate::checkpoint) fn file(model: &impl Module) -> Option<File> {
    let stored = Stored {
        scales: adapter_scales(model),
        ..Stored::default()
    };
    (!stored.scales.is_empty()).then(|| File::cbor(NAME, stored))
}

/// Collective.
pub(in crate::checkpoint) fn check(reader: &StateReader, model: &impl Module) -> Result<()> {
    let compare = |stored: Stored| {
        for (path, own) in adapter_scales(model) {
            if let Some(saved) = stored.scales.get(&path).filter(|&&saved| saved != own) {
                let reason = format!(
                    "has an adapter whose alpha over its rank is {own}, and was saved with {saved}"
                );
                return Err(Error::parameter(&path, reason));
            }
        }
        Ok(())
    };
    reader.shared_cbor(NAME, compare).map(drop)
}
