//! The test suite reaches only the kernels that this CPU prefers. This runs all that it has.

use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};

use super::{Codes, Cpu, Weights, multiply_codes, multiply_floats};
use crate::kernels::cpu::{panels::Panels, symmetric};
use crate::layout::{Encoding, Product, Width};

fn product(encoding: Encoding) -> Product {
    Product {
        input: Some(encoding),
        is_input_scale_first: false,
    }
}

fn words(codes: &[i16], len: usize, width: Width) -> Vec<i32> {
    let mut bytes = Vec::new();
    for row in codes.chunks(len) {
        let end = bytes.len() + 4 * width.row_words(len);
        let code_bytes = |code: &i16| code.to_le_bytes().into_iter().take(width.bits() / 8);
        bytes.extend(row.iter().flat_map(code_bytes));
        bytes.resize(end, 0);
    }
    let words = bytes.as_chunks().0.iter();
    words.map(|&word| i32::from_le_bytes(word)).collect()
}

/// The first lines are constant at each end of the range, and the next mix the ends with others.
/// From the fourth, large codes are rare enough for AVX2 to keep its own kernel.
fn extreme_codes(lines: usize, len: usize, [low, high]: [i16; 2]) -> Vec<i16> {
    let mut rng = ChaCha8Rng::seed_from_u64((lines * len) as u64);
    let mut code = |line| match (line, rng.random_range(0..3)) {
        (0, _) | (2, 0) => low,
        (1, _) | (2, 1) => high,
        (2, _) => rng.random_range(low..=high),
        _ if rng.random_ratio(1, 40) => rng.random_range(low..=high),
        _ => rng.random_range(low / 2..=high / 2),
    };
    (0..lines * len).map(|index| code(index / len)).collect()
}

fn check_against_i64(width: Width, [rows, len, channels]: [usize; 3]) {
    let top = Encoding::PerLine(width).top() as i16;
    let input = extreme_codes(rows, len, [-top, top]);
    let weights = extreme_codes(channels, len, [-top - 1, top]);
    check_codes(width, &input, &weights, len);
}

fn check_codes(width: Width, input: &[i16], weights: &[i16], len: usize) {
    let (rows, channels) = (input.len() / len, weights.len() / len);
    let mut expected = Vec::new();
    for row in input.chunks(len) {
        for channel in weights.chunks(len) {
            let products = row.iter().zip(channel);
            let sum: i64 = products.map(|(&x, &w)| i64::from(x) * i64::from(w)).sum();
            expected.push(sum as f64);
        }
    }

    let input = Codes {
        words: &words(input, len, width),
        scales: &vec![1.0; rows],
        offsets: &[],
        sums: &[],
    };
    let mut panels = Panels::from_rows(&words(weights, len, width), width.row_words(len), width);
    let weights = Weights {
        panels: panels.steps().as_flattened(),
        scales: &vec![1.0; channels],
        bias: &vec![0.0; channels],
        parts: None,
    };
    for cpu in Cpu::supported() {
        let actual = multiply_codes::<f64>(cpu, input, &weights, product(Encoding::PerLine(width)));
        assert!(
            actual == expected,
            "{cpu:?}, {width:?}, {rows}x{len}x{channels}"
        );
    }
}

#[test]
fn every_kernel_equals_i64_around_each_tile_edge() {
    for width in [Width::I8, Width::I16] {
        for rows in (1..=13).chain([16, 17]) {
            check_against_i64(width, [rows, 33, 81]);
        }
        for channels in [1, 15, 16, 17, 32, 63, 64, 65] {
            check_against_i64(width, [17, 15, channels]);
        }
        for len in [1, 16, 17, 512, 513] {
            check_against_i64(width, [17, len, 3]);
        }
        check_against_i64(width, [241, 4, 3]);
    }
}

/// AVX2 adds four products in 16 bits: two neighbours, and the same two of the next word. Each
/// row has one such group, so that too few are spilled for another kernel to take over.
#[test]
fn every_kernel_equals_i64_where_i16_would_overflow() {
    const VALUES: [i16; 7] = [-127, -65, -64, 0, 1, 64, 127];
    const GROUP: [usize; 4] = [0, 1, 4, 5];
    let (len, rows) = (64, VALUES.len().pow(4));
    let mut input = vec![0; rows * len];
    for (index, row) in input.chunks_mut(len).enumerate() {
        let start = index % 8 * 8 + index / 8 % 2 * 2;
        for (slot, offset) in (0..).zip(GROUP) {
            row[start + offset] = VALUES[index / VALUES.len().pow(slot) % VALUES.len()];
        }
    }
    let weight = |index: usize| {
        let (channel, slot) = (index / len, index % 2 + index / 4 % 2 * 2);
        [-128, 127][channel >> slot & 1]
    };
    let weights: Vec<i16> = (0..16 * len).map(weight).collect();
    check_codes(Width::I8, &input, &weights, len);
}

#[test]
fn every_kernel_equals_i64_where_i32_would_overflow() {
    let longest_in_i32 = 4 * Width::I32_ROW_WORDS;
    check_against_i64(Width::I8, [8, longest_in_i32, 2]);
    check_against_i64(Width::I8, [1, longest_in_i32, 2]);
    check_against_i64(Width::I8, [1, 140_000, 2]);
    check_against_i64(Width::I16, [1, 140_000, 2]);
}

/// Everything from floats to floats, in each arithmetic.
fn outputs(cpu: Cpu, [rows, len, channels]: [usize; 3]) -> Vec<Vec<f32>> {
    let mut rng = ChaCha8Rng::seed_from_u64(1);
    let mut random =
        |count| -> Vec<f32> { (0..count).map(|_| rng.random_range(-1.0..1.0)).collect() };
    let (input, weights, bias) = (random(rows * len), random(len * channels), random(channels));
    let mut outputs = Vec::new();
    for encoding in [Encoding::PerLine(Width::I8), Encoding::Whole { shift: 1 }] {
        let (mut panels, scales) =
            symmetric::encode_columns(cpu.level, &weights, channels, encoding);
        let (panels, scales, bias) = (panels.steps().as_flattened(), &scales[..], &bias[..]);
        let weights = Weights {
            panels,
            scales,
            bias,
            parts: None,
        };
        let (words, scales) = symmetric::encode_rows(cpu.level, &input, len, encoding);
        let (codes, width) = (
            Codes {
                words: &words,
                scales: &scales,
                offsets: &[],
                sums: &[],
            },
            encoding.width(),
        );
        outputs.push(multiply_codes(cpu, codes, &weights, product(encoding)));
        if width == Width::I8 {
            outputs.push(multiply_floats(cpu.level, &input, len, &weights));
        }
    }
    outputs
}

#[test]
fn every_instruction_set_gives_the_same_bits() {
    for dims in [[3, 50, 70], [13, 270, 20]] {
        let expected = outputs(Cpu::detect(), dims);
        for cpu in Cpu::supported() {
            assert!(outputs(cpu, dims) == expected, "{cpu:?}, {dims:?}");
        }
    }
}

#[test]
fn threads_give_the_same_bits() {
    let on_threads = |threads, dims| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build();
        pool.unwrap().install(|| outputs(Cpu::detect(), dims))
    };
    // One band of rows, and three of which only the last two are cut.
    for (threads, dims) in [(3, [30, 520, 1100]), (2, [500, 130, 250])] {
        assert!(on_threads(1, dims) == on_threads(threads, dims), "{dims:?}");
    }
}
