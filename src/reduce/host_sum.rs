//! The first of two levels: the ranks of a host give their exact values to one of them, the leader.

use std::time::Instant;

use bytes::Bytes;

use super::{ReduceScatter, SumPlan};
use crate::codec::{Codec, Payload};
use crate::layout::Precision;
use crate::{Compression, Error, Result};

fn exact(precision: Precision) -> Box<dyn Codec> {
    Compression::none().plain(precision).codec()
}

impl ReduceScatter {
    /// This rank's weighted values. A rank that is not the leader adds any residual that it has from a
    /// time when it was, or from another codec.
    pub fn values_for_leader(&mut self, plan: &SumPlan, wave: usize) -> Result<Vec<u8>> {
        let (start, is_leader) = (Instant::now(), plan.slot_in(wave).is_leader());
        let encode = |&index: &usize| {
            let ((values, weighting), bucket) =
                (self.take_values(plan, index), &plan.buckets[index]);
            let residual = (!is_leader).then(|| bucket.residual()).flatten();
            let (input, velocity) = weighting.apply(values, &bucket.velocity, &residual);
            self.states[index].velocity = velocity;
            exact(bucket.precision)
                .encode(input, &bucket.columns, plan.turn())
                .payload
        };
        let payloads =
            Payload::download(plan.waves[wave].new_buckets.iter().map(encode).collect())?;
        let bytes: Vec<&[u8]> = payloads.iter().map(|payload| payload.as_bytes()).collect();
        let message = bytes.concat();
        self.work.encode_time += start.elapsed();
        Ok(message)
    }

    /// Takes each rank of this host with its values, and adds those in rank order.
    pub fn sum_on_host(
        &mut self,
        plan: &SumPlan,
        wave: usize,
        mut inbox: Vec<(usize, Bytes)>,
    ) -> Result<()> {
        let start = Instant::now();
        for &index in &plan.waves[wave].new_buckets {
            let (bucket, len) = (&plan.buckets[index], plan.dense_bytes(index));
            let codec = exact(bucket.precision);
            for (sender, message) in &inbox {
                let validated = codec.validate(&message[..len], &bucket.columns);
                validated.map_err(|reason| Error::bytes_from(*sender, reason))?;
            }
            let count = inbox.len();
            let fill =
                |at: usize, bytes: &mut [u8]| bytes.copy_from_slice(&inbox[at].1.split_to(len));
            let all = Payload::upload(count, len, codec.payload_type(), &plan.device, fill);
            self.states[index].host_sum =
                Some(codec.decode(all, &bucket.columns, None, plan.turn()));
        }
        self.work.decode_time += start.elapsed();
        Ok(())
    }
}
