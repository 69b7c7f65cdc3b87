//! The parts of Burn's module traits that our layers write by hand.

use burn::module::{Module, ModuleMapper, ModuleVisitor};

pub(crate) fn visit_field(
    visitor: &mut impl ModuleVisitor,
    [name, container]: [&str; 2],
    field: &impl Module,
) {
    visitor.enter_module(name, container);
    field.visit(visitor);
    visitor.exit_module(name, container);
}

pub(crate) fn map_field<F: Module>(
    mapper: &mut impl ModuleMapper,
    [name, container]: [&str; 2],
    field: F,
) -> F {
    mapper.enter_module(name, container);
    let field = field.map(mapper);
    mapper.exit_module(name, container);
    field
}

/// Makes a type the module that is its one field. Deriving would add a step to each path, and hide
/// the name by which Burn's PyTorch adapter knows to transpose.
macro_rules! module_like_its_field {
    ($wrapper:ty) => {
        impl burn::module::Module for $wrapper {
            fn collect_devices(&self, devices: burn::module::Devices) -> burn::module::Devices {
                self.0.collect_devices(devices)
            }

            fn fork(self, device: &burn::tensor::Device) -> Self {
                Self(self.0.fork(device))
            }

            fn to_device(self, device: &burn::tensor::Device) -> Self {
                Self(self.0.to_device(device))
            }

            fn train(self) -> Self {
                Self(self.0.train())
            }

            fn valid(&self) -> Self {
                Self(self.0.valid())
            }

            fn materialize(self) -> Self {
                Self(self.0.materialize())
            }

            fn num_params(&self) -> usize {
                self.0.num_params()
            }

            fn visit<V: burn::module::ModuleVisitor>(&self, visitor: &mut V) {
                self.0.visit(visitor);
            }

            fn map<M: burn::module::ModuleMapper>(self, mapper: &mut M) -> Self {
                Self(self.0.map(mapper))
            }
        }
    };
}

macro_rules! display_on_one_line {
    ($layer:ty) => {
        impl burn::module::ModuleDisplay for $layer {
            fn custom_settings(&self) -> Option<burn::module::DisplaySettings> {
                Some(burn::module::DisplaySettings::new().with_new_line_after_attribute(false))
            }
        }

        impl std::fmt::Display for $layer {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(&burn::module::ModuleDisplay::format(
                    self,
                    Default::default(),
                ))
            }
        }
    };
}

pub(crate) use {display_on_one_line, module_like_its_field};
