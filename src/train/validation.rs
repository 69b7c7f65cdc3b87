//! One rank's share of a validation.

use burn::train::{
    EventProcessorTraining, InferenceStep, LearnerEvent, LearnerModel, TrainingComponents,
    ValidLoader,
};

use super::course::Course;
use super::cursor::Cursor;
use super::dealer::{Dealer, Hand};
use super::fit::Rank;
use super::poll::{Reporter, or_fail};
use crate::Result;

/// Whether the ranks share the work, and its dealer.
type Validation<M> = Option<(bool, Dealer<<M as InferenceStep>::Input>)>;

impl Rank {
    pub fn validate<M: LearnerModel>(
        &mut self,
        model: &M,
        epoch: usize,
        (course, validation, loader): (&mut Course<M>, &mut Validation<M>, &ValidLoader<M>),
        parts: &mut TrainingComponents<M>,
    ) -> Result<()> {
        // Outputs that are too large for training would take longer to send than to make.
        let too_large =
            (course.train_post.obstacle.clone()).filter(|_| course.train_post.has_met_limit);
        let own = course.valid_post.obstacle.clone().or(too_large);
        let Some(obstacles) = self.poll(own, &parts.interrupter)? else {
            return Ok(());
        };
        self.warn_of_metrics(obstacles.iter());
        let (share, mut cursor) = (
            obstacles.iter().all(Option::is_none),
            Cursor::new(Some(loader)),
        );
        let (_, dealer) = match validation {
            Some(known) if known.0 == share => known,
            _ => {
                let worker = self.optim.worker();
                let dealer = match course.valid_way.filter(|_| share) {
                    Some(way) => {
                        let mut dealer = Dealer::new(loader, way, worker);
                        self.check_sizes(&mut dealer, (epoch, &mut cursor), &parts.interrupter)?;
                        dealer
                    }
                    None => Dealer::of_slice(self.is_first().then(|| loader.clone()), worker),
                };
                validation.insert((share, dealer))
            }
        };
        dealer.deal(epoch, &mut cursor, |hand| {
            self.score(&model.valid(), epoch, (course, hand), parts)
        })
    }

    /// The ranks poll after each batch, so one that has none meets no deadline.
    fn score<M: LearnerModel>(
        &mut self,
        model: &M,
        epoch: usize,
        (course, mut hand): (&mut Course<M>, Hand<<M as InferenceStep>::Input>),
        parts: &mut TrainingComponents<M>,
    ) -> Result<()> {
        let (interrupter, processor) = (&parts.interrupter, &mut parts.event_processor);
        self.catch_up(&mut hand, interrupter)?;

        let process = |event| interrupter.fail_on_error(processor.process_valid(event));
        let mut reporter = Reporter::start(self.is_first(), (epoch, course.valid_items), process);
        loop {
            let batches = or_fail(hand.take(1), interrupter);
            let post = (&mut course.valid_post, &mut reporter);
            match self.poll_and_report(batches.len(), post, interrupter)? {
                None => return Ok(()),
                Some(all) if all.iter().all(|&count| count == 0) => break,
                Some(_) => {}
            }
            let outputs = batches
                .into_iter()
                .map(|batch| (InferenceStep::step(model, batch.input), batch.items));
            if let Err(cause) = course.valid_post.send(outputs.collect(), None) {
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
