//! Float weights that train, and their integer form.

use std::sync::{Arc, OnceLock};

use burn::module::{Devices, Module, ModuleMapper, ModuleVisitor};
use burn::nn::{Embedding, Linear};
use burn::tensor::module::linear;
use burn::tensor::{DType, Device, Int, Tensor};

use super::backward::Backward;
use super::weights::Weights;
use super::{BackwardPrecision, FrozenLinear, LinearPrecision, or_panic};
use crate::Result;
use crate::backends::is_gpu;
use crate::compat::weight_dims;
use crate::ops::flat::cast;
use crate::ops::{RotatedWeights, with_linear_gradients};

const NAME: &str = "QuantizedLinear";
/// A look at whether weights are masked waits for the device. While they train on a GPU, one look serves
/// this many of their changes.
const CHANGES_PER_LOOK: u32 = 16;

#[derive(Clone, Debug)]
pub(crate) struct Rounded {
    floats: Linear,
    /// An embedding table has a row for each output, and no bias.
    is_table: bool,
    precision: LinearPrecision,
    backward: BackwardPrecision,
    /// Clones share this, so a change of the floats replaces it and never clears it.
    cache: Arc<Cache>,
    /// Whether earlier floats were masked, and how many of them were rounded since the look.
    last_look: Option<(bool, u32)>,
}

#[derive(Debug, Default)]
struct Cache {
    integers: OnceLock<Weights>,
    backward: Backward,
}

impl Rounded {
    pub fn new(floats: Linear, is_table: bool, precision: LinearPrecision) -> Self {
        Self {
            floats,
            is_table,
            precision,
            backward: BackwardPrecision::default(),
            cache: Arc::default(),
            last_look: None,
        }
    }

    /// Every change goes through this, so that new floats never keep old integers.
    fn changed(self, change: impl FnOnce(Linear) -> Linear) -> Self {
        let last_look = match self.cache.integers.get() {
            Some(integers) => {
                let uses = self.last_look.map_or(1, |(_, uses)| uses + 1);
                (uses < CHANGES_PER_LOOK).then_some((integers.is_masked(), uses))
            }
            None => self.last_look,
        };
        // The old integers may hold on to the floats, which could then not change in place.
        drop(self.cache);
        Self {
            floats: change(self.floats),
            cache: Arc::default(),
            last_look,
            ..self
        }
    }

    pub fn with_precision(self, precision: LinearPrecision) -> Self {
        Self {
            precision,
            last_look: None,
            ..self.changed(|floats| floats)
        }
    }

    pub fn with_backward(self, backward: BackwardPrecision) -> Self {
        Self { backward, ..self }
    }

    pub fn backward(&self) -> BackwardPrecision {
        self.backward
    }

    pub fn precision(&self) -> LinearPrecision {
        self.precision
    }

    pub fn is_table(&self) -> bool {
        self.is_table
    }

    pub fn floats(&self) -> &Linear {
        &self.floats
    }

    pub fn into_floats(self) -> Linear {
        self.floats
    }

    /// Returns `[d_input, d_output]` without drawing the weights.
    pub fn dims(&self) -> [usize; 2] {
        if self.is_table {
            let [rows, columns] = self.floats.weight.lazy_shape().dims();
            return [columns, rows];
        }
        weight_dims(&self.floats)
    }

    /// The weights with a column for each output.
    fn matrix(&self) -> Tensor<2> {
        match self.is_table {
            true => self.floats.weight.val().transpose(),
            false => self.floats.weight.val(),
        }
    }

    #[track_caller]
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        let integers = or_panic(NAME, self.integers());
        if !input.is_autodiff() && !self.floats.weight.is_autodiff() {
            return or_panic(NAME, integers.multiply(NAME, input));
        }
        let output = or_panic(NAME, integers.multiply(NAME, input.clone()));
        let bias = self.floats.bias.as_ref();
        let bias = bias.map_or_else(|| integers.bias(), |bias| bias.val());
        let matrix = self.matrix();
        with_linear_gradients(output, input, (matrix.clone(), bias), |input| {
            self.cache
                .backward
                .products(self.backward, input, (&matrix, integers.is_masked()))
        })
    }

    /// Multiplies in floats, with nothing rounded.
    #[track_caller]
    pub fn forward_exactly<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        match self.is_table {
            // Burn's own product crashes on an empty batch, and there is nothing to round.
            _ if input.dims()[..D - 1].contains(&0) => self.forward(input),
            true => linear(input, self.matrix(), None),
            false => self.floats.forward(input),
        }
    }

    /// Returns a table's rounded rows, with the gradients of the float rows.
    #[track_caller]
    pub fn look_up(&self, ids: Tensor<2, Int>) -> Tensor<3> {
        let rows = or_panic("Embedding", self.integers()).look_up(ids.clone());
        let dtype = self.floats.weight.dtype();
        let rows = if dtype.is_float() {
            cast(rows, dtype)
        } else {
            rows
        };
        if !self.floats.weight.is_autodiff() {
            return rows;
        }
        let exact = self.table().forward(ids);
        rows + (exact.clone() - exact.detach())
    }

    /// `change` has the shape of the floats, and no autodiff.
    pub fn plus(self, change: Tensor<2>) -> Self {
        self.changed(|Linear { weight, bias }| {
            let (is_trained, device) = (weight.is_require_grad(), weight.lazy_device());
            let add = |old: Tensor<2>| {
                let dtype = Some(old.dtype())
                    .filter(DType::is_float)
                    .unwrap_or(change.dtype());
                let sum = cast(
                    cast(old.without_autodiff().dequantize(), change.dtype()) + change,
                    dtype,
                );
                match device.gradient_checkpointing_strategy() {
                    Some(strategy) => sum
                        .autodiff()
                        .with_gradient_checkpointing_strategy(strategy),
                    None => sum,
                }
            };
            Linear {
                weight: weight.map(add).set_require_grad(is_trained),
                bias,
            }
        })
    }

    pub fn table(&self) -> Embedding {
        Embedding {
            weight: self.floats.weight.clone(),
        }
    }

    pub fn frozen(&self) -> Result<FrozenLinear> {
        if self.assumed_mask().is_some() {
            return self.valid().frozen();
        }
        let (weights, has_bias) = (self.integers()?.clone(), self.floats.bias.is_some());
        Ok(FrozenLinear::new(weights, has_bias, self.precision))
    }

    /// Rounds layers that share an input so that they can round it once. That holds until their floats change.
    /// Those that have another precision, size or device stay apart.
    pub fn round_together(layers: &[Self]) -> Result<()> {
        let kind = |layer: &Self| {
            (
                layer.dims()[0],
                layer.floats.weight.lazy_device().without_autodiff(),
            )
        };
        let mut layers = Vec::from_iter(
            layers
                .iter()
                .filter(|layer| layer.precision == LinearPrecision::Int8Rotated),
        );
        let first = layers.first().map(|layer| kind(layer));
        layers.retain(|layer| Some(kind(layer)) == first);
        let matrices = layers
            .iter()
            .map(|layer| layer.matrix().without_autodiff().dequantize());
        for (weights, layer) in RotatedWeights::encode_together(matrices.collect())?
            .into_iter()
            .zip(layers)
        {
            layer.keep(Weights::Rotated(weights));
        }
        Ok(())
    }

    fn assumed_mask(&self) -> Option<bool> {
        let (is_masked, _) = self.last_look?;
        let weight = &self.floats.weight;
        (weight.is_autodiff() && is_gpu(&weight.lazy_device())).then_some(is_masked)
    }

    #[track_caller]
    fn integers(&self) -> Result<&Weights> {
        if let Some(integers) = self.cache.integers.get() {
            return Ok(integers);
        }
        // Packing takes no lock: while one of Burn's ops waits for Rayon, its thread may run another `forward`.
        Ok(self.keep(Weights::encode(
            self.matrix(),
            self.precision,
            self.assumed_mask(),
        )?))
    }

    #[track_caller]
    fn keep(&self, mut integers: Weights) -> &Weights {
        if let Some(bias) = &self.floats.bias {
            integers = integers.with_bias(bias.val());
        }
        self.cache.integers.get_or_init(|| integers)
    }
}

// Visitors see Burn's own `Linear` or `Embedding`.
impl Module for Rounded {
    fn collect_devices(&self, devices: Devices) -> Devices {
        self.floats.collect_devices(devices)
    }

    fn fork(self, device: &Device) -> Self {
        self.changed(|floats| floats.fork(device))
    }

    fn to_device(self, device: &Device) -> Self {
        self.changed(|floats| floats.to_device(device))
    }

    fn train(self) -> Self {
        self.changed(Linear::train)
    }

    fn valid(&self) -> Self {
        self.clone().changed(|floats| floats.valid())
    }

    fn materialize(self) -> Self {
        self.changed(Linear::materialize)
    }

    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        match self.is_table {
            true => self.table().visit(visitor),
            false => self.floats.visit(visitor),
        }
    }

    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        if !self.is_table {
            return self.changed(|floats| floats.map(mapper));
        }
        self.changed(|Linear { weight, bias }| {
            let Embedding { weight } = Embedding { weight }.map(mapper);
            Linear { weight, bias }
        })
    }
}
