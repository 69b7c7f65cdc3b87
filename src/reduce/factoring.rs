//! PowerSGD: one step of the power iteration on the sum of all ranks' matrices.
//!
//! Each rank multiplies its matrix by the last sum's right vectors. A sum of its own adds those
//! products, which give the left vectors. The products with those travel in the step's sum, in
//! place of the matrix. Both are linear, so what all ranks leave adds up to what the sum lacks.

use std::time::Instant;

use burn::tensor::Tensor;

use super::joined::split;
use super::{Residual, Schedule, SumPlan, Weighting, Work};
use crate::layout::{Basis, LowRank, WriteMode};
use crate::ops::flat;

/// What is sent is this many times the best fit. At 1 the residual holds old gradients for too
/// long. Below 2, what a matrix leaves is sure to be no larger than what it had.
const GAIN: f64 = 1.3;

/// Noise in the right vectors starts the iteration, and restarts one that has died of zeros. It
/// never reaches the result, so a row or a column of zeros stays that.
const NOISE: f32 = 1.0 / 1024.0;

/// Like a `Reduction`, it changes no residual before its commit.
pub(crate) struct Factoring {
    matrices: Vec<Matrix>,
    work: Work,
}

struct Matrix {
    slot: usize,
    /// The slot of its right factor.
    factor_slot: usize,
    format: LowRank,
    /// All that this rank has to send, and after `project` what it leaves.
    values: Tensor<1>,
    velocity: Option<Tensor<1>>,
    /// This rank's products, and after `project` the left vectors of all ranks.
    left: Tensor<1>,
}

impl Factoring {
    /// Takes the low-rank matrices out of `tensors`, and makes `schedule` name their factor slots instead.
    pub fn new(
        plan: &SumPlan,
        schedule: &mut Schedule,
        tensors: &mut Vec<Option<Tensor<1>>>,
        weighting: Weighting,
    ) -> Self {
        let (start, mut matrices, mut work) = (Instant::now(), Vec::new(), Work::default());
        let zeros = |len, format: LowRank| flat::zeros(len, format.precision.float(), &plan.device);
        let (mut active, mut rights) = (Vec::new(), Vec::new());
        let formats = plan.slots().iter().enumerate();
        for (slot, format) in formats.filter_map(|(index, slot)| Some((index, slot.low_rank()?))) {
            let (factor_slot, is_active) =
                (tensors.len(), std::mem::take(&mut schedule.active[slot]));
            tensors.push(None);
            schedule.active.push(is_active);
            if is_active {
                let right = plan.parked[slot].factor.clone();
                let right = right.unwrap_or_else(|| zeros(format.right_len(), format));
                rights.push((right, basis(format.width, NOISE, format)));
                active.push((slot, factor_slot, format));
            }
        }
        for ((slot, factor_slot, format), right) in active.into_iter().zip(orthonormal(rights)) {
            let (old, len) = (&plan.parked[slot], format.rows * format.width);
            let values = tensors[slot].take().unwrap_or_else(|| zeros(len, format));
            let (input, velocity) = weighting.apply(values, &old.velocity, &old.sender);
            let (left, values) = flat::multiply_rows(input.into_operands(), right, format);
            matrices.push(Matrix {
                slot,
                factor_slot,
                format,
                values,
                velocity,
                left,
            });
            if plan.slots()[slot].is_leader() {
                work.dense_payload_bytes += plan.slots()[slot].dense_bytes(plan.rank);
            }
        }
        work.encode_time = start.elapsed();
        Self { matrices, work }
    }

    /// The plan and the tensors of the sum that must come first, if there is any matrix.
    pub fn first_sum(&self, plan: &SumPlan) -> Option<(SumPlan, Vec<Option<Tensor<1>>>)> {
        self.matrices.first()?;
        let carry = |matrix: &Matrix| {
            let slot =
                plan.slots()[matrix.slot].for_factor(matrix.format.left_len(), plan.bucket_len);
            (slot, Some(matrix.left.clone()))
        };
        let (slots, tensors): (Vec<_>, _) = self.matrices.iter().map(carry).unzip();
        let (none, device) = (vec![Residual::default(); slots.len()], plan.device.clone());
        Some((
            SumPlan::new(slots, none, plan.bucket_len, plan.rank, device),
            tensors,
        ))
    }

    /// Takes the results of the first sum, and puts the right factors into `tensors`.
    pub fn project(
        &mut self,
        (sums, work): (Vec<Option<Tensor<1>>>, Work),
        tensors: &mut [Option<Tensor<1>>],
    ) {
        let start = Instant::now();
        let with_basis =
            |(sum, Matrix { format, .. }): (_, &Matrix)| (sum, basis(format.rows, 0.0, *format));
        let sums = sums.into_iter().flatten().zip(&self.matrices);
        let lefts = orthonormal(sums.map(with_basis).collect());
        let project = |(matrix, left): (Matrix, Tensor<1>)| {
            let Matrix { format, values, .. } = matrix;
            let right = flat::multiply_columns(values.clone(), left.clone(), format);
            let factors = [
                left.clone(),
                tensors[matrix.factor_slot].insert(right).clone(),
            ];
            Matrix {
                values: flat::expand(factors, -GAIN, values, format, WriteMode::Add),
                left,
                ..matrix
            }
        };
        let matrices = self.matrices.drain(..).zip(lefts);
        self.matrices = matrices.map(project).collect();
        self.work.encode_time += start.elapsed();
        self.work += work;
    }

    pub fn abandon(self) -> Work {
        self.work
    }

    /// The part of a commit that needs no result.
    pub fn move_residuals_on(self, plan: &mut SumPlan) {
        for matrix in self.matrices {
            let residual = &mut plan.parked[matrix.slot];
            residual.sender = Some(matrix.values);
            residual.velocity = matrix.velocity.or(residual.velocity.take());
        }
    }

    /// Moves the residuals on, and turns the right factors in `results` into their matrices.
    pub fn commit(mut self, plan: &mut SumPlan, results: &mut Vec<Option<Tensor<1>>>) -> Work {
        let start = Instant::now();
        for matrix in self.matrices {
            let Matrix { slot, format, .. } = matrix;
            let right = results[matrix.factor_slot]
                .take()
                .expect("its factor slot was active");
            let residual = &mut plan.parked[slot];
            let spare = residual.sender.replace(matrix.values).unwrap_or_else(|| {
                flat::scratch(format.rows * format.width, right.dtype(), &plan.device)
            });
            residual.velocity = matrix.velocity.or(residual.velocity.take());
            let factors = [matrix.left, residual.factor.insert(right).clone()];
            results[slot] = Some(flat::expand(
                factors,
                GAIN,
                spare,
                format,
                WriteMode::Overwrite,
            ));
        }
        results.truncate(plan.slots().len());
        self.work.decode_time += start.elapsed();
        self.work
    }
}

fn basis(len: usize, noise: f32, format: LowRank) -> Basis {
    Basis {
        len,
        rank: format.rank,
        noise,
        precision: format.precision,
    }
}

/// Factors of one shape share a launch, since a GPU can give each of them only one cube.
fn orthonormal(factors: Vec<(Tensor<1>, Basis)>) -> Vec<Tensor<1>> {
    let mut results = vec![None; factors.len()];
    for (first, &(_, basis)) in factors.iter().enumerate() {
        if results[first].is_some() {
            continue;
        }
        let alike = (first..factors.len()).filter(|&index| factors[index].1 == basis);
        let (indices, sets): (Vec<_>, _) =
            alike.map(|index| (index, factors[index].0.clone())).unzip();
        let turned = flat::orthonormalize(flat::joined(sets, 0), basis);
        let lens = vec![basis.set_len(); indices.len()];
        for (index, set) in indices.into_iter().zip(split(Some(turned), &lens)) {
            results[index] = set;
        }
    }
    results.into_iter().flatten().collect()
}

#[cfg(all(test, any(feature = "flex", feature = "ndarray", feature = "_cube")))]
mod tests {
    use burn::tensor::{Device, TensorData};
    use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};

    use super::*;
    use crate::layout::Precision;

    /// A matrix that is worth a high rank is too large for the suite. The default device is a GPU
    /// whenever one is built in, and 33 earlier vectors are more than one of its passes takes.
    #[test]
    fn factors_of_a_high_rank_become_orthonormal_and_keep_their_span() {
        const LEN: usize = 70;
        let mut rng = ChaCha8Rng::seed_from_u64(0);
        for rank in [9, 35] {
            let mut set: Vec<f32> = (0..rank * LEN)
                .map(|_| rng.random_range(-1.0..1.0))
                .collect();
            // The third vector is nearly the first, and the last is the second.
            (0..LEN)
                .for_each(|place| set[2 * LEN + place] = set[place] + 1e-3 * set[2 * LEN + place]);
            set.copy_within(LEN..2 * LEN, (rank - 1) * LEN);
            let tensor = Tensor::from_data(
                TensorData::new(set.clone(), [rank * LEN]),
                &Device::default(),
            );
            let basis = Basis {
                len: LEN,
                rank,
                noise: 0.0,
                precision: Precision::F32,
            };
            for turned in orthonormal(vec![(tensor, basis); 2]) {
                let turned: Vec<f32> = turned.try_into_vec_as().unwrap();
                assert_eq!(turned[(rank - 1) * LEN..], [0.0; LEN]);
                let dot = |one: &[f32], other: &[f32]| {
                    one.iter().zip(other).map(|(a, b)| a * b).sum::<f32>()
                };
                for (index, vector) in turned.chunks(LEN).enumerate().take(rank - 1) {
                    assert!(
                        (dot(vector, vector) - 1.0).abs() < 1e-5,
                        "{index} of {rank}"
                    );
                    let earlier = turned
                        .chunks(LEN)
                        .take(index)
                        .chain(set.chunks(LEN).take(index));
                    assert!(
                        earlier
                            .into_iter()
                            .all(|other| dot(vector, other).abs() < 1e-5),
                        "{index} of {rank}"
                    );
                    assert!(dot(vector, &set[index * LEN..]) > 1e-3, "{index} of {rank}");
                }
            }
        }
    }
}
