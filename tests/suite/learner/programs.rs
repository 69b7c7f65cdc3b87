//! Programs in the shape of Burn's own examples take the wrapper in at most five changed lines, and
//! learn as well as they did. Each is compiled twice, and `changed!` marks a line that differs.

#![allow(clippy::duplicate_mod)]

#[allow(dead_code)]
#[path = "../../../examples/mnist/data.rs"]
mod data;
mod digits;
#[path = "../../../examples/mnist/idx.rs"]
mod idx;
mod text;

use burn_compress::{BoxError, Worker, run_threads};
use tempfile::TempDir;

#[path = "programs"]
#[allow(unused_imports, unused_variables)]
mod before {
    macro_rules! changed {
        ($before:expr => $after:expr) => {
            $before
        };
    }
    pub mod custom_training_loop;
    pub mod mnist;
    pub mod text_generation;
}

#[path = "programs"]
#[allow(unused_imports)]
mod after {
    macro_rules! changed {
        ($before:expr => $after:expr) => {
            $after
        };
    }
    pub mod custom_training_loop;
    pub mod mnist;
    pub mod text_generation;
}

type Program = fn(&Worker, &std::path::Path) -> Result<f64, BoxError>;

/// The scores on one worker of plain Burn, and on two ranks with the default compression.
///
/// Workers, samplers and dropout make each run differ. The gap in accuracy varies by half a point, and
/// that in the loss by 1% around the codec's 2.4%. The margins are about four times that spread.
fn scores(before: Program, after: Program, source: &str) -> [f64; 2] {
    // `run_threads` is one more.
    assert!(source.matches("changed!").count() < 5);
    [(1, before), (2, after)].map(|(ranks, program)| {
        let folder = TempDir::new().unwrap();
        run_threads(ranks, |worker| program(&worker, folder.path())).unwrap()[0]
    })
}

#[test]
fn mnist_keeps_its_accuracy() {
    let source = include_str!("programs/mnist.rs");
    let [dense, found] = scores(before::mnist::run, after::mnist::run, source);
    assert!(
        dense > 90.0 && found > dense - 2.0,
        "{found} against {dense}"
    );
}

#[test]
fn a_custom_training_loop_keeps_its_accuracy() {
    let source = include_str!("programs/custom_training_loop.rs");
    let [dense, found] = scores(
        before::custom_training_loop::run,
        after::custom_training_loop::run,
        source,
    );
    assert!(
        dense > 90.0 && found > dense - 2.0,
        "{found} against {dense}"
    );
}

#[test]
fn text_generation_keeps_its_loss() {
    let source = include_str!("programs/text_generation.rs");
    let [dense, found] = scores(
        before::text_generation::run,
        after::text_generation::run,
        source,
    );
    assert!(
        dense < 2.4 && found < 1.06 * dense,
        "{found} against {dense}"
    );
}
