//! Finds out what an optimizer does with one of a model's parameters.

use burn::optim::ModuleOptimizer;
use burn::tensor::{Shape, TensorData};

use super::Parameter;
use crate::compat::device::catch_fault;
use crate::compat::trial_step;

/// A [`trial_step`] on `parameter`. Returns `None` if the optimizer cannot take it.
pub(crate) fn first_step(
    optimizer: &ModuleOptimizer,
    Parameter {
        path, id, device, ..
    }: &Parameter,
    shape: Shape,
    gradient: f64,
) -> Option<(TensorData, ModuleOptimizer)> {
    catch_fault(|| trial_step(optimizer, (path, *id), (shape, device), gradient)).ok()?
}
