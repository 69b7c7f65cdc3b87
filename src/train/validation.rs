//! One rank's share of a validation.

use burn::train::{
    EventProcessorTraining, InferenceStep, LearnerEvent, LearnerModel, TrainingComponents,
    ValidLoader,
};

use super::cursor::Cursor;
use super::data_plan::DataPlan;
use super::poll::{Reporter, or_fail};
use super::rank::Rank;
use super::sharder::{EpochShard, Sharder};
use crate::Result;

/// Whether the ranks share the validation, and the sharder for that.
type Validation<M> = Option<(bool, Sharder<<M as InferenceStep>::Input>)>;

impl Rank {
    pub fn validate<M: LearnerModel>(
        &mut self,
        model: &M,
        epoch: usize,
        (plan, validation, loader): (&mut DataPlan<M>, &mut Validation<M>, &ValidLoader<M>),
        parts: &mut TrainingComponents<M>,
    ) -> Result<()> {
        // Outputs that are too large for training would take longer to send than to make.
        let too_large =
            (plan.train_gather.unsent_reason.clone()).filter(|_| plan.train_gather.has_met_limit);
        let own = plan.valid_gather.unsent_reason.clone().or(too_large);
        let Some(unsent_reasons) = self.poll(own, &parts.interrupter)? else {
            return Ok(());
        };
        self.warn_of_metrics(unsent_reasons.iter());
        let (share, mut cursor) = (
            unsent_reasons.iter().all(Option::is_none),
            Cursor::new(Some(loader)),
        );
        let (_, sharder) = match validation {
            Some(known) if known.0 == share => known,
            _ => {
                let worker = self.optim.worker();
                let sharder = match plan.valid_sharding.filter(|_| share) {
                    Some(sharding) => {
                        let mut sharder = Sharder::new(loader, sharding, worker);
                        self.check_sizes(&mut sharder, (epoch, &mut cursor), &parts.interrupter)?;
                        sharder
                    }
                    None => Sharder::of_slice(self.is_first().then(|| loader.clone()), worker),
                };
                validation.insert((share, sharder))
            }
        };
        sharder.with_shard(epoch, &mut cursor, |shard| {
            self.score(&model.valid(), epoch, (plan, shard), parts)
        })
    }

    /// The ranks poll after each batch, so that a rank with no batches does not wait past its deadline.
    fn score<M: LearnerModel>(
        &mut self,
        model: &M,
        epoch: usize,
        (plan, mut shard): (&mut DataPlan<M>, EpochShard<<M as InferenceStep>::Input>),
        parts: &mut TrainingComponents<M>,
    ) -> Result<()> {
        let (interrupter, processor) = (&parts.interrupter, &mut parts.event_processor);
        self.catch_up(&mut shard, interrupter)?;

        let process = |event| interrupter.fail_on_error(processor.process_valid(event));
        let mut reporter = Reporter::start(self.is_first(), (epoch, plan.valid_items), process);
        loop {
            let batches = or_fail(shard.take(1), interrupter);
            let gather = (&mut plan.valid_gather, &mut reporter);
            match self.poll_and_report(batches.len(), gather, interrupter)? {
                None => return Ok(()),
                Some(all) if all.iter().all(|&count| count == 0) => break,
                Some(_) => {}
            }
            let outputs = batches
                .into_iter()
                .map(|batch| (InferenceStep::step(model, batch.input), batch.items));
            if let Err(cause) = plan.valid_gather.send(outputs.collect(), None) {
                self.fault = Some(cause);
            }
        }
        reporter.tell(LearnerEvent::EndSplit(epoch));
        drop(reporter);
        if self.is_first() {
            interrupter.fail_on_error(processor.process_train(LearnerEvent::EndEpoch(epoch)));
            interrupter.fail_on_error(processor.flush());
        }
        self.poll((), interrupter).map(drop)
    }
}
