use std::ops::Range;

use rand::{SeedableRng, rngs::ChaCha8Rng, seq::SliceRandom};

use super::deals::{Deal, Deals};
use crate::{Error, Result};

/// A rank's pace is in how many of so many steps it gets a batch.
pub(crate) const FULL_PACE: usize = 16;

/// What `rank` gets of the `len` samples of step `number`. `paces` has one for each rank.
pub(crate) fn paced_share(paces: &[usize], rank: usize, number: usize, len: usize) -> Range<usize> {
    // Slow ranks rest in different steps, since each counts from its own rank.
    let takes_part =
        |&rank: &usize| (number + rank) % FULL_PACE * paces[rank] % FULL_PACE < paces[rank];
    let before = |rank: usize| (0..rank).filter(takes_part).count();
    let edge = |rank: usize| (before(rank) * len).div_ceil(before(paces.len()));
    edge(rank)..edge(rank + 1)
}

/// One worker's batches of sample indices, from [`Worker::batches`](crate::Worker::batches).
///
/// All workers must give the same number of samples, batch size and seed. A step fails if they have no such numbers in common.
#[derive(Clone, Debug)]
pub struct Batches {
    /// Every worker's samples, in the order they are dealt.
    order: Vec<usize>,
    dealt: usize,
    /// Samples in one step, over all workers.
    step_len: usize,
    rank: usize,
    /// One for each worker.
    paces: Vec<usize>,
    deal: Deal,
    deals: Deals,
}

impl Batches {
    /// `batch_size` is as the user gave it.
    pub(super) fn new(
        (rank, deals): (usize, Deals),
        [samples, batch_size]: [usize; 2],
        step_len: usize,
        paces: Vec<usize>,
    ) -> Result<Self> {
        if step_len == 0 {
            return Err(Error::setting("batch size", "it must be at least 1"));
        }
        Ok(Self {
            order: (0..samples).collect(),
            dealt: 0,
            step_len,
            rank,
            paces,
            deal: Deal {
                samples,
                batch_size,
                seed: None,
            },
            deals,
        })
    }

    /// Deals the samples in an order that depends only on `seed` and `epoch`, which must be the
    /// same on every worker. Burn's global generator is not used.
    #[must_use]
    pub fn shuffled(mut self, seed: u64, epoch: usize) -> Self {
        let mut generator = ChaCha8Rng::seed_from_u64(seed);
        generator.set_stream(epoch as u64);
        self.order[self.dealt..].shuffle(&mut generator);
        self.deal.seed = Some(seed);
        self
    }
}

impl Iterator for Batches {
    type Item = Vec<usize>;

    fn next(&mut self) -> Option<Vec<usize>> {
        let step = self.order[self.dealt..].chunks(self.step_len).next()?;
        self.deals.note(self.deal);
        let number = self.dealt / self.step_len;
        self.dealt += step.len();
        Some(step[paced_share(&self.paces, self.rank, number, step.len())].to_vec())
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let steps = (self.order.len() - self.dealt).div_ceil(self.step_len);
        (steps, Some(steps))
    }
}

impl ExactSizeIterator for Batches {}
