//! The second half of a sum: each owner's values go to all ranks, with a residual of their own.
//!
//! An owner decodes its own bytes like everyone else, which keeps replicas identical.

use std::time::Instant;

use burn::tensor::Tensor;
use bytes::Bytes;

use super::stripes::Stripes;
use super::{Halves, SumPlan, Weighting, Work};
use crate::codec::{Encoded, Payload};
use crate::{Error, Result};

pub(super) struct AllGather {
    weighting: Weighting,
    /// For each bucket and each of its parts, the bytes from each owner.
    pub received: Vec<Vec<Vec<Bytes>>>,
    pub work: Work,
}

impl AllGather {
    pub fn new(plan: &SumPlan, weighting: Weighting) -> Self {
        let parts = plan.buckets.iter().map(|bucket| bucket.to_all.parts.len());
        let received = parts.map(|parts| vec![Vec::new(); parts]).collect();
        Self {
            weighting,
            received,
            work: Work::default(),
        }
    }

    /// Encodes this owner's values for a batch. The caller commits the new residual.
    pub fn encode(&mut self, plan: &SumPlan, index: usize, values: Tensor<1>) -> Encoded {
        let (start, batch) = (Instant::now(), &plan.batches[index]);
        let codec = &plan.buckets[batch.parts[0].bucket].to_all.codec;
        // Without a first half these are changes of weights, and what the replicas lack of them comes late.
        let gain = match plan.halves() {
            Halves::Gather => codec.unshrinking_gain(),
            _ => 1.0,
        };
        let encoded = codec.encode(
            self.weighting.input(values, gain, &batch.residual),
            &batch.columns,
            plan.turn(),
        );
        self.work.encode_time += start.elapsed();
        encoded
    }

    /// The message for all ranks, from the payload of each of the wave's [own batches](SumPlan::own_batches).
    pub fn message(
        &mut self,
        plan: &SumPlan,
        wave: usize,
        payloads: Vec<Payload>,
    ) -> Result<Vec<u8>> {
        let start = Instant::now();
        let mut message = Vec::with_capacity(plan.sum_bytes(wave)[plan.rank]);
        for (payload, index) in Payload::download(payloads)?
            .into_iter()
            .zip(plan.own_batches(wave))
        {
            let batch = &plan.batches[index];
            let len = batch.bytes(&*plan.buckets[batch.parts[0].bucket].to_all.codec);
            message.extend_from_slice(&payload.as_bytes()[..len]);
        }
        for part in plan.parts(wave) {
            plan.count(
                part,
                &plan.to_all(part)[plan.rank],
                plan.ranks() - 1,
                &mut self.work,
            );
        }
        self.work.encode_time += start.elapsed();
        Ok(message)
    }

    /// Checks and keeps each owner's message, this rank's own included.
    pub fn receive(&mut self, plan: &SumPlan, wave: usize, mut inbox: Vec<Bytes>) -> Result<()> {
        let start = Instant::now();
        for (owner, expected) in plan.sum_bytes(wave).into_iter().enumerate() {
            Error::check_len(owner, &inbox[owner], expected)?;
        }
        for part in plan.parts(wave) {
            let codec = &plan.buckets[part.bucket].to_all.codec;
            let received = &mut self.received[part.bucket][part.number];
            for (owner, stripe) in plan.to_all(part).iter().enumerate() {
                let bytes = received.push_mut(inbox[owner].split_to(stripe.bytes()));
                let validated = codec.validate(bytes, &stripe.columns);
                validated.map_err(|reason| Error::bytes_from(owner, reason))?;
            }
        }
        self.work.decode_time += start.elapsed();
        Ok(())
    }

    /// Decodes a bucket into its slots of `results`. It may take `spare`'s memory.
    pub fn decode(
        &mut self,
        plan: &SumPlan,
        index: usize,
        spare: Option<Tensor<1>>,
        results: &mut [Option<Tensor<1>>],
    ) {
        let (start, bucket) = (Instant::now(), &plan.buckets[index]);
        let Stripes {
            codec,
            parts,
            bytes,
        } = &bucket.to_all;
        let received = &mut self.received[index];
        let paste = |_, payload: &mut [u8]| {
            for (stripe, bytes) in parts.iter().flatten().zip(received.drain(..).flatten()) {
                stripe.paste(&bytes, payload);
            }
        };
        let payload = Payload::upload(1, *bytes, codec.payload_type(), &plan.device, paste);
        bucket.scatter(
            codec.decode(payload, &bucket.columns, spare, plan.turn()),
            results,
        );
        self.work.decode_time += start.elapsed();
    }
}
