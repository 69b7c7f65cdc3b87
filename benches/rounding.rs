//! What integer layers cost in loss. It trains the `char_lm` example's transformer with that example's
//! settings, and the same with gated feed-forward layers, in floats and with each backward pass.

#[allow(dead_code, reason = "the example has more options")]
#[path = "../examples/char_lm/text.rs"]
mod text;

use std::path::PathBuf;

use burn::module::{Initializer, Param};
use burn::nn::attention::{MultiHeadAttentionConfig, generate_autoregressive_mask};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig, LinearConfig};
use burn::optim::{AdamWConfig, GradientsParams};
use burn::prelude::*;
use burn::tensor::activation::{relu, silu};
use burn_compress::BackwardPrecision;
use burn_compress::twins::{Linear, MhaInput, MultiHeadAttention, Plan};
use clap::Parser;
use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};
use text::{Batch, CONTEXT, Text};

const WIDTH: usize = 96;
const WINDOWS: usize = 32;
const STEPS: usize = 600;
const PEAK_RATE: f64 = 0.012;

#[derive(Parser)]
struct Args {
    text: PathBuf,
    #[arg(long, num_args = 1.., default_values_t = [2, 3, 4])]
    seeds: Vec<u64>,
    /// Cargo passes this.
    #[arg(long = "bench", hide = true)]
    _bench: bool,
}

#[derive(Module, Debug)]
struct Block {
    norms: [LayerNorm; 2],
    attention: MultiHeadAttention,
    gate: Option<Linear>,
    up: Linear,
    down: Linear,
}

#[derive(Module, Debug)]
struct Model {
    tokens: Embedding,
    positions: Param<Tensor<2>>,
    blocks: [Block; 2],
    norm: LayerNorm,
    output: Linear,
}

impl Model {
    fn new(vocabulary: usize, is_gated: bool, device: &Device) -> Self {
        let small = Initializer::Normal {
            mean: 0.0,
            std: 0.1,
        };
        let linear =
            |inputs, outputs| Linear::from(LinearConfig::new(inputs, outputs).init(device));
        let norm = || LayerNormConfig::new(WIDTH).init(device);
        let block = |()| Block {
            norms: [norm(), norm()],
            attention: MultiHeadAttentionConfig::new(WIDTH, 4)
                .with_dropout(0.0)
                .init(device)
                .into(),
            gate: is_gated.then(|| linear(WIDTH, 4 * WIDTH)),
            up: linear(WIDTH, 4 * WIDTH),
            down: linear(4 * WIDTH, WIDTH),
        };
        Self {
            tokens: EmbeddingConfig::new(vocabulary, WIDTH)
                .with_initializer(small.clone())
                .init(device),
            positions: small.init([CONTEXT, WIDTH], device),
            blocks: [(); 2].map(block),
            norm: norm(),
            output: linear(WIDTH, vocabulary),
        }
    }

    fn loss(&self, Batch { inputs, targets }: Batch) -> Tensor<1> {
        let (device, [windows, _]) = (inputs.device(), inputs.dims());
        let mask = generate_autoregressive_mask(windows, CONTEXT, &device);
        let mut x = self.tokens.forward(inputs) + self.positions.val().unsqueeze();
        for block in &self.blocks {
            let input =
                MhaInput::self_attn(block.norms[0].forward(x.clone())).mask_attn(mask.clone());
            x = x + block.attention.forward(input).context;
            let input = block.norms[1].forward(x.clone());
            x = x + block.down.forward(match &block.gate {
                Some(gate) => silu(gate.forward(input.clone())) * block.up.forward(input),
                None => relu(block.up.forward(input)),
            });
        }
        let logits = self.output.forward(self.norm.forward(x)).flatten(0, 1);
        CrossEntropyLossConfig::new()
            .init(&device)
            .forward(logits, targets.flatten(0, 1))
    }
}

/// Returns the held-out loss.
fn train(text: &Text, is_gated: bool, plan: &Plan, seed: u64) -> anyhow::Result<f64> {
    let (device, mut rng) = (Device::flex().autodiff(), ChaCha8Rng::seed_from_u64(seed));
    device.seed(seed);
    let mut model = Model::new(text.vocabulary, is_gated, &device);
    plan.apply(&mut model)?;
    let adam = AdamWConfig::new().with_beta_1(0.8).with_beta_2(0.99);
    let mut optimizer = adam.with_weight_decay(0.01).init();
    for step in 0..STEPS {
        let indices = [(); WINDOWS].map(|()| rng.random_range(0..text.train.len()));
        let gradients = model.loss(text.train.batch(&indices, &device)).backward();
        let gradients = GradientsParams::from_grads(gradients, &model);
        let done = (step + 1) as f64 / STEPS as f64;
        model = optimizer.step(
            PEAK_RATE * (done / 0.1).min((1.0 - done) / 0.9),
            model,
            gradients,
        );
    }
    let (model, all) = (model.valid(), Vec::from_iter(0..text.validation.len()));
    let sum_of = |indices: &[usize]| {
        let loss = model.loss(text.validation.batch(indices, &Device::flex()));
        loss.into_scalar::<f64>() * indices.len() as f64
    };
    Ok(all.chunks(WINDOWS).map(sum_of).sum::<f64>() / all.len() as f64)
}

fn main() -> anyhow::Result<()> {
    burn_compress::keep_freed_memory();
    let args = Args::parse();
    let (text, integers) = (Text::load(&args.text, None)?, |backward| {
        Plan::default().with_backward(backward)
    });
    let plans = [
        ("f32", Plan::new(None)),
        ("Float", integers(BackwardPrecision::Float)),
        (
            "Int8InputGradient",
            integers(BackwardPrecision::Int8InputGradient),
        ),
        ("Int8", integers(BackwardPrecision::Int8)),
    ];
    for (model, is_gated) in [("plain", false), ("gated", true)] {
        for (name, plan) in &plans {
            let losses = args
                .seeds
                .iter()
                .map(|&seed| train(&text, is_gated, plan, seed));
            let losses = losses.collect::<anyhow::Result<Vec<_>>>()?;
            let mean = losses.iter().sum::<f64>() / losses.len() as f64;
            println!("{model} {name}: {mean:.4}, of {losses:.4?}");
        }
    }
    Ok(())
}
