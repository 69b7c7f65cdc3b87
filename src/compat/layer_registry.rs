//! Finds and replaces our layers in any model.
//!
//! Burn's visitors and mappers meet tensors, and never the module that holds them. So while one of
//! ours walks a model, the layers report to a registry that this thread keeps. A walk computes
//! nothing, so Rayon cannot start another task on the thread in the middle of it.

use std::any::Any;
use std::cell::RefCell;
use std::collections::HashMap;

use burn::module::{Module, ModuleMapper, ModuleVisitor};

#[derive(Default)]
struct LayerRegistry {
    path: Vec<String>,
    found: Vec<(String, Box<dyn Any>)>,
    replacements: HashMap<String, Box<dyn Any>>,
}

thread_local! {
    static REGISTRY: RefCell<Option<LayerRegistry>> = const { RefCell::new(None) };
}

fn with_registry<T>(work: impl FnOnce(&mut LayerRegistry) -> T) -> Option<T> {
    REGISTRY.with_borrow_mut(|registry| registry.as_mut().map(work))
}

/// Keeps the registry's path up to date, and removes the registry when it is dropped.
struct PathTracker;

impl Drop for PathTracker {
    fn drop(&mut self) {
        REGISTRY.take();
    }
}

impl ModuleVisitor for PathTracker {
    fn enter_module(&mut self, name: &str, _: &str) {
        with_registry(|registry| registry.path.push(name.into()));
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        with_registry(|registry| registry.path.pop());
    }
}

impl ModuleMapper for PathTracker {
    fn enter_module(&mut self, name: &str, container: &str) {
        ModuleVisitor::enter_module(self, name, container);
    }

    fn exit_module(&mut self, name: &str, container: &str) {
        ModuleVisitor::exit_module(self, name, container);
    }
}

/// Returns the layers of type `L` in the model's order, with paths such as `layers.0.mha.query`.
pub(crate) fn find_layers<L: Any>(model: &impl Module) -> Vec<(String, L)> {
    let mut tracker = PathTracker;
    REGISTRY.set(Some(LayerRegistry::default()));
    model.visit(&mut tracker);
    let typed = |(path, layer): (_, Box<dyn Any>)| Some((path, *layer.downcast().ok()?));
    let found = REGISTRY.take().unwrap_or_default().found;
    found.into_iter().filter_map(typed).collect()
}

/// Returns a copy of `model` that has these layers at their paths.
pub(crate) fn with_layers<M: Module, L: Any>(model: &M, layers: Vec<(String, L)>) -> M {
    let (model, mut registry) = (model.clone(), LayerRegistry::default());
    for (path, layer) in layers {
        registry.replacements.insert(path, Box::new(layer));
    }
    REGISTRY.set(Some(registry));
    model.map(&mut PathTracker)
}

/// A layer calls this when it is visited.
pub(crate) fn register_layer<L: Any + Clone>(layer: &L) {
    with_registry(|LayerRegistry { path, found, .. }| {
        found.push((path.join("."), Box::new(layer.clone())));
    });
}

/// A layer calls this when it is mapped.
pub(crate) fn replacement_layer<L: Any>() -> Option<L> {
    let layer = with_registry(|registry| registry.replacements.remove(&registry.path.join(".")))??;
    Some(*layer.downcast().ok()?)
}

#[cfg(all(test, feature = "flex"))]
mod tests {
    use burn::{module::ParamGroup, nn::SwiGluConfig, tensor::Device};

    use crate::twins::{Plan, SwiGlu};

    #[test]
    fn a_layer_is_found_and_replaced_by_its_path() {
        let mut model = SwiGlu::from(SwiGluConfig::new(4, 2).init(&Device::flex()));
        let plan = Plan::default().with(ParamGroup::from_path("linear_outer.weight"), None);
        plan.apply(&mut model).unwrap();
        assert!(model.linear_inner.precision().is_some());
        assert!(model.linear_outer.precision().is_none());
    }
}
