//! Without these, our bytes could drift from what CNTK reads and writes.
//!
//! `tests/fixtures/cntk/README.md` has the rules of comparison. `CNTK_VECTORS=DIR` names
//! another set.

use burn::tensor::Device;
use burn_compress::{QuantizedMatrix, quantize, unquantize, unquantize_add};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::reference::Rule;
use crate::support::{Real, assert_close, fixture, for_each_float, is_exact, tensor, values};

on_every_backend!(quantizing_matches_the_vectors, decoding_matches_the_vectors);

#[derive(Deserialize)]
struct Case {
    name: String,
    rows: usize,
    cols: usize,
    bits: u32,
    zero_threshold: bool,
    order_independent: bool,
    input: String,
    residual_in: String,
    packed: String,
    residual_out: String,
    unquantized: String,
    added_to_input: Option<String>,
}

/// The cases of one file that are of type `T`.
pub fn read_cases<T: Real, C: DeserializeOwned>(file: &str) -> Vec<C> {
    let folder = std::env::var_os("CNTK_VECTORS").map_or_else(|| fixture("cntk"), Into::into);
    let path = folder.join(file);
    let text = std::fs::read_to_string(&path)
        .unwrap_or_else(|error| panic!("{}: {error}", path.display()));
    let cases: Vec<serde_json::Value> = serde_json::from_str(&text).unwrap();
    assert!(!cases.is_empty(), "{} has no cases", path.display());
    assert!(
        cases
            .iter()
            .all(|case| case["dtype"] == "f32" || case["dtype"] == "f64")
    );
    let cases = cases
        .into_iter()
        .filter(|case| case["dtype"] == T::dtype().name());
    cases
        .map(|case| serde_json::from_value(case).unwrap())
        .collect()
}

fn cases<T: Real>() -> Vec<Case> {
    read_cases::<T, _>("column_quantizer.json")
}

pub fn from_hex<T: bytemuck::Pod>(hex: &str) -> Vec<T> {
    let bytes = hex::decode(hex).unwrap();
    bytes
        .chunks(size_of::<T>())
        .map(bytemuck::pod_read_unaligned)
        .collect()
}

fn to_hex<T: Real>(values: &[T]) -> String {
    hex::encode(bytemuck::cast_slice::<T, u8>(values))
}

/// One column's expected record, and how far from it a result may be.
struct Column<T> {
    index: usize,
    bounds: (T, T),
    codes: Vec<u64>,
    tolerance: f64,
}

impl Case {
    fn rule(&self) -> Rule {
        Rule {
            bits: self.bits,
            is_default: self.bits == 1 && self.zero_threshold,
        }
    }

    fn sums<T: Real>(&self) -> Vec<T> {
        let residual = from_hex::<T>(&self.residual_in);
        from_hex::<T>(&self.input)
            .into_iter()
            .zip(residual)
            .map(|(a, b)| a + b)
            .collect()
    }

    fn columns<T: Real>(&self, device: &Device) -> Vec<Column<T>> {
        let (packed, sums) = (hex::decode(&self.packed).unwrap(), self.sums::<T>());
        let needs_subnormals =
            self.name.starts_with("f32_b1") && self.bits == 1 && self.name.ends_with("_edge");
        let count = self.cols - usize::from(needs_subnormals && !is_exact(device));
        let records = packed.chunks(self.rule().record_bytes::<T>(self.rows));
        let column = |(index, (record, sums)): (usize, (&[u8], &[T]))| {
            let (bounds, codes) = self.rule().unpack::<T>(record, self.rows);
            let all = sums.iter().chain([&bounds.0, &bounds.1]);
            let largest = all.map(|value| value.wide().abs()).fold(0.0, f64::max);
            Column {
                index,
                bounds,
                codes,
                tolerance: 16.0 * T::epsilon().wide() * largest,
            }
        };
        records
            .zip(sums.chunks(self.rows))
            .take(count)
            .enumerate()
            .map(column)
            .collect()
    }

    #[track_caller]
    fn compare<T: Real>(&self, device: &Device, actual: &[T], expected: &str, is_bitwise: bool) {
        if is_bitwise {
            assert_eq!(to_hex(actual), expected);
        }
        let expected = from_hex::<T>(expected);
        for column in self.columns::<T>(device) {
            let rows = column.index * self.rows..(column.index + 1) * self.rows;
            assert_close(&actual[rows.clone()], &expected[rows], column.tolerance);
        }
    }
}

fn quantizing_matches_the_vectors(device: &Device) {
    fn run<T: Real>(device: &Device) {
        for case in cases::<T>() {
            println!("{}", case.name);
            let load = |hex| tensor(&from_hex::<T>(hex), [case.cols, case.rows], device);
            let quantization = case.rule().quantization();
            let (matrix, residual) =
                quantize(load(&case.input), load(&case.residual_in), quantization).unwrap();

            let is_bitwise = case.order_independent && is_exact(device);
            let bytes = matrix.to_bytes().unwrap();
            assert_eq!(2 * bytes.len(), case.packed.len());
            assert!(!is_bitwise || hex::encode(&bytes) == case.packed);
            let records = bytes.chunks(case.rule().record_bytes::<T>(case.rows));
            for (column, record) in case.columns::<T>(device).into_iter().zip(records) {
                let (bounds, mut codes) = case.rule().unpack::<T>(record, case.rows);
                assert_eq!(
                    case.rule().pack(bounds, &codes),
                    record,
                    "a spare bit is set"
                );
                if case.bits == T::BITS && !is_exact(device) {
                    // The sign of zero may be lost.
                    let is_zero = |code| case.rule().decode(code, bounds).is_zero();
                    let pairs = codes.iter_mut().zip(&column.codes);
                    pairs
                        .filter(|(a, b)| is_zero(**a) && is_zero(**b))
                        .for_each(|(a, b)| *a = *b);
                }
                assert_eq!(codes, column.codes, "column {}", column.index);
                assert_close(
                    &[bounds.0, bounds.1],
                    &[column.bounds.0, column.bounds.1],
                    column.tolerance,
                );
            }
            case.compare::<T>(device, &values(residual), &case.residual_out, is_bitwise);
            case.compare::<T>(
                device,
                &values(unquantize(&matrix)),
                &case.unquantized,
                is_bitwise,
            );
        }
    }
    for_each_float!(run(device));
}

fn decoding_matches_the_vectors(device: &Device) {
    fn run<T: Real>(device: &Device) {
        for case in cases::<T>() {
            println!("{}", case.name);
            let (bytes, dims) = (hex::decode(&case.packed).unwrap(), [case.cols, case.rows]);
            let matrix =
                QuantizedMatrix::from_bytes(&bytes, dims, case.bits, T::dtype(), device).unwrap();
            assert_eq!(matrix.to_bytes().unwrap(), bytes);
            case.compare::<T>(
                device,
                &values(unquantize(&matrix)),
                &case.unquantized,
                is_exact(device),
            );
            if let Some(expected) = &case.added_to_input {
                let sum =
                    unquantize_add(&matrix, tensor(&from_hex::<T>(&case.input), dims, device));
                case.compare::<T>(device, &values(sum), expected, is_exact(device));
            }
        }
    }
    for_each_float!(run(device));
}

/// The reference sums in CNTK's order, so it has no tolerance. The other tests lean on it.
#[test]
fn the_plain_reference_matches_the_vectors() {
    fn run<T: Real>() {
        for case in cases::<T>() {
            let (rule, mut packed, mut residual) = (case.rule(), Vec::new(), Vec::new());
            for column in case.sums::<T>().chunks(case.rows) {
                let bounds = rule.bounds(column);
                let codes: Vec<u64> = column
                    .iter()
                    .map(|&value| rule.encode(value, bounds))
                    .collect();
                packed.extend(rule.pack(bounds, &codes));
                residual.extend(
                    column
                        .iter()
                        .zip(codes)
                        .map(|(&value, code)| value - rule.decode(code, bounds)),
                );
            }
            assert_eq!(hex::encode(packed), case.packed, "{}", case.name);
            assert_eq!(to_hex(&residual), case.residual_out, "{}", case.name);
        }
    }
    run::<f32>();
    run::<f64>();
}
