//! The first of two levels: the ranks of a host give their exact values to one of them, the leader.

use std::time::Instant;

use bytes::Bytes;

use super::Reduction;
use crate::codec::{Codec, Payload};
use crate::layout::Precision;
use crate::{Compression, Error, Result};

fn exact(precision: Precision) -> Box<dyn Codec> {
    Compression::none().plain(precision).codec()
}

impl Reduction<'_> {
    fn dense_len(&self, bucket: usize) -> usize {
        let bucket = &self.plan.buckets[bucket];
        bucket.columns.values() * bucket.precision.bytes()
    }

    /// The length of what [`values_for_leader`](Self::values_for_leader) gives.
    pub fn host_bytes(&self, wave: usize) -> usize {
        let buckets = self.buckets_new_in(wave).into_iter();
        buckets.map(|bucket| self.dense_len(bucket)).sum()
    }

    /// This rank's weighted values, for the leader. Any other rank adds the residual that it may
    /// have from a time when it was one, or from another codec.
    pub fn values_for_leader(&mut self, wave: usize) -> Result<Vec<u8>> {
        let (start, buckets) = (Instant::now(), self.buckets_new_in(wave));
        let is_leader = self.plan.slot_in(wave).is_leader();
        let encode = |&index: &usize| {
            let (values, weighting) = (self.take_values(index), self.weighting_of(index));
            let bucket = &self.plan.buckets[index];
            let residual = bucket.residual.clone().filter(|_| !is_leader);
            let (input, velocity) = weighting.apply(values, &bucket.velocity, &residual);
            self.states[index].velocity = velocity;
            exact(bucket.precision)
                .encode(input, &bucket.columns)
                .payload
        };
        let payloads = Payload::download(buckets.iter().map(encode).collect())?;
        let bytes: Vec<&[u8]> = payloads.iter().map(|payload| payload.as_bytes()).collect();
        let message = bytes.concat();
        self.work.encode_time += start.elapsed();
        Ok(message)
    }

    /// Takes what each rank of this host has inbox, with that rank, and adds it in their order.
    pub fn sum_on_host(&mut self, wave: usize, mut inbox: Vec<(usize, Bytes)>) -> Result<()> {
        let start = Instant::now();
        for index in self.buckets_new_in(wave) {
            let (bucket, len) = (&self.plan.buckets[index], self.dense_len(index));
            let codec = exact(bucket.precision);
            for (sender, message) in &inbox {
                let validated = codec.validate(&message[..len], &bucket.columns);
                validated.map_err(|reason| Error::bytes_from(*sender, reason))?;
            }
            let count = inbox.len();
            let fill =
                |at: usize, bytes: &mut [u8]| bytes.copy_from_slice(&inbox[at].1.split_to(len));
            let all = Payload::upload(count, len, codec.payload_type(), &self.plan.device, fill);
            self.states[index].host_sum = Some(codec.decode(all, &bucket.columns, None));
        }
        self.work.decode_time += start.elapsed();
        Ok(())
    }
}
