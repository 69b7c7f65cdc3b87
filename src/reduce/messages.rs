//! What each wave's messages hold. Every rank works that out alike, so no message needs a header.

use super::batch::Part;
use super::stripes::Stripe;
use super::{SumPlan, Work};

impl SumPlan {
    /// There is at least one.
    pub fn waves(&self) -> usize {
        self.waves.len()
    }

    pub fn rail_of(&self, wave: usize) -> usize {
        self.slot_in(wave).rail()
    }

    /// The length of the exact values that each rank gives its leader.
    pub fn host_bytes(&self, wave: usize) -> usize {
        let buckets = self.waves[wave].new_buckets.iter();
        buckets.map(|&bucket| self.dense_bytes(bucket)).sum()
    }

    /// The length of each rank's stripes for this owner.
    pub fn stripe_bytes(&self, wave: usize) -> usize {
        let bytes = |part| self.to_owners(part)[self.rank].bytes();
        self.parts(wave).map(bytes).sum()
    }

    /// The length of each owner's sums.
    pub fn sum_bytes(&self, wave: usize) -> Vec<usize> {
        let of = |owner: usize| {
            self.parts(wave)
                .map(|part| self.to_all(part)[owner].bytes())
                .sum()
        };
        (0..self.ranks()).map(of).collect()
    }

    pub(super) fn dense_bytes(&self, bucket: usize) -> usize {
        let bucket = &self.buckets[bucket];
        bucket.columns.values() * bucket.precision.bytes()
    }

    /// The batches of `wave` in which this owner has any values.
    pub(super) fn own_batches(&self, wave: usize) -> impl Iterator<Item = usize> {
        (self.waves[wave].batches.clone()).filter(|&index| self.batches[index].columns.values() > 0)
    }

    pub(super) fn parts(&self, wave: usize) -> impl Iterator<Item = Part> {
        let batches = &self.batches[self.waves[wave].batches.clone()];
        batches.iter().flat_map(|batch| batch.parts.iter().copied())
    }

    /// Each owner's stripe of `part`, on the way to that owner.
    pub(super) fn to_owners(&self, part: Part) -> &[Stripe] {
        &self.buckets[part.bucket].to_owners.parts[part.number]
    }

    /// Each owner's stripe of `part`, on the way back.
    pub(super) fn to_all(&self, part: Part) -> &[Stripe] {
        &self.buckets[part.bucket].to_all.parts[part.number]
    }

    /// Counts a stripe of `part` that goes to so many other ranks.
    pub(super) fn count(&self, part: Part, stripe: &Stripe, receivers: usize, work: &mut Work) {
        work.payload_bytes += (stripe.bytes() * receivers) as u64;
        if !self.carries_factors(part.bucket) {
            let dense = stripe.columns.values() * self.buckets[part.bucket].precision.bytes();
            work.dense_payload_bytes += (dense * receivers) as u64;
        }
    }
}
