//! The settings as a file.

use std::path::Path;

use burn::config::{Config, ConfigError};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use serde_json::Value;

use super::CompressedOptimizerConfig;
use super::settings::{Settings, VERSION};
use super::versions::AnyVersion;

impl Serialize for CompressedOptimizerConfig {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        // A format without keys needs every field, and then the list of those that count.
        if !serializer.is_human_readable() {
            return self.0.filled_in().serialize(serializer);
        }
        serializer.collect_map(self.0.chosen())
    }
}

/// Names the key of a value that is of the wrong type or out of range.
impl<'de> Deserialize<'de> for CompressedOptimizerConfig {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // Burn's `ParamGroup` would pass over a misspelt key.
        let mut ignored = Vec::new();
        let mut note = |key: serde_ignored::Path| ignored.push(key.to_string());
        let deserializer = serde_ignored::Deserializer::new(deserializer, &mut note);
        let AnyVersion(settings) =
            serde_path_to_error::deserialize(deserializer).map_err(de::Error::custom)?;
        if let Some(key) = ignored.first() {
            return Err(de::Error::custom(format!("unknown field `{key}`")));
        }
        settings.validate().map_err(de::Error::custom)?;
        let chosen = Value::Object(settings.chosen().collect());
        Ok(Self(Settings {
            keys: settings.keys,
            ..Settings::deserialize(chosen).map_err(de::Error::custom)?
        }))
    }
}

impl Settings {
    /// The version, and then the settings that the user has set.
    fn chosen(&self) -> impl Iterator<Item = (String, Value)> {
        let chosen = self
            .to_map()
            .into_iter()
            .filter(|(key, _)| self.keys.contains(key));
        [("version".into(), VERSION.into())]
            .into_iter()
            .chain(chosen)
    }
}

impl Config for CompressedOptimizerConfig {
    /// Unlike Burn's, it takes the byte-order mark that some editors write.
    fn load<P: AsRef<Path>>(file: P) -> Result<Self, ConfigError> {
        let file = file.as_ref();
        let missing = |error| ConfigError::FileNotFound(format!("{}: {error}", file.display()));
        let bytes = std::fs::read(file).map_err(missing)?;
        Self::load_binary(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes))
    }
}
