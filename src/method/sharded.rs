//! Each owner steps the exact weights of its share, and sends back how far the replicas are from them.
//!
//! What a codec drops on the way back stays in that gap, so it needs no residual. Every rank adds the
//! same decoded values to the same weights, which keeps the replicas equal on any device.

use burn::tensor::Tensor;

use super::pieces::Assembly;
use super::share_label::ShareLabel;
use super::{Algorithm, Context, Replica, Standing, State, Stepped};
use crate::collective::{Contribution, Reducer, plans_for_gpu};
use crate::comm::Call;
use crate::compat::OptimizerState;
use crate::model::edits::Edit;
use crate::model::{Flat, Parameter, are_present, parameters};
use crate::reduce::Slot;
use crate::{BoxError, Error, Result, Worker};

#[derive(Default)]
pub(crate) struct Sharded {
    /// The model that the shares are of.
    parameters: Vec<Parameter>,
    /// This rank's stripe of each parameter that it has stepped.
    exact: Flat,
    /// Whether the replicas lack some of the exact weights.
    has_gaps: bool,
    /// Whether the inner optimizer is known to have state for this rank's share alone.
    is_fitted: bool,
}

impl Sharded {
    fn is_of(&self, parameters: &[Parameter]) -> bool {
        parameters::describe(&self.parameters) == parameters::describe(parameters)
    }

    /// Shares the model out for the inner optimizer, and cuts any state of that to this rank's share.
    fn fit(&mut self, replica: &mut dyn Replica, context: &mut Context) -> Result<()> {
        let parameters = context.parameters;
        if !self.parameters.is_empty() && !self.is_of(parameters) {
            let reason = format!(
                "it is not the one that the shares are of, as {}; `flush` the old one, and make a new optimizer around a new inner one",
                parameters::describe(parameters)
                    .difference(&parameters::describe(&self.parameters))
            );
            return Err(Error::setting("model", reason));
        }
        if self.is_fitted {
            return Ok(());
        }
        if !replica.steps_plainly()? {
            let reason = "owners step only their shares, so a `TrainStep::optimize` of your own would never run";
            return Err(Error::setting("sharding", reason));
        }
        let policy = context.reducer.policy();
        let planned = if self.parameters.is_empty() {
            parameters
        } else {
            &self.parameters
        };
        let shares = policy.shares_of(planned, replica.inner());
        if shares != policy.shares && self.has_gaps {
            let reason =
                "the new one needs other shares; `flush` with the old one before you replace it";
            return Err(Error::setting("inner optimizer", reason));
        }
        if shares != policy.shares {
            (self.exact, self.parameters) = (vec![None; parameters.len()], planned.to_vec());
            context.reducer.set_shares(shares);
        }
        let (inner, stripes) = (
            replica.inner(),
            context.reducer.policy().own_stripes(&self.parameters),
        );
        let mut fit = || -> Result<(), BoxError> {
            let mut assembly = Assembly::new(parameters, &stripes);
            let (state, label) = (
                OptimizerState::of(inner)?,
                ShareLabel::new(parameters, &stripes),
            );
            let has_label = label.check(&state)?;
            assembly.add(state)?;
            if assembly.has_changed {
                *inner = inner
                    .clone()
                    .from_bytes(assembly.finish()?.state.into_bytes()?)?;
            }
            if !has_label {
                label.put_on(inner, &parameters[0]);
            }
            Ok(())
        };
        fit().map_err(|error| Error::setting("inner optimizer", error.to_string()))?;
        self.is_fitted = true;
        Ok(())
    }

    /// Steps the owned weights on their `means`, and returns how far the replicas are from them.
    fn step_owned(
        &mut self,
        replica: &mut dyn Replica,
        means: Flat,
        slots: &[Slot],
        worker: &Worker,
    ) -> Result<Flat> {
        let mut gaps = worker.abort_on_error(replica.read(&are_present(&means)))?;
        for (index, (mean, gap)) in means.into_iter().zip(&mut gaps).enumerate() {
            let shared = gap
                .take()
                .and_then(|whole| slots[index].own_part_of(whole, worker.rank()));
            if let Some((mean, shared)) = mean.zip(shared) {
                let weights = self.exact[index].take().unwrap_or_else(|| shared.clone());
                let stepped = self.exact[index].insert(replica.step_piece(index, [weights, mean]));
                *gap = Some(stepped.clone() - shared);
            }
        }
        Ok(gaps)
    }
}

fn add_to_weights(replica: &mut dyn Replica, moves: &mut Flat, worker: &Worker) -> Result<()> {
    if moves.iter().all(Option::is_none) {
        return Ok(());
    }
    let weights = worker.abort_on_error(replica.read(&are_present(moves)))?;
    let add =
        |(moved, weights): (&mut Option<Tensor<1>>, Option<_>)| Some(moved.take()? + weights?);
    replica.write(moves.iter_mut().zip(weights).map(add).collect())
}

impl Algorithm for Sharded {
    fn mean(&mut self, _: Result<Contribution>, _: &mut Context) -> Result<Stepped> {
        Err(Error::setting(
            "call",
            "under sharding no rank has the whole mean; use `step`, and clip with `with_clip_norm`",
        ))
    }

    fn step(
        &mut self,
        replica: &mut dyn Replica,
        own: Result<Contribution>,
        context: &mut Context,
    ) -> Result<Stepped> {
        let own = own.and_then(|own| self.fit(replica, context).map(|()| own));
        let Some(summation) = context.agree(Call::Step, own)? else {
            return Ok(Stepped::Skipped);
        };
        let way_back = context.reducer.way_back(&summation, context.parameters);
        let (parameters, worker) = (context.parameters, context.worker);
        let slots = context.reducer.policy().slots(parameters);
        let own = (replica.inner().clone(), self.exact.clone());
        let mut before = Some((own, context.reducer.before_first_half()));
        let mut moved = Ok(());
        let gathered = context.sum(summation).and_then(|means| {
            let gaps = self.step_owned(replica, means, &slots, worker)?;
            // All moves at once would take as much memory as the model.
            let mut take = |moves: &mut Flat| {
                before = None;
                context.check.note(parameters, moves);
                if moved.is_ok() {
                    moved = add_to_weights(replica, moves, worker);
                }
            };
            let mut rest =
                (context.reducer).gather(way_back, gaps, (parameters, worker), &mut take)?;
            take(&mut rest);
            Ok(())
        });
        match before {
            Some((own, first_half)) => {
                (*replica.inner(), self.exact) = own;
                context.reducer.take_first_half_back(first_half);
            }
            None => self.has_gaps = true,
        }
        gathered.and(moved).map(|()| Stepped::Taken(None))
    }

    fn standing(&self) -> Standing {
        Standing {
            has_moments: self.has_gaps,
            ..Standing::default()
        }
    }

    fn note_edits(&mut self, edits: Vec<Edit>, reducer: &mut Reducer, _: &Worker) -> Result<()> {
        let stripes = reducer.policy().own_stripes(&self.parameters);
        for edit in edits.iter().filter(|edit| edit.has_changed) {
            if let Some(exact) = self.exact.get_mut(edit.index) {
                *exact = exact
                    .take()
                    .map(|exact| edit.apply_to(exact, stripes[edit.index].start));
            }
        }
        Ok(())
    }

    fn note_lent_inner(&mut self) {
        self.is_fitted = false;
    }

    fn converge(&mut self, replica: &mut dyn Replica, context: &mut Context) -> Result<()> {
        let (parameters, worker) = (context.parameters, context.worker);
        if !self.has_gaps || !self.is_of(parameters) {
            return Ok(());
        }
        let own = (
            are_present(&self.exact),
            plans_for_gpu(&parameters[0].device, worker),
        );
        let all = worker.all_gather(Call::Flush, Ok(own))?;
        let is_active = |index| {
            all.iter()
                .any(|(has_exact, _)| has_exact.get(index) == Some(&true))
        };
        let active = Vec::from_iter((0..parameters.len()).map(is_active));

        let slots = context.reducer.policy().slots(parameters);
        let shared = worker
            .abort_on_error(replica.read(&active))?
            .into_iter()
            .zip(slots);
        let stripe = |(exact, (whole, slot)): (&Option<_>, (Option<_>, Slot))| {
            exact.clone().or(slot.own_part_of(whole?, worker.rank()))
        };
        let stripes = self.exact.iter().zip(shared).map(stripe).collect();
        let way_back =
            context
                .reducer
                .exact_way_back(parameters, active, all.iter().any(|rank| rank.1));
        replica.write(context.reducer.gather(
            way_back,
            stripes,
            (parameters, worker),
            &mut |_| {},
        )?)?;
        self.has_gaps = false;
        Ok(())
    }

    fn save(&self, parameters: &[Parameter]) -> State {
        let exact = self.is_of(parameters).then(|| self.exact.clone());
        State {
            exact: exact.unwrap_or_default(),
            ..State::default()
        }
    }

    fn load(&mut self, mut state: State, parameters: &[Parameter]) {
        state.exact.resize(parameters.len(), None);
        *self = Self {
            parameters: parameters.to_vec(),
            exact: state.exact,
            has_gaps: true,
            is_fitted: false,
        };
    }
}
