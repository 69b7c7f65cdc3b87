//! Checks that all ranks draw the same batches from Burn's loaders.
//!
//! Workers can give a whole pass in the same order by luck, since one that starts first may stay
//! ahead. So the check provokes a race, and reads the data in slices, at each of which they race anew.
//! It reads whole passes, so that a sampler's draws stay in step with the epochs.

use burn::train::{Interrupter, LearnerModel};

use super::data::{Deal, Loader, Passed, batches_of, slice_of};
use super::poll::or_fail;
use super::probe::{Fingerprint, Probe};
use super::rank::Rank;
use crate::Result;
use crate::comm::odd_one_out;

pub(super) const OWN_DATA: &str =
    "if each rank has data of its own, say so with `with_own_data(true)`";
pub(super) const LAUNCH_ON: &str = "build the loaders with `DistributedLoaderBuilder` in place of \
    `DataLoaderBuilder`, and call `launch_on(train, valid, |train, valid| SupervisedTraining::new(..))` \
    in place of `launch(training)`";

/// So many slices with several batches must agree.
const RACES: usize = 64;
/// So many batches are read between two polls.
const CHUNK: usize = 32;

/// The name of the loader's split, and what reads and stops its check.
type Check<'a, M> = (&'a str, &'a Probe<M>, &'a Interrupter);

/// Refuses ranks that have read different batches from Burn's loaders.
fn same_batches<T: PartialEq>(split: &str, read: &[T]) -> Result<()> {
    odd_one_out(
        read,
        |one| one,
        |_, _| {
            format!(
                "its {split} loader gives other batches, as with `num_workers`, other seeds, sizes or \
                 data, a sampler without a seed, or random items; {LAUNCH_ON}, or {OWN_DATA}"
            )
        },
    )
}

impl Deal {
    /// Ranks that share data must have come equally far in it.
    pub(super) fn check(&self, split: &str, passed: &[Passed]) -> Result<()> {
        let items = Vec::from_iter(passed.iter().map(|one| one.items));
        same_batches(split, if self.has_own_data { &[] } else { &items })
    }
}

impl Rank {
    /// Collective.
    pub fn check_loader<M: LearnerModel, B: 'static>(
        &mut self,
        loader: &Loader<B>,
        check: Check<M>,
    ) -> Result<()> {
        let (len, (split, probe, interrupter)) = (loader.num_items(), check);
        let has_slices = len > 0 && slice_of(loader, 0..1).is_some();
        // A sampler must make no other draws than these two, which the first pass then leaves out.
        let firsts = [(); 2].map(|()| has_slices.then(|| probe.item(loader, 0)).flatten());
        let honours_index = firsts[0].is_some() && firsts[0] == firsts[1];
        let raced = honours_index.then(|| probe.race(loader));
        if raced == Some(None) {
            self.refuse_loader(split, "`num_workers` gives them in no fixed order");
        }
        let Some(all) = self.poll((len, has_slices, firsts, raced), interrupter)? else {
            return Ok(());
        };
        same_batches(split, &all)?;
        if len == 0 {
            // A stream may never end, so only its start is compared.
            let mut start = || {
                self.compare(loader, 2 * CHUNK, check)
                    .map(|(_, first)| first)
            };
            if start()? != start()? && !self.is_interrupted {
                self.refuse_loader(split, "the stream does not start again in each pass");
            }
            return self.poll((), interrupter).map(drop);
        }
        let (mut races, mut drawn) = (0, 2);
        let mut slices = if has_slices { RACES.min(len) } else { 1 };
        while races < RACES && slices > 0 && !self.is_interrupted {
            let before = races;
            for number in 0..slices {
                let range = (number * len / slices).max(drawn)..(number + 1) * len / slices;
                if has_slices && range.is_empty() {
                    continue;
                }
                let slice = has_slices.then(|| slice_of(loader, range)).flatten();
                let (read, _) =
                    self.compare(slice.as_ref().unwrap_or(loader), usize::MAX, check)?;
                // A long loader without slices is read only once.
                races += if has_slices {
                    usize::from(read > 1)
                } else {
                    read / 2
                };
            }
            drawn = 0;
            if races - before <= slices / 2 {
                slices /= 2;
            }
        }
        Ok(())
    }

    /// Compares up to `most` batches of one pass by their sizes, and ever fewer of them by their
    /// fingerprints. Returns how many it has read, and the first fingerprint.
    fn compare<M: LearnerModel, B: 'static>(
        &mut self,
        loader: &Loader<B>,
        most: usize,
        (split, probe, interrupter): Check<M>,
    ) -> Result<(usize, Option<Fingerprint>)> {
        let (mut batches, mut read, mut first) = (batches_of(loader).take(most), 0_usize, None);
        while !self.is_interrupted {
            let (mut sizes, mut prints) = (Vec::new(), Vec::new());
            let chunk = batches.by_ref().take(CHUNK);
            for batch in chunk.map_while(|batch| or_fail(batch.map(Some), interrupter)) {
                sizes.push(batch.items);
                read += 1;
                if read.is_power_of_two() {
                    match probe.fingerprint(batch.input) {
                        Ok(print) => prints.push(print),
                        Err(why) => self.refuse_loader(split, why),
                    }
                }
            }
            let has_ended = sizes.len() < CHUNK;
            first = first.or(prints.first().cloned());
            same_batches(
                split,
                &self.poll((sizes, prints), interrupter)?.unwrap_or_default(),
            )?;
            if has_ended {
                break;
            }
        }
        Ok((read, first))
    }

    /// The next poll tells all ranks.
    fn refuse_loader(&mut self, split: &str, why: impl std::fmt::Display) {
        let message = format!(
            "nothing shows that all ranks draw the same {split} batches, as {why}; {LAUNCH_ON}, or {OWN_DATA}"
        );
        self.fault = Some(message.into());
    }
}
