use burn::tensor::kind::Basic;
use burn::tensor::{Bytes, DType, Device, Tensor, TensorData};

/// Bytes to decode, aligned and padded to whole words, so that a host tensor can take them over.
pub(crate) struct Payload(Bytes);

impl Payload {
    pub fn zeros(len: usize) -> Self {
        Self(match len % 8 {
            0 => Bytes::from_elems(vec![0u64; len / 8]),
            _ => Bytes::from_elems(vec![0u32; len.div_ceil(4)]),
        })
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }

    pub(super) fn upload<K: Basic>(self, dtype: DType, device: &Device) -> Tensor<1, K> {
        let len = self.0.len() / dtype.size();
        Tensor::from_data(
            TensorData::from_bytes(self.0, [len], dtype),
            (device, dtype),
        )
    }
}

impl From<Vec<u8>> for Payload {
    fn from(mut bytes: Vec<u8>) -> Self {
        bytes.resize(bytes.len().next_multiple_of(4), 0);
        Self(Bytes::from_bytes_vec(bytes))
    }
}
