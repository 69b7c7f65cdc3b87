//! Four values in one vector, as the integer layers' kernels hold them.

use cubecl::prelude::*;

pub(super) type Quad<L> = Vector<L, Const<4>>;

/// Elements `index..index + 4` of the line at `start`, and zeros past its `len`.
#[cube]
pub(super) fn load<E: Numeric>(all: &[E], start: usize, index: usize, len: usize) -> Quad<E> {
    let mut quad = Quad::<E>::new(E::from_int(0));
    #[unroll]
    for lane in 0..4usize {
        let element = all[start + min(index + lane, len - 1)];
        quad.insert(lane, select(index + lane < len, element, E::from_int(0)));
    }
    quad
}

#[cube]
pub(super) fn total(quad: Quad<f32>) -> f32 {
    (quad.extract(0usize) + quad.extract(1usize)) + (quad.extract(2usize) + quad.extract(3usize))
}

/// The four int8 codes of a word.
#[cube]
pub(super) fn signed_bytes(word: i32) -> Quad<i32> {
    let mut codes = Quad::<i32>::new(0i32);
    #[unroll]
    for slot in 0..4usize {
        let highest = u32::reinterpret(word) << comptime!(24 - 8 * slot as u32);
        codes.insert(slot, i32::reinterpret(highest) >> 24);
    }
    codes
}

/// The Hadamard transform of four values.
#[cube]
pub(super) fn mix_quad(quad: Quad<f32>) -> Quad<f32> {
    let (a, b) = (quad.extract(0usize), quad.extract(1usize));
    let (c, d) = (quad.extract(2usize), quad.extract(3usize));
    let mut mixed = quad;
    mixed.insert(0usize, (a + b) + (c + d));
    mixed.insert(1usize, (a - b) + (c - d));
    mixed.insert(2usize, (a + b) - (c + d));
    mixed.insert(3usize, (a - b) - (c - d));
    mixed
}
