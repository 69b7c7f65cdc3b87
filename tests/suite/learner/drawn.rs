//! Jobs drawn from a seed. Each uses every item once in each epoch, and under `none` has one device's weights.

use std::sync::Mutex;

use burn::data::dataset::transform::SamplerDataset;
use burn::tensor::Device;
use burn_compress::{Method, Worker};
use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};

use super::counter::{Counter, data, loader, sorted};
use super::dealing::draws;
use super::run::{Run, Train, all_trained};
use super::seeds;
use crate::cluster::{Cluster, Death};
use crate::support::small_config;

const RATE: f64 = 0.25;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Upset {
    None,
    Resume { after: usize, ranks: usize },
    Loss { rank: usize, after: usize },
}

#[derive(Debug)]
struct Job {
    items: usize,
    ranks: usize,
    sizes: [usize; 4],
    workers: [usize; 4],
    shuffle: Option<u64>,
    /// The sampler's size, and whether it replaces.
    sampler: Option<(usize, bool)>,
    epochs: usize,
    accumulation: usize,
    method: Method,
    upset: Upset,
}

impl Job {
    fn draw(seed: u64) -> Self {
        let mut dice = ChaCha8Rng::seed_from_u64(seed);
        let mut below = |end: usize| dice.random_range(0..end);
        let (items, ranks) = (1 + below(50), 1 + below(4));
        let upset = match below(5) {
            0 => Upset::None,
            1 | 2 if ranks > 1 => Upset::Loss {
                rank: below(ranks),
                after: below(25),
            },
            _ => Upset::Resume {
                after: 1 + below(6),
                ranks: 1 + below(4),
            },
        };
        // A lost rank takes its local steps with it.
        let methods = if matches!(upset, Upset::Loss { .. }) {
            1
        } else {
            4
        };
        Self {
            items,
            ranks,
            sizes: [(); 4].map(|()| 1 + below(5)),
            workers: [(); 4].map(|()| below(3)),
            shuffle: (below(3) > 0).then_some(seed),
            sampler: (below(3) == 0).then(|| (1 + below(2 * items), below(2) == 0)),
            epochs: 1 + below(3),
            accumulation: 1 + below(3),
            method: [
                Method::Gradients,
                Method::Gradients,
                Method::Updates,
                Method::Outer,
            ][below(methods)],
            upset,
        }
    }

    fn train(&self, worker: &Worker) -> Train {
        let mut builder = data(self.sizes[worker.rank()]).num_workers(self.workers[worker.rank()]);
        if let Some(seed) = self.shuffle {
            builder = builder.shuffle(seed);
        }
        if let Some((size, replaces)) = self.sampler {
            builder = builder.sampler(draws(size, replaces));
        }
        builder.build(seeds(self.items as u64)).into()
    }

    /// The items of each epoch, as Burn's loader gives them to one device.
    fn orders(&self) -> Vec<Vec<u64>> {
        let (mut builder, items) = (loader(usize::from(u8::MAX)), seeds(self.items as u64));
        if let Some(seed) = self.shuffle {
            builder = builder.shuffle(seed);
        }
        let built = match self.sampler {
            Some((size, replaces)) => {
                builder.build(SamplerDataset::new(items, draws(size, replaces)))
            }
            None => builder.build(items),
        };
        let built = built.to_device(&Device::flex());
        let order = |_| built.iter().next().unwrap().unwrap();
        (0..self.epochs).map(order).collect()
    }

    /// The weights of one device, whose batch size changes from the first to the second at step `change`.
    fn one_device(&self, sizes: [usize; 2], change: usize) -> Vec<f64> {
        let (mut weights, mut step) = (vec![0.0; self.items], 0);
        for order in self.orders() {
            let mut rest = &order[..];
            while !rest.is_empty() {
                let (size, before) = (sizes[usize::from(step >= change)], weights.clone());
                let taken;
                (taken, rest) = rest.split_at(rest.len().min(size * self.accumulation));
                for batch in taken.chunks(size) {
                    for item in batch.iter().map(|&item| item as usize) {
                        weights[item] -= RATE * 2.0 * (before[item] - 1.0) / batch.len() as f64;
                    }
                }
                step += 1;
            }
        }
        weights
    }

    /// Returns the models of every part of the run, one that has ended it, and the joined batch size at the end.
    fn run(&self) -> (Vec<Counter>, Counter, usize) {
        let local_steps = if self.method == Method::Gradients {
            1
        } else {
            3
        };
        let run = Run {
            config: (small_config("none").with_method(self.method)).with_local_steps(local_steps),
            epochs: self.epochs,
            accumulation: self.accumulation,
            schedule: Some(RATE.into()),
            adapt: |learner| learner.with_recovery(true),
            ..Run::new(self.ranks, self.items)
        };
        let over = |run: &Run| run.over(|worker| self.train(worker)).unwrap();
        let joined = |ranks| self.sizes[..ranks].iter().sum::<usize>();
        let (models, joined) = match self.upset {
            Upset::None => (over(&run), joined(self.ranks)),
            Upset::Resume { after, ranks } => {
                let [first, rest] = run.with_stop(after);
                (
                    [over(&first), over(&rest.on_ranks(ranks))].concat(),
                    joined(ranks),
                )
            }
            Upset::Loss { rank, after } => {
                let cluster = Cluster {
                    deaths: vec![Death {
                        rank,
                        after,
                        unreached: None,
                    }],
                    ..Cluster::of(&vec![0; self.ranks])
                };
                let run = Mutex::new(run);
                let mut ends = cluster.run(|worker, node| {
                    let (run, arm) = (run.lock().unwrap().clone(), move || node.arm_if(true));
                    run.one_rank(&worker, self.train(&worker), arm)
                });
                // The run may be over before the rank's time has come.
                let lost = ends.remove(rank).map_or(self.sizes[rank], |_| 0);
                let survivors = ends
                    .into_iter()
                    .map(|end| end.unwrap_or_else(|failed| failed.into_model()));
                (survivors.collect(), joined(self.ranks) - lost)
            }
        };
        let last = models[models.len() - 1].clone();
        (models, last, joined)
    }
}

#[test]
fn drawn_jobs_use_each_item_once_and_take_the_steps_of_one_device() {
    let jobs = std::env::var("JOBS").map_or(100, |jobs| jobs.parse().unwrap());
    for seed in 0..jobs {
        let job = Job::draw(seed);
        let (models, last, joined) = job.run();
        // The step that a lost rank has spoilt is taken twice, so there only the weights tell.
        if !matches!(job.upset, Upset::Loss { .. }) {
            assert_eq!(
                all_trained(&models),
                sorted(job.orders().concat()),
                "{seed}: {job:?}"
            );
        }
        if job.method == Method::Gradients {
            let (sizes, found) = (
                [job.sizes[..job.ranks].iter().sum(), joined],
                last.weights(),
            );
            let is_one_device = |change| {
                let mut pairs = job.one_device(sizes, change).into_iter().zip(&found);
                pairs.all(|(expected, &found)| (expected - f64::from(found)).abs() < 1e-4)
            };
            assert!((0..=30).any(is_one_device), "{seed}: {job:?}");
        }
    }
}
