//! Takes the changes of a failed step out of the declared buffers, since the loop will make them again.

use std::any::Any;
use std::collections::BTreeMap;
use std::ops::RangeFrom;

use burn::module::{Module, ModuleMapper, Param};
use burn::tensor::{Bool, Int, Tensor};

use super::{BufferSync, Meaning};
use crate::Result;
use crate::compat::apply_running_updates;
use crate::compat::device::catch_fault;

struct Restorer<'a>(&'a BTreeMap<usize, Box<dyn Any + Send>>, RangeFrom<usize>);

impl Restorer<'_> {
    fn restore<P: Clone + 'static>(&mut self, param: P) -> P {
        let kept = self
            .1
            .next()
            .and_then(|position| self.0.get(&position)?.downcast_ref());
        kept.cloned().unwrap_or(param)
    }
}

impl ModuleMapper for Restorer<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.restore(param)
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        self.restore(param)
    }

    fn map_bool<const D: usize>(
        &mut self,
        param: Param<Tensor<D, Bool>>,
    ) -> Param<Tensor<D, Bool>> {
        self.restore(param)
    }
}

impl BufferSync {
    /// Remembers the declared buffers of a model that a call has accepted.
    pub fn commit(&mut self, model: &impl Module) {
        if !self.rules.is_empty() {
            apply_running_updates(model);
            let declared = self
                .list(model, &[])
                .into_iter()
                .filter(|one| matches!(one.meaning, Meaning::Declared(_)));
            self.committed = declared.map(|one| (one.position, one.param.1)).collect();
        }
    }

    /// A copy of `model` with those buffers. Copies share a `RunningState`, so it goes back in `model` too.
    pub fn as_committed<M: Module>(&self, model: &M) -> Result<M> {
        if self.committed.is_empty() {
            return Ok(model.clone());
        }
        apply_running_updates(model);
        catch_fault(|| model.clone().map(&mut Restorer(&self.committed, 0..)))
    }
}
