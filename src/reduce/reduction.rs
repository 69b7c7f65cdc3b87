//! One rank's part in one sum over all ranks.
//!
//! For every wave in order, the caller sends [`stripes`](Reduction::stripes), gives what it
//! receives to [`sum`](Reduction::sum), sends that to all, and gives what it receives to
//! [`accept`](Reduction::accept). Waves need not wait for each other. With two levels, only the
//! leader of a wave makes the first two calls, after those in `host_sum.rs`.
//!
//! No residual changes before [`commit`](Reduction::commit), and that costs little memory. A new
//! sender residual is written over the tensor that was given, and the result over the old residual.

use std::ops::AddAssign;
use std::time::{Duration, Instant};

use burn::tensor::{Tensor, TensorData};
use bytes::Bytes;

use super::batch::{Batch, Part};
use super::bucket::Bucket;
use super::stripes::{Stripe, Stripes};
use super::{Schedule, SumPlan, Weighting};
use crate::codec::{Encoded, Payload};
use crate::ops::flat;
use crate::{Error, Result};

/// The share of the gradients' memory that may wait for the commit, before time is spent to save some.
const WAITING_MEMORY: f64 = 0.22;

/// Whether an owner keeps every rank's stripes until the commit, in place of its new residual.
pub(super) fn is_summed_again(ranks: usize, stripe_bytes: usize, residual_bytes: usize) -> bool {
    let waiting_bytes = residual_bytes + ranks * stripe_bytes;
    let is_tight = waiting_bytes as f64 > WAITING_MEMORY * (ranks * residual_bytes) as f64;
    is_tight && ranks > 1 && (ranks - 1) * stripe_bytes < residual_bytes
}

/// Totals for one rank.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Work {
    pub encode_time: Duration,
    pub exchange_time: Duration,
    pub decode_time: Duration,
    pub payload_bytes: u64,
    /// What the payloads would have been without compression.
    pub dense_payload_bytes: u64,
}

impl AddAssign for Work {
    fn add_assign(&mut self, more: Self) {
        self.encode_time += more.encode_time;
        self.exchange_time += more.exchange_time;
        self.decode_time += more.decode_time;
        self.payload_bytes += more.payload_bytes;
        self.dense_payload_bytes += more.dense_payload_bytes;
    }
}

/// What a bucket holds while its sum is under way.
#[derive(Default)]
pub(super) struct BucketState {
    /// With two levels, the sum of this host's values, until it is encoded.
    pub host_sum: Option<Tensor<1>>,
    /// How many of its parts have gone to their owners.
    parts_cut: usize,
    /// Its payload, until the last stripes have been cut from it.
    payload: Option<TensorData>,
    residual: Option<Tensor<1>>,
    /// On one level there is then no memory for the residual, so the commit encodes again.
    pub velocity: Option<Tensor<1>>,
    /// For each part, the sum from each owner.
    sums: Vec<Vec<Bytes>>,
}

/// How a batch gets its new owner residual at the commit.
enum OwnerUpdate {
    Ready(Option<Tensor<1>>),
    /// From every rank's stripes, which take less memory than the residual would.
    SumAgain(Payload),
}

pub(crate) struct Reduction<'a> {
    pub(super) plan: &'a mut SumPlan,
    pub(super) tensors: Vec<Option<Tensor<1>>>,
    pub(super) weighting: Weighting,
    pub(super) states: Vec<BucketState>,
    /// One for each batch.
    updates: Vec<OwnerUpdate>,
    /// A residual that is of no more use, whose memory the next sum can take.
    spare: Option<Tensor<1>>,
    pub(super) work: Work,
}

/// A reduction that has all its sums, and has let go of its plan for a while.
pub(crate) struct Uncommitted {
    weighting: Weighting,
    states: Vec<BucketState>,
    updates: Vec<OwnerUpdate>,
    pub work: Work,
}

impl Uncommitted {
    /// [`Reduction::commit`]. Nothing may have changed `plan` meanwhile.
    pub fn commit(self, plan: &mut SumPlan) -> (Vec<Option<Tensor<1>>>, Work) {
        let resumed = Reduction {
            tensors: vec![None; plan.slots().len()],
            plan,
            weighting: self.weighting,
            states: self.states,
            updates: self.updates,
            spare: None,
            work: self.work,
        };
        resumed.commit()
    }
}

impl<'a> Reduction<'a> {
    /// `tensors` has one entry per slot, where a missing tensor is zero.
    pub fn new(
        plan: &'a mut SumPlan,
        schedule: Schedule,
        tensors: Vec<Option<Tensor<1>>>,
        weighting: Weighting,
    ) -> Self {
        plan.arrange(schedule);
        let state = |bucket: &Bucket| BucketState {
            sums: vec![Vec::new(); bucket.to_all.parts.len()],
            ..BucketState::default()
        };
        Self {
            states: plan.buckets.iter().map(state).collect(),
            updates: plan
                .batches
                .iter()
                .map(|_| OwnerUpdate::Ready(None))
                .collect(),
            plan,
            tensors,
            weighting,
            spare: None,
            work: Work::default(),
        }
    }

    /// The slots that must have their tensors before `wave` can leave.
    pub fn members_of(&self, wave: usize) -> impl Iterator<Item = usize> {
        self.plan.members_of(wave)
    }

    /// For a tensor that was not there at the start.
    pub fn supply(&mut self, slot: usize, tensor: Tensor<1>) {
        self.tensors[slot] = Some(tensor);
    }

    pub fn rail_of(&self, wave: usize) -> usize {
        self.plan.slot_in(wave).rail()
    }

    /// At least one.
    pub fn waves(&self) -> usize {
        self.plan.waves.len()
    }

    /// The length of each message that [`sum`](Self::sum) takes.
    pub fn stripe_bytes(&self, wave: usize) -> usize {
        let bytes = |part| self.stripes_of(part).0[self.plan.rank].bytes();
        self.parts(wave).into_iter().map(bytes).sum()
    }

    /// The length of each owner's message that [`accept`](Self::accept) takes.
    pub fn sum_bytes(&self, wave: usize) -> Vec<usize> {
        let parts = self.parts(wave);
        let of = |owner: usize| {
            let bytes = |&part| self.stripes_of(part).1[owner].bytes();
            parts.iter().map(bytes).sum()
        };
        (0..self.plan.ranks()).map(of).collect()
    }

    pub(super) fn buckets_new_in(&self, wave: usize) -> Vec<usize> {
        self.plan.waves[wave].new_buckets.clone()
    }

    fn parts(&self, wave: usize) -> Vec<Part> {
        let batches = &self.plan.batches[self.plan.waves[wave].batches.clone()];
        batches
            .iter()
            .flat_map(|batch| batch.parts.clone())
            .collect()
    }

    /// Each rank's stripe of `part`, on the way to the owners and on the way back.
    fn stripes_of(&self, part: Part) -> (&[Stripe], &[Stripe]) {
        let bucket = &self.plan.buckets[part.bucket];
        (
            &bucket.to_owners.parts[part.number],
            &bucket.to_all.parts[part.number],
        )
    }

    /// The message for each owner, with `trailer` after its stripes.
    pub fn stripes(&mut self, wave: usize, trailer: &[u8]) -> Result<Vec<Vec<u8>>> {
        let (start, parts) = (Instant::now(), self.parts(wave));
        let new = self.buckets_new_in(wave);
        let payloads = new.iter().map(|&bucket| self.encode(bucket)).collect();
        for (bucket, payload) in new.into_iter().zip(Payload::download(payloads)?) {
            self.states[bucket].payload = Some(payload);
        }

        let len = |rank: usize| {
            parts
                .iter()
                .map(|&part| self.stripes_of(part).0[rank].bytes())
                .sum::<usize>()
                + trailer.len()
        };
        let mut messages: Vec<Vec<u8>> = (0..self.plan.ranks())
            .map(len)
            .map(Vec::with_capacity)
            .collect();
        for part in parts {
            self.count_bytes(part);
            let all = &self.plan.buckets[part.bucket].to_owners.parts;
            let BucketState {
                payload, parts_cut, ..
            } = &mut self.states[part.bucket];
            *parts_cut += 1;
            let bytes = payload.as_ref().expect("the first part encodes").as_bytes();
            for (stripe, message) in all[part.number].iter().zip(&mut messages) {
                stripe.cut(bytes, message);
            }
            payload.take_if(|_| *parts_cut == all.len());
        }
        messages
            .iter_mut()
            .for_each(|message| message.extend_from_slice(trailer));
        self.work.encode_time += start.elapsed();
        Ok(messages)
    }

    pub(super) fn weighting_of(&self, bucket: usize) -> Weighting {
        match self.plan.carries_factors(bucket) {
            true => Weighting::NONE,
            false => self.weighting,
        }
    }

    /// This rank's values for a bucket.
    pub(super) fn take_values(&mut self, bucket: usize) -> Tensor<1> {
        let (bucket, device) = (&self.plan.buckets[bucket], &self.plan.device);
        let zeros = || flat::zeros(bucket.columns.values(), bucket.precision.float(), device);
        let values = bucket.gather(&mut self.tensors, device);
        values.unwrap_or_else(zeros)
    }

    fn encode(&mut self, index: usize) -> Payload {
        let weighting = self.weighting_of(index);
        let (input, keeps_residual) = match self.states[index].host_sum.take() {
            Some(sum) => (
                weighting.input(sum, 1.0, &self.plan.buckets[index].residual),
                true,
            ),
            None => {
                let (values, bucket) = (self.take_values(index), &self.plan.buckets[index]);
                let (input, velocity) = weighting.apply(values, &bucket.velocity, &bucket.residual);
                self.states[index].velocity = velocity;
                (input, self.states[index].velocity.is_none())
            }
        };
        let bucket = &self.plan.buckets[index];
        let Encoded { payload, residual } = bucket.to_owners.codec.encode(input, &bucket.columns);
        self.states[index].residual = residual.filter(|_| keeps_residual);
        payload
    }

    fn count_bytes(&mut self, part: Part) {
        let ((stripes, sums), rank) = (self.stripes_of(part), self.plan.rank);
        let sent = |size: &dyn Fn(&Stripe) -> usize| {
            let to_owners = stripes.iter().map(size).sum::<usize>() - size(&stripes[rank]);
            (to_owners + size(&sums[rank]) * (stripes.len() - 1)) as u64
        };
        let value_bytes = self.plan.buckets[part.bucket].precision.bytes();
        let dense = sent(&|stripe| stripe.columns.values() * value_bytes);
        self.work.payload_bytes += sent(&Stripe::bytes);
        if !self.plan.carries_factors(part.bucket) {
            self.work.dense_payload_bytes += dense;
        }
    }

    /// Takes each rank's stripes for this owner, and gives the message for all. It adds in rank
    /// order, so that runs repeat.
    pub fn sum(&mut self, wave: usize, mut inbox: Vec<Bytes>) -> Result<Vec<u8>> {
        let expected = self.stripe_bytes(wave);
        for (sender, message) in inbox.iter().enumerate() {
            Error::check_len(sender, message, expected)?;
        }
        let (mut payloads, mut lens) = (Vec::new(), Vec::new());
        for index in self.plan.waves[wave].batches.clone() {
            let batch = &self.plan.batches[index];
            if batch.columns.values() == 0 {
                continue;
            }
            let start = Instant::now();
            let (to_owners, to_all) = self.stages_of(batch);
            let (codec, len) = (&*to_owners.codec, batch.bytes(&*to_owners.codec));
            for (sender, message) in inbox.iter().enumerate() {
                let validated = codec.validate(&message[..len], &batch.columns);
                validated.map_err(|reason| Error::bytes_from(sender, reason))?;
            }
            let ranks = inbox.len();
            let fill = |sender: usize, bytes: &mut [u8]| {
                bytes.copy_from_slice(&inbox[sender].split_to(len))
            };
            let stripes =
                Payload::upload(ranks, len, codec.payload_type(), &self.plan.device, fill);
            lens.push(batch.bytes(&*to_all.codec));

            let residual_bytes = batch
                .residual
                .as_ref()
                .map_or(0, |old| old.dims()[0] * old.dtype().size());
            let kept = is_summed_again(ranks, len, residual_bytes).then(|| stripes.clone());
            self.work.decode_time += start.elapsed();
            let Encoded { payload, residual } = self.add_and_encode(index, stripes);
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
        let start = Instant::now();
        let mut message = Vec::with_capacity(lens.iter().sum());
        for (payload, len) in Payload::download(payloads)?.into_iter().zip(lens) {
            message.extend_from_slice(&payload.as_bytes()[..len]);
        }
        self.work.encode_time += start.elapsed();
        Ok(message)
    }

    fn stages_of(&self, batch: &Batch) -> (&Stripes, &Stripes) {
        let bucket = &self.plan.buckets[batch.parts[0].bucket];
        (&bucket.to_owners, &bucket.to_all)
    }

    fn add_and_encode(&mut self, batch: usize, stripes: Payload) -> Encoded {
        let (start, batch) = (Instant::now(), &self.plan.batches[batch]);
        let dtype = self.plan.buckets[batch.parts[0].bucket].precision.float();
        let fits =
            |spare: &Tensor<1>| spare.dims() == [batch.columns.values()] && spare.dtype() == dtype;
        let spare = self.spare.take().filter(fits);
        let (to_owners, to_all) = self.stages_of(batch);
        let sum = to_owners.codec.decode(stripes, &batch.columns, spare);
        let added = Instant::now();
        let encoded = to_all.codec.encode(
            self.weighting.input(sum, 1.0, &batch.residual),
            &batch.columns,
        );
        self.work.decode_time += added - start;
        self.work.encode_time += added.elapsed();
        encoded
    }

    /// Takes each owner's sums, this rank's own included.
    pub fn accept(&mut self, wave: usize, mut inbox: Vec<Bytes>) -> Result<()> {
        let start = Instant::now();
        for (owner, expected) in self.sum_bytes(wave).into_iter().enumerate() {
            Error::check_len(owner, &inbox[owner], expected)?;
        }
        for index in self.plan.waves[wave].batches.clone() {
            for part in &self.plan.batches[index].parts {
                let Stripes { codec, parts, .. } = &self.plan.buckets[part.bucket].to_all;
                let mut sums = Vec::with_capacity(inbox.len());
                for (owner, stripe) in parts[part.number].iter().enumerate() {
                    let sum = sums.push_mut(inbox[owner].split_to(stripe.bytes()));
                    let validated = codec.validate(sum, &stripe.columns);
                    validated.map_err(|reason| Error::bytes_from(owner, reason))?;
                }
                if self.makes_own_sums_again(index) {
                    sums[self.plan.rank] = Bytes::new();
                }
                self.states[part.bucket].sums[part.number] = sums;
            }
        }
        self.work.decode_time += start.elapsed();
        Ok(())
    }

    /// On a CPU that saves their memory. On a GPU it would take another wait.
    fn makes_own_sums_again(&self, batch: usize) -> bool {
        matches!(self.updates[batch], OwnerUpdate::SumAgain(_)) && !self.plan.schedule.has_gpu
    }

    /// Leaves the residuals as they were, as dropping it does.
    pub fn abandon(self) -> Work {
        self.work
    }

    pub fn set_aside(self) -> Uncommitted {
        Uncommitted {
            weighting: self.weighting,
            states: self.states,
            updates: self.updates,
            work: self.work,
        }
    }

    /// Moves the residuals on, and gives the weighted sum over all ranks of each active tensor.
    ///
    /// An owner decodes its own bytes like everyone else, which keeps replicas identical.
    pub fn commit(mut self) -> (Vec<Option<Tensor<1>>>, Work) {
        for index in 0..self.plan.batches.len() {
            self.commit_batch(index);
        }
        self.spare = None;
        let (start, is_flat) = (Instant::now(), self.plan.slots()[0].seat.is_none());
        for (bucket, state) in self.plan.buckets.iter_mut().zip(self.states) {
            let spare = match state.velocity {
                Some(velocity) if is_flat => self.weighting.commit_velocity(bucket, velocity),
                velocity => {
                    bucket.velocity = velocity.or(bucket.velocity.take());
                    std::mem::replace(&mut bucket.residual, state.residual)
                }
            };

            let (
                Stripes {
                    codec,
                    parts,
                    bytes,
                },
                mut sums,
            ) = (&bucket.to_all, state.sums);
            let paste = |_, payload: &mut [u8]| {
                for (stripe, sum) in parts.iter().flatten().zip(sums.drain(..).flatten()) {
                    stripe.paste(&sum, payload);
                }
            };
            let payload =
                Payload::upload(1, *bytes, codec.payload_type(), &self.plan.device, paste);
            bucket.scatter(
                codec.decode(payload, &bucket.columns, spare),
                &mut self.tensors,
            );
        }
        self.work.decode_time += start.elapsed();
        (self.tensors, self.work)
    }

    fn commit_batch(&mut self, index: usize) {
        let lacks_own_sums = self.makes_own_sums_again(index);
        let residual = match std::mem::replace(&mut self.updates[index], OwnerUpdate::Ready(None)) {
            OwnerUpdate::Ready(residual) => residual,
            OwnerUpdate::SumAgain(stripes) => {
                let Encoded { payload, residual } = self.add_and_encode(index, stripes);
                if lacks_own_sums {
                    let mut sums = Bytes::copy_from_slice(payload.into_host().as_bytes());
                    for &part in &self.plan.batches[index].parts {
                        let own = sums.split_to(self.stripes_of(part).1[self.plan.rank].bytes());
                        self.states[part.bucket].sums[part.number][self.plan.rank] = own;
                    }
                }
                residual
            }
        };
        self.spare = std::mem::replace(&mut self.plan.batches[index].residual, residual);
    }
}
