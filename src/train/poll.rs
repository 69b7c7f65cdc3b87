//! How the ranks keep in step between two exchanges of gradients, and how rank 0 reports.

use std::time::Instant;

use burn::data::dataloader::Progress;
use burn::data::dataset::DatasetError;
use burn::train::{Interrupter, ItemLazy, LearnerEvent, TrainingItem};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::output_gather::{BatchOutput, OutputGather, PackedOutput};
use super::rank::Rank;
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
    progress: Progress,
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

    pub fn deliver(&mut self, outputs: Vec<BatchOutput<T>>) {
        for one in outputs {
            self.iteration += 1;
            self.add_items(one.items);
            let (progress, iteration) = (self.progress.clone(), Some(self.iteration));
            let item = TrainingItem::new(one.output, progress, iteration, one.rate);
            self.tell(LearnerEvent::ProcessedItem(item));
        }
    }

    pub fn add_items(&mut self, items: usize) {
        let progress = &mut self.progress;
        progress.items_processed = progress.items_processed.saturating_add(items);
        if progress.items_total > 0 {
            progress.items_processed = progress.items_processed.min(progress.items_total);
        }
    }
}

impl Rank {
    /// Gathers a value from every rank. Once any rank is interrupted, it interrupts all and returns `None`.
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
        (gather, reporter): (&mut OutputGather<T>, &mut Reporter<T>),
        interrupter: &Interrupter,
    ) -> Result<Option<Vec<V>>> {
        let (all, packed) = self.poll_with(own, gather.take_packed(), interrupter)?;
        match gather.receive(packed) {
            Ok(outputs) => reporter.deliver(outputs),
            Err(cause) => self.fault = Some(cause),
        }
        Ok(all)
    }

    fn poll_with<V: Serialize + DeserializeOwned>(
        &mut self,
        own: V,
        packed: Vec<PackedOutput>,
        interrupter: &Interrupter,
    ) -> Result<(Option<Vec<V>>, Vec<PackedOutput>)> {
        let own = match self.fault.take().or(interrupter.error().map(Into::into)) {
            Some(cause) => Err(self.failure(cause)),
            None => Ok((own, interrupter.interruption().map(|stop| stop.reason))),
        };
        let start = Instant::now();
        let (all, packed) =
            self.optim
                .worker()
                .all_gather_with_extra(Call::Learner, own, packed)?;
        self.polling += start.elapsed();
        if let Some(reason) = all.iter().find_map(|(_, stop)| stop.as_ref()) {
            interrupter.stop(reason.as_deref());
            self.is_interrupted = true;
        }
        let values = all.into_iter().map(|(value, _)| value).collect();
        let packed = packed.into_iter().flatten().flatten().collect();
        Ok(((!self.is_interrupted).then_some(values), packed))
    }
}
