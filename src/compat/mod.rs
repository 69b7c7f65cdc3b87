//! Everything that relies on how Burn 0.22 behaves in private. Each file has a test that pins it.

mod device_names;
mod handover;
mod layer_registry;
mod lazy_weights;
mod load_errors;
mod running_state;

pub(crate) use device_names::missing_backend;
pub(crate) use handover::for_another_thread;
pub(crate) use layer_registry::{find_layers, register_layer, replacement_layer, with_layers};
pub(crate) use lazy_weights::weight_dims;
pub(crate) use load_errors::fail_load;
pub(crate) use running_state::apply_running_updates;
