//! Runs drawn jobs by a ticket, with a rank that comes late.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use burn::optim::GradientsParams;
use burn_compress::{BoxError, TrainingLoop, Worker, run_iroh};

use super::draw::{Act, Job, Upset};
use super::model::{ADAM_EPSILON, Model, RATE, optimizer};
use super::{TOLERANCE, one_device, variable};
use crate::internet::Ticket;
use crate::process::wait_for;
use crate::support::{assert_alike, assert_close};

/// `before_act` gets the act's number.
fn train(job: &Job, worker: &Worker, before_act: impl Fn(usize)) -> Result<Vec<f32>, BoxError> {
    let mut config = job.config();
    if job.settings["method"] == "onebit-adam" {
        config = config.with_adam_epsilon(ADAM_EPSILON.into());
    }
    let mut optim = config.init(optimizer(job.inner, None), worker)?;
    let model = optim.broadcast(Model::new(job, worker.rank()))?;
    before_act(0);
    let weights = TrainingLoop::new()
        .with_pacing(false)
        .run(&mut optim, model, 0, |run| {
            for (number, &act) in job.acts.iter().enumerate().skip(*run.progress()) {
                before_act(number);
                let step = match act {
                    Act::Step(step) => step,
                    Act::Switch(codec) => {
                        run.optim_and_model().0.set_compression(codec.parse()?);
                        continue;
                    }
                    _ => {
                        run.flush(RATE)?;
                        continue;
                    }
                };
                let (rows, (optim, model)) = (
                    job.rows(step, worker.rank(), worker.size()),
                    run.optim_and_model(),
                );
                let samples = job.is_uneven.then_some(rows.len());
                let gradients = match (!rows.is_empty()).then(|| model.loss(job, step, rows)) {
                    None => GradientsParams::new(),
                    Some(loss) if job.cluster.overlaps && job.can_overlap() => {
                        optim.backward_onto(GradientsParams::new(), loss, model, samples)?
                    }
                    Some(loss) => GradientsParams::from_grads(loss.backward(), model),
                };
                match samples {
                    Some(samples) => run.step_weighted(RATE, gradients, samples, number + 1)?,
                    None => run.step(RATE, gradients, number + 1)?,
                }
            }
            Ok(run.model().weights(job))
        })?;
    Ok(weights.unwrap())
}

/// Returns whether the rank was let in, which a job with few exchanges may end too soon for.
fn check(job: &Job, late_at: usize) -> bool {
    let (ticket, [is_due, has_come]) = (Ticket::new(), [false; 2].map(AtomicBool::new));
    let early = |worker: Worker| {
        train(job, &worker, |number| {
            if number == late_at && worker.rank() == 0 {
                is_due.store(true, Relaxed);
                wait_for(|| has_come.load(Relaxed).then_some(()));
                std::thread::sleep(Duration::from_millis(200));
            }
        })
    };
    let late = |worker: Worker| train(job, &worker, |_| has_come.store(true, Relaxed));
    let ranks = job.cluster.hosts.len().min(2);
    let (late, early) = std::thread::scope(|scope| {
        let first = scope.spawn(|| run_iroh(&ticket.lead(ranks).with_local_ranks(ranks), early));
        wait_for(|| (is_due.load(Relaxed) || first.is_finished()).then_some(()));
        (
            run_iroh(&ticket.join(), late),
            first.join().unwrap().unwrap(),
        )
    });
    let late =
        late.inspect_err(|error| assert!(error.to_string().contains("has ended"), "{error}"));
    let is_in = late.is_ok();
    let all = [early, late.unwrap_or_default()].concat();
    assert_alike(&all);
    if job.equals_one_device() {
        assert_close(&all[0], &one_device::train(job), TOLERANCE);
    }
    is_in
}

#[test]
fn a_rank_can_join_any_job_and_nothing_is_lost() {
    let (first, jobs, mut joined) = (
        variable("FIRST_JOB", 0),
        variable("JOBS", 120).div_ceil(4),
        0,
    );
    for seed in first..first + jobs {
        let mut job = Job {
            has_state: false,
            earlier_settings: None,
            drifts: false,
            ..Job::draw(seed)
        };
        // A `TrainingLoop` lends no model to change.
        job.acts.retain(|&act| act != Act::Shift);
        job.upset = Upset::Resume {
            at: 1,
            cluster: job.cluster.clone(),
        };
        println!("job {seed}: {job:?}");
        joined += u64::from(check(&job, 1 + seed as usize % 2));
    }
    assert!(2 * joined > jobs, "{joined} of {jobs}");
}
