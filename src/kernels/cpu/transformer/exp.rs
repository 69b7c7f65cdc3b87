//! The exponential, which portable SIMD lacks.

use fearless_simd::{f32x16, prelude::*, u32x16};

/// A minimax fit of `2^x` within a half of zero, where it is off by 1e-7. It is exact at zero.
#[allow(clippy::approx_constant, reason = "it is the fit's own")]
const FIT: [f32; 6] = [
    1.0,
    0.693_147,
    0.240_222_42,
    0.055_507_336,
    0.009_671_518,
    0.001_326_474_2,
];
/// Adding this rounds to a whole number, and leaves its biased exponent in the low bits.
const WHOLE: f32 = ((3 << 22) + 127) as f32;
/// Below this a power is zero, so that its products are not subnormal, which is slow on some CPUs.
pub(super) const LEAST_EXPONENT: f32 = -100.0;

/// `coefficients` start with the constant.
#[inline(always)]
pub(super) fn polynomial<S: Simd, const N: usize>(
    x: f32x16<S>,
    coefficients: [f32; N],
) -> f32x16<S> {
    let mut sum = f32x16::splat(x.simd, coefficients[N - 1]);
    for index in (0..N - 1).rev() {
        sum = sum.mul_add_precise(x, coefficients[index]);
    }
    sum
}

/// `2^x`, for an `x` that is not above zero. NaN stays NaN.
#[inline(always)]
pub(super) fn exp2<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    let rounded = x + WHOLE;
    let exponent: u32x16<S> = rounded.to_bits() << 23u32;
    let power = polynomial(x - (rounded - WHOLE), FIT) * exponent.bitcast::<f32x16<S>>();
    x.simd_lt(LEAST_EXPONENT)
        .select(f32x16::splat(x.simd, 0.0), power)
}
