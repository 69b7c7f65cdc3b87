//! Reaches the twin layers of any model.
//!
//! Burn's visitors and mappers meet tensors, and never the module that holds them. So while one of
//! ours walks a model, the layers report to a tour that this thread keeps. A walk computes nothing,
//! so Rayon cannot start another task on the thread in the middle of it.

use std::cell::RefCell;
use std::collections::HashMap;

use burn::module::{Module, ModuleMapper, ModuleVisitor};

use super::layer::Layer;
use crate::{Error, Result};

/// Layers with their paths, such as `layers.0.mha.query`.
pub(super) type Layers = Vec<(String, Layer)>;

#[derive(Default)]
struct Tour {
    path: Vec<String>,
    found: Layers,
    replacements: HashMap<String, Layer>,
}

thread_local! {
    static TOUR: RefCell<Option<Tour>> = const { RefCell::new(None) };
}

/// The tour lasts as long as it does.
struct Guide;

impl Guide {
    fn start(tour: Tour) -> Self {
        TOUR.set(Some(tour));
        Self
    }
}

impl Drop for Guide {
    fn drop(&mut self) {
        TOUR.take();
    }
}

fn on_tour<T>(work: impl FnOnce(&mut Tour) -> T) -> Option<T> {
    TOUR.with_borrow_mut(|tour| tour.as_mut().map(work))
}

impl ModuleVisitor for Guide {
    fn enter_module(&mut self, name: &str, _: &str) {
        on_tour(|tour| tour.path.push(name.into()));
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        on_tour(|tour| tour.path.pop());
    }
}

impl ModuleMapper for Guide {
    fn enter_module(&mut self, name: &str, container: &str) {
        ModuleVisitor::enter_module(self, name, container);
    }

    fn exit_module(&mut self, name: &str, container: &str) {
        ModuleVisitor::exit_module(self, name, container);
    }
}

/// In the model's order. There is at least one.
pub(super) fn layers_of(model: &impl Module) -> Result<Layers> {
    let mut guide = Guide::start(Tour::default());
    model.visit(&mut guide);
    let found = TOUR.take().map(|tour| tour.found);
    found.filter(|found| !found.is_empty()).ok_or_else(|| {
        let reason = "it has no layer of `burn_compress::twins`; use those in place of Burn's";
        Error::setting("model", reason)
    })
}

pub(super) fn with_layers<M: Module>(model: &M, layers: Layers) -> M {
    let tour = Tour {
        replacements: layers.into_iter().collect(),
        ..Tour::default()
    };
    model.clone().map(&mut Guide::start(tour))
}

/// A layer calls this when it is visited.
pub(super) fn report(layer: &Layer) {
    on_tour(|tour| tour.found.push((tour.path.join("."), layer.clone())));
}

/// A layer calls this when it is mapped.
pub(super) fn replacement() -> Option<Layer> {
    on_tour(|tour| tour.replacements.remove(&tour.path.join("."))).flatten()
}

/// The path of a layer's tensor.
pub(super) fn field_path(layer: &str, field: &str) -> String {
    match layer {
        "" => field.into(),
        _ => format!("{layer}.{field}"),
    }
}
