//! Reads the settings of any version. A key that an older one lacks takes its default, and a format
//! without keys, such as postcard, must be told where each version ends.

use std::fmt;

use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{DeserializeSeed, IntoDeserializer, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::Settings;

/// How many fields each version has, its own number included.
const FIELD_COUNTS: [usize; 5] = [21, 22, 23, 24, 29];

pub(super) struct AnyVersion(pub Settings);

impl<'de> Deserialize<'de> for AnyVersion {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let fields = &[""; FIELD_COUNTS[FIELD_COUNTS.len() - 1]];
        deserializer
            .deserialize_struct("Settings", fields, SettingsVisitor)
            .map(Self)
    }
}

struct SettingsVisitor;

impl<'de> Visitor<'de> for SettingsVisitor {
    type Value = Settings;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("the settings of an optimizer")
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Settings, A::Error> {
        Settings::deserialize(MapAccessDeserializer::new(map))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut rest: A) -> Result<Settings, A::Error> {
        let version: Option<u32> = rest.next_element()?;
        let count = version.and_then(|version| FIELD_COUNTS.get(version.checked_sub(1)? as usize));
        let left = count.map_or(0, |count| count - 1);
        Settings::deserialize(SeqAccessDeserializer::new(Fields {
            version,
            rest,
            left,
        }))
    }
}

/// The version, and then as many fields as it has.
struct Fields<A> {
    version: Option<u32>,
    rest: A,
    left: usize,
}

impl<'de, A: SeqAccess<'de>> SeqAccess<'de> for Fields<A> {
    type Error = A::Error;

    fn next_element_seed<T: DeserializeSeed<'de>>(
        &mut self,
        seed: T,
    ) -> Result<Option<T::Value>, A::Error> {
        if let Some(version) = self.version.take() {
            return seed.deserialize(version.into_deserializer()).map(Some);
        }
        let Some(left) = self.left.checked_sub(1) else {
            return Ok(None);
        };
        self.left = left;
        self.rest.next_element_seed(seed)
    }
}
