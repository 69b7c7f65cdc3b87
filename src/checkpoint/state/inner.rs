//! Saves the wrapped optimizer's state, and gives all of it back or none.
//!
//! Burn keys that state by parameter id, which is new in each process, and drops in silence what
//! it cannot match or rebuild.

use std::collections::{BTreeMap, HashMap};
use std::panic::{AssertUnwindSafe, catch_unwind};

use burn::optim::{ModuleOptimizer, OptimizerRecord};
use burn::tensor::{Bytes, DType, Device};
use burn_pack::{Reader, Scalar, Writer};

use crate::BoxError;
use crate::backends::is_gpu;
use crate::checkpoint::file::File;
use crate::comm::panicked;
use crate::model::{Parameter, probe};
use crate::ops::device::catch_fault;

pub(in crate::checkpoint) const OPTIMIZER: &str = "optimizer.bpk";

/// The file of a rank's own optimizer, under the methods in which each rank has one.
pub(in crate::checkpoint) fn optimizer_of(rank: usize) -> String {
    match rank {
        0 => OPTIMIZER.into(),
        _ => format!("optimizer-{rank}.bpk"),
    }
}

/// The state of `optimizer` as it is now, under the ids that `ids` leads to. No values are copied yet.
pub(in crate::checkpoint) fn file(
    name: impl Into<String>,
    optimizer: &ModuleOptimizer,
    parameters: &[Parameter],
    ids: HashMap<u64, u64>,
) -> File {
    // A clone of an optimizer shares its tensors behind an `Arc`, which `for_another_thread` cannot
    // reach. A GPU's record is safe on any thread, and fetches its bytes at their first use.
    // Loaded state lies on the default device until its parameter is stepped.
    if is_gpu(&Device::default()) || parameters.iter().any(|one| is_gpu(&one.device)) {
        let record = catch_fault(|| optimizer.to_record());
        return File::new(name, move || pack(State::from_record(record?)?, &ids));
    }
    // Burn changes no tensor that has two owners, so the clone keeps today's values.
    let optimizer = optimizer.clone();
    File::new(name, move || pack(State::of(&optimizer)?, &ids))
}

/// Refuses now what could not be loaded later.
fn pack(state: State, ids: &HashMap<u64, u64>) -> Result<Bytes, BoxError> {
    let state = state.renamed(ids);
    for tensor in state
        .tensors
        .iter()
        .filter(|tensor| tensor.dtype.is_float())
    {
        let loaded = Device::default().settings().float_dtype.into();
        if tensor.dtype != loaded {
            return Err(
                converted(path_of(&tensor.name, &state.paths), tensor.dtype, loaded).into(),
            );
        }
    }
    state.into_bytes()
}

/// `optimizer` with the state in `bytes`. `ids` leads from the saved ids to today's.
pub(in crate::checkpoint) fn restore(
    optimizer: &ModuleOptimizer,
    bytes: Vec<u8>,
    ids: &HashMap<u64, u64>,
    parameters: &[Parameter],
) -> Result<ModuleOptimizer, BoxError> {
    let saved = State::read(Bytes::from_bytes_vec(bytes))?.renamed(ids);
    saved.check_shapes(optimizer, parameters)?;
    let (mut expected, paths) = (saved.contents(), saved.paths.clone());
    // Burn panics on a tensor whose rank or type is not what the optimizer has under that name.
    let load = |state: State| -> Result<ModuleOptimizer, BoxError> {
        let bytes = state.into_bytes()?;
        let loaded = catch_unwind(AssertUnwindSafe(|| optimizer.clone().from_bytes(bytes)));
        Ok(loaded.map_err(|panic| {
            format!("it is of another optimizer: this one {}", panicked(&*panic))
        })??)
    };
    let (miniature, restored) = (saved.miniature(), load(saved)?);
    // Burn shows what it has kept only by saving it all. On a GPU that also brings a fault to light.
    let probe = if is_gpu(&Device::default()) {
        restored.clone()
    } else {
        load(miniature)?
    };
    let kept = State::of(&probe)?.contents();
    expected.retain(|name, dtype| kept.get(name) != Some(dtype));
    // A tensor makes a better example than Burn's own bookkeeping.
    let Some((name, dtype)) = expected.iter().max_by_key(|(_, dtype)| dtype.is_some()) else {
        return Ok(restored);
    };
    let (path, field) = (
        path_of(name, &paths),
        name.split_once('.').unwrap_or_default().1,
    );
    Err(match (dtype, kept.get(name)) {
        (Some(saved), Some(Some(loaded))) => converted(path, *saved, *loaded),
        _ => format!("it is of another optimizer: this one has no place for `{field}` of `{path}`"),
    }
    .into())
}

fn path_of<'a>(name: &'a str, paths: &'a BTreeMap<String, String>) -> &'a str {
    let id = name.split('.').next().unwrap_or(name);
    paths.get(id).map_or(id, String::as_str)
}

fn converted(path: &str, saved: DType, loaded: DType) -> String {
    let (saved, loaded) = (saved.name(), loaded.name());
    format!(
        "the optimizer's state of `{path}` is {saved}, and Burn would load it as {loaded}, the \
         float type of `Device::default()`; configure that device for {saved}"
    )
}

/// Burn's record of an optimizer. Every name starts with a parameter's id.
struct State {
    tensors: Vec<burn_pack::Tensor>,
    scalars: BTreeMap<String, Scalar>,
    paths: BTreeMap<String, String>,
}

impl State {
    fn of(optimizer: &ModuleOptimizer) -> Result<Self, BoxError> {
        Self::from_record(catch_fault(|| optimizer.to_record())?)
    }

    fn from_record(record: OptimizerRecord) -> Result<Self, BoxError> {
        Self::read(catch_fault(|| record.into_bytes())??)
    }

    fn read(bytes: Bytes) -> Result<Self, BoxError> {
        let reader = Reader::from_bytes(bytes)?;
        let (scalars, paths) = (reader.scalars().clone(), reader.metadata().clone());
        Ok(Self {
            tensors: reader.into_tensors()?,
            scalars,
            paths,
        })
    }

    /// State under an id that is not in `ids` belongs to no parameter, and is dropped.
    fn renamed(self, ids: &HashMap<u64, u64>) -> Self {
        let rename = |name: &str| {
            let (id, rest) = name.split_at(name.find('.').unwrap_or(name.len()));
            let id = *ids.get(&id.parse().ok()?)?;
            Some((format!("{id}{rest}"), id))
        };
        let tensors = self.tensors.into_iter().filter_map(|mut tensor| {
            let (name, id) = rename(&tensor.name)?;
            (tensor.name, tensor.param_id) = (name, Some(id));
            Some(tensor)
        });
        let (scalars, paths) = (self.scalars.into_iter(), self.paths.into_iter());
        Self {
            tensors: tensors.collect(),
            scalars: scalars
                .filter_map(|(name, value)| Some((rename(&name)?.0, value)))
                .collect(),
            paths: paths
                .filter_map(|(id, path)| Some((rename(&id)?.0, path)))
                .collect(),
        }
    }

    /// Burn loads state of any shape, and panics in the next step.
    fn check_shapes(
        &self,
        optimizer: &ModuleOptimizer,
        parameters: &[Parameter],
    ) -> Result<(), BoxError> {
        let by_id: HashMap<_, _> = parameters
            .iter()
            .rev()
            .map(|one| (Some(one.id.val()), one))
            .collect();
        for tensor in &self.tensors {
            let Some(parameter) = by_id
                .get(&tensor.param_id)
                .filter(|one| one.shape != tensor.shape)
            else {
                continue;
            };
            // Some optimizers have state of other shapes, such as a factor for each row.
            let stepped = probe::first_step(optimizer, parameter, parameter.shape.clone(), 1.0);
            let own = stepped.map(|(_, stepped)| Self::of(&stepped)).transpose()?;
            let mut own = own.iter().flat_map(|own| &own.tensors);
            if let Some(own) = own.find(|own| own.name == tensor.name && own.shape != tensor.shape)
            {
                let field = tensor.name.split_once('.').unwrap_or_default().1;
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

    /// The same names, types and ranks, with one value in each tensor.
    fn miniature(&self) -> Self {
        let shrink = |tensor: &burn_pack::Tensor| {
            let (shape, zero) = (
                vec![1; tensor.shape.len()],
                Bytes::from_elems(vec![0u8; tensor.dtype.size()]),
            );
            burn_pack::Tensor::new(
                tensor.name.clone(),
                tensor.dtype,
                shape,
                tensor.param_id,
                zero,
            )
        };
        Self {
            tensors: self.tensors.iter().map(shrink).collect(),
            scalars: self.scalars.clone(),
            paths: self.paths.clone(),
        }
    }

    /// Each name, with its type if it is a tensor.
    fn contents(&self) -> BTreeMap<String, Option<DType>> {
        let tensors = self
            .tensors
            .iter()
            .map(|tensor| (tensor.name.clone(), Some(tensor.dtype)));
        tensors
            .chain(self.scalars.keys().map(|name| (name.clone(), None)))
            .collect()
    }

    fn into_bytes(self) -> Result<Bytes, BoxError> {
        let mut writer = Writer::new(self.tensors);
        for (name, value) in &self.scalars {
            writer = writer.with_scalar(name, *value);
        }
        for (id, path) in &self.paths {
            writer = writer.with_metadata(id, path);
        }
        Ok(writer.into_bytes()?)
    }
}
