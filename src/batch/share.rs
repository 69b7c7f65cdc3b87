use std::fmt::{self, Debug};
use std::sync::Mutex;

use burn::data::dataset::{Dataset, DatasetError};

use crate::Worker;
use crate::comm::lock;

/// After so many reads that gave the same item again, a dataset is taken to honour its index.
const ENOUGH_REPEATS: usize = 64;

/// One rank's share of a dataset, from [`Worker::share`].
pub struct DatasetShare<D> {
    dataset: D,
    rank: usize,
    ranks: usize,
    is_padded: bool,
    /// The lock keeps the reads for one item together.
    drawing: Mutex<Drawing>,
}

/// A sampler ignores the index, so with a seed all ranks would get the same items. Each rank therefore
/// reads its index once for every rank and keeps its own draw, until the index is seen to count.
#[derive(Default)]
struct Drawing {
    /// How many items the share has given in this way.
    given: usize,
    repeats: usize,
    has_varied: bool,
}

impl Worker {
    /// Every N-th item of `dataset`, for a loader of this rank's own. Give all ranks the same
    /// dataset. Sorted data then gives each some of every class, and no rank reads another's items.
    ///
    /// The shares of a `SamplerDataset` with a seed together have its draws. For that, a rank reads each
    /// item N times for as long as the items' `Debug` text may vary. Random augmentation looks the same,
    /// so spare it those reads with [`with_random_items`](DatasetShare::with_random_items).
    ///
    /// All shares have one length, so that all ranks take as many steps. For that, the last item of a
    /// share can be one of the dataset's first. Needs the feature `dataset` or `train`.
    ///
    /// ```
    /// use burn::data::dataset::{Dataset, InMemDataset};
    ///
    /// let shares = burn_compress::run_threads(2, |worker| {
    ///     let share = worker.share(InMemDataset::new(vec![10, 11, 12, 13, 14]));
    ///     Ok(share.iter().collect::<Result<Vec<_>, _>>()?)
    /// })?;
    /// assert_eq!(shares, [[10, 12, 14], [11, 13, 10]]);
    /// # Ok::<(), burn_compress::Error>(())
    /// ```
    pub fn share<D>(&self, dataset: D) -> DatasetShare<D> {
        DatasetShare {
            dataset,
            rank: self.rank(),
            ranks: self.size(),
            is_padded: true,
            drawing: Mutex::default(),
        }
    }
}

impl<D> DatasetShare<D> {
    /// Leaves out the item that makes the lengths equal. Use it to evaluate, and with
    /// `CompressedLearner`, which takes uneven shares.
    #[must_use]
    pub fn without_padding(mut self) -> Self {
        self.is_padded = false;
        self
    }

    /// Says that an index always means the same sample, though the item varies. Each is then read only once.
    #[must_use]
    pub fn with_random_items(self) -> Self {
        lock(&self.drawing).repeats = ENOUGH_REPEATS;
        self
    }
}

impl<I: Debug, D: Dataset<I>> Dataset<I> for DatasetShare<D> {
    fn get(&self, index: usize) -> Result<I, DatasetError> {
        let (len, own_len) = (self.dataset.len(), self.len());
        assert!(
            index < own_len,
            "item {index} is not in a share of {own_len}"
        );
        let own = (index * self.ranks + self.rank) % len;
        let mut drawing = lock(&self.drawing);
        if self.ranks == 1 || drawing.repeats >= ENOUGH_REPEATS && !drawing.has_varied {
            drop(drawing);
            return self.dataset.get(own);
        }
        // The last item of a pass takes all draws that are left, so that every rank makes `len` of them.
        let number = drawing.given % own_len;
        let is_last = number + 1 == own_len;
        let reads = if is_last {
            len - number * self.ranks
        } else {
            self.ranks
        };
        drawing.given += 1;
        let draws = (0..reads).map(|_| self.dataset.get(own));
        let mut draws = draws.collect::<Result<Vec<I>, _>>()?;
        if !drawing.has_varied {
            let first = format!("{:?}", draws[0]);
            drawing.has_varied = draws[1..].iter().any(|draw| format!("{draw:?}") != first);
            drawing.repeats += reads - 1;
        }
        Ok(draws.swap_remove(self.rank.min(reads - 1)))
    }

    fn len(&self) -> usize {
        let before = if self.is_padded { 0 } else { self.rank };
        self.dataset
            .len()
            .saturating_sub(before)
            .div_ceil(self.ranks)
    }
}

impl<D> Debug for DatasetShare<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DatasetShare({} of {})", self.rank, self.ranks)
    }
}
