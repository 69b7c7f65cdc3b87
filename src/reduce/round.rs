//! One bucket's two exchanges: each stripe to its owner, and each sum to everyone.

use std::time::{Duration, Instant};

use burn::tensor::Tensor;

use super::bucket::Bucket;
use super::stage::{Stage, Stripe};
use crate::layout::WriteMode;
use crate::{Error, Result, Worker};

/// Running totals for one rank.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Work {
    pub encode_time: Duration,
    pub decode_time: Duration,
    pub payload_bytes: u64,
    /// What the payloads would have been without compression.
    pub dense_payload_bytes: u64,
}

/// Runs rounds, in buffers that all buckets and steps share.
pub(super) struct Rounds {
    worker: Worker,
    outgoing: Vec<Vec<u8>>,
    incoming: Vec<Vec<u8>>,
    assembled: Vec<u8>,
}

impl Rounds {
    pub fn new(worker: Worker) -> Self {
        let buffers = vec![Vec::new(); worker.size()];
        Self {
            worker,
            outgoing: buffers.clone(),
            incoming: buffers,
            assembled: Vec::new(),
        }
    }

    /// Replaces `values` with the sum over all ranks of `scale * values`.
    pub fn sum(
        &mut self,
        bucket: &mut Bucket,
        (values, scale): (Tensor<1>, f64),
        work: &mut Work,
    ) -> Result<Tensor<1>> {
        let rank = self.worker.rank();

        timed(&mut work.encode_time, || {
            self.encode_stripes(bucket, (values.clone(), scale))
        })?;
        let stripes: Vec<&[u8]> = self.outgoing.iter().map(Vec::as_slice).collect();
        self.worker.exchange(&stripes, &mut self.incoming)?;
        std::mem::swap(&mut self.incoming[rank], &mut self.outgoing[rank]);

        timed(&mut work.decode_time, || self.add_stripes(bucket, &values))?;
        timed(&mut work.encode_time, || self.encode_sum(bucket))?;
        let sums = vec![self.outgoing[rank].as_slice(); self.worker.size()];
        self.worker.exchange(&sums, &mut self.incoming)?;
        std::mem::swap(&mut self.incoming[rank], &mut self.outgoing[rank]);

        let sent = |size: &dyn Fn(&Stripe) -> usize| {
            let stripes = &bucket.to_owners.stripes;
            let to_owners = stripes.iter().map(size).sum::<usize>() - size(&stripes[rank]);
            (to_owners + size(&bucket.to_all.stripes[rank]) * (stripes.len() - 1)) as u64
        };
        work.payload_bytes += sent(&Stripe::bytes);
        work.dense_payload_bytes += sent(&|stripe| stripe.columns.values() * bucket.dtype.size());

        // The owner decodes its own bytes like everyone else, which keeps replicas identical.
        timed(&mut work.decode_time, || self.decode_sums(bucket, values))
    }

    fn encode_stripes(&mut self, bucket: &mut Bucket, input: (Tensor<1>, f64)) -> Result<()> {
        let payload =
            bucket
                .to_owners
                .codec
                .encode(input, &mut bucket.residual.sender, &bucket.columns)?;
        for (message, stripe) in self.outgoing.iter_mut().zip(&bucket.to_owners.stripes) {
            message.clear();
            for piece in &stripe.pieces {
                message.extend_from_slice(&payload.as_bytes()[piece.clone()]);
            }
        }
        Ok(())
    }

    /// Adds in rank order, not order of arrival, so that runs repeat.
    fn add_stripes(&self, bucket: &mut Bucket, like: &Tensor<1>) -> Result<()> {
        let stripe = &bucket.to_owners.stripes[self.worker.rank()];
        for sender in 0..self.worker.size() {
            self.validate(&bucket.to_owners, sender, stripe)?;
        }
        let len = stripe.columns.values();
        if len == 0 {
            return Ok(());
        }
        let mut sum = bucket
            .sum
            .take()
            .unwrap_or_else(|| Tensor::empty([len], (&like.device(), like.dtype())));
        for (sender, payload) in self.incoming.iter().enumerate() {
            let mode = if sender == 0 {
                WriteMode::Overwrite
            } else {
                WriteMode::Add
            };
            sum = bucket
                .to_owners
                .codec
                .decode(payload, sum, &stripe.columns, mode);
        }
        bucket.sum = Some(sum);
        Ok(())
    }

    fn encode_sum(&mut self, bucket: &mut Bucket) -> Result<()> {
        let rank = self.worker.rank();
        let (stripe, message) = (&bucket.to_all.stripes[rank], &mut self.outgoing[rank]);
        message.clear();
        if let Some(sum) = bucket.sum.clone() {
            let payload = bucket.to_all.codec.encode(
                (sum, 1.0),
                &mut bucket.residual.owner,
                &stripe.columns,
            )?;
            message.extend_from_slice(&payload.as_bytes()[..stripe.bytes()]);
        }
        Ok(())
    }

    fn decode_sums(&mut self, bucket: &Bucket, values: Tensor<1>) -> Result<Tensor<1>> {
        self.assembled
            .resize(bucket.to_all.stripes.iter().map(Stripe::bytes).sum(), 0);
        for (owner, stripe) in bucket.to_all.stripes.iter().enumerate() {
            self.validate(&bucket.to_all, owner, stripe)?;
            let mut message = self.incoming[owner].as_slice();
            for piece in &stripe.pieces {
                let (bytes, rest) = message.split_at(piece.len());
                self.assembled[piece.clone()].copy_from_slice(bytes);
                message = rest;
            }
        }
        Ok(bucket.to_all.codec.decode(
            &self.assembled,
            values,
            &bucket.columns,
            WriteMode::Overwrite,
        ))
    }

    fn validate(&self, stage: &Stage, sender: usize, stripe: &Stripe) -> Result<()> {
        let (payload, expected) = (&self.incoming[sender], stripe.bytes());
        if payload.len() != expected {
            let reason = format!("there are {} bytes, not {expected}", payload.len());
            return Err(Error::bytes_from(sender, reason));
        }
        let validated = stage.codec.validate(payload, &stripe.columns);
        validated.map_err(|reason| Error::bytes_from(sender, reason))
    }
}

fn timed<T>(total: &mut Duration, work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = work();
    *total += start.elapsed();
    result
}
