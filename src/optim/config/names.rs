//! Reads the names in a settings file as people type them.

use std::collections::BTreeMap;

use serde::de::{DeserializeOwned, IntoDeserializer};
use serde::{Deserialize, Deserializer};

use crate::layout::plain_name;

struct AnyCase<T>(T);

impl<'de, T: DeserializeOwned> Deserialize<'de> for AnyCase<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // A binary format may have a number in place of the name.
        if !deserializer.is_human_readable() {
            return T::deserialize(deserializer).map(Self);
        }
        T::deserialize(plain_name(&String::deserialize(deserializer)?).into_deserializer())
            .map(Self)
    }
}

pub(super) fn in_any_case<'de, T: DeserializeOwned, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<T, D::Error> {
    AnyCase::deserialize(deserializer).map(|name| name.0)
}

pub(super) fn values_in_any_case<'de, T: DeserializeOwned, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<BTreeMap<String, T>, D::Error> {
    let map = BTreeMap::<String, AnyCase<T>>::deserialize(deserializer)?;
    Ok(map.into_iter().map(|(key, name)| (key, name.0)).collect())
}
