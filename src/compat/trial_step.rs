//! Steps an optimizer on a stand-in for one parameter. That also shows the optimizer's groups and the
//! shapes of its state, which Burn hides.

use burn::module::{Devices, Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::optim::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::optim::{GradientsParams, ModuleOptimizer, OptimizerRecord};
use burn::tensor::{DType, Device, Shape, Tensor, TensorData};

/// The weights and the gradient have one value throughout.
#[derive(Clone, Copy)]
pub(crate) struct Trial {
    pub weight: f64,
    pub gradient: f64,
    pub rate: f64,
}

/// The weights and the optimizer after a first step in f32.
/// Returns `None` for a shape with no dimensions, and panics if the optimizer does.
pub(crate) fn trial_step(
    optimizer: &ModuleOptimizer,
    name: (&str, ParamId),
    (shape, device): (Shape, &Device),
    Trial {
        weight,
        gradient,
        rate,
    }: Trial,
) -> Option<(TensorData, ModuleOptimizer)> {
    let mut fresh = without_state(optimizer);
    let full = |value| Tensor::full([shape.num_elements()], value, (device, DType::F32));
    let weights = step_alone(
        &mut fresh,
        rate.into(),
        name,
        &shape,
        [weight, gradient].map(full),
    )?;
    Some((weights.into_data(), fresh))
}

pub(crate) fn without_state(optimizer: &ModuleOptimizer) -> ModuleOptimizer {
    optimizer.clone().load_record(OptimizerRecord::default())
}

/// Steps flat weights on their gradient, as if they were the parameter of that path and id, in that shape.
/// Returns `None` for a number of dimensions that Burn's optimizers do not take.
pub(crate) fn step_alone(
    optimizer: &mut ModuleOptimizer,
    rate: ModuleLearningRate,
    (path, id): (&str, ParamId),
    shape: &Shape,
    [weights, gradient]: [Tensor<1>; 2],
) -> Option<Tensor<1>> {
    macro_rules! step {
        ($($dims:literal)+) => {
            match shape.num_dims() {
                $($dims => {
                    let weights: Tensor<$dims> = weights.reshape(shape.clone());
                    let (path, param) = (path.into(), Param::initialized(id, weights.autodiff()));
                    let mut gradients = GradientsParams::new();
                    gradients.register::<$dims>(id, gradient.reshape(shape.clone()));
                    let stepped = optimizer.step(rate, StandIn { path, param }, gradients).param.val();
                    stepped.without_autodiff().reshape([shape.num_elements()])
                })+
                _ => return None,
            }
        };
    }
    Some(step!(1 2 3 4 5 6 7 8))
}

/// A module with one parameter, at any path.
#[derive(Clone, Debug)]
struct StandIn<const D: usize> {
    path: String,
    param: Param<Tensor<D>>,
}

/// An optimizer calls only `map`, so the other methods do nothing of use.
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

#[cfg(feature = "flex")]
#[test]
fn a_trial_step_uses_the_group_of_its_path() {
    use burn::{module::ParamGroup, optim::AdamConfig, optim::SgdConfig};

    let (group, adam) = (
        ParamGroup::from_path("head.weight"),
        AdamConfig::new().build(),
    );
    let optimizer = SgdConfig::new().init().with_group(group, adam, None);
    let weight = |path| {
        let stepped = trial_step(
            &optimizer,
            (path, ParamId::new()),
            ([1].into(), &Device::flex()),
            Trial {
                weight: 0.0,
                gradient: 4.0,
                rate: 1.0,
            },
        );
        stepped.unwrap().0.iter::<f32>().sum::<f32>().round()
    };
    assert_eq!([weight("head.weight"), weight("body.weight")], [-1.0, -4.0]);
}
