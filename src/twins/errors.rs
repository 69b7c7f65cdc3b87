//! Measures what rounding does to each layer.

use std::fmt;
use std::sync::Arc;

use burn::module::Module;

use super::form::{Form, Mode};
use super::layer::field_path;
use super::meter::Meters;
use super::{Plan, siblings};
use crate::compat::with_layers;
use crate::{Error, LinearPrecision, Result};

/// How far one layer's integer outputs are from its float ones.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LayerError {
    /// The path of its weights, as a rule of a [`Plan`] sees it.
    pub path: String,
    /// The precision that was measured.
    pub precision: LinearPrecision,
    /// The relative L2 distance over all its calls. For a table, the larger of its two uses.
    pub error: f64,
    /// The output, or the row of a table, that is furthest off for its own size. A small channel hardly
    /// counts in [`error`](Self::error).
    pub worst_channel: usize,
    /// That channel's relative L2 distance. On few samples it is high by chance, so give it hundreds.
    pub channel_error: f64,
}

impl fmt::Display for LayerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [whole, worst] = [self.error, self.channel_error].map(|error| 100.0 * error);
        let (path, precision, channel) = (&self.path, self.precision, self.worst_channel);
        write!(
            f,
            "{whole:6.2}% {path} ({precision:?}), and {worst:.2}% in channel {channel}"
        )
    }
}

impl Plan {
    /// Each integer layer's error on sample inputs once it is frozen, the worst first.
    ///
    /// `run` gets a copy of the model, and calls it on the samples. That copy computes in floats, so
    /// a layer's error is its own alone. Layers that `run` does not reach are left out.
    ///
    /// ```
    /// use burn::nn::SwiGluConfig;
    /// use burn::prelude::*;
    /// use burn_compress::twins::{Plan, SwiGlu};
    ///
    /// let device = Device::default();
    /// let model: SwiGlu = SwiGluConfig::new(64, 32).init(&device).into();
    /// let sample = Tensor::<2>::ones([4, 64], &device);
    /// let errors = Plan::default().errors(&model, |model| model.forward(sample))?;
    /// assert!(errors.len() == 2 && errors[0].error < 0.02);
    /// # Ok::<(), burn_compress::Error>(())
    /// ```
    ///
    /// It is also an error if a layer is frozen, since it has no floats to compare with.
    pub fn errors<M: Module, T>(
        &self,
        model: &M,
        run: impl FnOnce(&M) -> T,
    ) -> Result<Vec<LayerError>> {
        let mut measured = Vec::new();
        let layers = self.layers(model, |path, weights| {
            let meters = Arc::new(Meters::default());
            measured.push((path.to_owned(), weights.precision(), meters.clone()));
            Ok(Form::Floats(weights, Mode::Measured(meters)))
        })?;
        if let Some((path, _)) = layers
            .iter()
            .find(|(_, layer)| matches!(*layer.form, Form::Frozen(..)))
        {
            let reason = "is frozen, and has no floats to compare with; measure before freezing";
            return Err(Error::parameter(&field_path(path, "weight"), reason));
        }
        siblings::round_together(&layers)?;
        run(&with_layers(model, layers));

        let mut errors = Vec::new();
        for (path, precision, meters) in measured {
            let uses = [meters.products.read()?, meters.rows.read()?]
                .into_iter()
                .flatten();
            let error = uses
                .clone()
                .map(|reading| reading.error)
                .max_by(f64::total_cmp);
            let worst = uses.max_by(|a, b| a.channel_error.total_cmp(&b.channel_error));
            if let Some((error, worst)) = error.zip(worst) {
                errors.push(LayerError {
                    path,
                    precision,
                    error,
                    worst_channel: worst.worst_channel,
                    channel_error: worst.channel_error,
                });
            }
        }
        errors.sort_by(|a, b| b.error.total_cmp(&a.error));
        Ok(errors)
    }
}
