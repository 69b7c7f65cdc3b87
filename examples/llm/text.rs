//! What a language model is used for: writing text, and scoring it.

use std::time::Instant;

use anyhow::{Result, ensure};
use burn::prelude::*;

use super::models::Model;

const NOT_FINITE: &str = "the logits are not finite; check the model's weights, or run its folder \
    with --precision f32, whose cache holds keys and values beyond 65,504";

pub struct Speeds {
    pub prompt_tokens_per_s: f64,
    pub tokens_per_s: f64,
}

/// Gives `emit` up to `count` tokens, each the likeliest. It returns whether to go on.
pub fn generate(
    model: &Model,
    prompt: &[u32],
    count: usize,
    mut emit: impl FnMut(u32) -> Result<bool>,
) -> Result<Speeds> {
    ensure!(!prompt.is_empty(), "the prompt has no tokens");
    let (len, context) = (prompt.len(), model.context);
    ensure!(
        len.saturating_add(count) <= context,
        "a prompt of {len} tokens and --tokens {count} are more than the model's {context}"
    );
    let mut cache = model.cache(len + count);
    let mut next = |ids: &[u32]| {
        let start = Instant::now();
        let logits = model.logits(ids, 1, &mut cache);
        let total = logits.clone().sum().into_scalar::<f32>();
        ensure!(total.is_finite(), NOT_FINITE);
        let token = logits.argmax(1).into_scalar::<u32>();
        Ok((token, start.elapsed().as_secs_f64()))
    };
    let (mut token, prompt_seconds) = next(prompt)?;
    let (mut steps, mut seconds) = (0, 0.0);
    // Each token is followed by a step, the last one too, so that there is always one to time.
    while steps < count {
        let goes_on = emit(token)?;
        let step = next(&[token])?;
        (token, steps, seconds) = (step.0, steps + 1, seconds + step.1);
        if !goes_on {
            break;
        }
    }
    Ok(Speeds {
        prompt_tokens_per_s: len as f64 / prompt_seconds,
        tokens_per_s: steps as f64 / seconds,
    })
}

/// Cuts `ids` into windows, and scores every token of each but its first.
pub fn perplexity(model: &Model, ids: &[u32], window: usize) -> Result<f64> {
    ensure!(
        ids.len() > 1,
        "the text for --perplexity has fewer than two tokens"
    );
    let (mut loss, mut count) = (0.0, 0);
    for ids in ids.chunks(window).filter(|ids| ids.len() > 1) {
        let len = ids.len() - 1;
        let logits = model.logits(&ids[..len], len, &mut model.cache(len));
        let targets = Tensor::<1, Int>::from_data(&ids[1..], &logits.device()).unsqueeze_dim(1);
        let shifted = logits.clone() - logits.max_dim(1);
        let chosen = shifted.clone().gather(1, targets);
        loss += (shifted.exp().sum_dim(1).log() - chosen)
            .sum()
            .into_scalar::<f64>();
        count += len;
    }
    ensure!(loss.is_finite(), NOT_FINITE);
    Ok((loss / count as f64).exp())
}
