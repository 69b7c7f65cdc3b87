//! NVIDIA's product of 16 lines with 8, over 32 codes, which a plane of 32 units makes together.
//!
//! Unit `4 * g + t` of the plane supplies two words of left lines `g` and `g + 8`, and the same two
//! of right line `g`. It gets the sums of those left lines with right lines `2 * t` and `2 * t + 1`.
//! The order of a sum's terms is free, so unit `t` takes all of chunk `t` of every four, in two
//! products. That lets it load 128 bits at a time.

use burn::backend::cubecl::dtype_to_storage_type;
use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::cmma::MmaDefinition;
use cubecl::features::MmaConfig;
use cubecl::prelude::*;

use crate::kernels::cube::matmul::sums::Quad;

pub(super) const PLANE: usize = 32;
pub(super) const LEFT_LINES: usize = 16;
pub(super) const RIGHT_LINES: usize = 8;
/// The chunks of a line that a plane loads at once.
pub(super) const SLICE: usize = PLANE / RIGHT_LINES;
const CODES: usize = 32;

/// No other maker has an instruction of this shape.
pub(super) fn are_present(like: &CubeTensor) -> bool {
    let [code, sum] = [DType::I8, DType::I32].map(dtype_to_storage_type);
    let form = MmaConfig {
        a_type: code,
        b_type: code,
        cd_type: sum,
        m: LEFT_LINES as u32,
        n: RIGHT_LINES as u32,
        k: CODES as u32,
    };
    like.client.features().matmul.mma.contains(&form)
}

/// The left operand for one `half` of the chunks of lines `g` and `g + 8`.
#[cube]
pub(super) fn interleave(upper: Quad<i32>, lower: Quad<i32>, #[comptime] half: usize) -> Quad<i32> {
    let mut left = upper;
    #[unroll]
    for word in 0..2usize {
        let source = comptime!(2 * half + word);
        left.insert(comptime!(2 * word), upper.extract(source));
        left.insert(comptime!(2 * word + 1), lower.extract(source));
    }
    left
}

/// Adds the products of `left` with one `half` of the chunk `right`. The sums are two of line `g`,
/// then two of line `g + 8`. All units of the plane must call it.
#[cube]
pub(super) fn add_fragments(
    sums: Quad<i32>,
    left: Quad<i32>,
    right: Quad<i32>,
    #[comptime] half: usize,
) -> Quad<i32> {
    let mut a = Array::<Vector<i8, Const<4>>>::new(4usize);
    #[unroll]
    for word in 0..4usize {
        a[word] = Vector::<i8, Const<4>>::reinterpret(left.extract(word));
    }
    let mut b = Array::<Vector<i8, Const<4>>>::new(2usize);
    let mut c = Array::<Vector<i32, Const<2>>>::new(2usize);
    #[unroll]
    for index in 0..2usize {
        b[index] = Vector::<i8, Const<4>>::reinterpret(right.extract(comptime!(2 * half + index)));
        let mut pair = Vector::new(sums.extract(comptime!(2 * index)));
        pair.insert(1usize, sums.extract(comptime!(2 * index + 1)));
        c[index] = pair;
    }
    let d = MmaDefinition::<i8, i8, i32>::new(LEFT_LINES, RIGHT_LINES, CODES).execute(&a, &b, &c);
    let mut sums = sums;
    #[unroll]
    for index in 0..4usize {
        sums.insert(index, d[index / 2].extract(comptime!(index % 2)));
    }
    sums
}
