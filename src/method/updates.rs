//! Compressed updates: each rank steps its own optimizer, and the ranks average how far they went.

use burn::tensor::Tensor;

use super::local::{self, Nesterov};
use super::round::Round;
use super::{Algorithm, Context, Replica, Standing, State, Stepped};
use crate::collective::{Contribution, Policy, Reducer, Share, Summation};
use crate::comm::Call;
use crate::model::edits::Edit;
use crate::model::{Flat, Parameter, are_present};
use crate::{Result, Worker};

pub(crate) struct Updates {
    local_steps: u64,
    outer: Nesterov,
    round: Round,
    /// The replica's checksum at the start of the round, when a check is due.
    checksum: Option<u64>,
}

impl Updates {
    pub fn new(local_steps: u64, outer: Nesterov) -> Self {
        Self {
            local_steps,
            outer,
            round: Round::default(),
            checksum: None,
        }
    }

    /// Adds to `own` what the round has gathered before it.
    fn complete(&mut self, mut own: Contribution, context: &Context) -> Result<Contribution> {
        self.round.adopt(context)?;
        if self.round.age == 0 {
            self.checksum = own.checksum;
        }
        let local = &self.round.local;
        // All parameters are exchanged together, so they have the same tally of samples.
        own.earlier_samples = local
            .tallies
            .first()
            .map_or(0, |tally| tally.samples as usize);
        (own.checksum, own.moved) = (self.checksum, self.round.moving());
        own.replacements = self
            .round
            .replacements(&vec![true; own.moved.len()], Flat::new());
        Ok(own)
    }

    /// How far each parameter has moved on this rank.
    fn updates(&self, replica: &dyn Replica) -> Result<Flat> {
        let update =
            |(now, anchor): (Option<Tensor<1>>, &Option<Tensor<1>>)| Some(now? - anchor.clone()?);
        let anchors = &self.round.local.anchors;
        Ok(replica
            .read(&are_present(anchors))?
            .into_iter()
            .zip(anchors)
            .map(update)
            .collect())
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

        summation.dense_exchanges = self.round.age;
        let edited = self.round.edited(&vec![true; parameters.len()]);
        let values = self
            .updates(replica)
            .and_then(|updates| Ok((updates, replica.read(&edited)?)));
        summation.set_late_values(values, parameters, reducer.policy());
        let Some(means) = context.try_sum(summation)? else {
            // Some rank's weights have overflowed, so all go back to where they last agreed.
            return self.round.close(replica);
        };
        context.check.note(parameters, &means);
        let is_replaced = |index| context.reducer.replaced().contains(&index);
        local::forget_zeros(&means, is_replaced, context);
        let shared = (!is_there).then(|| self.round.shared(replica, &are_present(&means)));
        self.round.forget();
        let Some(shared) = worker.abort_on_error(shared.transpose())? else {
            return Ok(());
        };
        let mut weights = Flat::new();
        for ((shared, mean), velocity) in shared
            .into_iter()
            .zip(means)
            .zip(&mut self.round.velocities)
        {
            if is_replaced(weights.len()) {
                *velocity = None;
                weights.push(mean);
                continue;
            }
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
        let own = own.and_then(|own| self.complete(own, context));
        context.reducer.note_local_skip(None);
        if !self.ends_round(context.reducer.policy()) {
            let mut own = local::leave_on_fault(own, context)?;
            local::screen(&mut own, context);
            let stepped = self.round.step(replica, own.values, own.share.weight());
            return context
                .worker
                .abort_on_error(stepped)
                .map(|()| Stepped::Taken(None));
        }
        let samples = own.as_ref().map_or(1, |own| own.share.weight());
        let Some(mut summation) = context.agree(Call::Step, own)? else {
            return Ok(Stepped::Skipped);
        };
        // If the exchange fails, everything goes back to before this step.
        replica.keep_copy();
        replica.keep_inner();
        let before = self.round.without_velocities();
        let stepped = self
            .round
            .step(replica, std::mem::take(&mut summation.values), samples);
        let ended = (context.worker.abort_on_error(stepped))
            .and_then(|()| self.end_round(replica, summation, context));
        ended.inspect_err(|_| self.round.go_back_to(before))?;
        Ok(Stepped::Taken(None))
    }

    fn standing(&self) -> Standing {
        Standing {
            has_moments: self.outer.momentum > 0.0,
            is_behind: false,
            moved: self.round.moved(),
        }
    }

    fn local_steps(&self, policy: &Policy) -> u64 {
        policy.steps_in_round(self.local_steps)
    }

    fn ends_round(&self, policy: &Policy) -> bool {
        self.round.age + 1 >= self.local_steps(policy)
    }

    fn note_edits(&mut self, edits: Vec<Edit>, _: &mut Reducer, _: &Worker) -> Result<()> {
        self.round.note_edits(edits);
        Ok(())
    }

    fn take_delayed(&mut self) -> Option<Flat> {
        self.round.take_owed()
    }

    fn anchors(&mut self) -> &mut [Option<Tensor<1>>] {
        &mut self.round.local.anchors
    }

    fn forget_local_steps(&mut self) {
        self.round.forget();
    }

    fn converge(&mut self, replica: &mut dyn Replica, context: &mut Context) -> Result<()> {
        if self.round.age == 0 {
            return Ok(());
        }
        // With no new step, the round's samples are all that counts.
        let own = self
            .complete(Contribution::default(), context)
            .map(|mut own| {
                own.needs_no_samples = self
                    .round
                    .local
                    .tallies
                    .iter()
                    .any(|tally| tally.has_inherited);
                own.share = Share::Samples(std::mem::take(&mut own.earlier_samples));
                own
            });
        replica.keep_copy();
        match context.agree(Call::Update, own)? {
            Some(summation) => self.end_round(replica, summation, context),
            None => self.round.close(replica),
        }
    }

    fn save(&self, parameters: &[Parameter]) -> State {
        self.round.save(parameters)
    }

    fn load(&mut self, state: State, parameters: &[Parameter]) {
        (self.round, self.checksum) = (Round::load(state, parameters), None);
    }
}
