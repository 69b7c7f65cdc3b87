use std::collections::HashMap;
use std::fmt;

use burn::tensor::Tensor;
use serde::{Deserialize, Serialize};

use super::parameters::Parameter;
use crate::backends::check_support;
use crate::layout::{Precision, Version};
use crate::ops::flat;
use crate::reduce::{Residual, Slot};
use crate::{Error, Result, Worker};

/// A copy in host memory of what one rank has not yet sent, keyed by parameter path. It also
/// holds the rank's local momentum, and how far a warm-up has come.
///
/// Take it with [`CompressedOptimizer::residuals`](crate::CompressedOptimizer::residuals), and
/// store it in any serde format. Each rank's is different.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Residuals {
    version: Version<1>,
    rank: usize,
    ranks: usize,
    /// How far a warm-up has come.
    pub(super) steps: u64,
    parameters: Vec<Entry>,
}

/// Values are little-endian floats, and none at all means zeros.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    path: String,
    dtype: Precision,
    #[serde(with = "serde_bytes")]
    sender: Vec<u8>,
    /// The index in the parameter of the first value of `owner`.
    owner_start: usize,
    #[serde(with = "serde_bytes")]
    owner: Vec<u8>,
    #[serde(with = "serde_bytes")]
    velocity: Vec<u8>,
}

impl Residuals {
    pub(super) fn new(worker: &Worker, steps: u64) -> Self {
        Self {
            version: Version,
            rank: worker.rank(),
            ranks: worker.size(),
            steps,
            parameters: Vec::new(),
        }
    }

    pub(super) fn add(&mut self, path: &str, slot: &Slot, residual: Residual) -> Result<()> {
        let read = |tensor: Option<Tensor<1>>| match tensor {
            Some(tensor) => tensor.try_into_data().map(|data| data.as_bytes().to_vec()),
            None => Ok(Vec::new()),
        };
        if [&residual.sender, &residual.owner, &residual.velocity]
            .iter()
            .any(|part| part.is_some())
        {
            self.parameters.push(Entry {
                path: path.into(),
                dtype: slot.precision,
                sender: read(residual.sender)?,
                owner_start: slot.stripe(self.rank).start,
                owner: read(residual.owner)?,
                velocity: read(residual.velocity)?,
            });
        }
        Ok(())
    }

    /// One residual per parameter, on the first one's device.
    pub(super) fn upload(
        &self,
        parameters: &[Parameter],
        slots: &[Slot],
        worker: &Worker,
    ) -> Result<Vec<Residual>> {
        if (self.rank, self.ranks) != (worker.rank(), worker.size()) {
            let (saved, ours) = ((self.rank, self.ranks), (worker.rank(), worker.size()));
            let reason = format!(
                "they are from rank {} of {}, not {} of {}",
                saved.0, saved.1, ours.0, ours.1
            );
            return Err(Error::setting("residuals", reason));
        }
        let paths = parameters.iter().map(|parameter| parameter.path.as_str());
        let mut unclaimed: HashMap<&str, usize> = paths.zip(0..).collect();
        let mut residuals = vec![Residual::default(); parameters.len()];
        for entry in &self.parameters {
            let refuse = |reason| Error::parameter(&entry.path, reason);
            let index = unclaimed.remove(entry.path.as_str());
            let index = index
                .ok_or_else(|| refuse("has a saved residual too many, or is not in this model"))?;
            let (slot, device) = (&slots[index], &parameters[0].device);
            entry.check(slot, self.rank).map_err(refuse)?;
            check_support(device, slot.precision, slot.len)?;
            let upload = |bytes: &[u8]| {
                (!bytes.is_empty())
                    .then(|| flat::upload(bytes.to_vec(), slot.precision.float(), device))
            };
            residuals[index] = Residual {
                sender: upload(&entry.sender),
                owner: upload(&entry.owner),
                velocity: upload(&entry.velocity),
            };
        }
        Ok(residuals)
    }
}

impl Entry {
    fn check(&self, slot: &Slot, rank: usize) -> Result<(), &'static str> {
        let (size, stripe) = (self.dtype.bytes(), slot.stripe(rank));
        let is_whole = |bytes: &[u8]| [0, slot.len * size].contains(&bytes.len());
        if self.dtype != slot.precision || !is_whole(&self.sender) || !is_whole(&self.velocity) {
            return Err("has another size or float type than its saved residual");
        }
        if !self.owner.is_empty()
            && (self.owner_start, self.owner.len()) != (stripe.start, stripe.len() * size)
        {
            return Err(
                "was striped differently when its residual was saved; use the same model and block size",
            );
        }
        let mut values = [&self.sender, &self.owner, &self.velocity]
            .into_iter()
            .flat_map(|bytes| bytes.chunks_exact(size));
        if !values.all(|bytes| self.dtype.value_of(self.dtype.read_word(bytes)).is_finite()) {
            return Err("has a saved residual that is not finite");
        }
        Ok(())
    }
}

impl fmt::Debug for Residuals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let paths: Vec<_> = self.parameters.iter().map(|entry| &entry.path).collect();
        write!(
            f,
            "Residuals(rank {} of {}, {paths:?})",
            self.rank, self.ranks
        )
    }
}
