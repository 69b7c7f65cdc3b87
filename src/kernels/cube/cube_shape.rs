//! The units of a cube, and how they hand each other values.
//!
//! Every reduction is a butterfly of [`exchange`]s. Its order is the same with and without plane
//! operations, and at any plane width, so its bits are too.

use burn_cubecl::tensor::CubeTensor;
use cubecl::features::Plane;
use cubecl::prelude::*;

use super::launch::cube_units;
use crate::layout::Precision;

/// The size of a cube and of its planes. Both are powers of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct CubeShape {
    pub units: usize,
    /// How many neighbouring units are sure to share a plane. It is 1 without plane operations.
    pub plane: usize,
    /// The device has a barrier for one plane, whose units may drift apart after a branch.
    pub has_plane_barrier: bool,
}

impl CubeShape {
    pub fn of(like: &CubeTensor, precision: Precision) -> Self {
        let properties = like.client.properties();
        let has_planes = properties.features.plane.contains(Plane::Ops) || are_planes_forced();
        let plane = match precision {
            Precision::F32 if has_planes => 1 << properties.hardware.plane_size_min.ilog2(),
            // Metal and many Vulkan drivers cannot shuffle 64 bits.
            _ => 1,
        };
        Self {
            units: cube_units(like),
            plane,
            has_plane_barrier: properties.features.plane.contains(Plane::Sync),
        }
    }

    pub fn with_units(self, units: usize) -> Self {
        Self { units, ..self }
    }
}

/// Mesa's software Vulkan has plane operations, which CubeCL hides.
fn are_planes_forced() -> bool {
    cfg!(feature = "_checks") && std::env::var_os("BURN_COMPRESS_FORCE_PLANES").is_some()
}

/// The `own` of unit `UNIT_POS ^ stride`. All units of the cube must call it, with one stride.
#[cube]
pub(super) fn exchange<E: CubePrimitive>(own: E, stride: usize, #[comptime] shape: CubeShape) -> E {
    if comptime!(shape.plane >= shape.units) {
        shuffle::<E>(own, stride, shape)
    } else {
        let mut shared = Shared::<[E]>::new_slice(shape.units);
        let mut other = own;
        if stride < shape.plane {
            other = shuffle::<E>(other, stride, shape);
        } else {
            shared[UNIT_POS as usize] = other;
            sync_cube();
            other = shared[UNIT_POS as usize ^ stride];
            sync_cube();
        }
        other
    }
}

#[cube]
fn shuffle<E: CubePrimitive>(own: E, stride: usize, #[comptime] shape: CubeShape) -> E {
    if comptime!(shape.plane > 1) {
        // On CUDA, CubeCL shuffles among whichever units happen to be there.
        if comptime!(shape.has_plane_barrier) {
            sync_plane();
        }
        plane_shuffle_xor(own, stride as u32)
    } else {
        own
    }
}

/// The largest `own` in the cube. All its units must call it.
#[cube]
pub(super) fn cube_max<W: Int>(own: W, #[comptime] shape: CubeShape) -> W {
    let mut largest = own;
    for round in 0..comptime!(shape.units.ilog2() as usize) {
        largest = max(largest, exchange::<W>(largest, 1usize << round, shape));
    }
    largest
}

/// The wrapping sum of `own` over the cube. All its units must call it.
#[cube]
pub(super) fn cube_sum<W: Int>(own: W, #[comptime] shape: CubeShape) -> W {
    let mut sum = own;
    for round in 0..comptime!(shape.units.ilog2() as usize) {
        sum += exchange::<W>(sum, 1usize << round, shape);
    }
    sum
}

/// The sum over every `stride`th of `span` neighbouring units. All units of the cube must call it.
#[cube]
pub(super) fn sum_over<F: Float>(
    own: Vector<F, Const<4>>,
    #[comptime] stride: usize,
    #[comptime] span: usize,
    #[comptime] shape: CubeShape,
) -> Vector<F, Const<4>> {
    let mut sum = own;
    for round in comptime!(stride.ilog2() as usize)..comptime!(span.ilog2() as usize) {
        sum += exchange::<Vector<F, Const<4>>>(sum, 1usize << round, shape);
    }
    sum
}

/// The largest of each lane, over the units that [`sum_over`] adds.
#[cube]
pub(super) fn max_over(
    own: Vector<u32, Const<4>>,
    #[comptime] stride: usize,
    #[comptime] span: usize,
    #[comptime] shape: CubeShape,
) -> Vector<u32, Const<4>> {
    let mut largest = own;
    for round in comptime!(stride.ilog2() as usize)..comptime!(span.ilog2() as usize) {
        let other = exchange::<Vector<u32, Const<4>>>(largest, 1usize << round, shape);
        largest = max(largest, other);
    }
    largest
}

/// The sum of `own` over the units before this one. All units of the cube must call it.
#[cube]
pub(super) fn sum_before(own: u32, #[comptime] shape: CubeShape) -> u32 {
    let mut sum = own;
    let mut before = 0u32;
    for round in 0..comptime!(shape.units.ilog2() as usize) {
        let other = exchange::<u32>(sum, 1usize << round, shape);
        before += select((UNIT_POS as usize >> round) & 1 == 1, other, 0);
        sum += other;
    }
    before
}

#[cfg(test)]
mod tests {
    use burn::tensor::{DType, Shape};

    use super::*;
    use crate::kernels::cube::launch::{Grid, allocate, buffer, test_tensor};

    #[cube(launch)]
    fn reduce(values: &[u32], results: &mut [u32], #[comptime] shape: CubeShape) {
        let own = values[ABSOLUTE_POS];
        results[3 * ABSOLUTE_POS] = cube_max::<u32>(own, shape);
        results[3 * ABSOLUTE_POS + 1] = cube_sum::<u32>(own, shape);
        results[3 * ABSOLUTE_POS + 2] = sum_before(own, shape);
    }

    /// Cubes are narrower and wider than a plane, and use all of it, part of it or none.
    #[test]
    fn reductions_match_plain_loops_at_every_width() {
        let values: Vec<u32> = (0..512).map(|index| index * index % 1009).collect();
        let tensor = test_tensor(&values, Shape::new([values.len()]), DType::U32);
        let device = CubeShape::of(&tensor, Precision::F32);
        if are_planes_forced() {
            let bits = std::env::var("LP_NATIVE_VECTOR_WIDTH").unwrap();
            assert_eq!((32 * device.plane).to_string(), bits);
        }
        let sizes = [2, 32, 64, 256].into_iter();
        for units in sizes.filter(|&units| units <= device.units) {
            let values = &values[..2 * units];
            let expected = values.chunks(units).flat_map(|cube| {
                let (largest, sum) = (*cube.iter().max().unwrap(), cube.iter().sum());
                (0..units).flat_map(move |unit| [largest, sum, cube[..unit].iter().sum()])
            });
            let expected: Vec<u32> = expected.collect();
            for plane in [1, device.plane.min(4), device.plane] {
                let results = allocate(&tensor, expected.len(), DType::U32);
                let Grid { count, dim } = Grid::of_cubes(&tensor, 2, units);
                let (client, shape) = (
                    &tensor.client,
                    CubeShape { plane, ..device }.with_units(units),
                );
                reduce::launch(client, count, dim, buffer(&tensor), buffer(&results), shape);
                let bytes = client.read_one(results.handle).unwrap();
                let results = &bytemuck::cast_slice::<u8, u32>(&bytes)[..expected.len()];
                assert_eq!(results, expected, "{shape:?}");
            }
        }
    }
}
