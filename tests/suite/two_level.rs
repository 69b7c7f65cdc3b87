//! Two levels: a host acts as one rank that has the exact sum of its ranks' gradients.

use burn::optim::GradientsParams;
use burn::prelude::*;
use burn_compress::{CompressedOptimizerConfig, Worker};

use crate::cluster::Cluster;
use crate::support::{Bag, random, sgd, small_config};

const LENS: [usize; 6] = [3, 40, 700, 33, 150, 90];

/// The mean gradients of the ranks in `ids`. They are multiples of 1/256, so sums of them are exact.
fn mean_of(ids: &[usize], step: usize, model: &Bag) -> GradientsParams {
    let mean = |(index, param): (usize, &burn::module::Param<Tensor<1>>)| {
        let [len] = param.dims();
        let own = |id: usize| random::<f32>(len, (1000 * step + 10 * id + index) as u64);
        let all: Vec<_> = ids.iter().map(|&id| own(id)).collect();
        let sum = |at: usize| {
            all.iter()
                .map(|own| (own[at] * 256.0).round() / 256.0)
                .sum::<f32>()
        };
        Some((0..len).map(|at| sum(at) / ids.len() as f32).collect())
    };
    model.gradients(&Vec::from_iter(model.tensors.iter().enumerate().map(mean)))
}

/// This worker stands for the ranks in `ids`.
fn train(
    worker: &Worker,
    config: &CompressedOptimizerConfig,
    ids: &[usize],
    mut model: Bag,
) -> Vec<Vec<f32>> {
    let mut optim = sgd(config, worker);
    for step in 0..3 {
        let gradients = mean_of(ids, step, &model);
        model = optim
            .step_weighted(1.0, model, gradients, ids.len())
            .unwrap();
    }
    optim.flush(1.0, model).unwrap().weights()
}

#[track_caller]
fn assert_acts_as_one_rank_per_host(
    hosts: &[usize],
    config: &CompressedOptimizerConfig,
    device: &Device,
) {
    let count = hosts.iter().max().unwrap() + 1;
    let expected = Cluster::of(&Vec::from_iter(0..count)).run(|worker, node| {
        let ids = Vec::from_iter((0..hosts.len()).filter(|&id| hosts[id] == node.id));
        train(&worker, config, &ids, Bag::new(&LENS, device))
    });
    let config = config.clone().with_two_level(true);
    let run =
        |worker: Worker, _| train(&worker, &config, &[worker.rank()], Bag::new(&LENS, device));
    let actual = Cluster::of(hosts).run(run);
    assert!(actual.iter().all(|own| *own == actual[0]));
    let tolerance = if crate::support::is_exact(device) {
        0.0
    } else {
        1e-5
    };
    crate::support::assert_close(&actual[0].concat(), &expected[0].concat(), tolerance);
}

fn a_host_acts_as_one_rank(device: &Device) {
    assert_acts_as_one_rank_per_host(&[0, 1, 0, 2], &small_config("4bit"), device);
}

on_every_backend!(a_host_acts_as_one_rank);

#[cfg(feature = "flex")]
mod on_flex {
    use burn_compress::{AllReduce, Compression};
    use tempfile::TempDir;

    use super::*;
    use crate::job::{self, Net, STEPS};
    use crate::support::{CODECS, assert_close, assert_mentions, values};

    #[test]
    fn so_it_does_under_every_codec_with_any_ranks_to_a_host() {
        let mut configs = Vec::from(CODECS.map(small_config));
        configs.extend([
            small_config("1bit").with_bucket_size(32),
            small_config("topk:0.1").with_local_momentum(0.5),
            small_config("2bit")
                .with_residual_decay(0.5)
                .with_delay(true),
        ]);
        for config in &configs {
            for hosts in [&[0, 0, 1, 1][..], &[0, 1, 2, 1, 0, 0, 3, 0], &[0; 4]] {
                assert_acts_as_one_rank_per_host(hosts, config, &Device::flex());
            }
        }
    }

    #[test]
    fn every_mode_keeps_replicas_equal_and_resumes_to_the_same_bits() {
        for config in job::every_mode() {
            let (config, folder) = (config.with_two_level(true), TempDir::new().unwrap());
            let run = |folder, stop| {
                Cluster::of(&[0, 0, 1]).run(|worker, _| {
                    job::train(
                        &worker,
                        (&config, Net::fixed(&Device::flex())),
                        folder,
                        stop,
                    )
                    .unwrap()
                })
            };
            let unbroken = run(None, STEPS);
            let flushed = |bits: &Vec<u32>| bits[bits.len() / 2..].to_vec();
            assert!(
                unbroken
                    .iter()
                    .all(|own| flushed(own) == flushed(&unbroken[0])),
                "{config:?}"
            );
            run(Some(folder.path()), 3);
            assert!(run(Some(folder.path()), STEPS) == unbroken, "{config:?}");
        }
    }

    #[test]
    fn residuals_are_delivered_after_a_change_of_levels_or_hosts() {
        for (before, after) in [
            (&[0, 1, 2, 3], &[0, 0, 1, 1]),
            (&[0, 0, 1, 1], &[0, 1, 1, 1]),
            (&[0, 0, 0, 1], &[0, 1, 2, 3]),
        ] {
            let (folder, device) = (TempDir::new().unwrap(), Device::flex());
            let run = |hosts: &[usize], codec, has_gradients: bool| {
                let config = small_config(codec).with_two_level(true);
                Cluster::of(hosts).run(|worker, node| {
                    let mut optim = sgd(&config, &worker);
                    let (model, _) = optim
                        .load_checkpoint::<_, ()>(&folder, Bag::new(&LENS, &device))
                        .unwrap();
                    let gradients = match has_gradients {
                        true => mean_of(&[node.id], 0, &model),
                        false => model.gradients(&LENS.map(|len| Some(vec![0f32; len]))),
                    };
                    let model = optim.step(1.0, model, gradients).unwrap();
                    optim.save_checkpoint(&folder, &model, &()).unwrap();
                    model.weights().concat()
                })
            };
            run(before, "1bit", true);
            let model = Bag::new(&LENS, &device);
            let mean = model.read::<f32>(&mean_of(&[0, 1, 2, 3], 0, &model));
            let expected =
                Vec::from_iter(mean.into_iter().flatten().flatten().map(|mean| 1.0 - mean));
            assert_close(&run(after, "none", false)[0], &expected, 1e-5);
        }
    }

    #[test]
    fn four_ranks_to_a_host_send_as_much_as_one_and_share_it_out() {
        let bytes = |hosts: &[usize], two_level| {
            let config =
                CompressedOptimizerConfig::new(Compression::one_bit()).with_two_level(two_level);
            Cluster::of(hosts).run(|worker, node| {
                let (mut optim, model) = (
                    sgd(&config, &worker),
                    Bag::new(&[30_000; 8], &Device::flex()),
                );
                let mut step = || {
                    optim
                        .reduce(&model, model.random_gradients(node.id, 0))
                        .unwrap();
                    node.bytes_to_other_hosts() as f64
                };
                let first = step();
                step() - first
            })
        };
        let (hosts, sum) = ([0, 0, 0, 0, 1, 1, 1, 1], |each: &[f64]| {
            each.iter().sum::<f64>()
        });
        let (each, single) = (bytes(&hosts, true), sum(&bytes(&[0, 1], false)));
        assert!(sum(&each) < 1.025 * single && sum(&bytes(&hosts, false)) > 3.9 * single);
        assert!(each.iter().all(|&own| own > 0.9 * single / 8.0), "{each:?}");
    }

    #[test]
    fn plain_tensors_take_two_levels_and_auto_does_not() {
        Cluster::of(&[0, 0, 1]).run(|worker, node| {
            let mut sum =
                AllReduce::sum(small_config("none").with_two_level(true), &worker).unwrap();
            let own = Tensor::<1>::full([50], node.id as f32, &Device::flex());
            assert_eq!(
                values::<f32, 1>(sum.start(vec![own]).wait().unwrap().remove(0)),
                [3.0; 50]
            );

            let auto = small_config("auto").with_two_level(true);
            let refused = auto.init(burn::optim::SgdConfig::new().init(), &worker);
            assert_mentions(refused.unwrap_err(), &["auto", "two_level"]);
        });
    }
}

#[test]
#[cfg(feature = "flex")]
fn a_timeout_names_the_silent_rank_and_not_one_that_waits_for_it() {
    use burn_compress::{Communicator, ThreadCommunicator};
    use bytes::Bytes;

    // Rank 0 waits only for rank 1, which waits only for rank 2, as a leader and its host's other rank do.
    let mut ends = ThreadCommunicator::group(3).unwrap();
    let [mut first, mut second] = [0, 1].map(|rank| ends[rank].bulk_channel().unwrap());
    let to = |rank: usize| Vec::from_iter((0..3).map(|other| (other == rank).then(Bytes::new)));
    first.send_to_some(to(1)).unwrap();
    second.send_to_some(to(2)).unwrap();
    let patience = std::time::Duration::from_millis(20);
    for error in [first.receive(patience), second.receive(patience)].map(Result::unwrap_err) {
        assert!(
            error.to_string().starts_with("no message from ranks [2]"),
            "{error}"
        );
    }
}
