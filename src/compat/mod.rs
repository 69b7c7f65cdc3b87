//! Everything that relies on how Burn 0.22 behaves in private. Each file has or names a test that pins it.

mod address;
mod depth;
pub(crate) mod device;
mod device_names;
mod gradient_store;
mod handover;
mod layer_registry;
mod lazy_weights;
#[cfg(feature = "train")]
mod learner;
mod load_errors;
#[cfg(feature = "train")]
mod metric_logger;
mod optimizer_state;
#[cfg(feature = "train")]
mod record_mark;
mod running_state;
mod trial_step;

pub(crate) use address::address_of;
pub(crate) use depth::depth_of;
pub(crate) use device_names::missing_backend;
pub(crate) use gradient_store::{Gradient, GradientHook, HookBackward};
pub(crate) use handover::for_another_thread;
pub(crate) use layer_registry::{find_layers, register_layer, replacement_layer, with_layers};
pub(crate) use lazy_weights::{is_column_major, weight_dims, will_train};
#[cfg(feature = "train")]
pub(crate) use learner::{records_of, scheduler_state};
pub(crate) use load_errors::fail_load;
#[cfg(feature = "train")]
pub(crate) use metric_logger::PerEpochLogger;
pub(crate) use optimizer_state::OptimizerState;
#[cfg(feature = "train")]
pub(crate) use record_mark::RecordMark;
pub(crate) use running_state::{FloatSnapshot, apply_running_updates};
pub(crate) use trial_step::{Trial, step_alone, trial_step, without_state};
