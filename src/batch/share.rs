use std::fmt;
use std::sync::Mutex;

use burn::data::dataset::{Dataset, DatasetError};

use crate::Worker;
use crate::comm::lock;
use crate::compat::is_sampler;

/// One rank's share of a dataset, from [`Worker::share`].
pub struct DatasetShare<D> {
    dataset: D,
    rank: usize,
    ranks: usize,
    is_padded: bool,
    /// For a sampler, this lock keeps the draws for one item together.
    drawing: Option<Mutex<()>>,
}

impl Worker {
    /// Every N-th item of `dataset`, for a loader of this rank's own. Give all ranks the same
    /// dataset. Sorted data then gives each some of every class, and no rank reads another's items.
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
            // Burn's sampler ignores the index, so with a seed all ranks would get the same items.
            drawing: is_sampler::<D>().then(Mutex::default),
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
}

impl<I, D: Dataset<I>> Dataset<I> for DatasetShare<D> {
    fn get(&self, index: usize) -> Result<I, DatasetError> {
        let (len, first) = (self.dataset.len(), index * self.ranks);
        assert!(
            index < self.len(),
            "item {index} is not in a share of {}",
            self.len()
        );
        let own = first + self.rank;
        let Some(drawing) = &self.drawing else {
            return self.dataset.get(own % len);
        };
        let _drawing = lock(drawing);
        let draw = |index| self.dataset.get(index % len);
        (first..own).try_for_each(|index| draw(index).map(drop))?;
        let item = draw(own)?;
        // A rank with one item fewer draws the others' last ones too, to stay in step.
        let end = match self.is_padded {
            false if index + 1 == self.len() => len,
            _ => first + self.ranks,
        };
        (own + 1..end).try_for_each(|index| draw(index).map(drop))?;
        Ok(item)
    }

    fn len(&self) -> usize {
        let before = if self.is_padded { 0 } else { self.rank };
        self.dataset
            .len()
            .saturating_sub(before)
            .div_ceil(self.ranks)
    }
}

impl<D> fmt::Debug for DatasetShare<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DatasetShare({} of {})", self.rank, self.ranks)
    }
}
