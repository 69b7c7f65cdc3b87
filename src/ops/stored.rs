//! The serde form of a [`QuantizedMatrix`].

use burn::tensor::Device;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use super::QuantizedMatrix;
use crate::layout::{Precision, Version};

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
