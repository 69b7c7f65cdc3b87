//! Activations in place. Burn computes these with a call for each value.

use std::f32::consts::{FRAC_2_PI, LOG2_E};

use fearless_simd::{Level, dispatch, f32x16, prelude::*};

use super::exp::{exp2, polynomial};
use crate::kernels::cpu::tasks;
use crate::kernels::cpu::vector::{load_partial, store_partial};
use crate::layout::Curve;

/// A minimax fit of the log2 of the normal distribution's tail. A GELU from it is off by 2e-7.
const TAIL: [f32; 7] = [
    -1.0,
    -1.151_121_9,
    -0.459_041_5,
    -0.053_027_682,
    0.007_823_522,
    -0.000_689_349_7,
    2.386_294_7e-5,
];
/// The fit ends here, where the tail is 1e-9.
const TAIL_END: f32 = 6.0;

/// Applies `curve` to `values`, and multiplies them with any `factors`.
pub(crate) fn activate(level: Level, values: &mut [f32], factors: Option<&[f32]>, curve: Curve) {
    tasks::in_pieces(values, activation(level, factors, curve));
}

/// The same for one piece of the values, which starts at the given index.
#[allow(
    clippy::redundant_closure,
    reason = "a function is called through a shim that is not inlined"
)]
pub(crate) fn activation(
    level: Level,
    factors: Option<&[f32]>,
    curve: Curve,
) -> impl Fn(usize, &mut [f32]) + Send + Sync {
    move |first, values| {
        let factors = factors.map(|all| &all[first..][..values.len()]);
        dispatch!(level, simd => match curve {
            Curve::Gelu => map(simd, values, factors, #[inline(always)] |x| gelu(x)),
            Curve::TanhGelu => map(simd, values, factors, #[inline(always)] |x| tanh_gelu(x)),
            Curve::Silu => map(simd, values, factors, #[inline(always)] |x| x * sigmoid(x)),
        });
    }
}

#[inline(always)]
fn map<S: Simd>(
    simd: S,
    values: &mut [f32],
    factors: Option<&[f32]>,
    curve: impl Fn(f32x16<S>) -> f32x16<S>,
) {
    let (whole, last) = values.as_chunks_mut::<16>();
    let factors = factors.map(<[f32]>::as_chunks::<16>);
    for (index, values) in whole.iter_mut().enumerate() {
        let mut result = curve(f32x16::load_array_ref(simd, values));
        if let Some((factors, _)) = factors {
            result *= f32x16::load_array_ref(simd, &factors[index]);
        }
        result.store_array(values);
    }
    if !last.is_empty() {
        let mut result = curve(load_partial(simd, last));
        if let Some((_, factors)) = factors {
            result *= load_partial::<S, f32x16<S>>(simd, factors);
        }
        store_partial(result, last);
    }
}

#[inline(always)]
fn gelu<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    let [zero, end] = [f32x16::splat(x.simd, 0.0), f32x16::splat(x.simd, TAIL_END)];
    // A comparison lets NaN through on every CPU, which `min` and `max` do not.
    let size = x.abs().simd_gt(end).select(end, x.abs());
    (-size).mul_add_precise(
        exp2(polynomial(size, TAIL)),
        x.simd_lt(zero).select(zero, x),
    )
}

#[inline(always)]
fn tanh_gelu<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    let slope = 2.0 * FRAC_2_PI.sqrt();
    x * sigmoid(x * polynomial(x * x, [slope, 0.044_715 * slope]))
}

#[inline(always)]
fn sigmoid<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    let small = exp2(x.abs() * -LOG2_E);
    x.simd_lt(0.0).select(small, f32x16::splat(x.simd, 1.0)) / (small + 1.0)
}
