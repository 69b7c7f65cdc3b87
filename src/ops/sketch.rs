//! Sketches many tensors on their device, and waits for that device once.

use burn::backend::Dispatch;
use burn::tensor::{Tensor, Transaction};

use super::flat;
use crate::Result;
use crate::backends::CompressionOps;
use crate::compat::device::download_all;
use crate::layout::{Precision, SKETCH_LEN};

/// Keeps apart the signs of two tensors. It is odd, and far from any tensor's length.
const SEED_FACTOR: u32 = 0x632b_e5ab;

/// Some values' exact norm, and their buckets.
#[derive(Clone)]
pub(crate) struct Sketch {
    pub norm: f64,
    pub buckets: Vec<f64>,
}

impl Sketch {
    pub fn zero() -> Self {
        Self {
            norm: 0.0,
            buckets: vec![0.0; SKETCH_LEN],
        }
    }

    /// The sketch of both sets of values together.
    pub fn joined(mut self, other: &Self) -> Self {
        self.norm = self.norm.hypot(other.norm);
        for (bucket, other) in self.buckets.iter_mut().zip(&other.buckets) {
            *bucket += other;
        }
        self
    }
}

/// The sketch of each tensor that is there, given its `largest` magnitude. A tensor's signs follow
/// from its place in the list, and are the same on every backend.
pub(crate) fn sketches(
    tensors: &[Option<Tensor<1>>],
    largest: &[Option<f64>],
) -> Result<Vec<Option<Sketch>>> {
    let (mut all, mut sizes) = (Transaction::default(), Vec::new());
    for (index, (tensor, largest)) in tensors.iter().zip(largest).enumerate() {
        let Some((tensor, largest)) = tensor.clone().zip(*largest) else {
            continue;
        };
        // In this unit no square overflows, and the unit's inverse is a normal f32.
        let (size, precision) = (largest.clamp(1e-30, 1e30), Precision::of(tensor.dtype())?);
        let seed = (index as u32).wrapping_mul(SEED_FACTOR);
        let parts = Dispatch::sketch(tensor.into_dispatch(), 1.0 / size, seed, precision);
        all = all.register(flat::add_rows(
            Tensor::from_dispatch(parts),
            2 * SKETCH_LEN,
            precision,
        ));
        sizes.push((index, size));
    }
    let mut sketches = vec![None; tensors.len()];
    if sizes.is_empty() {
        return Ok(sketches);
    }
    for ((index, size), sums) in sizes.into_iter().zip(download_all(all)?) {
        let mut sums = sums.iter::<f64>();
        let buckets = sums
            .by_ref()
            .take(SKETCH_LEN)
            .map(|sum| sum * size)
            .collect();
        let norm = sums.sum::<f64>().sqrt() * size;
        sketches[index] = Some(Sketch { norm, buckets });
    }
    Ok(sketches)
}

#[cfg(all(test, any(feature = "flex", feature = "ndarray", feature = "_cube")))]
mod tests {
    use burn::tensor::{DType, Device, TensorData};

    use super::*;
    use crate::layout::SIGN_MIXERS;

    fn sketch_of(values: &[f64], place: usize, dtype: DType) -> Sketch {
        let (data, mut tensors) = (
            TensorData::new(values.to_vec(), [values.len()]),
            vec![None; place],
        );
        tensors.push(Some(Tensor::from_data(data, (&Device::default(), dtype))));
        let largest = values
            .iter()
            .fold(0.0, |largest, value| value.abs().max(largest));
        sketches(&tensors, &vec![Some(largest); place + 1])
            .unwrap()
            .remove(place)
            .unwrap()
    }

    #[test]
    fn a_sketch_matches_a_plain_loop() {
        let dtypes = [DType::F32, DType::F64].into_iter();
        for dtype in dtypes.filter(|&dtype| Device::default().supports_dtype(dtype)) {
            for (len, size) in [
                (1, 1.0),
                (255, 1e-20),
                (257, 1e25),
                (70_001, 1.0),
                (270_000, 1.0),
            ] {
                let values = Vec::from_iter(
                    (0..len as u64).map(|index| size * ((index * index % 1021) as f64 - 400.0)),
                );
                let mut expected = [0.0; SKETCH_LEN];
                for (index, value) in values.iter().enumerate() {
                    let start = (index as u32)
                        .wrapping_add(SEED_FACTOR.wrapping_mul(3))
                        .wrapping_mul(SIGN_MIXERS[0]);
                    let mix = |hash: u32, mixer: &u32| (hash ^ hash >> 16).wrapping_mul(*mixer);
                    let is_negative = SIGN_MIXERS[1..].iter().fold(start, mix) >= 1 << 31;
                    expected[index % SKETCH_LEN] += if is_negative { -value } else { *value };
                }
                let (found, norm) = (
                    sketch_of(&values, 3, dtype),
                    values.iter().copied().fold(0.0, f64::hypot),
                );
                assert!((found.norm / norm - 1.0).abs() < 1e-5, "{len}");
                for (found, expected) in found.buckets.iter().zip(expected) {
                    assert!((found - expected).abs() < 1e-5 * norm, "{len}");
                }
            }
        }
    }

    /// Regular values would show signs that are not random enough.
    #[test]
    fn the_norm_of_the_buckets_has_the_stated_error() {
        let patterns: [fn(usize) -> f64; 3] = [
            |_| 1.0,
            |index| (index / 256 % 2) as f64 - 0.5,
            |index| (index % 64) as f64 * (index / 64 % 7) as f64,
        ];
        for pattern in patterns {
            let values = Vec::from_iter((0..8192).map(pattern));
            let error = |place| {
                let Sketch { norm, buckets } = sketch_of(&values, place, DType::F32);
                (buckets.into_iter().fold(0.0, f64::hypot) / norm - 1.0).powi(2)
            };
            let error = ((0..40).map(error).sum::<f64>() / 40.0).sqrt();
            assert!(error < 0.065, "{error}");
        }
    }
}
