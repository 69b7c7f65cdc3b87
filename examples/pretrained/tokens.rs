//! The folder's tokenizer.

use std::path::Path;

use anyhow::{Result, anyhow, bail};
use tokenizers::{EncodeOptions, Override, Tokenizer};

use crate::pretrained::read_text;

pub fn read(folder: &Path) -> Result<Tokenizer> {
    let file = folder.join("tokenizer.json");
    tokenizers::from_str(&read_text(&file)?)
        .map_err(|error| anyhow!("cannot use {}: {error}", file.display()))
}

/// All of `text`, with no padding. The model has `vocabulary` tokens.
pub fn encode(tokenizer: &Tokenizer, text: &str, vocabulary: usize) -> Result<Vec<u32>> {
    let mut options = EncodeOptions::default();
    (options.padding, options.truncation) = (Override::Off, Override::Off);
    let encoded = tokenizer
        .encode(text, &options)
        .wait()
        .map_err(|error| anyhow!(error))?;
    let ids = encoded[0].ids().to_vec();
    if let Some(id) = ids.iter().find(|&&id| id as usize >= vocabulary) {
        bail!("the tokenizer gives token {id}, and the model has only {vocabulary}");
    }
    Ok(ids)
}
