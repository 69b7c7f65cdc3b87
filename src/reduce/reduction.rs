//! One rank's part in one sum over all ranks: a reduce-scatter, and then an all-gather of its sums.
//!
//! For every wave in order, the caller sends the [stripes](ReduceScatter::stripes), gives what it
//! receives to [`sum`](Reduction::sum), sends that to all, and gives what it receives to
//! [`accept`](Reduction::accept). Waves need not wait for each other. With two levels, only the
//! leader of a wave makes the first two calls, after those in `host_sum.rs`.
//!
//! With only the first half, the stripes go to [`keep_sums`](Reduction::keep_sums), and that is all. With
//! only the second, the message for all comes from [`own_stripes`](Reduction::own_stripes).
//!
//! No residual changes before the [commit](Reduction::commit), nor may the plan. A first half can be taken back
//! until its plan is [settled](SumPlan::settle).

use burn::tensor::Tensor;
use bytes::Bytes;

use super::all_gather::AllGather;
use super::joined::split;
use super::{Halves, ReduceScatter, Residual, Schedule, SumPlan, Weighting, Work};
use crate::codec::{Encoded, Payload};
use crate::ops::flat;
use crate::{Error, Result};

/// Above this share of the gradients' memory, an owner sums again at the commit to save some.
const WAITING_MEMORY: f64 = 0.22;

/// A turn may cost its taker a walk over the model.
const MOST_TURNS: usize = 16;

/// Gets the results so far, one for each slot.
pub(crate) type Taker<'a> = dyn FnMut(&mut Vec<Option<Tensor<1>>>) + 'a;

/// Whether an owner keeps every rank's stripes until the commit, in place of its new residual.
pub(super) fn is_summed_again(ranks: usize, stripe_bytes: usize, residual_bytes: usize) -> bool {
    let waiting_bytes = residual_bytes + ranks * stripe_bytes;
    let is_tight = waiting_bytes as f64 > WAITING_MEMORY * (ranks * residual_bytes) as f64;
    is_tight && ranks > 1 && (ranks - 1) * stripe_bytes < residual_bytes
}

fn check_lens(plan: &SumPlan, wave: usize, inbox: &[Bytes]) -> Result<()> {
    let expected = plan.stripe_bytes(wave);
    (inbox.iter().enumerate())
        .try_for_each(|(sender, message)| Error::check_len(sender, message, expected))
}

/// How a batch gets its new owner residual at the commit.
enum OwnerUpdate {
    Ready(Option<Tensor<1>>),
    /// From every rank's stripes, which take less memory than the residual would.
    SumAgain(Payload),
}

pub(crate) struct Reduction {
    pub scatter: ReduceScatter,
    gather: AllGather,
    /// One for each batch.
    updates: Vec<OwnerUpdate>,
    /// A residual that is of no more use, whose memory the next batch's sum can take.
    spare: Option<Tensor<1>>,
    /// In a sum with one half, this owner's stripe of each slot, in parts as an owner residual is.
    owned: Vec<Residual>,
}

impl Reduction {
    /// `tensors` has one entry per slot, where a missing tensor is zero.
    pub fn new(
        plan: &mut SumPlan,
        schedule: Schedule,
        mut tensors: Vec<Option<Tensor<1>>>,
        weighting: Weighting,
    ) -> Self {
        plan.arrange(schedule);
        let mut owned =
            vec![Residual::default(); tensors.len() * usize::from(plan.halves() != Halves::Both)];
        if plan.halves() == Halves::Gather {
            for ((owned, stripe), slot) in owned.iter_mut().zip(&mut tensors).zip(plan.slots()) {
                owned.owner = split(stripe.take(), &slot.part_lens(plan.rank)).collect();
            }
        }
        Self {
            owned,
            scatter: ReduceScatter::new(plan, tensors, weighting),
            gather: AllGather::new(plan, weighting),
            updates: Vec::from_iter(plan.batches.iter().map(|_| OwnerUpdate::Ready(None))),
            spare: None,
        }
    }

    /// Takes each rank's stripes for this owner, and gives the message for all.
    pub fn sum(&mut self, plan: &SumPlan, wave: usize, mut inbox: Vec<Bytes>) -> Result<Vec<u8>> {
        check_lens(plan, wave, &inbox)?;
        let mut payloads = Vec::new();
        for index in plan.own_batches(wave) {
            let (stripes, batch) = (
                self.scatter.receive(plan, index, &mut inbox)?,
                &plan.batches[index],
            );
            let stripe_bytes = batch.bytes(&*plan.buckets[batch.parts[0].bucket].to_owners.codec);
            let residual_bytes = (batch.residual.iter())
                .map(|old| old.dims()[0] * old.dtype().size())
                .sum();
            let kept =
                is_summed_again(inbox.len(), stripe_bytes, residual_bytes).then(|| stripes.clone());
            let Encoded { payload, residual } = self.add_and_encode(plan, index, stripes);
            self.updates[index] = match kept {
                Some(stripes) => {
                    self.spare = residual;
                    OwnerUpdate::SumAgain(stripes)
                }
                None => OwnerUpdate::Ready(residual),
            };
            payloads.push(payload);
        }
        drop(inbox);
        self.gather.message(plan, wave, payloads)
    }

    /// Takes each rank's stripes for this owner, and keeps their sums for the commit.
    pub fn keep_sums(&mut self, plan: &SumPlan, wave: usize, mut inbox: Vec<Bytes>) -> Result<()> {
        check_lens(plan, wave, &inbox)?;
        for index in plan.own_batches(wave) {
            let (stripes, batch) = (
                self.scatter.receive(plan, index, &mut inbox)?,
                &plan.batches[index],
            );
            let sum = self.scatter.add(plan, index, stripes, None);
            // A checkpoint of sums with both halves may have brought a residual.
            batch.scatter(
                batch
                    .residual
                    .clone()
                    .into_iter()
                    .chain([sum])
                    .reduce(Tensor::add),
                &mut self.owned,
            );
        }
        Ok(())
    }

    /// The message for all, from the stripes that this owner has brought.
    pub fn own_stripes(&mut self, plan: &SumPlan, wave: usize) -> Result<Vec<u8>> {
        let encode = |index: usize| {
            let batch = &plan.batches[index];
            let float = plan.buckets[batch.parts[0].bucket].precision.float();
            let values = batch.gather(&mut self.owned, &plan.device);
            let values =
                values.unwrap_or_else(|| flat::zeros(batch.columns.values(), float, &plan.device));
            self.gather.encode(plan, index, values).payload
        };
        let payloads = plan.own_batches(wave).map(encode).collect();
        self.gather.message(plan, wave, payloads)
    }

    fn add_and_encode(&mut self, plan: &SumPlan, batch: usize, stripes: Payload) -> Encoded {
        let sum = self.scatter.add(plan, batch, stripes, self.spare.take());
        self.gather.encode(plan, batch, sum)
    }

    /// Takes each owner's sums, this rank's own included.
    pub fn accept(&mut self, plan: &SumPlan, wave: usize, inbox: Vec<Bytes>) -> Result<()> {
        self.gather.receive(plan, wave, inbox)?;
        for batch in plan.own_batches(wave) {
            if self.makes_own_sums_again(plan, batch) {
                for part in &plan.batches[batch].parts {
                    self.gather.received[part.bucket][part.number][plan.rank] = Bytes::new();
                }
            }
        }
        Ok(())
    }

    /// Dropping its own sums saves a CPU their memory. A GPU would have to wait once more.
    fn makes_own_sums_again(&self, plan: &SumPlan, batch: usize) -> bool {
        matches!(self.updates[batch], OwnerUpdate::SumAgain(_)) && !plan.schedule.has_gpu
    }

    /// The time and the bytes since the last call.
    pub fn take_work(&mut self) -> Work {
        let mut work = std::mem::take(&mut self.scatter.work);
        work += std::mem::take(&mut self.gather.work);
        work
    }

    /// Moves the residuals on, and gives the weighted sum over all ranks of each active tensor. Each
    /// result is written over an old residual.
    pub fn commit(self, plan: &mut SumPlan) -> (Vec<Option<Tensor<1>>>, Work) {
        self.commit_in_turns(plan, &mut |_| {})
    }

    /// The same, but `take` may take results before all exist. Its first turn comes before any takes memory.
    pub fn commit_in_turns(
        mut self,
        plan: &mut SumPlan,
        take: &mut Taker,
    ) -> (Vec<Option<Tensor<1>>>, Work) {
        if plan.halves() == Halves::Scatter {
            plan.keep_until_settled();
        }
        for batch in 0..plan.batches.len() {
            self.commit_batch(plan, batch);
        }
        self.spare = None;
        let mut results = vec![None; self.scatter.tensors.len()];
        take(&mut results);
        for bucket in 0..plan.buckets.len() {
            if (bucket + 1).is_multiple_of(plan.buckets.len().div_ceil(MOST_TURNS)) {
                take(&mut results);
            }
            let spare = self.scatter.commit(plan, bucket);
            if plan.halves() != Halves::Scatter {
                self.gather.decode(plan, bucket, spare, &mut results);
            }
        }
        if plan.halves() == Halves::Scatter {
            let stripe = |(owned, slot): (&mut Residual, _)| owned.take_owned(slot, plan.rank);
            results = self
                .owned
                .iter_mut()
                .zip(plan.slots())
                .map(stripe)
                .collect();
        }
        (results, self.take_work())
    }

    /// For a sum that has failed here, which others may have finished. `plan` notes the residuals that a
    /// commit would then give, once `rest` has added any that this sum does not hold.
    pub fn leave_in_doubt(
        mut self,
        plan: &mut SumPlan,
        error: &Error,
        rest: impl FnOnce(&mut SumPlan),
    ) {
        if !matches!(error, Error::Comm(_)) || plan.halves() != Halves::Both {
            return;
        }
        let mut after = plan.clone();
        for (index, update) in std::mem::take(&mut self.updates).into_iter().enumerate() {
            after.batches[index].residual = match update {
                OwnerUpdate::Ready(residual) => residual,
                OwnerUpdate::SumAgain(stripes) => {
                    self.add_and_encode(plan, index, stripes).residual
                }
            };
        }
        for bucket in 0..after.buckets.len() {
            self.scatter.commit(&mut after, bucket);
        }
        rest(&mut after);
        plan.in_doubt = Some(after.residuals());
    }

    fn commit_batch(&mut self, plan: &mut SumPlan, index: usize) {
        let lacks_own_sums = self.makes_own_sums_again(plan, index);
        let residual = match std::mem::replace(&mut self.updates[index], OwnerUpdate::Ready(None)) {
            OwnerUpdate::Ready(residual) => residual,
            OwnerUpdate::SumAgain(stripes) => {
                let Encoded { payload, residual } = self.add_and_encode(plan, index, stripes);
                if lacks_own_sums {
                    let mut sums = Bytes::copy_from_slice(payload.into_host().as_bytes());
                    for &part in &plan.batches[index].parts {
                        let own = sums.split_to(plan.to_all(part)[plan.rank].bytes());
                        self.gather.received[part.bucket][part.number][plan.rank] = own;
                    }
                }
                residual
            }
        };
        self.spare = std::mem::replace(&mut plan.batches[index].residual, residual);
    }
}
