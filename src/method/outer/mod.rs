//! Streaming DiLoCo: each rank steps its own optimizer, and the fragments of the model take turns
//! at an exchange in the background.
//!
//! A fragment lands after a fixed number of steps, however early its mean has come. So the link's
//! speed changes how long a step waits, and never what it computes.

mod fragments;
mod schedule;

use burn::tensor::Tensor;

use self::fragments::Receipt;
pub(crate) use self::schedule::FragmentSchedule;
use super::local::{self, Nesterov};
use super::round::Round;
use super::{Algorithm, Context, Replica, Standing, State, Stepped};
use crate::collective::{
    Contribution, Outcome, PendingSum, Policy, Proposal, Reducer, Share, Start,
};
use crate::comm::Call;
use crate::model::edits::Edit;
use crate::model::{Flat, Parameter, are_present};
use crate::{Error, Result, Worker};

pub(crate) struct Outer {
    schedule: FragmentSchedule,
    outer: Nesterov,
    round: Round,
    /// The exchange under way, and how to take it back.
    pending: Option<(PendingSum, Receipt)>,
    /// This rank's steps in a row, up to the last, whose gradients were not finite.
    non_finite_run: u64,
}

/// What a step has brought for the ranks to compare, if it has an exchange.
#[derive(Default)]
struct Checks {
    rates: Vec<u64>,
    undeclared: Vec<(String, u64)>,
}

impl Outer {
    /// This momentum doubles a steady update. On `char_lm`, more did worse with 4 ranks and with 16.
    pub const USUAL_MOMENTUM: f64 = 0.5;

    pub fn new(schedule: FragmentSchedule, outer: Nesterov) -> Self {
        Self {
            schedule,
            outer,
            round: Round::default(),
            pending: None,
            non_finite_run: 0,
        }
    }

    /// If `work` fails, the caller gets back the model as it is now, and the round fits that.
    fn atomically(
        &mut self,
        replica: &mut dyn Replica,
        work: impl FnOnce(&mut Self, &mut dyn Replica) -> Result<()>,
    ) -> Result<()> {
        replica.keep_copy();
        let before = self.round.clone();
        work(self, replica).inspect_err(|_| self.round = before)
    }

    fn step_locally(
        &mut self,
        replica: &mut dyn Replica,
        mut own: Contribution,
        context: &mut Context,
    ) -> Result<()> {
        context.reducer.note_local_skip(None);
        if let Some(index) = local::screen(&mut own, context) {
            self.non_finite_run += 1;
            if self.non_finite_run > context.reducer.policy().max_skipped_steps {
                return Err(Error::Diverged {
                    steps: self.non_finite_run,
                    ranks: vec![context.worker.rank()],
                    path: context.parameters[index].path.clone(),
                });
            }
        } else if own.share != Share::Samples(0) {
            self.non_finite_run = 0;
        }
        let samples = own.share.weight();
        let stepped = self.round.step(replica, own.values, samples);
        context.worker.abort_on_error(stepped)
    }

    fn land(
        &mut self,
        replica: &mut dyn Replica,
        outer: Nesterov,
        context: &mut Context,
    ) -> Result<()> {
        let Some(means) = self.round.arrived.take() else {
            return Ok(());
        };
        context.check.note(context.parameters, &means);
        local::forget_zeros(
            &means,
            |index| self.round.local.tallies[index].is_replaced,
            context,
        );
        let landed = self.round.land(replica, means, outer);
        context.worker.abort_on_error(landed)
    }

    /// This rank's side of an exchange of the chosen parameters.
    fn propose(
        &mut self,
        replica: &mut dyn Replica,
        chosen: &[bool],
        checks: Checks,
        context: &mut Context,
    ) -> (Proposal, Receipt) {
        let (parameters, round) = (context.parameters, &mut self.round);
        let (mut receipt, mut steps) = (Receipt::default(), 1);
        let contribute = || {
            let (exchanges, read) = (context.reducer.policy().exchanges, |chosen: &_| {
                round.shared(replica, chosen)
            });
            let checksum = context.check.checksum(parameters, exchanges, read)?;
            let replacements = round.replacements(chosen, replica.read(&round.edited(chosen))?);
            let updates;
            (updates, receipt) = round.send(replica, chosen)?;
            let samples;
            (samples, steps) = receipt.samples_and_steps(parameters);
            let share = Share::Samples(samples as usize);
            let mut own = Contribution::scanned(updates, share)?;
            (own.replacements, own.needs_no_samples) = (replacements, receipt.has_inherited());
            own.samples_each = receipt.samples_each(parameters, samples);
            if local::screen(&mut own, context).is_some() {
                // This rank's weights have overflowed.
                round.revert(replica, std::mem::take(&mut receipt))?;
            }
            (own.rates, own.undeclared, own.checksum) = (checks.rates, checks.undeclared, checksum);
            Ok(own)
        };
        let own = contribute();
        let proposal = context
            .reducer
            .propose(Call::Update, parameters, own, false);
        (proposal.in_place_of(steps), receipt)
    }

    /// Lands the fragment that is on its way, and sends the next one off if it is due.
    fn take_turn(
        &mut self,
        replica: &mut dyn Replica,
        checks: Checks,
        context: &mut Context,
    ) -> Result<()> {
        self.land(replica, self.outer, context)?;
        let Some(chosen) = self.schedule.departure(context.parameters, self.round.age) else {
            return Ok(());
        };
        let (proposal, receipt) = self.propose(replica, &chosen, checks, context);
        let pending = context.start(Start::AfterAgreement(proposal))?;
        self.pending = Some((pending, receipt));
        Ok(())
    }

    /// Exchanges the whole model and waits for it, which makes the replicas equal.
    fn exchange_all(
        &mut self,
        replica: &mut dyn Replica,
        checks: Checks,
        context: &mut Context,
    ) -> Result<()> {
        let outer = self.outer.under(context.reducer.policy());
        self.land(replica, outer, context)?;
        self.round.include_resting(context.parameters);
        let all = vec![true; context.parameters.len()];
        let (proposal, _) = self.propose(replica, &all, checks, context);
        // With no samples on any rank there is nothing to send, and no step was skipped for it.
        if let Outcome::Agreed(summation) = proposal.agree(context.worker)? {
            self.round.arrived = Some(context.sum(*summation)?);
            self.round.note_replaced(context.reducer.replaced());
        }
        self.land(replica, outer, context)?;
        self.round.close(replica)
    }

    /// A lone worker exchanges nothing, since its anchor plus its update would differ from its weights by rounding.
    fn has_nothing_to_add(&self, context: &Context) -> Result<bool> {
        Ok(context.worker.size() == 1
            && self.round.age == 0
            && context.reducer.store().norm(context.worker)? == 0.0)
    }
}

impl Algorithm for Outer {
    fn mean(&mut self, _: Result<Contribution>, _: &mut Context) -> Result<Stepped> {
        Err(local::no_mean())
    }

    fn step(
        &mut self,
        replica: &mut dyn Replica,
        own: Result<Contribution>,
        context: &mut Context,
    ) -> Result<Stepped> {
        let mut own = local::leave_on_fault(own, context)?;
        self.round.adopt(context)?;
        let checks = Checks {
            rates: std::mem::take(&mut own.rates),
            undeclared: std::mem::take(&mut own.undeclared),
        };
        let age = self.round.age + 1;
        let is_warming_up = context.reducer.policy().is_warming_up();
        if self.has_nothing_to_add(context)? {
            self.step_locally(replica, own, context)?;
            self.round.forget();
        } else if is_warming_up || self.schedule.has_landing(context.parameters, age) {
            self.finish_sum(context.reducer, context.worker)?;
            // Only a warm-up has an exchange that can fail after the inner optimizer's step.
            if is_warming_up {
                replica.keep_inner();
            }
            self.atomically(replica, |this, replica| {
                this.step_locally(replica, own, context)?;
                match is_warming_up {
                    true => this.exchange_all(replica, checks, context),
                    false => this.take_turn(replica, checks, context),
                }
            })?;
        } else {
            self.step_locally(replica, own, context)?;
        }
        Ok(Stepped::Taken(None))
    }

    fn standing(&self) -> Standing {
        Standing {
            has_moments: self.outer.momentum > 0.0,
            is_behind: self.pending.is_some() || self.round.arrived.is_some(),
            moved: self.round.moved(),
        }
    }

    fn local_steps(&self, policy: &Policy) -> u64 {
        policy.steps_in_round(self.schedule.local_steps)
    }

    fn finish_sum(&mut self, reducer: &mut Reducer, worker: &Worker) -> Result<()> {
        let Some((pending, receipt)) = self.pending.take() else {
            return Ok(());
        };
        let means = reducer.finish(pending, worker);
        if !matches!(means, Ok(Some(_))) {
            self.round.unsend(receipt);
        } else {
            self.round.note_sent(receipt);
        }
        self.round.arrived = means?;
        if let Some(means) = &self.round.arrived {
            self.round.local.held_back = reducer.held_back(&are_present(means), worker)?;
            self.round.note_replaced(reducer.replaced());
        }
        Ok(())
    }

    fn ends_round(&self, policy: &Policy) -> bool {
        (self.round.age + 1).is_multiple_of(self.local_steps(policy))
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
        self.round.adopt(context)?;
        self.atomically(replica, |this, replica| {
            this.exchange_all(replica, Checks::default(), context)
        })
    }

    fn save(&self, parameters: &[Parameter]) -> State {
        self.round.save(parameters)
    }

    fn load(&mut self, state: State, parameters: &[Parameter]) {
        (self.round, self.non_finite_run) = (Round::load(state, parameters), 0);
    }
}
