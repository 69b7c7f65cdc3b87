use burn::tensor::{Bytes, DType, Device, Int, Tensor, TensorData, Transaction};

use crate::Result;
use crate::compat::device::download_all;

/// Encoded values on a device. Each payload in it is padded to whole elements.
#[derive(Clone)]
pub(crate) enum Payload {
    Words(Tensor<1, Int>),
    Floats(Tensor<1>),
}

impl Payload {
    /// Uploads `count` payloads of `len` bytes. `fill` gets each one's index and its zeroed bytes.
    pub fn upload(
        count: usize,
        len: usize,
        dtype: DType,
        device: &Device,
        mut fill: impl FnMut(usize, &mut [u8]),
    ) -> Self {
        let elements = len.div_ceil(dtype.size());
        // The bytes are aligned for the type, so that a host tensor can take the memory over.
        let mut bytes = match dtype.size() {
            8 => Bytes::from_elems(vec![0u64; count * elements]),
            _ => Bytes::from_elems(vec![0u32; count * elements]),
        };
        for (index, payload) in bytes.chunks_exact_mut(elements * dtype.size()).enumerate() {
            fill(index, &mut payload[..len]);
        }
        let data = TensorData::from_bytes(bytes, [count * elements], dtype);
        if dtype.is_float() {
            Self::Floats(Tensor::from_data(data, (device, dtype)))
        } else {
            Self::Words(Tensor::from_data(data, (device, dtype)))
        }
    }

    /// The payload must be on a CPU, where reading it cannot fail.
    pub fn into_host(self) -> TensorData {
        match self {
            Self::Words(words) => words.into_data(),
            Self::Floats(floats) => floats.into_data(),
        }
    }

    /// Returns the bytes of each payload, with its padding. It waits for the device once.
    pub fn download(payloads: Vec<Self>) -> Result<Vec<TensorData>> {
        if payloads.is_empty() {
            return Ok(Vec::new());
        }
        let register = |transaction: Transaction, payload| match payload {
            Self::Words(words) => transaction.register(words),
            Self::Floats(floats) => transaction.register(floats),
        };
        download_all(payloads.into_iter().fold(Transaction::default(), register))
    }
}
