//! Inspects many tensors on their device, and reads back only a few words for each.
//!
//! Each function takes flat, non-empty tensors on one device, and waits for that device once. A
//! missing tensor has no result.

use burn::backend::Dispatch;
use burn::tensor::{Int, Tensor, Transaction};

use crate::Result;
use crate::backends::{CompressionOps, share_memory};
use crate::compat::device::download_all;
use crate::layout::{Precision, SCAN_GROUP, ScanSum, scan_parts};

/// This factor brings any f32 to where its square is finite.
const SHRINK: f64 = 1.0 / (1u128 << 80) as f64;

#[derive(Clone, Copy, Default)]
struct Scan {
    largest: f64,
    checksum: u64,
    squares: f64,
}

/// Each tensor's largest magnitude, or NaN if any of its values is.
pub(crate) fn largest<'a>(
    tensors: impl IntoIterator<Item = &'a Option<Tensor<1>>>,
) -> Result<Vec<Option<f64>>> {
    scan(tensors, ScanSum::Nothing, |scan| scan.largest)
}

/// A checksum of each tensor's bits and their order, which is the same on every backend.
pub(crate) fn checksums(tensors: &[Option<Tensor<1>>]) -> Result<Vec<Option<u64>>> {
    scan(tensors, ScanSum::Checksum, |scan| scan.checksum)
}

/// Each tensor's checksum, and whether all its values are finite.
pub(crate) fn checksums_and_finiteness(
    tensors: &[Option<Tensor<1>>],
) -> Result<Vec<Option<(u64, bool)>>> {
    let both = |scan: Scan| (scan.checksum, scan.largest.is_finite());
    scan(tensors, ScanSum::Checksum, both)
}

/// Each tensor's L2 norm, with the same bits in every run. If a square overflows, it waits again.
pub(crate) fn norms(tensors: &[Option<Tensor<1>>]) -> Result<Vec<Option<f64>>> {
    let mut norms = scan(tensors, ScanSum::Squares, |scan| scan.squares.sqrt())?;
    for (norm, tensor) in norms.iter_mut().zip(tensors) {
        if norm.is_some_and(f64::is_infinite) {
            let small = tensor.clone().map(|tensor| tensor * SHRINK);
            *norm = scan([&small], ScanSum::Squares, |scan| {
                scan.squares.sqrt() / SHRINK
            })?[0];
        }
    }
    Ok(norms)
}

/// The L2 norm of all the tensors together.
pub(crate) fn total_norm(tensors: &[Option<Tensor<1>>]) -> Result<f64> {
    Ok(norms(tensors)?.into_iter().flatten().fold(0.0, f64::hypot))
}

/// Whether both lists have the same values in each place, or both nothing.
pub(crate) fn are_equal(first: &[Option<Tensor<1>>], second: &[Option<Tensor<1>>]) -> Result<bool> {
    Ok(gaps(first, second)?.into_iter().all(|gap| gap == 0.0))
}

/// For each place, the sum of the differences' magnitudes. It is not finite if the tensors do not fit or are not finite.
pub(crate) fn gaps(first: &[Option<Tensor<1>>], second: &[Option<Tensor<1>>]) -> Result<Vec<f64>> {
    let compare = |pair| match pair {
        (&None, &None) => (false, None),
        (Some(a), Some(b)) if share_memory([a, b]) => (false, None),
        // Only a difference's size is kept, so that those of a whole model are never in memory.
        (Some(a), Some(b)) if (a.shape(), a.dtype()) == (b.shape(), b.dtype()) => {
            (false, Some((a.clone() - b.clone()).abs().sum()))
        }
        _ => (true, None),
    };
    let (misfits, gaps): (Vec<bool>, Vec<_>) = first.iter().zip(second).map(compare).unzip();
    let size = |(misfit, gap): (bool, Option<f64>)| {
        if misfit {
            f64::INFINITY
        } else {
            gap.unwrap_or(0.0)
        }
    };
    Ok(misfits.into_iter().zip(largest(&gaps)?).map(size).collect())
}

fn scan<'a, T>(
    tensors: impl IntoIterator<Item = &'a Option<Tensor<1>>>,
    sum: ScanSum,
    pick: impl Fn(Scan) -> T,
) -> Result<Vec<Option<T>>> {
    let (mut scans, mut present) = (Vec::new(), Vec::new());
    for (index, tensor) in tensors.into_iter().enumerate() {
        scans.push(None);
        if let Some(tensor) = tensor {
            let precision = Precision::of(tensor.dtype())?;
            present.push(Member {
                index,
                tensor,
                precision,
            });
        }
    }
    if present.is_empty() {
        return Ok(scans);
    }
    present.sort_by_key(Member::kind);
    let kinds = present.chunk_by(|a, b| a.kind() == b.kind());
    let groups: Vec<&[Member]> = kinds.flat_map(|kind| kind.chunks(SCAN_GROUP)).collect();
    let results = groups.iter().map(|group| launch(group, sum));
    let results = results.fold(Transaction::default(), Transaction::register);
    let results = download_all(results)?;

    for (group, results) in groups.into_iter().zip(results) {
        let precision = group[0].precision;
        let mut parts = results.as_bytes().chunks_exact(2 * precision.bytes());
        for member in group {
            let own = parts.by_ref().take(scan_parts(member.tensor.dims()[0]));
            scans[member.index] = Some(pick(merge(own, precision)));
        }
    }
    Ok(scans)
}

struct Member<'a> {
    index: usize,
    tensor: &'a Tensor<1>,
    precision: Precision,
}

impl Member<'_> {
    /// Tensors of one kind can share a launch. One odd length would cost all their vector loads.
    fn kind(&self) -> (usize, bool) {
        let [len] = self.tensor.dims();
        (self.precision.bytes(), len.is_multiple_of(4))
    }
}

fn launch(group: &[Member], sum: ScanSum) -> Tensor<1, Int> {
    let [first, second, third, fourth] = std::array::from_fn::<_, SCAN_GROUP, _>(|place| {
        let member = group.get(place).unwrap_or(&group[0]);
        member.tensor.clone().into_dispatch()
    });
    let (count, precision) = (group.len(), group[0].precision);
    Tensor::from_dispatch(Dispatch::scan_bits(
        first, second, third, fourth, count, sum, precision,
    ))
}

/// Adds the parts' sums both as words and as floats. The caller knows which they are.
fn merge<'a>(parts: impl Iterator<Item = &'a [u8]>, precision: Precision) -> Scan {
    let (mut largest, mut checksum, mut squares) = (0, 0u64, 0.0);
    for part in parts {
        let (part_largest, part_sum) = part.split_at(precision.bytes());
        let part_sum = precision.read_word(part_sum);
        largest = precision.read_word(part_largest).max(largest);
        checksum = checksum.wrapping_add(part_sum);
        squares += precision.value_of(part_sum);
    }
    Scan {
        largest: precision.value_of(largest),
        // Dropping the carries makes the sum independent of how a backend cuts the parts.
        checksum: checksum & (u64::MAX >> (64 - precision.bits())),
        squares,
    }
}

#[cfg(all(test, any(feature = "flex", feature = "ndarray", feature = "_cube")))]
mod tests {
    use burn::tensor::{DType, Device, TensorData};

    use super::*;

    /// Below and above a vector, a cube's stride and a part, with and without vector loads.
    const LENS: [usize; 7] = [1, 15, 16, 17, 4100, 70_001, 270_000];

    /// The default device is a GPU whenever one is built in.
    fn devices_and_types() -> Vec<(Device, DType)> {
        let mut devices = vec![Device::default()];
        #[cfg(all(feature = "flex", feature = "_cube"))]
        devices.push(Device::flex());
        let pairs = (devices.drain(..))
            .flat_map(|device| [DType::F32, DType::F64].map(|dtype| (device.clone(), dtype)));
        pairs
            .filter(|(device, dtype)| device.supports_dtype(*dtype))
            .collect()
    }

    fn values(len: usize) -> Vec<f64> {
        (0..len)
            .map(|index| (index * index % 1021) as f64 / 8.0 - 60.0)
            .collect()
    }

    fn upload(values: Vec<f64>, (device, dtype): &(Device, DType)) -> Option<Tensor<1>> {
        let len = values.len();
        Some(Tensor::from_data(
            TensorData::new(values, [len]),
            (device, *dtype),
        ))
    }

    fn plain_checksum(values: &[f64], dtype: DType) -> u64 {
        let bits = 8 * dtype.size() as u32;
        let (mask, fold) = (u64::MAX >> (64 - bits), |word: u64| {
            word ^ (word >> (bits / 2))
        });
        let hash = |(index, &value): (u64, &f64)| {
            let word = match dtype {
                DType::F32 => (value as f32).to_bits().into(),
                _ => value.to_bits(),
            };
            let word = word.wrapping_add(index * 0x9e37_79b1) & mask;
            let word = fold(word).wrapping_mul(0x85eb_ca6b) & mask;
            fold(fold(word).wrapping_mul(0xc2b2_ae35) & mask)
        };
        (0..).zip(values).map(hash).fold(0, u64::wrapping_add) & mask
    }

    #[test]
    fn checksums_and_norms_match_plain_loops() {
        for place in devices_and_types() {
            let tensors = LENS.map(|len| upload(values(len), &place));
            let found = checksums(&tensors)
                .unwrap()
                .into_iter()
                .zip(norms(&tensors).unwrap());
            for (len, (checksum, norm)) in LENS.into_iter().zip(found) {
                let values = values(len);
                let expected = values.iter().map(|value| value * value).sum::<f64>().sqrt();
                assert_eq!(
                    checksum,
                    Some(plain_checksum(&values, place.1)),
                    "{len}, {place:?}"
                );
                assert!(
                    (norm.unwrap() / expected - 1.0).abs() < 1e-5,
                    "{len}, {place:?}"
                );
            }
        }
    }

    /// A sum of the bits misses all of these, and one weighted by the index misses the last two.
    #[test]
    fn a_checksum_tells_apart_tensors_that_have_the_same_values() {
        let marks: [&[(usize, f64)]; 6] = [
            &[(0, 1.0), (1, 2.0)],
            &[(1, 1.0), (0, 2.0)],
            &[(1, 1.0), (4, 1.0)],
            &[(2, 1.0), (3, 1.0)],
            &[(1, -1.0), (4, -1.0)],
            &[(1, 1.0), (40_004, 1.0)],
        ];
        for place in devices_and_types() {
            let tensors = marks.map(|marks| {
                let mut values = vec![0.0; 40_008];
                marks
                    .iter()
                    .for_each(|&(index, value)| values[index] = value);
                upload(values, &place)
            });
            let distinct = std::collections::BTreeSet::from_iter(checksums(&tensors).unwrap());
            assert_eq!(distinct.len(), marks.len(), "{place:?}");
        }
    }

    #[test]
    fn a_norm_outlives_the_overflow_of_its_squares() {
        let tensors = [upload(vec![3e30, -4e30], &(Device::default(), DType::F32))];
        assert!((total_norm(&tensors).unwrap() / 5e30 - 1.0).abs() < 1e-6);
    }
}
