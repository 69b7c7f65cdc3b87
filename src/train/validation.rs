//! One rank's share of a validation.

use burn::train::{
    EventProcessorTraining, InferenceStep, LearnerEvent, LearnerModel, TrainingComponents,
};

use super::data::Source;
use super::output_gather::OutputGather;
use super::poll::{Reporter, or_fail};
use super::rank::Rank;
use crate::Result;

impl Rank {
    /// The ranks poll after each batch, so that a rank with no batches does not wait past its deadline.
    pub fn validate<M: LearnerModel>(
        &mut self,
        model: &M,
        epoch: usize,
        source: &Source<<M as InferenceStep>::Input>,
        gather: &mut OutputGather<<M as InferenceStep>::Output>,
        parts: &mut TrainingComponents<M>,
    ) -> Result<()> {
        let (interrupter, processor) = (&parts.interrupter, &mut parts.event_processor);
        let (model, mut pass) = (model.valid(), source.pass(epoch));
        let Some(deal) = self.deal(&mut *pass, interrupter)? else {
            return Ok(());
        };
        pass.start(&deal, self.optim.worker().rank(), 0);

        let process = |event| interrupter.fail_on_error(processor.process_valid(event));
        let mut reporter = Reporter::start(self.is_first(), (epoch, deal.items()), process);
        loop {
            let batch = or_fail(pass.next(), interrupter);
            let own = (batch.is_some(), pass.passed());
            let Some(all) = self.poll_and_report(own, (gather, &mut reporter), interrupter)? else {
                return Ok(());
            };
            let (have_batches, passed): (Vec<_>, Vec<_>) = all.into_iter().unzip();
            deal.check("validation", &passed)?;
            if !have_batches.contains(&true) {
                break;
            }
            let output = batch.map(|batch| (InferenceStep::step(&model, batch.input), batch.items));
            if let Err(cause) = gather.send(Vec::from_iter(output), None) {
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
