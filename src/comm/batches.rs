use rand::{SeedableRng, rngs::ChaCha8Rng, seq::SliceRandom};

use crate::{Error, Result};

/// One worker's batches of sample indices, from [`Worker::batches`](crate::Worker::batches).
#[derive(Clone, Debug)]
pub struct Batches {
    /// Every worker's samples, in the order they are dealt.
    order: Vec<usize>,
    dealt: usize,
    /// Samples in one step, over all workers.
    step_len: usize,
    rank: usize,
    workers: usize,
}

impl Batches {
    pub(super) fn new(
        samples: usize,
        step_len: usize,
        rank: usize,
        workers: usize,
    ) -> Result<Self> {
        if step_len == 0 {
            return Err(Error::setting("batch size", "it must be at least 1"));
        }
        Ok(Self {
            order: (0..samples).collect(),
            dealt: 0,
            step_len,
            rank,
            workers,
        })
    }

    /// Deals the samples in an order that depends only on `seed` and `epoch`, which must be the
    /// same on every worker. Burn's global generator is not used.
    #[must_use]
    pub fn shuffled(mut self, seed: u64, epoch: usize) -> Self {
        let mut generator = ChaCha8Rng::seed_from_u64(seed);
        generator.set_stream(epoch as u64);
        self.order[self.dealt..].shuffle(&mut generator);
        self
    }
}

impl Iterator for Batches {
    type Item = Vec<usize>;

    fn next(&mut self) -> Option<Vec<usize>> {
        let step = self.order[self.dealt..].chunks(self.step_len).next()?;
        self.dealt += step.len();
        let edge = |rank: usize| (rank * step.len()).div_ceil(self.workers);
        Some(step[edge(self.rank)..edge(self.rank + 1)].to_vec())
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let steps = (self.order.len() - self.dealt).div_ceil(self.step_len);
        (steps, Some(steps))
    }
}

impl ExactSizeIterator for Batches {}
