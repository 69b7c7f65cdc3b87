//! The calls at which replicas that have drifted apart are mended, or refused.

use burn::module::Module;

use crate::model::{Flat, Parameter, parameters, ties};
use crate::replicas::Scope;
use crate::{CompressedOptimizer, Error, Result, StepError, Worker};

#[derive(Clone, Copy)]
pub(super) enum Occasion {
    Step,
    /// A flush or a save.
    End,
}

impl CompressedOptimizer {
    /// How many exchanges have moved the weights that the ranks share.
    pub(super) fn exchanges(&self) -> u64 {
        match self.settings.method.is_local() {
            true => self.reducer.policy().exchanges,
            false => self.reducer.counts().steps,
        }
    }

    /// Collective if an agreement has shown that the replicas differ. This opens a step, so an error
    /// leaves all as it was.
    pub(super) fn mend_if_drifted<M: Module>(
        &mut self,
        model: M,
        parameters: &[Parameter],
    ) -> Result<M, StepError<M>> {
        if !self.reducer.flags().replicas_differ {
            return Ok(model);
        }
        let mended = self.mend(Occasion::Step, &model, parameters, &self.worker.clone());
        mended.map_err(|error| StepError::new(error, model))
    }

    /// After a broadcast of `model`, which has overwritten every other rank's local steps. That is
    /// right only as the remedy for replicas that differ.
    pub(super) fn end_local_steps(&mut self, model: &impl Module) -> Result<()> {
        let has_local_steps = self.worker.size() > 1 && self.algorithm.standing().moved.is_some();
        if !has_local_steps || !self.features.check.is_of(&parameters::list(model)) {
            return Ok(());
        }
        if !std::mem::take(&mut self.features.check.has_refused) {
            let reason = "each rank has local steps in its weights; call `flush` first, and do not \
                          broadcast a model from `load_checkpoint`";
            return Err(Error::setting("call", reason));
        }
        self.algorithm.finish_sum(&mut self.reducer, &self.worker)?;
        self.algorithm.forget_local_steps();
        Ok(())
    }

    /// Collective. For a call that only borrows the model, and so can mend nothing.
    pub(super) fn refuse_real_difference(
        &mut self,
        occasion: Occasion,
        model: &impl Module,
        parameters: &[Parameter],
    ) -> Result<()> {
        let mut result = self.reconcile(occasion, model, parameters, &self.worker.clone());
        if let Err(Error::RankMismatch { difference, .. }) = &mut result {
            difference.push_str(
                "; `reduce` cannot mend what rounding adds up to on GPUs, so call `flush` every 1,000 steps",
            );
        }
        result.map(drop)
    }

    /// Collective. A copy of `model` with rank 0's weights, where the `occasion` calls for them.
    pub(super) fn mend<M: Module>(
        &mut self,
        occasion: Occasion,
        model: &M,
        parameters: &[Parameter],
        worker: &Worker,
    ) -> Result<M> {
        let mut weights = self.reconcile(occasion, model, parameters, worker)?;
        // Where this rank has taken local steps, the model keeps them.
        for (anchor, weights) in self.algorithm.anchors().iter_mut().zip(&mut weights) {
            if anchor.is_some() && weights.is_some() {
                *anchor = weights.take();
            }
        }
        if weights.iter().all(Option::is_none) {
            return Ok(model.clone());
        }
        let weights = worker.abort_on_error(parameters::send_home(weights, parameters))?;
        let mended = parameters::write(model.clone(), parameters, weights);
        Ok(ties::restore(mended, parameters))
    }

    /// Collective. Rank 0's shared weights, for the parameters to mend.
    fn reconcile(
        &mut self,
        occasion: Occasion,
        model: &impl Module,
        parameters: &[Parameter],
        worker: &Worker,
    ) -> Result<Flat> {
        let moved = self.algorithm.standing().moved.unwrap_or_default();
        let has_stepped = self.reducer.counts().steps > 0;
        let scope = match occasion {
            Occasion::Step => Scope::Updating,
            Occasion::End if worker.has_local_steps() && has_stepped => Scope::Own(&moved),
            Occasion::End => Scope::All,
        };
        let (exchanges, anchors) = (self.exchanges(), self.algorithm.anchors());
        let read = |chosen: &[bool]| {
            let mut weights = parameters::read(model, parameters, chosen)?;
            for (weights, anchor) in weights.iter_mut().zip(&*anchors) {
                // Anchors of another shape are ignored, since the step will refuse that model.
                if let Some((weights, anchor)) = weights.as_mut().zip(anchor.as_ref())
                    && weights.shape() == anchor.shape()
                {
                    *weights = anchor.clone();
                }
            }
            Ok(weights)
        };
        let weights = self
            .features
            .check
            .reconcile(scope, parameters, exchanges, read, worker)?;
        self.reducer.note_reconciled();
        Ok(weights)
    }
}
