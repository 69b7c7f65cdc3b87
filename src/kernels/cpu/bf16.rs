//! Rounds to bf16 with a residual, and widens again.
//!
//! The loops have no branches and no carried state, so the compiler vectorises them for the
//! instruction set that `dispatch!` selects.

use fearless_simd::{Level, dispatch};

use super::range::Input;
use super::tasks::{self, TASK_LEN};
use super::vector::Real;
use crate::layout::WriteMode;

/// Rounds `scale * values + addend`, which must be finite, and leaves the error in `values`.
/// Returns two values to a word.
pub(crate) fn narrow<T: Real>(level: Level, values: &mut [T], input: Input<T>) -> Vec<u32> {
    let len = values.len();
    let mut words = vec![0u32; len.div_ceil(2)];
    let halves = bytemuck::cast_slice_mut::<u32, u16>(&mut words).chunks_mut(TASK_LEN);
    let parts = values
        .chunks_mut(TASK_LEN)
        .zip(input.addend.chunks(TASK_LEN));
    tasks::run(len, parts.zip(halves), |((values, addend), halves)| {
        dispatch!(level, _simd => narrow_part(values, input.scale, addend, halves));
    });
    words
}

#[inline(always)]
fn narrow_part<T: Real>(values: &mut [T], scale: T, addend: &[T], halves: &mut [u16]) {
    for ((value, &added), half) in values.iter_mut().zip(addend).zip(halves) {
        let sum = *value * scale + added;
        *half = round_to_bf16(sum.as_());
        *value = sum - value_of::<T>(*half);
    }
}

/// To nearest, ties to even. Not for NaN.
#[inline(always)]
pub(super) fn round_to_bf16(value: f32) -> u16 {
    let bits = value.to_bits();
    (bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16) as u16
}

pub(crate) fn widen<T: Real>(level: Level, words: &[u32], values: &mut [T], mode: WriteMode) {
    let len = values.len();
    let halves = bytemuck::cast_slice::<u32, u16>(words).chunks(TASK_LEN);
    tasks::run(
        len,
        values.chunks_mut(TASK_LEN).zip(halves),
        |(values, halves)| {
            dispatch!(level, _simd => widen_part(halves, values, mode));
        },
    );
}

#[inline(always)]
fn widen_part<T: Real>(halves: &[u16], values: &mut [T], mode: WriteMode) {
    for (value, &half) in values.iter_mut().zip(halves) {
        *value = match mode {
            WriteMode::Overwrite => value_of(half),
            WriteMode::Add => value_of::<T>(half) + *value,
        };
    }
}

#[inline(always)]
pub(super) fn value_of<T: Real>(half: u16) -> T {
    T::of(f32::from_bits(u32::from(half) << 16).into())
}
