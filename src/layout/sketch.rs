//! A sketch adds a tensor's values into a few buckets, each value with a random sign. It is linear,
//! and its norm is close to the tensor's. So the ranks' sketches give the norm of their mean.

/// Value `i` goes into bucket `i % SKETCH_LEN`. A norm then has a standard error of 4.4%.
pub(crate) const SKETCH_LEN: usize = 256;

/// Into how many parts a sketch cuts the rows of `len` values: enough to fill a GPU, few enough to add up.
pub(crate) fn sketch_parts(len: usize) -> usize {
    len.div_ceil(1 << 16).clamp(1, 128)
}

/// A value's sign is the top bit of its hash. That starts as its index plus the seed, and is multiplied
/// by each of these in turn. Between two products, its high half is xored onto its low half.
pub(crate) const SIGN_MIXERS: [u32; 3] = [0x9e37_79b1, 0x85eb_ca6b, 0xc2b2_ae35];
