//! Layers that multiply integers.

mod backward;
mod config;
mod frozen;
mod linear;
mod loading;
pub(crate) mod modules;
mod multiplier;
mod precision;
mod rounded;
mod stored;
mod weights;

pub use backward::BackwardPrecision;
pub use config::QuantizedLinearConfig;
pub use frozen::FrozenLinear;
pub use linear::QuantizedLinear;
pub use multiplier::QuantizedMultiplier;
pub use precision::LinearPrecision;
pub(crate) use rounded::Rounded;

use crate::Result;

/// `forward` and `Module` cannot return errors, so the layers panic where Burn's would.
#[track_caller]
pub(crate) fn or_panic<T>(layer: &str, result: Result<T>) -> T {
    match result {
        Ok(value) => value,
        Err(error) => panic!("{layer}: {error}"),
    }
}
