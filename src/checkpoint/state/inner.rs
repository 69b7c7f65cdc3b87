//! Saves the wrapped optimizer's state, and gives all of it back or none.
//!
//! Burn keys that state by parameter id, which is new in each process, and drops in silence what
//! it cannot match or rebuild.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use burn::optim::ModuleOptimizer;
use burn::tensor::{Bytes, DType, Device};

use crate::BoxError;
use crate::backends::is_gpu;
use crate::checkpoint::file::File;
use crate::comm::panicked;
use crate::compat::device::catch_fault;
use crate::compat::{OptimizerState, Trial};
use crate::model::{Parameter, probe};

pub(in crate::checkpoint) const OPTIMIZER: &str = "optimizer.bpk";

/// The file of a rank's own optimizer, under the methods in which each rank has one.
pub(in crate::checkpoint) fn optimizer_of(rank: usize) -> String {
    match rank {
        0 => OPTIMIZER.into(),
        _ => format!("optimizer-{rank}.bpk"),
    }
}

/// The state of `optimizer` as it is now, under the ids that `ids` leads to. No values are copied yet.
/// `complete` may add to it, or refuse it.
pub(in crate::checkpoint) fn file(
    name: impl Into<String>,
    optimizer: &ModuleOptimizer,
    parameters: &[Parameter],
    ids: HashMap<u64, u64>,
    complete: impl FnOnce(&mut OptimizerState) -> Result<(), BoxError> + Send + 'static,
) -> File {
    // A clone of an optimizer shares its tensors behind an `Arc`, which `for_another_thread` cannot
    // reach. A GPU's record is safe on any thread, and fetches its bytes at their first use.
    // Loaded state lies on the default device until its parameter is stepped.
    if is_gpu(&Device::default()) || parameters.iter().any(|one| is_gpu(&one.device)) {
        let record = catch_fault(|| optimizer.to_record());
        return File::tensors(name, move |scratch| {
            pack(
                OptimizerState::from_record(record?, scratch)?,
                &ids,
                complete,
            )
        });
    }
    // Burn changes no tensor that has two owners, so the clone keeps today's values.
    let optimizer = optimizer.clone();
    File::tensors(name, move |scratch| {
        let record = catch_fault(move || optimizer.to_record())?;
        pack(
            OptimizerState::from_record(record, scratch)?,
            &ids,
            complete,
        )
    })
}

/// Refuses now what could not be loaded later.
fn pack(
    mut state: OptimizerState,
    ids: &HashMap<u64, u64>,
    complete: impl FnOnce(&mut OptimizerState) -> Result<(), BoxError>,
) -> Result<burn_pack::Writer, BoxError> {
    for tensor in state.tensors.iter().filter(|tensor| {
        tensor.dtype.is_float() && tensor.param_id.is_some_and(|id| ids.contains_key(&id))
    }) {
        let loaded = Device::default().settings().float_dtype.into();
        if tensor.dtype != loaded {
            return Err(
                converted(state.path_and_field(&tensor.name).0, tensor.dtype, loaded).into(),
            );
        }
    }
    complete(&mut state)?;
    Ok(state.renamed(ids).into_writer())
}

/// `ids` leads from the saved ids to today's.
pub(in crate::checkpoint) fn read(
    bytes: Vec<u8>,
    ids: &HashMap<u64, u64>,
) -> Result<OptimizerState, BoxError> {
    Ok(OptimizerState::read(Bytes::from_bytes_vec(bytes))?.renamed(ids))
}

/// `optimizer` with the `saved` state.
pub(in crate::checkpoint) fn restore(
    optimizer: &ModuleOptimizer,
    saved: OptimizerState,
    parameters: &[Parameter],
) -> Result<ModuleOptimizer, BoxError> {
    check_shapes(&saved, optimizer, parameters)?;
    let (mut expected, names) = (saved.contents(), saved.miniature());
    // Burn panics on a tensor whose rank or type is not what the optimizer has under that name.
    let load = |state: OptimizerState| -> Result<ModuleOptimizer, BoxError> {
        let bytes = state.into_bytes()?;
        let loaded = catch_unwind(AssertUnwindSafe(|| optimizer.clone().from_bytes(bytes)));
        Ok(loaded.map_err(|panic| {
            format!("it is of another optimizer: this one {}", panicked(&*panic))
        })??)
    };
    let restored = load(saved)?;
    // Burn shows what it has kept only by saving it all. On a GPU that also brings a fault to light.
    let probe = if is_gpu(&Device::default()) {
        restored.clone()
    } else {
        load(names.miniature())?
    };
    let kept = OptimizerState::of(&probe)?.contents();
    expected.retain(|name, dtype| kept.get(name) != Some(dtype));
    // A tensor makes a better example than Burn's own bookkeeping.
    let Some((name, dtype)) = expected.iter().max_by_key(|(_, dtype)| dtype.is_some()) else {
        return Ok(restored);
    };
    let (path, field) = names.path_and_field(name);
    Err(match (dtype, kept.get(name)) {
        (Some(saved), Some(Some(loaded))) => converted(path, *saved, *loaded),
        _ => format!("it is of another optimizer: this one has no place for `{field}` of `{path}`"),
    }
    .into())
}

fn converted(path: &str, saved: DType, loaded: DType) -> String {
    let (saved, loaded) = (saved.name(), loaded.name());
    format!(
        "the optimizer's state of `{path}` is {saved}, and Burn would load it as {loaded}, the \
         float type of `Device::default()`; configure that device for {saved}"
    )
}

/// Burn loads state of any shape, and panics in the next step.
fn check_shapes(
    saved: &OptimizerState,
    optimizer: &ModuleOptimizer,
    parameters: &[Parameter],
) -> Result<(), BoxError> {
    let by_id: HashMap<_, _> = parameters
        .iter()
        .rev()
        .map(|one| (Some(one.id.val()), one))
        .collect();
    for tensor in &saved.tensors {
        let Some(parameter) = by_id
            .get(&tensor.param_id)
            .filter(|one| one.shape != tensor.shape)
        else {
            continue;
        };
        // Some optimizers have state of other shapes, such as a factor for each row.
        let trial = Trial {
            weight: 0.0,
            gradient: 1.0,
            rate: 1.0,
        };
        let stepped = probe::first_step(optimizer, parameter, parameter.shape.clone(), trial);
        let own = stepped
            .map(|(_, stepped)| OptimizerState::of(&stepped))
            .transpose()?;
        let mut own = own.iter().flat_map(|own| &own.tensors);
        if let Some(own) = own.find(|own| own.name == tensor.name && own.shape != tensor.shape) {
            let field = saved.path_and_field(&tensor.name).1;
            let (path, found, wanted) = (
                &parameter.path,
                tensor.shape.as_slice(),
                own.shape.as_slice(),
            );
            return Err(
                format!("`{field}` of `{path}` has shape {found:?}, not {wanted:?}").into(),
            );
        }
    }
    Ok(())
}
