//! The classifier.

use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::activation::relu;
use burn_compress::{BackwardPrecision, LinearPrecision, QuantizedLinear, QuantizedLinearConfig};

use crate::data::{Batch, CLASSES, PIXELS};

pub trait Classifier: Module + 'static {
    /// From rows of pixels to a logit for each class.
    fn forward(&self, images: Tensor<2>) -> Tensor<2>;

    fn loss(&self, batch: Batch) -> Tensor<1> {
        let loss = CrossEntropyLossConfig::new().init(&batch.images.device());
        loss.forward(self.forward(batch.images), batch.labels)
    }

    /// The sum of the losses, and the number of digits that it gets right.
    fn score(&self, batch: Batch) -> (f64, f64) {
        let (logits, samples) = (self.forward(batch.images), batch.labels.dims()[0] as f64);
        let loss = CrossEntropyLossConfig::new().init(&logits.device());
        let loss = loss.forward(logits.clone(), batch.labels.clone());
        let correct = logits.argmax(1).squeeze_dim::<1>(1).equal(batch.labels);
        (
            loss.into_scalar::<f64>() * samples,
            correct.int().sum().into_scalar::<i64>() as f64,
        )
    }
}

#[derive(Module, Debug)]
pub struct Mlp {
    input: Layer,
    hidden: Layer,
    output: Layer,
}

impl Mlp {
    pub fn new(precision: Option<(LinearPrecision, BackwardPrecision)>, device: &Device) -> Self {
        Self {
            input: Layer::new(PIXELS, 256, precision, device),
            hidden: Layer::new(256, 128, precision, device),
            output: Layer::new(128, CLASSES, precision, device),
        }
    }
}

impl Classifier for Mlp {
    fn forward(&self, images: Tensor<2>) -> Tensor<2> {
        let features = relu(self.input.forward(images));
        self.output.forward(relu(self.hidden.forward(features)))
    }
}

/// Only so that a flag can choose. A model would just name the layer that it wants.
#[derive(Module, Debug)]
enum Layer {
    Float(Linear),
    Quantized(QuantizedLinear),
}

impl Layer {
    fn new(
        d_input: usize,
        d_output: usize,
        precision: Option<(LinearPrecision, BackwardPrecision)>,
        device: &Device,
    ) -> Self {
        match precision {
            None => Self::Float(LinearConfig::new(d_input, d_output).init(device)),
            Some((forward, backward)) => {
                let config = QuantizedLinearConfig::new(d_input, d_output);
                Self::Quantized(
                    config
                        .with_precision(forward)
                        .with_backward(backward)
                        .init(device),
                )
            }
        }
    }

    fn forward(&self, input: Tensor<2>) -> Tensor<2> {
        match self {
            Self::Float(layer) => layer.forward(input),
            Self::Quantized(layer) => layer.forward(input),
        }
    }
}
