//! A plain quantized linear layer, which shares nothing with the kernels.

use burn::module::Param;
use burn::nn::Linear;
use burn::prelude::*;
use burn_compress::{LinearPrecision, QuantizedLinear};

use crate::support::{random, tensor};

pub const PRECISIONS: [LinearPrecision; 3] = [
    LinearPrecision::Int8,
    LinearPrecision::Int16,
    LinearPrecision::Int8Weights,
];

/// The weights of a layer, on the host.
#[derive(Clone)]
pub struct Plain {
    pub dims: [usize; 2],
    pub weight: Vec<f32>,
    pub bias: Option<Vec<f32>>,
}

impl Plain {
    pub fn random(dims: [usize; 2], seed: u64) -> Self {
        Self {
            dims,
            weight: random(dims[0] * dims[1], seed),
            bias: Some(random(dims[1], seed + 1)),
        }
    }

    pub fn linear(&self, device: &Device) -> Linear {
        let bias = |bias: &Vec<f32>| Param::from_tensor(tensor(bias, [bias.len()], device));
        Linear {
            weight: Param::from_tensor(tensor(&self.weight, self.dims, device)),
            bias: self.bias.as_ref().map(bias),
        }
    }

    pub fn layer(&self, precision: LinearPrecision, device: &Device) -> QuantizedLinear {
        QuantizedLinear::from(self.linear(device)).with_precision(precision)
    }

    pub fn forward(&self, input: &[f32], precision: LinearPrecision) -> Vec<f32> {
        let top = if precision == LinearPrecision::Int16 {
            32767.0
        } else {
            127.0
        };
        let [d_input, d_output] = self.dims;
        let column = |channel| self.weight.iter().skip(channel).step_by(d_output).copied();
        let columns =
            (0..d_output).map(|channel| rounded(&column(channel).collect::<Vec<_>>(), top));
        let columns: Vec<_> = columns.collect();

        let mut output = Vec::new();
        for row in input.chunks(d_input) {
            let (row, row_scale) = match precision {
                LinearPrecision::Int8Weights => (row.iter().map(|&x| f64::from(x)).collect(), 1.0),
                _ => rounded(row, top),
            };
            for (channel, (column, scale)) in columns.iter().enumerate() {
                // Sums of these whole numbers are exact in f64.
                let sum: f64 = row.iter().zip(column).map(|(x, w)| x * w).sum();
                let bias = self.bias.as_ref().map_or(0.0, |bias| bias[channel]);
                output.push((sum * scale * row_scale + f64::from(bias)) as f32);
            }
        }
        output
    }
}

/// The codes and their scale.
fn rounded(values: &[f32], top: f32) -> (Vec<f64>, f64) {
    let largest = values
        .iter()
        .fold(0.0, |largest, value| value.abs().max(largest));
    let factor = if largest == 0.0 { 1.0 } else { top / largest };
    let codes = values
        .iter()
        .map(|value| f64::from((value * factor).round()));
    (codes.collect(), 1.0 / f64::from(factor))
}

/// Whole numbers that reach `top` in every row, or else column, so that each scale is exactly one.
/// The first two of those are constant at the ends of the range.
pub fn extreme_matrix([rows, columns]: [usize; 2], top: i64, is_by_rows: bool) -> Vec<i64> {
    let noise = random::<f64>(rows * columns, top as u64);
    let value = |index: usize| {
        let (row, column) = (index / columns, index % columns);
        match if is_by_rows {
            (row, column)
        } else {
            (column, row)
        } {
            (0, _) | (2.., 0) => top,
            (1, _) => -top,
            _ => ((noise[index] * 3.0 * top as f64) as i64).clamp(-top, top),
        }
    };
    (0..rows * columns).map(value).collect()
}

pub fn product_in_i64(a: &[i64], b: &[i64], [m, k, n]: [usize; 3]) -> Vec<i64> {
    let sum = |index: usize| {
        (0..k)
            .map(|l| a[index / n * k + l] * b[l * n + index % n])
            .sum()
    };
    (0..m * n).map(sum).collect()
}
