//! Without these, our 16-bit codes and products could drift from CNTK's.

use burn::prelude::*;
use burn_compress::{QuantizedMultiplier, SymmetricQuantizer};
use serde::Deserialize;

use crate::cntk::{from_hex, read_cases};
use crate::support::{Real, assert_close, for_each_float, is_exact, tensor, values};

on_every_backend!(codes_match_the_vectors, products_match_the_vectors);

#[derive(Deserialize)]
struct QuantizerCase {
    name: String,
    bit_shift: u32,
    input: String,
    quantized: String,
    inverse_scale: String,
    dequantized: String,
}

#[derive(Deserialize)]
struct MultiplierCase {
    name: String,
    m: usize,
    k: usize,
    n: usize,
    bit_shift_a: u32,
    bit_shift_b: u32,
    a: String,
    b: String,
    a_quantized: String,
    b_quantized: String,
    c: String,
}

#[track_caller]
fn assert_matches<T: Real, const D: usize>(actual: Tensor<D>, expected: &str, name: &str) {
    let (is_exact, expected) = (is_exact(&actual.device()), from_hex::<T>(expected));
    let actual = values::<T, D>(actual);
    if is_exact {
        let bytes = |values| bytemuck::cast_slice::<T, u8>(values);
        assert!(
            bytes(&actual) == bytes(&expected),
            "{name}: {actual:?} is not {expected:?}"
        );
    }
    let largest = expected
        .iter()
        .fold(0.0, |largest, value| value.wide().abs().max(largest));
    assert_close(&actual, &expected, 16.0 * T::epsilon().wide() * largest);
}

#[track_caller]
fn assert_codes<const D: usize>(actual: Tensor<D, Int>, expected: &str, name: &str) {
    assert_eq!(
        actual.try_into_vec_as::<i16>().unwrap(),
        from_hex::<i16>(expected),
        "{name}"
    );
}

fn codes_match_the_vectors(device: &Device) {
    fn test<T: Real>(device: &Device) {
        for case in read_cases::<T, QuantizerCase>("symmetric_quantizer.json") {
            let input = from_hex::<T>(&case.input);
            let quantizer = SymmetricQuantizer::new(case.bit_shift).unwrap();
            let quantized = quantizer
                .quantize(tensor(&input, [input.len()], device))
                .unwrap();
            assert_codes(quantized.codes(), &case.quantized, &case.name);
            assert_matches::<T, 1>(quantized.scale(), &case.inverse_scale, &case.name);
            assert_matches::<T, 1>(quantized.unquantize(), &case.dequantized, &case.name);
        }
    }
    for_each_float!(test(device));
}

fn products_match_the_vectors(device: &Device) {
    fn test<T: Real>(device: &Device) {
        for case in read_cases::<T, MultiplierCase>("quantized_multiplier.json") {
            // CNTK's matrices are column-major.
            let matrix = |hex, dims| tensor::<T, 2>(&from_hex(hex), dims, device).transpose();
            let (a, b) = (
                matrix(&case.a, [case.k, case.m]),
                matrix(&case.b, [case.n, case.k]),
            );
            let [of_a, of_b] = [case.bit_shift_a, case.bit_shift_b]
                .map(|shift| SymmetricQuantizer::new(shift).unwrap());
            for (quantizer, matrix, expected) in
                [(of_a, &a, &case.a_quantized), (of_b, &b, &case.b_quantized)]
            {
                let codes = quantizer.quantize(matrix.clone()).unwrap().codes();
                assert_codes(codes.transpose(), expected, &case.name);
            }

            let plain = QuantizedMultiplier::new(of_a, of_b);
            let (mut with_a, mut with_b) = (plain.clone(), plain.clone());
            with_a.set_constant_a(a.clone()).unwrap();
            with_b.set_constant_b(b.clone()).unwrap();
            for product in [
                plain.multiply(a.clone(), b.clone()),
                with_a.multiply_constant(b),
                with_b.multiply_constant(a),
            ] {
                assert_matches::<T, 2>(product.unwrap().transpose(), &case.c, &case.name);
            }
        }
    }
    for_each_float!(test(device));
}
