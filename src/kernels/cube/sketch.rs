//! One read-only pass for a tensor's sketch and its squares.

use burn::backend::cubecl::dtype_to_storage_type;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::launch::{Grid, allocate, buffer, scalar};
use crate::layout::{Precision, SIGN_MIXERS, SKETCH_LEN, sketch_parts};

const FIRST_MIXER: u32 = SIGN_MIXERS[0];
const SECOND_MIXER: u32 = SIGN_MIXERS[1];
const THIRD_MIXER: u32 = SIGN_MIXERS[2];

/// For each part, the buckets' signed sums and then their squares, of the values times `scale`.
pub(crate) fn sketch(
    values: CubeTensor,
    scale: f64,
    seed: u32,
    precision: Precision,
) -> CubeTensor {
    let values = into_contiguous(values);
    let units = sketch_parts(values.meta.num_elements()) * SKETCH_LEN;
    let sums = allocate(&values, 2 * units, values.dtype);
    let Grid { count, dim } = Grid::covering(&values, units);
    sketch_bucket::launch(
        &values.client,
        count,
        dim,
        buffer(&values),
        buffer(&sums),
        scalar(scale, precision),
        seed,
        dtype_to_storage_type(values.dtype),
    );
    sums
}

/// A unit has one bucket of one part, so neighbouring units read neighbouring values.
#[cube(launch)]
fn sketch_bucket<F: Float>(
    values: &[F],
    sums: &mut [F],
    scale: InputScalar,
    seed: u32,
    #[define(F)] _type: ElemType,
) {
    let units = sums.len() / 2;
    if ABSOLUTE_POS < units {
        let mut sum = F::new(0.0f32);
        let mut squares = F::new(0.0f32);
        for index in range_stepped(ABSOLUTE_POS, values.len(), units) {
            let once = (u32::cast_from(index) + seed) * FIRST_MIXER;
            let twice = (once ^ (once >> 16)) * SECOND_MIXER;
            let hash = (twice ^ (twice >> 16)) * THIRD_MIXER;
            let value = values[index] * scale.get::<F>();
            sum += select(hash >> 31 == 1, -value, value);
            squares += value * value;
        }
        let place = 2 * ABSOLUTE_POS - ABSOLUTE_POS % SKETCH_LEN;
        sums[place] = sum;
        sums[place + SKETCH_LEN] = squares;
    }
}
