//! PEFT's `adapter_config.json`.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// These keys say how the adapters were made or trained, or which layers have one, which the tensors show too.
const HARMLESS: [&str; 19] = [
    "auto_mapping",
    "base_model_name_or_path",
    "corda_config",
    "ensure_weight_tying",
    "eva_config",
    "exclude_modules",
    "fan_in_fan_out",
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "lora_dropout",
    "megatron_core",
    "modules_to_save",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "target_modules",
    "task_type",
];

#[derive(Serialize, Deserialize)]
pub(super) struct Config {
    peft_type: String,
    pub r: NonZeroUsize,
    lora_alpha: f64,
    #[serde(default)]
    use_rslora: bool,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

impl Config {
    pub fn new(
        r: NonZeroUsize,
        scale: f64,
        targets: Vec<String>,
        saved_whole: Vec<String>,
    ) -> Self {
        let lists = [
            ("target_modules", targets),
            ("modules_to_save", saved_whole),
        ];
        let lists = lists.into_iter().filter(|(_, list)| !list.is_empty());
        Self {
            peft_type: "LORA".into(),
            r,
            lora_alpha: scale * r.get() as f64,
            use_rslora: false,
            others: lists.map(|(key, list)| (key.into(), list.into())).collect(),
        }
    }

    pub fn scale(&self) -> f64 {
        let rank = self.r.get() as f64;
        self.lora_alpha / if self.use_rslora { rank.sqrt() } else { rank }
    }

    /// Names a setting under which an adapter would do anything but add its scaled product.
    pub fn check(&self) -> Result<(), String> {
        if self.peft_type != "LORA" {
            return Err(format!(
                "`peft_type` is {}, and only LORA is supported",
                self.peft_type
            ));
        }
        let is_plain = |(key, value): &(&String, &Value)| match (key.as_str(), value) {
            (key, _) if HARMLESS.contains(&key) => true,
            ("bias", Value::String(bias)) => bias == "none",
            // The other ways change the base's weights too.
            ("init_lora_weights", Value::String(way)) => {
                ["gaussian", "eva", "orthogonal"].contains(&way.as_str())
            }
            ("init_lora_weights", Value::Bool(_)) | (_, Value::Null | Value::Bool(false)) => true,
            (_, Value::Object(entries)) => entries.is_empty(),
            (_, Value::Array(items)) => items.is_empty(),
            _ => false,
        };
        match self.others.iter().find(|entry| !is_plain(entry)) {
            Some((key, value)) => Err(format!("`{key}` is {value}, which is not supported")),
            None => Ok(()),
        }
    }
}
