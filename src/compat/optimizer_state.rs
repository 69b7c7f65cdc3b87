//! Reads and edits the record of an optimizer, whose layout Burn keeps to itself.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use burn::optim::{ModuleOptimizer, OptimizerRecord};
use burn::tensor::{Bytes, DType, TensorData};
use burn_pack::{Reader, Scalar, Writer};

use super::device::catch_fault;
use crate::BoxError;

/// Burn's record of an optimizer. Every name starts with a parameter's id.
#[derive(Default)]
pub(crate) struct OptimizerState {
    pub tensors: Vec<burn_pack::Tensor>,
    pub scalars: BTreeMap<String, Scalar>,
    pub paths: BTreeMap<String, String>,
}

impl OptimizerState {
    pub fn of(optimizer: &ModuleOptimizer) -> Result<Self, BoxError> {
        Self::from_record(catch_fault(|| optimizer.to_record())?, None)
    }

    /// Burn shows a record only as a file. In one at `scratch`, its values take no memory until they are read.
    pub fn from_record(record: OptimizerRecord, scratch: Option<&Path>) -> Result<Self, BoxError> {
        let Some(scratch) = scratch else {
            return Self::read(catch_fault(|| record.into_bytes())??)?.in_small_blocks();
        };
        catch_fault(|| record.save(scratch))??;
        Self::from_reader(Reader::from_file(scratch)?)
    }

    /// Tensors of their own reuse a heap's free memory. One block for all would add to the peak for as long as it lives.
    fn in_small_blocks(mut self) -> Result<Self, BoxError> {
        for tensor in &mut self.tensors {
            let bytes = Bytes::from_bytes_vec(tensor.to_bytes()?.to_vec());
            *tensor = burn_pack::Tensor::new(
                tensor.name.clone(),
                tensor.dtype,
                tensor.shape.clone(),
                tensor.param_id,
                bytes,
            );
        }
        Ok(self)
    }

    pub fn read(bytes: Bytes) -> Result<Self, BoxError> {
        Self::from_reader(Reader::from_bytes(bytes)?)
    }

    fn from_reader(reader: Reader) -> Result<Self, BoxError> {
        let (scalars, paths) = (reader.scalars().clone(), reader.metadata().clone());
        Ok(Self {
            tensors: reader.into_tensors()?,
            scalars,
            paths,
        })
    }

    /// State under an id that is not in `ids` belongs to no parameter, and is dropped.
    pub fn renamed(self, ids: &HashMap<u64, u64>) -> Self {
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

    /// The path of the parameter that an entry is of, and the entry's name within that parameter's state.
    pub fn path_and_field<'a>(&'a self, name: &'a str) -> (&'a str, &'a str) {
        let (id, field) = name.split_once('.').unwrap_or((name, ""));
        (self.paths.get(id).map_or(id, String::as_str), field)
    }

    /// The same names, types and ranks, with one value in each tensor.
    pub fn miniature(&self) -> Self {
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

    /// The values of all float tensors, in the order of their names.
    pub fn floats(mut self) -> Vec<f64> {
        self.tensors.sort_by(|a, b| a.name.cmp(&b.name));
        let read = |tensor: burn_pack::Tensor| {
            let (_, dtype, shape, _, bytes) = tensor.into_parts().ok()?;
            TensorData::try_from_bytes(bytes, shape, dtype)
                .ok()
                .filter(|_| dtype.is_float())
        };
        let tensors = self.tensors.into_iter().filter_map(read);
        tensors
            .flat_map(|data| Vec::from_iter(data.iter::<f64>()))
            .collect()
    }

    /// Each name, with its type if it is a tensor.
    pub fn contents(&self) -> BTreeMap<String, Option<DType>> {
        let tensors = self
            .tensors
            .iter()
            .map(|tensor| (tensor.name.clone(), Some(tensor.dtype)));
        tensors
            .chain(self.scalars.keys().map(|name| (name.clone(), None)))
            .collect()
    }

    pub fn into_bytes(self) -> Result<Bytes, BoxError> {
        Ok(self.into_writer().into_bytes()?)
    }

    pub fn into_writer(self) -> Writer {
        let mut writer = Writer::new(self.tensors);
        for (name, value) in &self.scalars {
            writer = writer.with_scalar(name, *value);
        }
        for (id, path) in &self.paths {
            writer = writer.with_metadata(id, path);
        }
        writer
    }
}

#[cfg(all(test, feature = "flex"))]
mod tests {
    use burn::nn::LinearConfig;
    use burn::optim::{AdamConfig, GradientsParams};
    use burn::tensor::{Device, Tensor};

    use super::*;

    #[test]
    fn every_entry_is_named_by_its_parameters_id() {
        let device = Device::flex().autodiff();
        let (model, mut adam) = (
            LinearConfig::new(2, 3).init(&device),
            AdamConfig::new().init(),
        );
        let (id, loss) = (
            model.weight.id.val(),
            model.forward(Tensor::<2>::ones([1, 2], &device)).sum(),
        );
        let gradients = GradientsParams::from_grads(loss.backward(), &model);
        adam.step(0.1, model, gradients);

        let state = OptimizerState::of(&adam)
            .unwrap()
            .renamed(&[(id, 7)].into());
        assert_eq!(state.tensors.len(), 2);
        for name in state.contents().keys() {
            assert!(
                name.starts_with("7.") && state.path_and_field(name).0 == "weight",
                "{name}"
            );
        }
    }
}
