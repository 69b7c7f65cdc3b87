//! Finds out what an optimizer does with a parameter, by a step on a stand-in. Burn shows neither
//! an optimizer's groups nor the shapes of its state.

use burn::module::{Devices, Module, ModuleMapper, ModuleVisitor, Param};
use burn::optim::{GradientsParams, ModuleOptimizer, OptimizerRecord};
use burn::tensor::{Device, Shape, Tensor, TensorData};

use super::Parameter;
use crate::ops::device::catch_fault;

/// The weights and the optimizer after a first step from zero, on a gradient that is `gradient`
/// throughout. `None` if the optimizer cannot take it.
pub(crate) fn first_step(
    optimizer: &ModuleOptimizer,
    parameter: &Parameter,
    shape: Shape,
    gradient: f64,
) -> Option<(TensorData, ModuleOptimizer)> {
    let step = match shape.num_dims() {
        1 => step::<1>,
        2 => step::<2>,
        3 => step::<3>,
        4 => step::<4>,
        5 => step::<5>,
        _ => return None,
    };
    let mut fresh = optimizer.clone().load_record(OptimizerRecord::default());
    let weights = catch_fault(|| step(&mut fresh, parameter, shape, gradient)).ok()?;
    Some((weights, fresh))
}

fn step<const D: usize>(
    optimizer: &mut ModuleOptimizer,
    parameter: &Parameter,
    shape: Shape,
    gradient: f64,
) -> TensorData {
    let full = |value| Tensor::<D>::full(shape.clone(), value, &parameter.device);
    let stand_in = StandIn {
        path: parameter.path.clone(),
        param: Param::initialized(parameter.id, full(0.0).autodiff()),
    };
    let mut gradients = GradientsParams::new();
    gradients.register(parameter.id, full(gradient));
    optimizer.step(1.0, stand_in, gradients).param.to_data()
}

/// One parameter at any path.
#[derive(Clone, Debug)]
struct StandIn<const D: usize> {
    path: String,
    param: Param<Tensor<D>>,
}

/// An optimizer only maps it.
impl<const D: usize> Module for StandIn<D> {
    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        mapper.enter_module(&self.path, "");
        let param = mapper.map_float(self.param);
        mapper.exit_module(&self.path, "");
        Self { param, ..self }
    }

    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        visitor.visit_float(&self.param);
    }

    fn collect_devices(&self, devices: Devices) -> Devices {
        self.param.collect_devices(devices)
    }

    fn fork(self, _: &Device) -> Self {
        self
    }

    fn to_device(self, _: &Device) -> Self {
        self
    }

    fn train(self) -> Self {
        self
    }

    fn valid(&self) -> Self {
        self.clone()
    }

    fn materialize(self) -> Self {
        self
    }
}
