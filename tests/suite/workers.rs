//! What a loop needs beside the optimizer: shards, means, barriers, devices and deadlines.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use burn::module::Param;
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn_compress::{CommError, Compression, Error, ThreadCommunicator, Worker, run_threads};

use crate::support::{CODECS, assert_mentions, check, sgd, small_config};

fn workers(count: usize) -> Vec<Worker> {
    ThreadCommunicator::group(count)
        .unwrap()
        .into_iter()
        .map(|end| Worker::new(end).unwrap())
        .collect()
}

#[test]
fn shards_hold_each_sample_once_in_equal_step_counts() {
    check(
        200,
        (0..100usize, 1..9usize, 1..8usize, 0..9u64),
        |(samples, batch_size, ranks, seed)| {
            let steps = samples.div_ceil(batch_size * ranks);
            let mut seen = Vec::new();
            for worker in workers(ranks) {
                let batches = worker
                    .batches(samples, batch_size)
                    .unwrap()
                    .shuffled(seed, 0);
                assert_eq!((batches.len(), batches.clone().count()), (steps, steps));
                for (step, batch) in batches.enumerate() {
                    assert!(
                        batch.len() == batch_size
                            || (step + 1 == steps && batch.len() < batch_size)
                    );
                    seen.extend(batch);
                }
            }
            seen.sort_unstable();
            assert_eq!(seen, (0..samples).collect::<Vec<_>>());
        },
    );
}

#[test]
fn the_order_follows_the_seed_and_the_epoch() {
    let order = |seed, epoch| {
        workers(1)[0]
            .batches(50, 50)
            .unwrap()
            .shuffled(seed, epoch)
            .next()
    };
    assert_eq!(order(1, 2), order(1, 2));
    assert!(order(1, 2) != order(1, 3) && order(1, 2) != order(2, 2) && order(1, 2) != order(2, 1));
}

/// Each rank takes a batch from each of its deals, which are samples, a batch size and a seed. Then they step.
fn step_after(deals: [&[(usize, usize, u64)]; 2]) -> burn_compress::Result<Vec<()>> {
    run_threads(2, |worker| {
        let mut optim = sgd(&small_config("none"), &worker);
        let model = Param::from_tensor(Tensor::<1>::ones([4], &Device::default().autodiff()));
        assert_eq!(worker.batches(60, 4)?.count(), 8);
        for (epoch, &(samples, size, seed)) in deals[worker.rank()].iter().enumerate() {
            worker.batches(samples, size)?.shuffled(seed, epoch).next();
        }
        let grads = GradientsParams::from_grads(model.val().sum().backward(), &model);
        Ok(optim.step(0.1, model, grads).map(drop)?)
    })
}

#[test]
fn ranks_that_deal_different_samples_are_refused() {
    let usual = (60, 4, 1);
    for (odd, words) in [
        ((59, 4, 1), "59 samples"),
        ((60, 5, 1), "batches of 5"),
        ((60, 4, 2), "seed 2"),
    ] {
        let error = step_after([&[usual], &[odd]]).unwrap_err();
        assert_mentions(
            error,
            &[words, "not 60 samples in batches of 4 with seed 1"],
        );
    }
    // One rank may read far ahead, deal other data besides, or deal none.
    let ahead = Vec::from_iter((0..20).map(|seed| (60, 4, seed)));
    for other in [&ahead[..], &[(9, 9, 9), usual], &[]] {
        step_after([&[(60, 4, 19), usual], other]).unwrap();
    }
}

#[test]
fn a_mean_is_weighted_and_ignores_idle_ranks() {
    let shares = [([1.0, 10.0], 1), ([f64::NAN; 2], 0), ([5.0, 2.0], 3)];
    let means = run_threads(3, |worker| {
        assert!(worker.mean([1.0], 0)?[0].is_nan());
        let (metrics, samples) = shares[worker.rank()];
        Ok(worker.mean(metrics, samples)?)
    });
    assert_eq!(means.unwrap(), [[4.0, 4.0]; 3]);
}

#[test]
fn a_barrier_holds_everyone() {
    let arrivals = AtomicUsize::new(0);
    run_threads(5, |worker| {
        for round in 1..=100 {
            arrivals.fetch_add(1, Ordering::SeqCst);
            worker.barrier()?;
            assert!(arrivals.load(Ordering::SeqCst) >= 5 * round);
        }
        Ok(())
    })
    .unwrap();
}

#[test]
fn workers_share_devices_only_when_there_are_too_few() {
    let picks = |devices: &[char]| -> String {
        workers(3)
            .iter()
            .map(|worker| worker.pick_device(devices).unwrap())
            .collect()
    };
    assert_eq!(
        [picks(&['a', 'b', 'c', 'd']), picks(&['a', 'b'])],
        ["abc", "aba"]
    );
}

#[test]
fn a_silent_rank_is_named_at_the_deadline() {
    let workers = workers(2);
    workers[0].set_timeout(Duration::from_millis(20));
    let error = workers[0].barrier().unwrap_err();
    assert!(
        matches!(&error, Error::Comm(CommError::Timeout { ranks, .. }) if *ranks == [1]),
        "{error}"
    );
    // The late rank finds the message that was left for it, and then hears why no more come.
    workers[1].barrier().unwrap();
    assert_mentions(
        workers[1].barrier().unwrap_err(),
        &["rank 0 is gone", "no message from ranks [1]"],
    );
}

#[test]
fn the_first_cause_is_reported_and_not_its_echoes() {
    let error = run_threads(4, |worker| {
        // Outlives the closure, as an optimizer does that is returned or leaked.
        std::mem::forget(worker.clone());
        match worker.rank() {
            3 => Err(std::io::Error::other("disk full").into()),
            _ => Ok(worker.barrier()?),
        }
    });
    let Err(Error::RankFailed { rank: 3, cause, .. }) = error else {
        panic!("{error:?}")
    };
    assert!(cause.is::<std::io::Error>());
}

#[test]
fn bad_arguments_are_named() {
    assert_mentions(run_threads(0, |_| Ok(())).unwrap_err(), &["worker count"]);
    assert_mentions(workers(1)[0].batches(5, 0).unwrap_err(), &["batch size"]);
    assert_mentions(
        workers(1)[0].pick_device::<u8>(&[]).unwrap_err(),
        &["device list"],
    );
    assert_mentions(Compression::bits(3).unwrap_err(), &["1, 2, 4 and 8"]);
    assert_mentions(
        "3bit".parse::<Compression>().unwrap_err(),
        &["none, bf16, 1bit", "topk"],
    );
    for codec in CODECS.into_iter().chain(crate::support::MATRIX_CODECS) {
        assert_eq!(codec.parse::<Compression>().unwrap().to_string(), codec);
    }
}

/// Programs that share these between threads, or catch panics around them, must go on compiling.
const _: () = {
    const fn is_sync<T: Send + Sync>() {}
    const fn is_unwind_safe<T: std::panic::UnwindSafe + std::panic::RefUnwindSafe>() {}
    is_sync::<burn_compress::Checkpoints>();
    is_unwind_safe::<burn_compress::Worker>();
    is_unwind_safe::<burn_compress::AllReduce>();
};
