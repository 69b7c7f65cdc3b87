//! A checkpoint must bring back the very same run, and on other ranks must lose nothing.

use std::path::Path;
use std::process::Command;

use burn::grad_clipping::GradientClippingConfig;
use burn::module::{Lora, Param, ParamGroup};
use burn::nn::LinearConfig;
use burn::optim::momentum::MomentumConfig;
use burn::optim::{
    AdaGradConfig, AdamConfig, AdamWConfig, GradientsParams, RmsPropConfig, SgdConfig,
};
use burn::prelude::*;
use burn_compress::{
    CompressedOptimizerConfig, Compression, FrozenLinear, Method, QuantizedLinear, run_threads,
};
use tempfile::TempDir;

use crate::job::{self, Net, STEPS, bits};
use crate::support::{
    Bag, assert_close, assert_mentions, fixture, is_exact, setting, sgd, small_config,
};

on_every_backend!(
    resuming_gives_the_same_bits_and_saving_changes_none,
    other_ranks_and_settings_get_all_that_was_unsent,
    a_chosen_compression_and_the_skips_are_remembered,
    groups_by_id_and_integer_layers_survive,
    the_version_1_fixture_opens,
);

/// With 0, Burn fuses no ops. It reads this once in a process.
const FUSION_LIMIT: &str = "BURN_FUSION_MAX_EXPLORATIONS";

/// Which ops Burn fuses depends on what ran before, and a fused multiply-add rounds only once.
fn run_this_test_without_fusion() {
    let program = std::env::args_os().next().unwrap();
    let output = Command::new(program)
        .args([std::thread::current().name().unwrap(), "--exact"])
        .env(FUSION_LIMIT, "0")
        .output()
        .unwrap();
    assert_mentions(String::from_utf8_lossy(&output.stdout), &["1 passed"]);
}

fn resuming_gives_the_same_bits_and_saving_changes_none(device: &Device) {
    if !is_exact(device) && std::env::var_os(FUSION_LIMIT).is_none() {
        return run_this_test_without_fusion();
    }
    let mut modes = job::every_mode();
    if !is_exact(device) {
        // Each codec's kernels take long to compile, and have no part in saving.
        modes.retain(|mode| setting(mode, "compression") == "1bit");
    }
    let lone = (small_config("1bit").with_delay(true), 1);
    for (config, ranks) in modes.into_iter().map(|mode| (mode, 3)).chain([lone]) {
        let run = |folder: Option<&Path>, stop, model: fn(&Device) -> Net| {
            run_threads(ranks, |worker| {
                job::train(&worker, (&config, model(device)), folder, stop)
            })
            .unwrap()
        };
        // While one thread autotunes an op of Burn's, the others run another kernel in its place.
        run(None, 2, Net::fixed);
        let unbroken = run(None, STEPS, Net::fixed);
        assert!(
            ranks == 1 || setting(&config, "local_steps") != 1 || unbroken[0] != unbroken[1],
            "the statistics differ by rank"
        );
        let [whole, broken] = [(); 2].map(|()| TempDir::new().unwrap());
        assert_eq!(
            run(Some(whole.path()), STEPS, Net::fixed),
            unbroken,
            "{config:?}"
        );

        run(Some(broken.path()), 3, Net::fixed);
        run(Some(broken.path()), 4, Net::lazy);
        assert_eq!(
            run(Some(broken.path()), STEPS, Net::fixed),
            unbroken,
            "{config:?}"
        );
    }
}

const LENS: [usize; 3] = [4, 300, 45];

/// Under SGD at rate 1, weights fall by all that is delivered. One dense step delivers the rest.
fn weights_when_drained(
    device: &Device,
    folder: &Path,
    config: &CompressedOptimizerConfig,
    ranks: usize,
) -> Vec<f32> {
    let results = run_threads(ranks, |worker| {
        let mut optim = sgd(config, &worker);
        let (mut model, done) = optim.load_checkpoint(folder, Bag::new(&LENS, device))?;
        assert_eq!(
            (done, optim.stats().steps),
            (Some("three steps".to_string()), 3)
        );
        for compression in [optim.compression(), Compression::none()] {
            optim.set_compression(compression);
            let zeros = model.gradients(&LENS.map(|len| Some(vec![0.0f32; len])));
            model = optim.step(1.0, model, zeros)?;
        }
        let model = optim.flush(1.0, model)?;
        assert_eq!(optim.residual_norm()?, 0.0);
        Ok(model.weights().concat())
    });
    let mut results = results.unwrap();
    assert!(results.iter().all(|weights| *weights == results[0]));
    results.swap_remove(0)
}

/// The weights after three exact steps of three ranks.
fn exact_weights(device: &Device) -> Vec<f32> {
    let model = Bag::new(&LENS, device);
    let mut weights = model.weights().concat();
    for (rank, step) in (0..3).flat_map(|rank| (0..3).map(move |step| (rank, step))) {
        let gradients = model
            .random_values::<f32>(rank, step)
            .into_iter()
            .flatten()
            .flatten();
        weights
            .iter_mut()
            .zip(gradients)
            .for_each(|(weight, gradient)| *weight -= gradient / 3.0);
    }
    weights
}

fn other_ranks_and_settings_get_all_that_was_unsent(device: &Device) {
    for (codec, delay) in [("1bit", false), ("topk:0.1", true)] {
        let (config, folder) = (
            small_config(codec).with_delay(delay),
            TempDir::new().unwrap(),
        );
        let left_behind = run_threads(3, |worker| {
            let (mut optim, mut model) = (sgd(&config, &worker), Bag::new(&LENS, device));
            for step in 0..3 {
                let gradients = model.random_gradients(worker.rank(), step);
                model = optim.step(1.0, model, gradients)?;
            }
            optim.save_checkpoint(&folder, &model, &"three steps")?;
            Ok(optim.residual_norm()?)
        });
        assert!(left_behind.unwrap()[0] > 1.0);
        for (config, ranks) in [
            (config.clone(), 1),
            (config.clone(), 2),
            (config.clone(), 5),
            (config.clone().with_block_size(7), 3),
            (small_config("4bit").with_delay(!delay), 3),
        ] {
            let drained = weights_when_drained(device, folder.path(), &config, ranks);
            assert_close(&drained, &exact_weights(device), 1e-5);
        }
    }
}

fn a_chosen_compression_and_the_skips_are_remembered(device: &Device) {
    let folder = TempDir::new().unwrap();
    run_threads(2, |worker| {
        let config = small_config("1bit").with_max_skipped_steps(1);
        let (mut optim, model) = (sgd(&config, &worker), Bag::new(&[20], device));
        let nan = |model: &Bag| model.gradients(&[Some(vec![f32::NAN; 20])]);
        optim.set_compression(Compression::top_k(0.3)?);
        assert!(optim.reduce(&model, nan(&model))?.is_none());
        optim.save_checkpoint(&folder, &model, &(f64::NAN, 0.1 + 0.2))?;

        let mut optim = sgd(&config, &worker);
        let (model, progress) = optim.load_checkpoint::<_, (f64, f64)>(&folder, model)?;
        assert!(progress.is_some_and(|(nan, sum)| nan.is_nan() && sum == 0.1 + 0.2));
        assert_eq!(
            (optim.compression(), optim.stats().skipped_steps),
            (Compression::top_k(0.3)?, 1)
        );
        assert!(
            optim.reduce(&model, nan(&model)).is_err(),
            "it is the second in a row"
        );

        let mut optim = sgd(&small_config("bf16"), &worker);
        optim.load_checkpoint::<_, (f64, f64)>(&folder, model)?;
        assert_eq!(optim.compression(), Compression::bf16());
        Ok(())
    })
    .unwrap();
}

fn groups_by_id_and_integer_layers_survive(device: &Device) {
    #[derive(Module, Debug)]
    struct Mixed {
        frozen: FrozenLinear,
        trained: QuantizedLinear,
        grouped: Param<Tensor<1>>,
    }
    let folder = TempDir::new().unwrap();
    let results = run_threads(2, |worker| {
        let device = device.clone().autodiff();
        let start = || {
            let layer = || QuantizedLinear::from(LinearConfig::new(8, 8).init(&device));
            let grouped = Param::from_tensor(Tensor::ones([8], &device));
            let model = Mixed {
                frozen: layer().into_frozen(),
                trained: layer(),
                grouped,
            };
            let group = ParamGroup::from_ids(vec![model.grouped.id]);
            let inner = SgdConfig::new()
                .init()
                .with_group(group, AdamConfig::new().build(), None);
            (small_config("1bit").init(inner, &worker).unwrap(), model)
        };
        let output = |model: &Mixed| {
            let input = Tensor::<2>::full([2, 8], 1 + worker.rank() as i32, &device);
            model.trained.forward(model.frozen.forward(input)) * model.grouped.val().unsqueeze()
        };
        let step = |optim: &mut burn_compress::CompressedOptimizer, model: Mixed| {
            let gradients =
                GradientsParams::from_grads(output(&model).square().mean().backward(), &model);
            optim.step(0.01, model, gradients).unwrap()
        };

        let (mut optim, model) = start();
        let model = optim.broadcast(model)?;
        let model = step(&mut optim, model);
        optim.save_checkpoint(&folder, &model, &())?;
        let unbroken = output(&step(&mut optim, model)).into_data();

        let (mut optim, model) = start();
        let (model, _) = optim.load_checkpoint::<_, ()>(&folder, model)?;
        Ok((output(&step(&mut optim, model)).into_data(), unbroken))
    });
    for (resumed, unbroken) in results.unwrap() {
        assert_eq!(resumed, unbroken);
    }
}

/// It has a file of every kind, from 3 steps on 2 ranks. The expected weights are from the same run
/// without a save.
fn the_version_1_fixture_opens(device: &Device) {
    let config = small_config("1bit")
        .with_delay(true)
        .with_local_momentum(0.5);
    let expected = std::fs::read(fixture("checkpoint_v1_step_4.json")).unwrap();
    let expected: Vec<Vec<f32>> = serde_json::from_slice(&expected).unwrap();
    run_threads(2, |worker| {
        let mut optim = config.init(AdamConfig::new().init(), &worker)?;
        let (model, done) = optim.load_checkpoint(fixture("checkpoint_v1"), Net::lazy(device))?;
        assert_eq!((done, optim.stats().steps), (Some(3), 3));
        assert_eq!(optim.compression(), Compression::bits(4)?);
        // Dense, so that no backend's rounding can flip a code. It delivers all the residuals.
        optim.set_compression(Compression::none());
        let gradients = model.gradients(worker.rank(), 3);
        let model = optim.step(0.05, model, gradients)?;
        let last = optim.reduce_flush(&model)?.unwrap();
        let weights = bits(&optim.inner_mut().step(0.05, model, last))
            .into_iter()
            .map(f32::from_bits);
        assert_close(&weights.collect::<Vec<_>>(), &expected[worker.rank()], 1e-4);
        Ok(())
    })
    .unwrap();
}

#[test]
#[cfg(feature = "flex")]
fn burn_opens_the_model_file() {
    let (folder, device) = (TempDir::new().unwrap(), Device::flex());
    let trained = run_threads(2, |worker| {
        job::train(
            &worker,
            (&small_config("1bit"), Net::fixed(&device)),
            Some(folder.path()),
            2,
        )
    });
    let loaded = Net::lazy(&device).load_file(folder.path().join("burn-compress-000002/model.bpk"));
    assert!(trained.unwrap()[0].starts_with(&bits(&loaded)));
}

#[test]
#[cfg(feature = "flex")]
fn other_optimizers_resume_with_adapters_on_frozen_layers() {
    let clipping = GradientClippingConfig::Norm(0.1);
    for inner in [
        SgdConfig::new()
            .with_momentum(Some(MomentumConfig::new()))
            .init(),
        AdamWConfig::new().with_grad_clipping(Some(clipping)).init(),
        RmsPropConfig::new().init(),
        AdaGradConfig::new().init(),
    ] {
        let folder = TempDir::new().unwrap();
        run_threads(2, |worker| {
            let start = || {
                let optim = small_config("1bit").init(inner.clone(), &worker).unwrap();
                (
                    optim,
                    Net::lazy(&Device::flex()).apply_lora(Lora::new(2, 4.0)),
                )
            };
            let train = |optim: &mut burn_compress::CompressedOptimizer, model| {
                (0..2).fold(model, |model: Net, step| {
                    let gradients = model.gradients(worker.rank(), step);
                    optim.step(0.01, model, gradients).unwrap()
                })
            };
            let (mut optim, model) = start();
            let model = optim.broadcast(model)?;
            let model = train(&mut optim, model);
            optim.save_checkpoint(&folder, &model, &())?;
            let (saved, unbroken) = (bits(&model), bits(&train(&mut optim, model)));

            let (mut optim, model) = start();
            let (model, _) = optim.load_checkpoint::<_, ()>(&folder, model)?;
            assert!(bits(&train(&mut optim, model)) == unbroken && saved != unbroken);
            Ok(())
        })
        .unwrap();
    }
}

#[test]
#[cfg(feature = "flex")]
fn momentum_moves_to_other_ranks() {
    let (folder, device) = (TempDir::new().unwrap(), Device::flex());
    let config = small_config("none").with_local_momentum(0.5);
    let mean_of = |ranks, gradient: f32| {
        run_threads(ranks, |worker| {
            let mut optim = sgd(&config, &worker);
            let (model, _) = optim.load_checkpoint::<_, ()>(&folder, Bag::new(&[1], &device))?;
            let gradients = model.gradients(&[Some(vec![gradient * worker.rank() as f32])]);
            let mean = optim.reduce(&model, gradients)?.unwrap();
            optim.save_checkpoint(&folder, &model, &())?;
            Ok(model.read::<f32>(&mean).remove(0).unwrap()[0])
        })
        .unwrap()[0]
    };
    assert_eq!(
        [
            mean_of(4, 16.0),
            mean_of(3, 0.0),
            mean_of(1, 0.0),
            mean_of(2, 0.0)
        ],
        [24.0, 12.0, 6.0, 3.0]
    );
}

#[test]
#[cfg(feature = "flex")]
fn files_of_several_pieces_arrive_whole() {
    let (folder, device) = (TempDir::new().unwrap(), Device::flex());
    let large = |values: Vec<u8>| {
        let len = values.len();
        let data = TensorData::from_bytes_vec(values, [len / 4], burn::tensor::DType::F32);
        Param::from_tensor(Tensor::<1>::from_data(data, &device.clone().autodiff())).no_grad()
    };
    run_threads(2, |worker| {
        // It has no gradient and differs by rank, so it travels both ways.
        let own = [1, 2, 3, 4, 5, 6, worker.rank() as u8].repeat(2_500_000);
        let mut optim = sgd(&small_config("none"), &worker);
        optim.save_checkpoint(&folder, &large(own.clone()), &())?;
        let (model, _) = optim.load_checkpoint::<_, ()>(&folder, large(vec![0; own.len()]))?;
        assert!(model.val().into_data().as_bytes() == own);
        Ok(())
    })
    .unwrap();
}

#[test]
#[cfg(feature = "flex")]
fn new_ranks_take_the_saved_ranks_optimizers_in_turn() {
    let (folder, device) = (TempDir::new().unwrap(), Device::flex());
    let config = small_config("none")
        .with_method(Method::Updates)
        .with_local_steps(2);
    let heavy = SgdConfig::new().with_momentum(Some(
        MomentumConfig::new().with_momentum(0.5).with_dampening(0.0),
    ));
    let first_moves = |ranks, gradient: f32| {
        run_threads(ranks, |worker| {
            let mut optim = config.init(heavy.init(), &worker)?;
            let (model, _) = optim.load_checkpoint::<_, ()>(&folder, Bag::new(&[1], &device))?;
            let (before, own) = (model.weights()[0][0], gradient * (1 + worker.rank()) as f32);
            let gradients = model.gradients(&[Some(vec![own])]);
            let model = optim.step(1.0, model, gradients)?;
            let moved = before - model.weights()[0][0];
            let model = optim.flush(0.0, model)?;
            optim.save_checkpoint(&folder, &model, &())?;
            Ok(moved)
        })
        .unwrap()
    };
    assert_eq!(first_moves(3, 8.0), [8.0, 16.0, 24.0]);
    assert_eq!(first_moves(4, 0.0), [4.0, 8.0, 12.0, 4.0]);
    assert_eq!(first_moves(2, 0.0), [2.0, 4.0]);
}
