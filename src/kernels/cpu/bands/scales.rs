//! The codes of the rows' scales and the columns' factors.

use crate::kernels::cpu::bf16::round_to_bf16;
use crate::kernels::cpu::vector::Real;
use crate::layout::BandFormat;

#[inline(always)]
pub(super) fn code_of_factor(factor: f32) -> u8 {
    let half_step = 1 << (BandFormat::FACTOR_SHIFT - 1);
    let top = factor.to_bits().wrapping_add(half_step) >> BandFormat::FACTOR_SHIFT;
    top.saturating_sub(BandFormat::FACTOR_BIAS).min(0xff) as u8
}

#[inline(always)]
pub(super) fn factor_of<T: Real>(code: u8) -> T {
    let bits = (u32::from(code) + BandFormat::FACTOR_BIAS) << BandFormat::FACTOR_SHIFT;
    T::of(f32::from_bits(if code == 0 { 0 } else { bits }).into())
}

#[inline(always)]
pub(super) fn code_of_scale(scale: f32, bits: usize) -> u16 {
    if scale >= BandFormat::MIN_SCALE {
        round_to_bf16(scale.min(BandFormat::max_scale(bits)))
    } else {
        0
    }
}
