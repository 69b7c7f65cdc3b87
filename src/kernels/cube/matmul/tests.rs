//! The test suite reaches only the kernel that a device prefers for a shape, and cannot tell which
//! it was. This runs each int8 kernel that the device has.

use burn::tensor::{DType, Shape};

use super::tensor_cores::{Strategy, launch_fastest};
use super::{Operands, few_rows, tiled};
use crate::kernels::cube::launch::{cube_units, fill_with_zeros, test_tensor};
use crate::kernels::cube::symmetric::encode_rows;
use crate::layout::{Encoding, Precision, Product, Width};

/// Each line reaches 127, so its scale is one. The first two are constant at the ends of the range.
fn extreme_codes(lines: usize, len: usize) -> Vec<i64> {
    let code = |index: usize| match (index / len, index % len) {
        (1, _) => -127,
        (0, _) | (_, 0) => 127,
        _ => (index * index % 509) as i64 / 2 - 127,
    };
    (0..lines * len).map(code).collect()
}

#[test]
fn every_kernel_equals_i64() {
    let matrix = |codes: &[i64], len: usize| {
        let floats: Vec<_> = codes.iter().map(|&code| code as f32).collect();
        test_tensor(&floats, Shape::new([codes.len() / len, len]), DType::F32)
    };
    let (encoding, precision) = (Encoding::PerLine(Width::I8), Precision::F32);

    for [rows, len, channels] in [[1, 2100, 37], [17, 33, 15], [65, 1040, 68], [300, 200, 270]] {
        let (input, weights) = (extreme_codes(rows, len), extreme_codes(channels, len));
        let dot = |row: &[i64], channel: &[i64]| {
            row.iter().zip(channel).map(|(x, w)| x * w).sum::<i64>() as f32
        };
        let expected = input
            .chunks(len)
            .flat_map(|row| weights.chunks(len).map(move |channel| dot(row, channel)));
        let mut expected: Vec<_> = expected.collect();

        let (words, scales) = encode_rows(matrix(&weights, len), encoding, precision);
        let bias = matrix(&vec![0; channels], channels);
        let mut operands = Operands::new(
            matrix(&input, len),
            [words, scales, bias],
            Product::INT8,
            precision,
        );
        if rows != 65 {
            // Each output then gains its row's number times its channel's.
            let numbers = |count: usize| matrix(&(0..count as i64).collect::<Vec<_>>(), count);
            (operands.offsets, operands.parts) = (numbers(rows), numbers(channels));
            operands.finish.has_parts = true;
            for (index, sum) in expected.iter_mut().enumerate() {
                *sum += (index / channels * (index % channels)) as f32;
            }
        }
        let output = &operands.output;
        let check = |name: &str, launch: &dyn Fn(&Operands)| {
            fill_with_zeros(output);
            launch(&operands);
            let bytes = output.client.read_one(output.handle.clone()).unwrap();
            assert!(
                bytemuck::cast_slice::<u8, f32>(&bytes) == expected,
                "{name}, {rows}x{len}x{channels}"
            );
        };
        check("few rows", &few_rows::launch);
        if cube_units(output) >= tiled::UNITS {
            check("tiled", &tiled::launch);
            check("autotuned", &launch_fastest);
            for strategy in Strategy::all(output) {
                check(&strategy.to_string(), &|operands| strategy.launch(operands));
            }
        }
    }
}
