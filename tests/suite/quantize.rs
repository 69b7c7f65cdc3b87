//! The ops against the plain reference, at the edges of vectors, words, tiles and GPU grids.

use std::panic::{AssertUnwindSafe, catch_unwind};

use burn::prelude::*;
use burn::tensor::DType;
use burn_compress::{
    Quantization, Quantizer, RangeRule, quantize, unquantize, unquantize_add, unquantize_into,
};
use proptest::prelude::*;

use crate::reference::Rule;
use crate::support::{
    Real, assert_close, assert_mentions, check, for_each_float, is_exact, random, tensor, values,
};

on_every_backend!(
    every_rule_matches_the_reference,
    any_shape_matches_the_reference,
    one_huge_column_matches_the_reference,
    very_many_short_columns_match_the_reference,
    sent_plus_residual_is_what_came_in,
    min_max_does_not_stall_where_the_cntk_rule_does,
    views_equal_their_copies,
    shared_arguments_are_left_alone,
    half_inputs_get_an_f32_residual,
    a_wider_destination_keeps_its_digits,
    empty_tensors_work,
    a_non_finite_value_spoils_only_its_column,
    a_tiny_range_stays_finite,
    a_huge_range_keeps_its_levels,
    autodiff_inputs_are_accepted,
    a_refused_call_keeps_the_residual,
);

fn width(bits: u32) -> Quantization {
    Quantization::new(bits).unwrap()
}

/// Bounds may differ by the order of summing. Given the bounds, everything else must follow.
fn compare<T: Real>(device: &Device, dims @ [count, len]: [usize; 2], rule: Rule) {
    println!("{dims:?} {rule:?} {:?}", T::dtype());
    let [input, residual, base] = [1, 2, 3].map(|seed| random::<T>(count * len, seed));
    let upload = |values: &[T]| tensor(values, dims, device);
    let (matrix, left) = quantize(upload(&input), upload(&residual), rule.quantization()).unwrap();
    let bytes = matrix.to_bytes().unwrap();
    assert_eq!(bytes.len(), count * rule.record_bytes::<T>(len));

    let sums: Vec<T> = input.iter().zip(&residual).map(|(&a, &b)| a + b).collect();
    let noise = 64.0 * T::epsilon().wide();
    let slack = if is_exact(device) { 0.0 } else { noise };
    let mut decoded = Vec::new();
    for (column, record) in sums
        .chunks(len)
        .zip(bytes.chunks(rule.record_bytes::<T>(len)))
    {
        let (bounds, codes) = rule.unpack::<T>(record, len);
        assert_eq!(rule.pack(bounds, &codes), record, "a spare bit is set");
        let expected = rule.bounds(column);
        assert_close(
            &[bounds.0, bounds.1],
            &[expected.0, expected.1],
            noise * (len as f64).sqrt(),
        );
        for (&value, code) in column.iter().zip(codes) {
            let slack = T::of(if rule.bits == T::BITS { 0.0 } else { slack });
            let allowed = rule.encode(value - slack, bounds)..=rule.encode(value + slack, bounds);
            assert!(
                allowed.contains(&code),
                "{value:?} has code {code}, not {allowed:?}"
            );
            decoded.push(rule.decode(code, bounds));
        }
    }

    let with = |other: &[T], join: fn(T, T) -> T| -> Vec<T> {
        other
            .iter()
            .zip(&decoded)
            .map(|(&a, &b)| join(a, b))
            .collect()
    };
    assert_close(
        &values(left),
        &with(&sums, |sum, decoded| sum - decoded),
        slack,
    );
    assert_close(
        &values(unquantize_into(&matrix, upload(&base))),
        &decoded,
        slack,
    );
    assert_close(
        &values(unquantize_add(&matrix, upload(&base))),
        &with(&base, |base, decoded| base + decoded),
        slack,
    );
}

fn every_rule_matches_the_reference(device: &Device) {
    fn run<T: Real>(device: &Device) {
        for rule in Rule::all(T::BITS) {
            for len in [1, 15, 17, 64, 129, 512, 700, 768] {
                compare::<T>(device, [3, len], rule);
            }
        }
    }
    for_each_float!(run(device));
}

fn any_shape_matches_the_reference(device: &Device) {
    let edges = [16, 32, 128, 256, 1024, 4096, 16_384].map(|edge| [edge - 1, edge, edge + 1]);
    let len = prop_oneof![1..600usize, prop::sample::select(edges.concat())];
    let rule = prop::sample::select(Rule::all(32).collect::<Vec<_>>());
    check(40, (1..4usize, len, rule), |(count, len, rule)| {
        for_each_float!(compare(device, [count, len], rule));
    });
}

fn one_huge_column_matches_the_reference(device: &Device) {
    // More chunks than a GPU team has units.
    compare::<f32>(
        device,
        [1, 1_100_003],
        Rule {
            bits: 1,
            is_default: false,
        },
    );
    for rule in Rule::all(4) {
        // The second can be read as vectors, and ends in part of a tile.
        for len in [40_001, 40_192] {
            for_each_float!(compare(device, [2, len], rule));
        }
    }
}

fn very_many_short_columns_match_the_reference(device: &Device) {
    for bits in [1, 4] {
        compare::<f32>(
            device,
            [70_001, 3],
            Rule {
                bits,
                is_default: true,
            },
        );
    }
}

/// Enough values for more cubes than one axis of a grid may hold.
#[cfg(feature = "_cube")]
mod huge_grid {
    use super::*;

    fn more_than_65535_cubes_cover_every_value(device: &Device) {
        // On a CPU this is only a slow way to repeat the tests above, so it stays small there.
        let count = if is_exact(device) { 100 } else { 530_000 };
        let column: Vec<f32> = (0..32)
            .map(|row| if row % 2 == 0 { 1.0 } else { -3.0 })
            .collect();
        let scales: Vec<f32> = (0..count).map(|index| (1 + index % 251) as f32).collect();
        let input = tensor(&column, [1, 32], device) * tensor(&scales, [count, 1], device);
        let (matrix, residual) = quantize(input.clone(), input.clone(), width(1)).unwrap();
        let error = unquantize(&matrix) - input * 2.0;
        assert_eq!(
            values::<f32, 1>((error.abs() + residual.abs()).max()),
            [0.0]
        );
    }
    on_every_backend!(more_than_65535_cubes_cover_every_value);
}

fn sent_plus_residual_is_what_came_in(device: &Device) {
    let rule = prop::sample::select(Rule::all(32).collect::<Vec<_>>());
    check(
        16,
        (1..4usize, 1..200usize, rule, any::<u32>()),
        |(count, len, rule, seed)| {
            let mut quantizer = Quantizer::new(rule.quantization());
            let (mut sent, mut came_in) =
                (Tensor::zeros([count, len], device), vec![0.0; count * len]);
            for step in 0..6 {
                let input = random::<f32>(count * len, u64::from(seed) + step);
                sent = unquantize_add(
                    &quantizer
                        .quantize(tensor(&input, [count, len], device))
                        .unwrap(),
                    sent,
                );
                came_in
                    .iter_mut()
                    .zip(input)
                    .for_each(|(sum, value)| *sum += value);
            }
            assert_close(
                &values(sent + quantizer.residual().unwrap()),
                &came_in,
                2e-5,
            );
        },
    );
}

fn min_max_does_not_stall_where_the_cntk_rule_does(device: &Device) {
    let residual_after_20 = |range| {
        let mut quantizer = Quantizer::new(width(2).with_range(range));
        for _ in 0..20 {
            quantizer
                .quantize(tensor(
                    &[1.0f32, 1.0, 1.0, 1.0, 0.9, 1.0, 1.03, 1.1],
                    [2, 4],
                    device,
                ))
                .unwrap();
        }
        values::<f32, 2>(quantizer.residual().unwrap())
    };
    assert!(
        residual_after_20(RangeRule::Cntk)
            .iter()
            .all(|&left| left > 17.0)
    );
    assert_close(&residual_after_20(RangeRule::MinMax), &[0.0; 8], 0.1);
}

fn views_equal_their_copies(device: &Device) {
    let views: [fn(Tensor<2>) -> Tensor<2>; 7] = [
        |whole| whole.transpose(),
        |whole| whole.slice(s![3..9, ..]),
        |whole| whole.slice(s![.., 5..38]),
        |whole| whole.slice(s![..;2, ..;3]),
        |whole| whole.slice(s![0..1, ..;3]),
        |whole| whole.flip([1]),
        |whole| whole.slice(s![2..3, ..]).expand([5, 40]),
    ];
    for view in views {
        let make = |seed| view(tensor(&random::<f32>(12 * 40, seed), [12, 40], device));
        let copy = |seed| tensor(&values::<f32, 2>(make(seed)), make(seed).dims(), device);
        let run = |make: &dyn Fn(u64) -> Tensor<2>| {
            let (matrix, residual) = quantize(make(1), make(2), width(2)).unwrap();
            let tensors = [
                residual,
                unquantize_add(&matrix, make(3)),
                unquantize_into(&matrix, make(4)),
            ];
            (matrix.to_bytes().unwrap(), tensors.map(values::<f32, 2>))
        };
        assert_eq!(run(&make), run(&copy));
    }
}

fn shared_arguments_are_left_alone(device: &Device) {
    let original = random::<f32>(2 * 3 * 50, 1);
    let whole = tensor(&original, [2, 3, 50], device);
    for shared in [whole.clone(), whole.clone().narrow(0, 1, 1)] {
        let (matrix, residual) = quantize(shared.clone(), shared.clone(), width(1)).unwrap();
        assert_eq!(
            (matrix.dims(), residual.dims()),
            ([3 * shared.dims()[0], 50], shared.dims())
        );
        let sent = unquantize_into(&matrix, shared.clone());
        assert_close::<f32>(
            &values(sent.clone() + residual),
            &values(shared.clone() * 2.0),
            1e-5,
        );
        assert_close::<f32>(
            &values(unquantize_add(&matrix, shared.clone())),
            &values(sent + shared),
            1e-5,
        );
    }
    assert_eq!(values::<f32, 3>(whole), original);
}

fn half_inputs_get_an_f32_residual(device: &Device) {
    // A backend with no half type still runs the f32 case, which takes the same path.
    for dtype in [DType::F32, DType::F16, DType::BF16]
        .into_iter()
        .filter(|&dtype| device.supports_dtype(dtype))
    {
        let half = tensor(&random::<f32>(200, 1), [2, 100], device).cast(dtype);
        let single = tensor(&values::<f32, 2>(half.clone()), [2, 100], device);
        let (expected, expected_residual) =
            quantize(single.clone(), single.zeros_like(), width(4)).unwrap();
        let (matrix, residual) = quantize(half.clone(), half.zeros_like(), width(4)).unwrap();
        assert_eq!((matrix.dtype(), residual.dtype()), (DType::F32, DType::F32));
        assert_eq!(matrix.to_bytes().unwrap(), expected.to_bytes().unwrap());
        assert_eq!(
            values::<f32, 2>(residual),
            values::<f32, 2>(expected_residual)
        );

        let sum = unquantize_add(&matrix, half);
        assert_eq!(sum.dtype(), dtype);
        assert_close::<f32>(&values(sum), &values(unquantize_add(&matrix, single)), 0.04);
    }
}

fn a_wider_destination_keeps_its_digits(device: &Device) {
    fn run<T: Real>(device: &Device) {
        let ones = tensor(&[1.0f32; 2], [2], device);
        let (matrix, _) = quantize(ones.clone(), ones.zeros_like(), width(8)).unwrap();
        let fine = T::one() + T::of(4.0) * T::epsilon();
        let sum = unquantize_add(&matrix, tensor(&[fine; 2], [2], device));
        assert_close(&values(sum), &[fine + T::one(); 2], 0.0);
    }
    for_each_float!(run(device));
}

fn empty_tensors_work(device: &Device) {
    for (dims, bytes) in [([0, 5], 0), ([4, 0], 4 * 8), ([0, 0], 0)] {
        let empty = Tensor::<2>::zeros(dims, device);
        let (matrix, residual) = quantize(empty.clone(), empty.clone(), width(1)).unwrap();
        assert_eq!(matrix.to_bytes().unwrap(), vec![0; bytes]);
        assert_eq!(matrix.bounds().unwrap(), vec![(0.0, 0.0); dims[0]]);
        assert_eq!(
            [
                residual.dims(),
                unquantize(&matrix).dims(),
                unquantize_add(&matrix, empty).dims()
            ],
            [dims; 3]
        );
        assert_mentions(&matrix, &[&format!("{dims:?}")]);
    }
}

fn a_non_finite_value_spoils_only_its_column(device: &Device) {
    for rule in Rule::all(2) {
        for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            let mut input = random::<f32>(3 * 40, 1);
            input[45] = bad;
            let input = tensor(&input, [3, 40], device);
            let (matrix, _) =
                quantize(input.clone(), input.zeros_like(), rule.quantization()).unwrap();
            for (index, value) in values::<f32, 2>(unquantize(&matrix))
                .into_iter()
                .enumerate()
            {
                assert_eq!(
                    value.is_finite(),
                    index / 40 != 1,
                    "{rule:?}, {bad} gives {value} at {index}"
                );
            }
        }
    }
}

fn a_tiny_range_stays_finite(device: &Device) {
    // At 16 bits, cells per unit overflow f32 although the range is above the flat limit.
    let input = [0.0f32, 1e-35, 2e-35, 3e-35];
    let (matrix, residual) = quantize(
        tensor(&input, [4], device),
        Tensor::zeros([4], device),
        width(16),
    )
    .unwrap();
    assert_close(&values(unquantize_add(&matrix, residual)), &input, 1e-37);
}

/// Vulkan and WGSL may give zero for a division by more than 2^126.
fn a_huge_range_keeps_its_levels(device: &Device) {
    let input = [-9e37f32, -3e37, 3e37, 9e37];
    let zeros = Tensor::zeros([4], device);
    let (matrix, _) = quantize(tensor(&input, [4], device), zeros, width(2)).unwrap();
    assert_close(&values(unquantize(&matrix)), &input, 1e32);
}

fn autodiff_inputs_are_accepted(device: &Device) {
    let input = tensor(&[1.0f32, -1.0], [2], &device.clone().autodiff()).require_grad();
    let (matrix, residual) = quantize(input.clone(), input.zeros_like(), width(1)).unwrap();
    assert!(!residual.is_autodiff());
    assert_close(
        &values(unquantize_add(&matrix, input)),
        &[2.0f32, -2.0],
        1e-6,
    );
}

fn a_refused_call_keeps_the_residual(device: &Device) {
    let input = tensor(&random::<f32>(6, 1), [2, 3], device);
    assert_mentions(
        quantize(input.clone(), input.clone(), width(64)).unwrap_err(),
        &["f32", "1 to 32", "64"],
    );
    for bits in [0, 3, 128] {
        assert_mentions(Quantization::new(bits).unwrap_err(), &["bits", "1, 2, 4"]);
    }

    let mut quantizer = Quantizer::new(width(1));
    quantizer.quantize(input.clone()).unwrap();
    let before = values::<f32, 2>(quantizer.residual().unwrap());
    let panic = catch_unwind(AssertUnwindSafe(|| {
        quantizer.quantize(input.clone().transpose())
    }))
    .unwrap_err();
    assert_mentions(
        panic.downcast_ref::<String>().unwrap(),
        &["quantize", "[3, 2]", "[2, 3]"],
    );
    assert_eq!(values::<f32, 2>(quantizer.residual().unwrap()), before);

    quantizer.reset_residual();
    assert!(quantizer.residual().is_none());
    assert_eq!(
        quantizer.quantize(input.transpose()).unwrap().dims(),
        [3, 2]
    );
}
