//! What goes into a checkpoint, and what comes out of one.

use burn::optim::ModuleOptimizer;

use super::StateWriter;
use super::reader::StateReader;
use crate::collective::{Reducer, ReducerState};
use crate::features::Features;
use crate::method::State;
use crate::model::Parameter;
use crate::{Result, Worker};

/// One rank's side of a job, apart from its model.
pub(crate) struct Job<'a> {
    pub inner: &'a ModuleOptimizer,
    pub reducer: &'a Reducer,
    pub features: &'a Features,
    /// The method's state. A load reads only the names in it.
    pub state: State,
    /// Whether each rank's trained weights are its own, as they are between two exchanges.
    pub has_local_steps: bool,
    /// Tells this run's checkpoints from those of others. A resumed run inherits it.
    pub run: u64,
    pub extras: &'a [(String, Box<dyn Extra + 'a>)],
    /// Its traffic is counted apart, or it would hide the compression ratio.
    pub worker: Worker,
}

/// All that one rank takes over from a checkpoint, on its device.
pub(crate) struct Snapshot<M, P> {
    pub model: M,
    pub parameters: Vec<Parameter>,
    pub inner: ModuleOptimizer,
    pub reducer: ReducerState,
    pub features: Features,
    pub state: State,
    pub run: u64,
    pub progress: P,
}

/// Something of the user's that a checkpoint holds beside its job.
pub(crate) trait Extra {
    /// Collective. It comes before a save, but not before a rescue.
    fn meet(&mut self) -> Result<()> {
        Ok(())
    }

    /// It comes before a save or a rescue.
    fn prepare(&mut self) -> Result<()> {
        Ok(())
    }

    fn save(&self, writer: &mut StateWriter) -> Result<()>;

    /// Collective. Reads and checks its files, and keeps what they hold for [`end_load`](Self::end_load).
    fn stage(&self, reader: ExtraReader) -> Result<()>;

    fn end_load(&mut self, has_succeeded: bool);
}

/// Gives one extra its files. All its calls are collective.
pub(crate) struct ExtraReader<'a> {
    pub(super) name: &'a str,
    pub(super) all: &'a StateReader<'a>,
}

/// The files of an extra have this in front of their names.
pub(super) fn extra_prefix(name: &str) -> String {
    format!("extra.{name}.")
}
