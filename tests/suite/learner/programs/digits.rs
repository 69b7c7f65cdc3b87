//! The data and the model of the two programs on MNIST.

use std::sync::{Arc, LazyLock};

use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::InMemDataset;
use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{BatchNorm, BatchNormConfig, Dropout, DropoutConfig, Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::activation::relu;
use burn::train::{ClassificationOutput, InferenceStep, TrainOutput, TrainStep};

use super::data::{Batch, CLASSES, Mnist};
use crate::support::filled;

static SAMPLE: LazyLock<Mnist> = LazyLock::new(|| Mnist::load(None).unwrap());

/// The items are indices into the training digits.
pub fn indices() -> Arc<InMemDataset<usize>> {
    InMemDataset::new((0..SAMPLE.train.len()).collect()).into()
}

pub struct ByIndex;

impl Batcher<usize, Batch> for ByIndex {
    fn batch(&self, indices: Vec<usize>, device: &Device) -> Batch {
        SAMPLE.train.batch(&indices, device)
    }
}

#[derive(Module, Debug)]
pub struct Classifier {
    conv: Conv2d,
    norm: BatchNorm,
    dropout: Dropout,
    output: Linear,
}

impl Classifier {
    pub fn new(device: &Device) -> Self {
        filled(Self {
            conv: Conv2dConfig::new([1, 16], [5, 5])
                .with_stride([3, 3])
                .init(device),
            norm: BatchNormConfig::new(16).init(device),
            dropout: DropoutConfig::new(0.1).init(),
            output: LinearConfig::new(16 * 8 * 8, CLASSES).init(device),
        })
    }

    pub fn classify(&self, Batch { images, labels }: Batch) -> ClassificationOutput {
        let features = relu(
            self.norm
                .forward(self.conv.forward(images.reshape([-1, 1, 28, 28]))),
        );
        let logits = self
            .output
            .forward(self.dropout.forward(features.flatten::<2>(1, 3)));
        let loss = CrossEntropyLossConfig::new().init(&logits.device());
        ClassificationOutput::new(loss.forward(logits.clone(), labels.clone()), logits, labels)
    }

    /// In per cent, on the test digits.
    pub fn accuracy(&self) -> f64 {
        let all = Vec::from_iter(0..SAMPLE.test.len());
        let output = self
            .valid()
            .classify(SAMPLE.test.batch(&all, &Device::flex()));
        let hits = output
            .output
            .argmax(1)
            .squeeze_dim::<1>(1)
            .equal(output.targets);
        100.0 * hits.float().mean().into_scalar::<f64>()
    }
}

impl TrainStep for Classifier {
    type Input = Batch;
    type Output = ClassificationOutput;

    fn step(&self, batch: Batch) -> TrainOutput<ClassificationOutput> {
        let output = self.classify(batch);
        TrainOutput::new(self, output.loss.backward(), output)
    }
}

impl InferenceStep for Classifier {
    type Input = Batch;
    type Output = ClassificationOutput;

    fn step(&self, batch: Batch) -> ClassificationOutput {
        self.classify(batch)
    }
}
