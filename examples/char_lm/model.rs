//! A small decoder-only transformer.

use burn::module::{Initializer, Param};
use burn::nn::activation::ActivationConfig;
use burn::nn::attention::generate_autoregressive_mask;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::transformer::{
    TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput,
};
use burn::nn::{Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig, Linear, LinearConfig};
use burn::prelude::*;

use crate::text::{Batch, CONTEXT};

const WIDTH: usize = 96;
const HEADS: usize = 4;
const LAYERS: usize = 2;

#[derive(Module, Debug)]
pub struct Transformer {
    tokens: Embedding,
    positions: Param<Tensor<2>>,
    blocks: TransformerEncoder,
    norm: LayerNorm,
    /// Without it, the embedding is the output layer too.
    output: Option<Linear>,
}

impl Transformer {
    pub fn new(vocabulary: usize, is_tied: bool, device: &Device) -> Self {
        let small = Initializer::Normal {
            mean: 0.0,
            std: 0.1,
        };
        let blocks = TransformerEncoderConfig::new(WIDTH, 4 * WIDTH, HEADS, LAYERS)
            .with_activation(ActivationConfig::Relu)
            .with_dropout(0.0)
            .with_norm_first(true);
        Self {
            tokens: EmbeddingConfig::new(vocabulary, WIDTH)
                .with_initializer(small.clone())
                .init(device),
            positions: small.init([CONTEXT, WIDTH], device),
            blocks: blocks.init(device),
            norm: LayerNormConfig::new(WIDTH).init(device),
            output: (!is_tied).then(|| LinearConfig::new(WIDTH, vocabulary).init(device)),
        }
    }

    /// The mean cross-entropy of the next token, in nats.
    pub fn loss(&self, Batch { inputs, targets }: Batch) -> Tensor<1> {
        let (device, [windows, _]) = (inputs.device(), inputs.dims());
        let features = self.tokens.forward(inputs) + self.positions.val().unsqueeze();
        let mask = generate_autoregressive_mask(windows, CONTEXT, &device);
        let features = self
            .blocks
            .forward(TransformerEncoderInput::new(features).mask_attn(mask));
        let features = self.norm.forward(features);
        let logits = match &self.output {
            Some(output) => output.forward(features).flatten(0, 1),
            None => (features.flatten::<2>(0, 1)).matmul(self.tokens.weight.val().transpose()),
        };
        let loss = CrossEntropyLossConfig::new().init(&device);
        loss.forward(logits, targets.flatten(0, 1))
    }
}
