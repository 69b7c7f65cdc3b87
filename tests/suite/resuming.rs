//! Runs that change on their way, mixed float types, a frozen base, and state of the wrong shape.

#![cfg(feature = "flex")]

use std::fs;
use std::path::Path;

use burn::module::{Lora, Param, ParamId};
use burn::nn::{Linear, LinearConfig};
use burn::optim::{AdafactorConfig, AdamConfig, GradientsParams};
use burn::prelude::*;
use burn::tensor::{Bytes, DType};
use burn_compress::{
    Checkpoints, CompressedOptimizerConfig, Method, QuantizedLinearConfig, run_threads,
};
use burn_pack::{Reader, Writer};
use tempfile::TempDir;

use crate::job::{Net, bits};
use crate::parsers::checkpoint::{SAVED, resume_with};
use crate::parts::entries;
use crate::support::{
    Bag, adam, assert_mentions, every_method, filled, random, small_config, tensor,
};

/// The last steps' loss. The second tensor joins at step 60, in a new model or by thawing.
fn loss_with_a_late_layer(config: &CompressedOptimizerConfig, is_new: bool) -> f32 {
    const LEN: usize = 256;
    let losses = run_threads(2, |worker| {
        let device = &Device::flex();
        let (mut optim, mut sum) = (adam(config, &worker), 0.0);
        let mut model = Bag::new(&[LEN; 2][..if is_new { 1 } else { 2 }], device);
        for step in 0..200 {
            if is_new && step == 60 {
                model.tensors.extend(Bag::new(&[LEN], device).tensors);
                optim.reset_residuals();
            }
            let (weights, mut gradients) = (model.weights(), Vec::new());
            for (index, weights) in weights
                .iter()
                .enumerate()
                .take(if step < 60 { 1 } else { 2 })
            {
                let seed = (8 * step + 4 * worker.rank() + 2 * index) as u64;
                let noise = [seed, seed + 1].map(|seed| random::<f32>(LEN, seed));
                // Adam's variance must tell these sizes apart.
                let gradient = |at: usize| {
                    (weights[at] + noise[0][at] - noise[1][at]) * 0.3f32.powi(at as i32 % 6)
                };
                gradients.push(Some((0..LEN).map(gradient).collect::<Vec<_>>()));
            }
            let gradients = model.gradients(&gradients);
            model = optim.step(0.03, model, gradients)?;
            if step >= 170 {
                sum += weights
                    .concat()
                    .iter()
                    .map(|weight| weight * weight)
                    .sum::<f32>();
            }
        }
        assert!(
            optim.stats().compression_ratio() > 2.5 || optim.compression().to_string() == "none"
        );
        Ok(sum)
    });
    losses.unwrap()[0]
}

#[test]
fn a_layer_that_joins_late_learns_under_1_bit_adam_as_under_dense_adam() {
    let config = small_config("1bit")
        .with_method(Method::OneBitAdam)
        .with_dense_warmup(20);
    for is_new in [true, false] {
        let [found, dense] =
            [&config, &small_config("none")].map(|config| loss_with_a_late_layer(config, is_new));
        assert!(found < 1.1 * dense, "{found} against {dense}");
    }
}

#[test]
fn half_precision_layers_save_and_resume() {
    let mixed = |dtypes: [DType; 2]| Bag {
        tensors: dtypes
            .map(|dtype| {
                Bag::of_type(&[40], dtype, &Device::flex())
                    .tensors
                    .remove(0)
            })
            .into(),
    };
    for dtypes in [
        [DType::BF16, DType::F32],
        [DType::F16, DType::BF16],
        [DType::BF16; 2],
    ] {
        for config in every_method(&small_config("4bit")) {
            let folder = TempDir::new().unwrap();
            run_threads(2, |worker| {
                let train = |saves: bool, loads: bool| -> burn_compress::Result<_> {
                    let (mut optim, mut model) = (adam(&config, &worker), mixed(dtypes));
                    if loads {
                        (model, _) = optim.load_checkpoint::<_, ()>(&folder, model)?;
                    }
                    for step in 4 * usize::from(loads)..8 {
                        if saves && step == 4 {
                            optim.save_checkpoint(&folder, &model, &())?;
                        }
                        let gradients = model.random_gradients(worker.rank(), step);
                        model = optim.step(0.1, model, gradients)?;
                    }
                    assert_eq!([0, 1].map(|index| model.tensors[index].dtype()), dtypes);
                    Ok(bits(&model))
                };
                let saving = train(true, false)?;
                assert!(train(false, true)? == saving && saving != bits(&mixed(dtypes)));
                // A model of one narrow type has narrow state until its first save.
                assert!(dtypes[0] == dtypes[1] || train(false, false)? == saving);
                Ok(())
            })
            .unwrap();
        }
    }
}

#[test]
fn narrow_state_that_is_stepped_by_hand_is_not_saved_and_stays_as_it_is() {
    let folder = TempDir::new().unwrap();
    run_threads(1, |worker| {
        let mut optim = adam(&small_config("none"), &worker);
        let mut model = Bag::of_type(&[4], DType::BF16, &Device::flex());
        for _ in 0..2 {
            let means = optim.reduce(&model, model.random_gradients(0, 0))?.unwrap();
            model = optim.inner_mut().step(0.1, model, means);
            model = optim.flush(0.1, model)?;
            assert_mentions(
                optim.save_checkpoint(&folder, &model, &()).unwrap_err(),
                &["is bf16"],
            );
        }
        Ok(())
    })
    .unwrap();
}

fn bytes_in(path: &Path) -> u64 {
    match path.is_dir() {
        true => entries(path).iter().map(|entry| bytes_in(entry)).sum(),
        false => fs::metadata(path).unwrap().len(),
    }
}

#[test]
fn a_checkpoint_without_the_frozen_base_is_small_and_needs_that_base() {
    let device = &Device::flex().autodiff();
    let base = || filled(LinearConfig::new(256, 256).init(device));
    for in_parts in [false, true] {
        let folder = TempDir::new().unwrap();
        run_threads(2, |worker| {
            let start = |base: Linear| -> burn_compress::Result<_> {
                let mut optim = adam(&small_config("4bit").with_save_frozen(false), &worker);
                let model = optim.broadcast(base.apply_lora(Lora::new(2, 4.0)))?;
                let (model, done) = optim.load_checkpoint::<_, usize>(&folder, model)?;
                Ok((optim, model, done.unwrap_or(0)))
            };
            let mut saved = Vec::new();
            for round in 0..3 {
                let (mut optim, mut model, done) = start(base())?;
                assert!(done == round && (round == 0 || bits(&model) == saved));
                let input = tensor(&random::<f32>(256, worker.rank() as u64), [1, 256], device);
                let gradients = GradientsParams::from_grads(
                    model.forward(input).square().sum().backward(),
                    &model,
                );
                model = optim.step(0.01, model, gradients)?;
                match in_parts {
                    true => Checkpoints::new(folder.path()).with_keep(1).save(
                        &mut optim,
                        &model,
                        &(round + 1),
                    )?,
                    false => optim.save_checkpoint(&folder, &model, &(round + 1))?,
                }
                saved = bits(&model);
            }
            let other = Linear {
                weight: base().weight.map(|weight| (weight * 2).detach()),
                ..base()
            };
            assert_mentions(
                start(other).unwrap_err(),
                &["model.bpk", "frozen `weight`", "other values"],
            );
            Ok(())
        })
        .unwrap();
        // The adapters, their two moments, and a residual and a half on each rank.
        let (adapters, size) = (4 * 2 * 2 * 256, bytes_in(folder.path()));
        assert!(size < 8 * adapters, "{size}");
    }
}

#[test]
fn what_has_changed_is_saved_even_if_it_is_frozen() {
    let (config, folder) = (
        small_config("none").with_save_frozen(false),
        TempDir::new().unwrap(),
    );
    run_threads(2, |worker| {
        let mut optim = adam(&config, &worker);
        let model = optim.broadcast(Net::fixed(&Device::flex()))?;
        let gradients = model.gradients(worker.rank(), 0);
        let trained = optim.step(0.1, model, gradients)?.no_grad();
        optim.save_checkpoint(&folder, &trained, &())?;
        // Also by a run that has only ever seen it frozen.
        for _ in 0..2 {
            let mut optim = adam(&config, &worker);
            let (model, _) =
                optim.load_checkpoint::<_, ()>(&folder, Net::fixed(&Device::flex()).no_grad())?;
            assert_eq!(bits(&model), bits(&trained));
            optim.save_checkpoint(&folder, &model, &())?;
        }
        Ok(())
    })
    .unwrap();
}

#[test]
fn optimizer_state_of_a_wrong_shape_is_named() {
    let reader =
        || Reader::from_bytes(Bytes::from_bytes_vec(SAVED[3]["optimizer.bpk"].clone())).unwrap();
    for wrong in [[5, 7], [1, 5], [35, 1]] {
        let reshape = |tensor: burn_pack::Tensor| {
            let (name, dtype, shape, id, bytes) = tensor.into_parts().unwrap();
            let shape = if shape.len() == 2 {
                wrong.to_vec()
            } else {
                shape.to_vec()
            };
            let bytes = bytes[..4 * shape.iter().product::<usize>()].to_vec();
            burn_pack::Tensor::new(name, dtype, shape, id, Bytes::from_bytes_vec(bytes))
        };
        let mut writer = Writer::new(
            reader()
                .into_tensors()
                .unwrap()
                .into_iter()
                .map(reshape)
                .collect(),
        );
        for (name, value) in reader().scalars() {
            writer = writer.with_scalar(name, *value);
        }
        let error = resume_with(3, "optimizer.bpk", &writer.into_bytes().unwrap()).unwrap_err();
        assert_mentions(
            error,
            &[
                "optimizer.bpk",
                "of `weight`",
                &format!("{wrong:?}, not [7, 5]"),
            ],
        );
    }
}

#[test]
fn a_wrong_width_or_precision_of_a_frozen_layer_is_named() {
    use burn_compress::LinearPrecision::{Int8, Int8Rotated};

    /// It has the paths of a frozen layer.
    #[derive(Module, Debug)]
    struct Lookalike {
        int8_codes_v1: Param<Tensor<2, Int>>,
        scale_bits: Param<Tensor<1, Int>>,
    }
    let device = &Device::flex();
    for (code, scale, precision, path) in [
        (1000, DType::I32, Int8, "int8_codes_v1` is i32"),
        (1, DType::I8, Int8, "scale_bits` is i8"),
        (
            1,
            DType::I32,
            Int8Rotated,
            "name `LinearPrecision::Int8` in",
        ),
    ] {
        let folder = TempDir::new().unwrap();
        run_threads(1, |worker| {
            let lookalike = Lookalike {
                int8_codes_v1: Param::initialized(
                    ParamId::new(),
                    Tensor::full([2, 3], code, device),
                ),
                scale_bits: Param::initialized(ParamId::new(), Tensor::zeros([2], (device, scale))),
            };
            let mut optim = adam(&small_config("none"), &worker);
            optim.save_checkpoint(&folder, &(Bag::new(&[1], device), lookalike), &())?;
            let frozen = QuantizedLinearConfig::new(3, 2)
                .with_bias(false)
                .with_precision(precision)
                .init_frozen(device);
            let failed = optim.load_checkpoint::<_, ()>(&folder, (Bag::new(&[1], device), frozen));
            assert_mentions(failed.unwrap_err(), &["model.bpk", path]);
            Ok(())
        })
        .unwrap();
    }
}

#[test]
fn state_that_has_other_shapes_by_design_resumes() {
    let folder = TempDir::new().unwrap();
    run_threads(2, |worker| {
        let mut optim = small_config("1bit").init(AdafactorConfig::new().init(), &worker)?;
        let step = |optim: &mut burn_compress::CompressedOptimizer, model: Net| {
            let gradients = model.gradients(worker.rank(), 0);
            optim.step(0.01, model, gradients).unwrap()
        };
        let model = step(&mut optim, Net::fixed(&Device::flex()));
        optim.save_checkpoint(&folder, &model, &())?;
        let expected = bits(&step(&mut optim, model));
        let (model, _) = optim.load_checkpoint::<_, ()>(&folder, Net::fixed(&Device::flex()))?;
        assert_eq!(bits(&step(&mut optim, model)), expected);
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_loop_of_plain_burn_goes_on_with_two_ranks_from_its_own_files() {
    let (device, folder) = (&Device::flex(), TempDir::new().unwrap());
    let [weights, state] = ["model.bpk", "optimizer.bpk"].map(|name| folder.path().join(name));
    let (mut plain, mut expected) = (AdamConfig::new().init(), Bag::new(&[40], device));
    for step in 0..4 {
        if step == 2 {
            expected.clone().save_file(&weights).unwrap();
            plain.save(&state).unwrap();
        }
        let gradients = expected.random_gradients(0, step);
        expected = plain.step(0.1, expected, gradients);
    }
    run_threads(2, |worker| {
        let mut optim =
            small_config("none").init(AdamConfig::new().init().load(&state)?, &worker)?;
        let mut model = optim.broadcast(Bag::new(&[40], device).load_file(&weights))?;
        for step in 2..4 {
            let gradients = model.random_gradients(0, step);
            model = optim.step(0.1, model, gradients)?;
        }
        assert_eq!(model.weights(), expected.weights());
        Ok(())
    })
    .unwrap();
}

#[test]
#[cfg(feature = "flex")]
fn the_later_of_two_saves_at_one_step_is_loaded() {
    use burn_compress::Checkpoints;
    for kinds in 0..8 {
        let folder = tempfile::tempdir().unwrap();
        burn_compress::run_threads(2, |worker| {
            let mut optim = crate::support::adam(&Default::default(), &worker);
            let mut model = crate::support::MatrixBag::new(&[[4, 4]], &Device::flex());
            let mut parts = Checkpoints::new(folder.path());
            for save in 0..3 {
                match kinds >> save & 1 {
                    0 => optim.save_checkpoint(folder.path(), &model, &save)?,
                    _ => parts.save(&mut optim, &model, &save)?,
                }
                let loaded;
                (model, loaded) = optim.load_checkpoint(folder.path(), model)?;
                assert_eq!(loaded, Some(save), "{kinds:03b}");
            }
            Ok(())
        })
        .unwrap();
    }
}
