//! A text as windows of tokens.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use burn::prelude::*;
use unicode_normalization::UnicodeNormalization;

/// Tokens that the model sees at once.
pub const CONTEXT: usize = 64;

/// The last tenth is held out.
const HELD_OUT_DIVISOR: usize = 10;

/// A token is a word, or else a byte, for which any encoding will do.
pub struct Text {
    pub train: Windows,
    pub validation: Windows,
    /// The number of distinct tokens.
    pub vocabulary: usize,
    /// Whether each line ends in two tokens, which makes its loss differ from that of the same text with one.
    pub counts_returns: bool,
}

/// Consecutive windows, each with the token after it.
pub struct Windows(Vec<u16>);

pub struct Batch {
    pub inputs: Tensor<2, Int>,
    pub targets: Tensor<2, Int>,
}

impl Text {
    /// With `words`, it has up to so many tokens for words.
    pub fn load(path: &Path, words: Option<u16>) -> Result<Self> {
        let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        let (unit, mut tokens) = match words {
            Some(most) => {
                let not_text = || format!("--words needs {} in UTF-8", path.display());
                (
                    "words",
                    word_tokens(str::from_utf8(&bytes).with_context(not_text)?, most),
                )
            }
            None => ("bytes", byte_tokens(&bytes)),
        };
        let least = HELD_OUT_DIVISOR * (CONTEXT + 1);
        ensure!(
            tokens.len() >= least,
            "{} has {} {unit}, and it takes {least}",
            path.display(),
            tokens.len()
        );
        let vocabulary = usize::from(tokens.iter().copied().max().unwrap_or_default()) + 1;
        let held_out = tokens.split_off(tokens.len() - tokens.len() / HELD_OUT_DIVISOR);
        Ok(Self {
            train: Windows(tokens),
            validation: Windows(held_out),
            vocabulary,
            counts_returns: words.is_none() && bytes.contains(&b'\r'),
        })
    }
}

fn byte_tokens(bytes: &[u8]) -> Vec<u16> {
    let mut is_used = [false; 256];
    bytes
        .iter()
        .for_each(|&byte| is_used[usize::from(byte)] = true);
    let used_below = |byte: usize| is_used[..byte].iter().filter(|&&is_used| is_used).count();
    let token_of: [u16; 256] = std::array::from_fn(|byte| used_below(byte) as u16);
    bytes
        .iter()
        .map(|&byte| token_of[usize::from(byte)])
        .collect()
}

/// Words in lower case and marks, numbered from the commonest. The rarest share the last token.
fn word_tokens(text: &str, most: u16) -> Vec<u16> {
    let lower: Vec<char> = text
        .trim_start_matches('\u{feff}')
        .to_lowercase()
        // An accent that is stored apart from its letter would end the word.
        .nfc()
        .collect();
    let runs = lower.chunk_by(|first, second| first.is_alphanumeric() && second.is_alphanumeric());
    let words: Vec<&[char]> = runs.filter(|run| !run[0].is_whitespace()).collect();

    let mut counts = BTreeMap::new();
    for &word in &words {
        *counts.entry(word).or_insert(0usize) += 1;
    }
    let mut commonest: Vec<&[char]> = counts.keys().copied().collect();
    commonest.sort_by_key(|word| Reverse(counts[word]));
    let token_of: HashMap<&[char], u16> = commonest.into_iter().zip(0..most).collect();
    let token = |word| token_of.get(word).copied().unwrap_or(most - 1);
    words.iter().map(token).collect()
}

impl Windows {
    pub fn len(&self) -> usize {
        (self.0.len() - 1) / CONTEXT
    }

    pub fn batch(&self, indices: &[usize], device: &Device) -> Batch {
        let tokens = |shift: usize| {
            let windows = indices
                .iter()
                .flat_map(|index| &self.0[index * CONTEXT + shift..][..CONTEXT]);
            let tokens = windows.map(|&token| i32::from(token)).collect();
            Tensor::from_data(TensorData::new(tokens, [indices.len(), CONTEXT]), device)
        };
        Batch {
            inputs: tokens(0),
            targets: tokens(1),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_word_is_one_token_however_its_accent_is_stored() {
        assert_eq!(
            super::word_tokens("Caf\u{e9} cafe\u{301} cafe", 9),
            [0, 0, 1]
        );
    }
}
