//! Compressed updates: each rank steps its own optimizer, and the ranks average how far they went.

use burn::tensor::Tensor;

use super::algorithm::Arrays;
use super::local::{self, Nesterov};
use super::{Algorithm, Context, LocalState, Replica, Standing, State, Stepped, Tally};
use crate::Result;
use crate::collective::{Contribution, Policy, Share, Summation};
use crate::comm::{Call, Description};
use crate::model::{Flat, Parameter, are_present, parameters};

pub(crate) struct Updates {
    local_steps: u64,
    outer: Nesterov,
    velocity: Arrays<1>,
    round: Round,
}

/// The steps since the last exchange.
#[derive(Clone, Default)]
struct Round {
    /// Every rank has the same count, since a skip on one counts too.
    steps: u64,
    /// This rank's weight in the mean: its samples, or else the steps that it did not skip.
    samples: usize,
    model: Description,
    /// Where each parameter that this rank has stepped was at the start.
    anchors: Flat,
    /// The replica's checksum at the start, when a check is due.
    checksum: Option<u64>,
}

impl Round {
    fn moved(&self) -> Vec<bool> {
        are_present(&self.anchors)
    }

    /// Adds to `own` what the round has gathered before it.
    fn complete(
        &mut self,
        mut own: Contribution,
        parameters: &[Parameter],
    ) -> Result<Contribution> {
        let model = parameters::describe(parameters);
        if self.steps == 0 {
            (self.model, self.checksum) = (model, own.checksum);
            self.anchors = vec![None; parameters.len()];
        } else if model != self.model {
            return Err(local::changed_between_exchanges(&model, &self.model));
        }
        (own.checksum, own.earlier_samples, own.moved) =
            (self.checksum, self.samples, self.moved());
        Ok(own)
    }

    /// Steps the inner optimizer, and anchors the weights that move for the first time.
    fn step(
        &mut self,
        replica: &mut dyn Replica,
        gradients: Flat,
        share: Share,
        context: &Context,
    ) -> Result<()> {
        let is_new =
            |(anchor, gradient): (&Option<_>, &Option<_>)| anchor.is_none() && gradient.is_some();
        let new: Vec<bool> = self.anchors.iter().zip(&gradients).map(is_new).collect();
        let weights = context.worker.abort_on_error(replica.read(&new))?;
        replica.step_inner(gradients)?;
        for (anchor, weights) in self.anchors.iter_mut().zip(weights) {
            *anchor = anchor.take().or(weights);
        }
        self.steps += 1;
        self.samples += local::samples_in(share);
        Ok(())
    }

    /// How far each parameter has moved on this rank.
    fn updates(&self, replica: &dyn Replica) -> Result<Flat> {
        let update =
            |(now, anchor): (Option<Tensor<1>>, &Option<Tensor<1>>)| Some(now? - anchor.clone()?);
        let weights = replica.read(&self.moved())?.into_iter();
        Ok(weights.zip(&self.anchors).map(update).collect())
    }
}

impl Updates {
    pub fn new(local_steps: u64, outer: Nesterov) -> Self {
        Self {
            local_steps,
            outer,
            velocity: Arrays::named([Nesterov::VELOCITY]),
            round: Round::default(),
        }
    }

    /// Exchanges the updates, and moves every replica from the anchors by their mean.
    fn end_round(
        &mut self,
        replica: &mut dyn Replica,
        mut summation: Summation,
        context: &mut Context,
    ) -> Result<()> {
        let (parameters, worker, reducer) = (context.parameters, context.worker, &*context.reducer);
        let outer = self.outer.under(reducer.policy());
        // The sum of a lone worker's anchor and update would differ from its weights by rounding.
        let is_there =
            worker.size() == 1 && outer == Nesterov::PLAIN && reducer.store().norm(worker)? == 0.0;

        summation.dense_exchanges = self.round.steps;
        summation.set_late_values(self.round.updates(replica), parameters, reducer.policy());
        let means = context.try_sum(summation)?;
        let anchors = std::mem::take(&mut self.round).anchors;
        let Some(means) = means else {
            // Some rank's weights have overflowed, so all go back to where they last agreed.
            return replica.write(anchors);
        };
        context.check.note(parameters, &means);
        if is_there {
            return Ok(());
        }
        let shared =
            worker.abort_on_error(local::shared(&anchors, replica, &are_present(&means)))?;
        let [velocities] = &mut self.velocity.of(parameters).flats;

        let mut weights = Flat::new();
        for ((shared, mean), velocity) in shared.into_iter().zip(means).zip(velocities) {
            let moved = |(anchor, mean)| anchor + outer.step(mean, velocity);
            weights.push(shared.zip(mean).map(moved));
        }
        replica.write(weights)
    }
}

impl Algorithm for Updates {
    fn mean(&mut self, _: Result<Contribution>, _: &mut Context) -> Result<Stepped> {
        Err(local::no_mean())
    }

    fn step(
        &mut self,
        replica: &mut dyn Replica,
        own: Result<Contribution>,
        context: &mut Context,
    ) -> Result<Stepped> {
        let own = own.and_then(|own| self.round.complete(own, context.parameters));
        context.reducer.note_local_skip(None);
        if self.round.steps + 1 < self.local_steps(context.reducer.policy()) {
            let mut own = local::leave_on_fault(own, context)?;
            local::screen(&mut own, context);
            self.round.step(replica, own.values, own.share, context)?;
        } else {
            let share = own.as_ref().map_or(Share::Equal, |own| own.share);
            let Some(mut summation) = context.agree(Call::Step, own)? else {
                return Ok(Stepped::Skipped);
            };
            // If the exchange fails, the model and the round go back to before this step.
            replica.keep_copy();
            let (before, gradients) = (self.round.clone(), std::mem::take(&mut summation.values));
            let stepped = self.round.step(replica, gradients, share, context);
            let ended = stepped.and_then(|()| self.end_round(replica, summation, context));
            ended.inspect_err(|_| self.round = before)?;
        }
        Ok(Stepped::Taken(None))
    }

    fn standing(&self) -> Standing {
        Standing {
            has_moments: self.outer.momentum > 0.0,
            is_behind: false,
            moved: (self.round.steps > 0).then(|| self.round.moved()),
        }
    }

    fn local_steps(&self, policy: &Policy) -> u64 {
        policy.steps_in_round(self.local_steps)
    }

    fn anchors(&mut self) -> &mut [Option<Tensor<1>>] {
        &mut self.round.anchors
    }

    fn forget_local_steps(&mut self) {
        self.round = Round::default();
    }

    fn converge(&mut self, replica: &mut dyn Replica, context: &mut Context) -> Result<()> {
        if self.round.steps == 0 {
            return Ok(());
        }
        // With no new step, the round's samples are all that counts.
        let own = self
            .round
            .complete(Contribution::default(), context.parameters)
            .map(|mut own| {
                own.share = Share::Samples(std::mem::take(&mut own.earlier_samples));
                own
            });
        replica.keep_copy();
        match context.agree(Call::Update, own)? {
            Some(summation) => self.end_round(replica, summation, context),
            None => replica.write(std::mem::take(&mut self.round).anchors),
        }
    }

    fn save(&self, parameters: &[Parameter]) -> State {
        let Round {
            steps,
            samples,
            anchors,
            ..
        } = &self.round;
        let tally = |anchor: &Option<_>| Tally {
            steps: *steps,
            samples: *samples as u64,
            has_moved: anchor.is_some(),
        };
        let local = || LocalState {
            anchors: anchors.clone(),
            tallies: anchors.iter().map(tally).collect(),
            ..LocalState::none(anchors.len())
        };
        State {
            age: *steps,
            local: (*steps > 0).then(local),
            ..self.velocity.save(parameters)
        }
    }

    fn load(&mut self, mut state: State, parameters: &[Parameter]) {
        let resume = |local: LocalState| Round {
            steps: state.age,
            samples: local
                .tallies
                .first()
                .map_or(0, |tally| tally.samples as usize),
            model: parameters::describe(parameters),
            anchors: local.anchors,
            checksum: None,
        };
        self.round = state.local.take().map(resume).unwrap_or_default();
        self.velocity.of(parameters).load(state);
    }
}
