//! A linear layer or a table, in whichever form a plan has given it.

use burn::module::{Devices, LoraAdapter, Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::tensor::{Device, Int, Tensor};

use super::adapter;
use super::form::{FLOAT_TYPE, Form, Mode, default_type};
use super::slot::{Seat, Slot};
use crate::compat::{address_of, find_layers, is_column_major, register_layer, replacement_layer};
use crate::nn::modules::{map_field, visit_field};
use crate::nn::{Rounded, or_panic};
use crate::ops::SharedInput;
use crate::ops::flat::cast;
use crate::ops::transformer::Activation;
use crate::{Error, LinearPrecision, Result};

/// Where Burn's own LoRA keeps its adapter, so that each loads the other's.
const WEIGHT: [&str; 2] = ["weight", "Struct:Linear"];
const ADAPTER: [&str; 2] = ["lora", "Reparameterization"];

#[derive(Clone, Debug)]
pub(super) struct Layer {
    pub form: Slot,
    /// Its place among the layers that share its input.
    pub seat: Option<Seat>,
    /// Whether the layer is an embedding table, which frozen weights do not record.
    pub is_table: bool,
    /// A device with the model's autodiff mode, which frozen weights lack and an adapter needs.
    pub context: Device,
    pub adapter: Option<LoraAdapter>,
    /// How files hold the float weights, which frozen weights do not record either.
    pub is_column_major: bool,
    /// Whether the weights are lazy, or were drawn for want of a load. A mapper that gives them other
    /// values, as a loader or an optimizer does, ends that.
    pub is_random: bool,
}

/// Layers with their paths.
pub(super) type Layers = Vec<(String, Layer)>;

/// Returns the twin layers of `model` in its order, or an error if it has none.
pub(super) fn layers_of(model: &impl Module) -> Result<Layers> {
    let layers = find_layers(model);
    if layers.is_empty() {
        let reason = "it has no layer of `burn_compress::twins`; use those in place of Burn's";
        return Err(Error::setting("model", reason));
    }
    Ok(layers)
}

/// The path of a layer's tensor.
pub(super) fn field_path(layer: &str, field: &str) -> String {
    match layer {
        "" => field.into(),
        _ => format!("{layer}.{field}"),
    }
}

/// Applies a method of `Module` to whatever the layer holds.
macro_rules! to_each_part {
    ($layer:ident, $part:ident => $changed:expr) => {
        Layer {
            form: Slot::from(match $layer.form.into_form() {
                Form::Floats($part, mode) => Form::Floats($changed, mode),
                Form::Frozen($part, float_type) => {
                    Form::Frozen($changed, float_type.map(|$part| $changed))
                }
            }),
            adapter: $layer.adapter.map(|$part| $changed),
            ..$layer
        }
    };
}

impl Layer {
    pub fn new(weights: Rounded) -> Self {
        Self {
            context: weights.floats().weight.lazy_device(),
            is_table: weights.is_table(),
            is_column_major: is_column_major(&weights.floats().weight),
            is_random: !weights.floats().weight.is_initialized(),
            form: Form::Floats(weights, Mode::Rounded).into(),
            seat: None,
            adapter: None,
        }
    }

    /// No later load will freeze it.
    pub fn stop_waiting(&mut self) {
        if let Form::Floats(_, mode @ Mode::Awaited) = &mut *self.form {
            *mode = Mode::Rounded;
        }
    }

    pub fn precision(&self) -> Option<LinearPrecision> {
        match &*self.form {
            Form::Floats(_, Mode::Exact | Mode::Measured(_)) => None,
            Form::Floats(weights, _) => Some(weights.precision()),
            Form::Frozen(weights, _) => Some(weights.precision()),
        }
    }

    /// Returns `[d_input, d_output]`.
    pub fn dims(&self) -> [usize; 2] {
        match &*self.form {
            Form::Floats(weights, _) => weights.dims(),
            Form::Frozen(weights, _) => weights.dims(),
        }
    }

    /// The shape of the float weights. A table has a row for each output.
    pub fn stored_dims(&self) -> [usize; 2] {
        let [inputs, outputs] = self.dims();
        if self.is_table {
            [outputs, inputs]
        } else {
            [inputs, outputs]
        }
    }

    /// The device of the weights, with the model's autodiff mode.
    pub fn training_device(&self) -> Device {
        self.identity().1.with_autodiff_context_from(&self.context)
    }

    pub fn float_weight(&self) -> Option<&Param<Tensor<2>>> {
        match &*self.form {
            Form::Floats(weights, _) => Some(&weights.floats().weight),
            Form::Frozen(..) => None,
        }
    }

    pub fn has_bias(&self) -> bool {
        match &*self.form {
            Form::Floats(weights, _) => weights.floats().bias.is_some(),
            Form::Frozen(weights, _) => weights.has_bias(),
        }
    }

    /// The id and the device of the weights.
    pub fn identity(&self) -> (ParamId, Device) {
        match &*self.form {
            Form::Floats(weights, _) => {
                let weight = &weights.floats().weight;
                (weight.id, weight.lazy_device())
            }
            Form::Frozen(weights, _) => {
                let codes = weights.codes();
                (codes.id, codes.lazy_device())
            }
        }
    }

    #[track_caller]
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        match &self.adapter {
            Some(_) => self.adapted(self.multiply(input.clone()), input),
            None => self.multiply(input),
        }
    }

    #[track_caller]
    pub fn forward_shared<const D: usize>(&self, input: &SharedInput<D>) -> Tensor<D> {
        match &*self.form {
            Form::Frozen(weights, _) => {
                self.adapted(weights.forward_shared(input), input.floats().clone())
            }
            Form::Floats(..) => self.forward(input.floats().clone()),
        }
    }

    #[track_caller]
    fn adapted<const D: usize>(&self, output: Tensor<D>, input: Tensor<D>) -> Tensor<D> {
        let Some(adapter) = &self.adapter else {
            return output;
        };
        cast(
            adapter::multiply(adapter, input, self.is_table),
            output.dtype(),
        ) + output
    }

    #[track_caller]
    pub fn forward_into<const D: usize>(
        &self,
        input: &SharedInput<D>,
        activation: Activation<D>,
    ) -> Tensor<D> {
        #[cfg(feature = "flex")]
        if let (Form::Frozen(frozen, _), None) = (&*self.form, &self.adapter)
            && let Some(output) = frozen
                .rotated()
                .and_then(|weights| activation.of_product(input, weights))
        {
            return output;
        }
        activation.of(self.forward_shared(input))
    }

    #[track_caller]
    fn multiply<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        match &*self.form {
            Form::Frozen(weights, _) => weights.forward(input),
            Form::Floats(weights, Mode::Rounded | Mode::Awaited) => weights.forward(input),
            Form::Floats(weights, Mode::Exact) => weights.forward_exactly(input),
            Form::Floats(weights, Mode::Measured(meters)) => {
                let rounded = weights.forward(input.clone());
                meters
                    .products
                    .add(weights.forward_exactly(input), rounded, None)
            }
        }
    }

    #[track_caller]
    pub fn look_up(&self, ids: Tensor<2, Int>) -> Tensor<3> {
        let rows = self.own_rows(ids.clone());
        match &self.adapter {
            Some(adapter) => cast(adapter::look_up(adapter, ids), rows.dtype()) + rows,
            None => rows,
        }
    }

    #[track_caller]
    fn own_rows(&self, ids: Tensor<2, Int>) -> Tensor<3> {
        match &*self.form {
            Form::Frozen(weights, float_type) => {
                let dtype = float_type
                    .as_ref()
                    .map_or(default_type(&ids.device()), |zero| zero.dtype());
                cast(weights.look_up(ids), dtype)
            }
            Form::Floats(weights, Mode::Rounded | Mode::Awaited) => weights.look_up(ids),
            Form::Floats(weights, Mode::Exact) => weights.table().forward(ids),
            Form::Floats(weights, Mode::Measured(meters)) => {
                let rounded = weights.look_up(ids.clone());
                meters
                    .rows
                    .add(weights.table().forward(ids.clone()), rounded, Some(ids))
            }
        }
    }
}

impl Module for Layer {
    fn collect_devices(&self, devices: Devices) -> Devices {
        self.adapter.collect_devices(match &*self.form {
            Form::Floats(weights, _) => weights.collect_devices(devices),
            Form::Frozen(weights, _) => weights.collect_devices(devices),
        })
    }

    fn fork(self, device: &Device) -> Self {
        to_each_part!(self, part => part.fork(device))
    }

    fn to_device(self, device: &Device) -> Self {
        to_each_part!(self, part => part.to_device(device))
    }

    fn train(mut self) -> Self {
        self.context = self.context.autodiff();
        to_each_part!(self, part => part.train())
    }

    fn valid(&self) -> Self {
        let mut layer = self.clone();
        layer.context = layer.context.without_autodiff();
        to_each_part!(layer, part => part.valid())
    }

    fn materialize(self) -> Self {
        let mut layer = to_each_part!(self, part => part.materialize());
        if let Some(delta) = layer.adapter.take().map(|adapter| adapter.valid().delta()) {
            layer.form = Slot::from(match layer.form.into_form() {
                Form::Floats(weights, mode) => Form::Floats(weights.plus(delta), mode),
                Form::Frozen(weights, float_type) => {
                    let delta = if layer.is_table {
                        delta.transpose()
                    } else {
                        delta
                    };
                    Form::Frozen(or_panic("materialize", weights.plus(delta)), float_type)
                }
            });
        }
        layer
    }

    fn num_params(&self) -> usize {
        let weights = match &*self.form {
            Form::Floats(weights, _) => weights.num_params(),
            Form::Frozen(weights, _) => weights.num_params(),
        };
        weights + self.adapter.num_params()
    }

    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        register_layer(self);
        match &*self.form {
            Form::Floats(weights, _) => weights.visit(visitor),
            Form::Frozen(weights, float_type) => {
                weights.visit(visitor);
                float_type
                    .iter()
                    .for_each(|zero| visit_field(visitor, FLOAT_TYPE, zero));
            }
        }
        if let Some(adapter) = &self.adapter {
            visitor.enter_module(WEIGHT[0], WEIGHT[1]);
            visit_field(visitor, ADAPTER, adapter);
            visitor.exit_module(WEIGHT[0], WEIGHT[1]);
        }
    }

    fn map<M: ModuleMapper>(mut self, mapper: &mut M) -> Self {
        if let Some(replacement) = replacement_layer() {
            return replacement;
        }
        self = self.map_form(mapper);
        match self.seat {
            Some(seat) => self.form.arrive(seat, mapper),
            None => self.form = self.form.into_form().into(),
        }
        if let Some(adapter) = self.adapter {
            mapper.enter_module(WEIGHT[0], WEIGHT[1]);
            mapper.enter_module(ADAPTER[0], ADAPTER[1]);
            self.adapter = Some(adapter::map(adapter, mapper));
            mapper.exit_module(ADAPTER[0], ADAPTER[1]);
            mapper.exit_module(WEIGHT[0], WEIGHT[1]);
        }
        self
    }
}

impl Layer {
    fn map_form(mut self, mapper: &mut impl ModuleMapper) -> Self {
        let random = self.float_weight().filter(|_| self.is_random).cloned();
        self.form = match self.form.into_form() {
            Form::Floats(weights, Mode::Awaited) => map_awaited(weights, mapper),
            Form::Floats(weights, mode) => Form::Floats(weights.map(mapper), mode).into(),
            Form::Frozen(weights, float_type) => {
                let weights = weights.map(mapper);
                Form::Frozen(
                    weights,
                    float_type.map(|zero| map_field(mapper, FLOAT_TYPE, zero)),
                )
                .into()
            }
        };
        // A look at the weights would end the wait.
        let waits = matches!(self.form, Slot::Filled(_));
        self.is_random =
            !waits && (self.float_weight()).is_some_and(|after| is_still_random(random, after));
        self
    }
}

/// A load replaces a lazy tensor. Other mappers draw it, and then a later load must still find floats.
fn map_awaited(weights: Rounded, mapper: &mut impl ModuleMapper) -> Slot {
    let is_filled = |weights: &Rounded| {
        let floats = weights.floats();
        floats.weight.is_initialized() && floats.bias.iter().all(Param::is_initialized)
    };
    if is_filled(&weights) {
        return Form::Floats(weights.map(mapper), Mode::Rounded).into();
    }
    let before = weights.clone();
    let weights = weights.map(mapper);
    if is_filled(&weights) && !is_filled(&before) {
        return Slot::filled(weights);
    }
    Form::Floats(weights, Mode::Awaited).into()
}

/// Whether a mapper has left weights lazy, or as they were drawn. `random` has them from before, if they were
/// random then. A load replaces lazy weights and never draws them.
fn is_still_random(random: Option<Param<Tensor<2>>>, after: &Param<Tensor<2>>) -> bool {
    let is_same = |before: Param<Tensor<2>>| {
        if address_of(&before) == address_of(after) {
            return true;
        }
        let [before, after] = [&before, after].map(|one| one.val().without_autodiff().dequantize());
        let before = cast(before, after.dtype()).to_device(&after.device());
        before.dims() == after.dims() && before.equal(after).all().into_scalar()
    };
    !after.is_initialized() || random.filter(Param::is_initialized).is_some_and(is_same)
}
