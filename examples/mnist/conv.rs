//! A convolutional classifier, for harder pictures such as those of Fashion-MNIST.

use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::{Linear, LinearConfig, PaddingConfig2d};
use burn::prelude::*;
use burn::tensor::activation::relu;

use crate::data::{CLASSES, SIDE};
use crate::model::Classifier;

const CHANNELS: [usize; 4] = [1, 16, 32, 64];

/// Three convolutions, which each halve the side, and a linear layer.
#[derive(Module, Debug)]
pub struct ConvNet {
    convolutions: Vec<Conv2d>,
    output: Linear,
}

impl ConvNet {
    pub fn new(device: &Device) -> Self {
        let convolution = |&channels: &[usize; 2]| {
            Conv2dConfig::new(channels, [3, 3])
                .with_stride([2, 2])
                .with_padding(PaddingConfig2d::Explicit(1, 1, 1, 1))
                .init(device)
        };
        let convolutions: Vec<_> = CHANNELS.array_windows().map(convolution).collect();
        let side = SIDE.div_ceil(1 << convolutions.len());
        let features = CHANNELS[convolutions.len()] * side * side;
        Self {
            convolutions,
            output: LinearConfig::new(features, CLASSES).init(device),
        }
    }
}

impl Classifier for ConvNet {
    fn forward(&self, images: Tensor<2>) -> Tensor<2> {
        let [count, _] = images.dims();
        let mut features = images.reshape([count, 1, SIDE, SIDE]);
        for convolution in &self.convolutions {
            features = relu(convolution.forward(features));
        }
        self.output.forward(features.flatten(1, 3))
    }
}
