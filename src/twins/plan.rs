use std::collections::HashSet;

use burn::module::{Module, ParamGroup};

use super::form::{Form, Mode};
use super::layer::{Layer, Layers, field_path, layers_of};
use super::tensors::floats_of;
use super::{siblings, waiting};
use crate::compat::with_layers;
use crate::nn::Rounded;
use crate::{BackwardPrecision, Error, LinearPrecision, Result};

/// A precision for each twin layer of a model, chosen by the path of its weights.
///
/// `None` stands for floats. The default is [`Int8Rotated`](LinearPrecision::Int8Rotated) everywhere.
///
/// ```
/// use burn::module::ParamGroup;
/// use burn::nn::attention::MultiHeadAttentionConfig;
/// use burn_compress::LinearPrecision::{Int4Blocks, Int8Rotated};
/// use burn_compress::twins::{MultiHeadAttention, Plan};
///
/// let mut model: MultiHeadAttention = MultiHeadAttentionConfig::new(32, 4).init(&Default::default()).into();
/// Plan::new(Int4Blocks)
///     .with(ParamGroup::from_predicate("value"), Int8Rotated)
///     .with(ParamGroup::from_path("output.weight"), None)
///     .apply(&mut model)?;
/// assert_eq!(model.value.precision(), Some(Int8Rotated));
/// # Ok::<(), burn_compress::Error>(())
/// ```
///
/// # Errors
///
/// Each call leaves the model as it was, and gives an error, if the model has no twin layer, if a
/// rule matches none, or if a layer cannot have its precision. A frozen layer can only keep its own, until
/// a [`thaw`](super::thaw). A linear layer that is no twin can only have `None`, so it needs a rule that says so.
#[derive(Clone, Debug)]
pub struct Plan {
    default: Option<LinearPrecision>,
    rules: Vec<(ParamGroup, Option<LinearPrecision>)>,
    backward: Option<BackwardPrecision>,
}

impl Default for Plan {
    fn default() -> Self {
        Self::new(LinearPrecision::default())
    }
}

impl Plan {
    /// One precision for every layer.
    pub fn new(precision: impl Into<Option<LinearPrecision>>) -> Self {
        Self {
            default: precision.into(),
            rules: Vec::new(),
            backward: None,
        }
    }

    /// Adds a rule for the layers whose `weight` is in `group`. The last rule that matches wins.
    #[must_use]
    pub fn with(
        mut self,
        group: ParamGroup,
        precision: impl Into<Option<LinearPrecision>>,
    ) -> Self {
        self.rules.push((group, precision.into()));
        self
    }

    /// Sets the backward pass of the integer layers that keep their float weights. Without this, each
    /// keeps its own.
    #[must_use]
    pub fn with_backward(mut self, backward: BackwardPrecision) -> Self {
        self.backward = Some(backward);
        self
    }

    /// Sets the precisions. The layers keep their float weights, and so they still train.
    pub fn apply(&self, model: &mut impl Module) -> Result<()> {
        let layers = self.layers(model, |_, weights| Ok(Form::Floats(weights, Mode::Rounded)))?;
        *model = with_layers(model, layers);
        Ok(())
    }

    /// Sets the precisions, and drops the float weights of the integer layers. Those that
    /// [share an input](super::share_input) are rounded together, so their outputs change by about a rounding error.
    ///
    /// It is also an error if such a layer has no weights yet while others have, as a new head has none after a load.
    pub fn freeze(&self, model: &mut impl Module) -> Result<()> {
        let before = layers_of(model)?;
        let is_loaded = waiting::is_loaded(&before);
        let new = before
            .into_iter()
            .filter(|(_, layer)| waiting::is_new(layer));
        let new = HashSet::<String>::from_iter(new.map(|(path, _)| field_path(&path, "weight")));
        let mut layers = self.layers(model, |path, weights| {
            if is_loaded && new.contains(path) {
                return Err(waiting::would_freeze(path, "give it `None`"));
            }
            Ok(Form::Floats(weights, Mode::Rounded))
        })?;
        siblings::round_together(&layers)?;
        for (path, layer) in &mut layers {
            if let Form::Floats(weights, Mode::Rounded) = &*layer.form {
                *layer.form = Form::frozen(weights)?;
            }
            layer.is_random = new.contains(&field_path(path, "weight"));
        }
        *model = with_layers(model, layers);
        Ok(())
    }

    /// Makes each integer layer of a new model freeze as soon as a load has given it its floats. So
    /// with Burn's `load_from`, the float model never exists. It can come in several files, though layers
    /// [share an input](super::share_input) only with those that the same load fills.
    /// Load before anything else, since a layer that has drawn its weights keeps its floats.
    ///
    /// It is also an error if a layer has drawn its weights already.
    pub fn freeze_on_load(&self, model: &mut impl Module) -> Result<()> {
        let mut layers = self.layers(model, |path, weights| {
            if weights.floats().weight.is_initialized() {
                let reason = "has its values already; call `freeze`, or start from a new model";
                return Err(Error::parameter(path, reason));
            }
            Ok(Form::Floats(weights, Mode::Awaited))
        })?;
        siblings::reseat(&mut layers);
        *model = with_layers(model, layers);
        Ok(())
    }

    /// The model's layers under this plan. `integers` gives the form of those that have float
    /// weights and an integer precision.
    pub(super) fn layers(
        &self,
        model: &impl Module,
        mut integers: impl FnMut(&str, Rounded) -> Result<Form>,
    ) -> Result<Layers> {
        let mut layers = layers_of(model)?;
        let precisions = self.precisions(model, &layers)?;
        for ((path, layer), precision) in layers.iter_mut().zip(precisions) {
            *layer.form = match (Form::clone(&layer.form), precision) {
                (Form::Floats(weights, _), None) => Form::Floats(weights, Mode::Exact),
                (Form::Floats(weights, _), Some(precision)) => {
                    let backward = self.backward.unwrap_or(weights.backward());
                    let weights = weights.with_precision(precision).with_backward(backward);
                    integers(&field_path(path, "weight"), weights)?
                }
                (frozen, _) => frozen,
            };
        }
        Ok(layers)
    }

    fn precisions(
        &self,
        model: &impl Module,
        layers: &Layers,
    ) -> Result<Vec<Option<LinearPrecision>>> {
        let (mut ids, mut paths): (Vec<_>, Vec<_>) = (layers.iter())
            .map(|(path, layer)| (layer.identity().0, field_path(path, "weight")))
            .unzip();
        // The linear layers that are no twins come after the twins.
        let twins = HashSet::<String>::from_iter(paths.clone());
        for other in floats_of(model) {
            if other.place.is_linear_weight() && !twins.contains(&other.place.path()) {
                ids.push(other.id);
                paths.push(other.place.path());
            }
        }
        let mut precisions = vec![self.default; paths.len()];
        for (index, (group, precision)) in self.rules.iter().enumerate() {
            let mut is_used = false;
            for ((id, path), chosen) in ids.iter().zip(&paths).zip(&mut precisions) {
                if group.matches(id, Some(path)) {
                    (*chosen, is_used) = (*precision, true);
                }
            }
            if !is_used {
                let (number, first) = (index + 1, &paths[0]);
                let reason = format!(
                    "rule {number}, {group:?}, matches no layer; a path looks like `{first}`"
                );
                return Err(Error::setting("plan", reason));
            }
        }
        let others = paths.iter().zip(&precisions).skip(layers.len());
        let unreached =
            Vec::from_iter(others.filter_map(|(path, precision)| precision.and(Some(path))));
        if !unreached.is_empty() {
            let reason = format!(
                "it cannot reach {unreached:?}, which are no twins; use `twins::Linear` for them, or leave them as \
                 they are with a rule of `None`"
            );
            return Err(Error::setting("plan", reason));
        }
        for (((_, layer), path), &precision) in layers.iter().zip(&paths).zip(&precisions) {
            if matches!(*layer.form, Form::Frozen(..)) && layer.precision() != precision {
                return Err(Error::parameter(
                    path,
                    "is frozen, so its precision cannot change before a `thaw`",
                ));
            }
            precision.map_or(Ok(()), |precision| check(path, layer, precision))?;
        }
        Ok(precisions)
    }
}

/// Whether `layer` can have `precision`.
pub(super) fn check(path: &str, layer: &Layer, precision: LinearPrecision) -> Result<()> {
    if layer.is_table && !precision.suits_a_table() {
        let reason = format!(
            "is an embedding table, which takes Int8Rotated, Int8Blocks or Int4Blocks and not {precision:?}"
        );
        return Err(Error::parameter(path, reason));
    }
    match precision.check(layer.dims(), &layer.identity().1) {
        Err(error @ Error::FeatureDisabled { .. }) => Err(error),
        checked => checked
            .map_err(|error| Error::parameter(path, format!("cannot be {precision:?}: {error}"))),
    }
}
