//! `QuantizedMatrix`: its parts, its stored forms, and bytes that must not be believed.

use burn::prelude::*;
use burn::tensor::DType;
use burn_compress::{Error, Quantization, QuantizedMatrix, quantize, unquantize};
use proptest::prelude::*;

use crate::reference::Rule;
use crate::support::{
    Real, assert_close, assert_mentions, check, fixture, for_each_float, random, tensor, values,
};

on_every_backend!(
    slices_and_bounds_are_parts_of_the_bytes,
    it_moves_between_backends,
    it_prints_bounds_and_values,
    serde_round_trips,
    bad_bytes_are_refused_with_the_cause,
    arbitrary_bytes_never_panic,
    bounds_crossed_by_rounding_still_load,
);

fn sample<T: Real>(device: &Device, dims: [usize; 2], bits: u32) -> QuantizedMatrix {
    let input = tensor(&random::<T>(dims[0] * dims[1], 1), dims, device);
    quantize(
        input.clone(),
        input.zeros_like(),
        Quantization::new(bits).unwrap(),
    )
    .unwrap()
    .0
}

fn slices_and_bounds_are_parts_of_the_bytes(device: &Device) {
    fn run<T: Real>(device: &Device) {
        let (matrix, rule) = (
            sample::<T>(device, [7, 33], 2),
            Rule {
                bits: 2,
                is_default: true,
            },
        );
        matrix.wait().unwrap();
        let (bytes, size) = (matrix.to_bytes().unwrap(), rule.record_bytes::<T>(33));
        assert_eq!(
            (matrix.dims(), matrix.bits(), matrix.dtype()),
            ([7, 33], 2, T::dtype())
        );
        assert_eq!(
            (matrix.size_in_bytes(), &matrix.device()),
            (7 * size, device)
        );

        let bounds = bytes
            .chunks(size)
            .map(|record| rule.unpack::<T>(record, 33).0);
        let bounds: Vec<_> = bounds
            .map(|(lower, upper)| (lower.wide(), upper.wide()))
            .collect();
        let decoded = values::<T, 2>(unquantize(&matrix));
        for range in [0..7, 1..4, 6..7, 3..3] {
            let slice = matrix.slice_columns(range.clone());
            assert_eq!(
                slice.to_bytes().unwrap(),
                bytes[range.start * size..range.end * size]
            );
            assert_eq!(slice.bounds().unwrap(), bounds[range.clone()]);
            assert_close(
                &values(unquantize(&slice)),
                &decoded[range.start * 33..range.end * 33],
                0.0,
            );
        }
        assert_eq!(
            matrix
                .slice_columns(2..)
                .slice_columns(..=1)
                .bounds()
                .unwrap(),
            bounds[2..4]
        );
    }
    for_each_float!(run(device));
}

fn it_moves_between_backends(device: &Device) {
    fn run<T: Real>(device: &Device) {
        #[cfg(feature = "flex")]
        let other = Device::flex();
        #[cfg(not(feature = "flex"))]
        let other = Device::default();
        let matrix = sample::<T>(device, [3, 70], 1);
        let moved = matrix.to_device(&other).unwrap();
        let back = moved.to_device(device).unwrap();
        assert_eq!((&moved.device(), &back.device()), (&other, device));
        assert_eq!(back.to_bytes().unwrap(), matrix.to_bytes().unwrap());
        assert_close::<T>(
            &values(unquantize(&moved)),
            &values(unquantize(&matrix)),
            1e-6,
        );
    }
    for_each_float!(run(device));
}

fn it_prints_bounds_and_values(device: &Device) {
    let input = tensor(
        &[1.0f32, 3.0, -2.0, -6.0, 0.002, 0.002, -0.002, -0.002],
        [2, 4],
        device,
    );
    let (matrix, _) = quantize(
        input.clone(),
        input.zeros_like(),
        Quantization::new(1).unwrap(),
    )
    .unwrap();
    assert_eq!(
        format!("{matrix:.1}"),
        "QuantizedMatrix [2, 4], 1-bit f32\n  \
         0: bounds (-7.0, 5.0), values [2.0, 2.0, -4.0, -4.0]\n  \
         1: bounds (-4.0e-3, 4.0e-3), values [2.0e-3, 2.0e-3, -2.0e-3, -2.0e-3]"
    );
    assert_eq!(
        format!("{:.0}", matrix.display_range(..1, 1..3)),
        "QuantizedMatrix [2, 4], 1-bit f32\n  0: bounds (-7, 5), values [..., 2, -4, ...]\n  and 1 more"
    );
    assert_eq!(
        sample::<f32>(device, [100, 100], 4)
            .to_string()
            .lines()
            .count(),
        10
    );
}

fn serde_round_trips(device: &Device) {
    let originals = [
        sample::<f32>(device, [3, 33], 4),
        sample::<f32>(device, [3, 33], 4).slice_columns(0..0),
    ];
    for matrix in originals {
        let from_text: QuantizedMatrix =
            serde_json::from_str(&serde_json::to_string(&matrix).unwrap()).unwrap();
        let from_binary = postcard::from_bytes(&postcard::to_allocvec(&matrix).unwrap()).unwrap();
        for loaded in [from_text, from_binary] {
            assert_eq!((loaded.dims(), loaded.bits()), (matrix.dims(), 4));
            assert_eq!(loaded.to_bytes().unwrap(), matrix.to_bytes().unwrap());
        }
    }
}

#[test]
fn the_version_1_fixture_opens() {
    let text = std::fs::read_to_string(fixture("quantized_matrix_v1.json")).unwrap();
    let matrix: QuantizedMatrix = serde_json::from_str(&text).unwrap();
    assert_close(
        &values(unquantize(&matrix)),
        &[2.0f32, 2.0, -4.0, -4.0],
        1e-6,
    );
    assert_eq!(serde_json::to_string(&matrix).unwrap(), text.trim());

    for (from, to, cause) in [
        ("\"version\":1", "\"version\":2", "version 2"),
        ("[1,4]", "[1,40]", "take 16 bytes"),
        ("\"bits\":1", "\"bits\":0", "bits"),
    ] {
        let error = serde_json::from_str::<QuantizedMatrix>(&text.replace(from, to)).unwrap_err();
        assert_mentions(error, &[cause]);
    }
}

fn bad_bytes_are_refused_with_the_cause(device: &Device) {
    let good = sample::<f32>(device, [2, 33], 1).to_bytes().unwrap();
    let with = |at: usize, bytes: [u8; 4]| [&good[..at], &bytes, &good[at + 4..]].concat();
    for (bytes, dims, bits, cause) in [
        (good[..31].to_vec(), [2, 33], 1, "take 32 bytes, not 31"),
        (
            [&good[..], &[0]].concat(),
            [2, 33],
            1,
            "take 32 bytes, not 33",
        ),
        (good.clone(), [1 << 30, 1 << 30], 1, "not 32"),
        (good.clone(), [usize::MAX, usize::MAX], 1, "cannot fit"),
        (vec![], [0, usize::MAX], 32, "cannot fit"),
        (good.clone(), [2, 33], 0, "power of two"),
        (good.clone(), [2, 33], 64, "power of two"),
        (
            with(16, f32::NAN.to_le_bytes()),
            [2, 33],
            1,
            "column 1 has bounds NaN",
        ),
        (
            with(4, f32::INFINITY.to_le_bytes()),
            [2, 33],
            1,
            "not a finite range",
        ),
        (with(0, 9f32.to_le_bytes()), [2, 33], 1, "above upper bound"),
        // Of 33 values, the first word holds 17 and the second 16.
        (
            with(8, (1u32 << 17).to_le_bytes()),
            [2, 33],
            1,
            "beyond its 33 values",
        ),
        (
            with(12, (1u32 << 16).to_le_bytes()),
            [2, 33],
            1,
            "beyond its 33 values",
        ),
        (good[..8].to_vec(), [1, 0], 1, "empty column"),
    ] {
        assert_mentions(
            QuantizedMatrix::from_bytes(&bytes, dims, bits, DType::F32, device).unwrap_err(),
            &[cause],
        );
    }
    assert_mentions(
        QuantizedMatrix::from_bytes(&good, [2, 33], 1, DType::I32, device).unwrap_err(),
        &["i32"],
    );
}

fn arbitrary_bytes_never_panic(device: &Device) {
    let good = sample::<f32>(device, [2, 9], 4).to_bytes().unwrap();
    let size = |usual| prop_oneof![6 => Just(usual), 1 => 0..40usize, 1 => any::<usize>()];
    let bits = prop_oneof![6 => Just(4), 1 => 0..70u32];
    check(
        300,
        (size(2), size(9), bits, 0..good.len(), any::<u8>()),
        |(count, len, bits, at, byte)| {
            let mut bytes = good.clone();
            bytes[at] = byte;
            match QuantizedMatrix::from_bytes(&bytes, [count, len], bits, DType::F32, device) {
                Ok(matrix) => {
                    assert_eq!(matrix.to_bytes().unwrap(), bytes);
                    assert_eq!(values::<f32, 2>(unquantize(&matrix)).len(), count * len);
                }
                Err(error) => assert!(matches!(
                    error,
                    Error::InvalidBytes { .. } | Error::InvalidSetting { .. }
                )),
            }
        },
    );
}

fn bounds_crossed_by_rounding_still_load(device: &Device) {
    // Columns that are constant but for their last digit, summed in CNTK's order.
    let (count, len, rule) = (
        64,
        1000,
        Rule {
            bits: 1,
            is_default: false,
        },
    );
    let value = |column: usize, row: usize| {
        f32::from_bits((0.1 * (1 + column) as f32).to_bits() + (row % 3) as u32)
    };
    let column = |column| (0..len).map(|row| value(column, row)).collect::<Vec<_>>();
    let bounds: Vec<_> = (0..count)
        .map(|index| rule.bounds(&column(index)))
        .collect();
    assert!(bounds.iter().any(|(lower, upper)| lower > upper));

    let bytes: Vec<u8> = bounds
        .iter()
        .flat_map(|&bounds| rule.pack(bounds, &vec![0; len]))
        .collect();
    QuantizedMatrix::from_bytes(&bytes, [count, len], 1, DType::F32, device).unwrap();
}
