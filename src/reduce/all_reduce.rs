use burn::tensor::{Device, Tensor};

use super::bucket::Bucket;
use super::round::Rounds;
use super::{Residual, Slot, Work};
use crate::{Result, Worker};

/// Sums a fixed list of flat tensors over all ranks, and keeps their residuals.
pub(crate) struct AllReduce {
    slots: Vec<Slot>,
    worker: Worker,
    device: Device,
    bucket_len: usize,
    rounds: Rounds,
    /// The slots that the buckets were planned for.
    active: Vec<bool>,
    buckets: Vec<Bucket>,
    /// The residuals of the slots that no bucket holds.
    parked: Vec<Residual>,
}

impl AllReduce {
    /// `residuals` has one entry per slot, on `device`.
    pub fn new(
        slots: Vec<Slot>,
        residuals: Vec<Residual>,
        bucket_len: usize,
        worker: &Worker,
        device: Device,
    ) -> Self {
        Self {
            active: vec![false; slots.len()],
            slots,
            worker: worker.clone(),
            device,
            bucket_len,
            rounds: Rounds::new(worker.clone()),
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

    /// Replaces each active tensor with the sum over all ranks of `scale` times it, where a
    /// missing one is zero. All ranks must pass the same `active`, with no empty slot in it.
    ///
    /// With `momentum`, each rank sends its decayed running sum in place of the tensor.
    ///
    /// After an error the residuals are half updated.
    pub fn sum(
        &mut self,
        tensors: &mut [Option<Tensor<1>>],
        active: &[bool],
        (scale, momentum): (f64, f64),
        work: &mut Work,
    ) -> Result<()> {
        if self.active != active {
            self.plan(active);
        }
        for bucket in &mut self.buckets {
            let values = bucket.gather(tensors, &self.device);
            let input = match momentum > 0.0 {
                true => (bucket.accelerate((values, scale), momentum), 1.0),
                false => (values, scale),
            };
            let sum = self.rounds.sum(bucket, input, work);
            bucket.scatter(sum.inspect_err(|error| self.worker.abort(error))?, tensors);
        }
        Ok(())
    }

    /// One per slot.
    pub fn residuals(&self) -> Vec<Residual> {
        let mut residuals = self.parked.clone();
        for bucket in &self.buckets {
            bucket.split_residuals(&mut residuals);
        }
        residuals
    }

    /// The L2 norm of all residuals together.
    pub fn residual_norm(&self) -> Result<f64> {
        let residuals = self
            .parked
            .iter()
            .chain(self.buckets.iter().map(|bucket| &bucket.residual));
        let tensors = residuals
            .flat_map(|residual| [&residual.sender, &residual.owner])
            .flatten();
        let mut squares = 0.0;
        for tensor in tensors {
            let sum = (tensor.clone() * tensor.clone()).sum().try_into_data()?;
            squares += sum.iter::<f64>().sum::<f64>();
        }
        Ok(squares.sqrt())
    }

    fn plan(&mut self, active: &[bool]) {
        self.parked = self.residuals();
        self.buckets.clear();
        let place = (self.worker.rank(), self.worker.size());
        for group in group(&self.slots, active, self.bucket_len) {
            self.buckets.push(Bucket::new(
                &group,
                &self.slots,
                &mut self.parked,
                place,
                &self.device,
            ));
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
