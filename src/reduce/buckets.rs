use burn::tensor::{Device, Tensor};

use super::bucket::Bucket;
use super::pipeline::Pipeline;
use super::{Residual, Slot, Weighting, Work};
use crate::{Result, Worker};

/// Sums a fixed list of flat tensors over all ranks, and keeps their residuals.
pub(crate) struct Buckets {
    slots: Vec<Slot>,
    device: Device,
    bucket_len: usize,
    /// The slots that the buckets were planned for.
    active: Vec<bool>,
    buckets: Vec<Bucket>,
    /// The residuals of the slots that no bucket holds.
    parked: Vec<Residual>,
}

impl Buckets {
    /// `residuals` has one entry per slot, on `device`.
    pub fn new(
        slots: Vec<Slot>,
        residuals: Vec<Residual>,
        bucket_len: usize,
        device: Device,
    ) -> Self {
        Self {
            active: vec![false; slots.len()],
            slots,
            device,
            bucket_len,
            buckets: Vec::new(),
            parked: residuals,
        }
    }

    pub fn slots(&self) -> &[Slot] {
        &self.slots
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Replaces each active tensor with its weighted sum over all ranks, where a missing one is
    /// zero. All ranks must pass the same `active`, with no empty slot in it.
    ///
    /// After an error the residuals are half updated.
    pub fn sum(
        &mut self,
        tensors: &mut [Option<Tensor<1>>],
        active: &[bool],
        weighting: Weighting,
        worker: &Worker,
    ) -> Result<Work> {
        if self.active != active {
            self.plan(active, worker.rank());
        }
        let work = Pipeline::new(&mut self.buckets, tensors, &self.device, worker).run(weighting);
        worker.alone(work)
    }

    /// One per slot.
    pub fn residuals(&self) -> Vec<Residual> {
        let mut residuals = self.parked.clone();
        for bucket in &self.buckets {
            bucket.split_residuals(&mut residuals);
        }
        residuals
    }

    /// What the model has yet to receive from this rank, in no order.
    pub fn unsent(&self) -> impl Iterator<Item = &Tensor<1>> {
        let held = self.buckets.iter().map(|bucket| &bucket.residual);
        self.parked.iter().chain(held).flat_map(Residual::unsent)
    }

    /// Keeps the buckets that still fit, so that their residuals are not copied.
    fn plan(&mut self, active: &[bool], rank: usize) {
        let groups = group(&self.slots, active, self.bucket_len);
        let mut kept: Vec<Option<Bucket>> = groups.iter().map(|_| None).collect();
        for bucket in std::mem::take(&mut self.buckets) {
            match groups.iter().position(|group| bucket.holds(group)) {
                Some(index) => kept[index] = Some(bucket),
                None => bucket.split_residuals(&mut self.parked),
            }
        }
        for (group, kept) in groups.iter().zip(kept) {
            let new = || Bucket::new(group, &self.slots, &mut self.parked, rank, &self.device);
            self.buckets.push(kept.unwrap_or_else(new));
        }
        self.active = active.to_vec();
    }
}

/// Groups the active slots by codec, up to `bucket_len` values.
///
/// A tensor of a quarter of that stays alone: it is worth its own messages, and is then encoded
/// where it lies with no copy.
fn group(slots: &[Slot], active: &[bool], bucket_len: usize) -> Vec<Vec<usize>> {
    let is_small = |slot: &Slot| slot.len < bucket_len / 4;
    let mut groups: Vec<(Vec<usize>, usize)> = Vec::new();
    for (index, slot) in slots.iter().enumerate().filter(|&(index, _)| active[index]) {
        let open = groups.iter_mut().rev().find(|(members, len)| {
            let first = &slots[members[0]];
            let same_codec =
                (first.compression, first.precision) == (slot.compression, slot.precision);
            same_codec && is_small(first) && is_small(slot) && len + slot.len <= bucket_len
        });
        match open {
            Some((members, len)) => {
                members.push(index);
                *len += slot.len;
            }
            None => groups.push((vec![index], slot.len)),
        }
    }
    groups.into_iter().map(|(members, _)| members).collect()
}
