//! Labels an inner optimizer that holds only a share, since its state does not say which values it is of.
//!
//! The label is the path of a parameter that no model has. So it stays in every clone and record that a user
//! makes, and our checkpoints drop it.

use std::ops::Range;

use burn::module::ParamId;
use burn::optim::ModuleOptimizer;
use burn::tensor::{Shape, Tensor};

use crate::BoxError;
use crate::compat::{OptimizerState, step_alone};
use crate::model::Parameter;

const ID: u64 = u64::from_le_bytes(*b"oneshare");

pub(crate) struct ShareLabel(String);

impl ShareLabel {
    pub fn new(parameters: &[Parameter], stripes: &[Range<usize>]) -> Self {
        let paths = parameters.iter().map(|one| &one.path);
        let owned = Vec::from_iter(paths.zip(stripes).filter(|(_, stripe)| !stripe.is_empty()));
        Self(format!(
            "__share-{:08x}",
            crc32fast::hash(format!("{owned:?}").as_bytes())
        ))
    }

    /// Refuses the state of another share. Returns whether it has this label already.
    pub fn check(&self, state: &OptimizerState) -> Result<bool, BoxError> {
        match state.paths.get(&ID.to_string()) {
            Some(label) if *label != self.0 => Err(
                "it holds only the share of another rank or another model; to get a whole one, call \
                 `save_checkpoint` with the old model, load that on one worker, and take its `inner()`"
                    .into(),
            ),
            label => Ok(label.is_some()),
        }
    }

    pub fn put_on(&self, inner: &mut ModuleOptimizer, like: &Parameter) {
        let (name, shape) = ((&*self.0, ParamId::from(ID)), Shape::from([2, 2]));
        let ones = || Tensor::ones([4], &like.device);
        step_alone(inner, 0.0.into(), name, &shape, [ones(), ones()]);
    }
}
