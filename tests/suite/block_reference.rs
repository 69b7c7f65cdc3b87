//! A plain reader of weights in blocks, written from `docs/formats.md`.

use burn::prelude::*;
use burn::tensor::Bytes;
use burn_compress::LinearPrecision;

pub const BLOCK_PRECISIONS: [LinearPrecision; 2] =
    [LinearPrecision::Int8Blocks, LinearPrecision::Int4Blocks];
const LEVELS: [i8; 16] = [
    -65, -51, -40, -31, -23, -15, -8, -2, 5, 11, 18, 25, 33, 42, 54, 72,
];

pub type Block = [f64; 64];

/// The name and the bytes of each tensor in a module's record, sorted.
pub fn tensors_of(module: impl Module) -> Vec<(String, Vec<u8>)> {
    let bytes = Bytes::from_bytes_vec(module.into_record().into_bytes().unwrap().to_vec());
    let tensors = burn_pack::Reader::from_bytes(bytes)
        .unwrap()
        .into_tensors()
        .unwrap();
    let parts = tensors
        .into_iter()
        .map(|tensor| tensor.into_parts().unwrap());
    let mut tensors: Vec<_> = parts
        .map(|(name, .., bytes)| (name, bytes.to_vec()))
        .collect();
    tensors.sort();
    tensors
}

pub struct Stored {
    means: Vec<f64>,
    factors: Vec<f64>,
    /// For each channel, each block's codes and scale.
    pub channels: Vec<Vec<(Block, f64)>>,
}

impl Stored {
    pub fn of(frozen: impl Module) -> Self {
        let tensors = tensors_of(frozen);
        let find = |name: &str| Some(&tensors.iter().find(|tensor| tensor.0 == name)?.1);
        let terms = bf16s(find("input_bits").unwrap());
        let (means, factors): (Vec<_>, Vec<_>) =
            terms.chunks(2).map(|pair| (pair[0], pair[1])).unzip();
        let (blocks, int8) = (means.len().div_ceil(64), find("int8_blocks_v1"));
        let block_bytes = if int8.is_some() { 64 } else { 32 };
        let code = |bytes: &[u8], index: usize| match int8 {
            Some(_) => bytes[index % 16 * 4 + index / 16] as i8,
            None => {
                LEVELS[usize::from(bytes[index % 8 * 4 + index / 16] >> (index / 8 % 2 * 4) & 15)]
            }
        };
        let channel = |row: &[u8]| {
            let (codes, scales) = row.split_at(blocks * block_bytes);
            let block = |bytes| std::array::from_fn(|index| code(bytes, index).into());
            codes
                .chunks(block_bytes)
                .map(block)
                .zip(bf16s(scales))
                .collect()
        };
        let rows = int8.or(find("int4_blocks_v1")).unwrap();
        let rows = rows.chunks(blocks * block_bytes + 4 * blocks.div_ceil(2));
        Self {
            means,
            factors,
            channels: rows.map(channel).collect(),
        }
    }

    /// A row of weights for each channel.
    pub fn rows(&self) -> Vec<f32> {
        let mut rows = Vec::new();
        for blocks in &self.channels {
            let values = blocks
                .iter()
                .flat_map(|(codes, scale)| hadamard(codes).map(|value| value * scale));
            let terms = self.factors.iter().zip(&self.means);
            rows.extend(
                values
                    .zip(terms)
                    .map(|(value, (factor, mean))| (value * factor + mean) as f32),
            );
        }
        rows
    }

    /// With no bias.
    pub fn forward(&self, input: &[f32]) -> Vec<f32> {
        let mut output = Vec::new();
        for row in input.chunks(self.means.len()) {
            let times = |terms: &[f64]| -> Vec<f64> {
                row.iter()
                    .zip(terms)
                    .map(|(&x, term)| f64::from(x) * term)
                    .collect()
            };
            let offset: f64 = times(&self.means).iter().sum();
            let row: Vec<_> = times(&self.factors)
                .chunks(64)
                .map(|block| rounded(hadamard(block)))
                .collect();
            for blocks in &self.channels {
                let product = |(x, (codes, scale)): (&Block, &(Block, f64))| {
                    scale * x.iter().zip(codes).map(|(x, code)| x * code).sum::<f64>()
                };
                output.push((offset + row.iter().zip(blocks).map(product).sum::<f64>()) as f32);
            }
        }
        output
    }
}

fn bf16s(bytes: &[u8]) -> Vec<f64> {
    let halves = bytes.as_chunks().0.iter();
    halves
        .map(|&half| half::bf16::from_le_bytes(half).to_f64())
        .collect()
}

fn hadamard(values: &[f64]) -> Block {
    let sign = |bits: usize| [1.0, -1.0][bits.count_ones() as usize % 2];
    std::array::from_fn(|i| {
        values
            .iter()
            .enumerate()
            .map(|(j, value)| sign(i & j) * value)
            .sum()
    })
}

pub fn largest_group_norm(block: &Block) -> f64 {
    let squares = |group: usize| {
        block[group / 4 * 32..][..32]
            .iter()
            .skip(group % 4)
            .step_by(4)
            .map(|x| x * x)
            .sum()
    };
    (0..8).map(squares).fold(0.0, f64::max).sqrt()
}

/// An input's block, as its codes times their scale.
fn rounded(block: Block) -> Block {
    let pairs = (0..16)
        .chain(32..48)
        .map(|index| block[index] + block[index + 16]);
    let widest = pairs.chain(block).map(f64::abs).fold(0.0, f64::max);
    let scale = (widest / 127.0).max(largest_group_norm(&block) / 158.5);
    block.map(|value| {
        if scale > 0.0 {
            (value / scale).round() * scale
        } else {
            0.0
        }
    })
}

/// The relative L2 distance.
pub fn distance(actual: &[f32], expected: &[f32]) -> f64 {
    assert_eq!(actual.len(), expected.len());
    let pairs = actual
        .iter()
        .zip(expected)
        .map(|(&a, &e)| (f64::from(a), f64::from(e)));
    let (apart, size) = pairs.fold((0.0, 0.0), |(apart, size), (a, e)| {
        (apart + (a - e).powi(2), size + e * e)
    });
    (apart / size).sqrt()
}

#[track_caller]
pub fn assert_within(actual: &[f32], expected: &[f32], limit: f64) {
    let distance = distance(actual, expected);
    assert!(
        distance <= limit,
        "the distance is {distance:e}, and the limit {limit:e}"
    );
}
