//! Encodes and decodes [`BandFormat`].
//!
//! An encoder takes two passes over a *strip* of a band's tiles, and the second finds it in the cache.
//! Both follow the rows, as the memory does. The loops over a row have no branches and no carried
//! state, so the compiler vectorises them.

mod decode;
mod scaled;
mod signs;
mod strip;

use fearless_simd::{Level, dispatch};

pub(crate) use self::decode::decode;
use self::strip::Strip;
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
        for ((band, addend), record) in group.zip(records) {
            let input = Input { addend, ..input };
            for strip in Strip::all(format, len) {
                match format.bits {
                    1 => dispatch!(level, simd => signs::encode(simd, &strip, band, input, record)),
                    _ => {
                        dispatch!(level, simd => scaled::encode(simd, &strip, band, input, record))
                    }
                }
            }
        }
    });
    records
}
