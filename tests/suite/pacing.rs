//! Under the outer method, a slow rank takes fewer local steps, and no sample is lost or repeated.

#![cfg(feature = "flex")]

use std::time::Duration;

use burn::optim::GradientsParams;
use burn::tensor::Device;
use burn_compress::{Method, TrainingLoop, run_threads};

use crate::job::{Net, bits};
use crate::support::{adam, assert_alike, small_config};

const STEPS: usize = 120;

/// Each rank's samples in the steps that it took.
fn samples_with(training: impl Fn() -> TrainingLoop + Sync) -> Vec<Vec<Vec<usize>>> {
    let results = run_threads(3, |worker| {
        let mut optim = adam(
            &small_config("scaled3")
                .with_method(Method::Outer)
                .with_local_steps(8),
            &worker,
        );
        let (model, mut taken) = (optim.broadcast(Net::fixed(&Device::flex()))?, Vec::new());
        let weights = training().run(&mut optim, model, 0, |run| {
            for (step, samples) in worker
                .shared_batches(6 * STEPS, 6)?
                .enumerate()
                .skip(*run.progress())
            {
                let mut gradients = GradientsParams::new();
                if !samples.is_empty() {
                    gradients = run.model().gradients(worker.rank(), step);
                    std::thread::sleep(Duration::from_millis(if worker.rank() == 1 {
                        60
                    } else {
                        0
                    }));
                    taken.push(samples.clone());
                }
                run.step_weighted(0.01, gradients, samples.len(), step + 1)?;
            }
            run.flush(0.01)?;
            Ok(bits(run.model()))
        })?;
        Ok((weights, taken))
    });
    let (weights, taken): (Vec<_>, Vec<_>) = results.unwrap().into_iter().unzip();
    assert_alike(&weights);
    let mut all = taken.concat().concat();
    all.sort_unstable();
    assert_eq!(all, Vec::from_iter(0..6 * STEPS));
    taken
}

#[test]
fn a_slow_rank_sits_out_steps_and_the_others_get_its_samples() {
    let taken = samples_with(|| TrainingLoop::new().with_pacing(true));
    assert!(taken[1].len() < STEPS && taken[0].len().max(taken[2].len()) == STEPS);
    assert!(taken.concat().iter().all(|batch| batch.len() <= 4));
}

#[test]
fn on_threads_every_rank_takes_every_step_unless_it_is_asked_for() {
    assert!(
        samples_with(TrainingLoop::new)
            .iter()
            .all(|own| own.len() == STEPS)
    );
}
