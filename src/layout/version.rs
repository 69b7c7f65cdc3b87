use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// The first field of a stored format. It is written as `N`, and a number that is not from 1 to `N`
/// fails before the rest is parsed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Version<const N: u32>;

impl<const N: u32> Serialize for Version<N> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_u32(N)
    }
}

impl<'de, const N: u32> Deserialize<'de> for Version<N> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::number(deserializer).map(|_| Self)
    }
}

impl<const N: u32> Version<N> {
    /// For a format that must know which version it has read.
    pub fn number<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u32, D::Error> {
        match u32::deserialize(deserializer)? {
            found if (1..=N).contains(&found) => Ok(found),
            found => Err(de::Error::custom(format_args!(
                "format version {found} is unknown; this release of burn-compress reads up to version {N}"
            ))),
        }
    }
}
