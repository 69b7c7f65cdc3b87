//! How products add up, and how a sum becomes an output. Every matmul kernel shares these.

use cubecl::prelude::*;

pub(super) use crate::kernels::cube::quads::Quad;
use crate::kernels::cube::quads::signed_bytes;
use crate::layout::{Product, Width};

const HUGE_SCALE: f32 = Product::HUGE_SCALE;

/// A low and a high word. Only sums that can outgrow an i32 use the second.
pub(super) type Sum<L> = Vector<L, Const<2>>;

/// What is multiplied. The lane type `L` is f32 for `Floats`, and i32 otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Terms {
    Int8,
    /// So many that their sum can outgrow an i32.
    LongInt8,
    Int16,
    /// Floats against int8 weights.
    Floats,
}

impl Terms {
    pub fn of(product: Product, row_words: usize) -> Self {
        match (product.input, product.width()) {
            (None, _) => Self::Floats,
            (_, Width::I16) => Self::Int16,
            (_, Width::I8) if row_words > Width::I32_ROW_WORDS => Self::LongInt8,
            (_, Width::I8) => Self::Int8,
        }
    }

    fn is_wide(self) -> bool {
        matches!(self, Self::LongInt8 | Self::Int16)
    }

    /// The quads of an input that meet one chunk of weights.
    pub fn quads_per_chunk(self) -> usize {
        if self == Self::Floats { 4 } else { 1 }
    }
}

#[cube]
pub(super) fn zero_sums<L: Numeric>(#[comptime] count: usize) -> Array<Sum<L>> {
    let mut sums = Array::<Sum<L>>::new(count);
    #[unroll]
    for index in 0..count {
        sums[index] = Vector::new(L::from_int(0));
    }
    sums
}

/// The weights that meet quad `part` of a chunk's input.
#[cube]
pub(super) fn weights_of<L: Numeric>(
    chunk: Quad<i32>,
    part: usize,
    #[comptime] terms: Terms,
) -> Quad<L> {
    let mut quad = chunk;
    if comptime!(terms == Terms::Floats) {
        let low = select(part == 0, chunk.extract(0usize), chunk.extract(1usize));
        let high = select(part == 2, chunk.extract(2usize), chunk.extract(3usize));
        quad = signed_bytes(select(part < 2, low, high));
    }
    Quad::<L>::cast_from(quad)
}

#[cube]
fn signed_field(word: i32, #[comptime] start: u32, #[comptime] bits: u32) -> i32 {
    i32::reinterpret(u32::reinterpret(word) << comptime!(32 - bits - start))
        >> comptime!(32 - bits as i32)
}

#[cube]
pub(super) fn add_products<L: Numeric>(
    sum: Sum<L>,
    input: Quad<L>,
    weights: Quad<L>,
    #[comptime] terms: Terms,
) -> Sum<L> {
    let mut sum = sum;
    #[unroll]
    for lane in 0..4usize {
        let (x, w, low) = (
            input.extract(lane),
            weights.extract(lane),
            sum.extract(0usize),
        );
        if comptime!(terms == Terms::Floats) {
            sum.insert(0usize, fma(x, w, low));
        } else {
            let (x, w) = (i32::cast_from(x), i32::cast_from(w));
            if comptime!(terms == Terms::Int8) {
                sum.insert(0usize, L::cast_from(dp4a(x, w, i32::cast_from(low))));
            } else if comptime!(terms == Terms::LongInt8) {
                sum = merge::<L>(sum, widened::<L>(dp4a(x, w, 0)), terms);
            } else {
                let pair = signed_field(x, 0u32, 16u32) * signed_field(w, 0u32, 16u32)
                    + (x >> 16) * (w >> 16);
                sum = merge::<L>(sum, widened::<L>(pair), terms);
            }
        }
    }
    sum
}

#[cube]
fn widened<L: Numeric>(value: i32) -> Sum<L> {
    let mut sum = Vector::new(L::cast_from(value));
    sum.insert(1usize, L::cast_from(value >> 31));
    sum
}

#[cube]
pub(super) fn merge<L: Numeric>(a: Sum<L>, b: Sum<L>, #[comptime] terms: Terms) -> Sum<L> {
    let mut sum = a;
    if comptime!(terms.is_wide()) {
        // Not every adapter has 64-bit integers.
        let added = u32::reinterpret(b.extract(0usize));
        let low = u32::reinterpret(a.extract(0usize)) + added;
        sum.insert(0usize, L::reinterpret(low));
        sum.insert(
            1usize,
            a.extract(1usize) + b.extract(1usize) + L::cast_from(low < added),
        );
    } else {
        sum.insert(0usize, a.extract(0usize) + b.extract(0usize));
    }
    sum
}

#[cube]
pub(super) fn value_of<L: Numeric, F: Float>(sum: Sum<L>, #[comptime] terms: Terms) -> F {
    let low = sum.extract(0usize);
    if comptime!(terms.is_wide()) {
        // Read as signed, the low word is the whole of a small sum, which is then rounded once.
        let high = sum.extract(1usize) + L::cast_from(low < L::from_int(0));
        fma(
            F::cast_from(high),
            F::new(4_294_967_296f32),
            F::cast_from(low),
        )
    } else {
        F::cast_from(low)
    }
}

/// How a kernel turns its sums into outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Finish {
    pub is_row_first: bool,
    /// Rotated weights have parts. Each is multiplied by the row's offset, and added to the bias.
    pub has_parts: bool,
}

/// The bias of one row and one channel.
#[cube]
pub(super) fn bias_of<F: Float>(
    bias: F,
    offsets: &[F],
    parts: &[F],
    place: (usize, usize),
    #[comptime] finish: Finish,
) -> F {
    if finish.has_parts {
        fma(offsets[place.0], parts[place.1], bias)
    } else {
        bias
    }
}

/// `sum * first * second + bias`. The explicit `fma` makes every kernel round alike.
#[cube]
pub(super) fn output_of<F: Float>(
    sum: F,
    row_scale: F,
    channel_scale: F,
    bias: F,
    #[comptime] is_row_first: bool,
) -> F {
    let first = if is_row_first {
        row_scale
    } else {
        channel_scale
    };
    let second = if is_row_first {
        channel_scale
    } else {
        row_scale
    };
    let is_huge = first > F::new(HUGE_SCALE);
    fma(
        sum * select(is_huge, second, first),
        select(is_huge, first, second),
        bias,
    )
}

/// [`output_of`] for neighbouring channels of one row.
#[cube]
pub(super) fn outputs_of<F: Float, N: Size>(
    sums: Vector<F, N>,
    row_scale: F,
    scales: Vector<F, N>,
    bias: Vector<F, N>,
    #[comptime] is_row_first: bool,
) -> Vector<F, N> {
    let mut outputs = sums;
    #[unroll]
    for lane in 0..N::value() {
        let (sum, scale, bias) = (sums.extract(lane), scales.extract(lane), bias.extract(lane));
        outputs.insert(
            lane,
            output_of::<F>(sum, row_scale, scale, bias, is_row_first),
        );
    }
    outputs
}

#[cube]
pub(super) fn row_scale_of<F: Float>(scales: &[F], row: usize, #[comptime] terms: Terms) -> F {
    if comptime!(terms == Terms::Floats) {
        F::new(1.0f32)
    } else {
        scales[row]
    }
}
