use std::collections::HashMap;
use std::fmt;
use std::ops::Add;

use burn::tensor::Tensor;
use bytemuck::{Pod, bytes_of, pod_read_unaligned};
use serde::{Deserialize, Serialize};

use super::Policy;
use crate::backends::check_support;
use crate::compat::device::{confirm, download};
use crate::layout::{Precision, Version};
use crate::model::{Flat, Parameter};
use crate::ops::flat;
use crate::reduce::{Residual, Slot};
use crate::{Error, Result};

/// A copy in host memory of what one rank has not yet sent, keyed by parameter path. It also
/// holds the rank's local momentum, the mask of `keep_zeros`, and how far a warm-up has come.
///
/// Take it with [`CompressedOptimizer::residuals`](crate::CompressedOptimizer::residuals), and
/// store it in any serde format. Each rank's is different.
///
/// ```
/// use burn::{prelude::*, tensor::Distribution};
/// use burn_compress::{AllReduce, Compression, Residuals, run_threads};
///
/// run_threads(2, |worker| {
///     let tensors = vec![Tensor::<1>::random([4096], Distribution::Default, &Device::flex())];
///     let mut first = AllReduce::mean(Compression::one_bit(), &worker)?;
///     first.start(tensors.clone()).wait()?;
///     let json = serde_json::to_string(&first.residuals()?)?;
///
///     let mut second = AllReduce::mean(Compression::one_bit(), &worker)?;
///     second.load_residuals(&tensors, &serde_json::from_str::<Residuals>(&json)?)?;
///     assert_eq!(second.residuals()?, first.residuals()?);
///     Ok(())
/// })?;
/// # Ok::<(), burn_compress::Error>(())
/// ```
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Residuals {
    /// It is 1 unless there are masks.
    #[serde(deserialize_with = "Version::<2>::number")]
    version: u32,
    rank: usize,
    ranks: usize,
    /// The exchanges so far, which tell how far a warm-up has come.
    pub(crate) steps: u64,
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

/// From version 2 on, an entry whose path ends in this holds a mask, and no residual.
const MASK: &str = " mask";

impl Residuals {
    pub(super) fn add_mask(
        &mut self,
        path: &str,
        slot: &Slot,
        sender: Option<Tensor<1>>,
    ) -> Result<()> {
        self.version = 2;
        self.add(
            &format!("{path}{MASK}"),
            slot,
            Residual {
                sender,
                ..Residual::default()
            },
        )
    }

    pub(super) fn upload_mask(&self, parameters: &[Parameter], slots: &[Slot]) -> Result<Flat> {
        let masks = self
            .parameters
            .iter()
            .filter_map(|entry| Some((entry.path.strip_suffix(MASK)?, entry)));
        let masks: HashMap<&str, &Entry> = masks.collect();
        let upload = |(Parameter { path, .. }, slot): (&Parameter, &Slot)| {
            let Some(entry) = masks
                .get(path.as_str())
                .filter(|entry| !entry.sender.is_empty())
            else {
                return Ok(None);
            };
            entry
                .check_values(slot)
                .map_err(|reason| Error::parameter(path, reason))?;
            Ok(Some(flat::upload(
                entry.sender.clone(),
                slot.spec.precision.float(),
                &parameters[0].device,
            )))
        };
        parameters.iter().zip(slots).map(upload).collect()
    }

    pub(crate) fn new(policy: &Policy, steps: u64) -> Self {
        Self {
            version: 1,
            rank: policy.rank,
            ranks: policy.ranks,
            steps,
            parameters: Vec::new(),
        }
    }

    pub(crate) fn add(&mut self, path: &str, slot: &Slot, residual: Residual) -> Result<()> {
        let read = |tensor: Option<Tensor<1>>| match tensor {
            Some(tensor) => download(tensor).map(|data| data.as_bytes().to_vec()),
            None => Ok(Vec::new()),
        };
        if residual.unsent().chain(&residual.velocity).next().is_some() {
            let mut owner = Vec::new();
            if residual.owner.iter().any(Option::is_some) {
                let mut parts = residual.owner.into_iter();
                for part in 0..slot.parts {
                    // A missing part is zeros.
                    let end = owner.len()
                        + slot.part(slot.owner(self.rank), part).len()
                            * slot.spec.precision.bytes();
                    owner.append(&mut read(parts.next().flatten())?);
                    owner.resize(end, 0);
                }
            }
            self.parameters.push(Entry {
                path: path.into(),
                dtype: slot.spec.precision,
                sender: read(residual.sender)?,
                owner_start: slot.stripe(slot.owner(self.rank)).start,
                owner,
                velocity: read(residual.velocity)?,
            });
        }
        Ok(())
    }

    /// Adds residuals that any rank of any job has saved.
    ///
    /// This rank's own, striped as now, come back bit for bit. All else joins the sender's
    /// residual, which keeps the sum of what is unsent.
    pub(crate) fn absorb(
        &mut self,
        saved: Self,
        parameters: &[Parameter],
        slots: &[Slot],
    ) -> Result<()> {
        let is_own = (saved.rank, saved.ranks) == (self.rank, self.ranks);
        let indices = saved.indices(parameters)?;
        let mut entries: Vec<Option<Entry>> = vec![None; parameters.len()];
        for (index, entry) in self
            .indices(parameters)?
            .into_iter()
            .zip(self.parameters.drain(..))
        {
            entries[index] = Some(entry);
        }
        for (index, mut entry) in indices.into_iter().zip(saved.parameters) {
            let slot = &slots[index];
            entry
                .check_values(slot)
                .map_err(|reason| Error::parameter(&entry.path, reason))?;
            if !(is_own && entry.is_striped_like(slot, self.rank)) || entries[index].is_some() {
                let owner = std::mem::take(&mut entry.owner);
                add_onto(&mut entry.sender, &owner, entry.owner_start, slot);
            }
            match &mut entries[index] {
                Some(total) => {
                    add_onto(&mut total.sender, &entry.sender, 0, slot);
                    add_onto(&mut total.velocity, &entry.velocity, 0, slot);
                }
                none => *none = Some(entry),
            }
        }
        self.parameters = entries.into_iter().flatten().collect();
        Ok(())
    }

    /// Where each residual's parameter is in `parameters`. The masks come after the residuals.
    fn indices(&self, parameters: &[Parameter]) -> Result<Vec<usize>> {
        let paths = parameters.iter().map(|parameter| parameter.path.as_str());
        let mut unclaimed: HashMap<&str, usize> = paths.zip(0..).collect();
        let claim = |Entry { path, .. }: &Entry| {
            let reason = "has a saved residual too many, or is not in this model";
            unclaimed
                .remove(path.as_str())
                .ok_or_else(|| Error::parameter(path, reason))
        };
        let residuals = self
            .parameters
            .iter()
            .take_while(|entry| !entry.path.ends_with(MASK));
        residuals.map(claim).collect()
    }

    /// This rank's residuals, as they lie under today's codecs, which may have other stripes.
    pub(super) fn restriped(
        &self,
        parameters: &[Parameter],
        slots: &[Slot],
        policy: &Policy,
    ) -> Result<Self> {
        self.check_rank(policy)?;
        let mut own = Self::new(policy, self.steps);
        own.absorb(self.clone(), parameters, slots).map(|()| own)
    }

    fn check_rank(&self, policy: &Policy) -> Result<()> {
        if (self.rank, self.ranks) != (policy.rank, policy.ranks) {
            let (saved, ours) = ((self.rank, self.ranks), (policy.rank, policy.ranks));
            let reason = format!(
                "they are from rank {} of {}, not {} of {}; only `load_checkpoint` moves them",
                saved.0, saved.1, ours.0, ours.1
            );
            return Err(Error::setting("residuals", reason));
        }
        Ok(())
    }

    /// One residual per parameter, on the first one's device.
    pub(crate) fn upload(
        &self,
        parameters: &[Parameter],
        slots: &[Slot],
        policy: &Policy,
    ) -> Result<Vec<Residual>> {
        self.check_rank(policy)?;
        let mut residuals = vec![Residual::default(); parameters.len()];
        for (index, entry) in self.indices(parameters)?.into_iter().zip(&self.parameters) {
            let refuse = |reason| Error::parameter(&entry.path, reason);
            let (slot, device) = (&slots[index], &parameters[0].device);
            entry.check_values(slot).map_err(refuse)?;
            if !entry.is_striped_like(slot, self.rank) {
                return Err(refuse("has a saved residual for another stripe"));
            }
            check_support(device, slot.spec.precision, slot.len())?;
            let upload = |bytes: &[u8]| {
                (!bytes.is_empty())
                    .then(|| flat::upload(bytes.to_vec(), slot.spec.precision.float(), device))
            };
            let mut owner = entry.owner.as_slice();
            let part = |part| {
                let len =
                    slot.part(slot.owner(self.rank), part).len() * slot.spec.precision.bytes();
                upload(owner.split_off(..len)?)
            };
            residuals[index] = Residual {
                sender: upload(&entry.sender),
                owner: (0..slot.parts).map(part).collect(),
                velocity: upload(&entry.velocity),
                factor: None,
            };
            let residual = &residuals[index];
            for tensor in residual.unsent().chain(&residual.velocity) {
                confirm(tensor.clone())?;
            }
        }
        Ok(residuals)
    }
}

impl Entry {
    fn check_values(&self, slot: &Slot) -> Result<(), &'static str> {
        let size = self.dtype.bytes();
        let is_whole = |bytes: &[u8]| [0, slot.len() * size].contains(&bytes.len());
        let is_inside = self.owner.len().is_multiple_of(size)
            && self.owner.len() / size <= slot.len().saturating_sub(self.owner_start);
        if self.dtype != slot.spec.precision
            || !is_whole(&self.sender)
            || !is_whole(&self.velocity)
            || !is_inside
        {
            return Err("has another size or float type than its saved residual");
        }
        let arrays = [&self.sender, &self.owner, &self.velocity];
        if !arrays.iter().all(|bytes| self.dtype.are_finite(bytes)) {
            return Err("has a saved residual that is not finite");
        }
        Ok(())
    }

    fn is_striped_like(&self, slot: &Slot, rank: usize) -> bool {
        let stripe = slot.stripe(slot.owner(rank));
        let expected = (stripe.start, stripe.len() * self.dtype.bytes());
        self.owner.is_empty()
            || slot.is_leader() && (self.owner_start, self.owner.len()) == expected
    }
}

/// Adds `values` to those of a whole parameter, from index `start` on.
fn add_onto(total: &mut Vec<u8>, values: &[u8], start: usize, slot: &Slot) {
    fn add<T: Pod + Add<Output = T>>(total: &mut [u8], values: &[u8]) {
        let size = size_of::<T>();
        for (total, value) in total.chunks_exact_mut(size).zip(values.chunks_exact(size)) {
            let sum = pod_read_unaligned::<T>(total) + pod_read_unaligned(value);
            total.copy_from_slice(bytes_of(&sum));
        }
    }
    if values.is_empty() {
        return;
    }
    let size = slot.spec.precision.bytes();
    total.resize(slot.len() * size, 0);
    match slot.spec.precision {
        Precision::F32 => add::<f32>(&mut total[start * size..], values),
        Precision::F64 => add::<f64>(&mut total[start * size..], values),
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
