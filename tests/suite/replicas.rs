//! Replicas that rounding has parted come together by themselves. A real difference is an error that
//! names its parameter. Without the first, a healthy run on GPUs would end; without the second, a
//! missing broadcast would go unseen.

use burn::grad_clipping::GradientClippingConfig;
use burn::module::Param;
use burn::nn::{Linear, LinearConfig};
use burn::optim::{AdamConfig, GradientsParams, LearningRate, Optimizer, SgdConfig};
use burn::prelude::*;
use burn::tensor::activation::relu;
use burn_compress::{CompressedOptimizer, Result, Worker, run_threads};

use crate::job::bits;
use crate::support::{
    BagOf, MatrixBag, assert_alike, assert_mentions, filled, random, sgd, small_config, tensor,
};

on_every_backend!(
    a_drift_in_the_last_bits_is_mended_by_a_flush,
    a_missing_broadcast_and_another_inner_optimizer_are_named,
    burns_norm_clipping_trains_while_only_rank_0_validates,
    a_rank_on_flex_trains_beside_it,
);

const SHAPES: [[usize; 2]; 2] = [[1, 7], [12, 20]];

/// An optimizer that then moves each weight by about so many `units` in its last place.
#[derive(Clone)]
pub struct Jitter<O> {
    pub inner: O,
    pub units: usize,
}

impl<O: Optimizer> Optimizer for Jitter<O> {
    type State<const D: usize> = O::State<D>;

    fn step<const D: usize>(
        &self,
        rate: LearningRate,
        weights: Tensor<D>,
        gradient: Tensor<D>,
        state: Option<Self::State<D>>,
    ) -> (Tensor<D>, Option<Self::State<D>>) {
        let (weights, state) = self.inner.step(rate, weights, gradient, state);
        (weights * (1.0 + self.units as f32 * f32::EPSILON), state)
    }

    fn to_device<const D: usize>(state: Self::State<D>, device: &Device) -> Self::State<D> {
        O::to_device(state, device)
    }
}

fn jittery(codec: &str, worker: &Worker) -> CompressedOptimizer {
    let (inner, units) = (SgdConfig::new().build(), worker.rank());
    small_config(codec)
        .init(Jitter { inner, units }, worker)
        .unwrap()
}

fn train<const D: usize>(
    optim: &mut CompressedOptimizer,
    mut model: BagOf<D>,
    worker: &Worker,
    steps: std::ops::Range<usize>,
) -> Result<BagOf<D>> {
    for step in steps {
        let gradients = model.random_gradients(worker.rank(), step);
        model = optim.step(0.01, model, gradients)?;
    }
    Ok(model)
}

fn edit<const D: usize>(param: &mut Param<Tensor<D>>, change: impl FnOnce(Tensor<D>) -> Tensor<D>) {
    *param = param
        .clone()
        .map(|weights| change(weights).detach().require_grad());
}

fn a_drift_in_the_last_bits_is_mended_by_a_flush(device: &Device) {
    let results = run_threads(3, |worker| {
        let mut optim = jittery("1bit", &worker);
        let model = train(&mut optim, MatrixBag::new(&SHAPES, device), &worker, 0..4)?;
        Ok([model.weights(), optim.flush(0.0, model)?.weights()])
    });
    let results = results.unwrap();
    assert_ne!(results[0][0], results[1][0]);
    assert!(results.iter().all(|[_, flushed]| *flushed == results[0][0]));
}

fn a_missing_broadcast_and_another_inner_optimizer_are_named(device: &Device) {
    for (has_other_weights, is_checked) in [(true, true), (false, true), (true, false)] {
        run_threads(3, |worker| {
            let config = small_config("1bit").with_replica_check(is_checked);
            let (mut optim, mut model) = (sgd(&config, &worker), MatrixBag::new(&SHAPES, device));
            match worker.rank() {
                1 if has_other_weights => edit(&mut model.tensors[1], |ones| -ones),
                1 => *optim.inner_mut() = AdamConfig::new().init(),
                _ => {}
            }
            // The call after the one whose agreement shows the difference reports it.
            let steps = if has_other_weights { 1 } else { 2 };
            let model = train(&mut optim, model, &worker, 0..steps)?;
            let before = model.weights();
            match optim.step(0.01, model, GradientsParams::new()) {
                Err(failed) if is_checked => {
                    let path = ["`tensors.0`", "`tensors.1`"][usize::from(has_other_weights)];
                    assert_mentions(&failed, &["rank 1 differs", path, "`broadcast`"]);
                    let model = failed.into_model();
                    assert_eq!(model.weights(), before);
                    *optim.inner_mut() = SgdConfig::new().init();
                    let model = optim.broadcast(model)?;
                    let model = train(&mut optim, model, &worker, 0..4)?;
                    optim.flush(0.0, model)?;
                }
                result => assert!(result.is_ok() && !is_checked),
            }
            Ok(())
        })
        .unwrap();
    }
}

/// An MLP learns to copy its input. Returns its bits, and on rank 0 its first and last loss.
fn fit(
    optim: &mut CompressedOptimizer,
    worker: &Worker,
    device: &Device,
) -> Result<(Vec<u32>, [f32; 2])> {
    let device = device.clone().autodiff();
    let layers = [(16, 48), (48, 16)]
        .map(|(inputs, outputs)| LinearConfig::new(inputs, outputs).init(&device));
    let mut model = optim.broadcast(filled(layers))?;
    let loss = |[first, second]: &[Linear; 2], seed: usize| {
        let input = tensor(
            &random::<f32>(32 * 16, seed as u64),
            [32, 16],
            &first.weight.device(),
        );
        (second.forward(relu(first.forward(input.clone()))) - input)
            .square()
            .mean()
    };
    let mut losses = Vec::new();
    for step in 0..12 {
        let gradients = loss(&model, 10 * step + worker.rank()).backward();
        let gradients = GradientsParams::from_grads(gradients, &model);
        model = optim.step(0.02, model, gradients)?;
        // On a GPU this fuses with the optimizer's queued work, on this rank alone.
        if worker.rank() == 0 {
            losses.push(loss(&model.valid(), 999).into_scalar());
        }
    }
    let ends = [losses.first(), losses.last()].map(|loss| loss.copied().unwrap_or_default());
    Ok((bits(&optim.flush(0.0, model)?), ends))
}

#[track_caller]
fn assert_learns_alike(results: Vec<(Vec<u32>, [f32; 2])>) {
    let [first, last] = results[0].1;
    assert!(last < 0.7 * first, "the loss went from {first} to {last}");
    assert_alike(&Vec::from_iter(
        results.into_iter().map(|(weights, _)| weights),
    ));
}

fn burns_norm_clipping_trains_while_only_rank_0_validates(device: &Device) {
    let results = run_threads(2, |worker| {
        let clipping = Some(GradientClippingConfig::Norm(0.05));
        let inner = AdamConfig::new().with_grad_clipping(clipping).init();
        let mut optim = small_config("4bit").init(inner, &worker)?;
        Ok(fit(&mut optim, &worker, device)?)
    });
    assert_learns_alike(results.unwrap());
}

/// Without Flex, the other rank has the same device.
fn a_rank_on_flex_trains_beside_it(device: &Device) {
    use burn_compress::Method;

    let outer = small_config("signs")
        .with_method(Method::Outer)
        .with_local_steps(2);
    for (config, rank) in [(small_config("4bit").with_clip_norm(0.1), 1), (outer, 0)] {
        let results = run_threads(2, |worker| {
            let device = match worker.rank() == rank {
                #[cfg(feature = "flex")]
                false => Device::flex(),
                _ => device.clone(),
            };
            let mut optim = config.init(AdamConfig::new().init(), &worker)?;
            Ok(fit(&mut optim, &worker, &device)?)
        });
        assert_learns_alike(results.unwrap());
    }
}

#[cfg(feature = "flex")]
mod on_flex {
    use burn::tensor::DType;
    use burn_compress::{Checkpoints, Extras, Method};
    use tempfile::TempDir;

    use super::*;
    use crate::support::{Bag, every_method};

    fn model() -> MatrixBag {
        MatrixBag::new(&SHAPES, &Device::flex())
    }

    #[test]
    fn a_long_run_mends_itself_at_first_and_then_after_1024_steps() {
        const LEN: usize = 2048;
        let run = |units_apart: usize| {
            run_threads(2, |worker| {
                let (inner, units) = (SgdConfig::new().build(), units_apart * worker.rank());
                let mut optim = small_config("none").init(Jitter { inner, units }, &worker)?;
                let mut model = Bag::new(&[LEN], &Device::flex());
                let (gradient, mut ends) = (Tensor::<1>::zeros([LEN], &Device::flex()), Vec::new());
                for step in 0..1285 {
                    let mut gradients = GradientsParams::new();
                    gradients.register(model.tensors[0].id, gradient.clone());
                    model = optim.step(0.01, model, gradients)?;
                    ends.extend((step >= 1280).then(|| model.weights()[0][0]));
                }
                Ok((ends, optim.stats().bytes_sent))
            })
            .unwrap()
        };
        let (steady, drifting) = (run(0), run(1));
        let units_apart = drifting[1]
            .0
            .iter()
            .map(|weight| (weight - 1.0) / f32::EPSILON);
        assert_eq!(Vec::from_iter(units_apart), [1279.0, 1.0, 2.0, 3.0, 4.0]);
        // Rank 0 has sent two copies. Twelve more comparisons have each sent a sample.
        let [first, second] = [0, 1].map(|rank| (drifting[rank].1 - steady[rank].1) as usize);
        assert!(
            second < 12 * 300 && (8 * LEN..8 * LEN + 12 * 300).contains(&first),
            "{first}, {second}"
        );
    }

    /// A product in TF32 beside one in f32 leaves steps that differ by a hundredth at most.
    #[test]
    fn steps_that_differ_by_a_hundredth_are_rounding_and_those_that_differ_by_a_fifth_are_not() {
        for (factor, is_rounding) in [(1.01, true), (1.2, false)] {
            let results = run_threads(2, |worker| {
                let (mut optim, mut model) = (sgd(&small_config("4bit"), &worker), model());
                for step in 0..40 {
                    let means =
                        optim.reduce(&model, model.random_gradients(worker.rank(), step))?;
                    let rate = 0.01 * if worker.rank() == 1 { factor } else { 1.0 };
                    model = optim.inner_mut().step(rate, model, means.unwrap());
                }
                Ok(optim.flush(0.0, model)?.weights())
            });
            match results {
                Ok(results) if is_rounding => assert_alike(&results),
                Err(error) if !is_rounding => assert_mentions(error, &["rank 1", "`tensors.0`"]),
                other => panic!("{factor}: {other:?}"),
            }
        }
    }

    /// The weights hardly move, so only a comparison with that movement can show the difference.
    #[test]
    fn another_inner_optimizer_is_named_at_a_low_rate_too() {
        let result = run_threads(2, |worker| {
            let (mut optim, mut model) = (sgd(&small_config("4bit"), &worker), model());
            if worker.rank() == 1 {
                *optim.inner_mut() = AdamConfig::new().init();
            }
            for step in 0..3 {
                let gradients = model.random_gradients(worker.rank(), step);
                model = optim.step(2e-4, model, gradients)?;
            }
            Ok(())
        });
        assert_mentions(result.unwrap_err(), &["same inner optimizer"]);
    }

    /// Each rank's steps have a length of their own. One row of a table moves, one layer thaws late,
    /// and one joins later still.
    #[test]
    fn a_fast_drift_is_no_error_in_a_model_that_changes() {
        let results = run_threads(2, |worker| {
            let mut optim = sgd(&small_config("none"), &worker);
            let mut model = MatrixBag::new(&[[100, 8], [3, 5]], &Device::flex());
            let factor = 1.0 + worker.rank() as f64 / 100.0;
            for step in 0..140 {
                model.tensors[1] = model.tensors[1].clone().set_require_grad(step >= 70);
                if step == 127 {
                    optim.reset_residuals();
                    model.tensors.extend(self::model().tensors);
                }
                let mut gradients =
                    vec![Some(vec![0.0f32; 800]), (step >= 70).then(|| vec![0.5; 15])];
                gradients[0].as_mut().unwrap()[8..13].fill(1.0);
                let means = optim.reduce(&model, model.gradients(&gradients))?;
                model = optim.inner_mut().step(0.01 * factor, model, means.unwrap());
            }
            Ok(optim.flush(0.0, model)?.weights())
        });
        assert_alike(&results.unwrap());
    }

    #[test]
    fn a_step_does_not_compare_what_another_optimizer_trains() {
        let results = run_threads(2, |worker| {
            let config = small_config("4bit")
                .with_method(Method::Updates)
                .with_local_steps(4);
            let (mut optims, mut model) = ([(); 2].map(|()| sgd(&config, &worker)), model());
            for step in 0..24 {
                let mut gradients = model.random_values::<f32>(worker.rank(), step);
                gradients[1 - step % 2] = None;
                let gradients = model.gradients(&gradients);
                model = optims[step % 2].step(0.1, model, gradients)?;
            }
            Ok(model.weights())
        });
        assert_alike(&results.unwrap());
    }

    /// At this rate the local steps would pass for rounding, and those of rank 0 would win.
    #[test]
    fn a_flush_and_a_save_leave_the_local_steps_of_another_optimizer_alone() {
        let local = small_config("none")
            .with_method(Method::Updates)
            .with_local_steps(4);
        for (first, rate) in [(&local, 0.1), (&local, 1e-4), (&small_config("none"), 1e-4)] {
            let folder = TempDir::new().unwrap();
            let results = run_threads(2, |worker| {
                let (mut optims, mut model) =
                    ([first, &local].map(|config| sgd(config, &worker)), model());
                for step in 0..2 * 302 {
                    let mut gradients = model.random_values::<f32>(worker.rank(), step);
                    gradients[1 - step % 2] = None;
                    let gradients = model.gradients(&gradients);
                    model = optims[step % 2].step(rate, model, gradients)?;
                }
                let own = model.tensors[1].val().into_data();
                optims[0].save_checkpoint(&folder, &model, &())?;
                model = optims[0].flush(rate, model)?;
                assert_eq!(model.tensors[1].val().into_data(), own);
                Ok(optims[1].flush(rate, model)?.weights())
            });
            assert_alike(&results.unwrap());
        }
    }

    #[test]
    fn a_flush_of_a_model_for_validation_is_that_of_the_trained_one() {
        for config in every_method(&small_config("1bit")) {
            let flushed = |is_valid: bool| {
                run_threads(2, |worker| {
                    let (inner, units) = (SgdConfig::new().build(), worker.rank());
                    let (mut optim, mut model) = (
                        config.init(Jitter { inner, units }, &worker)?,
                        filled(model()),
                    );
                    model.tensors.push(model.tensors[1].clone());
                    model = train(&mut optim, model, &worker, 0..5)?;
                    optim.broadcast(Bag::new(&[3], &Device::flex()))?;
                    let model = if is_valid { model.valid() } else { model };
                    Ok(bits(&optim.flush(0.01, model)?))
                })
            };
            assert!(
                flushed(true).unwrap() == flushed(false).unwrap(),
                "{config:?}"
            );
        }
    }

    #[test]
    fn a_delayed_gradient_waits_for_a_model_that_can_take_it() {
        run_threads(2, |worker| {
            let mut optim = sgd(&small_config("none").with_delay(true), &worker);
            let model = train(&mut optim, model(), &worker, 0..1)?;
            let refusal = optim.flush(0.01, model.valid()).unwrap_err();
            assert_mentions(refusal, &["flush the model that you train"]);
            assert_ne!(optim.flush(0.01, model.clone())?.weights(), model.weights());
            Ok(())
        })
        .unwrap();
    }

    #[test]
    fn a_broadcast_between_two_exchanges_is_only_the_remedy_for_a_difference() {
        for method in [Method::Updates, Method::Outer] {
            let (config, folder) = (
                small_config("none").with_method(method).with_local_steps(8),
                TempDir::new().unwrap(),
            );
            let results = run_threads(2, |worker| {
                let (mut optim, mut model) = (sgd(&config, &worker), model());
                edit(&mut model.tensors[1], |ones| {
                    ones * (1 + worker.rank()) as f32
                });
                model = train(&mut optim, model, &worker, 0..1)?;
                assert_mentions(
                    optim.broadcast(model.clone()).unwrap_err(),
                    &["`flush` first"],
                );
                let refusal = optim.save_checkpoint(&folder, &model, &()).unwrap_err();
                assert_mentions(refusal, &["`tensors.1`", "`broadcast`"]);
                model = optim.broadcast(model)?;
                model = train(&mut optim, model, &worker, 1..20)?;
                Ok(optim.flush(0.01, model)?.weights())
            });
            assert_alike(&results.unwrap());
        }
    }

    #[test]
    fn a_last_bit_of_half_precision_is_rounding_too() {
        let results = run_threads(2, |worker| {
            let mut optim = sgd(&small_config("4bit"), &worker);
            let model = MatrixBag::of_shapes(&SHAPES, DType::BF16, &Device::flex());
            let mut model = train(&mut optim, model, &worker, 0..3)?;
            let factor = 1.0 + worker.rank() as f32 / 128.0;
            edit(&mut model.tensors[1], |weights| weights * factor);
            Ok(optim.flush(0.0, model)?.weights())
        });
        assert_alike(&results.unwrap());
    }

    /// No comparison is due after the change. The first keeps the sum of the bits, and the second
    /// is of one value that no sample has.
    #[test]
    fn a_flush_and_every_kind_of_save_refuse_a_late_difference() {
        let changes: [fn(Tensor<2>) -> Tensor<2>; 4] = [
            |weights| weights.flip([0]),
            |weights| weights.slice_fill([0..1, 1..2], 2.0),
            |weights| weights.slice_fill([0..1, 1..2], f32::INFINITY),
            |weights| weights * 0.5,
        ];
        let configs = every_method(&small_config("1bit"));
        for (config, change) in configs
            .iter()
            .flat_map(|config| changes.map(|change| (config, change)))
        {
            let folder = TempDir::new().unwrap();
            run_threads(3, |worker| {
                let (mut optim, mut model) = (sgd(config, &worker), filled(model()));
                model = train(&mut optim, model, &worker, 0..6)?;
                model = optim.flush(0.0, model)?;
                if worker.rank() == 0 {
                    edit(&mut model.tensors[1], change);
                }
                let (mut other, sound) = (sgd(config, &worker), self::model());
                let errors = [
                    optim.save_checkpoint(&folder, &model, &()),
                    Checkpoints::new(folder.path()).save(&mut optim, &model, &()),
                    other.save_checkpoint_with(
                        &folder,
                        &sound,
                        &(),
                        Extras::new().optimizer("critic", &mut optim, &mut model),
                    ),
                    optim
                        .flush(0.0, model.valid())
                        .map(drop)
                        .map_err(Into::into),
                    optim.flush(0.0, model).map(drop).map_err(Into::into),
                ];
                for error in errors {
                    assert_mentions(error.unwrap_err(), &["rank 0 differs", "`tensors.1`"]);
                }
                Ok(())
            })
            .unwrap();
            assert_eq!(folder.path().read_dir().unwrap().count(), 0);
        }
    }

    /// A model from `valid()` does not say what is trained, and no step has shown it yet.
    #[test]
    fn a_model_for_validation_is_compared_before_the_first_step_too() {
        let folder = TempDir::new().unwrap();
        run_threads(2, |worker| {
            let mut optim = sgd(&small_config("1bit"), &worker);
            let model = optim.broadcast(filled(model()))?;
            optim.save_checkpoint(&folder, &model, &())?;
            let mut resumed = sgd(&small_config("1bit"), &worker);
            let (mut model, _) = resumed.load_checkpoint::<_, ()>(&folder, model)?;
            if worker.rank() == 1 {
                edit(&mut model.tensors[1], |weights| weights * 0.5);
            }
            for optim in [&mut optim, &mut resumed] {
                let refusal = optim.save_checkpoint(&folder, &model.valid(), &());
                assert_mentions(refusal.unwrap_err(), &["`tensors.1`"]);
            }
            Ok(())
        })
        .unwrap();
    }

    #[test]
    fn one_far_value_in_a_large_tensor_is_named_by_a_step_and_by_the_end_of_a_reduce_loop() {
        run_threads(2, |worker| {
            let (mut optim, mut model) = (
                sgd(&small_config("none"), &worker),
                Bag::new(&[5000], &Device::flex()),
            );
            model = train(&mut optim, model, &worker, 0..3)?;
            if worker.rank() == 1 {
                edit(&mut model.tensors[0], |weights| {
                    weights.slice_fill(1..2, 0.0)
                });
            }
            assert_mentions(
                optim.reduce_flush(&model).unwrap_err(),
                &["`tensors.0`", "call `flush`"],
            );
            assert_mentions(
                train(&mut optim, model, &worker, 3..6).unwrap_err(),
                &["`tensors.0`"],
            );
            Ok(())
        })
        .unwrap();
    }

    #[test]
    fn a_checkpoint_of_drifted_replicas_has_one_model() {
        for in_parts in [false, true] {
            let folder = TempDir::new().unwrap();
            let results = run_threads(3, |worker| {
                let mut optim = jittery("4bit", &worker);
                let drifted = train(&mut optim, model(), &worker, 0..3)?;
                match in_parts {
                    true => Checkpoints::new(folder.path()).save(&mut optim, &drifted, &())?,
                    false => optim.save_checkpoint(&folder, &drifted, &())?,
                }
                let (loaded, _) = optim.load_checkpoint::<_, ()>(&folder, model())?;
                Ok([drifted.weights(), loaded.weights()])
            });
            let results = results.unwrap();
            assert_ne!(results[0][0], results[2][0]);
            assert!(results.iter().all(|[_, loaded]| *loaded == results[0][0]));
        }
    }

    /// The weights that the ranks share are not in the model then.
    #[test]
    fn a_mend_between_two_exchanges_keeps_each_ranks_local_steps() {
        for method in [Method::Updates, Method::Outer] {
            let run = |units_apart: usize| {
                let folder = TempDir::new().unwrap();
                let config = small_config("none")
                    .with_method(method)
                    .with_local_steps(50);
                let results = run_threads(2, |worker| {
                    let (mut optim, mut model) = (sgd(&config, &worker), model());
                    let factor = 1.0 + (units_apart * worker.rank()) as f32 * f32::EPSILON;
                    edit(&mut model.tensors[1], |ones| ones * factor);
                    let model = train(&mut optim, model, &worker, 0..3)?;
                    optim.save_checkpoint(&folder, &model, &())?;
                    let (model, _) = optim.load_checkpoint::<_, ()>(&folder, model)?;
                    Ok(optim.flush(0.0, model)?.weights().concat())
                });
                let mut results = results.unwrap();
                assert_alike(&results);
                results.remove(0)
            };
            crate::support::assert_close(&run(1), &run(0), 1e-6);
        }
    }

    #[test]
    fn counts_that_differ_only_in_their_places_are_merged() {
        const LEN: usize = (1 << 18) + 1;
        let results = run_threads(2, |worker| {
            let config =
                small_config("4bit").with_state("tensors.1", burn_compress::StateRule::Mean);
            let mut optim = sgd(&config, &worker);
            let mut model = Bag::new(&[7, LEN], &Device::flex());
            let own = worker.rank()..worker.rank() + 1;
            model.tensors[1] = model.tensors[1]
                .clone()
                .map(|ones| ones.slice_fill(own, 3.0).detach())
                .set_require_grad(false);
            let gradients = model.gradients(&[Some(vec![1.0f32; 7])]);
            Ok(optim.step(0.1, model, gradients)?.weights()[1][..3].to_vec())
        });
        assert_eq!(results.unwrap(), [[2.0, 2.0, 1.0]; 2]);
    }
}
