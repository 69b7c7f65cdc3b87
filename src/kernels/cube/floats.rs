//! What the kernels need of floats, done so that it holds under loose float rules.
//!
//! A GPU compiler may assume that no float is NaN or infinite, so tests for those look at bit
//! patterns. `W` is the unsigned integer of a float's size.

use cubecl::prelude::*;

/// Vulkan and WGSL promise a division's accuracy only for divisors up to 2^126.
const HUGE_DIVISOR: f32 = (1u128 << 96) as f32;
const SHRINK: f32 = 1.0 / (1u64 << 32) as f32;

/// Bit patterns without their signs. They order as magnitudes do, with infinity and NaN last.
#[cube]
pub(super) fn magnitudes<W: Int, N: Size>(patterns: Vector<W, N>) -> Vector<W, N> {
    let one = Vector::new(W::new(1));
    (patterns << one) >> one
}

#[cube]
pub(super) fn magnitudes_of<F: Float, W: Int, N: Size>(values: Vector<F, N>) -> Vector<W, N> {
    magnitudes::<W, N>(Vector::<W, N>::reinterpret(values))
}

#[cube]
pub(super) fn largest_lane<W: Int, N: Size>(lanes: Vector<W, N>) -> W {
    let mut largest = lanes.extract(0usize);
    #[unroll]
    for lane in 1..N::value() {
        largest = max(largest, lanes.extract(lane));
    }
    largest
}

#[cube]
pub(super) fn is_finite<F: Float, W: Int>(magnitude: W) -> bool {
    magnitude <= W::reinterpret(F::max_value())
}

/// The pattern of a NaN.
#[cube]
pub(super) fn nan<W: Int>() -> W {
    W::max_value() >> W::new(1)
}

/// A power of two that brings `divisor`, which is not negative, into the accurate range.
#[cube]
pub(super) fn shrink_for<F: Float>(divisor: F) -> F {
    select(
        divisor > F::new(HUGE_DIVISOR),
        F::new(SHRINK),
        F::new(1.0f32),
    )
}

/// `dividend / divisor`, for a positive divisor of any size.
#[cube]
pub(super) fn divide<F: Float>(dividend: F, divisor: F) -> F {
    let shrink = shrink_for::<F>(divisor);
    dividend / (divisor * shrink) * shrink
}
