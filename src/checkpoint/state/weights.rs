//! A model's tensors by path, in the form that Burn's own records have.
//!
//! Burn's loader is not used. It fails part-way, replaces the parameters' ids that the caller's
//! groups may name, and refuses a column-major layer that has been drawn.

use std::collections::{BTreeMap, HashMap};

use burn::module::Module;
use burn::tensor::{Bytes, TensorData};
use burn_pack::Reader;

use crate::checkpoint::file::File;
use crate::features::{FrozenChecksums, checksum};
use crate::model::tensors::{Form, Replacer, for_each};
use crate::{LinearPrecision, Result};

pub(in crate::checkpoint) const MODEL: &str = "model.bpk";

/// The file of the tensors in which a rank's model differs from the shared one.
pub(in crate::checkpoint) fn model_of(rank: usize) -> String {
    format!("model-{rank}.bpk")
}

pub(in crate::checkpoint) fn checksums(model: &impl Module) -> Result<Vec<u32>> {
    for_each(model, |_, tensor| checksum(tensor))
        .into_iter()
        .collect()
}

/// A file of the tensors whose positions and paths are `wanted`, under the ids that `ids` leads to.
/// `None` if there are none.
pub(in crate::checkpoint) fn file(
    name: impl Into<String>,
    model: &impl Module,
    wanted: impl Fn(usize, &str) -> bool,
    ids: &HashMap<u64, u64>,
) -> Result<Option<File>> {
    let mut positions = 0..;
    let tensors = for_each(model, |path, tensor| {
        positions
            .next()
            .is_some_and(|position| wanted(position, &path))
            .then(|| {
                let (bytes, shape, dtype) = tensor.read(Form::Stored)?.into_parts();
                let id = tensor.id().val();
                let id = *ids.get(&id).unwrap_or(&id);
                Ok(burn_pack::Tensor::new(path, dtype, shape, Some(id), bytes))
            })
    });
    let tensors = tensors.into_iter().flatten().collect::<Result<Vec<_>>>()?;
    let is_needed = !tensors.is_empty();
    Ok(is_needed.then(|| File::tensors(name, |_| Ok(burn_pack::Writer::new(tensors)))))
}

/// Saved tensors that are known to fit a model.
#[derive(Clone)]
pub(in crate::checkpoint) struct SavedTensors {
    /// In the model's order.
    pub tensors: Vec<Option<TensorData>>,
    /// From each parameter's id when it was saved to its id now.
    pub ids: HashMap<u64, u64>,
}

impl SavedTensors {
    /// With a `base`, the file must have all of the model's other tensors.
    pub fn unpack(
        bytes: Vec<u8>,
        model: &impl Module,
        base: Option<&FrozenChecksums>,
    ) -> Result<Self, String> {
        let read = |tensor: burn_pack::Tensor| {
            let (path, dtype, shape, id, bytes) =
                tensor.into_parts().map_err(|error| error.to_string())?;
            let data = TensorData::try_from_bytes(bytes, shape, dtype)
                .map_err(|error| error.to_string())?;
            Ok((path, (id, data)))
        };
        let saved = Reader::from_bytes(Bytes::from_bytes_vec(bytes)).and_then(Reader::into_tensors);
        let saved = saved
            .map_err(|error| error.to_string())?
            .into_iter()
            .map(read);
        let mut saved = saved.collect::<Result<BTreeMap<_, _>, String>>()?;
        refuse_other_precisions(model, |path| {
            saved.contains_key(path) || base.is_some_and(|base| base.contains_key(path))
        })?;

        let another =
            |path: &str, reason: &str| format!("it is of another model: `{path}` {reason}");
        let mut ids = HashMap::new();
        let tensors = for_each(model, |path, tensor| match saved.remove(&path) {
            Some((id, data)) => {
                tensor
                    .accepts(&data)
                    .map_err(|reason| another(&path, &reason))?;
                ids.extend(id.map(|id| (id, tensor.id().val())));
                Ok(Some(data))
            }
            None => match base.map(|base| base.get(&path)) {
                None => Ok(None),
                Some(None) => Err(another(&path, "is not in it")),
                Some(Some(&saved))
                    if saved == checksum(tensor).map_err(|error| error.to_string())? =>
                {
                    Ok(None)
                }
                Some(Some(_)) => Err(format!(
                    "it leaves out the frozen `{path}`, which has other values here; give the model \
                     the base that the run started with, and then load"
                )),
            },
        });
        let tensors = tensors.into_iter().collect::<Result<_, _>>()?;
        match saved.keys().next() {
            Some(path) => Err(another(path, "is not in this one")),
            None => Ok(Self { tensors, ids }),
        }
    }

    /// Takes the tensors that `own` has in place of these.
    pub fn overlay(&mut self, own: Self) {
        for (tensor, own) in self.tensors.iter_mut().zip(own.tensors) {
            *tensor = own.or(tensor.take());
        }
    }

    pub fn into_replacer(self) -> Replacer {
        Replacer::new(self.tensors, Form::Stored)
    }
}

/// A frozen layer at another precision lacks several tensors, none of which would say what to do.
fn refuse_other_precisions(
    model: &impl Module,
    is_saved: impl Fn(&str) -> bool,
) -> Result<(), String> {
    let find = |path: &str| {
        let mut all = LinearPrecision::ALL.into_iter();
        let (own, layer) = all.find_map(|own| Some((own, path.strip_suffix(own.codes_name())?)))?;
        let mut all = LinearPrecision::ALL.into_iter();
        let saved = all.find(|saved| is_saved(&format!("{layer}{}", saved.codes_name())))?;
        let layer = layer.trim_end_matches('.');
        (saved != own).then(|| {
            format!(
                "the layer `{layer}` is frozen as {saved:?} in it, and as {own:?} here; name \
                 `LinearPrecision::{saved:?}` in that layer's config or in the `Plan`"
            )
        })
    };
    let faults = for_each(model, |path, _| find(&path));
    faults.into_iter().flatten().next().map_or(Ok(()), Err)
}
