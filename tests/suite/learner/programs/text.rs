//! The data and the model of the program on text.

use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::InMemDataset;
use burn::nn::attention::generate_autoregressive_mask;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::transformer::{
    TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput,
};
use burn::nn::{Embedding, EmbeddingConfig, Linear, LinearConfig};
use burn::prelude::*;
use burn::train::{ClassificationOutput, InferenceStep, TrainOutput, TrainStep};

use crate::support::filled;

const TEXT: &[u8] = include_bytes!("../../../../LICENSE-APACHE");
const CONTEXT: usize = 16;
const BYTES: usize = 128;
const WIDTH: usize = 32;

/// The items are where a window starts.
pub fn starts() -> InMemDataset<usize> {
    InMemDataset::new((0..TEXT.len() - CONTEXT).collect())
}

pub struct Windows;

impl Batcher<usize, Tensor<2, Int>> for Windows {
    fn batch(&self, starts: Vec<usize>, device: &Device) -> Tensor<2, Int> {
        let bytes = starts
            .iter()
            .flat_map(|&start| &TEXT[start..=start + CONTEXT]);
        let tokens = bytes.map(|&byte| i32::from(byte)).collect();
        Tensor::from_data(TensorData::new(tokens, [starts.len(), CONTEXT + 1]), device)
    }
}

#[derive(Module, Debug)]
pub struct Writer {
    tokens: Embedding,
    places: Embedding,
    transformer: TransformerEncoder,
    output: Linear,
}

impl Writer {
    pub fn new(device: &Device) -> Self {
        filled(Self {
            tokens: EmbeddingConfig::new(BYTES, WIDTH).init(device),
            places: EmbeddingConfig::new(CONTEXT, WIDTH).init(device),
            transformer: TransformerEncoderConfig::new(WIDTH, 2 * WIDTH, 2, 1)
                .with_norm_first(true)
                .init(device),
            output: LinearConfig::new(WIDTH, BYTES).init(device),
        })
    }

    /// On every tenth window.
    pub fn loss(&self) -> f64 {
        let starts = (0..TEXT.len() - CONTEXT).step_by(10).collect();
        InferenceStep::step(self, Windows.batch(starts, &Device::flex()))
            .loss
            .into_scalar()
    }
}

impl InferenceStep for Writer {
    type Input = Tensor<2, Int>;
    type Output = ClassificationOutput;

    fn step(&self, windows: Tensor<2, Int>) -> ClassificationOutput {
        let (rows, device) = (windows.dims()[0], windows.device());
        let input = self.tokens.forward(windows.clone().narrow(1, 0, CONTEXT))
            + self.places.weight.val().unsqueeze();
        let input = TransformerEncoderInput::new(input)
            .mask_attn(generate_autoregressive_mask(rows, CONTEXT, &device));
        let logits = self
            .output
            .forward(self.transformer.forward(input))
            .flatten::<2>(0, 1);
        let targets = windows.narrow(1, 1, CONTEXT).flatten::<1>(0, 1);
        let loss = CrossEntropyLossConfig::new()
            .init(&device)
            .forward(logits.clone(), targets.clone());
        ClassificationOutput::new(loss, logits, targets)
    }
}

impl TrainStep for Writer {
    type Input = Tensor<2, Int>;
    type Output = ClassificationOutput;

    fn step(&self, windows: Tensor<2, Int>) -> TrainOutput<ClassificationOutput> {
        let output = InferenceStep::step(self, windows);
        TrainOutput::new(self, output.loss.backward(), output)
    }
}
