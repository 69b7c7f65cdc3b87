//! Our side of `encoders.py`, which names a BERT folder. Each line of input is a job as JSON, and each
//! line of output has its median milliseconds and the first token's state.

#[allow(dead_code, reason = "it is an example's")]
#[path = "../../examples/sentences/bert.rs"]
mod bert;
#[allow(dead_code, reason = "it is an example's")]
#[path = "../../examples/pretrained/mod.rs"]
mod pretrained;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result};
use burn::nn::transformer::{self, TransformerEncoderConfig};
use burn::prelude::*;
use burn::tensor::Distribution;
use burn_compress::twins::{self, Plan};
use serde::Deserialize;

use self::bert::Bert;

const SECONDS: f64 = 0.3;
const LEAST_CALLS: usize = 3;

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Job {
    /// Rows of one length, in which zero is padding.
    Sentences(Vec<Vec<i32>>),
    /// The encoder of ViT-B/16 on one picture, with random weights.
    VitF32,
    VitInt8,
}

fn time(call: impl Fn() -> Tensor<3>) -> Result<(f64, Vec<f32>)> {
    let (first, start, mut times) = (call().slice(s![0, 0]), Instant::now(), Vec::new());
    while times.len() < LEAST_CALLS || start.elapsed().as_secs_f64() < SECONDS {
        let start = Instant::now();
        std::hint::black_box(call());
        times.push(1e3 * start.elapsed().as_secs_f64());
    }
    times.sort_by(f64::total_cmp);
    Ok((times[times.len() / 2], first.try_into_vec_as()?))
}

fn main() -> Result<()> {
    let folder = PathBuf::from(std::env::args().nth(1).context("name a model's folder")?);
    let device = &Device::flex();
    let bert = Bert::load(&folder, &Plan::default(), device)?;
    let vit = TransformerEncoderConfig::new(768, 3072, 12, 12).with_norm_first(true);
    let vit = std::cell::LazyCell::new(|| {
        let floats = vit.init(device);
        let mut twin = twins::TransformerEncoder::from(floats.clone());
        Plan::default()
            .freeze(&mut twin)
            .expect("it has only twins");
        (floats, twin)
    });
    let patches = Tensor::random([1, 197, 768], Distribution::Normal(0.0, 1.0), device);
    for line in std::io::stdin().lines() {
        let result = match serde_json::from_str(&line?)? {
            Job::Sentences(rows) => time(|| {
                let data = TensorData::new(rows.concat(), [rows.len(), rows[0].len()]);
                let ids = Tensor::<2, Int>::from_data(data, device);
                bert.states(ids.clone(), (rows.len() > 1).then(|| ids.equal_elem(0)))
            }),
            Job::VitF32 => {
                time(|| (vit.0).forward(transformer::TransformerEncoderInput::new(patches.clone())))
            }
            Job::VitInt8 => {
                time(|| (vit.1).forward(twins::TransformerEncoderInput::new(patches.clone())))
            }
        };
        println!("{}", serde_json::to_string(&result?)?);
    }
    Ok(())
}
