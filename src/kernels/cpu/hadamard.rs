//! The Hadamard transform, within a vector and across vectors. It has no division.

// Indexed loops with constant bounds unroll, which keeps the arrays in registers.
#![allow(clippy::needless_range_loop)]

use fearless_simd::{f32x16, prelude::*};

/// Transforms the 16 lanes.
#[inline(always)]
pub(super) fn mix_lanes<S: Simd>(values: f32x16<S>) -> f32x16<S> {
    let values = mix_neighbours::<S, 2>(mix_neighbours::<S, 1>(values));
    mix_neighbours::<S, 4>(mix_neighbours::<S, 8>(values))
}

/// The same for each of `vectors`, stage by stage. One vector after another would wait for its own stages.
#[inline(always)]
pub(super) fn mix_lanes_of<S: Simd, const COUNT: usize>(vectors: &mut [f32x16<S>; COUNT]) {
    #[inline(always)]
    fn stage<S: Simd, const COUNT: usize, const GAP: usize>(vectors: &mut [f32x16<S>; COUNT]) {
        for index in 0..COUNT {
            vectors[index] = mix_neighbours::<S, GAP>(vectors[index]);
        }
    }
    stage::<S, COUNT, 1>(vectors);
    stage::<S, COUNT, 2>(vectors);
    stage::<S, COUNT, 8>(vectors);
    stage::<S, COUNT, 4>(vectors);
}

/// The sum and the difference of lanes that are `GAP` apart.
#[inline(always)]
fn mix_neighbours<S: Simd, const GAP: usize>(values: f32x16<S>) -> f32x16<S> {
    let (lanes, mut partners, mut signs) = (values.to_array(), [0.0; 16], [1.0; 16]);
    for lane in 0..16 {
        partners[lane] = lanes[lane ^ GAP];
        if lane & GAP != 0 {
            signs[lane] = -1.0;
        }
    }
    // The product is exact, so the bits are the same whether or not the CPU fuses it.
    let signs = f32x16::load_array(values.simd, signs);
    values.mul_add(signs, f32x16::load_array(values.simd, partners))
}

/// Transforms each lane across the vectors, whose number is a power of two up to 16.
#[inline(always)]
pub(super) fn mix_vectors<S: Simd, const COUNT: usize>(vectors: &mut [f32x16<S>; COUNT]) {
    mix_pairs::<S, COUNT, 1>(vectors);
    mix_pairs::<S, COUNT, 2>(vectors);
    mix_pairs::<S, COUNT, 4>(vectors);
    mix_pairs::<S, COUNT, 8>(vectors);
}

#[inline(always)]
fn mix_pairs<S: Simd, const COUNT: usize, const GAP: usize>(vectors: &mut [f32x16<S>; COUNT]) {
    if GAP < COUNT {
        for pair in 0..COUNT / 2 {
            let first = pair / GAP * 2 * GAP + pair % GAP;
            let (a, b) = (vectors[first], vectors[first + GAP]);
            (vectors[first], vectors[first + GAP]) = (a + b, a - b);
        }
    }
}
