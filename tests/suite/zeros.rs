//! With `keep_zeros`, a codec's error stays out of the values that have no gradient.

use burn::prelude::*;
use burn_compress::{CompressedOptimizer, Method, run_threads};

use crate::job::bits;
use crate::support::{
    MatrixBag, adam, assert_alike, every_method, random, sgd, small_config, tensor,
};

on_every_backend!(a_value_moves_once_any_rank_has_had_a_gradient_for_it);

const SHAPE: [usize; 2] = [12, 16];
const LEN: usize = SHAPE[0] * SHAPE[1];

/// A step in which only the values that `has_gradient` have one.
fn step(
    optim: &mut CompressedOptimizer,
    model: MatrixBag,
    seed: usize,
    has_gradient: impl Fn(usize) -> bool,
) -> MatrixBag {
    let values = random::<f32>(LEN, seed as u64).into_iter().enumerate();
    let masked = values.map(|(index, value)| {
        if has_gradient(index) {
            value + 2.0
        } else {
            0.0
        }
    });
    let gradients = model.gradients(&[Some(masked.collect())]);
    optim.step(0.01, model, gradients).unwrap()
}

fn unmoved(model: &MatrixBag, start: f32) -> Vec<usize> {
    let weights = model.weights().remove(0);
    (0..LEN).filter(|&index| weights[index] == start).collect()
}

fn a_value_moves_once_any_rank_has_had_a_gradient_for_it(device: &Device) {
    run_threads(2, |worker| {
        let mut optim = sgd(&small_config("1bit").with_keep_zeros(true), &worker);
        let model = step(&mut optim, MatrixBag::new(&[SHAPE], device), 0, |index| {
            index % 4 == worker.rank()
        });
        assert_eq!(
            unmoved(&model, 1.0),
            Vec::from_iter((0..LEN).filter(|index| index % 4 > 1))
        );
        let model = step(&mut optim, model, 1, |index| {
            worker.rank() == 1 && index % 4 == 2
        });
        assert_eq!(unmoved(&model, 1.0), Vec::from_iter((3..LEN).step_by(4)));
        Ok(())
    })
    .unwrap();
}

#[test]
#[cfg(feature = "flex")]
fn masked_values_stay_put_under_every_method_and_codec_and_resume() {
    let is_kept = |index: usize| index.count_ones() % 2 == 1;
    for codec in ["1bit", "4bit"]
        .into_iter()
        .chain(crate::support::MATRIX_CODECS)
    {
        let base = small_config(codec).with_keep_zeros(true);
        let others = [
            base.clone().with_method(Method::Outer).with_local_steps(2),
            base.clone()
                .with_delay(true)
                .with_delayed_agreement(true)
                .with_local_momentum(0.5),
        ];
        for config in every_method(&base).into_iter().chain(others) {
            let folder = tempfile::tempdir().unwrap();
            let results = run_threads(2, |worker| {
                let mut ends = Vec::new();
                for resumes in [false, true] {
                    let (mut optim, mut model) = (
                        adam(&config, &worker),
                        MatrixBag::new(&[SHAPE], &Device::flex()),
                    );
                    for count in 0..30 {
                        if resumes && count == 7 {
                            optim.save_checkpoint(&folder, &model, &())?;
                            optim = adam(&config, &worker);
                            (model, _) = optim.load_checkpoint::<_, ()>(&folder, model)?;
                        }
                        // Some have had their last gradient by the save.
                        let has_gradient = |index| is_kept(index) && (count < 7 || index > 20);
                        model = step(&mut optim, model, 2 * count + worker.rank(), has_gradient);
                    }
                    let model = optim.flush(0.01, model)?;
                    let masked = Vec::from_iter((0..LEN).filter(|&index| !is_kept(index)));
                    assert_eq!(unmoved(&model, 1.0), masked, "{config:?}");
                    ends.push(bits(&model));
                }
                Ok(ends)
            });
            assert_alike(&results.unwrap().concat());
        }
    }
}

#[test]
#[cfg(feature = "flex")]
fn weights_that_are_pruned_in_mid_run_stay_zero_only_with_the_setting() {
    for keeps in [true, false] {
        run_threads(2, |worker| {
            let mut optim = sgd(&small_config("1bit").with_keep_zeros(keeps), &worker);
            let mut model = step(
                &mut optim,
                MatrixBag::new(&[SHAPE], &Device::flex()),
                worker.rank(),
                |_| true,
            );
            let mask = tensor(&[1.0f32, 0.0].repeat(LEN / 2), SHAPE, &model.devices()[0]);
            model.tensors[0] = model.tensors[0]
                .clone()
                .map(|old| (old * mask).detach().require_grad());
            for count in 1..5 {
                model = step(&mut optim, model, 2 * count + worker.rank(), |index| {
                    index % 2 == 0
                });
            }
            assert_eq!(unmoved(&model, 0.0).len() == LEN / 2, keeps);
            Ok(())
        })
        .unwrap();
    }
}

#[test]
#[cfg(feature = "flex")]
fn another_model_is_refused() {
    run_threads(2, |worker| {
        let mut optim = sgd(&small_config("1bit").with_keep_zeros(true), &worker);
        step(
            &mut optim,
            MatrixBag::new(&[SHAPE], &Device::flex()),
            0,
            |_| true,
        );
        let other = MatrixBag::new(&[[1, 40]], &Device::flex());
        let failed = optim.reduce(&other, other.random_gradients(0, 0));
        crate::support::assert_mentions(failed.unwrap_err(), &["`reset_residuals`"]);
        Ok(())
    })
    .unwrap();
}

/// The first half of the weights has a gradient only at first, and the last quarter never.
#[test]
#[cfg(feature = "flex")]
fn residuals_that_are_reset_or_stored_leave_the_mask_as_it_is() {
    use crate::support::{Bag, assert_alike, fixture, random, sgd, small_config};

    let train = |upset: &str| {
        let results = run_threads(2, |worker| {
            let config = small_config("1bit").with_keep_zeros(true);
            let (mut optim, mut model) = (sgd(&config, &worker), Bag::new(&[64], &Device::flex()));
            for step in 0..6 {
                if step == 3 && upset == "reset" && worker.rank() == 1 {
                    optim.reset_residuals();
                } else if step == 3 && upset == "store" {
                    let mut json = serde_json::to_vec(&optim.residuals()?)?;
                    if worker.rank() == 1 {
                        json = std::fs::read(fixture("residuals_v2.json"))?;
                    }
                    optim = sgd(&config, &worker);
                    optim.load_residuals(&model, &serde_json::from_slice(&json)?)?;
                }
                let mut gradient = random::<f32>(64, 2 * step + worker.rank() as u64);
                gradient[48..].fill(0.0);
                gradient[..32 * usize::from(step > 1)].fill(0.0);
                let gradients = model.gradients(&[Some(gradient)]);
                model = optim.step(0.1, model, gradients)?;
            }
            Ok(model.weights().concat())
        });
        let results = results.unwrap();
        assert_alike(&results);
        assert_eq!(results[0][48..], [1.0; 16]);
        results
    };
    train("reset");
    assert_eq!(train("store"), train("none"));
}
