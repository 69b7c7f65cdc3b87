//! Under the outer method, a slow rank of a Learner takes fewer steps, and each item is still used once.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use burn_compress::{Method, run_threads};

use super::counter::data;
use super::run::{Run, all_trained, each};
use super::seeds;
use crate::support::{assert_alike, assert_mentions, small_config};

const ROUNDS: usize = 60;

/// Each rank's count of batches in two epochs. Rank 1 is slow, and the last round of an epoch has one item.
fn batches_with(sizes: [usize; 3], accumulation: usize, workers: usize) -> Vec<usize> {
    let items = (ROUNDS - 1) * sizes.iter().sum::<usize>() + 1;
    let ends = run_threads(3, |worker| {
        let config = small_config("none").with_method(Method::Outer);
        let run = Run {
            config: config.with_local_steps(4),
            epochs: 2,
            accumulation,
            adapt: |learner| learner.with_pacing(true),
            ..Run::new(3, items)
        };
        let (count, rank) = (Arc::new(AtomicUsize::new(0)), worker.rank());
        let counted = Arc::clone(&count);
        let on_batch = move || {
            counted.fetch_add(1, Relaxed);
            std::thread::sleep(Duration::from_millis(if rank == 1 { 40 } else { 0 }));
        };
        let train = data(sizes[rank]).num_workers(workers).shuffle(1);
        let model = run.one_rank(&worker, train.build(seeds(items as u64)).into(), on_batch)?;
        Ok((model, count.load(Relaxed)))
    });
    let (models, counts): (Vec<_>, _) = ends.unwrap().into_iter().unzip();
    assert_eq!(all_trained(&models), each(items, 2));
    assert_alike(&Vec::from_iter(models.iter().map(|model| model.weights())));
    counts
}

#[test]
fn a_slow_rank_sits_out_steps_and_the_others_get_its_items() {
    for (accumulation, workers) in [(1, 0), (3, 2)] {
        let counts = batches_with([2; 3], accumulation, workers);
        assert!(counts[1] < 2 * (ROUNDS - 1), "{counts:?}");
    }
}

#[test]
fn ranks_with_batches_of_their_own_size_keep_them() {
    let whole = 2 * (ROUNDS - 1);
    assert_eq!(batches_with([1, 4, 1], 1, 1), [whole + 2, whole, whole]);
}

#[test]
fn ranks_that_differ_in_pacing_are_refused_at_the_start() {
    let ended = run_threads(2, |worker| {
        let run = Run {
            config: small_config("none").with_method(Method::Outer),
            adapt: match worker.rank() {
                0 => |learner| learner.with_pacing(true),
                _ => |learner| learner,
            },
            ..Run::new(2, 8)
        };
        Ok(run
            .one_rank(&worker, data(2).build(seeds(8)).into(), || {})
            .map(drop)?)
    });
    assert_mentions(
        ended.unwrap_err(),
        &["with_pacing(true)", "with_pacing(false)"],
    );
}
