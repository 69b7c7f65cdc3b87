//! Makes sure that the ranks have the same training, and that those who share data have the same data.

use burn::module::Module;
use burn::tensor::Device;
use burn::train::{InferenceStep, Interrupter, LearnerModel, TrainStep, TrainingComponents};

use super::data::{Deal, Indexed, Order, Pass, Source};
use super::loader_check::{LAUNCH_ON, OWN_DATA};
use super::output_gather::{OutputGather, Placement};
use super::poll::or_fail;
use super::probe::Probe;
use super::rank::Rank;
use crate::comm::{Call, odd_one_out};
use crate::{Error, Result};

pub(super) struct Gathers<M: LearnerModel> {
    pub train: OutputGather<<M as TrainStep>::Output>,
    pub valid: OutputGather<<M as InferenceStep>::Output>,
}

pub(super) fn device_of(model: &impl Module) -> Device {
    model.devices().into_iter().next().unwrap_or_default()
}

impl Rank {
    /// Collective. Compares the ranks' settings, and finds the way for their outputs to rank 0.
    pub fn agree<M: LearnerModel>(
        &self,
        model: &M,
        is_indexed: bool,
        parts: &TrainingComponents<M>,
    ) -> Result<Gathers<M>> {
        let (worker, device) = (self.optim.worker(), device_of(model).without_autodiff());
        let settings = format!(
            "`{}` with {} epochs, an accumulation of {}, `with_own_data({})`, `with_pacing({})` and \
             `with_epoch_restart({})`",
            if is_indexed { "launch_on" } else { "launch" },
            parts.num_epochs,
            parts.grad_accumulation.unwrap_or(1),
            self.has_own_data,
            self.pacer.is_some(),
            self.restarts_epoch,
        );
        let own = Ok((settings, format!("{device:?}")));
        let (all, membership) = worker.introduce(Call::Learner, own)?;
        let differ = |odd: &&String, usual: &&String| format!("it calls {odd}, not {usual}");
        odd_one_out(&all, |(settings, _)| settings, differ)?;
        if self.recovers && !is_indexed && !self.restarts_epoch && worker.size() > 1 {
            let reason = format!(
                "Burn's loaders cannot give the batches of a failed step again; {LAUNCH_ON}, or let \
                 the epoch start again with `with_epoch_restart(true)`"
            );
            return Err(Error::setting("`with_recovery`", reason));
        }
        let rank = worker.rank();
        let placement = Placement {
            job: membership.id,
            rank,
            is_with_rank_0: membership.processes[rank] == 0 && all[rank].1 == all[0].1,
            device,
        };
        let train = OutputGather::new(placement.clone(), self.packings.get(), true);
        let valid = OutputGather::new(placement, self.packings.get(), false);
        let own = train.and_then(|train| valid.map(|valid| Gathers { train, valid }));
        worker.all_ok(Call::Learner, own)
    }

    /// Collective. Returns the order of rank 0, if it is known. `saved` is that of a run that goes on.
    pub fn agree_on_data<M: LearnerModel, B: 'static>(
        &mut self,
        (split, source): (&str, &mut Source<B>),
        (model, saved): (&M, Option<Order>),
        interrupter: &Interrupter,
    ) -> Result<Option<Order>> {
        match source {
            Source::Indexed(source) => return self.agree_on_order(split, source, saved).map(Some),
            Source::Replayed(_) if self.has_own_data || self.optim.worker().size() == 1 => {}
            Source::Replayed(source) => {
                let probe = Probe::new(model, &self.packings);
                self.check_loader(&source.for_agreement, (split, &probe, interrupter))?;
            }
        }
        Ok(None)
    }

    fn agree_on_order<B>(
        &self,
        split: &str,
        source: &mut Indexed<B>,
        saved: Option<Order>,
    ) -> Result<Order> {
        let own = match source.checksums() {
            Ok(Some(checksums)) => Ok((source.order.seeded_like(saved), checksums)),
            Ok(None) => Err(Error::setting(
                "dataset",
                format!(
                    "one index of the {split} dataset gives different items; give a `SamplerDataset`'s \
                     options to the builder's `sampler` and its inner dataset to `build`, or for random \
                     augmentation call the builder's `random_items(true)`"
                ),
            )),
            Err(cause) => Err(self.failure(cause)),
        };
        let all = self.optim.worker().all_gather(Call::Learner, own)?;
        let first = all[0].0;
        if self.has_own_data {
            let is_same =
                |(order, checksums): &(Order, _)| order.len == first.len && *checksums == all[0].1;
            // The same validation data on every rank gives the same means.
            if split == "training"
                && all.len() > 1
                && !all[0].1.is_empty()
                && all.iter().all(is_same)
            {
                let reason = "every rank has the same training items, so under `with_own_data` an epoch would use each \
                              once for each rank; build that loader over `worker.share(dataset).without_padding()`, \
                              or if only their `Debug` text is the same, call the builder's `random_items(true)`";
                return Err(Error::setting("dataset", reason));
            }
            source.order = source.order.seeded_like(Some(first));
            return Ok(first);
        }
        let counts = |(order, _): &(Order, _)| (order.len, order.items());
        odd_one_out(&all, counts, |odd, usual| {
            let (odd, usual) = if odd.0 == usual.0 {
                (odd.1, usual.1)
            } else {
                (odd.0, usual.0)
            };
            format!("its {split} data has {odd} items, not {usual}; {OWN_DATA}")
        })?;
        odd_one_out(
            &all,
            |(_, checksums)| checksums,
            |_, _| {
                format!(
                    "its {split} dataset has other items; {OWN_DATA}, or if only their `Debug` text \
                     differs, call the builder's `random_items(true)`"
                )
            },
        )?;
        source.order = first;
        Ok(first)
    }

    /// Collective. Shares out an epoch, unless the training is interrupted.
    pub fn deal<B>(
        &mut self,
        pass: &mut dyn Pass<B>,
        interrupter: &Interrupter,
    ) -> Result<Option<Deal>> {
        let shards = self.poll(or_fail(pass.shard(), interrupter), interrupter)?;
        let has_own_data = self.has_own_data;
        Ok(shards.map(|shards| Deal {
            shards,
            has_own_data,
        }))
    }
}
