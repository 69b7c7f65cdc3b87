//! Keeps equal the tensors that a loop changes without a gradient, such as a codebook.
//!
//! Floats become their mean. Integers and booleans take the values of rank 0, since a mean or a sum
//! of indices is none. A checksum in each step's agreement tells whether there is anything to do.

use std::any::Any;
use std::collections::BTreeSet;

use burn::module::{self, Module, Param};
use burn::tensor::kind::Basic;
use burn::tensor::{Tensor, TensorData};

use super::statistics;
use crate::comm::{Call, Receiver, odd_one_out};
use crate::compat::apply_running_updates;
use crate::compat::device::{catch_fault, download};
use crate::model::tensors::{Form, Replacer, for_each};
use crate::model::walk::{Kind, Visit, address_of, walk};
use crate::model::{Parameter, parameters};
use crate::ops::scan;
use crate::{Error, Result, Worker};

pub(crate) struct BufferSync {
    /// Whether steps merge. A flush always does.
    is_on: bool,
    /// For each tensor of the model, of any kind.
    tensors: Vec<Buffer>,
    /// Whether the last merge found none to differ. Otherwise the next step is likely to change one again.
    is_quiet: bool,
}

#[derive(Default)]
struct Buffer {
    /// Where its `Param` was after the last step, and a clone that keeps others from that place.
    last: Option<(usize, Box<dyn Any + Send>)>,
    checksum: Option<u64>,
    has_changed: bool,
}

struct Found {
    kind: Kind,
    /// Its address and a clone, if it is to be kept equal.
    param: Option<(usize, Box<dyn Any + Send>)>,
    /// Only for integers and booleans.
    checksum: Option<Box<dyn FnOnce() -> Result<u64>>>,
}

struct BufferFinder;

impl Visit for BufferFinder {
    type Output = Found;

    fn visit<const D: usize, K: Basic + 'static>(
        &mut self,
        path: String,
        kind: Kind,
        param: &Param<Tensor<D, K>>,
    ) -> Found
    where
        Tensor<D, K>: module::Parameter,
    {
        // A frozen layer's integers are lazy. Batch norm's statistics have no effect on training.
        let is_state = param.is_initialized()
            && !module::Parameter::is_require_grad(&**param)
            && !statistics::is_of_batch_norm(&path);
        let checksum = |tensor: Tensor<D, K>| -> Box<dyn FnOnce() -> _> {
            Box::new(|| Ok(crc32fast::hash(download(tensor)?.as_bytes()).into()))
        };
        Found {
            kind,
            param: is_state.then(|| (address_of(param), Box::new(param.clone()) as _)),
            checksum: (is_state && kind != Kind::Float).then(|| checksum(param.val())),
        }
    }
}

impl BufferSync {
    pub fn new(is_on: bool) -> Self {
        Self {
            is_on,
            tensors: Vec::new(),
            is_quiet: true,
        }
    }

    /// The first step after a load merges the buffers, in case a delayed mean had a merge pending.
    pub fn resumed(&self) -> Self {
        Self {
            is_quiet: !self.is_on,
            ..Self::new(self.is_on)
        }
    }

    /// A checksum of all such tensors, if there are any. Unless `is_thorough`, it passes over those
    /// that have never changed and that the loop has not replaced, such as a frozen base.
    pub fn digest(
        &mut self,
        model: &impl Module,
        parameters: &[Parameter],
        is_thorough: bool,
    ) -> Result<Option<u32>> {
        if !self.is_on {
            return Ok(None);
        }
        self.refresh(model, parameters, is_thorough)?;
        let checksums = self.tensors.iter().filter_map(|tensor| tensor.checksum);
        let bytes: Vec<u8> = checksums.flat_map(u64::to_le_bytes).collect();
        Ok((!bytes.is_empty()).then(|| crc32fast::hash(&bytes)))
    }

    /// Collective if the agreement has shown that the buffers `differ`, or they did in the step before.
    pub fn after_step<M: Module>(
        &mut self,
        mut model: M,
        parameters: &[Parameter],
        differ: bool,
        worker: &Worker,
    ) -> M {
        if differ || !self.is_quiet {
            // The step is committed, so it is the next call that fails.
            match worker.abort_on_error(self.merged(&model, parameters, worker)) {
                Ok(merged) => model = merged,
                Err(error) => log::warn!("cannot merge the tensors that have no gradient: {error}"),
            }
        }
        // A step gives each tensor a new `Param`, which must not pass for a change by the loop.
        if self.tensors.iter().any(|tensor| tensor.checksum.is_some()) {
            for (tensor, found) in self.tensors.iter_mut().zip(walk(&model, BufferFinder)) {
                tensor.last = found.param;
            }
        }
        model
    }

    /// Returns each tensor's kind.
    fn refresh(
        &mut self,
        model: &impl Module,
        parameters: &[Parameter],
        is_thorough: bool,
    ) -> Result<Vec<Kind>> {
        let mut all_found = walk(model, BufferFinder);
        self.tensors.resize_with(all_found.len(), Buffer::default);
        let mut is_due = Vec::new();
        for (tensor, found) in self.tensors.iter_mut().zip(&mut all_found) {
            let [last, now] = [tensor.last.take(), found.param.take()].map(|both| Some(both?.0));
            tensor.checksum.take_if(|_| now.is_none());
            is_due.push(now.is_some() && (is_thorough || tensor.has_changed || last != now));
        }
        let kinds: Vec<Kind> = all_found.iter().map(|found| found.kind).collect();
        if !is_due.contains(&true) {
            return Ok(kinds);
        }
        apply_running_updates(model);
        let mut floats = checksums(model, parameters, &of_floats(&is_due, &kinds))?.into_iter();
        for ((tensor, found), is_due) in self.tensors.iter_mut().zip(all_found).zip(is_due) {
            let new = match found.kind {
                Kind::Float => floats.next().flatten(),
                _ => (found.checksum.filter(|_| is_due).map(|read| read())).transpose()?,
            };
            if let Some(new) = new {
                tensor.has_changed |= tensor.checksum.replace(new).is_some_and(|old| old != new);
            }
        }
        Ok(kinds)
    }

    /// Collective. `model` with the tensors that differ among the ranks made equal.
    fn merged<M: Module>(
        &mut self,
        model: &M,
        parameters: &[Parameter],
        worker: &Worker,
    ) -> Result<M> {
        let (differs, kinds) = self.compare(model, parameters, false, worker)?;
        self.is_quiet = !differs.contains(&true);
        let model = with_first_integers(model, &differs, &kinds, worker)?;
        let floats = of_floats(&differs, &kinds);
        if !floats.contains(&true) {
            return Ok(model);
        }
        let means = statistics::means(&model, parameters, &floats, worker)?;
        let means = worker.abort_on_error(parameters::send_home(means, parameters))?;
        Ok(parameters::write(model, parameters, means))
    }

    /// Collective. The part of a merge that averaging leaves out.
    pub fn with_equal_integers<M: Module>(
        &mut self,
        model: &M,
        parameters: &[Parameter],
        worker: &Worker,
    ) -> Result<M> {
        if worker.size() == 1 || walk(model, BufferFinder).len() == parameters.len() {
            return Ok(model.clone());
        }
        let (differs, kinds) = self.compare(model, parameters, true, worker)?;
        with_first_integers(model, &differs, &kinds, worker)
    }

    fn compare(
        &mut self,
        model: &impl Module,
        parameters: &[Parameter],
        is_thorough: bool,
        worker: &Worker,
    ) -> Result<(Vec<bool>, Vec<Kind>)> {
        let mut kinds = Vec::new();
        let own = self.refresh(model, parameters, is_thorough).map(|found| {
            kinds = found;
            Vec::from_iter(self.tensors.iter().map(|tensor| tensor.checksum))
        });
        let all = worker.all_gather(Call::Merge, own)?;
        odd_one_out(&all, Vec::len, |odd, usual| {
            format!("its model has {odd} tensors, not {usual}")
        })?;
        let differs = |index: usize| {
            all.iter().all(|rank| rank[index].is_some())
                && all.iter().any(|rank| rank[index] != all[0][index])
        };
        let differs: Vec<bool> = (0..kinds.len()).map(differs).collect();
        for (tensor, differs) in self.tensors.iter_mut().zip(&differs) {
            tensor.has_changed |= differs;
        }
        Ok((differs, kinds))
    }
}

/// Of the chosen parameters, a few at a time, since a frozen base in half precision is widened to be read.
fn checksums(
    model: &impl Module,
    parameters: &[Parameter],
    chosen: &[bool],
) -> Result<Vec<Option<u64>>> {
    const VALUES_AT_ONCE: usize = 1 << 26;
    let mut values = 0;
    let turn = |(parameter, &is_chosen): (&Parameter, &bool)| {
        values += parameter.len() * usize::from(is_chosen);
        is_chosen.then_some(values / VALUES_AT_ONCE)
    };
    let turns: Vec<_> = parameters.iter().zip(chosen).map(turn).collect();
    let mut checksums = vec![None; parameters.len()];
    for turn in BTreeSet::from_iter(turns.iter().flatten()) {
        let chosen: Vec<bool> = turns.iter().map(|other| *other == Some(*turn)).collect();
        let scans = scan::checksums(&parameters::read(model, parameters, &chosen)?)?;
        for (checksum, new) in checksums.iter_mut().zip(scans) {
            *checksum = new.or(*checksum);
        }
    }
    Ok(checksums)
}

/// From a flag for each tensor to one for each float parameter.
fn of_floats(flags: &[bool], kinds: &[Kind]) -> Vec<bool> {
    let floats = flags
        .iter()
        .zip(kinds)
        .filter(|(_, kind)| **kind == Kind::Float);
    floats.map(|(&flag, _)| flag).collect()
}

/// Collective. A copy of `model` in which the integers and booleans that differ are those of rank 0.
fn with_first_integers<M: Module>(
    model: &M,
    differs: &[bool],
    kinds: &[Kind],
    worker: &Worker,
) -> Result<M> {
    let is_wanted = |(&differs, &kind)| differs && kind != Kind::Float;
    let wanted: Vec<bool> = differs.iter().zip(kinds).map(is_wanted).collect();
    if !wanted.contains(&true) {
        return Ok(model.clone());
    }
    let pack = || {
        let mut wanted = wanted.iter();
        let tensors = for_each(model, |_, tensor| {
            (wanted.next() == Some(&true))
                .then(|| tensor.read(Form::Live))
                .transpose()
        });
        let tensors: Vec<Option<TensorData>> = tensors.into_iter().collect::<Result<_>>()?;
        Ok(postcard::to_allocvec(&tensors).expect("it is plain data"))
    };
    let bytes = worker.transfer(Call::Merge, 0, Receiver::All, pack)?;
    let replace = || {
        let tensors = postcard::from_bytes(&bytes.unwrap_or_default())
            .map_err(|error| Error::bytes_from(0, error))?;
        catch_fault(|| model.clone().map(&mut Replacer::new(tensors, Form::Live)))
    };
    worker.abort_on_error(replace())
}
