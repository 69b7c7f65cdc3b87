//! `QuantizedMultiplier` and its quantizer, where CNTK's overflow, go stale or have no guard.

use burn::prelude::*;
use burn_compress::{Error, QuantizedMultiplier, SymmetricQuantizer};

use crate::integer_reference::{extreme_matrix, product_in_i64};
use crate::support::{
    Real, assert_close, assert_mentions, for_each_float, panic_of, random, tensor, values,
};

on_every_backend!(
    sums_are_exact_at_any_inner_size,
    extreme_magnitudes_give_finite_products,
    one_scale_covers_a_large_tensor,
    a_value_that_is_not_finite_gives_nan,
    empty_operands_work,
    two_constants_are_refused,
    misfits_name_both_operands,
);

/// The product with no constant, with `a` constant and with `b` constant.
fn products<T: Real>(multiplier: &QuantizedMultiplier, a: Tensor<2>, b: Tensor<2>) -> [Vec<T>; 3] {
    let (mut with_a, mut with_b) = (multiplier.clone(), multiplier.clone());
    with_a.set_constant_a(a.clone()).unwrap();
    with_b.set_constant_b(b.clone()).unwrap();
    let dims = [a.dims()[0], b.dims()[1]];
    let plain = multiplier.multiply(a.clone(), b.clone());
    [
        plain,
        with_a.multiply_constant(b),
        with_b.multiply_constant(a),
    ]
    .map(|product| {
        let product = product.unwrap();
        assert_eq!((product.dims(), product.dtype()), (dims, T::dtype()));
        values(product)
    })
}

fn sums_are_exact_at_any_inner_size(device: &Device) {
    fn test<T: Real>(device: &Device) {
        let floats = |codes: &[i64]| {
            codes
                .iter()
                .map(|&code| T::of(code as f64))
                .collect::<Vec<_>>()
        };
        for [m, k, n] in [[2, 8, 2], [5, 1025, 19], [18, 70, 3], [2, 140_000, 2]] {
            let (a, b) = (
                extreme_matrix([m, k], 32767, true),
                extreme_matrix([k, n], 32767, false),
            );
            let expected = floats(&product_in_i64(&a, &b, [m, k, n]));
            let (a, b) = (
                tensor(&floats(&a), [m, k], device),
                tensor(&floats(&b), [k, n], device),
            );
            // In f64 this is far below one.
            let tolerance = T::epsilon().wide() * expected[0].wide();
            for product in products(&QuantizedMultiplier::default(), a, b) {
                assert_close(&product, &expected, tolerance);
            }
        }
    }
    for_each_float!(test(device));
}

fn extreme_magnitudes_give_finite_products(device: &Device) {
    let quantizer = SymmetricQuantizer::new(3).unwrap();
    let multiplier = QuantizedMultiplier::new(quantizer, quantizer);
    let pairs = [
        (8e37f32, 1e-30f32),
        (1e-35, 1e35),
        (1e-42, 1.0),
        (0.0, 8e37),
    ];
    for (a, b) in pairs.into_iter().flat_map(|(a, b)| [(a, b), (b, a)]) {
        let matrices = (
            tensor(&[a; 50], [1, 50], device),
            tensor(&[b; 50], [50, 1], device),
        );
        let expected = 50.0 * (a * b);
        for product in products(&multiplier, matrices.0, matrices.1) {
            assert_close(&product, &[expected], 1e-3 * f64::from(expected) + 1e-36);
        }
    }
}

fn one_scale_covers_a_large_tensor(device: &Device) {
    let mut input = random::<f32>(3 * 30_001, 1);
    input[70_000] = -32767.0 / 4096.0;
    let quantized = SymmetricQuantizer::default()
        .quantize(tensor(&input, [3, 1, 30_001], device))
        .unwrap();
    let expected: Vec<_> = input
        .iter()
        .map(|value| (value * 4096.0).round() as i32)
        .collect();
    assert_eq!(quantized.codes().dims(), [3, 1, 30_001]);
    assert!(quantized.codes().try_into_vec_as::<i32>().unwrap() == expected);
    assert_close(&values(quantized.unquantize()), &input, 0.5 / 4096.0);
}

fn a_value_that_is_not_finite_gives_nan(device: &Device) {
    for bad in [f32::NAN, f32::INFINITY] {
        let (a, b) = (
            tensor(&[1.0, bad, 2.0, 3.0], [2, 2], device),
            Tensor::ones([2, 2], device),
        );
        let quantized = SymmetricQuantizer::default().quantize(a.clone()).unwrap();
        assert_eq!(quantized.codes().try_into_vec_as::<i32>().unwrap(), [0; 4]);
        assert!(quantized.scale().into_scalar::<f32>().is_nan());
        let products = products::<f32>(&QuantizedMultiplier::default(), a, b);
        assert!(products.concat().into_iter().all(f32::is_nan));
    }
}

fn empty_operands_work(device: &Device) {
    for [m, k, n] in [[0, 2, 3], [2, 0, 3], [2, 3, 0]] {
        let (a, b) = (Tensor::ones([m, k], device), Tensor::ones([k, n], device));
        for product in products::<f32>(&QuantizedMultiplier::default(), a, b) {
            assert_eq!(product, vec![0.0; m * n]);
        }
    }
    let quantized = SymmetricQuantizer::default()
        .quantize(Tensor::<2>::ones([0, 3], device))
        .unwrap();
    assert_eq!(
        [quantized.codes().dims(), quantized.unquantize().dims()],
        [[0, 3]; 2]
    );
}

fn two_constants_are_refused(device: &Device) {
    let scalar = |value: f32| tensor(&[value], [1, 1], device);
    let times_two = |multiplier: &QuantizedMultiplier| {
        multiplier
            .multiply_constant(scalar(2.0))
            .map(|product| product.into_scalar::<f32>().round())
    };
    let mut multiplier = QuantizedMultiplier::default();
    assert_mentions(times_two(&multiplier).unwrap_err(), &["set_constant_a"]);

    multiplier.set_constant_a(scalar(3.0)).unwrap();
    assert_mentions(
        multiplier.set_constant_b(scalar(5.0)).unwrap_err(),
        &["clear_constant"],
    );
    assert_eq!(times_two(&multiplier).unwrap(), 6.0);
    multiplier.set_constant_a(scalar(4.0)).unwrap();
    assert_eq!(times_two(&multiplier).unwrap(), 8.0);

    multiplier.clear_constant();
    multiplier.set_constant_b(scalar(5.0)).unwrap();
    assert!(multiplier.set_constant_a(scalar(3.0)).is_err());
    assert_eq!(times_two(&multiplier).unwrap(), 10.0);
}

fn misfits_name_both_operands(device: &Device) {
    let (a, b) = (Tensor::ones([2, 3], device), Tensor::ones([4, 5], device));
    let message = panic_of(|| QuantizedMultiplier::default().multiply(a, b));
    assert_mentions(message, &["QuantizedMultiplier", "[2, 3]", "[4, 5]"]);
}

#[test]
fn an_oversized_shift_is_refused() {
    assert_eq!(SymmetricQuantizer::new(14).unwrap().bit_shift(), 14);
    let error = SymmetricQuantizer::new(15).unwrap_err();
    assert!(matches!(error, Error::InvalidSetting { .. }));
    assert_mentions(error, &["15", "14"]);
}
