//! The test suite reaches only the kernels that this CPU prefers. This runs all that it has.

use fearless_simd::dispatch;
use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};

use super::rows::Rows;
use super::tile::scale_of;
use super::{Weights, decode, encode, multiply};
use crate::kernels::cpu::isa::Cpu;
use crate::kernels::cpu::panels::Panels;
use crate::layout::{BlockCodes, Blocks};

/// A mean of zero and a factor of one.
const PLAIN_TERMS: u32 = 0x3f80_0000;

fn random(len: usize, seed: u64) -> Vec<f32> {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    (0..len).map(|_| rng.random_range(-1.0..1.0)).collect()
}

/// The block that the transform turns into `rotated`.
fn unrotated(rotated: &[f32]) -> impl Iterator<Item = f32> {
    let sign = |bits: usize| [1.0, -1.0][bits.count_ones() as usize % 2];
    (0..64).map(move |i| (0..64).map(|j| rotated[j] * sign(i & j)).sum::<f32>() / 64.0)
}

fn bytes_of(words: &[i32]) -> impl Iterator<Item = u8> {
    words.iter().flat_map(|word| word.to_le_bytes())
}

/// Adds up the codes one product at a time.
fn plain_product(rows: &Rows, [codes, scales]: &[Vec<i32>; 2], format: Blocks) -> Vec<f32> {
    let count = rows.offsets.len();
    let mut output = Vec::new();
    for row in 0..count {
        let channels = codes.chunks(format.code_words());
        for (codes, scales) in channels.zip(scales.chunks(format.scale_words())) {
            let mut total = rows.offsets[row];
            for (index, words) in codes.chunks(format.codes.block_words()).enumerate() {
                let level = |code: u8| Blocks::LEVELS[usize::from(code & 15)];
                let weights: Vec<i8> = match format.codes {
                    BlockCodes::Int8 => bytes_of(words).map(u8::cast_signed).collect(),
                    BlockCodes::Int4 => {
                        let high = bytes_of(words).map(|byte| byte >> 4);
                        bytes_of(words).chain(high).map(level).collect()
                    }
                };
                let block = &rows.blocks[index * count + row];
                let pairs = bytes_of(&block.words).zip(weights);
                let sum: i32 = pairs.map(|(x, w)| i32::from(x as i8) * i32::from(w)).sum();
                total += sum as f32 * (scale_of(scales[index / 2], index) * block.scale);
            }
            output.push(total);
        }
    }
    output
}

fn check(input: &[f32], matrix: &[f32], len: usize) {
    let (best, terms, channels) = (Cpu::detect(), vec![PLAIN_TERMS; len], matrix.len() / len);
    let rows = dispatch!(best.level, simd => Rows::encode(simd, input, &terms));
    for codes in [BlockCodes::Int8, BlockCodes::Int4] {
        let format = Blocks { codes, len };
        let encoded = encode(best.level, matrix, &terms, format);
        let expected = plain_product(&rows, &encoded, format);
        let [code_width, scale_width] = format.panel_widths();
        let mut codes = Panels::from_rows(&encoded[0], format.code_words(), code_width);
        let mut scales = Panels::from_rows(&encoded[1], format.scale_words(), scale_width);
        let weights = Weights {
            codes: codes.steps().as_flattened(),
            scales: scales.steps().as_flattened(),
            terms: &terms,
            format,
        };
        let (last, last_row) = ([channels as i32 - 1], &matrix[matrix.len() - len..]);
        let decoded = decode(best.level, &weights, &last);
        for cpu in Cpu::supported() {
            let output = multiply(cpu, input, &weights, &vec![0.0; channels]);
            assert!(
                output == expected,
                "{cpu:?}, {format:?}, {channels} channels"
            );
            assert!(encoded[0].ends_with(&encode(cpu.level, last_row, &terms, format)[0]));
            assert_eq!(decode(cpu.level, &weights, &last), decoded);
        }
    }
}

#[test]
fn every_kernel_equals_a_plain_product_around_each_tile_edge() {
    let by_rows = (1..=7).chain([13]).map(|rows| [rows, 65, 33]);
    let by_channels = [1, 16, 17, 48, 65].map(|channels| [7, 5, channels]);
    for [rows, len, channels] in by_rows
        .chain(by_channels)
        .chain([[1, 192, 65], [241, 64, 1]])
    {
        check(&random(rows * len, 1), &random(len * channels, 2), len);
    }
}

/// Rows that equal a channel, or its negative, reach the product of the two norms.
#[test]
fn every_kernel_equals_a_plain_product_where_i16_would_overflow() {
    let patterns: [fn(usize) -> f32; 5] = [
        |_| 1.0,
        |index| [1.0, -1.0][index / 16 % 2],
        |index| f32::from(index == 0),
        |index| f32::from(index == 0 || index == 16),
        |index| [1.0, -1.0, 0.0, 0.0][index / 16] * f32::from(index % 16 == 0),
    ];
    let mut lines = Vec::new();
    for pattern in patterns {
        for sign in [1.0, -1.0] {
            let rotated: Vec<_> = (0..64).map(|index| sign * pattern(index)).collect();
            lines.extend(unrotated(&rotated));
        }
    }
    check(&lines, &lines, 64);
}

#[test]
fn threads_give_the_same_bits() {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(3).build();
    pool.unwrap()
        .install(|| check(&random(9 * 64, 1), &random(64 * 800, 2), 64));
}
