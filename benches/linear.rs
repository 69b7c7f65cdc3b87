//! Times the whole inference `forward`, input quantization included, beside Burn's f32 `Linear`.
//!
//! Each `ratio` is a speed-up over that layer. `linear_MxKxN` is the default precision, int8.

mod timing;

use burn::module::Param;
use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::{DType, Distribution};
use burn_compress::{LinearPrecision, QuantizedLinear};
use timing::{Case, is_gpu};

/// Rows, inputs and outputs.
const CPU_SHAPES: [[usize; 3]; 5] = [
    [1, 4096, 4096],
    [64, 1024, 1024],
    [512, 1024, 1024],
    [128, 768, 3072],
    [1, 32, 64],
];
const GPU_SHAPES: [[usize; 3]; 4] = [
    [1, 4096, 4096],
    [1, 8192, 8192],
    [1, 16_384, 16_384],
    [4096, 4096, 4096],
];

const PRECISIONS: [(&str, LinearPrecision); 3] = [
    ("linear", LinearPrecision::Int8),
    ("int16", LinearPrecision::Int16),
    ("int8_weights", LinearPrecision::Int8Weights),
];

fn case(
    name: String,
    input: &Tensor<2>,
    forward: impl Fn(Tensor<2>) -> Tensor<2> + 'static,
) -> Case {
    let input = input.clone();
    // The output lives until the device has made it, or fusion could skip the work.
    Case::new(name, None, move |last| {
        drop(last);
        Some(forward(input.clone()))
    })
}

fn in_f16(layer: Linear) -> Linear {
    fn cast<const D: usize>(param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|tensor| tensor.cast(DType::F16))
    }
    Linear {
        weight: cast(layer.weight),
        bias: layer.bias.map(cast),
    }
}

fn relative_error(actual: Tensor<2>, expected: Tensor<2>) -> f32 {
    let norm = |tensor: Tensor<2>| tensor.square().sum().sqrt().into_scalar::<f32>();
    norm(actual - expected.clone()) / norm(expected)
}

fn measure([rows, d_input, d_output]: [usize; 3], device: &Device) {
    let named = |name| format!("{name}_{rows}x{d_input}x{d_output}");
    let normal = |rows| Tensor::random([rows, d_input], Distribution::Normal(0.0, 1.0), device);
    let (input, many_rows) = (normal(rows), normal(rows.max(64)));
    let float = LinearConfig::new(d_input, d_output).init(device);
    let expected = float.forward(many_rows.clone());

    let layer = float.clone();
    let mut cases = vec![case(named("f32"), &input, move |x| layer.forward(x))];
    for (name, precision) in PRECISIONS {
        let layer = QuantizedLinear::from(float.clone()).with_precision(precision);
        let error = relative_error(layer.forward(many_rows.clone()), expected.clone());
        println!("error {} {error:.6}", named(name));
        cases.push(case(named(name), &input, move |x| layer.forward(x)));
    }
    if is_gpu(device) && device.supports_dtype(DType::F16) {
        let (layer, input) = (in_f16(float), input.cast(DType::F16));
        cases.push(case(named("f16"), &input, move |x| layer.forward(x)));
    }

    let medians = timing::medians(&mut cases, device);
    for (case, seconds) in cases.iter().zip(&medians) {
        println!("ms {} {:.6}", case.name, seconds * 1e3);
    }
    for (case, seconds) in cases.iter().zip(&medians).skip(1) {
        println!("ratio {} {:.2}", case.name, medians[0] / seconds);
    }
    timing::print_queued(&mut cases, device);
}

fn main() {
    timing::run(|device, divisor| {
        let shapes: &[_] = if is_gpu(device) {
            &GPU_SHAPES
        } else {
            &CPU_SHAPES
        };
        shapes
            .iter()
            .for_each(|&shape| measure(shape.map(|size| size.div_ceil(divisor)), device));
    });
}
