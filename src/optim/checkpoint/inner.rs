//! Saves the wrapped optimizer's state, and gives all of it back or none.
//!
//! Burn keys that state by parameter id, which is new in each process, and drops in silence what
//! it cannot match or rebuild.

use std::collections::{BTreeMap, HashMap};

use burn::optim::ModuleOptimizer;
use burn::tensor::{Bytes, DType, Device};
use burn_pack::{Reader, Writer};

use crate::BoxError;

/// Refuses now what could not be loaded later.
pub(super) fn pack(optimizer: &ModuleOptimizer) -> Result<Bytes, BoxError> {
    let bytes = optimizer.into_bytes()?;
    let saved = Reader::from_bytes(bytes.clone())?;
    let paths = saved.metadata().clone();
    for tensor in saved
        .into_tensors()?
        .iter()
        .filter(|tensor| tensor.dtype.is_float())
    {
        let loaded = Device::default().settings().float_dtype.into();
        if tensor.dtype != loaded {
            return Err(converted(path_of(&tensor.name, &paths), tensor.dtype, loaded).into());
        }
    }
    Ok(bytes)
}

/// `optimizer` with the state in `bytes`. `ids` leads from the saved ids to today's.
pub(super) fn restore(
    optimizer: &ModuleOptimizer,
    bytes: Vec<u8>,
    ids: &HashMap<u64, u64>,
) -> Result<ModuleOptimizer, BoxError> {
    let saved = Reader::from_bytes(Bytes::from_bytes_vec(bytes))?;
    // Names start with the id. State under any other id was already of no use when it was saved.
    let rename = |name: &str| {
        let (id, rest) = name.split_at(name.find('.').unwrap_or(name.len()));
        let id = *ids.get(&id.parse().ok()?)?;
        Some((format!("{id}{rest}"), id))
    };
    let paths = saved.metadata().iter();
    let paths: BTreeMap<String, String> = paths
        .filter_map(|(id, path)| Some((rename(id)?.0, path.clone())))
        .collect();
    let scalars = saved.scalars().iter();
    let scalars: Vec<_> = scalars
        .filter_map(|(name, &value)| Some((rename(name)?.0, value)))
        .collect();
    let tensors = saved.into_tensors()?.into_iter().filter_map(|mut tensor| {
        let (name, id) = rename(&tensor.name)?;
        (tensor.name, tensor.param_id) = (name, Some(id));
        Some(tensor)
    });
    let tensors: Vec<_> = tensors.collect();

    let mut expected = contents(&tensors, scalars.iter().map(|(name, _)| name));
    let mut writer = Writer::new(tensors);
    for (name, value) in &scalars {
        writer = writer.with_scalar(name, *value);
    }
    for (id, path) in &paths {
        writer = writer.with_metadata(id, path);
    }
    let restored = optimizer.clone().from_bytes(writer.into_bytes()?)?;

    let kept = Reader::from_bytes(restored.into_bytes()?)?;
    let kept_scalars = kept.scalars().clone();
    let kept = contents(&kept.into_tensors()?, kept_scalars.keys());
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

/// Each name, with its type if it is a tensor.
fn contents<'a>(
    tensors: &[burn_pack::Tensor],
    scalars: impl Iterator<Item = &'a String>,
) -> BTreeMap<String, Option<DType>> {
    let tensors = tensors
        .iter()
        .map(|tensor| (tensor.name.clone(), Some(tensor.dtype)));
    tensors
        .chain(scalars.map(|name| (name.clone(), None)))
        .collect()
}
