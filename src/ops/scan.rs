//! Inspects many tensors on their device, and reads back only a few words for each.

use burn::backend::Dispatch;
use burn::tensor::{Int, Tensor};

use super::CompressionOps;
use crate::Result;
use crate::layout::{Precision, scan_parts};
use crate::ops::device::download;
use crate::ops::flat::joined;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Scan {
    /// The largest magnitude, or NaN if any value is.
    pub largest: f64,
    /// The wrapping sum of the bit patterns.
    pub checksum: u64,
}

/// Scans flattened, non-empty tensors on one device.
pub(crate) fn scan(tensors: &[&Tensor<1>]) -> Result<Vec<Scan>> {
    let mut scans = vec![Scan::default(); tensors.len()];
    for precision in [Precision::F32, Precision::F64] {
        let group = tensors.iter().zip(&mut scans);
        let group: Vec<_> = group
            .filter(|(tensor, _)| tensor.dtype() == precision.float())
            .collect();
        if group.is_empty() {
            continue;
        }
        let results = group.iter().map(|&(&tensor, _)| {
            let result = Dispatch::scan_bits(tensor.clone().into_dispatch(), precision);
            Tensor::<1, Int>::from_dispatch(result)
        });
        let results = download(joined(results.collect(), 0))?;

        let size = precision.bytes();
        let mut parts = results.as_bytes().chunks_exact(2 * size);
        for (tensor, scan) in group {
            let (mut largest, mut sum) = (0, 0u64);
            for part in parts.by_ref().take(scan_parts(tensor.dims()[0])) {
                largest = precision.read_word(&part[..size]).max(largest);
                sum = precision.read_word(&part[size..]).wrapping_add(sum);
            }
            scan.largest = precision.value_of(largest);
            // Dropping the carries makes the sum independent of how a backend cuts the parts.
            scan.checksum = sum & (u64::MAX >> (64 - precision.bits()));
        }
    }
    Ok(scans)
}
