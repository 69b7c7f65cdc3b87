//! Reads the settings of any version. A key that an older one lacks takes its default, and a format
//! without keys, such as postcard, must be told where each version ends.

use std::collections::BTreeSet;
use std::fmt;

use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{DeserializeSeed, IntoDeserializer, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::Settings;
use crate::layout::plain_name;

/// How many fields each version has, its own number included.
const FIELD_COUNTS: [usize; 7] = [21, 22, 23, 24, 29, 31, 32];

pub(super) struct AnyVersion(pub Settings);

impl<'de> Deserialize<'de> for AnyVersion {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let fields = &[""; FIELD_COUNTS[FIELD_COUNTS.len() - 1]];
        deserializer
            .deserialize_struct("Settings", fields, SettingsVisitor)
            .map(|settings| Self(without_written_defaults(settings)))
    }
}

/// Up to version 5, a save wrote out the two defaults that follow from the method.
fn without_written_defaults(mut settings: Settings) -> Settings {
    let usual = Settings {
        method: settings.method,
        ..Settings::default()
    };
    if settings.version <= 5 && settings.outer_momentum == usual.outer_momentum() {
        settings.keys.remove("outer_momentum");
    }
    if settings.version <= 5 && settings.dense_below == usual.dense_below() {
        settings.keys.remove("dense_below");
    }
    settings.keys.remove("version");
    settings
}

struct SettingsVisitor;

impl<'de> Visitor<'de> for SettingsVisitor {
    type Value = Settings;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("the settings of an optimizer")
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Settings, A::Error> {
        let mut seen = BTreeSet::new();
        let mut settings = Settings::deserialize(MapAccessDeserializer::new(Keys(map, &mut seen)))?;
        if !seen.contains("keys") {
            settings.keys = seen;
        }
        Ok(settings)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut rest: A) -> Result<Settings, A::Error> {
        let version: Option<u32> = rest.next_element()?;
        let count = version.and_then(|version| FIELD_COUNTS.get(version.checked_sub(1)? as usize));
        let left = count.map_or(0, |count| count - 1);
        let mut settings = Settings::deserialize(SeqAccessDeserializer::new(Fields {
            version,
            rest,
            left,
        }))?;
        if settings.version <= 5 {
            settings.keys = settings.to_map().into_iter().map(|(key, _)| key).collect();
        }
        Ok(settings)
    }
}

/// Notes the keys of a map as they pass.
struct Keys<'a, A>(A, &'a mut BTreeSet<String>);

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Keys<'_, A> {
    type Error = A::Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, A::Error> {
        let Some(key) = self.0.next_key::<String>()? else {
            return Ok(None);
        };
        self.1.insert(plain_name(&key));
        seed.deserialize(plain_name(&key).into_deserializer())
            .map(Some)
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, A::Error> {
        self.0.next_value_seed(seed)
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
