//! Converts a trained float model to int8, saves it frozen and loads it again.
//!
//! ```sh
//! cargo run --release --example freeze                        # the bundled MNIST sample
//! cargo run --release --example freeze -- --data data/mnist   # after `mnist --download`
//! ```

#[allow(dead_code, reason = "the MNIST example uses more of it")]
#[path = "mnist/data.rs"]
mod data;
#[path = "mnist/idx.rs"]
mod idx;

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::Result;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{Linear, LinearConfig};
use burn::optim::{AdamConfig, GradientsParams};
use burn::prelude::*;
use burn::tensor::activation::relu;
use burn_compress::{FrozenLinear, QuantizedLinear, QuantizedLinearConfig};
use clap::Parser;

use crate::data::{Batch, CLASSES, Digits, Mnist, PIXELS};

const SIZES: [[usize; 2]; 3] = [[PIXELS, 512], [512, 256], [256, CLASSES]];
const EPOCHS: usize = 3;

/// Trains a float MNIST classifier, and compares it with its frozen int8 form.
#[derive(Parser)]
struct Args {
    /// A folder with the four IDX files. Without it, a small sample is used.
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
}

fn main() -> Result<()> {
    let (mnist, device) = (Mnist::load(Args::parse().data)?, Device::default());
    let folder = tempfile::tempdir()?;
    let (float_file, frozen_file) = (
        folder.path().join("float.bpk"),
        folder.path().join("int8.bpk"),
    );
    println!("Training on {} digits.", mnist.train.len());
    let float = train(&mnist.train, &device);
    float.clone().save_file(&float_file)?;

    // 1. Convert each layer, and save the model like any other.
    let frozen = float
        .clone()
        .map(|layer| QuantizedLinear::from(layer).into_frozen());
    frozen.save_file(&frozen_file)?;
    // 2. Load it into layers that never hold float weights.
    let blank = SIZES.map(|[from, to]| QuantizedLinearConfig::new(from, to).init_frozen(&device));
    let frozen = blank.try_load_file(&frozen_file)?;

    let test = mnist
        .test
        .batch(&Vec::from_iter(0..mnist.test.len()), &device);
    println!("\n        accuracy       size    1 digit   256 digits");
    report(
        "float",
        |images| classify(&float, Linear::forward, images),
        &float_file,
        &test,
    )?;
    report(
        "int8",
        |images| classify(&frozen, FrozenLinear::forward, images),
        &frozen_file,
        &test,
    )
}

fn classify<L>(
    layers: &[L; 3],
    forward: fn(&L, Tensor<2>) -> Tensor<2>,
    images: Tensor<2>,
) -> Tensor<2> {
    let [input, hidden, output] = layers;
    forward(output, relu(forward(hidden, relu(forward(input, images)))))
}

fn train(digits: &Digits, device: &Device) -> [Linear; 3] {
    let device = device.clone().autodiff();
    device.seed(1);
    let mut model = SIZES.map(|[from, to]| LinearConfig::new(from, to).init(&device));
    let (mut optim, loss) = (
        AdamConfig::new().init(),
        CrossEntropyLossConfig::new().init(&device),
    );
    let order = Vec::from_iter(0..digits.len());
    for _ in 0..EPOCHS {
        for indices in order.chunks(128) {
            let Batch { images, labels } = digits.batch(indices, &device);
            let loss = loss.forward(classify(&model, Linear::forward, images), labels);
            let grads = GradientsParams::from_grads(loss.backward(), &model);
            model = optim.step(1e-3, model, grads);
        }
    }
    model.valid()
}

fn report(
    name: &str,
    model: impl Fn(Tensor<2>) -> Tensor<2>,
    file: &Path,
    test: &Batch,
) -> Result<()> {
    let guesses = model(test.images.clone()).argmax(1).squeeze_dim::<1>(1);
    let accuracy = 100.0
        * guesses
            .equal(test.labels.clone())
            .float()
            .mean()
            .into_scalar::<f32>();
    let [one, many] = [1, 256].map(|rows| {
        let images = test.images.clone().slice(0..rows);
        let mut times = [(); 51].map(|()| {
            let start = Instant::now();
            model(images.clone()).into_data().as_bytes();
            start.elapsed()
        });
        times.sort();
        times[times.len() / 2]
    });
    let kibibytes = file.metadata()?.len() / 1024;
    println!("{name:<6}{accuracy:>9.2}%{kibibytes:>7} KiB{one:>11.1?}{many:>13.1?}");
    Ok(())
}
