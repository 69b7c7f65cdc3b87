//! Finds where an epoch goes on after a stop or a lost rank, and refuses if that would repeat or miss items.

use burn::data::dataset::DatasetError;
use burn::train::{Interrupter, LearnerModel};

use super::data::{Batch, Deal, Loader, Order, Replayed, Source, batches_of, slice_of};
use super::loader_check::LAUNCH_ON;
use super::probe::{Fingerprint, Probe};
use super::rank::Rank;
use crate::{BoxError, Error, Result};

/// So many batches stand for a loader.
const SAMPLES: usize = 32;

/// The fingerprints of the first batches of slices from all over the data. Workers race anew at each of those.
fn sample<M: LearnerModel, B: 'static>(
    (loader, batch_size): (&Loader<B>, usize),
    probe: &Probe<M>,
) -> Result<Vec<Fingerprint>, BoxError> {
    let (len, width) = (loader.num_items(), loader.num_items().min(2 * batch_size));
    let starts = (0..SAMPLES).map(|number| number * (len - width) / (SAMPLES - 1));
    let slice = |start| (width > 0).then(|| slice_of(loader, start..start + width))?;
    let print = |batch: Result<Batch<B>, DatasetError>| probe.fingerprint(batch?.input);
    match starts.map(slice).collect::<Option<Vec<_>>>() {
        Some(slices) => {
            let firsts = slices
                .into_iter()
                .filter_map(|slice| batches_of(&slice).next().map(print));
            let raced = (batch_size == 1).then(|| probe.race(loader)).flatten();
            firsts.chain(raced.into_iter().flatten().map(Ok)).collect()
        }
        None => batches_of(loader).take(SAMPLES).map(print).collect(),
    }
}

/// Whether an index gives the same item twice. A sampler's place in its draws is lost with its process.
fn honours_index<M: LearnerModel, B: 'static>(loader: &Loader<B>, probe: &Probe<M>) -> bool {
    let len = loader.num_items();
    let mut indices = (0..16).map(|number| number * len.saturating_sub(1) / 15);
    len == 0 || indices.all(|index| probe.item(loader, index) == probe.item(loader, index))
}

impl Rank {
    /// This rank's fingerprints. They are taken only once, since that moves the loader's generator on.
    fn own_fingerprints<M: LearnerModel, B: 'static>(
        &mut self,
        (source, deal): (&Replayed<B>, &Deal),
        model: &M,
    ) -> Result<Vec<Fingerprint>, String> {
        let own = deal.shards.get(self.optim.worker().rank());
        let batch_size = own.map_or(0, |shard| shard.batch_size);
        let take = || {
            sample(
                (&source.for_resume, batch_size),
                &Probe::new(model, &self.packings),
            )
        };
        let taken =
            (self.fingerprints).get_or_insert_with(|| take().map_err(|why| why.to_string()));
        taken.clone()
    }

    /// Notes what a later run needs to check that Burn's loader gives it the same batches.
    pub fn note_fingerprints<M: LearnerModel, B: 'static>(
        &mut self,
        source: &Source<B>,
        model: &M,
    ) {
        if let Source::Replayed(source) = source
            && self.position.done.place > 0
            && !self.restarts_epoch
            && let Ok(own) =
                self.own_fingerprints((source, &self.position.done.deal.clone()), model)
        {
            self.position.done.fingerprints = vec![(self.optim.worker().rank(), own)];
        }
    }

    /// Why this rank cannot go on from the saved place, if it cannot.
    fn obstacle<M: LearnerModel, B: 'static>(
        &mut self,
        (deal, order): (&Deal, Option<Order>),
        source: &Source<B>,
        model: &M,
    ) -> Option<String> {
        let done = self.position.done.clone();
        if (deal.has_own_data || done.deal.has_own_data) && *deal != done.deal {
            return Some("it was of other ranks, own data or batch sizes".into());
        }
        if (deal.items(), order) != (done.deal.items(), self.position.order) {
            return Some("it had another loader, length or seed".into());
        }
        let Source::Replayed(source) = source else {
            return None;
        };
        if (1..=done.place).contains(&deal.end()) {
            return None;
        }
        let size = deal.shards[0].batch_size;
        if self.restarts_epoch || !deal.has_own_data && !done.place.is_multiple_of(size) {
            return Some("no batch of this size starts there".into());
        }
        let unknown = |why: &str| Some(format!("{why}; to resume anywhere, {LAUNCH_ON}"));
        let own = match self.own_fingerprints((source, deal), model) {
            Ok(own) => own,
            Err(why) => return unknown(&format!("its batches cannot be compared, as {why}")),
        };
        // Ranks that shared the loader have shown that its order is fixed, whatever the batch size.
        let is_shown = !deal.has_own_data && deal.shards.len().max(done.deal.shards.len()) > 1;
        let has_other_size = done
            .deal
            .shards
            .first()
            .is_some_and(|old| old.batch_size != size);
        let rank = self.optim.worker().rank();
        let mut saved = done
            .fingerprints
            .iter()
            .filter(|one| one.0 == rank || !deal.has_own_data);
        let is_same = !done.fingerprints.is_empty() && saved.all(|one| one.1 == own);
        let probe = Probe::new(model, &self.packings);
        if (is_same || is_shown && has_other_size)
            && honours_index(&source.for_agreement, &probe)
            && probe.race(&source.for_agreement).is_some()
        {
            return None;
        }
        unknown(
            "the loader gives other batches now, as with `num_workers`, a sampler or random items",
        )
    }

    /// Collective. The place at which the epoch goes on, unless the training is interrupted.
    pub fn first_place<M: LearnerModel, B: 'static>(
        &mut self,
        (deal, order): (&Deal, Option<Order>),
        (source, model): (&Source<B>, &M),
        interrupter: &Interrupter,
    ) -> Result<Option<usize>> {
        let (place, saved) = (self.position.done.place, &self.position.done.deal);
        if place == 0 {
            let place = self.position.older_place(deal);
            if place == Some(0) && !self.restarts_epoch {
                return Err(self.refusal("a checkpoint of version 2 does not say which are done"));
            }
            return Ok(Some(place.unwrap_or(0)));
        }
        if self.has_recovered && deal.has_own_data && order.is_some() {
            // Each rank is as far in its own data as it was.
            return Ok(Some(place / saved.joined() * deal.joined()));
        }
        let own = self.obstacle((deal, order), source, model);
        let Some(all) = self.poll(own, interrupter)? else {
            return Ok(None);
        };
        match all.into_iter().flatten().next() {
            None => Ok(Some(place)),
            Some(_) if self.restarts_epoch => Ok(Some(0)),
            Some(why) => Err(self.refusal(&why)),
        }
    }

    fn refusal(&self, why: &str) -> Error {
        let reason = format!(
            "the rest of epoch {} would repeat or miss items, since {why}; let that epoch start again \
             with `with_epoch_restart(true)`",
            self.position.epochs + 1
        );
        Error::setting("resume", reason)
    }
}
