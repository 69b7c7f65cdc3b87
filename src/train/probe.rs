//! Tells batches apart by what a model makes of them, since Burn gives no other way to look into one.

use std::any::{Any, type_name};
use std::collections::HashMap;
use std::sync::Arc;

use burn::module::{ModuleMapper, Param, ParamId};
use burn::tensor::{DType, Tensor, TensorData};
use burn::train::{InferenceStep, LearnerModel};
use serde::{Deserialize, Serialize};

use super::data::{Loader, batches_of, race, slice_of};
use super::packing::{Packing, Packings, tensors_of};
use crate::BoxError;
use crate::backends::is_gpu;
use crate::compat::device::catch_fault;
use crate::model::{Parameter, parameters};

/// A larger tensor without a gradient is taken for a frozen weight, and is not copied.
const LARGEST_STATE: usize = 1 << 16;

/// For each tensor of an output, a weighted sum and how far rounding may move it.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Fingerprint(Vec<(f64, f64)>);

impl PartialEq for Fingerprint {
    fn eq(&self, other: &Self) -> bool {
        let mut pairs = self.0.iter().zip(&other.0);
        self.0.len() == other.0.len() && pairs.all(|(a, b)| (a.0 - b.0).abs() <= a.1.max(b.1))
    }
}

pub(super) struct Probe<M: LearnerModel> {
    /// Its weights are fixed, so it is the same on every rank and in every run.
    model: M,
    packing: Option<Arc<Packing<<M as InferenceStep>::Output>>>,
    tolerance: f64,
}

/// A number from -1 to 1. It must stay as it is, since checkpoints hold fingerprints.
fn noise(index: usize) -> f64 {
    let bits = (index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    (bits >> 32) as i32 as f64 / f64::from(i32::MAX)
}

struct FixedWeights(HashMap<ParamId, Parameter>);

impl ModuleMapper for FixedWeights {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let Some(one) = self.0.get(&param.id) else {
            return param;
        };
        // These sizes keep the input's signal alive through many layers, and variances positive.
        let (dims, len): ([usize; D], _) = (one.shape.dims(), one.len());
        let is_shift = (["bias", "beta", "mean"].iter()).any(|end| one.path.ends_with(end));
        let (centre, spread) = match D {
            1 => (if is_shift { 0.0 } else { 1.0 }, 0.1),
            2 => (0.0, (3.0 / dims[0] as f64).sqrt()),
            _ => (0.0, (3.0 * dims[0] as f64 / len as f64).sqrt()),
        };
        let values = (0..len).map(|index| (centre + spread * noise(len + index)) as f32);
        let data = TensorData::new(values.collect(), dims);
        param.map(|old| Tensor::from_data(data, (&old.device(), old.dtype())))
    }
}

impl<M: LearnerModel> Probe<M> {
    pub fn new(model: &M, packings: &Packings) -> Self {
        let all = parameters::list(model);
        let is_coarse = |one: &Parameter| is_gpu(&one.device) || one.is_narrower_than(DType::F32);
        let tolerance = if all.iter().any(is_coarse) {
            2e-2
        } else {
            1e-4
        };
        let can_change = |one: &Parameter| {
            one.dtype.is_float() && (one.is_trained || one.len() <= LARGEST_STATE)
        };
        let chosen = all.into_iter().filter(can_change).map(|one| (one.id, one));
        Self {
            model: model.valid().map(&mut FixedWeights(chosen.collect())),
            packing: packings.get(),
            tolerance,
        }
    }

    /// The fingerprint of one item, if the loader has slices.
    pub fn item<B: 'static>(&self, loader: &Loader<B>, index: usize) -> Option<Fingerprint> {
        let slice = slice_of(loader, index..index + 1)?;
        let batch = batches_of(&slice).next()?.ok()?;
        self.fingerprint(batch.input).ok()
    }

    /// `None` if a short batch has overtaken a full one, as it does with several workers. Batches of one
    /// item have no short one, so their fingerprints are returned for a comparison.
    pub fn race<B: 'static>(&self, loader: &Loader<B>) -> Option<Vec<Fingerprint>> {
        let (mut is_in_order, mut prints) = (true, Vec::new());
        race(loader, |size, first| match size {
            1 => prints.extend(self.fingerprint(first.input)),
            _ => is_in_order &= first.items > 1,
        });
        is_in_order.then_some(prints)
    }

    pub fn fingerprint<B: 'static>(&self, batch: B) -> Result<Fingerprint, BoxError> {
        let Ok(batch) = (Box::new(batch) as Box<dyn Any>).downcast() else {
            return Err("`InferenceStep` takes another type of batch".into());
        };
        let Some(packing) = &self.packing else {
            let name = type_name::<<M as InferenceStep>::Output>();
            return Err(format!("a `{name}` cannot be read without `with_output`").into());
        };
        let output = catch_fault(|| InferenceStep::step(&self.model, *batch))?;
        let Some(tensors) = catch_fault(|| tensors_of(&output))? else {
            let checksum = crc32fast::hash(&(packing.pack)(&output)?);
            return Ok(Fingerprint(vec![(checksum.into(), 0.0)]));
        };
        let sums = tensors.iter().map(|data| {
            let (mut sum, mut squares) = (0.0, 0.0);
            for (index, value) in data.iter::<f64>().enumerate() {
                // Masked logits are infinite, or nearly so.
                let value = if value.abs() < 1e30 { value } else { 0.0 };
                (sum, squares) = (sum + noise(index) * value, squares + value * value);
            }
            let tolerance = if data.dtype().is_float() {
                self.tolerance
            } else {
                0.0
            };
            (sum, tolerance * f64::sqrt(squares))
        });
        Ok(Fingerprint(sums.collect()))
    }
}
