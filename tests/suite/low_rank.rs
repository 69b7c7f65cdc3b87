//! The `lowrank` codec against a plain PowerSGD, and what it promises of each kind of tensor.

use burn::prelude::*;
use burn_compress::{Compression, run_threads};

use crate::job::{self, Net};
use crate::sums::{assert_unused_get_zero, sums};
use crate::support::{
    Real, assert_close, fixture, for_each_float, random, sgd, small_config, tensor,
};

on_every_backend!(
    matrices_match_a_plain_power_iteration,
    zero_tiny_huge_and_deficient_gradients_stay_finite,
    unused_rows_and_columns_get_exactly_zero,
    the_version_1_factors_open,
);

fn low_rank(rank: usize) -> Compression {
    Compression::low_rank(rank).unwrap()
}

fn dot(one: &[f64], other: &[f64]) -> f64 {
    one.iter().zip(other).map(|(a, b)| a * b).sum()
}

fn orthonormal(mut vectors: Vec<Vec<f64>>) -> Vec<Vec<f64>> {
    for index in 0..vectors.len() {
        let (earlier, rest) = vectors.split_at_mut(index);
        for other in earlier {
            let overlap = dot(&rest[0], other);
            rest[0]
                .iter_mut()
                .zip(other)
                .for_each(|(a, b)| *a -= overlap * *b);
        }
        let length = dot(&rest[0], &rest[0]).sqrt();
        rest[0].iter_mut().for_each(|value| *value /= length);
    }
    vectors
}

/// PowerSGD on the sum of all ranks' matrices, with one residual for all.
struct Plain {
    residual: Vec<f64>,
    right: Vec<Vec<f64>>,
}

impl Plain {
    fn send(&mut self, sum: &[f64]) -> Vec<f64> {
        let width = self.right[0].len();
        for (number, vector) in self.right.iter_mut().enumerate() {
            let largest = vector
                .iter()
                .fold(1e-30, |most, value| value.abs().max(most));
            for (index, value) in (number * width + 1..).zip(vector) {
                let once = (index as u32).wrapping_mul(0x9e37_79b1);
                let twice = (once ^ once >> 16).wrapping_mul(0x85eb_ca6b);
                *value = *value / largest + (f64::from(twice >> 16) / 32768.0 - 1.0) / 1024.0;
            }
        }
        let matrix: Vec<f64> = sum.iter().zip(&self.residual).map(|(a, b)| a + b).collect();
        let times_right =
            |right: Vec<f64>| matrix.chunks(width).map(|row| dot(row, &right)).collect();
        let left = orthonormal(
            orthonormal(self.right.clone())
                .into_iter()
                .map(times_right)
                .collect(),
        );
        let mut sent = vec![0.0; sum.len()];
        for (left, right) in left.iter().zip(&mut self.right) {
            for (column, value) in right.iter_mut().enumerate() {
                let down: Vec<f64> = matrix[column..].iter().step_by(width).copied().collect();
                *value = dot(left, &down);
            }
            for (index, sent) in sent.iter_mut().enumerate() {
                *sent += 1.3 * left[index / width] * right[index % width];
            }
        }
        self.residual = matrix.iter().zip(&sent).map(|(a, b)| a - b).collect();
        sent
    }
}

fn matrices_match_a_plain_power_iteration(device: &Device) {
    fn run<T: Real>(device: &Device, rank: usize, shapes: &[[usize; 2]]) {
        const RANKS: usize = 3;
        let input = |index: usize, rank, step| {
            let [rows, width] = shapes[index];
            random::<T>(rows * width, (100 * index + 10 * rank + step) as u64)
        };
        let (actual, _) = sums::<T, 2>(low_rank(rank), (RANKS, 3), |rank, step| {
            let upload = |index| tensor(&input(index, rank, step), shapes[index], device);
            (0..shapes.len()).map(upload).collect()
        });
        for (index, &[rows, width]) in shapes.iter().enumerate() {
            let mut plain = Plain {
                residual: vec![0.0; rows * width],
                right: vec![vec![0.0; width]; rank],
            };
            for (step, actual) in actual.iter().enumerate() {
                let parts: Vec<_> = (0..RANKS).map(|rank| input(index, rank, step)).collect();
                let add = |place: usize| parts.iter().map(|part| part[place].wide()).sum();
                let sum: Vec<f64> = (0..rows * width).map(add).collect();
                let expected: Vec<T> = plain.send(&sum).into_iter().map(T::of).collect();
                assert_close(&actual[index], &expected, 1e3 * T::epsilon().wide());
            }
        }
    }
    // Around a vector, a band and a cube, and with ranks that fill a unit's hand or do not.
    for_each_float!(run(device, 1, &[[33, 36], [65, 23], [19, 260]]));
    run::<f32>(device, 5, &[[93, 76]]);
    run::<f32>(device, 4, &[[1030, 68]]);
    // Factors of one shape share a launch, also from matrices of other shapes.
    run::<f32>(device, 2, &[[40, 48], [48, 40], [40, 48], [61, 48]]);
}

fn zero_tiny_huge_and_deficient_gradients_stay_finite(device: &Device) {
    const DIMS: [usize; 2] = [40, 48];
    let (down, across) = (random::<f32>(40, 1), random::<f32>(48, 2));
    let rank_one: Vec<f32> = (0..40 * 48)
        .map(|at| down[at / 48] * across[at % 48])
        .collect();
    let sizes = [0.0, 1e-44, 1e-25, 1.0, 1e29];
    // The iteration must also come back to life after steps of zeros.
    let (sums, _) = sums::<f32, 2>(low_rank(2), (2, 8), |_, step| {
        let scaled = |size: f32| {
            let size = if step % 4 < 2 { 0.0 } else { size };
            let values: Vec<f32> = rank_one.iter().map(|value| value * size).collect();
            tensor(&values, DIMS, device)
        };
        sizes.map(scaled).into()
    });
    assert!(sums.concat().concat().iter().all(|value| value.is_finite()));
    assert!(
        sums.iter()
            .all(|step| step[0].iter().all(|&value| value == 0.0))
    );
    for (index, size) in sizes.into_iter().enumerate().skip(2) {
        let arrived = |at: usize| sums.iter().map(|step| step[index][at] / size).sum::<f32>() / 8.0;
        let arrived: Vec<f32> = (0..rank_one.len()).map(arrived).collect();
        let largest = rank_one
            .iter()
            .fold(0.0, |most, value| value.abs().max(most));
        assert_close(&arrived, &rank_one, 0.06 * f64::from(largest));
    }
}

fn unused_rows_and_columns_get_exactly_zero(device: &Device) {
    assert_unused_get_zero(low_rank(2), device);
}

/// The fixture is from 3 steps on 2 ranks. The expected weights are from the same run without a save.
fn the_version_1_factors_open(device: &Device) {
    let expected = std::fs::read(fixture("factors_v1_step_4.json")).unwrap();
    let expected: Vec<f32> = serde_json::from_slice(&expected).unwrap();
    let weights = run_threads(2, |worker| {
        let mut optim = sgd(&small_config("lowrank:1"), &worker);
        let (model, _) =
            optim.load_checkpoint::<_, usize>(fixture("factors_v1"), Net::lazy(device))?;
        let gradients = model.gradients(worker.rank(), 3);
        Ok(job::bits(&optim.step(0.05, model, gradients)?))
    });
    let weights: Vec<f32> = weights.unwrap()[0]
        .iter()
        .map(|&bits| f32::from_bits(bits))
        .collect();
    assert_close(&weights, &expected, 1e-4);
}

#[cfg(feature = "flex")]
mod on_a_cpu {
    use burn_compress::{AllReduce, BoxError, CompressedOptimizerConfig, Worker};
    use tempfile::TempDir;

    use super::*;
    use crate::sums::uneven;
    use crate::support::{assert_mentions, values};
    use crate::transports::{cut_at, run_clocked, run_tapped};

    /// A matrix that is compressed, a convolution, and a vector.
    fn tensors(rank: usize, step: usize) -> Vec<Tensor<4>> {
        let of = |dims: [usize; 4]| {
            let values = uneven::<f32>([1, dims.iter().product()], 10 * rank + step);
            tensor(&values, dims, &Device::flex())
        };
        vec![
            of([1, 1, 128, 256]),
            of([64, 16, 3, 3]),
            of([1, 1, 1, 2048]),
        ]
    }

    #[test]
    fn a_step_sends_the_factors_and_counts_the_whole_tensors_as_dense() {
        let second_step = |compression| {
            let stats = run_threads(4, |worker| {
                let mut all_reduce = AllReduce::mean(compression, &worker)?;
                all_reduce.start(tensors(worker.rank(), 0)).wait()?;
                let first = all_reduce.stats();
                all_reduce.start(tensors(worker.rank(), 1)).wait()?;
                let both = all_reduce.stats();
                Ok((
                    both.bytes_sent - first.bytes_sent,
                    both.dense_bytes - first.dense_bytes,
                ))
            });
            stats
                .unwrap()
                .into_iter()
                .unzip::<_, _, Vec<u64>, Vec<u64>>()
        };
        let ((sent, as_dense), (dense, _)) =
            (second_step(low_rank(2)), second_step(Compression::none()));
        // The agreement names the codec to three ranks.
        let longer_name = 3 * ("lowrank:2".len() - "none".len()) as u64;
        let dense: Vec<u64> = dense.iter().map(|bytes| bytes + longer_name).collect();
        assert_eq!(as_dense, dense);
        // Three quarters of it go to the owners, and a quarter to three others.
        let payload = 2 * 4 * (128 + 256 + 64 + 144) + 4 * 264;
        let agreements = sent.iter().sum::<u64>() - 6 * payload;
        assert!(agreements < 12 * 64, "{agreements}");
    }

    #[test]
    fn a_step_pays_five_delays() {
        for has_bulk_channel in [(|_| true) as fn(usize) -> bool, |_| false] {
            run_clocked(3, has_bulk_channel, |worker, clock| {
                let config = CompressedOptimizerConfig::new(low_rank(2)).with_bucket_size(64);
                let mut all_reduce = AllReduce::mean(config, &worker).unwrap();
                let step = || drop(all_reduce.start(tensors(worker.rank(), 0)).wait().unwrap());
                assert_eq!(clock.delays_in(step), 5);
            });
        }
    }

    /// The weights after `codecs` have each had a step, on the gradients of the first weights.
    fn train(
        worker: &Worker,
        config: &CompressedOptimizerConfig,
        codecs: &[&str],
    ) -> Result<Vec<f32>, BoxError> {
        let (mut optim, fixed) = (sgd(config, worker), Net::fixed(&Device::flex()));
        let mut model = fixed.clone();
        for (step, codec) in codecs.iter().enumerate() {
            optim.set_compression(codec.parse()?);
            let gradients = fixed.gradients(worker.rank(), step);
            model = optim.step(1.0, model, gradients)?;
        }
        assert_eq!(optim.residual_norm()?, 0.0);
        Ok(model.weights())
    }

    #[test]
    fn changing_the_codec_or_the_rank_loses_nothing() {
        let run = |codecs: &[&str]| {
            let weights = run_threads(3, |worker| train(&worker, &small_config("none"), codecs));
            weights.unwrap().swap_remove(0)
        };
        let codecs = [
            "1bit",
            "lowrank:1",
            "signs",
            "lowrank:1",
            "lowrank:9",
            "signs",
            "none",
        ];
        assert_close(&run(&codecs), &run(&["none"; 7]), 1e-4);
    }

    #[test]
    fn a_failure_in_any_of_the_five_exchanges_changes_nothing() {
        let config = small_config("lowrank:1").with_local_momentum(0.5);
        let run = |failing: usize| {
            let tap = cut_at(failing);
            run_tapped(2, tap, |worker| {
                let (mut optim, mut model) = (sgd(&config, &worker), Net::fixed(&Device::flex()));
                let mut failures = 0;
                while optim.stats().steps < 4 {
                    let gradients = model.gradients(worker.rank(), optim.stats().steps as usize);
                    model = optim.step(0.05, model, gradients).unwrap_or_else(|failed| {
                        failures += 1;
                        failed.into_model()
                    });
                }
                assert_eq!(failures, usize::from(failing < usize::MAX));
                model.weights()
            })
        };
        let unbroken = run(usize::MAX);
        for failing in 11..16 {
            assert_eq!(run(failing), unbroken, "exchange {failing}");
        }
    }

    #[test]
    fn a_checkpoint_resumes_on_other_ranks_and_at_another_rank() {
        let folder = TempDir::new().unwrap();
        for (ranks, codec, stop) in [
            (2, "lowrank:1", 2),
            (3, "lowrank:1", 3),
            (3, "signs", 4),
            (2, "lowrank:9", 5),
        ] {
            let weights = run_threads(ranks, |worker| {
                let job = (&small_config(codec), Net::fixed(&Device::flex()));
                job::train(&worker, job, Some(folder.path()), stop)
            });
            assert!(
                weights.unwrap()[0]
                    .iter()
                    .all(|&bits| f32::from_bits(bits).is_finite())
            );
            let newest = folder.path().join(format!("burn-compress-{stop:06}"));
            assert_eq!(newest.join("factors.cbor").exists(), codec == "lowrank:1");
        }
    }

    #[test]
    fn ranks_and_names_are_checked() {
        assert_eq!("lowrank".parse::<Compression>().unwrap(), low_rank(4));
        assert_eq!(low_rank(256).to_string(), "lowrank:256");
        for name in ["lowrank:0", "lowrank:257"] {
            assert_mentions(name.parse::<Compression>().unwrap_err(), &["from 1 to 256"]);
        }
        for name in ["lowrank:", "lowrank:1.5", "lowrank:-1", "lowrank4"] {
            assert_mentions(
                name.parse::<Compression>().unwrap_err(),
                &["lowrank[:RANK]"],
            );
        }
    }

    #[test]
    fn what_arrives_catches_up_with_a_steady_gradient_of_full_rank() {
        const STEPS: usize = 1200;
        let steady = |rank: usize| {
            tensor(
                &random::<f32>(24 * 20, rank as u64),
                [24, 20],
                &Device::flex(),
            )
        };
        let (sums, _) = sums::<f32, 2>(low_rank(1), (2, STEPS), |rank, _| vec![steady(rank)]);
        let mean = |at: usize| sums.iter().map(|step| step[0][at]).sum::<f32>() / STEPS as f32;
        let arrived: Vec<f32> = (0..24 * 20).map(mean).collect();
        assert_close(&arrived, &values(steady(0) + steady(1)), 0.05);
    }
}
