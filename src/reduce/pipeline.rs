//! Moves buckets through their two exchanges, computing on one while others are on the wire.
//!
//! A round is one part of one bucket: its stripes go to their owners, and then the sums go to
//! everyone. The order of exchanges follows from the buckets alone, so all ranks pair them alike.

use std::ops::AddAssign;
use std::time::{Duration, Instant};

use burn::tensor::{Device, Tensor, TensorData};

use super::bucket::Bucket;
use super::stage::Stripe;
use crate::codec::{Payload, Target};
use crate::comm::{Exchanges, Outgoing};
use crate::{Result, Worker};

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

/// What each rank does to its tensors before it encodes them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Weighting {
    pub scale: f64,
    /// If above zero, a rank sends its decayed running sum in place of the tensor.
    pub momentum: f64,
    /// The share of the residuals to forget first.
    pub decay: f64,
}

#[derive(Clone, Copy)]
struct Round {
    bucket: usize,
    part: usize,
    is_last: bool,
}

/// What a bucket holds only while it is under way.
#[derive(Default)]
struct Flight {
    /// Until its last stripes are posted.
    payload: Option<TensorData>,
    /// The input, kept for the result to be written over.
    values: Option<Tensor<1>>,
    /// The payload of the sums, as it comes in.
    sums: Option<Payload>,
}

pub(super) struct Pipeline<'a> {
    buckets: &'a mut [Bucket],
    tensors: &'a mut [Option<Tensor<1>>],
    device: &'a Device,
    rank: usize,
    exchanges: Exchanges<'a>,
    flights: Vec<Flight>,
    work: Work,
}

impl<'a> Pipeline<'a> {
    pub fn new(
        buckets: &'a mut [Bucket],
        tensors: &'a mut [Option<Tensor<1>>],
        device: &'a Device,
        worker: &'a Worker,
    ) -> Self {
        Self {
            flights: buckets.iter().map(|_| Flight::default()).collect(),
            buckets,
            tensors,
            device,
            rank: worker.rank(),
            exchanges: worker.exchanges(),
            work: Work::default(),
        }
    }

    /// Replaces the buckets' tensors with their sums over all ranks.
    pub fn run(mut self, weighting: Weighting) -> Result<Work> {
        let rounds_of = |(bucket, parts)| {
            (0..parts).map(move |part| Round {
                bucket,
                part,
                is_last: part + 1 == parts,
            })
        };
        let parts = self.buckets.iter().map(Bucket::parts);
        let rounds: Vec<Round> = parts.enumerate().flat_map(rounds_of).collect();

        // The wire runs stripes 0, stripes 1, sums 0, stripes 2, sums 1, and so on. So it has
        // work during every encoding but the first, and every decoding but the last.
        for turn in 0..rounds.len() + 2 {
            let round = |lag| rounds.get(turn.checked_sub(lag)?).copied();
            if let Some(round) = round(0) {
                self.post_stripes(round, weighting)?;
            }
            if let Some(round) = round(1) {
                self.post_sum(round)?;
            }
            if let Some(round) = round(2) {
                self.take_sums(round)?;
            }
        }
        self.work.exchange_time = self.exchanges.time();
        Ok(self.work)
    }

    fn post_stripes(&mut self, round: Round, weighting: Weighting) -> Result<()> {
        let start = Instant::now();
        let (bucket, flight) = (
            &mut self.buckets[round.bucket],
            &mut self.flights[round.bucket],
        );
        let payload = match flight.payload.take() {
            Some(payload) => payload,
            None => {
                let values = bucket.gather(self.tensors, self.device);
                let input = bucket.weigh(values, weighting);
                flight.values = bucket
                    .to_all
                    .codec
                    .decodes_in_place()
                    .then(|| input.0.clone());
                let codec = &bucket.to_owners.codec;
                codec.encode(input, &mut bucket.residual.sender, &bucket.columns)?
            }
        };
        let stripes = &bucket.to_owners.parts[round.part];
        let messages = stripes
            .iter()
            .map(|stripe| stripe.cut(payload.as_bytes()))
            .collect();
        flight.payload = (!round.is_last).then_some(payload);
        self.work.encode_time += start.elapsed();

        let own_sum = &bucket.to_all.parts[round.part][self.rank];
        let sent = |size: &dyn Fn(&Stripe) -> usize| {
            let to_owners = stripes.iter().map(size).sum::<usize>() - size(&stripes[self.rank]);
            (to_owners + size(own_sum) * (stripes.len() - 1)) as u64
        };
        self.work.payload_bytes += sent(&Stripe::bytes);
        self.work.dense_payload_bytes +=
            sent(&|stripe| stripe.columns.values() * bucket.dtype.size());
        self.exchanges.post(Outgoing::Each(messages))
    }

    /// Adds in rank order, not order of arrival, so that runs repeat.
    fn post_sum(&mut self, round: Round) -> Result<()> {
        let messages = self.exchanges.collect()?;
        let start = Instant::now();
        let bucket = &mut self.buckets[round.bucket];
        let (stage, mut sum) = (&bucket.to_owners, None);
        let stripe = &stage.parts[round.part][self.rank];
        for (sender, message) in messages.into_iter().enumerate() {
            stage.validate(&message, sender, stripe)?;
            if !message.is_empty() {
                let target = sum.map_or(Target::New(self.device), Target::Onto);
                sum = Some(stage.codec.decode(message.into(), &stripe.columns, target));
            }
        }
        let added = Instant::now();
        self.work.decode_time += added - start;

        let (stage, mut message) = (&bucket.to_all, Vec::new());
        if let Some(sum) = sum {
            let stripe = &stage.parts[round.part][self.rank];
            let residual = &mut bucket.residual.owner[round.part];
            let payload = stage.codec.encode((sum, 1.0), residual, &stripe.columns)?;
            message = payload.as_bytes()[..stripe.bytes()].to_vec();
        }
        self.work.encode_time += added.elapsed();
        self.exchanges.post(Outgoing::Same(message))
    }

    /// The owner decodes its own bytes like everyone else, which keeps replicas identical.
    fn take_sums(&mut self, round: Round) -> Result<()> {
        let messages = self.exchanges.collect()?;
        let start = Instant::now();
        let (bucket, flight) = (&self.buckets[round.bucket], &mut self.flights[round.bucket]);
        let stage = &bucket.to_all;
        let mut sums = flight
            .sums
            .take()
            .unwrap_or_else(|| Payload::zeros(stage.bytes));
        for (owner, (message, stripe)) in messages.iter().zip(&stage.parts[round.part]).enumerate()
        {
            stage.validate(message, owner, stripe)?;
            stripe.paste(message, sums.bytes_mut());
        }
        if round.is_last {
            let target = flight
                .values
                .take()
                .map_or(Target::New(self.device), Target::Over);
            bucket.scatter(
                stage.codec.decode(sums, &bucket.columns, target),
                self.tensors,
            );
        } else {
            flight.sums = Some(sums);
        }
        self.work.decode_time += start.elapsed();
        Ok(())
    }
}
