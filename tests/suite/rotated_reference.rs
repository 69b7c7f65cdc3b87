//! A plain reader of rotated weights, written from `docs/formats.md`.

use burn::prelude::*;

use crate::block_reference::tensors_of;
use crate::blocks::product;

pub struct Stored {
    codes: Vec<Vec<f64>>,
    scales: Vec<f64>,
    parts: Vec<f64>,
    pub direction: Vec<f64>,
    pub spreads: Vec<f64>,
    pub is_masked: bool,
}

impl Stored {
    pub fn of(frozen: impl Module) -> Self {
        let tensors = tensors_of(frozen);
        let find = |name: &str| &tensors.iter().find(|tensor| tensor.0 == name).unwrap().1;
        let floats = |name| {
            let words = find(name).as_chunks().0.iter();
            Vec::from_iter(words.map(|&word| f64::from(f32::from_le_bytes(word))))
        };
        let scales: Vec<f64> = floats("scale_bits").iter().map(|scale| -scale).collect();
        let (terms, codes) = (floats("term_bits"), find("int8_rotated_v1"));
        let (parts, rest) = terms.split_at(scales.len());
        let (direction, spreads) = rest.split_at(rest.len() / 2);
        let channel = |row: &[u8]| row.iter().map(|&code| f64::from(code as i8)).collect();
        Self {
            codes: codes
                .chunks(codes.len() / scales.len())
                .map(channel)
                .collect(),
            scales,
            parts: parts.into(),
            direction: direction.into(),
            spreads: spreads.iter().map(|spread| spread.abs()).collect(),
            is_masked: spreads.iter().all(|spread| spread.is_sign_negative()),
        }
    }

    /// A row of weights for each channel.
    pub fn rows(&self) -> Vec<f32> {
        let mut rows = Vec::new();
        for ((codes, scale), part) in self.codes.iter().zip(&self.scales).zip(&self.parts) {
            let rest = match self.is_masked {
                true => codes.clone(),
                false => Vec::from_iter((0..).zip(transformed(codes)).map(|(k, x)| sign(k) * x)),
            };
            rows.extend(
                (0..self.spreads.len())
                    .map(|k| (part * self.direction[k] + scale * self.spreads[k] * rest[k]) as f32),
            );
        }
        rows
    }

    /// Without the bias.
    pub fn forward(&self, input: &[f32]) -> Vec<f32> {
        if self.is_masked {
            return product(input, &self.rows(), self.spreads.len());
        }
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        let mut output = Vec::new();
        for row in input.chunks(self.spreads.len()) {
            let row: Vec<f64> = row.iter().copied().map(f64::from).collect();
            let mut evened = vec![0.0; self.codes[0].len()];
            for (k, value) in row.iter().enumerate() {
                evened[k] = value * self.spreads[k] * sign(k);
            }
            let rotated = transformed(&evened);
            let step = rotated
                .iter()
                .fold(1e-300, |largest, x| x.abs().max(largest))
                / 127.0;
            let rounded: Vec<f64> = rotated.iter().map(|x| (x / step).round() * step).collect();
            let offset = dot(&row, &self.direction);
            let channels = self.codes.iter().zip(&self.scales).zip(&self.parts);
            output.extend(channels.map(|((codes, scale), part)| {
                (dot(&rounded, codes) * scale + offset * part) as f32
            }));
        }
        output
    }
}

fn sign(k: usize) -> f64 {
    let pairs = (0..4).filter(|pair| k >> (2 * pair) & 3 == 3);
    (-1f64).powi(pairs.count() as i32)
}

fn transformed(mut line: &[f64]) -> Vec<f64> {
    let mut result = Vec::new();
    while !line.is_empty() {
        let block = line.split_off(..256.min(1 << line.len().ilog2())).unwrap();
        for i in 0..block.len() {
            let terms = block.iter().enumerate();
            let terms = terms.map(|(k, x)| {
                if (i & k).count_ones() % 2 == 0 {
                    *x
                } else {
                    -x
                }
            });
            result.push(terms.sum::<f64>() / (block.len() as f64).sqrt());
        }
    }
    result
}
