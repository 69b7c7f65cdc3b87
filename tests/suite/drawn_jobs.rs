//! Draws whole jobs, and checks what must hold for any of them. Most faults lie where two features
//! meet, and no list of cases reaches all those places.
//!
//! `JOBS=20000` draws that many, and `FIRST_JOB=N JOBS=1` repeats the one with seed N.

#![cfg(feature = "flex")]

mod draw;
#[cfg(feature = "iroh")]
mod joining;
mod model;
mod one_device;
mod run;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use tempfile::TempDir;

use self::draw::{Job, Upset};
use self::run::{Outcome, run};
use crate::support::assert_close;

const USUAL_JOBS: u64 = 120;

/// Weights are about 1 in size, and a step moves one by up to a tenth.
const TOLERANCE: f64 = 2e-4;

/// Returns the names of the checks that the job has met.
fn check(job: &Job) -> Vec<&'static str> {
    let (folder, all) = (TempDir::new().unwrap(), job.acts.len());
    let mut checks = vec!["equal replicas"];
    let outcome: Outcome = match &job.upset {
        Upset::LostRank(_) => run(job, &job.cluster, None, all),
        Upset::Resume { at, cluster } => {
            run(&job.earlier(), &job.cluster, Some(folder.path()), *at);
            run(job, cluster, Some(folder.path()), all)
        }
    };
    if let Upset::Resume { cluster, .. } = &job.upset
        && job.resumes_to_the_same_bits()
    {
        // The first half had its own transport, overlap and plan, and this run cuts no tensor into
        // parts. None of that may change a bit.
        let mut whole = job.clone();
        whole.settings["bucket_size"] = (1 << 20).into();
        let unbroken = run(&whole, cluster, None, all);
        assert!(
            outcome.weights == unbroken.weights,
            "the resumed run has other bits"
        );
        checks.push("the same bits after a resume");
    }
    if job.equals_one_device() {
        assert_close(&outcome.weights, &one_device::train(job), TOLERANCE);
        checks.push("one device's weights");
    } else if job.loses_nothing() {
        let is_rounded = job.packs_residuals() || job.earlier().packs_residuals();
        let tolerance = if is_rounded {
            10.0 * TOLERANCE
        } else {
            TOLERANCE
        };
        assert_close(
            &outcome.with_residuals(job),
            &one_device::train(job),
            tolerance,
        );
        checks.push("nothing lost");
    }
    checks.extend(job.has("sharding").then_some("sharding"));
    checks.extend(job.has_state.then_some("declared state"));
    checks.extend(job.earlier_settings.is_some().then_some("other settings"));
    checks.extend(outcome.has_overlapped.then_some("an overlap"));
    checks.extend(outcome.has_recovered.then_some("a recovery"));
    checks.extend(outcome.has_drifted.then_some("a mended drift"));
    checks
}

fn variable(name: &str, usual: u64) -> u64 {
    std::env::var(name).map_or(usual, |text| text.parse().expect("it is a whole number"))
}

#[test]
fn every_job_keeps_its_replicas_equal_loses_nothing_and_resumes() {
    let (first, jobs) = (variable("FIRST_JOB", 0), variable("JOBS", USUAL_JOBS));
    let (mut counts, mut failed) = (BTreeMap::<_, u64>::new(), Vec::new());
    for seed in first..first + jobs {
        let job = Job::draw(seed);
        let Ok(checks) = catch_unwind(AssertUnwindSafe(|| check(&job))) else {
            println!("job {seed} has failed: {job:?}\n");
            failed.push(seed);
            continue;
        };
        checks
            .into_iter()
            .for_each(|name| *counts.entry(name).or_default() += 1);
    }
    println!("{jobs} jobs from {first}: {counts:#?}");
    assert!(failed.is_empty(), "these jobs have failed: {failed:?}");
    // A change to the draw must not leave a check with no jobs.
    assert!(jobs < USUAL_JOBS || counts.len() == 10, "{counts:?}");
}
