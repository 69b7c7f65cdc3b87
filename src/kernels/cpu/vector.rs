//! The float types of the kernels, and their vectors.

use burn::tensor::Element;
use bytemuck::Pod;
use fearless_simd::{SimdFloatElement, f32x16, f64x8, prelude::*, u8x64, u32x4, u64x2};
use num_traits::{AsPrimitive, Float, PrimInt, WrappingAdd};

/// f32 or f64.
pub(crate) trait Real:
    SimdFloatElement<Bits: PrimInt + WrappingAdd + From<u32> + Pod + Element, Mask: SimdIntElement>
    + Float
    + Pod
    + Element
    + AsPrimitive<f32>
{
    /// 512 bits on every CPU. Narrower CPUs use several registers, which hides add latency.
    type Vector<S: Simd>: SimdFloat<
            S,
            Element = Self,
            ByteVector = u8x64<S>,
            Mask: SimdMask<S, Ints: SimdInt<S, ByteVector = u8x64<S>>>,
        >;

    /// 128 bits of words.
    type FewWords<S: Simd>: SimdInt<S, Element = Word<Self>>;

    /// The power of two from which floats are spaced by one. Adding it to a small whole number
    /// leaves that number in the low bits, which is cheaper than a conversion.
    const WHOLE: Self;

    fn of(value: f64) -> Self;
}

impl Real for f32 {
    type Vector<S: Simd> = f32x16<S>;
    type FewWords<S: Simd> = u32x4<S>;
    const WHOLE: Self = (1u32 << 23) as f32;

    #[inline(always)]
    fn of(value: f64) -> Self {
        value as f32
    }
}

impl Real for f64 {
    type Vector<S: Simd> = f64x8<S>;
    type FewWords<S: Simd> = u64x2<S>;
    const WHOLE: Self = (1u64 << 52) as f64;

    #[inline(always)]
    fn of(value: f64) -> Self {
        value
    }
}

/// The unsigned integer of `T`'s size.
pub(crate) type Word<T> = <T as SimdFloatElement>::Bits;
pub(super) type Floats<T, S> = <T as Real>::Vector<S>;
pub(super) type Words<T, S> = <Floats<T, S> as SimdFloat<S>>::Bits;
pub(super) type FewWords<T, S> = <T as Real>::FewWords<S>;

/// The most lanes in any vector.
pub(super) const MAX_LANES: usize = 16;

/// A word whose low `bits` bits are set.
#[inline(always)]
pub(super) fn low_bits<T: Real>(bits: u32) -> Word<T> {
    !Word::<T>::default() >> (8 * size_of::<T>() - bits as usize)
}

/// All ones in the lanes where `mask` is set. An `and` with it is cheaper than a select.
#[inline(always)]
pub(super) fn mask_words<S: Simd, T: Real>(
    mask: <Floats<T, S> as SimdBase<S>>::Mask,
) -> Words<T, S> {
    mask.to_vector().bitcast()
}

/// Loads fewer elements than a vector holds. The other lanes are zero.
#[inline(always)]
pub(super) fn load_partial<S: Simd, V: SimdBase<S>>(simd: S, elements: &[V::Element]) -> V {
    let mut vector = V::splat(simd, Default::default());
    vector.as_mut_slice()[..elements.len()].copy_from_slice(elements);
    vector
}

/// Vector number `chunk` of `line`, with zeros beyond its end.
#[inline(always)]
pub(super) fn chunk_of<S: Simd>(simd: S, line: &[f32], chunk: usize) -> f32x16<S> {
    let (whole, last) = line.as_chunks();
    match whole.get(chunk) {
        Some(values) => f32x16::load_array_ref(simd, values),
        None => load_partial(simd, last),
    }
}

/// Stores the first `elements.len()` lanes.
#[inline(always)]
pub(super) fn store_partial<S: Simd, V: SimdBase<S>>(vector: V, elements: &mut [V::Element]) {
    elements.copy_from_slice(&vector.as_slice()[..elements.len()]);
}

/// Stores as much of `vector` as `line` has room for.
#[inline(always)]
pub(super) fn store_chunk<S: Simd>(vector: f32x16<S>, line: &mut [f32]) {
    match line.first_chunk_mut() {
        Some(whole) => vector.store_array(whole),
        None => store_partial(vector, line),
    }
}

/// The sum of `values`, or of their magnitudes, each times its weight.
#[inline(always)]
pub(super) fn dot<S: Simd, T: Real, const OF_MAGNITUDES: bool>(
    simd: S,
    values: &[T],
    weights: &[T],
) -> T {
    let lanes = Floats::<T, S>::LEN;
    let (values, weights) = (values.chunks_exact(lanes), weights.chunks_exact(lanes));
    let mut sum = Floats::<T, S>::splat(simd, T::zero());
    if !values.remainder().is_empty() {
        let last: Floats<T, S> = load_partial(simd, values.remainder());
        let last = if OF_MAGNITUDES { last.abs() } else { last };
        sum = last * load_partial::<S, Floats<T, S>>(simd, weights.remainder());
    }
    for (values, weights) in values.zip(weights) {
        let values = Floats::<T, S>::from_slice(simd, values);
        let values = if OF_MAGNITUDES { values.abs() } else { values };
        sum += values * Floats::<T, S>::from_slice(simd, weights);
    }
    sum.reduce_sum()
}
