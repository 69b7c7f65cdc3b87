//! Finds out what an optimizer does with a parameter, by a step on a stand-in. Burn shows neither
//! an optimizer's groups nor the shapes of its state.

use burn::module::{Devices, Module, ModuleMapper, ModuleVisitor, Param, ParamId};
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
/// Returns `None` for a shape with no dimensions or over five, and panics if the optimizer does.
pub(crate) fn trial_step(
    optimizer: &ModuleOptimizer,
    (path, id): (&str, ParamId),
    (shape, device): (Shape, &Device),
    Trial {
        weight,
        gradient,
        rate,
    }: Trial,
) -> Option<(TensorData, ModuleOptimizer)> {
    let mut fresh = optimizer.clone().load_record(OptimizerRecord::default());
    macro_rules! step {
        ($($dims:literal)+) => {
            match shape.num_dims() {
                $($dims => {
                    let full = |value| Tensor::<$dims>::full(shape.clone(), value, (device, DType::F32));
                    let (path, param) = (path.into(), Param::initialized(id, full(weight).autodiff()));
                    let mut gradients = GradientsParams::new();
                    gradients.register(id, full(gradient));
                    fresh.step(rate, StandIn { path, param }, gradients).param.to_data()
                })+
                _ => return None,
            }
        };
    }
    Some((step!(1 2 3 4 5), fresh))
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
