//! Selection against a sort, on the inputs that trouble a threshold: ties, order and zeros.

use burn::prelude::*;
use burn::tensor::DType;
use burn_compress::{
    SparseTensor, Sparsifier, TopK, ValueFormat, scatter, scatter_add, scatter_into, top_k,
};
use proptest::prelude::*;

use crate::reference::largest;
use crate::support::{
    Real, assert_close, assert_mentions, check, fixture, for_each_float, random, tensor, values,
};

on_every_backend!(
    any_selection_matches_a_sort,
    every_pattern_matches_a_sort,
    a_huge_tensor_matches_a_sort,
    very_many_blocks_match_a_sort,
    sent_plus_residual_is_what_came_in,
    views_halves_and_shared_tensors_work,
    empty_tensors_work,
    nan_and_infinity_come_first,
    a_value_too_large_to_send_waits_in_the_residual,
    huge_values_keep_their_int8_codes,
    bytes_and_serde_round_trip,
    bad_bytes_are_refused_with_the_cause,
    arbitrary_bytes_never_panic,
);

const FORMATS: [ValueFormat; 4] = [
    ValueFormat::F32,
    ValueFormat::Bf16,
    ValueFormat::Int8,
    ValueFormat::Int3,
];

#[derive(Clone, Copy, Debug)]
enum Pattern {
    Random,
    FewLevels,
    AllEqual,
    AllZero,
    Rising,
    Falling,
    /// Large only in one SIMD lane, so that the lanes' maxima give a loose bound.
    OneLane,
    /// Equal but for the last bits, which only the last radix pass tells apart.
    NearlyEqual,
}
use Pattern::*;
const PATTERNS: [Pattern; 8] = [
    Random,
    FewLevels,
    AllEqual,
    AllZero,
    Rising,
    Falling,
    OneLane,
    NearlyEqual,
];

fn generate<T: Real>(pattern: Pattern, len: usize) -> Vec<T> {
    let value = |(index, noise): (usize, f64)| match pattern {
        Random => noise,
        FewLevels => (3.0 * noise).round(),
        AllEqual => 1.5f64.copysign(noise),
        AllZero => 0f64.copysign(noise),
        Rising => index as f64,
        Falling => index as f64 - len as f64,
        OneLane => noise + if index % 16 == 3 { 9.0 } else { 0.0 },
        NearlyEqual => 1.0 + (50.0 * noise.abs()).round() * T::epsilon().wide(),
    };
    random::<f64>(len, 1)
        .into_iter()
        .enumerate()
        .map(value)
        .map(T::of)
        .collect()
}

/// `block` is `None` for the whole tensor.
fn compare<T: Real>(
    device: &Device,
    pattern: Pattern,
    len: usize,
    (k, block): (usize, Option<usize>),
    format: ValueFormat,
) {
    println!(
        "{pattern:?}, {k} in {block:?} of {len}, {format:?}, {:?}",
        T::dtype()
    );
    let selection = block.map_or(TopK::global(k), |block| {
        TopK::per_block(k).with_block_size(block).unwrap()
    });
    // Halves add up exactly, so the sums are the same on every backend.
    let sums = generate::<T>(pattern, len);
    let half = || {
        tensor(
            &sums.iter().map(|&sum| sum * T::of(0.5)).collect::<Vec<_>>(),
            [len],
            device,
        )
    };
    let (sparse, residual) = top_k(half(), half(), selection.with_values(format)).unwrap();

    let (sent, left) = (values::<T, 1>(scatter(&sparse)), values::<T, 1>(residual));
    let mut expected = Vec::new();
    for (number, column) in sums.chunks(block.unwrap_or(len)).enumerate() {
        let (start, chosen) = (number * block.unwrap_or(len), largest(column, k));
        let top = chosen
            .iter()
            .map(|&index| column[index].wide().abs())
            .fold(0.0, f64::max);
        for (index, &sum) in column.iter().enumerate() {
            let (sum, sent, left) = (
                sum.wide(),
                sent[start + index].wide(),
                left[start + index].wide(),
            );
            let single = sum as f32;
            match format {
                _ if chosen.binary_search(&index).is_err() => assert_eq!((sent, left), (0.0, sum)),
                ValueFormat::F32 => assert_eq!(sent, f64::from(single)),
                ValueFormat::Bf16 => assert_eq!(sent, half::bf16::from_f32(single).to_f64()),
                _ => {
                    let step = top
                        / if format == ValueFormat::Int8 {
                            127.0
                        } else {
                            3.0
                        };
                    assert!((sent - sum).abs() <= 0.501 * step, "{sent} for {sum}");
                    let off_grid = sent - (sent / step).round() * step;
                    assert!(
                        top == 0.0 || off_grid.abs() <= 1e-6 * top,
                        "{sent} in steps of {step}"
                    );
                }
            }
            assert!(
                (sent + left - sum).abs() <= 4.0 * T::epsilon().wide() * top,
                "{sent} + {left} is not {sum}"
            );
        }
        expected.extend(chosen.iter().map(|index| start + index));
    }
    assert_eq!(sparse.entries(), expected.len());
    assert!(sparse.indices().unwrap() == expected, "the indices differ");

    let ones = || tensor(&vec![T::one(); len], [len], device);
    assert_close(&values(scatter_into(&sparse, ones())), &sent, 0.0);
    let added: Vec<T> = sent.iter().map(|&value| value + T::one()).collect();
    assert_close(
        &values(scatter_add(&sparse, ones())),
        &added,
        1e-6 * sums.iter().map(|sum| sum.wide().abs()).fold(1.0, f64::max),
    );
}

fn any_selection_matches_a_sort(device: &Device) {
    let block = prop::option::weighted(0.7, prop_oneof![1..40usize, Just(512), 1..6000usize]);
    let k = prop_oneof![0..8usize, 0..600usize, Just(usize::MAX)];
    let kinds = (
        prop::sample::select(&PATTERNS[..]),
        prop::sample::select(&FORMATS[..]),
    );
    let len = prop_oneof![1..100usize, 1..9000usize];
    check(
        60,
        (len, k, block, kinds),
        |(len, k, block, (pattern, format))| {
            for_each_float!(compare(device, pattern, len, (k, block), format));
        },
    );
}

fn every_pattern_matches_a_sort(device: &Device) {
    for pattern in PATTERNS {
        // The last block is shorter than k.
        for_each_float!(compare(
            device,
            pattern,
            1027,
            (5, Some(512)),
            ValueFormat::Bf16
        ));
        // These can be read as vectors, by one plane and by several.
        compare::<f32>(device, pattern, 1100, (5, Some(512)), ValueFormat::F32);
        compare::<f32>(device, pattern, 6000, (300, Some(4096)), ValueFormat::F32);
        // As vectors too, in a last chunk that ends within a plane.
        compare::<f32>(device, pattern, 6316, (2, None), ValueFormat::F32);
        compare::<f32>(device, pattern, 70_001, (700, None), ValueFormat::F32);
    }
}

fn a_huge_tensor_matches_a_sort(device: &Device) {
    // More chunks than a cube has units, with ties in all of them.
    compare::<f32>(
        device,
        FewLevels,
        1_100_003,
        (110_000, None),
        ValueFormat::Int8,
    );
    for_each_float!(compare(
        device,
        Random,
        150_000,
        (3, Some(70_000)),
        ValueFormat::F32
    ));
}

fn very_many_blocks_match_a_sort(device: &Device) {
    compare::<f32>(device, Random, 3 * 66_000, (1, Some(3)), ValueFormat::Bf16);
}

fn sent_plus_residual_is_what_came_in(device: &Device) {
    check(
        12,
        (1..700usize, 0..9usize, prop::sample::select(&FORMATS[..])),
        |(len, k, format)| {
            let mut sparsifier = Sparsifier::new(TopK::per_block(k).with_values(format));
            let (mut sent, mut came_in) = (Tensor::zeros([2, len], device), vec![0.0; 2 * len]);
            for step in 0..6 {
                if step == 3 {
                    sparsifier.set_selection(TopK::global(3 * k).with_values(format));
                }
                let input = random::<f32>(2 * len, step);
                sent = scatter_add(
                    &sparsifier.top_k(tensor(&input, [2, len], device)).unwrap(),
                    sent,
                );
                came_in
                    .iter_mut()
                    .zip(input)
                    .for_each(|(sum, value)| *sum += value);
            }
            assert_close(
                &values(sent + sparsifier.residual().unwrap()),
                &came_in,
                2e-5,
            );
            sparsifier.reset_residual();
            assert!(sparsifier.residual().is_none());
        },
    );
}

fn views_halves_and_shared_tensors_work(device: &Device) {
    for dtype in [DType::F32, DType::F16, DType::BF16]
        .into_iter()
        .filter(|&dtype| device.supports_dtype(dtype))
    {
        let view = tensor(&random::<f32>(12 * 40, 1), [12, 40], device)
            .cast(dtype)
            .slice(s![2..9, ..])
            .transpose();
        let before = values::<f32, 2>(view.clone());
        let (sparse, residual) = top_k(view.clone(), view.clone(), TopK::global(9)).unwrap();
        assert_eq!(
            (sparse.indices().unwrap(), residual.dtype()),
            (largest(&before, 9), DType::F32)
        );
        assert_eq!(scatter_into(&sparse, view.clone()).dtype(), dtype);
        let doubled: Vec<f32> = before.iter().map(|value| 2.0 * value).collect();
        assert_close(&values(scatter_add(&sparse, residual)), &doubled, 0.0);
        assert_eq!(values::<f32, 2>(view), before);
    }
}

fn empty_tensors_work(device: &Device) {
    for selection in [TopK::global(3), TopK::per_block(3)] {
        let empty = Tensor::<2>::zeros([4, 0], device);
        let (sparse, residual) = top_k(empty.clone(), empty.clone(), selection).unwrap();
        assert_eq!(
            (sparse.to_bytes().unwrap(), sparse.indices().unwrap()),
            (vec![], vec![])
        );
        assert_eq!(
            [residual.dims(), scatter_into(&sparse, empty).dims()],
            [[4, 0]; 2]
        );
    }
    assert_mentions(
        TopK::global(1).with_block_size(0).unwrap_err(),
        &["block size"],
    );
}

fn nan_and_infinity_come_first(device: &Device) {
    let input = tensor(&[9.0f32, f32::NEG_INFINITY, 1.0, f32::NAN], [4], device);
    for (k, expected) in [(1, vec![3]), (2, vec![1, 3])] {
        let selection = TopK::global(k).with_values(ValueFormat::Bf16);
        let (sparse, _) = top_k(input.clone(), input.zeros_like(), selection).unwrap();
        assert_eq!(sparse.indices().unwrap(), expected);
        assert!(values::<f32, 1>(scatter(&sparse))[3].is_nan());
    }
}

fn a_value_too_large_to_send_waits_in_the_residual(device: &Device) {
    fn run<T: Real>(device: &Device) {
        let huge = [-T::max_value(), T::of(f32::MAX.into())];
        for format in FORMATS {
            let input = tensor(&huge, [2], device);
            let (sparse, residual) = top_k(
                input.clone(),
                input.zeros_like(),
                TopK::global(2).with_values(format),
            )
            .unwrap();
            let (sent, left) = (values::<T, 1>(scatter(&sparse)), values::<T, 1>(residual));
            for index in 0..2 {
                assert!(sent[index].abs() > T::of(3e38));
                assert_close(
                    &[(sent[index] / huge[index]) + (left[index] / huge[index])],
                    &[T::one()],
                    1e-6,
                );
            }
        }
    }
    for_each_float!(run(device));
}

/// Vulkan and WGSL may give zero for a division by more than 2^126.
fn huge_values_keep_their_int8_codes(device: &Device) {
    let input = [2.54e38f32, -1e38, 0.0, 5e37];
    let (selection, zeros) = (TopK::global(3), Tensor::zeros([4], device));
    let selection = selection.with_values(ValueFormat::Int8);
    let (sparse, _) = top_k(tensor(&input, [4], device), zeros, selection).unwrap();
    assert_close(&values(scatter(&sparse)), &input, 1e33);
}

fn bytes_and_serde_round_trip(device: &Device) {
    let input = tensor(&random::<f32>(1100, 1), [1100], device);
    for selection in [TopK::per_block(5), TopK::global(40), TopK::global(0)] {
        for selection in FORMATS.map(|format| selection.with_values(format)) {
            let (sparse, _) = top_k(input.clone(), input.zeros_like(), selection).unwrap();
            sparse.wait().unwrap();
            let bytes = sparse.to_bytes().unwrap();
            assert_eq!(bytes.len(), sparse.size_in_bytes());
            let stored: SparseTensor =
                postcard::from_bytes(&postcard::to_allocvec(&sparse).unwrap()).unwrap();
            let read =
                SparseTensor::from_bytes(&bytes, 1100, selection, DType::F32, device).unwrap();
            for copy in [stored.to_device(device).unwrap(), read] {
                assert_eq!((copy.selection(), &copy.device()), (selection, device));
                assert_eq!(
                    values::<f32, 1>(scatter(&copy)),
                    values::<f32, 1>(scatter(&sparse))
                );
            }
        }
    }
}

#[test]
fn the_version_1_fixture_opens() {
    let text = std::fs::read_to_string(fixture("sparse_tensor_v1.json")).unwrap();
    let sparse: SparseTensor = serde_json::from_str(&text).unwrap();
    assert_close(
        &values(scatter(&sparse)),
        &[0.0f32, 1.0, 0.0, 0.0, -2.0, 0.5],
        0.0,
    );
    assert_eq!(serde_json::to_string(&sparse).unwrap(), text.trim());
    assert!(
        serde_json::from_str::<SparseTensor>(&text.replace("\"block_size\":5", "\"block_size\":0"))
            .is_err()
    );
}

/// Two of five values as bf16: 3 bits of index and 16 of value each, in two words.
fn record(entries: [(u64, u64); 2]) -> Vec<u8> {
    let [first, second] = entries.map(|(index, value)| index | value << 3);
    (first | second << 19).to_le_bytes().to_vec()
}

fn read(bytes: &[u8], len: usize, device: &Device) -> burn_compress::Result<SparseTensor> {
    SparseTensor::from_bytes(
        bytes,
        len,
        TopK::global(2).with_values(ValueFormat::Bf16),
        DType::F32,
        device,
    )
}

fn bad_bytes_are_refused_with_the_cause(device: &Device) {
    const ONE: u64 = 0x3f80;
    let good = record([(1, ONE), (4, ONE)]);
    assert_eq!(
        values::<f32, 1>(scatter(&read(&good, 5, device).unwrap())),
        [0.0, 1.0, 0.0, 0.0, 1.0]
    );
    for (bytes, len, cause) in [
        (good[..7].to_vec(), 5, "take 8 bytes, not 7"),
        ([&good[..], &[0; 4]].concat(), 5, "take 8 bytes, not 12"),
        (good.clone(), usize::MAX, "tensor"),
        (
            record([(1, ONE), (5, ONE)]),
            5,
            "index 5, beyond its 5 values",
        ),
        (record([(1, ONE), (1, ONE)]), 5, "index 1 repeated"),
        (record([(2, ONE), (1, ONE)]), 5, "index 1 after 2"),
        (record([(1, 0x7fc0), (4, ONE)]), 5, "NaN at index 1"),
        (record([(1, ONE), (4, 1 << 16)]), 5, "bits set after"),
    ] {
        assert_mentions(read(&bytes, len, device).unwrap_err(), &[cause]);
    }
}

fn arbitrary_bytes_never_panic(device: &Device) {
    check(300, (any::<u64>(), 0..12usize), |(bits, len)| {
        if let Ok(sparse) = read(&(bits >> 26).to_le_bytes(), len, device) {
            let indices = sparse.indices().unwrap();
            let scattered = values::<f32, 1>(scatter(&sparse));
            assert!(indices[0] < indices[1] && indices[1] < len);
            assert!((0..len).all(|index| indices.contains(&index) || scattered[index] == 0.0));
        }
    });
}
