//! Marks an optimizer's record as only part of a run's state, and notices that mark in a load.
//!
//! Burn's checkpointers hide their files, so the mark travels as the state of a parameter that no model
//! has. Plain Burn drops it in a load. `tests/suite/learner/steps.rs` pins both.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use burn::module::{ParamGroup, ParamId};
use burn::optim::{DynOptimizer, DynState, ModuleOptimizer, StateSink, StateSource};
use burn::tensor::kind::BridgeTensor;
use burn::tensor::{Device, Shape, Tensor};

use super::step_alone;

const ID: u64 = u64::from_be_bytes(*b"partial1");
/// SGD keeps an entry with no tensors, but not this scalar in it.
const FIELD: &str = "partial";

#[derive(Clone, Default)]
pub(crate) struct RecordMark {
    was_loaded: Arc<AtomicBool>,
}

impl RecordMark {
    /// A copy of `optimizer` whose record has the mark.
    pub fn put_on(optimizer: &ModuleOptimizer, device: &Device) -> ModuleOptimizer {
        let mut marked = Self::default().watch(optimizer);
        let stand_ins = [(); 2].map(|()| Tensor::zeros([1], &device.clone().without_autodiff()));
        let name = ("burn-compress", ParamId::from(ID));
        step_alone(&mut marked, 0.0.into(), name, &Shape::new([1]), stand_ins);
        marked
    }

    /// A copy of `optimizer` that takes the mark out of any record that it loads.
    pub fn watch(&self, optimizer: &ModuleOptimizer) -> ModuleOptimizer {
        let group = ParamGroup::from_ids(vec![ParamId::from(ID)]);
        optimizer.clone().with_group(group, self.clone(), None)
    }

    pub fn was_loaded(&self) -> bool {
        self.was_loaded.load(Ordering::Relaxed)
    }
}

impl DynOptimizer for RecordMark {
    fn step_dyn(
        &self,
        rank: usize,
        _: f64,
        weights: BridgeTensor,
        _: BridgeTensor,
        _: Option<DynState>,
    ) -> (BridgeTensor, Option<DynState>) {
        (weights, Some(DynState::create((), rank)))
    }

    fn to_device_dyn(&self, state: DynState, _: &Device) -> DynState {
        state
    }

    fn state_flatten(&self, prefix: &str, _: &DynState, sink: &mut StateSink) {
        sink.push_scalar(prefix, FIELD, 1usize.into());
    }

    fn state_unflatten(
        &self,
        _: usize,
        prefix: &str,
        source: &mut StateSource,
        _: &Device,
    ) -> Option<DynState> {
        let is_marked = source.take_scalar(prefix, FIELD).is_some();
        self.was_loaded.store(is_marked, Ordering::Relaxed);
        None
    }
}
