//! A bucket's sender residual between two sums.

use burn::tensor::{Int, Tensor};

use super::joined::split;
use crate::codec::Input;
use crate::layout::{BandFormat, Columns};
use crate::ops::flat;

#[derive(Clone)]
pub(super) enum Stored {
    Floats(Tensor<1>),
    Packed(Packed),
}

impl Stored {
    pub fn into_floats(self) -> Tensor<1> {
        match self {
            Self::Floats(floats) => floats,
            Self::Packed(packed) => packed.unpack(),
        }
    }
}

/// Tensors that lie back to back, in 8 bits. Each has bands of its own, so buckets change no bit.
#[derive(Clone)]
pub(crate) struct Packed {
    pub format: BandFormat,
    pub lens: Vec<usize>,
    pub records: Tensor<1, Int>,
}

impl Packed {
    pub const BITS: usize = 8;

    /// What the rounding drops is lost.
    pub(super) fn new(values: Tensor<1>, lens: &[usize], format: BandFormat) -> Self {
        let format = BandFormat {
            bits: Self::BITS,
            ..format
        };
        let input = Input {
            values,
            scale: 1.0,
            residual: None,
        };
        let (records, _) =
            flat::encode_bands(input.into_operands(), &Self::bands(format, lens), format);
        Self {
            format,
            lens: lens.to_vec(),
            records,
        }
    }

    pub fn bands(format: BandFormat, lens: &[usize]) -> Columns {
        let mut bands = Columns::default();
        for &len in lens {
            bands.push_blocks(len, format.width * format.band_rows());
        }
        bands
    }

    fn unpack(self) -> Tensor<1> {
        let (bands, float) = (
            Self::bands(self.format, &self.lens),
            self.format.precision.float(),
        );
        let values = flat::scratch(bands.values(), float, &self.records.device());
        flat::decode_bands(self.records, values, &bands, self.format)
    }

    pub fn into_tensors(self) -> Vec<Option<Tensor<1>>> {
        let lens = self.lens.clone();
        split(Some(self.unpack()), &lens).collect()
    }
}
