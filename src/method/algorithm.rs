//! What a method must provide. Only [`Algorithm::mean`] has no default.

use burn::optim::ModuleOptimizer;
use burn::tensor::{Device, Tensor};

use super::{LocalState, Replica};
use crate::collective::{Contribution, PendingSum, Policy, Reducer, Start, Summation};
use crate::comm::{Call, Description};
use crate::model::edits::Edit;
use crate::model::{Flat, Parameter, parameters};
use crate::replicas::ReplicaCheck;
use crate::{Result, Worker};

/// What has come of a method's step.
pub(crate) enum Stepped {
    /// All ranks have skipped it.
    Skipped,
    /// It counts. If there are means, every rank's inner optimizer is to step on them.
    Taken(Option<Flat>),
}

pub(crate) trait Algorithm: Send {
    /// Collective. A step that does not touch the model.
    ///
    /// An error in `own` must go into the agreement, so that the other ranks hear of it.
    fn mean(&mut self, own: Result<Contribution>, context: &mut Context) -> Result<Stepped>;

    /// Collective. A method that moves the weights itself overrides this.
    fn step(
        &mut self,
        _replica: &mut dyn Replica,
        own: Result<Contribution>,
        context: &mut Context,
    ) -> Result<Stepped> {
        self.mean(own, context)
    }

    /// Refuses an inner optimizer that would train badly under this method.
    fn check_inner(&self, _inner: &ModuleOptimizer, _device: &Device) -> Result<()> {
        Ok(())
    }

    fn standing(&self) -> Standing {
        Standing::default()
    }

    /// How many steps the next exchange is for.
    fn local_steps(&self, _policy: &Policy) -> u64 {
        1
    }

    /// Whether the next step ends a round, so that tensors without a gradient are to be merged.
    fn ends_round(&self, _policy: &Policy) -> bool {
        true
    }

    /// Hears of weights that the user has replaced, so that no update which is still to come undoes that.
    fn note_edits(
        &mut self,
        _edits: Vec<Edit>,
        _reducer: &mut Reducer,
        _worker: &Worker,
    ) -> Result<()> {
        Ok(())
    }

    /// Hears that the user may have replaced the inner optimizer.
    fn note_lent_inner(&mut self) {}

    /// Waits for a sum in the background. No rank needs to be told of its error, since either all
    /// ranks have it or this one has left the job.
    fn finish_sum(&mut self, _reducer: &mut Reducer, _worker: &Worker) -> Result<()> {
        Ok(())
    }

    /// A mean that has arrived and that the model has yet to receive.
    fn take_delayed(&mut self) -> Option<Flat> {
        None
    }

    /// An anchor is the value that all ranks share of a weight which this rank has moved since.
    fn anchors(&mut self) -> &mut [Option<Tensor<1>>] {
        &mut []
    }

    /// Takes this rank's weights for those that all ranks share.
    fn forget_local_steps(&mut self) {}

    /// Collective. Makes the replicas equal, if they are between two exchanges.
    fn converge(&mut self, _replica: &mut dyn Replica, _context: &mut Context) -> Result<()> {
        Ok(())
    }

    /// What a checkpoint must hold. The state names every array that the method can have, even an empty one.
    fn save(&self, _parameters: &[Parameter]) -> State {
        State::default()
    }

    /// Takes arrays of those names in that order, and forgets all else.
    fn load(&mut self, _state: State, _parameters: &[Parameter]) {}
}

/// What a method works with in one call.
pub(crate) struct Context<'a> {
    pub parameters: &'a [Parameter],
    pub reducer: &'a mut Reducer,
    pub check: &'a mut ReplicaCheck,
    pub worker: &'a Worker,
}

impl Context<'_> {
    /// Collective. The sum to make, or `None` if all ranks skip the step.
    pub fn agree(&mut self, call: Call, own: Result<Contribution>) -> Result<Option<Summation>> {
        let proposal = self.reducer.propose(call, self.parameters, own, false);
        self.reducer.agree(proposal, self.worker)
    }

    /// Collective. The mean of each active parameter.
    pub fn sum(&mut self, summation: Summation) -> Result<Flat> {
        Ok(self
            .try_sum(summation)?
            .expect("only values made after the agreement make a sum skip"))
    }

    /// Like [`sum`](Self::sum), or `None` if all ranks skip the step over its late values.
    pub fn try_sum(&mut self, summation: Summation) -> Result<Option<Flat>> {
        let pending = self.start(Start::Inline(summation))?;
        self.reducer.finish(pending, self.worker)
    }

    pub fn start(&mut self, start: Start) -> Result<PendingSum> {
        self.reducer.start(start, self.parameters, self.worker)
    }
}

/// Where a method stands between two calls.
#[derive(Default)]
pub(crate) struct Standing {
    /// Whether the method keeps arrays from one exchange to the next.
    pub has_moments: bool,
    /// Whether a delayed mean has yet to reach the model.
    pub is_behind: bool,
    /// Between two exchanges, whether this rank has moved each parameter since the last.
    pub moved: Option<Vec<bool>>,
}

/// A method's own state, which is the same on every rank but for its last two fields.
#[derive(Default)]
pub(crate) struct State {
    /// The steps that have gone into the arrays, or into the local state.
    pub age: u64,
    /// Checkpoints store the names, so they must never change.
    pub arrays: Vec<(&'static str, Flat)>,
    /// A method with local steps has this between two exchanges.
    pub local: Option<LocalState>,
    /// Under sharding, this rank's stripe of each parameter's exact weights, if it has stepped them.
    pub exact: Flat,
}

/// `N` tensors for each parameter of one model. They start afresh for another model, which a step
/// can bring after `reset_residuals`.
pub(super) struct Arrays<const N: usize> {
    names: [&'static str; N],
    model: Description,
    pub age: u64,
    pub flats: [Flat; N],
}

impl<const N: usize> Arrays<N> {
    pub fn named(names: [&'static str; N]) -> Self {
        Self {
            names,
            model: Description::default(),
            age: 0,
            flats: names.map(|_| Flat::new()),
        }
    }

    pub fn are_of(&self, parameters: &[Parameter]) -> bool {
        self.model == parameters::describe(parameters)
    }

    pub fn of(&mut self, parameters: &[Parameter]) -> &mut Self {
        let model = parameters::describe(parameters);
        if self.model != model {
            (self.model, self.age) = (model, 0);
            self.flats.fill(vec![None; parameters.len()]);
        }
        self
    }

    pub fn save(&self, parameters: &[Parameter]) -> State {
        let fresh = Self::named(self.names);
        let own = if self.are_of(parameters) {
            self
        } else {
            &fresh
        };
        State {
            age: own.age,
            arrays: self.names.into_iter().zip(own.flats.clone()).collect(),
            ..State::default()
        }
    }

    pub fn load(&mut self, state: State) {
        self.age = state.age;
        for (flat, (_, loaded)) in self.flats.iter_mut().zip(state.arrays) {
            *flat = loaded;
        }
    }
}
