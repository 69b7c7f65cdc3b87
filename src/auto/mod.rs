//! Forecasts what each codec adds to a step, and picks one while the compression is `auto`.

mod forecast;
mod rehearsal;
mod selector;
mod tuner;

pub use forecast::{CodecForecast, Forecast};
pub(crate) use tuner::Auto;
