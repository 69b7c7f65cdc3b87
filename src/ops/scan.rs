//! Inspects many tensors on their device, and reads back only a few words for each.

use burn::backend::Dispatch;
use burn::tensor::{Int, Tensor, Transaction};

use super::CompressionOps;
use crate::Result;
use crate::backends::share_memory;
use crate::layout::{Precision, SCAN_GROUP, scan_parts};
use crate::ops::device::download_all;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Scan {
    /// The largest magnitude, or NaN if any value is.
    pub largest: f64,
    /// The wrapping sum of the bit patterns.
    pub checksum: u64,
}

/// Scans flat, non-empty tensors on one device, with one wait. A missing tensor has no scan.
pub(crate) fn scan<'a>(
    tensors: impl IntoIterator<Item = &'a Option<Tensor<1>>>,
) -> Result<Vec<Option<Scan>>> {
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
    let results = groups.iter().map(|group| launch(group));
    let results = results.fold(Transaction::default(), Transaction::register);
    let results = download_all(results)?;

    for (group, results) in groups.into_iter().zip(results) {
        let precision = group[0].precision;
        let mut parts = results.as_bytes().chunks_exact(2 * precision.bytes());
        for member in group {
            let own = parts.by_ref().take(scan_parts(member.tensor.dims()[0]));
            scans[member.index] = Some(merge(own, precision));
        }
    }
    Ok(scans)
}

/// Like [`scan`], with a checksum that also depends on the order of the values, unless there are very
/// many. Small counts of different things can have the same sum.
pub(crate) fn scan_in_order(tensors: &[Option<Tensor<1>>]) -> Result<Vec<Option<Scan>>> {
    const MOST_TO_READ: usize = 1 << 18;
    let mut scans = scan(tensors)?;
    let pairs = scans.iter_mut().flatten().zip(tensors.iter().flatten());
    let (small_scans, small): (Vec<_>, Vec<_>) = pairs
        .filter(|(_, tensor)| tensor.dims()[0] <= MOST_TO_READ)
        .unzip();
    if !small.is_empty() {
        let all = small
            .into_iter()
            .cloned()
            .fold(Transaction::default(), Transaction::register);
        for (scan, data) in small_scans.into_iter().zip(download_all(all)?) {
            scan.checksum = crc32fast::hash(data.as_bytes()).into();
        }
    }
    Ok(scans)
}

/// Whether both lists have the same values in each place, or both nothing. NaN may count as unequal.
pub(crate) fn are_equal(first: &[Option<Tensor<1>>], second: &[Option<Tensor<1>>]) -> Result<bool> {
    let mut gaps = Vec::new();
    for pair in first.iter().zip(second) {
        match pair {
            (None, None) => {}
            (Some(a), Some(b)) if share_memory([a, b]) => {}
            // Only its size is kept, so that the gaps of a whole model are never in memory.
            (Some(a), Some(b)) if (a.shape(), a.dtype()) == (b.shape(), b.dtype()) => {
                gaps.push(Some((a.clone() - b.clone()).abs().sum()));
            }
            _ => return Ok(false),
        }
    }
    Ok(scan(&gaps)?
        .into_iter()
        .flatten()
        .all(|gap| gap.largest == 0.0))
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

fn launch(group: &[Member]) -> Tensor<1, Int> {
    let [first, second, third, fourth] = std::array::from_fn::<_, SCAN_GROUP, _>(|place| {
        let member = group.get(place).unwrap_or(&group[0]);
        member.tensor.clone().into_dispatch()
    });
    let (count, precision) = (group.len(), group[0].precision);
    Tensor::from_dispatch(Dispatch::scan_bits(
        first, second, third, fourth, count, precision,
    ))
}

fn merge<'a>(parts: impl Iterator<Item = &'a [u8]>, precision: Precision) -> Scan {
    let (mut largest, mut sum) = (0, 0u64);
    for part in parts {
        let (part_largest, part_sum) = part.split_at(precision.bytes());
        largest = precision.read_word(part_largest).max(largest);
        sum = precision.read_word(part_sum).wrapping_add(sum);
    }
    Scan {
        largest: precision.value_of(largest),
        // Dropping the carries makes the sum independent of how a backend cuts the parts.
        checksum: sum & (u64::MAX >> (64 - precision.bits())),
    }
}
