//! Tensors that a loop changes without a gradient. The user declares what each means, but for batch norm's.

use burn::module::{Param, ParamId, RunningState};
use burn::nn::{BatchNorm, BatchNormConfig};
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn_compress::{CompressedOptimizer, CompressedOptimizerConfig, StateRule, run_threads};

use crate::support::{Bag, adam, assert_close, assert_mentions, small_config, values};

on_every_backend!(
    each_rule_gives_the_values_of_one_device,
    a_norm_counts_each_rank_by_the_samples_that_it_gave_it
);

#[derive(Module, Debug)]
pub struct Quantizer {
    bag: Bag,
    codes: Param<Tensor<1>>,
    /// Only this kind can change in a forward pass.
    usage: RunningState<Tensor<1>>,
    counts: Param<Tensor<1, Int>>,
    picks: Param<Tensor<1, Int>>,
    memory: Vec<Param<Tensor<1>>>,
}

pub fn declared(config: CompressedOptimizerConfig) -> CompressedOptimizerConfig {
    (config.with_state("*", StateRule::Mean))
        .with_state("counts", StateRule::Sum)
        .with_state("picks", StateRule::First)
        .with_state("memory.*", StateRule::Own)
}

impl Quantizer {
    pub fn new(device: &Device) -> Self {
        let floats = || Param::initialized(ParamId::new(), Tensor::zeros([2], device));
        let integers = || Param::initialized(ParamId::new(), Tensor::zeros([2], device));
        Self {
            bag: Bag::new(&[4], device),
            codes: floats(),
            usage: RunningState::new(Tensor::zeros([2], device)),
            counts: integers(),
            picks: integers(),
            memory: vec![floats()],
        }
    }

    /// Adds 1 on rank 0, 3 on rank 1, and so on.
    pub fn observe(mut self, rank: usize) -> Self {
        let seen = 1 + 2 * rank as i32;
        self.codes = self.codes.map(|codes| codes + seen);
        self.counts = self.counts.map(|counts| counts + seen);
        self.picks = self.picks.map(|picks| picks + seen);
        self.memory[0] = self.memory[0].clone().map(|memory| memory + seen);
        self.usage.update(self.usage.value_sync() + seen);
        self
    }

    pub fn gradients(&self) -> GradientsParams {
        self.bag.random_gradients(0, 0)
    }

    pub fn step(self, optim: &mut CompressedOptimizer) -> Self {
        let gradients = self.gradients();
        optim.step(0.1, self, gradients).unwrap()
    }

    /// The two means, the sum, rank 0's and the rank's own.
    pub fn state(&self) -> [f32; 5] {
        let [counts, picks] = [&self.counts, &self.picks].map(|one| one.val().float());
        [
            self.codes.val(),
            self.usage.value_sync(),
            counts,
            picks,
            self.memory[0].val(),
        ]
        .map(|one| values(one)[0])
    }
}

/// The state of one of two ranks that have observed so often.
fn merged(seen: f32, rank: usize) -> [f32; 5] {
    [2.0, 2.0, 4.0, 1.0, 1.0 + 2.0 * rank as f32].map(|each| each * seen)
}

fn each_rule_gives_the_values_of_one_device(device: &Device) {
    run_threads(2, |worker| {
        let (mut optim, rank) = (
            adam(&declared(small_config("none")), &worker),
            worker.rank(),
        );
        let (mut model, mut seen) = (optim.broadcast(Quantizer::new(device))?, 0.0);
        for observes in [true, false, true, true] {
            if observes {
                (model, seen) = (model.observe(rank), seen + 1.0);
            }
            model = model.step(&mut optim);
            assert_eq!(model.state(), merged(seen, rank));
        }
        model = optim.flush(0.1, model)?;
        model = optim.broadcast(model)?;
        assert_eq!(model.state(), merged(seen, rank));
        // Equal changes are changes too, and a mean follows the step's weights.
        let gradients = model.gradients();
        model = optim.step_weighted(0.1, model.observe(rank), gradients, [3, 1][rank])?;
        assert_eq!(model.state()[..3], [7.5, 7.5, 16.0]);
        assert_eq!(
            model.observe(0).step(&mut optim).state()[..3],
            [8.5, 8.5, 18.0]
        );
        Ok(())
    })
    .unwrap();
}

/// A norm for each task. Each input has a mean of 10 times its rank plus 10.
fn a_norm_counts_each_rank_by_the_samples_that_it_gave_it(device: &Device) {
    let device = &device.clone().autodiff();
    run_threads(3, |worker| {
        let (mut optim, rank) = (adam(&small_config("4bit"), &worker), worker.rank());
        let norm = || BatchNormConfig::new(1).with_momentum(1.0).init(device);
        let mut frozen = norm();
        (frozen.gamma, frozen.beta) = (frozen.gamma.no_grad(), frozen.beta.no_grad());
        let mut model: Vec<BatchNorm> = optim.broadcast(vec![norm(), norm(), norm(), frozen])?;
        for step in 0..4 {
            let samples = [6, 2, 0][rank];
            let used = [
                vec![0, 1],
                [vec![0, 2, 3], vec![0, 1, 2, 3]][usize::from(step == 0)].clone(),
                vec![],
            ];
            let input =
                || Tensor::<2>::full([samples, 1], 10.0 * (rank + 1) as f32, device).require_grad();
            let loss = used[rank]
                .iter()
                .map(|&task| model[task].forward(input()).sum())
                .reduce(Tensor::add);
            let gradients = loss.map_or(GradientsParams::new(), |loss| {
                GradientsParams::from_grads(loss.backward(), &model)
            });
            model = optim.step_weighted(0.1, model, gradients, samples)?;
        }
        let model = optim.flush(0.1, model)?;
        let means = Vec::from_iter(
            model
                .iter()
                .map(|norm| values::<f32, 1>(norm.running_mean.value())[0]),
        );
        assert_close(&means, &[12.5, 280.0 / 26.0, 20.0, 20.0], 1e-4);
        Ok(())
    })
    .unwrap();
}

#[cfg(feature = "flex")]
mod on_flex {
    use super::*;
    use crate::support::{every_method, setting};

    fn every_setting(
        base: CompressedOptimizerConfig,
    ) -> impl Iterator<Item = CompressedOptimizerConfig> {
        let delayed = base.clone().with_delay(true);
        every_method(&base)
            .into_iter()
            .chain([delayed.clone(), delayed.with_delayed_agreement(true)])
    }

    #[test]
    fn every_method_merges_when_a_round_ends() {
        let base = declared(small_config("1bit"));
        for config in every_setting(base.clone()).chain([base.with_state_merging(false)]) {
            let round = match setting(&config, "state_merging") == true {
                true => setting(&config, "local_steps").as_u64().unwrap(),
                false => u64::MAX,
            };
            run_threads(2, |worker| {
                let (mut optim, rank) = (adam(&config, &worker), worker.rank());
                let mut model = optim.broadcast(Quantizer::new(&Device::flex()))?;
                for step in 1..=7 {
                    model = model.observe(rank).step(&mut optim);
                    assert_eq!(
                        model.state() == merged(step as f32, rank),
                        step % round == 0,
                        "{config:?}"
                    );
                }
                assert_eq!(optim.flush(0.1, model)?.state(), merged(7.0, rank));
                Ok(())
            })
            .unwrap();
        }
    }

    #[test]
    fn undeclared_state_is_refused_by_its_path_under_every_method() {
        let base = (small_config("1bit").with_state("*", StateRule::Own))
            .with_state("codes", StateRule::Mean);
        let others = ["codes", "usage", "picks", "memory"];
        let without_counts = others.iter().fold(small_config("1bit"), |config, path| {
            config.with_state(*path, StateRule::Own)
        });
        run_threads(2, |worker| {
            let mut optim = adam(&base, &worker);
            assert_eq!(
                Quantizer::new(&Device::flex())
                    .observe(worker.rank())
                    .step(&mut optim)
                    .state()[0],
                2.0
            );
            Ok(())
        })
        .unwrap();
        for config in every_setting(without_counts) {
            run_threads(2, |worker| {
                let mut optim = adam(&config, &worker);
                let mut model = optim.broadcast(Quantizer::new(&Device::flex()))?;
                // It starts between two of the steps at which all tensors are read.
                for step in 0..10 {
                    if step == 5 {
                        model = model.observe(worker.rank());
                    }
                    let (before, gradients) = (model.bag.weights(), model.gradients());
                    model = match optim.step(0.1, model, gradients) {
                        Ok(model) => model,
                        Err(failed) => {
                            assert_mentions(&failed, &["`counts`", "with_state", "StateRule"]);
                            assert!(step >= 5 && failed.into_model().bag.weights() == before);
                            return Ok(());
                        }
                    };
                }
                panic!("no step was refused under {config:?}");
            })
            .unwrap();
        }
    }

    #[test]
    fn a_flush_and_a_reduce_refuse_it_too() {
        run_threads(2, |worker| {
            let model = || Quantizer::new(&Device::flex()).observe(worker.rank());
            let mut optim = adam(&small_config("none"), &worker);
            assert_mentions(
                optim.flush(0.1, model()).unwrap_err(),
                &["`codes`", "with_state"],
            );
            let model = model();
            assert_mentions(
                optim.reduce(&model, model.gradients()).unwrap_err(),
                &["`codes`", "with_state"],
            );
            Ok(())
        })
        .unwrap();
    }

    #[test]
    fn a_rule_that_cannot_hold_is_named() {
        for (path, rule, parts) in [
            ("bag", StateRule::Own, ["`bag` is trained", "plain Burn"]),
            (
                "code",
                StateRule::Mean,
                ["`code` matches no tensor", "`codes`"],
            ),
            (
                "counts",
                StateRule::Mean,
                ["`counts` holds no floats", "Sum"],
            ),
            ("counts", StateRule::Sum, ["`counts` is a sum", "broadcast"]),
        ] {
            run_threads(2, |worker| {
                let mut optim = adam(&small_config("none").with_state(path, rule), &worker);
                let model = Quantizer::new(&Device::flex());
                let gradients = model.gradients();
                assert_mentions(optim.step(0.1, model, gradients).unwrap_err(), &parts);
                Ok(())
            })
            .unwrap();
        }
    }

    #[test]
    fn a_sum_that_would_count_a_change_again_is_refused_and_its_remedy_works() {
        let config = declared(small_config("none"));
        let refusal = |optim: &mut CompressedOptimizer, model: Quantizer, parts: &[&str]| {
            let gradients = model.gradients();
            let (error, model) = optim.step(0.1, model, gradients).unwrap_err().into_parts();
            assert_mentions(error, parts);
            model
        };
        run_threads(2, |worker| {
            let (mut first, mut second, rank) = (
                adam(&config, &worker),
                adam(&config, &worker),
                worker.rank(),
            );
            let model = second.broadcast(first.broadcast(Quantizer::new(&Device::flex()))?)?;
            let model = refusal(
                &mut first,
                model.observe(rank),
                &["`counts`", "two optimizers"],
            );
            let mut first = adam(
                &config.clone().with_state("counts", StateRule::Own),
                &worker,
            );
            let mut model = model.step(&mut first).step(&mut second);
            assert_eq!(model.state()[2], 4.0);

            model.counts = model.counts.map(|counts| counts.zeros_like());
            let model = refusal(&mut second, model, &["`counts`", "fallen", "broadcast"]);
            assert_eq!(
                second
                    .broadcast(model)?
                    .observe(rank)
                    .step(&mut second)
                    .state()[2],
                4.0
            );

            let model = Quantizer::new(&Device::flex());
            assert_mentions(
                second.reduce(&model, model.gradients()).unwrap_err(),
                &["with_state_merging"],
            );
            Ok(())
        })
        .unwrap();
    }

    #[test]
    fn a_failed_step_gives_the_state_back_unmerged() {
        run_threads(2, |worker| {
            let (mut optim, rank) = (
                adam(&declared(small_config("none")), &worker),
                worker.rank(),
            );
            let model = optim
                .broadcast(Quantizer::new(&Device::flex()))?
                .observe(rank);
            let (before, gradients) = (model.state(), model.gradients());
            let model = optim
                .step(0.1 + rank as f64, model, gradients)
                .unwrap_err()
                .into_model();
            assert_eq!(model.state(), before);
            assert_eq!(model.step(&mut optim).state(), merged(1.0, rank));
            Ok(())
        })
        .unwrap();
    }

    #[test]
    fn state_that_stays_equal_needs_no_rule_and_costs_no_exchange() {
        crate::cluster::Cluster::of(&[0, 1]).run(|worker, node| {
            let mut optim = adam(&small_config("1bit"), &worker);
            let mut model = Quantizer::new(&Device::flex());
            node.arm_if(true);
            for _ in 0..5 {
                model = model.observe(0).step(&mut optim);
            }
            assert_eq!(node.exchanges(), 5 * 3);
        });
    }

    #[test]
    fn a_rank_that_has_not_run_a_norm_gets_back_its_own_statistics_without_the_frozen_base() {
        for in_parts in [false, true] {
            let (folder, device) = (tempfile::tempdir().unwrap(), &Device::flex().autodiff());
            run_threads(2, |worker| {
                let mut optim = adam(&small_config("none").with_save_frozen(false), &worker);
                let model =
                    optim.broadcast(BatchNormConfig::new(1).with_momentum(1.0).init(device))?;
                if worker.rank() == 0 {
                    model.forward(Tensor::<2>::full([2, 1], 5.0, device));
                }
                match in_parts {
                    true => burn_compress::Checkpoints::new(folder.path()).save(
                        &mut optim,
                        &model,
                        &(),
                    )?,
                    false => optim.save_checkpoint(&folder, &model, &())?,
                }
                let (model, _) = optim
                    .load_checkpoint::<_, ()>(&folder, BatchNormConfig::new(1).init(device))?;
                assert_eq!(
                    values::<f32, 1>(model.running_mean.value()),
                    [[5.0, 0.0][worker.rank()]]
                );
                assert_eq!(
                    values::<f32, 1>(optim.flush(0.0, model)?.running_mean.value()),
                    [5.0]
                );
                Ok(())
            })
            .unwrap();
        }
    }
}
