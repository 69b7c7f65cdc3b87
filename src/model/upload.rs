//! Puts new tensors into a model on every rank, or on none.

use burn::module::{Module, ModuleMapper, Param, Parameter};
use burn::tensor::kind::Basic;
use burn::tensor::{Device, Tensor};

use super::ties;
use super::walk::{Kind, Visit, walk};
use crate::comm::Call;
use crate::compat::FloatSnapshot;
use crate::compat::device::{catch_fault, confirm, wait_for};
use crate::{Result, Worker};

/// Collective. A copy of `model` with the tensors that `uploader` makes, once every rank's device
/// holds them.
pub(crate) fn upload_into<M: Module>(
    model: &M,
    uploader: &mut impl ModuleMapper,
    call: Call,
    worker: &Worker,
) -> Result<M> {
    let before = FloatSnapshot::of(model);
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
