//! Gradients that leave during the backward pass: always the bits of a plain step.

use burn::module::{Param, ParamId};
use burn::optim::{GradientsAccumulator, GradientsParams};
use burn::prelude::*;
use burn_compress::{CompressedOptimizerConfig, Residuals, Result, Worker};

use crate::cluster::Cluster;
use crate::job::bits;
use crate::support::{adam, random, small_config, tensor};

const WIDTH: usize = 12;
const STEPS: usize = 6;

#[derive(Module, Debug)]
pub struct Stack {
    layers: Vec<Param<Tensor<2>>>,
}

impl Stack {
    pub fn new(device: &Device) -> Self {
        let layer = |seed| {
            let values = random::<f32>(WIDTH * WIDTH, seed);
            let weight = tensor(&values, [WIDTH; 2], &device.clone().autodiff());
            Param::initialized(ParamId::new(), weight.require_grad())
        };
        Self {
            layers: (0..4).map(layer).collect(),
        }
    }

    /// Through these layers in turn. With `poison`, the gradient of the first is NaN and no other.
    pub fn loss(&self, route: &[usize], seed: usize, poison: bool) -> Tensor<1> {
        let values = random::<f32>(2 * WIDTH, seed as u64);
        let mut features = tensor(&values, [2, WIDTH], &self.layers[0].device());
        for (place, &layer) in route.iter().enumerate() {
            // As Burn's `Linear` does for a batch of sequences, or for a plain batch.
            features = match (self.layers[layer].val(), layer % 2) {
                (weight, 0) => features
                    .unsqueeze::<3>()
                    .matmul(weight.unsqueeze())
                    .squeeze_dim(0),
                (weight, _) => features.matmul(weight),
            };
            if poison && place == 0 {
                features = features.clone() + (features * 0.0).sqrt();
            }
            features = features.tanh();
        }
        features.square().mean()
    }
}

/// What one rank does in one step.
#[derive(Clone, Copy)]
struct Turn {
    route: &'static [usize],
    micro_batches: usize,
    samples: Option<usize>,
    poison: bool,
    negates: bool,
    /// It calls `backward` for every micro-batch.
    is_eager: bool,
}

const USUAL: Turn = Turn {
    route: &[0, 1, 2, 3],
    micro_batches: 1,
    samples: None,
    poison: false,
    negates: false,
    is_eager: false,
};

type Script = fn(usize, usize) -> Turn;

/// Each step's weights and residuals.
type History = Vec<(Vec<u32>, Residuals)>;

/// It also returns how many steps overlapped.
fn train(
    worker: &Worker,
    (config, device): (&CompressedOptimizerConfig, &Device),
    (script, steps): (Script, usize),
    overlaps: bool,
) -> Result<(History, u64)> {
    let (mut optim, mut model, mut history) =
        (adam(config, worker), Stack::new(device), Vec::new());
    for step in 0..steps {
        let (turn, mut grads) = (script(worker.rank(), step), GradientsParams::new());
        for batch in 1..=turn.micro_batches {
            let loss = model.loss(
                turn.route,
                100 * step + 10 * batch + worker.rank(),
                turn.poison,
            );
            if overlaps && (batch == turn.micro_batches || turn.is_eager) {
                grads = optim.backward_onto(grads, loss, &model, turn.samples)?;
                continue;
            }
            let mut sum = GradientsAccumulator::new();
            sum.accumulate(&model, grads);
            sum.accumulate(&model, GradientsParams::from_grads(loss.backward(), &model));
            grads = sum.grads();
        }
        if turn.negates {
            let id = model.layers[3].id;
            let gradient = grads.remove::<2>(id).unwrap();
            grads.register(id, -gradient);
        }
        // Loops log their loss here, whether or not this rank had a batch.
        worker.mean([0.0], 1)?;
        model = match turn.samples {
            Some(samples) => optim.step_weighted(0.01, model, grads, samples)?,
            None => optim.step(0.01, model, grads)?,
        };
        history.push((bits(&model), optim.residuals()?));
    }
    Ok((history, optim.stats().overlapped_steps))
}

/// Each matrix is a wave of its own.
pub fn in_waves(codec: &str) -> CompressedOptimizerConfig {
    small_config(codec).with_bucket_size(64)
}

/// How many steps overlapped.
#[track_caller]
fn compare(
    hosts: &[usize],
    setup: (&CompressedOptimizerConfig, &Device),
    script: (Script, usize),
) -> u64 {
    let run = |overlaps| {
        Cluster::of(hosts).run(|worker, _| train(&worker, setup, script, overlaps).unwrap())
    };
    let (plain, overlapped) = (run(false), run(true));
    for (plain, own) in plain.iter().zip(&overlapped) {
        assert!(plain.0 == own.0, "{:?}", setup.0);
        assert_eq!(own.1, overlapped[0].1);
    }
    overlapped[0].1
}

fn overlap_changes_no_bit(device: &Device) {
    for config in [in_waves("4bit"), in_waves("1bit").with_two_level(true)] {
        assert_eq!(compare(&[0, 0, 1], (&config, device), (|_, _| USUAL, 4)), 3);
    }
}

on_every_backend!(overlap_changes_no_bit);

#[cfg(feature = "flex")]
mod on_flex {
    use burn_compress::Method;

    use super::*;
    use crate::cluster::Death;
    use crate::support::{CODECS, assert_mentions};

    fn overlapped(script: Script, steps: usize) -> u64 {
        compare(
            &[0; 3],
            (&in_waves("1bit"), &Device::flex()),
            (script, steps),
        )
    }

    #[test]
    fn every_codec_overlaps_once_the_graph_is_known() {
        let mut configs = Vec::from(CODECS.map(in_waves));
        configs.extend([
            in_waves("signs").with_dense_warmup(3),
            in_waves("topk:0.03")
                .with_density_warmup(5)
                .with_local_momentum(0.5),
            in_waves("2bit")
                .with_residual_decay(0.1)
                .with_two_level(true),
            // Several parts to a matrix, and all matrices in one bucket.
            small_config("1bit").with_bucket_size(32),
            small_config("1bit"),
        ]);
        for config in &configs {
            let steps = compare(&[0, 1, 0], (config, &Device::flex()), (|_, _| USUAL, STEPS));
            assert_eq!(steps, STEPS as u64 - 1, "{config:?}");
        }
        let low_rank = in_waves("lowrank:1");
        assert_eq!(
            compare(&[0; 2], (&low_rank, &Device::flex()), (|_, _| USUAL, 4)),
            0
        );
    }

    #[test]
    fn shared_weights_micro_batches_and_sample_counts_overlap() {
        let scripts: [Script; 4] = [
            |_, _| Turn {
                route: &[3, 0, 1, 3, 2, 3],
                ..USUAL
            },
            |rank, _| Turn {
                micro_batches: 1 + rank,
                ..USUAL
            },
            |rank, step| Turn {
                samples: Some(1 + rank * step),
                ..USUAL
            },
            // The ranks' gradients come in other orders, and some on one rank only.
            |rank, _| Turn {
                route: [&[0, 1][..], &[2, 1, 0], &[1]][rank],
                ..USUAL
            },
        ];
        for script in scripts {
            assert_eq!(overlapped(script, STEPS), STEPS as u64 - 1);
        }
    }

    #[test]
    fn a_surprise_in_one_step_costs_its_overlap_and_that_of_the_next() {
        let scripts: [Script; 5] = [
            |rank, step| Turn {
                poison: (rank, step) == (1, 3),
                ..USUAL
            },
            |rank, step| Turn {
                negates: (rank, step) == (2, 3),
                ..USUAL
            },
            |rank, step| Turn {
                route: if (rank, step) == (0, 3) {
                    &[3, 0, 1, 2, 3]
                } else {
                    USUAL.route
                },
                ..USUAL
            },
            |_, step| Turn {
                route: if step == 3 { &[1, 2, 3] } else { USUAL.route },
                ..USUAL
            },
            |rank, step| {
                let count = usize::from((rank, step) != (1, 3));
                Turn {
                    micro_batches: count,
                    samples: Some(count),
                    ..USUAL
                }
            },
        ];
        let counts = scripts.map(|script| overlapped(script, 9));
        // With a rank that has no batch, nothing is sent early, and nothing needs a new study.
        assert_eq!(counts, [6, 6, 6, 6, 7]);
    }

    #[test]
    fn ranks_that_call_backward_unequally_often_still_agree() {
        let scripts: [Script; 2] = [
            |rank, _| Turn {
                micro_batches: if rank == 0 { 3 } else { 1 },
                is_eager: true,
                ..USUAL
            },
            |rank, step| Turn {
                micro_batches: 1 + (rank + 1) * step % 4,
                is_eager: true,
                ..USUAL
            },
        ];
        for script in scripts {
            assert!(overlapped(script, 12) < 12);
        }
    }

    #[test]
    fn a_graph_that_changes_in_every_step_comes_to_overlap() {
        let script: Script = |_, step| Turn {
            route: &[0, 2, 1, 1, 1][..3 + step % 3],
            ..USUAL
        };
        let counts = [overlapped(script, 30), overlapped(script, 40)];
        assert_eq!(counts[1] - counts[0], 10);
    }

    #[test]
    fn a_loop_that_always_changes_the_gradients_soon_stops_sending_them_twice() {
        let script: Script = |_, _| Turn {
            negates: true,
            ..USUAL
        };
        let (config, device) = (in_waves("none"), Device::flex());
        let bytes = |overlaps| {
            Cluster::of(&[0, 1]).run(|worker, node| {
                train(&worker, (&config, &device), (script, 60), overlaps).unwrap();
                node.bytes_to_other_hosts() as f64
            })[0]
        };
        assert!(bytes(true) < 1.12 * bytes(false));
    }

    #[test]
    fn a_rank_that_dies_late_leaves_weights_and_residuals_untouched() {
        for after in 0.. {
            let deaths = vec![Death {
                rank: 1,
                after,
                unreached: Some(0),
            }];
            let cluster = Cluster {
                deaths,
                ..Cluster::of(&[0; 2])
            };
            let has_failed = cluster.run(|worker, node| {
                let (mut optim, mut model) = (
                    adam(&in_waves("1bit"), &worker),
                    Stack::new(&Device::flex()),
                );
                for step in 0..4 {
                    let before = (bits(&model), optim.residuals().unwrap());
                    node.arm_if(step == 3);
                    let grads =
                        optim.backward(model.loss(USUAL.route, step + node.id, false), &model);
                    model = match optim.step(0.01, model, grads.unwrap()) {
                        Ok(model) => model,
                        Err(failed) => {
                            assert!(
                                (bits(&failed.into_model()), optim.residuals().unwrap()) == before
                            );
                            return true;
                        }
                    };
                }
                assert_eq!(optim.stats().overlapped_steps, 3);
                false
            });
            if has_failed == [false; 2] {
                return assert!(after > 8, "a step has only {after} exchanges");
            }
        }
    }

    #[test]
    fn methods_that_cannot_overlap_say_so() {
        Cluster::of(&[0]).run(|worker, _| {
            let model = Stack::new(&Device::flex());
            for (config, cause) in [
                (in_waves("1bit").with_delay(true), "delay"),
                (in_waves("1bit").with_method(Method::Updates), "not updates"),
            ] {
                let result =
                    adam(&config, &worker).backward(model.loss(USUAL.route, 0, false), &model);
                assert_mentions(result.unwrap_err(), &[cause]);
            }
        });
    }
}
