//! A checkpoint must bring back the very same run, and on other ranks must lose nothing.

use std::path::Path;

use burn::module::{Param, ParamGroup};
use burn::nn::LinearConfig;
use burn::optim::{AdamConfig, GradientsParams, SgdConfig};
use burn::prelude::*;
use burn_compress::{
    CompressedOptimizerConfig, Compression, FrozenLinear, QuantizedLinear, run_threads,
};
use tempfile::TempDir;

use crate::job::{self, Net, STEPS, bits};
use crate::support::{Bag, assert_close, fixture, is_exact, sgd, small_config};

on_every_backend!(
    resuming_gives_the_same_bits_and_saving_changes_none,
    other_ranks_and_settings_get_all_that_was_unsent,
    a_chosen_compression_and_the_skips_are_remembered,
    groups_by_id_and_integer_layers_survive,
    the_version_1_fixture_opens,
);

fn resuming_gives_the_same_bits_and_saving_changes_none(device: &Device) {
    let mut modes = job::every_mode();
    if !is_exact(device) {
        // Each codec's kernels take long to compile, and have no part in saving.
        modes = vec![small_config("1bit"), small_config("1bit").with_delay(true)];
    }
    let lone = (small_config("1bit").with_delay(true), 1);
    for (config, ranks) in modes.into_iter().map(|mode| (mode, 3)).chain([lone]) {
        let run = |folder: Option<&Path>, stop, model: fn(&Device) -> Net| {
            run_threads(ranks, |worker| {
                job::train(&worker, (&config, model(device)), folder, stop)
            })
            .unwrap()
        };
        let unbroken = run(None, STEPS, Net::fixed);
        assert!(
            ranks == 1 || unbroken[0] != unbroken[1],
            "the statistics differ by rank"
        );
        let [whole, broken] = [(); 2].map(|()| TempDir::new().unwrap());
        assert_eq!(
            run(Some(whole.path()), STEPS, Net::fixed),
            unbroken,
            "{config:?}"
        );

        run(Some(broken.path()), 1, Net::fixed);
        run(Some(broken.path()), 3, Net::lazy);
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

/// It is `job::train` on 2 ranks, stopped after 3 steps, and has a file of every kind.
fn the_version_1_fixture_opens(device: &Device) {
    let config = small_config("1bit").with_delay(true);
    let expected = std::fs::read(fixture("checkpoint_v1_step_4.json")).unwrap();
    let expected: Vec<Vec<f32>> = serde_json::from_slice(&expected).unwrap();
    run_threads(2, |worker| {
        let mut optim = config.init(AdamConfig::new().init(), &worker)?;
        let (model, done) = optim.load_checkpoint(fixture("checkpoint_v1"), Net::lazy(device))?;
        assert_eq!((done, optim.stats().steps), (Some(3), 3));
        // Dense, so that no backend's rounding can flip a code. It delivers all the residuals.
        optim.set_compression(Compression::none());
        let gradients = model.gradients(worker.rank(), 3);
        let model = optim.step(0.05, model, gradients)?;
        let weights = bits(&optim.flush(0.05, model)?)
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
    assert_eq!(bits(&loaded), trained.unwrap()[0]);
}
