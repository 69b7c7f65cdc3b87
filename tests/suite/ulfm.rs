//! Real processes that are killed in the middle of training. `.ci/cluster` runs this on Open MPI 5.

#![cfg(all(unix, feature = "mpi", feature = "flex"))]

use std::thread;
use std::time::Duration;

use burn::prelude::*;
use burn_compress::{BoxError, Worker, run_mpi};

use crate::mpirun::{launched_rank, with_ulfm};
use crate::process::{cast, signal};
use crate::recovery::{methods, train_stack, train_under};

const PATIENT: Duration = Duration::from_secs(200);

/// The case after the last method overlaps its backward pass.
fn train(worker: &Worker, case: usize, victim: usize) -> Result<Vec<u32>, BoxError> {
    let before_step = |step| match step {
        // The signal takes some milliseconds to start, so it strikes in any phase.
        1 if launched_rank() == victim => {
            drop(thread::spawn(|| signal("KILL", std::process::id())))
        }
        4 if launched_rank() == victim => thread::sleep(PATIENT),
        _ => {}
    };
    Ok(match methods().get(case) {
        Some(config) => train_under(config, worker, before_step)?,
        None => train_stack(worker, &Device::flex(), before_step)?,
    })
}

#[test]
#[ignore = "it needs Open MPI 5"]
fn under_every_method_the_survivors_end_bit_identical() {
    let cast = cast!(|role| {
        let (case, victim) = role.name.split_once(' ').unwrap();
        let result = run_mpi(PATIENT, |worker| {
            let bits = train(&worker, case.parse()?, victim.parse()?)?;
            assert_eq!(worker.size(), 3);
            Ok((worker.rank(), bits))
        });
        let (rank, bits) = result.unwrap();
        role.report(&rank.to_string(), format!("{bits:?}"));
    });
    for case in 0..=methods().len() {
        for victim in [0, 2] {
            let role = format!("{case} {victim}");
            let (_, output) = cast.start(&with_ulfm("4"), &role).finish();
            let [first, second, third] = ["0", "1", "2"].map(|rank| cast.take(rank));
            let are_alike = first.is_some() && first == second && first == third;
            assert!(are_alike, "{role}: {output}");
        }
    }
}
