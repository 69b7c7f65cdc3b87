//! Compressed updates: each rank steps its own optimizer, and the ranks average how far they went.

use burn::tensor::Tensor;

use super::algorithm::Arrays;
use super::{Algorithm, Context, Replica, Standing, State};
use crate::collective::{Contribution, Policy, Share, Summation};
use crate::comm::{Call, Description};
use crate::model::{Flat, Parameter, parameters};
use crate::{Error, Result, Skip};

pub(crate) struct Updates {
    local_steps: u64,
    outer_momentum: f64,
    outer_rate: f64,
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
        self.anchors.iter().map(Option::is_some).collect()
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
            let reason = format!(
                "it has changed between exchanges, as {}",
                model.difference(&self.model)
            );
            return Err(Error::setting("model", reason));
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
        let weights = context.worker.alone(replica.read(&new))?;
        replica.step_inner(gradients)?;
        for (anchor, weights) in self.anchors.iter_mut().zip(weights) {
            *anchor = anchor.take().or(weights);
        }
        self.steps += 1;
        self.samples += match share {
            Share::Samples(samples) => samples,
            Share::Equal | Share::Whole => 1,
        };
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
    pub fn new(local_steps: u64, outer_momentum: f64, outer_rate: f64) -> Self {
        Self {
            local_steps,
            outer_momentum,
            outer_rate,
            velocity: Arrays::named(["outer-velocity"]),
            round: Round::default(),
        }
    }

    pub fn no_mean() -> Error {
        let reason = "compressed updates have no mean gradient; change each rank's gradients, and call `step`";
        Error::setting("method", reason)
    }

    /// A step with no exchange, in which gradients that are not finite are this rank's own affair.
    fn step_alone(
        &mut self,
        replica: &mut dyn Replica,
        own: Result<Contribution>,
        context: &mut Context,
    ) -> Result<()> {
        // The others would wait for this rank at the next exchange.
        if let Err(error @ Error::Device(_)) = &own {
            context.worker.abort(error);
        }
        let (mut own, reducer) = (own?, &mut *context.reducer);
        if let Some(index) = reducer.objection(&own, &reducer.policy.slots(context.parameters)) {
            let skip = Skip::NonFinite {
                ranks: vec![context.worker.rank()],
                path: context.parameters[index].path.clone(),
            };
            log::warn!("skipping a local step: {skip}");
            reducer.counts.skipped_steps += 1;
            reducer.last_skip = Some(skip);
            (own.values, own.share) = (Flat::new(), Share::Samples(0));
        }
        self.round.step(replica, own.values, own.share, context)
    }

    /// Exchanges the updates, and moves every replica from the anchors by their mean.
    fn end_round(
        &mut self,
        replica: &mut dyn Replica,
        mut summation: Summation,
        context: &mut Context,
    ) -> Result<()> {
        let Context {
            parameters,
            reducer,
            worker,
            check,
        } = context;
        let (momentum, rate) = if reducer.policy.is_warming_up() {
            (0.0, 1.0)
        } else {
            (self.outer_momentum, self.outer_rate)
        };
        // The sum of a lone worker's anchor and update would differ from its weights by rounding.
        let is_there = worker.size() == 1
            && (momentum, rate) == (0.0, 1.0)
            && reducer.residual_norm(worker)? == 0.0;

        summation.steps = self.round.steps;
        let means =
            reducer.sum_late_values(summation, self.round.updates(replica), parameters, worker)?;
        let anchors = std::mem::take(&mut self.round).anchors;
        let Some(means) = means else {
            // Some rank's weights have overflowed, so all go back to where they last agreed.
            return replica.write(anchors);
        };
        check.note(parameters, &means);
        if is_there {
            return Ok(());
        }
        // What this rank has not stepped is still at its anchor.
        let is_resting =
            |(mean, anchor): (&Option<_>, &Option<_>)| mean.is_some() && anchor.is_none();
        let resting: Vec<bool> = means.iter().zip(&anchors).map(is_resting).collect();
        let anchors = anchors
            .into_iter()
            .zip(worker.alone(replica.read(&resting))?);
        let [velocities] = &mut self.velocity.of(parameters).flats;

        let mut weights = Flat::new();
        for (((anchor, resting), mean), velocity) in anchors.zip(means).zip(velocities) {
            weights.push(anchor.or(resting).zip(mean).map(|(anchor, mean)| {
                let step = accelerate(mean, velocity, momentum);
                anchor + if rate == 1.0 { step } else { step * rate }
            }));
        }
        replica.write(weights)
    }
}

impl Algorithm for Updates {
    fn mean(&mut self, _: Result<Contribution>, _: &mut Context) -> Result<Option<Flat>> {
        Err(Self::no_mean())
    }

    fn step(
        &mut self,
        replica: &mut dyn Replica,
        own: Result<Contribution>,
        context: &mut Context,
    ) -> Result<()> {
        let own = own.and_then(|own| self.round.complete(own, context.parameters));
        context.reducer.last_skip = None;
        if self.round.steps + 1 < self.local_steps(&context.reducer.policy) {
            self.step_alone(replica, own, context)?;
        } else {
            let share = own.as_ref().map_or(Share::Equal, |own| own.share);
            let Some(mut summation) = context.agree(Call::Step, own)? else {
                return Ok(());
            };
            // If the exchange fails, the model and the round go back to before this step.
            replica.keep_copy();
            let (before, gradients) = (self.round.clone(), std::mem::take(&mut summation.values));
            let stepped = self.round.step(replica, gradients, share, context);
            let ended = stepped.and_then(|()| self.end_round(replica, summation, context));
            ended.inspect_err(|_| self.round = before)?;
        }
        context.reducer.counts.steps += 1;
        Ok(())
    }

    fn standing(&self) -> Standing {
        Standing {
            steps_alone: true,
            has_moments: self.outer_momentum > 0.0,
            is_behind: false,
            moved: (self.round.steps > 0).then(|| self.round.moved()),
        }
    }

    fn local_steps(&self, policy: &Policy) -> u64 {
        if policy.is_warming_up() {
            1
        } else {
            self.local_steps
        }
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
        self.velocity.save(parameters)
    }

    fn load(&mut self, state: State, parameters: &[Parameter]) {
        self.round = Round::default();
        self.velocity.of(parameters).load(state);
    }
}

/// Nesterov's momentum, as in CNTK's block momentum and in DiLoCo.
fn accelerate(mean: Tensor<1>, velocity: &mut Option<Tensor<1>>, momentum: f64) -> Tensor<1> {
    if momentum == 0.0 {
        return mean;
    }
    let next = velocity
        .take()
        .map_or_else(|| mean.clone(), |old| old * momentum + mean.clone());
    mean + velocity.insert(next).clone() * momentum
}
