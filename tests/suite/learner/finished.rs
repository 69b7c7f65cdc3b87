//! A training over Burn's own loaders is taken only where it is shown to use each item once.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use burn::data::dataloader::{DataLoader, DataLoaderIterator, Progress};
use burn::data::dataset::transform::SamplerDataset;
use burn::data::dataset::{DatasetError, InMemDataset};
use burn::prelude::*;
use burn_compress::Worker;

use super::counter::{Loader, loader};
use super::dealing::{draws, with_and_without_local_steps};
use super::run::{Run, all_trained, each};
use super::seeds;
use crate::support::assert_mentions;

/// So many batches of one item, with no length and no progress.
#[derive(Clone, Copy)]
pub struct Stream(pub u64);

struct Flow(std::vec::IntoIter<u64>);

impl Iterator for Flow {
    type Item = Result<Vec<u64>, DatasetError>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.next().map(|item| Ok(vec![item]))
    }
}

impl DataLoaderIterator<Vec<u64>> for Flow {
    fn progress(&self) -> Progress {
        Progress::new(0, 0, None)
    }
}

impl DataLoader<Vec<u64>> for Stream {
    fn iter(&self) -> Box<dyn DataLoaderIterator<Vec<u64>> + '_> {
        Box::new(Flow(Vec::from_iter(0..self.0).into_iter()))
    }

    fn num_items(&self) -> usize {
        0
    }

    fn to_device(&self, _: &Device) -> Loader {
        Arc::new(*self)
    }

    fn slice(&self, _: usize, _: usize) -> Loader {
        panic!("a stream has no slices")
    }
}

/// Each pass gives the items that the function returns, in batches of one. It has no slices.
#[derive(Clone)]
struct Scripted(usize, Arc<dyn Fn() -> Vec<u64> + Send + Sync>);

impl DataLoader<Vec<u64>> for Scripted {
    fn iter(&self) -> Box<dyn DataLoaderIterator<Vec<u64>> + '_> {
        Box::new(Flow(self.1().into_iter()))
    }

    fn num_items(&self) -> usize {
        self.0
    }

    fn to_device(&self, _: &Device) -> Loader {
        Arc::new(self.clone())
    }

    fn slice(&self, _: usize, _: usize) -> Loader {
        panic!("it has no slices")
    }
}

/// The function gets the number of the pass.
fn scripted(len: usize, items: impl Fn(u64) -> Vec<u64> + Send + Sync + 'static) -> Loader {
    let passes = AtomicU64::new(0);
    Arc::new(Scripted(
        len,
        Arc::new(move || items(passes.fetch_add(1, Relaxed))),
    ))
}

const REMEDIES: [&str; 3] = [
    "`DistributedLoaderBuilder`",
    "`launch_on(",
    "`with_own_data(true)`",
];

#[test]
fn ranks_that_draw_other_batches_are_refused_with_the_lines_to_change() {
    let loaders: [fn(u64) -> Loader; 5] = [
        |rank| loader(2 + rank as usize).shuffle(1).build(seeds(40)),
        |rank| loader(2).shuffle(rank).build(seeds(40)),
        // Only the ends of the data differ.
        |rank| {
            loader(2).build(InMemDataset::new(
                (0..900).chain(900 + rank..999 + rank).collect(),
            ))
        },
        // So does a loader with workers, on a late batch or in a late pass.
        |rank| {
            scripted(600, move |_| {
                (0..600).map(|item| item ^ (rank * (item / 500))).collect()
            })
        },
        |rank| {
            scripted(2, move |pass| {
                if pass == 20 {
                    vec![rank, 1 - rank]
                } else {
                    vec![0, 1]
                }
            })
        },
    ];
    for train in loaders {
        let refusal = Run::new(2, 1000).over(|worker| train(worker.rank() as u64));
        assert_mentions(refusal.unwrap_err(), &REMEDIES);
    }
    let shared = loader(4).shuffle(1).build(seeds(40));
    assert_mentions(
        Run::new(3, 40).over(|_| shared.clone()).unwrap_err(),
        &REMEDIES,
    );
}

#[test]
fn a_loader_with_workers_is_refused_and_one_with_a_single_worker_is_not() {
    for config in with_and_without_local_steps() {
        let run = Run {
            config,
            ..Run::new(4, 2000)
        };
        let train = |workers, items| {
            run.over(|_| {
                loader(10)
                    .shuffle(1)
                    .num_workers(workers)
                    .build(seeds(items))
            })
        };
        for (workers, items) in [(4, 2000), (2, 2000), (2, 500), (2, 20)] {
            assert_mentions(train(workers, items).unwrap_err(), &REMEDIES);
        }
        assert_eq!(all_trained(&train(1, 2000).unwrap()), each(2000, 1));
    }
}

#[test]
fn a_stream_is_trained_on_to_its_end() {
    for config in with_and_without_local_steps() {
        let run = Run {
            config,
            epochs: 2,
            ..Run::new(2, 200)
        };
        let stream = |_: &Worker| Arc::new(Stream(20)) as Loader;
        for (ranks, steps) in [(1, 20), (3, 7)] {
            let models = run.on_ranks(ranks).over(stream).unwrap();
            assert_eq!(models[0].rates().len(), 2 * steps);
            assert_eq!(all_trained(&models), each(20, 2));
        }
        let uneven = |worker: &Worker| Arc::new(Stream(100 + worker.rank() as u64)) as Loader;
        assert_mentions(run.over(uneven).unwrap_err(), &REMEDIES);
        let flowing = |_: &Worker| scripted(0, |pass| (10 * pass..10 * pass + 10).collect());
        assert_mentions(run.over(flowing).unwrap_err(), &["does not start again"]);

        let own = Run {
            adapt: |learner| learner.with_own_data(true),
            ..run
        };
        assert_eq!(all_trained(&own.over(stream).unwrap()), each(20, 4));
    }
}

#[test]
fn an_epoch_goes_on_where_the_loader_gives_the_same_batches_again() {
    for config in with_and_without_local_steps() {
        let shared = Run {
            config,
            epochs: 2,
            ..Run::new(2, 60)
        };
        let halved = |worker: &Worker| loader(4 / worker.size()).shuffle(1).build(seeds(60));
        for ranks in [1, 2, 4] {
            let [first, rest] = shared.with_stop(19);
            let parts = [first.over(halved), rest.on_ranks(ranks).over(halved)];
            assert_eq!(
                all_trained(&parts.map(Result::unwrap).concat()),
                each(60, 2)
            );
        }
        let own = Run {
            adapt: |learner| learner.with_own_data(true),
            ..shared
        };
        let share = |worker: &Worker| loader(2).shuffle(1).build(worker.share(seeds(60)));
        let parts = own.with_stop(19).map(|run| run.over(share).unwrap());
        assert_eq!(all_trained(&parts.concat()), each(60, 2));
    }
}

#[test]
fn an_epoch_over_a_sampler_or_another_order_starts_again_only_if_the_user_says_so() {
    let loaders: [fn(u64) -> Loader; 2] = [
        |_| loader(2).build(SamplerDataset::new(seeds(60), draws(60, false))),
        |launch| scripted(60, move |_| (0..60).map(|item| item ^ launch).collect()),
    ];
    for (train, ranks) in loaders.into_iter().flat_map(|one| [(one, 1), (one, 2)]) {
        let [first, mut rest] = Run::new(ranks, 60).with_stop(1);
        first.over(|_| train(0)).unwrap();
        let refusal = rest.over(|_| train(1)).unwrap_err();
        assert_mentions(refusal, &["`launch_on(", "`with_epoch_restart(true)`"]);
        rest.adapt = |learner| learner.with_epoch_restart(true);
        assert_eq!(all_trained(&rest.over(|_| train(1)).unwrap()), each(60, 1));
    }
}

#[test]
fn recovery_needs_the_data_or_leave_to_start_an_epoch_again() {
    let run = Run {
        adapt: |learner| learner.with_recovery(true),
        ..Run::new(2, 8)
    };
    let refusal = run.over(|_| loader(2).build(seeds(8))).unwrap_err();
    assert_mentions(refusal, &["`launch_on(", "`with_epoch_restart(true)`"]);
}
