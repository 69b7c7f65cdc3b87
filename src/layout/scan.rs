//! A scan is one read-only pass over a tensor. It gives two words for each part: the largest bit
//! pattern without its sign, and a sum.

/// The tensors that one launch scans. WebGPU promises a kernel only eight buffers.
pub(crate) const SCAN_GROUP: usize = 4;

/// Into how many parts a scan cuts `len` values: enough to fill a GPU, few enough to read back.
pub(crate) fn scan_parts(len: usize) -> usize {
    len.div_ceil(1 << 15).clamp(1, 256)
}

/// What a scan adds up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ScanSum {
    Nothing,
    /// A hash of each value's bits and index. The words wrap, so every backend gets the same total.
    Checksum,
    /// The squares, in an order that is fixed for each kind of device. Burn's own sums have none on a GPU.
    Squares,
}

impl ScanSum {
    /// A hash starts as a value's bits plus its index times this.
    pub const INDEX_FACTOR: u32 = 0x9e37_79b1;
    /// The hash is multiplied by each in turn. Before and after each product, its high half is
    /// xored onto its low half.
    pub const MIXERS: [u32; 2] = [0x85eb_ca6b, 0xc2b2_ae35];
}
