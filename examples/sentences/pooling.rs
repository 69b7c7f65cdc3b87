//! What a folder of `sentence-transformers` says about making one vector of a sentence.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use burn::prelude::*;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::pretrained::{read_optional, refuse_settings};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Pooling {
    #[default]
    Mean,
    First,
    Largest,
}

#[derive(Deserialize)]
struct Stage {
    path: String,
    r#type: String,
}

#[derive(Default, Deserialize)]
pub struct Limits {
    /// Longer sentences are cut.
    pub max_seq_length: Option<usize>,
    #[serde(default)]
    pub do_lower_case: bool,
    transformer_task: Option<String>,
}

#[derive(Default, Deserialize)]
struct TokenizerLimits {
    /// With no limit it is 1e30.
    model_max_length: Option<f64>,
    truncation_side: Option<String>,
}

impl Limits {
    /// The model takes `context` tokens.
    pub fn read(folder: &Path, context: usize) -> Result<Self> {
        let own: Self = read_optional(folder, "sentence_bert_config.json")?.unwrap_or_default();
        let tokenizer: TokenizerLimits =
            read_optional(folder, "tokenizer_config.json")?.unwrap_or_default();
        for (key, value, usual) in [
            (
                "transformer_task",
                &own.transformer_task,
                "feature-extraction",
            ),
            ("truncation_side", &tokenizer.truncation_side, "right"),
        ] {
            ensure!(
                value.as_ref().is_none_or(|value| value == usual),
                "only the {key} {usual} is supported"
            );
        }
        // Newer releases leave the length to the tokenizer.
        let most = tokenizer
            .model_max_length
            .map_or(context, |most| context.min(most as usize));
        Ok(Self {
            max_seq_length: own.max_seq_length.or(Some(most)),
            ..own
        })
    }
}

impl Pooling {
    /// A plain `transformers` folder has the mean.
    pub fn read(folder: &Path) -> Result<Self> {
        let file = "config_sentence_transformers.json";
        let settings: Map<String, Value> = read_optional(folder, file)?.unwrap_or_default();
        refuse_settings(&settings, file, &["default_prompt_name", "truncate_dim"])?;
        if let Some(name) = settings.get("similarity_fn_name").and_then(Value::as_str) {
            ensure!(
                name == "cosine",
                "similarity_fn_name in {file} is {name}, and only cosine is supported"
            );
        }
        let (stages, mut file) = (read_optional::<Vec<Stage>>(folder, "modules.json")?, None);
        for stage in stages.iter().flatten() {
            match stage.r#type.rsplit('.').next() {
                Some("Transformer") if stage.path.is_empty() => {}
                Some("Normalize") => {}
                Some("Pooling") => file = Some(format!("{}/config.json", stage.path)),
                _ => bail!(
                    "modules.json has {} in `{}`, which is not supported",
                    stage.r#type,
                    stage.path
                ),
            }
        }
        let name = file.as_deref().unwrap_or("1_Pooling/config.json");
        match read_optional(folder, name)? {
            Some(config) => Self::of(&config).with_context(|| format!("cannot use {name}")),
            None if stages.is_some() => {
                bail!("modules.json needs a pooling, and there is no {name}")
            }
            None => Ok(Self::Mean),
        }
    }

    /// Older releases write a flag for each mode, and newer ones a name.
    fn of(config: &Map<String, Value>) -> Result<Self> {
        let flags = config.iter().filter(|(_, value)| **value == true);
        let mut modes =
            Vec::from_iter(flags.filter_map(|(key, _)| key.strip_prefix("pooling_mode_")));
        if let Some(named) = config.get("pooling_mode") {
            let names = named
                .as_array()
                .map_or(std::slice::from_ref(named), Vec::as_slice);
            modes = names.iter().filter_map(Value::as_str).collect();
        }
        Ok(match modes[..] {
            ["mean" | "mean_tokens"] => Self::Mean,
            ["cls" | "cls_token"] => Self::First,
            ["max" | "max_tokens"] => Self::Largest,
            _ => bail!("the pooling is {modes:?}, and not one of mean, cls and max"),
        })
    }

    /// Maps `[sentences, tokens, width]` with no padding to `[sentences, width]`.
    pub fn apply(self, states: Tensor<3>) -> Tensor<2> {
        let pooled = match self {
            Self::Mean => states.mean_dim(1),
            Self::First => states.narrow(1, 0, 1),
            Self::Largest => states.max_dim(1),
        };
        pooled.flatten(1, 2)
    }

    /// One sentence's vector, at a length of one.
    pub fn embed(self, states: Tensor<3>) -> Tensor<1> {
        let vector: Tensor<1> = self.apply(states).flatten(0, 1);
        let norm = vector.clone().square().sum().sqrt();
        vector / norm
    }
}
