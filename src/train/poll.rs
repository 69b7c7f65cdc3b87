//! How the ranks keep in step between two exchanges of gradients, and how rank 0 reports.

use burn::data::dataloader::Progress;
use burn::data::dataset::DatasetError;
use burn::train::{Interrupter, ItemLazy, LearnerEvent, TrainingItem};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::cursor::Cursor;
use super::dealer::{Dealer, Hand, Way};
use super::fit::Rank;
use super::post::{Letter, Parcel, Post};
use crate::Result;
use crate::comm::Call;

/// A loader's error ends the training at the next poll.
pub(super) fn or_fail<T: Default>(read: Result<T, DatasetError>, interrupter: &Interrupter) -> T {
    read.unwrap_or_else(|error| {
        interrupter.fail(error);
        T::default()
    })
}

/// Passes one split's events to Burn, on rank 0.
pub(super) struct Reporter<'a, T> {
    process: Option<Box<dyn FnMut(LearnerEvent<T>) + 'a>>,
    pub progress: Progress,
    iteration: usize,
}

impl<'a, T> Reporter<'a, T> {
    pub fn start(
        is_first: bool,
        (epoch_number, total_items): (usize, usize),
        process: impl FnMut(LearnerEvent<T>) + 'a,
    ) -> Self {
        let mut reporter = Self {
            process: is_first.then(|| Box::new(process) as _),
            progress: Progress::new(0, total_items, Some("items".into())),
            iteration: 0,
        };
        reporter.tell(LearnerEvent::StartSplit {
            epoch_number,
            total_items,
        });
        reporter
    }

    pub fn tell(&mut self, event: LearnerEvent<T>) {
        if let Some(process) = &mut self.process {
            process(event);
        }
    }

    pub fn deliver(&mut self, letters: Vec<Letter<T>>) {
        for Letter {
            output,
            items,
            rate,
        } in letters
        {
            self.iteration += 1;
            self.add_items(items);
            let item = TrainingItem::new(output, self.progress.clone(), Some(self.iteration), rate);
            self.tell(LearnerEvent::ProcessedItem(item));
        }
    }

    pub fn add_items(&mut self, items: usize) {
        let Progress {
            items_processed,
            items_total,
            ..
        } = &mut self.progress;
        *items_processed = items_processed.saturating_add(items);
        if *items_total > 0 {
            *items_processed = (*items_total).min(*items_processed);
        }
    }
}

impl Rank {
    /// Every rank's value, or `None` once any is interrupted. Then they all are.
    pub fn poll<V: Serialize + DeserializeOwned>(
        &mut self,
        own: V,
        interrupter: &Interrupter,
    ) -> Result<Option<Vec<V>>> {
        Ok(self.poll_with(own, Vec::new(), interrupter)?.0)
    }

    /// Like [`poll`](Self::poll), and rank 0 reports the outputs so far.
    pub fn poll_and_report<V: Serialize + DeserializeOwned, T: ItemLazy + 'static>(
        &mut self,
        own: V,
        (post, reporter): (&mut Post<T>, &mut Reporter<T>),
        interrupter: &Interrupter,
    ) -> Result<Option<Vec<V>>> {
        let (all, parcels) = self.poll_with(own, post.parcels(), interrupter)?;
        match post.receive(parcels) {
            Ok(letters) => reporter.deliver(letters),
            Err(cause) => self.fault = Some(cause),
        }
        Ok(all)
    }

    fn poll_with<V: Serialize + DeserializeOwned>(
        &mut self,
        own: V,
        parcels: Vec<Parcel>,
        interrupter: &Interrupter,
    ) -> Result<(Option<Vec<V>>, Vec<Parcel>)> {
        let own = match self.fault.take().or(interrupter.error().map(Into::into)) {
            Some(cause) => Err(self.failure(cause)),
            None => Ok((own, interrupter.interruption().map(|stop| stop.reason))),
        };
        let (all, parcels) =
            self.optim
                .worker()
                .all_gather_with_extra(Call::Learner, own, parcels)?;
        if let Some(reason) = all.iter().find_map(|(_, stop)| stop.as_ref()) {
            interrupter.stop(reason.as_deref());
            self.is_interrupted = true;
        }
        let values = all.into_iter().map(|(value, _)| value).collect();
        let parcels = parcels.into_iter().flatten().flatten().collect();
        Ok(((!self.is_interrupted).then_some(values), parcels))
    }

    /// Ranks whose batches differ in size would cut the data at different places, so they take even slices.
    pub fn check_sizes<B>(
        &mut self,
        dealer: &mut Dealer<B>,
        (epoch, whole): (usize, &mut Cursor<B>),
        interrupter: &Interrupter,
    ) -> Result<()> {
        let Some(loader) = whole.loader.filter(|_| dealer.way != Way::Own) else {
            return Ok(());
        };
        let sizes = self.poll(
            or_fail(dealer.batch_size(epoch, whole), interrupter),
            interrupter,
        )?;
        if let Some(sizes) = sizes.filter(|sizes| sizes.iter().any(|&size| size != sizes[0]))
            && loader.num_items() > 0
        {
            if self.is_first() {
                log::warn!(
                    "the ranks' batches have {sizes:?} items, so each takes one slice of the data, which must not be sorted"
                );
            }
            *dealer = Dealer::in_even_slices(loader, |slice| slice, self.optim.worker());
        }
        Ok(())
    }

    /// Until every rank is at its first batch, or is interrupted.
    pub fn catch_up<B>(&mut self, hand: &mut Hand<B>, interrupter: &Interrupter) -> Result<()> {
        while let Some(all) = self.poll(or_fail(hand.catch_up(), interrupter), interrupter)?
            && all.contains(&false)
        {}
        Ok(())
    }
}
