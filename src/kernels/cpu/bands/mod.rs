//! Encodes and decodes [`BandFormat`].

mod decode;
mod scaled;
mod scales;
mod signs;
mod tile;

use fearless_simd::{Level, dispatch};

pub(crate) use self::decode::decode;
use super::range::Input;
use super::tasks::{self, encoding_groups};
use super::vector::Real;
use crate::layout::{BandFormat, Columns};

/// Encodes `scale * values + addend`, leaves the error in `values` and returns the records.
pub(crate) fn encode<T: Real>(
    level: Level,
    values: &mut [T],
    input: Input<T>,
    bands: &Columns,
    format: BandFormat,
) -> Vec<u32> {
    let mut records = vec![0; format.words(bands)];
    let words = |len| format.record_words(len);
    let groups = encoding_groups(bands, words, input.addend, values, &mut records);
    tasks::run(bands.values(), groups, |(len, addend, values, records)| {
        let records = records.chunks_exact_mut(words(len));
        let group = values.chunks_exact_mut(len).zip(addend.chunks_exact(len));
        let buffer = &mut Vec::new();
        for ((band, addend), record) in group.zip(records) {
            let (inputs, outputs) = ((band, Input { addend, ..input }), (record, &mut *buffer));
            match format.bits {
                1 => {
                    dispatch!(level, simd => tile::for_each(format, inputs, outputs, #[inline(always)] |tile| signs::encode(simd, tile)))
                }
                _ => {
                    dispatch!(level, simd => tile::for_each(format, inputs, outputs, #[inline(always)] |tile| scaled::encode(simd, tile)))
                }
            }
        }
    });
    records
}
