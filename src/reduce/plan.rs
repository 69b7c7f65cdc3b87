//! One rank's residuals, laid out for the tensors that take part in a sum.

use std::ops::Range;

use burn::tensor::{Device, Tensor};

use super::batch::Batch;
use super::bucket::{Bucket, group};
use super::stored::{Packed, Stored};
use super::{Residual, Slot};
use crate::codec::Turn;

/// How many times larger a GPU's buckets are for a codec of many launches. One launch copies a
/// tensor into its bucket, which is then the cheaper way.
const GPU_BUCKET_FACTOR: usize = 16;
/// They grow no further than this many values, which keeps them within what the kernels index.
const MOST_GROWN_BUCKET: usize = 1 << 24;

/// What the ranks must agree on, beside the slots, to cut their messages alike.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Schedule {
    /// The slots that take part. None of them is empty.
    pub active: Vec<bool>,
    /// Whether any rank is on a GPU. There is then one wave, since each waits for the device.
    pub has_gpu: bool,
    /// Whether several waves pay the link's latency only once.
    pub overlaps: bool,
    /// If the tensors come one by one, when each does. Each batch is then a wave, in that order.
    pub arrivals: Vec<u32>,
    pub halves: Halves,
}

/// Which of its two halves a sum has.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Halves {
    #[default]
    Both,
    /// Each owner gets the sums of its own stripes.
    Scatter,
    /// Each owner brings its own stripes, and all ranks get them whole. There is no residual.
    Gather,
}

/// What travels in one message.
#[derive(Clone)]
pub(super) struct Wave {
    pub batches: Range<usize>,
    /// The buckets that no earlier wave has a part of. Encoding uses up a bucket's values, so each
    /// bucket is listed once in the whole plan.
    pub new_buckets: Vec<usize>,
}

/// The residuals of the buckets and of the batches.
type Superseded = (Vec<Option<Stored>>, Vec<Option<Tensor<1>>>);

#[derive(Clone)]
pub(crate) struct SumPlan {
    /// Those of the tensors, and then a slot for the right factor of each low-rank matrix.
    slots: Vec<Slot>,
    tensors: usize,
    pub(super) bucket_len: usize,
    /// This rank's number as an owner.
    pub(super) rank: usize,
    pub(super) device: Device,
    /// How many exchanges have come before the next sum.
    pub exchange: u64,
    pub(super) schedule: Schedule,
    pub(super) buckets: Vec<Bucket>,
    pub(super) batches: Vec<Batch>,
    pub(super) waves: Vec<Wave>,
    /// For each slot, the residuals that no bucket or batch holds.
    pub(super) parked: Vec<Residual>,
    superseded: Superseded,
    /// After a failed sum that other ranks may have finished, the residuals that go with its result.
    pub in_doubt: Option<Vec<Residual>>,
}

impl SumPlan {
    /// `residuals` has one entry per slot, on `device`.
    pub fn new(
        mut slots: Vec<Slot>,
        mut residuals: Vec<Residual>,
        bucket_len: usize,
        rank: usize,
        device: Device,
    ) -> Self {
        let tensors = slots.len();
        let rank = slots.first().map_or(rank, |slot| slot.owner(rank));
        for index in 0..tensors {
            if let Some(format) = slots[index].low_rank() {
                residuals[index].disown(&slots[index], rank);
                slots.push(slots[index].for_factor(format.right_len(), bucket_len));
                residuals.push(Residual::default());
            }
        }
        Self {
            slots,
            tensors,
            bucket_len,
            rank,
            device,
            exchange: 0,
            schedule: Schedule::default(),
            buckets: Vec::new(),
            batches: Vec::new(),
            waves: Vec::new(),
            parked: residuals,
            superseded: Superseded::default(),
            in_doubt: None,
        }
    }

    pub fn halves(&self) -> Halves {
        self.schedule.halves
    }

    pub fn slots(&self) -> &[Slot] {
        &self.slots[..self.tensors]
    }

    pub(super) fn turn(&self) -> Turn {
        Turn {
            exchange: self.exchange,
            rank: self.rank,
        }
    }

    pub(super) fn carries_factors(&self, bucket: usize) -> bool {
        self.slots[self.buckets[bucket].members[0]].carries_factor
    }

    /// One of the slots in `wave`, which stands for all. An empty wave has the first slot.
    pub(super) fn slot_in(&self, wave: usize) -> &Slot {
        &self.slots[self.members_of(wave).next().unwrap_or(0)]
    }

    /// The slots that must have their tensors before `wave` can leave.
    pub fn members_of(&self, wave: usize) -> impl Iterator<Item = usize> {
        let batches = &self.batches[self.waves[wave].batches.clone()];
        batches.iter().flat_map(Batch::members)
    }

    pub(super) fn ranks(&self) -> usize {
        self.slots[0].ranks
    }

    /// For a commit that a later exchange may yet undo.
    pub(super) fn keep_until_settled(&mut self) {
        self.superseded = (
            self.buckets.iter().map(|one| one.stored.clone()).collect(),
            self.batches
                .iter()
                .map(|one| one.residual.clone())
                .collect(),
        );
    }

    pub fn settle(&mut self) {
        self.superseded = Superseded::default();
    }

    /// Undoes a commit that is not settled, if there is one.
    pub fn take_back(&mut self) {
        let (senders, owners) = std::mem::take(&mut self.superseded);
        for (bucket, old) in self.buckets.iter_mut().zip(senders) {
            bucket.stored = old;
        }
        for (batch, old) in self.batches.iter_mut().zip(owners) {
            batch.residual = old;
        }
    }

    /// The residuals in 8 bits, each with the slots that it is of.
    pub fn packed(&self) -> impl Iterator<Item = (&[usize], &Packed)> {
        (self.buckets.iter()).filter_map(|bucket| Some((&bucket.members[..], bucket.packed()?)))
    }

    /// One per slot.
    pub fn residuals(&self) -> Vec<Residual> {
        self.residuals_of(|_| true)
    }

    /// One per slot, without those that are [`packed`](Self::packed).
    pub fn other_residuals(&self) -> Vec<Residual> {
        self.residuals_of(|bucket| bucket.packed().is_none())
    }

    fn residuals_of(&self, is_wanted: fn(&&Bucket) -> bool) -> Vec<Residual> {
        let mut residuals = self.parked.clone();
        self.buckets
            .iter()
            .filter(is_wanted)
            .for_each(|bucket| bucket.share_out(&mut residuals));
        self.batches
            .iter()
            .for_each(|batch| batch.share_out(&mut residuals));
        residuals.truncate(self.tensors);
        residuals
    }

    /// One per slot.
    pub fn factors(&self) -> Vec<Option<Tensor<1>>> {
        let parked = self.parked[..self.tensors].iter();
        parked.map(|residual| residual.factor.clone()).collect()
    }

    /// The same residuals, for the same tensors under other codecs.
    pub fn into_slots(self, slots: Vec<Slot>) -> Self {
        let mut residuals = self.residuals();
        for (residual, (old, new)) in residuals.iter_mut().zip(self.slots.iter().zip(&slots)) {
            residual.restripe(old, new, self.rank);
        }
        Self::new(slots, residuals, self.bucket_len, self.rank, self.device)
    }

    /// The same plan, after `change` has had all that is unsent of each tensor at `indices`.
    pub fn with_unsent_changed(
        mut self,
        indices: &[usize],
        change: impl Fn(usize, &mut Option<Tensor<1>>),
    ) -> Self {
        if indices.is_empty() {
            return self;
        }
        let mut residuals = self.residuals();
        for &index in indices {
            residuals[index].disown(&self.slots[index], self.rank);
            change(index, &mut residuals[index].sender);
        }
        self.slots.truncate(self.tensors);
        Self::new(
            self.slots,
            residuals,
            self.bucket_len,
            self.rank,
            self.device,
        )
    }

    /// What the model has yet to receive from this rank, in no order.
    pub fn unsent(&self) -> impl Iterator<Item = Tensor<1>> {
        let owners = self.batches.iter().flat_map(|batch| &batch.residual);
        let senders = self.buckets.iter().filter_map(Bucket::residual);
        self.parked
            .iter()
            .flat_map(Residual::unsent)
            .cloned()
            .chain(senders)
            .chain(owners.cloned())
    }

    /// Lays the residuals out for `schedule`. Those that lie right already are not copied.
    pub(super) fn arrange(&mut self, schedule: Schedule) {
        self.in_doubt = None;
        if self.schedule != schedule {
            self.schedule = schedule;
            self.arrange_buckets();
            self.arrange_batches();
            self.arrange_waves();
        }
    }

    fn arrange_buckets(&mut self) {
        let limit = |slot: &Slot| {
            if self.schedule.has_gpu && slot.spec.codecs[0].codec().takes_many_launches() {
                (GPU_BUCKET_FACTOR * self.bucket_len).min(self.bucket_len.max(MOST_GROWN_BUCKET))
            } else {
                self.bucket_len
            }
        };
        let groups = group(&self.slots, &self.schedule.active, limit);
        let mut kept: Vec<Option<Bucket>> = groups.iter().map(|_| None).collect();
        for bucket in std::mem::take(&mut self.buckets) {
            match groups.iter().position(|group| bucket.members == *group) {
                Some(index) => kept[index] = Some(bucket),
                None => bucket.share_out(&mut self.parked),
            }
        }
        for (group, kept) in groups.into_iter().zip(kept) {
            let new = || Bucket::new(group, &self.slots, &mut self.parked, &self.device);
            self.buckets.push(kept.unwrap_or_else(new));
        }
    }

    fn arrange_batches(&mut self) {
        let mut batches = Batch::list(&self.buckets, &self.slots, self.rank, self.bucket_len);
        for old in std::mem::take(&mut self.batches) {
            match batches.iter_mut().find(|new| new.has_the_pieces_of(&old)) {
                Some(same) => same.residual = old.residual,
                None => old.share_out(&mut self.parked),
            }
        }
        for batch in batches.iter_mut().filter(|batch| batch.residual.is_none()) {
            batch.residual = batch.gather(&mut self.parked, &self.device);
        }
        self.batches = batches;
    }

    fn arrange_waves(&mut self) {
        let mut is_new = vec![true; self.buckets.len()];
        let wave = |batches: Range<usize>| {
            let parts = self.batches[batches.clone()]
                .iter()
                .flat_map(|batch| &batch.parts);
            let new_buckets = parts
                .map(|part| part.bucket)
                .filter(|&bucket| std::mem::take(&mut is_new[bucket]))
                .collect();
            Wave {
                batches,
                new_buckets,
            }
        };
        self.waves = self.batches_by_wave().into_iter().map(wave).collect();
    }

    /// A wave ends once a rank owns half a bucket of it, so that its messages are worth sending.
    fn batches_by_wave(&self) -> Vec<Range<usize>> {
        let Schedule { arrivals, .. } = &self.schedule;
        if (self.slots[0].seat.is_some() || !arrivals.is_empty()) && !self.batches.is_empty() {
            let arrival = |slot| arrivals.get(slot);
            let mut waves: Vec<_> = (0..self.batches.len()).map(|one| one..one + 1).collect();
            waves.sort_by_key(|wave| self.batches[wave.start].members().map(arrival).max());
            return waves;
        }
        let is_single = self.schedule.has_gpu || !self.schedule.overlaps;
        let (mut waves, mut start, mut share) = (Vec::new(), 0, 0);
        for (index, batch) in self.batches.iter().enumerate() {
            share += batch.share;
            if !is_single && 2 * share >= self.bucket_len {
                waves.push(start..index + 1);
                (start, share) = (index + 1, 0);
            }
        }
        if start < self.batches.len() || waves.is_empty() {
            waves.push(start..self.batches.len());
        }
        waves
    }
}
