//! The first half of a sum: every rank's stripes go to their owners, who add them.
//!
//! No residual changes before the commit, and that costs little memory, since a new residual is
//! written over the tensor that was given.

use std::time::Instant;

use burn::tensor::{Tensor, TensorData};
use bytes::Bytes;

use super::stored::Stored;
use super::{Halves, SumPlan, Weighting, Work};
use crate::codec::{Encoded, Payload};
use crate::ops::flat;
use crate::{Error, Result};

/// What a bucket holds until the commit.
#[derive(Default)]
pub(super) struct BucketState {
    /// With two levels, the sum of this host's values, until it is encoded.
    pub host_sum: Option<Tensor<1>>,
    /// How many of the bucket's parts have gone to their owners.
    parts_cut: usize,
    /// The payload, until the last stripes have been cut from it.
    payload: Option<TensorData>,
    residual: Option<Stored>,
    /// On one level a velocity takes the new residual's memory, so the commit encodes again.
    pub velocity: Option<Tensor<1>>,
}

pub(crate) struct ReduceScatter {
    /// One for each slot, until it is encoded. A missing tensor is zero.
    pub tensors: Vec<Option<Tensor<1>>>,
    weighting: Weighting,
    pub(super) states: Vec<BucketState>,
    pub(super) work: Work,
}

impl ReduceScatter {
    pub(super) fn new(
        plan: &SumPlan,
        tensors: Vec<Option<Tensor<1>>>,
        weighting: Weighting,
    ) -> Self {
        let states = plan
            .buckets
            .iter()
            .map(|_| BucketState::default())
            .collect();
        Self {
            tensors,
            weighting,
            states,
            work: Work::default(),
        }
    }

    /// The message for each owner, with `trailer` after its stripes.
    pub fn stripes(&mut self, plan: &SumPlan, wave: usize, trailer: &[u8]) -> Result<Vec<Vec<u8>>> {
        let (start, new) = (Instant::now(), &plan.waves[wave].new_buckets);
        let payloads = new
            .iter()
            .map(|&bucket| self.encode(plan, bucket))
            .collect();
        for (&bucket, payload) in new.iter().zip(Payload::download(payloads)?) {
            self.states[bucket].payload = Some(payload);
        }

        let empty = |owner: usize| {
            let lens = plan
                .parts(wave)
                .map(|part| plan.to_owners(part)[owner].bytes());
            Vec::with_capacity(lens.sum::<usize>() + trailer.len())
        };
        let mut messages: Vec<Vec<u8>> = (0..plan.ranks()).map(empty).collect();
        for part in plan.parts(wave) {
            let state = &mut self.states[part.bucket];
            let bytes = state
                .payload
                .as_ref()
                .expect("the first part encodes")
                .as_bytes();
            for (owner, stripe) in plan.to_owners(part).iter().enumerate() {
                stripe.cut(bytes, &mut messages[owner]);
                plan.count(
                    part,
                    stripe,
                    usize::from(owner != plan.rank),
                    &mut self.work,
                );
            }
            state.parts_cut += 1;
            if state.parts_cut == plan.buckets[part.bucket].to_owners.parts.len() {
                state.payload = None;
            }
        }
        for message in &mut messages {
            message.extend_from_slice(trailer);
        }
        self.work.encode_time += start.elapsed();
        Ok(messages)
    }

    /// This rank's values for a bucket, and how to weigh them.
    pub(super) fn take_values(&mut self, plan: &SumPlan, index: usize) -> (Tensor<1>, Weighting) {
        let (bucket, device) = (&plan.buckets[index], &plan.device);
        let zeros = || flat::zeros(bucket.columns.values(), bucket.precision.float(), device);
        let values = bucket.gather(&mut self.tensors, device);
        (values.unwrap_or_else(zeros), self.weighting_of(plan, index))
    }

    fn weighting_of(&self, plan: &SumPlan, bucket: usize) -> Weighting {
        match plan.carries_factors(bucket) {
            true => Weighting::NONE,
            false => self.weighting,
        }
    }

    fn encode(&mut self, plan: &SumPlan, index: usize) -> Payload {
        let bucket = &plan.buckets[index];
        let (input, keeps_residual) = match self.states[index].host_sum.take() {
            Some(sum) => (
                self.weighting_of(plan, index)
                    .input(sum, 1.0, &bucket.residual()),
                true,
            ),
            None => {
                let (values, weighting) = self.take_values(plan, index);
                let (input, velocity) =
                    weighting.apply(values, &bucket.velocity, &bucket.residual());
                self.states[index].velocity = velocity;
                (input, self.states[index].velocity.is_none())
            }
        };
        let Encoded { payload, residual } =
            bucket
                .to_owners
                .codec
                .encode(input, &bucket.columns, plan.turn());
        // Sharding is for memory, which is worth two more passes while the values are in the cache.
        let store = |residual| match plan.halves() {
            Halves::Scatter => bucket.pack(residual),
            _ => Stored::Floats(residual),
        };
        self.states[index].residual = residual.filter(|_| keeps_residual).map(store);
        payload
    }

    /// Cuts a batch's stripes off the front of each rank's message, and checks and uploads them.
    pub(super) fn receive(
        &mut self,
        plan: &SumPlan,
        index: usize,
        inbox: &mut [Bytes],
    ) -> Result<Payload> {
        let (start, batch) = (Instant::now(), &plan.batches[index]);
        let codec = &*plan.buckets[batch.parts[0].bucket].to_owners.codec;
        let (ranks, len) = (inbox.len(), batch.bytes(codec));
        for (sender, message) in inbox.iter().enumerate() {
            let validated = codec.validate(&message[..len], &batch.columns);
            validated.map_err(|reason| Error::bytes_from(sender, reason))?;
        }
        let fill =
            |sender: usize, bytes: &mut [u8]| bytes.copy_from_slice(&inbox[sender].split_to(len));
        let stripes = Payload::upload(ranks, len, codec.payload_type(), &plan.device, fill);
        self.work.decode_time += start.elapsed();
        Ok(stripes)
    }

    /// The sum of a batch's stripes, in rank order so that runs repeat. It may take `spare`'s memory.
    pub(super) fn add(
        &mut self,
        plan: &SumPlan,
        index: usize,
        stripes: Payload,
        spare: Option<Tensor<1>>,
    ) -> Tensor<1> {
        let (start, batch) = (Instant::now(), &plan.batches[index]);
        let bucket = &plan.buckets[batch.parts[0].bucket];
        let form = ([batch.columns.values()], bucket.precision.float());
        let spare = spare.filter(|spare| (spare.dims(), spare.dtype()) == form);
        let sum = bucket
            .to_owners
            .codec
            .decode(stripes, &batch.columns, spare, plan.turn());
        self.work.decode_time += start.elapsed();
        sum
    }

    /// Moves a bucket's residual on, and returns a tensor of its size that is of no more use.
    pub(super) fn commit(&mut self, plan: &mut SumPlan, index: usize) -> Option<Tensor<1>> {
        let (start, turn, is_on_one_level) =
            (Instant::now(), plan.turn(), plan.slots()[0].seat.is_none());
        let (bucket, state) = (
            &mut plan.buckets[index],
            std::mem::take(&mut self.states[index]),
        );
        let spare = match state.velocity {
            Some(velocity) if is_on_one_level => {
                self.weighting.commit_velocity(bucket, velocity, turn)
            }
            velocity => {
                bucket.velocity = velocity.or(bucket.velocity.take());
                match std::mem::replace(&mut bucket.stored, state.residual) {
                    Some(Stored::Floats(old)) => Some(old),
                    _ => None,
                }
            }
        };
        self.work.encode_time += start.elapsed();
        spare
    }
}
