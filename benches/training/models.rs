//! The models whose steps are timed. `peers/step.py` has the same two in PyTorch.

use burn::nn::activation::ActivationConfig;
use burn::nn::attention::generate_autoregressive_mask;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::transformer::{
    TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput,
};
use burn::nn::{Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig, Linear, LinearConfig};
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn::tensor::Distribution;
use burn::tensor::activation::relu;

pub trait Model: Module + 'static {
    type Inputs;

    /// Random inputs and labels. They are new each step, or the model would learn them by heart
    /// and its gradients would vanish.
    fn batch(device: &Device) -> (Self::Inputs, Tensor<1, Int>);

    fn logits(&self, inputs: Self::Inputs) -> Tensor<2>;

    fn loss(&self, inputs: Self::Inputs, labels: Tensor<1, Int>) -> Tensor<1> {
        let loss = CrossEntropyLossConfig::new().init(&labels.device());
        loss.forward(self.logits(inputs), labels)
    }

    fn gradients(&self, inputs: Self::Inputs, labels: Tensor<1, Int>) -> GradientsParams {
        GradientsParams::from_grads(self.loss(inputs, labels).backward(), self)
    }
}

fn labels<const D: usize>(dims: [usize; D], classes: usize, device: &Device) -> Tensor<D, Int> {
    Tensor::random(dims, Distribution::Uniform(0.0, classes as f64), device)
}

#[derive(Module, Debug)]
pub struct Mlp {
    layers: Vec<Linear>,
}

impl Mlp {
    const WIDTHS: [usize; 4] = [784, 2048, 2048, 10];
    const BATCH_SIZE: usize = 64;

    /// The hidden layers' widths are divided by `divisor`.
    pub fn new(divisor: usize, device: &Device) -> Self {
        let [inputs, first, second, classes] = Self::WIDTHS;
        let widths = [inputs, first / divisor, second / divisor, classes];
        let layer = |widths: &[usize]| LinearConfig::new(widths[0], widths[1]).init(device);
        Self {
            layers: widths.windows(2).map(layer).collect(),
        }
    }
}

impl Model for Mlp {
    type Inputs = Tensor<2>;

    fn batch(device: &Device) -> (Tensor<2>, Tensor<1, Int>) {
        let [inputs, .., classes] = Self::WIDTHS;
        let images = Tensor::random(
            [Self::BATCH_SIZE, inputs],
            Distribution::Normal(0.0, 1.0),
            device,
        );
        (images, labels([Self::BATCH_SIZE], classes, device))
    }

    fn logits(&self, images: Tensor<2>) -> Tensor<2> {
        let (last, hidden) = self.layers.split_last().expect("it has layers");
        last.forward(
            hidden
                .iter()
                .fold(images, |input, layer| relu(layer.forward(input))),
        )
    }
}

/// With 6 layers it has 22 million parameters in 100 tensors, and with 11 it has 38 million.
#[derive(Module, Debug)]
pub struct Transformer {
    tokens: Embedding,
    blocks: TransformerEncoder,
    norm: LayerNorm,
    output: Linear,
}

impl Transformer {
    const VOCABULARY: usize = 3072;
    const WIDTH: usize = 512;
    const HEADS: usize = 8;
    const WINDOWS: usize = 4;
    const CONTEXT: usize = 64;

    pub fn new(layers: usize, device: &Device) -> Self {
        let blocks =
            TransformerEncoderConfig::new(Self::WIDTH, 4 * Self::WIDTH, Self::HEADS, layers)
                .with_activation(ActivationConfig::Relu)
                .with_dropout(0.0)
                .with_norm_first(true);
        Self {
            tokens: EmbeddingConfig::new(Self::VOCABULARY, Self::WIDTH).init(device),
            blocks: blocks.init(device),
            norm: LayerNormConfig::new(Self::WIDTH).init(device),
            output: LinearConfig::new(Self::WIDTH, Self::VOCABULARY)
                .with_bias(false)
                .init(device),
        }
    }
}

impl Model for Transformer {
    type Inputs = Tensor<2, Int>;

    fn batch(device: &Device) -> (Tensor<2, Int>, Tensor<1, Int>) {
        let tokens = || labels([Self::WINDOWS, Self::CONTEXT], Self::VOCABULARY, device);
        (tokens(), tokens().flatten(0, 1))
    }

    fn logits(&self, tokens: Tensor<2, Int>) -> Tensor<2> {
        let mask = generate_autoregressive_mask(Self::WINDOWS, Self::CONTEXT, &tokens.device());
        let input = TransformerEncoderInput::new(self.tokens.forward(tokens)).mask_attn(mask);
        self.output
            .forward(self.norm.forward(self.blocks.forward(input)))
            .flatten(0, 1)
    }
}
