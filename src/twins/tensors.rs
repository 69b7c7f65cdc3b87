//! A model's float tensors by path, with what kind of module holds each.

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::tensor::Tensor;

use crate::compat::{address_of, is_column_major, will_train};

/// Where a tensor is in its model.
#[derive(Clone, Default)]
pub(super) struct Place {
    /// The names, each with the type of the module that has it.
    steps: Vec<(String, String)>,
}

impl Place {
    pub fn path(&self) -> String {
        Vec::from_iter(self.steps.iter().map(|(name, _)| name.as_str())).join(".")
    }

    pub fn is_linear_weight(&self) -> bool {
        matches!(self.steps.last(), Some((name, holder)) if name == "weight" && holder == "Struct:Linear")
    }

    /// Whether it is the weight of a kind of layer that can be a model's head.
    pub fn is_layer_weight(&self) -> bool {
        let is_convolution = |holder: &str| {
            ["Struct:Conv", "Struct:DeformConv"]
                .iter()
                .any(|start| holder.starts_with(start))
        };
        self.is_linear_weight()
            || matches!(self.steps.last(), Some((name, holder)) if name == "weight" && is_convolution(holder))
    }

    pub fn is_in_adapter(&self) -> bool {
        self.is_in("Reparameterization")
    }

    fn is_in(&self, kind: &str) -> bool {
        self.steps.iter().any(|(_, holder)| holder == kind)
    }
}

/// A closure cannot be generic over the rank.
pub(super) trait Change {
    fn change<const D: usize>(
        &mut self,
        place: &Place,
        param: Param<Tensor<D>>,
    ) -> Param<Tensor<D>>;
}

pub(super) struct Found {
    pub place: Place,
    pub id: ParamId,
    pub shape: Vec<usize>,
    pub is_lazy: bool,
    /// Returns the flat values. It draws them if they are lazy.
    pub read: Box<dyn Fn() -> Tensor<1>>,
    pub is_trained: bool,
    /// That of its drawn values, for as long as this lives.
    address: Option<usize>,
}

struct Walker<T>(Place, T);

impl ModuleVisitor for Walker<Vec<Found>> {
    fn enter_module(&mut self, name: &str, holder: &str) {
        self.0.steps.push((name.into(), holder.into()));
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.0.steps.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let (param, mut shape) = (param.clone(), param.lazy_shape());
        if !param.is_initialized() && is_column_major(&param) {
            shape = [shape[1], shape[0]].into();
        }
        self.1.push(Found {
            place: self.0.clone(),
            id: param.id,
            shape: shape.to_vec(),
            is_lazy: !param.is_initialized(),
            is_trained: will_train(&param),
            address: param.is_initialized().then(|| address_of(&param)),
            read: Box::new(move || param.val().reshape([shape.num_elements()])),
        });
    }
}

impl<C: Change> ModuleMapper for Walker<&mut C> {
    fn enter_module(&mut self, name: &str, holder: &str) {
        self.0.steps.push((name.into(), holder.into()));
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.0.steps.pop();
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.1.change(&self.0, param)
    }
}

/// Lazy tensors stay undrawn.
pub(super) fn floats_of(model: &impl Module) -> Vec<Found> {
    let mut walker = Walker(Place::default(), Vec::new());
    model.visit(&mut walker);
    walker.1
}

/// The ids of the model's `RunningState`s. Each visit wraps one in a new `Param`, as it does the bias of a frozen layer.
pub(super) fn running_states_of(model: &impl Module) -> Vec<ParamId> {
    let (first, second) = (floats_of(model), floats_of(model));
    let is_running = |(first, second): &(&Found, &Found)| {
        first.address != second.address && !first.place.is_in("Struct:FrozenLinear")
    };
    first
        .iter()
        .zip(&second)
        .filter(is_running)
        .map(|(one, _)| one.id)
        .collect()
}

pub(super) fn changed<M: Module>(model: M, change: &mut impl Change) -> M {
    model.map(&mut Walker(Place::default(), change))
}
