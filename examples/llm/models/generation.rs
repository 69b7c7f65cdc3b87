//! What a folder says about writing text.

use std::path::Path;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::pretrained::read_optional;

const FILE: &str = "generation_config.json";

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "a token id must be a whole number, or a list of them"
)]
enum Ids {
    One(u32),
    Several(Vec<u32>),
}

pub struct Generation {
    pub stop_tokens: Vec<u32>,
    /// The settings under which `transformers` would write anything but the likeliest token.
    pub unsupported: Vec<String>,
}

impl Generation {
    pub fn read(folder: &Path) -> Result<Self> {
        let own: Option<Map<String, Value>> = read_optional(folder, FILE)?;
        let mut unsupported = Vec::from_iter(
            own.iter()
                .flatten()
                .filter(|(key, value)| !is_harmless(key, value)),
        );
        // These count only beside `do_sample`.
        unsupported
            .retain(|(key, _)| !["temperature", "top_k", "top_p", "min_p"].contains(&key.as_str()));
        let unsupported = unsupported
            .into_iter()
            .map(|(key, value)| format!("{key} = {value}"))
            .collect();

        let (file, settings) = match own {
            Some(own) => (FILE, own),
            None => (
                "config.json",
                read_optional(folder, "config.json")?.unwrap_or_default(),
            ),
        };
        let ids = Option::deserialize(settings.get("eos_token_id").unwrap_or(&Value::Null));
        let stop_tokens = match ids.with_context(|| format!("cannot use eos_token_id of {file}"))? {
            Some(Ids::One(id)) => vec![id],
            Some(Ids::Several(ids)) => ids,
            None => Vec::new(),
        };
        Ok(Self {
            stop_tokens,
            unsupported,
        })
    }
}

fn is_harmless(key: &str, value: &Value) -> bool {
    let neutral = match key {
        // `--tokens` takes the place of the lengths.
        "_from_model_config"
        | "transformers_version"
        | "use_cache"
        | "max_length"
        | "max_new_tokens"
        | "bos_token_id"
        | "eos_token_id"
        | "pad_token_id" => return true,
        "num_beams" | "repetition_penalty" | "length_penalty" => 1.0,
        _ => 0.0,
    };
    [Value::Null, json!(false), json!([])].contains(value) || value.as_f64() == Some(neutral)
}
