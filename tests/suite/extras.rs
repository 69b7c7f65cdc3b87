//! A scheduler, a moving average and a second optimizer, saved and loaded in one step.

#![cfg(feature = "flex")]

use std::fs;
use std::path::Path;

use burn::lr_scheduler::exponential::ExponentialLrSchedulerConfig;
use burn::lr_scheduler::linear::LinearLrSchedulerConfig;
use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::optim::{AdamConfig, ModuleOptimizer};
use burn::prelude::*;
use burn_compress::{Checkpoints, CompressedOptimizer, Error, Extras, Method, Worker, run_threads};
use tempfile::TempDir;

use crate::job::{Net, bits, floats};
use crate::parts::entries;
use crate::support::{Bag, adam, assert_close, assert_mentions, fixture, small_config};

/// All that a loop with a critic has. The critic's optimizer is in mid-round at every odd step.
struct Game {
    optim: CompressedOptimizer,
    model: Bag,
    rest: Rest,
}

struct Rest {
    schedule: ModuleLrScheduler,
    average: Bag,
    critic: Net,
    critic_optim: CompressedOptimizer,
    temperature: Bag,
    temperature_optim: ModuleOptimizer,
}

impl Rest {
    fn extras(&mut self) -> Extras<'_> {
        Extras::new()
            .scheduler("rate", &mut self.schedule)
            .module("average", &mut self.average)
            .optimizer("critic", &mut self.critic_optim, &mut self.critic)
            .plain_optimizer(
                "temperature",
                &mut self.temperature_optim,
                &mut self.temperature,
            )
    }
}

impl Game {
    fn new(worker: &Worker) -> Self {
        let (config, device) = (small_config("1bit"), &Device::flex());
        let mut model = Bag::new(&[40, 3], device);
        model.tensors[1] = model.tensors[1].clone().set_require_grad(false);
        Self {
            optim: adam(
                &config
                    .clone()
                    .with_delay(true)
                    .with_keep_zeros(true)
                    .with_save_frozen(false),
                worker,
            ),
            model,
            rest: Rest {
                schedule: LinearLrSchedulerConfig::new(0.1, 0.01, 6).init().unwrap(),
                average: Bag::new(&[40], device),
                critic: Net::fixed(device),
                critic_optim: adam(
                    &config.with_method(Method::Updates).with_local_steps(2),
                    worker,
                ),
                temperature: Bag::new(&[1], device),
                temperature_optim: AdamConfig::new().init(),
            },
        }
    }

    fn play(&mut self, steps: std::ops::Range<usize>, rank: usize) {
        let rest = &mut self.rest;
        for step in steps {
            let rate = rest.schedule.step();
            let gradients = self
                .model
                .gradients(&self.model.random_values::<f32>(rank, step)[..1]);
            self.model = self
                .optim
                .step(rate.clone(), self.model.clone(), gradients)
                .unwrap();
            let weights = self.model.tensors[0].val().detach();
            rest.average.tensors[0] = rest.average.tensors[0]
                .clone()
                .map(|old| ((old + weights) / 2).detach());
            let gradients = rest.critic.gradients(rank, step);
            rest.critic = rest
                .critic_optim
                .step(rate.clone(), rest.critic.clone(), gradients)
                .unwrap();
            let gradients = rest.temperature.random_gradients(0, step);
            rest.temperature =
                rest.temperature_optim
                    .step(rate, rest.temperature.clone(), gradients);
        }
    }

    fn load(&mut self, folder: &Path) -> Result<Option<usize>, Error> {
        let done;
        (self.model, done) =
            self.optim
                .load_checkpoint_with(folder, self.model.clone(), self.rest.extras())?;
        Ok(done)
    }

    fn state(&self) -> Vec<f32> {
        let Rest {
            schedule,
            average,
            critic,
            temperature,
            ..
        } = &self.rest;
        let rate = vec![schedule.clone().step().base() as f32];
        [
            floats(&self.model),
            floats(average),
            floats(critic),
            floats(temperature),
            rate,
        ]
        .concat()
    }
}

fn unbroken(worker: &Worker) -> Vec<f32> {
    let mut game = Game::new(worker);
    game.play(0..6, worker.rank());
    game.state()
}

fn save_after_3_steps(folder: &Path) {
    run_threads(2, |worker| {
        let mut game = Game::new(&worker);
        game.play(0..3, worker.rank());
        Ok(game
            .optim
            .save_checkpoint_with(folder, &game.model, &3, game.rest.extras())?)
    })
    .unwrap();
}

#[test]
fn all_resume_to_the_same_bits_from_every_kind_of_save() {
    let [gathered, parts, rescued] = [(); 3].map(|()| TempDir::new().unwrap());
    save_after_3_steps(gathered.path());
    run_threads(2, |worker| {
        let mut game = Game::new(&worker);
        game.play(0..3, worker.rank());
        let Game { optim, model, rest } = &mut game;
        let mut checkpoints = Checkpoints::new(parts.path()).with_background(true);
        checkpoints.save_with(optim, model, &3, rest.extras())?;
        checkpoints.wait(optim)?;
        Checkpoints::new(rescued.path()).rescue_with(optim, model, &3, rest.extras())?;
        worker.barrier()?;
        game.play(3..6, worker.rank());
        let expected = unbroken(&worker);
        assert_eq!(game.state(), expected);

        for folder in [&gathered, &parts, &rescued] {
            let mut game = Game::new(&worker);
            let (model, extras) = (game.model.clone(), game.rest.extras());
            let (model, done) =
                Checkpoints::new(folder.path()).load_with(&mut game.optim, model, extras)?;
            game.model = model;
            game.play(done.unwrap()..6, worker.rank());
            assert_eq!(game.state(), expected);
        }
        Ok(())
    })
    .unwrap();
}

/// It is `save_after_3_steps`, and has the files of every kind of extra, of a base and of live values.
#[test]
fn the_version_1_fixture_opens() {
    run_threads(2, |worker| {
        let mut game = Game::new(&worker);
        assert_eq!(game.load(&fixture("extras_v1"))?, Some(3));
        game.play(3..6, worker.rank());
        assert_close(&game.state(), &unbroken(&worker), 1e-3);
        Ok(())
    })
    .unwrap();
}

#[test]
fn any_damaged_file_is_named_and_nothing_changes() {
    let folder = TempDir::new().unwrap();
    save_after_3_steps(folder.path());
    let files = entries(&folder.path().join("burn-compress-000001"));
    assert!(files.len() > 15);
    for file in files {
        let sound = fs::read(&file).unwrap();
        fs::write(&file, &sound[1..]).unwrap();
        run_threads(2, |worker| {
            let mut game = Game::new(&worker);
            let before = game.state();
            assert_mentions(
                game.load(folder.path()).unwrap_err(),
                &[file.to_str().unwrap()],
            );
            assert!(game.state() == before && game.rest.critic_optim.stats().steps == 0);
            Ok(())
        })
        .unwrap();
        fs::write(&file, sound).unwrap();
    }
}

#[test]
fn a_missing_or_different_extra_and_a_bad_name_are_errors() {
    let folder = TempDir::new().unwrap();
    save_after_3_steps(folder.path());
    run_threads(2, |worker| {
        let Game {
            mut optim,
            model,
            mut rest,
        } = Game::new(&worker);
        let mut refuses = |extras: Extras, parts: &[&str]| {
            let failed = optim.load_checkpoint_with::<_, usize>(&folder, model.clone(), extras);
            assert_mentions(failed.unwrap_err(), parts);
        };
        let (mut other, mut critic) = (
            Bag::new(&[41], &Device::flex()),
            Net::fixed(&Device::flex()),
        );
        let before = bits(&critic);
        refuses(
            rest.extras().module("teacher", &mut other),
            &["no extra `teacher`"],
        );
        refuses(
            rest.extras().module("Rate", &mut other),
            &["`Rate` is used twice"],
        );
        refuses(
            rest.extras().module("../up", &mut other),
            &["`../up` is not"],
        );
        let extras = Extras::new()
            .module("critic", &mut critic)
            .module("average", &mut other);
        refuses(extras, &["extra.average.model.bpk", "[40]", "[41]"]);
        assert_eq!(bits(&critic), before);
        let mut schedule = ExponentialLrSchedulerConfig::new(0.1, 0.9).init()?;
        refuses(
            Extras::new().scheduler("rate", &mut schedule),
            &["another kind of scheduler"],
        );
        Ok(())
    })
    .unwrap();
}
