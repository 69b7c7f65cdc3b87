//! Gives every rank the weights of rank 0.
//!
//! Burn draws weights lazily from one global generator. So the other ranks never read theirs:
//! they would race with rank 0 for it, and a seed would no longer fix the run.

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, Parameter};
use burn::tensor::kind::Basic;
use burn::tensor::{Bool, DType, Int, Tensor, TensorData};
use serde::{Deserialize, Serialize};

use super::outline::Outline;
use super::upload::{tensor_for, upload_into};
use super::walk::{Kind, Visit, walk};
use crate::comm::Call;
use crate::ops::device::{catch_fault, download};
use crate::{Error, Result, Worker};

/// Tensors share a message up to this size.
const MESSAGE_BYTES: usize = 1 << 24;

/// Rank 0's tensors in the model's order, or none for a lone worker.
struct Weights(std::vec::IntoIter<TensorData>);

/// One of rank 0's tensors, without its bytes.
#[derive(Serialize, Deserialize)]
struct Header {
    dtype: DType,
    shape: Vec<usize>,
    bytes: usize,
}

/// Lets rank 0 build its model and draw its weights while the other ranks wait.
pub(super) fn build_in_turn<M: Module>(build: impl FnOnce() -> M, worker: &Worker) -> Result<M> {
    struct Drawer;
    impl ModuleVisitor for Drawer {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            param.val();
        }
    }
    let meet = || worker.all_gather(Call::Build, Ok(()));

    // Until they get here, the other ranks may still be seeding.
    meet()?;
    if worker.rank() > 0 {
        return meet().map(|_| build());
    }
    let model = build();
    model.visit(&mut Drawer);
    meet().map(|_| model)
}

/// A copy of `model` with the weights of rank 0, once every rank's device holds them.
pub(super) fn run<M: Module>(model: &M, worker: &Worker) -> Result<M> {
    let mut weights = exchange(model, worker)?;
    upload_into(model, &mut weights, Call::Broadcast, worker)
}

/// Fetches the weights without touching `model`, so that a failure leaves it whole.
fn exchange(model: &impl Module, worker: &Worker) -> Result<Weights> {
    let outline = Outline::of(model);
    if outline.is_drawn() {
        // Applies pending batch-norm updates, which would otherwise replace the new statistics.
        model.valid();
    }
    // This also holds rank 0 back until every rank is done seeding and building.
    let outlines = worker.all_gather(Call::Broadcast, Ok(outline))?;
    Outline::check_alike(&outlines)?;

    // Reading fixes the order in which the weights are drawn, so a lone worker does it too.
    let read = (worker.rank() == 0).then(|| walk(model, Reader));
    let mut own = Vec::new();
    let headers = read.into_iter().flatten().map(|data| {
        let data = own.push_mut(data?);
        let (dtype, shape) = (data.dtype(), data.shape().to_vec());
        Ok(Header {
            dtype,
            shape,
            bytes: data.as_bytes().len(),
        })
    });
    let headers: Vec<Header> = worker
        .all_gather(Call::Broadcast, headers.collect())?
        .swap_remove(0);
    let tensors = headers
        .iter()
        .map(|header| (header.dtype, header.shape.as_slice()));
    Outline::check_drawn(&outlines, tensors.collect())?;

    if worker.size() == 1 {
        return Ok(Weights(Vec::new().into_iter()));
    }
    let received = worker.alone(transfer(worker, own, headers))?;
    Ok(Weights(received.into_iter()))
}

fn transfer(
    worker: &Worker,
    own: Vec<TensorData>,
    headers: Vec<Header>,
) -> Result<Vec<TensorData>> {
    let (mut own, mut headers) = (own.into_iter(), headers.into_iter().peekable());
    let (mut received, mut incoming) = (Vec::new(), vec![Vec::new(); worker.size()]);
    while headers.peek().is_some() {
        let (mut batch, mut bytes) = (Vec::new(), 0usize);
        while let Some(header) = headers.next_if(|_| bytes < MESSAGE_BYTES) {
            bytes = bytes.saturating_add(header.bytes);
            batch.push(header);
        }
        let mut message = Vec::new();
        for data in own.by_ref().take(batch.len()) {
            message.extend_from_slice(data.as_bytes());
        }
        worker.exchange(&vec![message.as_slice(); worker.size()], &mut incoming)?;
        // Rank 0 reads its own message too. Equal weights in another memory layout could sum differently.
        let mut rest: &[u8] = if worker.rank() == 0 {
            &message
        } else {
            &incoming[0]
        };
        Error::check_len(0, rest, bytes)?;
        for Header {
            dtype,
            shape,
            bytes,
        } in batch
        {
            let bytes = rest.split_off(..bytes).unwrap_or_default().to_vec();
            let data = TensorData::try_from_bytes_vec(bytes, shape, dtype);
            received.push(data.map_err(|error| Error::bytes_from(0, error))?);
        }
    }
    Ok(received)
}

struct Reader;

impl Visit for Reader {
    type Output = Result<TensorData>;

    fn visit<const D: usize, K: Basic>(
        &mut self,
        _: String,
        _: Kind,
        param: &Param<Tensor<D, K>>,
    ) -> Self::Output
    where
        Tensor<D, K>: Parameter,
    {
        download(catch_fault(|| param.val())?)
    }
}

impl Weights {
    fn replace<const D: usize, K: Basic>(
        &mut self,
        param: Param<Tensor<D, K>>,
    ) -> Param<Tensor<D, K>>
    where
        Tensor<D, K>: Parameter,
    {
        let Some(data) = self.0.next() else {
            return param;
        };
        let (id, tensor) = (param.id, tensor_for(&param, data));
        // Only loading keeps a parameter's settings without drawing its weights. It also applies
        // the layer's file layout, which these weights are not in, so that is undone.
        param
            .transform_for_load(tensor.clone(), id)
            .map(|loaded| Parameter::set_require_grad(tensor, Parameter::is_require_grad(&loaded)))
    }
}

impl ModuleMapper for Weights {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.replace(param)
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        self.replace(param)
    }

    fn map_bool<const D: usize>(
        &mut self,
        param: Param<Tensor<D, Bool>>,
    ) -> Param<Tensor<D, Bool>> {
        self.replace(param)
    }
}
