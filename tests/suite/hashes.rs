//! The bits that training gives on a CPU, for every method and codec. A change to one of them
//! changes what users' seeded runs give, so it must never be an accident.

#![cfg(feature = "flex")]

use burn::module::ParamGroup;
use burn::optim::SgdConfig;
use burn::optim::momentum::MomentumConfig;
use burn::prelude::*;
use burn_compress::{
    BoxError, CompressedOptimizerConfig, Compression, Method, ValueFormat, Worker, run_threads,
};
use sha2::{Digest, Sha256};

use crate::sums::{sums, uneven};
use crate::support::{
    BagOf, CODECS, MATRIX_CODECS, Real, fixture, setting, small_config, tensor, values,
};

/// Dense and compressed tensors that share buckets, one that is alone, and one that goes in parts.
const LENS: [usize; 7] = [3, 9, 33, 20, 150, 7, 1100];
/// The same, with matrices of two shapes that repeat, and one of several bands.
const SHAPES: [[usize; 2]; 7] = [
    [1, 3],
    [12, 20],
    [1, 33],
    [12, 20],
    [20, 9],
    [20, 9],
    [150, 16],
];
const STEPS: usize = 7;

type Modes = Vec<(String, CompressedOptimizerConfig)>;

fn under_every_method(codecs: &[&str]) -> Modes {
    let mut modes = Vec::new();
    for codec in codecs {
        let gradients = small_config(codec).with_bucket_size(160);
        let updates = gradients.clone().with_method(Method::Updates);
        let local_steps = updates.clone().with_local_steps(3);
        let adam = gradients.clone().with_method(Method::OneBitAdam);
        let outer = local_steps.clone().with_method(Method::Outer);
        let methods = [
            ("gradients", gradients.clone()),
            ("delay", gradients.clone().with_delay(true)),
            ("momentum", gradients.clone().with_local_momentum(0.5)),
            ("decay", gradients.with_residual_decay(0.1)),
            ("updates", updates),
            ("local", local_steps.with_outer_momentum(0.5)),
            ("outer", outer),
            ("adam", adam.with_dense_warmup(2)),
        ];
        modes.extend(methods.map(|(name, config)| (format!("{codec} {name}"), config)));
    }
    modes
}

fn vector_modes() -> Modes {
    let mut modes = under_every_method(&CODECS);
    let top_k = || small_config("topk:0.1");
    let group = ParamGroup::from_predicate("tensors.4");
    let others = [
        ("f32", top_k().with_top_k_values(ValueFormat::F32)),
        ("int8", top_k().with_top_k_values(ValueFormat::Int8)),
        ("quota", top_k().with_gather_quota(1)),
        ("warm-up", small_config("topk:0.03").with_density_warmup(5)),
        ("group", top_k().with_group(group, Compression::one_bit())),
    ];
    modes.extend(others.map(|(name, config)| (format!("topk {name}"), config)));
    modes
}

/// The weights after each step, and the residuals at the end where they can be had.
fn train<T: Real, const D: usize>(
    config: &CompressedOptimizerConfig,
    shapes: &[[usize; D]],
    worker: Worker,
) -> Result<Vec<u8>, BoxError> {
    let has_momentum = setting(config, "method") != "onebit-adam";
    let inner = SgdConfig::new().with_momentum(has_momentum.then(MomentumConfig::new));
    let mut optim = config.init(inner.init(), &worker)?;
    let mut model = BagOf::of_shapes(shapes, T::dtype(), &Device::flex());
    let mut bytes = Vec::new();
    for step in 0..=STEPS {
        let mut gradients = model.random_values::<T>(worker.rank(), step);
        gradients[(step + worker.rank()) % shapes.len()] = None;
        if step == 3 {
            gradients[2] = None;
        }
        let (gradients, samples) = (model.gradients(&gradients), 1 + worker.rank() + step);
        model = match step {
            STEPS => optim.flush(0.125, model)?,
            _ => optim.step_weighted(0.125, model, gradients, samples)?,
        };
        for param in &model.tensors {
            bytes.extend(bytemuck::cast_slice::<T, u8>(&values(param.val())));
        }
    }
    bytes.extend(serde_json::to_vec(&optim.residuals().ok())?);
    Ok(bytes)
}

fn lines<const D: usize>(modes: Modes, shapes: &[[usize; D]]) -> Vec<String> {
    let line = |(name, config): (String, CompressedOptimizerConfig)| {
        let mut hash = Sha256::new();
        for ranks in [1, 2, 5] {
            let results = run_threads(ranks, |worker| train::<f32, D>(&config, shapes, worker));
            hash.update(results.unwrap().concat());
        }
        let results = run_threads(3, |worker| train::<f64, D>(&config, shapes, worker));
        hash.update(results.unwrap().concat());
        format!("{} {name}", hex::encode(&hash.finalize()[..8]))
    };
    modes.into_iter().map(line).collect()
}

#[test]
fn every_method_and_codec_gives_the_recorded_bits() {
    assert_recorded(&lines(vector_modes(), &LENS.map(|len| [len])));
}

#[test]
fn every_method_gives_the_recorded_bits_with_every_codec_of_matrices() {
    let actual = lines(under_every_method(&MATRIX_CODECS), &SHAPES);
    assert_recorded(&actual);
    // A model that these codecs sent at 4 bits would give several one hash.
    let hashes = std::collections::BTreeSet::from_iter(actual.iter().map(|line| &line[..16]));
    assert_eq!(hashes.len(), actual.len());
}

#[test]
fn every_codec_of_matrices_gives_the_recorded_bits() {
    fn run<T: Real>(codec: &str, ranks: usize) -> Vec<u8> {
        let matrix = |dims, seed| tensor(&uneven::<T>(dims, seed), dims, &Device::flex());
        let input = |rank: usize, step: usize| {
            [[140, 67], [40, 300]]
                .map(|dims| matrix(dims, 10 * rank + step))
                .into()
        };
        let (sums, _) = sums::<T, 2>(codec.parse().unwrap(), (ranks, 4), input);
        bytemuck::cast_slice(&sums.concat().concat()).into()
    }
    let line = |codec| {
        let hash = Sha256::digest([run::<f32>(codec, 2), run::<f64>(codec, 3)].concat());
        format!("{} {codec} matrices", hex::encode(&hash[..8]))
    };
    assert_recorded(
        &[
            "signs",
            "lowrank:2",
            "sparse:0.03",
            "scaled2",
            "scaled3",
            "scaled4",
        ]
        .map(line),
    );
}

#[track_caller]
fn assert_recorded(actual: &[String]) {
    let recorded = std::fs::read_to_string(fixture("training_hashes.txt")).unwrap();
    // The last line of each name counts, so a fix adds to the file and rewrites nothing.
    let last_of = |name: &str| recorded.lines().rfind(|known| &known[16..] == name);
    let is_new = |line: &&String| last_of(&line[16..]) != Some(line);
    let new: Vec<&str> = actual.iter().filter(is_new).map(String::as_str).collect();
    assert!(new.is_empty(), "not recorded:\n{}", new.join("\n"));
}
