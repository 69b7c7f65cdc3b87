//! The rotation of 256 values of a line, which a team of units holds in registers.
//!
//! Neighbouring units hold neighbouring quads, so they reach memory together.

use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use crate::kernels::cube::cube_shape::{CubeShape, exchange};
use crate::kernels::cube::quads::{Quad, mix_quad};
use crate::layout::{Precision, Rotation};

pub(super) const BLOCK: usize = Rotation::BLOCK;
pub(super) const CHUNK: usize = Rotation::CHUNK;
const TEAM: usize = 16;
/// Without plane operations, quads pass through shared memory. This many units keep that small.
const MOST_SHARING_UNITS: usize = 64;

/// A cube of whole teams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Teams {
    pub cube: CubeShape,
    /// The units of a team.
    pub units: usize,
}

impl Teams {
    /// A cube that has about `wanted` teams.
    pub fn of(like: &CubeTensor, wanted: usize) -> Self {
        let cube = CubeShape::of(like, Precision::F32);
        let most = if cube.plane < TEAM {
            MOST_SHARING_UNITS
        } else {
            cube.units
        };
        // Few sizes of cube mean few kernels to compile.
        let units = if wanted <= 4 { 4 * TEAM } else { most };
        let cube = cube.with_units(units.min(cube.units));
        Self {
            cube,
            units: TEAM.min(cube.units),
        }
    }

    pub fn count(self) -> usize {
        self.cube.units / self.units
    }

    /// The quads that each unit holds.
    pub fn quads(self) -> usize {
        BLOCK / 4 / self.units
    }

    fn for_exchange(self) -> CubeShape {
        match self.cube.plane >= self.units {
            true => self.cube.with_units(self.units),
            false => self.cube,
        }
    }
}

/// Where in its line this unit's `quad` of `block` starts.
#[cube]
pub(super) fn place_of(block: usize, quad: usize, #[comptime] teams: Teams) -> usize {
    block * BLOCK + 4 * (quad * teams.units + UNIT_POS as usize % teams.units)
}

/// The signs of the quad at `place`, times what makes its block's transform orthonormal.
#[cube]
pub(super) fn signed_gains(place: usize, padded_len: usize) -> Quad<f32> {
    // A line's end is cut into powers of two, so the highest bit that differs is the block's size.
    let differing = (place ^ padded_len) as u32;
    let mut gain = 0.25f32;
    #[unroll]
    for power in 5..9u32 {
        let own = comptime!(((1u32 << power) as f32).sqrt().recip());
        gain = select(differing >= comptime!(1u32 << power), own, gain);
    }
    let pairs = place as u32 & (place as u32 >> 1);
    let is_negative = ((pairs >> 2) ^ (pairs >> 4) ^ (pairs >> 6)) & 1 == 1;
    let gain = select(is_negative, -gain, gain);
    let mut gains = Quad::<f32>::new(gain);
    gains.insert(3usize, -gain);
    gains
}

/// The Hadamard transform of each block within these values, which are of several `lines` in turn.
/// All units of the cube must call it.
#[cube]
pub(super) fn mix(
    quads: &mut Array<Quad<f32>>,
    block: usize,
    padded_len: usize,
    #[comptime] lines: usize,
    #[comptime] teams: Teams,
) {
    let (count, member) = (comptime!(teams.quads()), UNIT_POS as usize % teams.units);
    #[unroll]
    for index in 0..comptime!(lines * count) {
        quads[index] = mix_quad(quads[index]);
    }
    for stage in 0..comptime!(teams.units.ilog2() as usize) {
        let gap = 1usize << stage;
        let sign = Quad::<f32>::new(select(member & gap == 0, 1.0f32, -1.0f32));
        #[unroll]
        for index in 0..comptime!(lines * count) {
            let (quad, place) = (
                quads[index],
                place_of(block, comptime!(index % count), teams),
            );
            let other = exchange::<Quad<f32>>(quad, gap, comptime!(teams.for_exchange()));
            quads[index] = select(
                is_mixed(place, 4 * gap, padded_len),
                fma(quad, sign, other),
                quad,
            );
        }
    }
    #[unroll]
    for stage in 0..comptime!(count.ilog2() as usize) {
        #[unroll]
        for pair in 0..comptime!(lines * count / 2) {
            let gap = comptime!(1usize << stage);
            let first = comptime!(pair / gap * 2 * gap + pair % gap);
            let (a, b) = (quads[first], quads[first + gap]);
            let apart = comptime!(4 * teams.units * gap);
            let place = place_of(block, comptime!(first % count), teams);
            let applies = is_mixed(place, apart, padded_len);
            quads[first] = select(applies, a + b, a);
            quads[first + gap] = select(applies, a - b, b);
        }
    }
}

/// Whether the value at `place` is in one block with the value that is `gap` away.
#[cube]
fn is_mixed(place: usize, gap: usize, padded_len: usize) -> bool {
    place | (2 * gap - 1) < padded_len
}
