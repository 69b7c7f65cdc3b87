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
        let Stored {
            dtype,
            bits,
            dims,
            records,
            ..
        } = Stored::deserialize(deserializer)?;
        Self::from_bytes(&records, dims, bits, dtype.float(), &Device::default())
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
        let TopK {
            k,
            block_size,
            values,
        } = self.selection();
        let records = self.to_bytes().map_err(ser::Error::custom)?;
        self.format()
            .validate(&records, &self.columns())
            .map_err(ser::Error::custom)?;
        let (dtype, len, block_size) = (
            self.format().precision,
            self.len(),
            block_size.and_then(NonZeroUsize::new),
        );
        StoredSparse {
            version: Version,
            dtype,
            len,
            k,
            block_size,
            values,
            records,
        }
        .serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for SparseTensor {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let StoredSparse {
            dtype,
            len,
            k,
            block_size,
            values,
            records,
            ..
        } = StoredSparse::deserialize(deserializer)?;
        let selection = TopK {
            k,
            block_size: block_size.map(NonZeroUsize::get),
            values,
        };
        Self::from_bytes(&records, len, selection, dtype.float(), &Device::default())
            .map_err(de::Error::custom)
    }
}
