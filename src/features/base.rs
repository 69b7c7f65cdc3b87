//! The frozen tensors that a run starts with. A checkpoint can hold their checksums in their place.

use std::collections::BTreeMap;

use burn::module::Module;

use crate::Result;
use crate::model::tensors::{AnyTensor, Form, for_each};

/// By path.
pub(crate) type FrozenChecksums = BTreeMap<String, u32>;

#[derive(Clone)]
pub(crate) struct FrozenBase {
    is_on: bool,
    /// `None` until a model has been seen.
    pub checksums: Option<FrozenChecksums>,
}

pub(crate) fn checksum(tensor: &dyn AnyTensor) -> Result<u32> {
    Ok(crc32fast::hash(tensor.read(Form::Stored)?.as_bytes()))
}

fn frozen_in(model: &impl Module) -> Result<FrozenChecksums> {
    let entries = for_each(model, |path, tensor| {
        (!tensor.is_trained()).then(|| Ok((path, checksum(tensor)?)))
    });
    entries.into_iter().flatten().collect()
}

impl FrozenBase {
    pub fn new(is_on: bool) -> Self {
        Self {
            is_on,
            checksums: None,
        }
    }

    /// Records the frozen tensors of the first model seen, which is the one that a new run would build.
    pub fn note(&mut self, model: &impl Module) -> Result<()> {
        if self.is_on && self.checksums.is_none() {
            self.checksums = Some(frozen_in(model)?);
        }
        Ok(())
    }

    /// The tensors that a save of `model` leaves out: those of the base that it still has, frozen.
    pub fn left_in(&self, model: &impl Module) -> Result<Option<FrozenChecksums>> {
        let Some(base) = self.checksums.as_ref().filter(|_| self.is_on) else {
            return Ok(None);
        };
        let mut left = frozen_in(model)?;
        left.retain(|path, checksum| base.get(path) == Some(checksum));
        Ok(Some(left))
    }
}
