//! Keeps a `Param` that is cloned into several places one parameter.
//!
//! While its clones are one leaf of the graph, the first gets the gradient of all. Burn's optimizers
//! update only that one, and any mapper makes a leaf of each, so they must be joined again.

use std::any::Any;

use burn::module::{Module, ModuleMapper, Param};
use burn::tensor::Tensor;

use super::parameters::{self, Parameter, Tie};
use crate::Result;
use crate::ops::scan::are_equal;

/// Makes the clones of each trained `Param` one parameter again, with the values of the first.
///
/// [`CompressedOptimizer`](crate::CompressedOptimizer) does this by itself in a broadcast, a step
/// and a load. Call it when Burn has had the model since: after `fork`, `train`, `load_file`, or a
/// step of the [inner optimizer](crate::CompressedOptimizer::inner_mut).
///
/// ```
/// use burn::{module::Param, prelude::*};
///
/// let weight = Param::from_tensor(Tensor::<1>::ones([1], &Device::flex().autodiff()));
/// let model = burn_compress::retie([weight.clone(), weight].fork(&Device::flex()));
/// let grads = (model[0].val() + model[1].val()).backward();
/// assert_eq!(model[0].grad(&grads).unwrap().into_scalar::<f32>(), 2.0);
/// ```
#[must_use]
pub fn retie<M: Module>(model: M) -> M {
    let parameters = parameters::list(&model);
    join(model, &parameters, |index, tie| {
        can_join(&parameters, index, tie)
    })
}

/// After a step, joins the clones that were one tensor when `parameters` were listed.
pub(crate) fn restore<M: Module>(model: M, parameters: &[Parameter]) -> M {
    join(model, parameters, |_, tie| !tie.is_loose)
}

/// After a load, joins the clones that have the same values. Clones that differ are not meant to be one.
pub(super) fn join_equal<M: Module>(model: M) -> Result<M> {
    let parameters = parameters::list(&model);
    let mut is_equal = vec![false; parameters.len()];
    for (index, parameter) in parameters.iter().enumerate() {
        if let Some(tie) = parameter
            .tie
            .filter(|&tie| can_join(&parameters, index, tie))
        {
            let pair = (0..parameters.len()).map(|other| [tie.first, index].contains(&other));
            let weights = parameters::read(&model, &parameters, &Vec::from_iter(pair))?;
            is_equal[index] = are_equal(&weights[tie.first..][..1], &weights[index..][..1])?;
        }
    }
    Ok(join(model, &parameters, |index, _| is_equal[index]))
}

fn can_join(parameters: &[Parameter], index: usize, tie: Tie) -> bool {
    let (first, other) = (&parameters[tie.first], &parameters[index]);
    let is_alike =
        (&first.shape, first.dtype, &first.device) == (&other.shape, other.dtype, &other.device);
    tie.is_loose && first.is_trained && is_alike
}

fn join<M: Module>(model: M, parameters: &[Parameter], joins: impl Fn(usize, Tie) -> bool) -> M {
    struct Joiner {
        firsts: Vec<Option<usize>>,
        seen: Vec<Box<dyn Any>>,
    }
    impl ModuleMapper for Joiner {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            let first = self.firsts.get(self.seen.len()).copied().flatten();
            let first = first.and_then(|first| self.seen[first].downcast_ref().cloned());
            self.seen.push(Box::new(param.clone()));
            first.unwrap_or(param)
        }
    }
    let first_of = |(index, parameter): (usize, &Parameter)| {
        let tie = parameter.tie.filter(|&tie| joins(index, tie))?;
        Some(tie.first)
    };
    let firsts: Vec<_> = parameters.iter().enumerate().map(first_of).collect();
    // Mapping would drop caches, such as a `QuantizedLinear`'s packed weights.
    if firsts.iter().all(Option::is_none) {
        return model;
    }
    let seen = Vec::new();
    model.map(&mut Joiner { firsts, seen })
}
