//! The serde forms of a [`QuantizedMatrix`] and a [`SparseTensor`].

use std::num::NonZeroUsize;

use burn::tensor::Device;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use super::{QuantizedMatrix, SparseTensor};
use crate::layout::{Precision, TopK, ValueFormat, Version};

#[derive(Serialize, Deserialize)]
#[serde(rename = "QuantizedMatrix", deny_unknown_fields)]
struct Stored {
    version: Version<1>,
    dtype: Precision,
    bits: u32,
    dims: [usize; 2],
    #[serde(with = "serde_bytes")]
    records: Vec<u8>,
}

impl Serialize for QuantizedMatrix {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let stored = Stored {
            version: Version,
            dtype: self.format().precision,
            bits: self.bits(),
            dims: self.dims(),
            records: self.to_bytes().map_err(ser::Error::custom)?,
        };
        // Refuse now what would not load later: a column that held NaN or infinity.
        self.format()
            .validate(&stored.records, &self.columns())
            .map_err(ser::Error::custom)?;
        stored.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for QuantizedMatrix {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let stored = Stored::deserialize(deserializer)?;
        let (dtype, device) = (stored.dtype.float(), Device::default());
        Self::from_bytes(&stored.records, stored.dims, stored.bits, dtype, &device)
            .map_err(de::Error::custom)
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename = "SparseTensor", deny_unknown_fields)]
struct StoredSparse {
    version: Version<1>,
    dtype: Precision,
    len: usize,
    k: usize,
    /// `None` for one block.
    block_size: Option<NonZeroUsize>,
    values: ValueFormat,
    #[serde(with = "serde_bytes")]
    records: Vec<u8>,
}

impl Serialize for SparseTensor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let selection = self.selection();
        let records = self.to_bytes().map_err(ser::Error::custom)?;
        self.format()
            .validate(&records, &self.columns())
            .map_err(ser::Error::custom)?;
        StoredSparse {
            version: Version,
            dtype: self.format().precision,
            len: self.len(),
            k: selection.k,
            block_size: selection.block_size.and_then(NonZeroUsize::new),
            values: selection.values,
            records,
        }
        .serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for SparseTensor {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let stored = StoredSparse::deserialize(deserializer)?;
        let selection = TopK {
            k: stored.k,
            block_size: stored.block_size.map(NonZeroUsize::get),
            values: stored.values,
        };
        let (dtype, device) = (stored.dtype.float(), Device::default());
        Self::from_bytes(&stored.records, stored.len, selection, dtype, &device)
            .map_err(de::Error::custom)
    }
}
