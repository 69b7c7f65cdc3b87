//! Puts new tensors into a model on every rank, or on none.

use std::any::Any;
use std::collections::HashMap;

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId, Parameter};
use burn::tensor::kind::Basic;
use burn::tensor::{Device, Tensor};

use super::ties;
use super::walk::{Kind, Visit, walk};
use crate::comm::Call;
use crate::ops::device::{catch_fault, confirm, wait_for};
use crate::{Result, Worker};

/// Collective. A copy of `model` with the tensors that `uploader` makes, once every rank's device
/// holds them.
pub(crate) fn upload_into<M: Module>(
    model: &M,
    uploader: &mut impl ModuleMapper,
    call: Call,
    worker: &Worker,
) -> Result<M> {
    let before = Floats::of(model);
    let uploaded = worker.all_ok(call, upload(model, uploader));
    if uploaded.is_err() {
        before.put_back(model);
    }
    uploaded
}

fn upload<M: Module>(model: &M, uploader: &mut impl ModuleMapper) -> Result<M> {
    struct Confirmer;
    impl Visit for Confirmer {
        type Output = Result<Option<Device>>;

        fn visit<const D: usize, K: Basic>(
            &mut self,
            _: String,
            _: Kind,
            param: &Param<Tensor<D, K>>,
        ) -> Self::Output
        where
            Tensor<D, K>: Parameter,
        {
            let confirmed = || confirm(param.val()).map(|()| param.device());
            param.is_initialized().then(confirmed).transpose()
        }
    }
    // A frozen layer reads its new tensors back to pack them.
    let model = catch_fault(|| model.clone().map(uploader))?;
    let devices = walk(&model, Confirmer).into_iter();
    let mut devices: Vec<Device> = devices.flat_map(Result::transpose).collect::<Result<_>>()?;
    devices.dedup();
    devices.iter().try_for_each(wait_for)?;
    ties::join_equal(model)
}

/// A snapshot of a model's drawn float parameters, which can be put back.
pub(crate) struct Floats(HashMap<ParamId, Box<dyn Any + Send>>);

impl Floats {
    pub fn of(model: &impl Module) -> Self {
        let mut floats = Self(HashMap::new());
        model.visit(&mut floats);
        floats
    }

    /// Copies of a model share their running statistics, so a change to a copy must be undone. That
    /// can only fail on a lost device, which the caller already has an error for.
    pub fn put_back(mut self, model: &impl Module) {
        drop(catch_fault(|| model.clone().map(&mut self)));
    }
}

impl ModuleVisitor for Floats {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if param.is_initialized() {
            self.0.insert(param.id, Box::new(param.clone()));
        }
    }
}

impl ModuleMapper for Floats {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let kept = self.0.get(&param.id).and_then(|kept| kept.downcast_ref());
        kept.cloned().unwrap_or(param)
    }
}
