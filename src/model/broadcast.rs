//! Gives every rank the weights of rank 0.
//!
//! Burn draws weights lazily from one global generator. So the other ranks never read theirs:
//! they would race with rank 0 for it, and a seed would no longer fix the run.

use burn::module::{Module, ModuleVisitor, Param};
use burn::tensor::{DType, Tensor, TensorData};
use serde::{Deserialize, Serialize};

use super::outline::Outline;
use super::tensors::{AnyTensor, Form, Replacer, for_each};
use super::upload_into;
use crate::comm::{Call, Description, Receiver, odd_one_out};
use crate::compat::apply_running_updates;
use crate::{Error, Result, Worker};

/// One of rank 0's tensors, without its bytes.
#[derive(Serialize, Deserialize)]
struct Header {
    dtype: DType,
    shape: Vec<usize>,
    /// `None` if all ranks have it already.
    bytes: Option<usize>,
}

/// Lets rank 0 build its model and draw its weights while the other ranks wait.
pub(crate) fn build_in_turn<M: Module>(build: impl FnOnce() -> M, worker: &Worker) -> Result<M> {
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

/// A copy of `model` with the weights of rank 0, once every rank's device holds them. The tensors at
/// the positions in `kept` stay as they are. The model's `settings` must be the same on every rank.
pub(crate) fn run<M: Module>(
    model: &M,
    kept: &[usize],
    settings: Result<Description>,
    worker: &Worker,
) -> Result<M> {
    let tensors = fetch(model, settings, worker)?.into_iter().enumerate();
    let tensors = tensors.map(|(position, data)| data.filter(|_| !kept.contains(&position)));
    upload_into(
        model,
        &mut Replacer::new(tensors.collect(), Form::Live),
        Call::Broadcast,
        worker,
    )
}

/// The checksum of each frozen tensor. A base that all ranks have loaded need not travel.
fn fixed_checksums(model: &impl Module, worker: &Worker) -> Vec<Option<u32>> {
    for_each(model, |_, tensor| {
        let data = (worker.size() > 1 && tensor.is_fixed()).then(|| tensor.read(Form::Live));
        Some(crc32fast::hash(data?.ok()?.as_bytes()))
    })
}

/// Those of rank 0's tensors that any rank lacks, in the model's order.
fn fetch(
    model: &impl Module,
    settings: Result<Description>,
    worker: &Worker,
) -> Result<Vec<Option<TensorData>>> {
    let outline = Outline::of(model);
    if outline.is_drawn() {
        apply_running_updates(model);
    }
    // This exchange also holds rank 0 back until every rank is done seeding and building.
    let own = (outline, fixed_checksums(model, worker));
    let all = worker.all_gather(Call::Broadcast, settings.map(|settings| (own, settings)))?;
    let (all, settings): (Vec<_>, Vec<_>) = all.into_iter().unzip();
    let (outlines, checksums): (Vec<_>, Vec<_>) = all.into_iter().unzip();
    Outline::check_alike(&outlines)?;
    odd_one_out(&settings, |own| own, |odd, usual| odd.difference(usual))?;

    // Reading fixes the order in which the weights are drawn, so a lone worker reads them too.
    let (mut bytes, mut positions) = (Vec::new(), 0..);
    let read = |_, tensor: &dyn AnyTensor| {
        let (data, position) = (
            tensor.read(Form::Live)?,
            positions.next().unwrap_or_default(),
        );
        let has_it = |rank: &Vec<Option<u32>>| matches!(rank.get(position), Some(&Some(own)) if Some(own) == checksums[0][position]);
        let sent =
            Some(data.as_bytes()).filter(|_| worker.size() > 1 && !checksums.iter().all(has_it));
        bytes.extend_from_slice(sent.unwrap_or_default());
        Ok(Header {
            dtype: data.dtype(),
            shape: data.shape().to_vec(),
            bytes: sent.map(<[u8]>::len),
        })
    };
    let headers = (worker.rank() == 0).then(|| for_each(model, read));
    let headers: Vec<Header> = worker
        .all_gather(Call::Broadcast, headers.into_iter().flatten().collect())?
        .swap_remove(0);
    let tensors = headers
        .iter()
        .map(|header| (header.dtype, header.shape.as_slice()));
    Outline::check_drawn(&outlines, tensors.collect())?;

    if worker.size() == 1 {
        return Ok(Vec::new());
    }
    let bytes = worker.transfer(Call::Broadcast, 0, Receiver::All, || Ok(bytes))?;
    // Rank 0 reads its own bytes too. Equal weights in another memory layout could sum differently.
    worker.abort_on_error(split(&bytes.unwrap_or_default(), headers))
}

fn split(mut bytes: &[u8], headers: Vec<Header>) -> Result<Vec<Option<TensorData>>> {
    let lens = headers.iter().filter_map(|header| header.bytes);
    Error::check_len(0, bytes, lens.fold(0, usize::saturating_add))?;
    let tensor = |header: Header| {
        let bytes = bytes
            .split_off(..header.bytes?)
            .unwrap_or_default()
            .to_vec();
        Some(
            TensorData::try_from_bytes_vec(bytes, header.shape, header.dtype)
                .map_err(|error| Error::bytes_from(0, error)),
        )
    };
    headers
        .into_iter()
        .map(tensor)
        .map(Option::transpose)
        .collect()
}
