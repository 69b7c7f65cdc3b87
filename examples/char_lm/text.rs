//! A text as windows of tokens.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use burn::prelude::*;

/// Tokens that the model sees at once.
pub const CONTEXT: usize = 64;

/// The last tenth is held out.
const HELD_OUT_DIVISOR: usize = 10;

/// A token is a byte, so any encoding will do.
pub struct Text {
    pub train: Windows,
    pub validation: Windows,
    /// The number of distinct bytes.
    pub vocabulary: usize,
}

/// Consecutive windows, each with the token after it.
pub struct Windows(Vec<u8>);

pub struct Batch {
    pub inputs: Tensor<2, Int>,
    pub targets: Tensor<2, Int>,
}

impl Text {
    pub fn load(path: &Path) -> Result<Self> {
        let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        let least = HELD_OUT_DIVISOR * (CONTEXT + 1);
        ensure!(
            bytes.len() >= least,
            "{} has {} bytes, and it takes {least}",
            path.display(),
            bytes.len()
        );

        let mut is_used = [false; 256];
        bytes
            .iter()
            .for_each(|&byte| is_used[usize::from(byte)] = true);
        let used_below = |byte: usize| is_used[..byte].iter().filter(|&&is_used| is_used).count();
        let token_of: [u8; 256] = std::array::from_fn(|byte| used_below(byte) as u8);
        let mut tokens: Vec<u8> = bytes
            .iter()
            .map(|&byte| token_of[usize::from(byte)])
            .collect();
        let held_out = tokens.split_off(tokens.len() - tokens.len() / HELD_OUT_DIVISOR);
        Ok(Self {
            train: Windows(tokens),
            validation: Windows(held_out),
            vocabulary: used_below(256),
        })
    }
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
