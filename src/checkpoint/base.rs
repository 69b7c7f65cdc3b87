//! The frozen tensors that a run starts with. A checkpoint can hold their checksums in their place.

use std::collections::BTreeMap;

use burn::module::Module;
use serde::{Deserialize, Serialize};

use super::weights::checksum;
use crate::Result;
use crate::layout::Version;
use crate::model::tensors::for_each;

pub(super) const NAME: &str = "base.cbor";

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Base {
    version: Version<1>,
    /// By path.
    pub(super) checksums: BTreeMap<String, u32>,
}

impl Base {
    pub fn of(model: &impl Module) -> Result<Self> {
        let entries = for_each(model, |path, tensor| {
            (!tensor.is_trained()).then(|| Ok((path, checksum(tensor)?)))
        });
        Ok(Self {
            version: Version,
            checksums: entries.into_iter().flatten().collect::<Result<_>>()?,
        })
    }

    /// The part of it that `model` still has, frozen.
    pub(super) fn left_in(&self, model: &impl Module) -> Result<Self> {
        let mut left = Self::of(model)?;
        (left.checksums).retain(|path, checksum| self.checksums.get(path) == Some(checksum));
        Ok(left)
    }
}
