//! The classifier.

use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::activation::relu;

use crate::data::{Batch, CLASSES, PIXELS};

#[derive(Module, Debug)]
pub struct Mlp {
    input: Linear,
    hidden: Linear,
    output: Linear,
}

impl Mlp {
    pub fn new(device: &Device) -> Self {
        Self {
            input: LinearConfig::new(PIXELS, 256).init(device),
            hidden: LinearConfig::new(256, 128).init(device),
            output: LinearConfig::new(128, CLASSES).init(device),
        }
    }

    fn forward(&self, images: Tensor<2>) -> Tensor<2> {
        let features = relu(self.input.forward(images));
        self.output.forward(relu(self.hidden.forward(features)))
    }

    pub fn loss(&self, batch: Batch) -> Tensor<1> {
        let loss = CrossEntropyLossConfig::new().init(&batch.images.device());
        loss.forward(self.forward(batch.images), batch.labels)
    }

    pub fn count_correct(&self, batch: Batch) -> usize {
        let guesses = self.forward(batch.images).argmax(1).squeeze_dim::<1>(1);
        guesses.equal(batch.labels).int().sum().into_scalar::<i64>() as usize
    }
}
