use burn::tensor::DType;

use crate::{Error, Result};

/// The float type that the kernels compute in. A packed word has the same size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Precision {
    F32,
    F64,
}

impl Precision {
    /// Half types widen, because a residual is far smaller than the values it corrects.
    pub fn of(dtype: DType) -> Result<Self> {
        match dtype {
            DType::F64 => Ok(Self::F64),
            DType::F32 | DType::Flex32 | DType::F16 | DType::BF16 => Ok(Self::F32),
            other => Err(Error::unsupported(format!(
                "its type is {}, not f64, f32, f16 or bf16",
                other.name()
            ))),
        }
    }

    pub fn float(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::F64 => DType::F64,
        }
    }

    pub fn word(self) -> DType {
        match self {
            Self::F32 => DType::U32,
            Self::F64 => DType::U64,
        }
    }

    pub fn bytes(self) -> usize {
        self.float().size()
    }

    pub fn bits(self) -> u32 {
        8 * self.bytes() as u32
    }

    /// Reads one little-endian word of exactly `self.bytes()` bytes.
    pub fn read_word(self, bytes: &[u8]) -> u64 {
        match self {
            Self::F32 => bytemuck::pod_read_unaligned::<u32>(bytes).into(),
            Self::F64 => bytemuck::pod_read_unaligned(bytes),
        }
    }

    /// The float whose bit pattern is `word`.
    pub fn value_of(self, word: u64) -> f64 {
        match self {
            Self::F32 => f32::from_bits(word as u32).into(),
            Self::F64 => f64::from_bits(word),
        }
    }

    pub fn values(self, floats: &[u8]) -> impl ExactSizeIterator<Item = f64> {
        let floats = floats.chunks_exact(self.bytes());
        floats.map(move |bytes| self.value_of(self.read_word(bytes)))
    }

    pub fn are_finite(self, floats: &[u8]) -> bool {
        self.values(floats).all(f64::is_finite)
    }

    pub fn epsilon(self) -> f64 {
        match self {
            Self::F32 => f32::EPSILON.into(),
            Self::F64 => f64::EPSILON,
        }
    }

    pub fn max(self) -> f64 {
        match self {
            Self::F32 => f32::MAX.into(),
            Self::F64 => f64::MAX,
        }
    }
}
