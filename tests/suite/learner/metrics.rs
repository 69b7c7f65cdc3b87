//! Rank 0's metrics see the batches of all ranks, and all ranks validate.

use std::path::Path;

use burn::data::dataset::InMemDataset;
use burn::lr_scheduler::linear::LinearLrSchedulerConfig;
use burn::train::metric::LearningRateMetric;
use burn_compress::{
    BoxError, CompressedLearner, CompressedOptimizerConfig, Method, Worker, run_threads,
};
use tempfile::TempDir;

use super::counter::{Counter, data, loader, logged, validated_on};
use super::seeds;
use crate::support::{assert_close, assert_mentions, sgd, small_config};

/// An epoch over the items 0 to 199. Returns how many this rank has validated.
fn epoch(
    worker: &Worker,
    folder: &Path,
    (config, workers): (&CompressedOptimizerConfig, usize),
) -> Result<usize, BoxError> {
    let items = data(8).num_workers(workers).build(seeds(200));
    let schedule = LinearLrSchedulerConfig::new(0.7, 0.0, 7).init()?;
    let result = CompressedLearner::new(
        Counter::new(200),
        super::counter::optimizer(config, worker),
        schedule,
    )
    .launch_on(items.clone(), items, |train, valid| {
        validated_on(folder, train, valid).metric_train_numeric(LearningRateMetric::new())
    })?;
    Ok(result.model.log.lock().unwrap().validated.len())
}

/// Of 25 batches, 4 have each rate from 0.7 to 0.2, and one has 0.1.
#[track_caller]
fn assert_all_are_logged(folder: &Path) {
    assert_close(
        &logged(folder, "Loss").map(Option::unwrap),
        &[99.5; 2],
        1e-4,
    );
    assert_close(
        &[logged(folder, "Learning Rate")[0].unwrap()],
        &[(4.0 * 2.7 + 0.1) / 25.0],
        1e-6,
    );
}

fn local_steps() -> CompressedOptimizerConfig {
    small_config("1bit")
        .with_method(Method::Updates)
        .with_local_steps(3)
}

#[test]
fn the_mean_of_the_items_0_to_199_on_4_ranks_is_99_5() {
    for (config, workers) in [
        (small_config("1bit"), 0),
        (small_config("1bit"), 2),
        (local_steps(), 0),
    ] {
        let folder = TempDir::new().unwrap();
        let validated = run_threads(4, |worker| {
            epoch(&worker, folder.path(), (&config, workers))
        });
        assert_eq!(validated.unwrap(), [56, 48, 48, 48]);
        assert_all_are_logged(folder.path());
        for gauge in ["Bytes Saved", "Time Waiting"] {
            assert!(logged(folder.path(), gauge)[0].unwrap() > 0.0);
        }
    }
}

#[test]
fn validation_shards_all_count_or_are_refused() {
    // The second pair differs only in its items.
    for (edges, mean) in [([0, 100, 210], 104.5), ([0, 100, 200], 99.5)] {
        for is_distributed in [false, true] {
            let folder = TempDir::new().unwrap();
            let run = |has_own_data| {
                run_threads(2, |worker| {
                    let own = InMemDataset::new(
                        (edges[worker.rank()]..edges[worker.rank() + 1]).collect(),
                    );
                    let optim = sgd(&small_config("none"), &worker);
                    let learner = CompressedLearner::new(Counter::new(40), optim, 0.0)
                        .with_own_data(has_own_data);
                    let build = |train, valid| validated_on(folder.path(), train, valid);
                    match is_distributed {
                        true if has_own_data => learner.launch_on(
                            data(10).build(worker.share(seeds(40)).without_padding()),
                            data(10).build(own),
                            build,
                        )?,
                        true => learner.launch_on(
                            data(10).build(seeds(40)),
                            data(10).build(own),
                            build,
                        )?,
                        false => learner
                            .launch(build(loader(10).build(seeds(40)), loader(10).build(own)))?,
                    };
                    Ok(())
                })
            };
            assert_mentions(
                run(false).unwrap_err(),
                &["validation", "`with_own_data(true)`"],
            );
            run(true).unwrap();
            assert_close(&[logged(folder.path(), "Loss")[1].unwrap()], &[mean], 1e-4);
        }
    }
}

#[test]
fn a_validation_that_is_interrupted_is_done_whole_after_the_resume() {
    let folder = TempDir::new().unwrap();
    let run = |ranks, stops: bool| {
        let counts = run_threads(ranks, |worker| {
            let interrupter = burn::train::Interrupter::new();
            let trigger = interrupter.clone();
            let watched = super::Watched(100, move |index| {
                if stops && index == 50 {
                    trigger.stop(None);
                }
            });
            let valid = data(5).random_items(true).build(watched);
            let learner =
                CompressedLearner::new(Counter::new(8), sgd(&small_config("none"), &worker), 0.1);
            let result = learner
                .with_checkpoints(folder.path().join("resume"))
                .launch_on(data(2).build(seeds(8)), valid, |train, valid| {
                    validated_on(folder.path(), train, valid).with_interrupter(interrupter)
                })?;
            let validated = result.model.log.lock().unwrap().validated.len();
            Ok((result.model.trained().len(), validated))
        });
        (counts.unwrap().into_iter()).fold((0, 0), |sum, own| (sum.0 + own.0, sum.1 + own.1))
    };
    assert_eq!(
        [run(2, true), run(3, false), run(3, false)],
        [(8, 50), (0, 100), (0, 0)]
    );
    assert_close(&[logged(folder.path(), "Loss")[1].unwrap()], &[49.5], 1e-4);
}

#[cfg(all(unix, feature = "mpi"))]
mod across_processes {
    use std::time::Duration;

    use burn::prelude::*;
    use burn::train::metric::{Adaptor, LossInput, LossMetric};
    use burn::train::{
        InferenceStep, ItemLazy, RegressionOutput, SupervisedTraining, TrainOutput, TrainStep,
    };
    use burn_compress::run_mpi;

    use super::*;
    use crate::mpirun::mpirun;
    use crate::process::cast;

    /// The same model, with an output type of its own in validation, and large outputs in training.
    #[derive(Module, Debug)]
    struct Custom {
        counter: Counter,
        width: usize,
    }

    struct Mean(f32);

    impl ItemLazy for Mean {
        fn sync(self) -> Result<Self, burn::tensor::ExecutionError> {
            Ok(self)
        }
    }

    impl Adaptor<LossInput> for Mean {
        fn adapt(&self) -> LossInput {
            LossInput::new(Tensor::from_floats([self.0], &Device::flex()))
        }
    }

    impl TrainStep for Custom {
        type Input = Vec<u64>;
        type Output = RegressionOutput;

        fn step(&self, items: Vec<u64>) -> TrainOutput<RegressionOutput> {
            let mut output = TrainStep::step(&self.counter, items);
            output.item.output = output.item.output.repeat_dim(1, self.width);
            output
        }
    }

    impl InferenceStep for Custom {
        type Input = Vec<u64>;
        type Output = Mean;

        fn step(&self, items: Vec<u64>) -> Mean {
            Mean(InferenceStep::step(&self.counter, items).loss.into_scalar())
        }
    }

    #[test]
    fn outputs_of_any_size_travel_to_rank_0_or_the_run_is_refused() {
        let cast = cast!(|role| {
            let work = |worker: Worker| {
                let folder = role.folder.join("burn's");
                assert!(epoch(&worker, &folder, (&local_steps(), 0))? >= 48);
                for (name, width, packs) in [
                    ("unknown", 1, false),
                    ("own", 1, true),
                    ("large", 4096, true),
                ] {
                    let [train, valid] = [(); 2].map(|()| loader(8).build(seeds(200)));
                    let training = SupervisedTraining::new(role.folder.join(name), train, valid);
                    let model = Custom {
                        counter: Counter::new(200),
                        width,
                    };
                    let mut learner =
                        CompressedLearner::new(model, sgd(&small_config("1bit"), &worker), 0.1);
                    if packs {
                        learner = learner.with_output(|mean: &Mean| mean.0, |mean, _| Mean(mean));
                    }
                    match learner.launch(training.metrics((LossMetric::new(),))) {
                        Ok(_) => assert!(packs),
                        Err(refusal) if packs => return Err(refusal.into()),
                        Err(refusal) => assert_mentions(refusal, &["Mean`", "`with_output`"]),
                    }
                }
                Ok(())
            };
            run_mpi(Duration::from_secs(200), work).unwrap();
        });
        cast.succeed(&mpirun("4"), "train");
        assert_all_are_logged(&cast.folder().join("burn's"));
        for name in ["own", "large"] {
            let logged = logged(&cast.folder().join(name), "Loss").map(Option::unwrap);
            assert_close(&logged, &[99.5; 2], 1e-4);
            // A line for each batch that rank 0 has heard of, and one for the epoch.
            let log =
                std::fs::read_to_string(cast.folder().join(name).join("train/epoch-1/Loss.log"));
            assert_eq!(log.unwrap().lines().count(), 26);
        }
    }
}
