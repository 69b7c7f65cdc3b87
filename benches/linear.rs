//! Times `QuantizedLinear` beside Burn's f32 `Linear`, with all its rounding included.
//!
//! Each `ratio` is a speed-up over that layer. `linear_MxKxN` is the default precision's `forward`, and
//! `masked_` is that of pruned weights.
//! `passes_` are a forward and a backward pass on new weights, and `mlp_` is an MLP's step with AdamW.
//! Those have the default precision, and are named for their backward pass.

mod mlp;
mod timing;

use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::DType;
use burn_compress::{BackwardPrecision, LinearPrecision, QuantizedLinear};
use mlp::{Cast, normal};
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

/// Rows and width: of the one layer, and then of each MLP.
const CPU_TRAINING: [[usize; 2]; 3] = [[512, 1024], [512, 2048], [64, 2048]];
const GPU_TRAINING: [[usize; 2]; 3] = [[4096, 4096], [8192, 4096], [512, 4096]];

const PRECISIONS: [(&str, LinearPrecision); 4] = [
    ("linear", LinearPrecision::Int8Rotated),
    ("int8_plain", LinearPrecision::Int8),
    ("int16", LinearPrecision::Int16),
    ("int8_weights", LinearPrecision::Int8Weights),
];
const BACKWARD: [(&str, BackwardPrecision); 3] = [
    ("float", BackwardPrecision::Float),
    ("int8_input", BackwardPrecision::Int8InputGradient),
    ("int8", BackwardPrecision::Int8),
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

/// The float types that Burn's layer is timed in.
fn float_types(device: &Device) -> Vec<DType> {
    let has_f16 = is_gpu(device) && device.supports_dtype(DType::F16);
    [DType::F32]
        .into_iter()
        .chain(has_f16.then_some(DType::F16))
        .collect()
}

fn relative_error(actual: Tensor<2>, expected: Tensor<2>) -> f32 {
    let norm = |tensor: Tensor<2>| tensor.square().sum().sqrt().into_scalar::<f32>();
    norm(actual - expected.clone()) / norm(expected)
}

/// The first case is the one that the others are compared with.
fn report(mut cases: Vec<Case>, device: &Device) {
    let medians = timing::medians(&mut cases, device);
    for (case, seconds) in cases.iter().zip(&medians) {
        println!("ms {} {:.6}", case.name, seconds * 1e3);
    }
    for (case, seconds) in cases.iter().zip(&medians).skip(1) {
        println!("ratio {} {:.2}", case.name, medians[0] / seconds);
    }
    timing::print_queued(&mut cases, device);
}

/// Without its negative weights.
fn pruned(layer: Linear) -> Linear {
    let is_trained = layer.weight.is_require_grad();
    let prune = |weights: Tensor<2>| weights.clamp_min(0.0).detach().set_require_grad(is_trained);
    Linear {
        weight: layer.weight.map(prune),
        ..layer
    }
}

fn forward_cases([rows, d_input, d_output]: [usize; 3], device: &Device) -> Vec<Case> {
    let named = |name| format!("{name}_{rows}x{d_input}x{d_output}");
    let [input, many_rows] =
        [rows, rows.max(64)].map(|rows| normal([rows, d_input], DType::F32, device));
    let float = LinearConfig::new(d_input, d_output).init(device);
    let expected = float.forward(many_rows.clone());

    let mut cases = Vec::new();
    for dtype in float_types(device) {
        let (layer, input) = (
            float.clone().map(&mut Cast(dtype)),
            input.clone().cast(dtype),
        );
        cases.push(case(named(dtype.name()), &input, move |x| layer.forward(x)));
    }
    for (name, precision) in PRECISIONS {
        let layer = QuantizedLinear::from(float.clone()).with_precision(precision);
        let error = relative_error(layer.forward(many_rows.clone()), expected.clone());
        println!("error {} {error:.6}", named(name));
        cases.push(case(named(name), &input, move |x| layer.forward(x)));
    }
    let layer = QuantizedLinear::from(pruned(float));
    cases.push(case(named("masked"), &input, move |x| layer.forward(x)));
    cases
}

fn passes_cases([rows, width]: [usize; 2], device: &Device) -> Vec<Case> {
    let device = &device.clone().autodiff();
    let passes = |name: &str, dtype, forward: Box<dyn Fn(Linear, Tensor<2>) -> Tensor<2>>| {
        let float = LinearConfig::new(width, width)
            .init(device)
            .map(&mut Cast(dtype));
        let [input, upstream] = [(); 2].map(|()| normal([rows, width], dtype, device));
        Case::new(
            format!("passes_{name}_{rows}x{width}x{width}"),
            None,
            move |last| {
                drop(last);
                let output = forward(float.clone(), input.clone().require_grad());
                Some((output * upstream.clone()).sum().backward())
            },
        )
    };
    let floats = float_types(device).into_iter();
    let floats =
        floats.map(|dtype| passes(dtype.name(), dtype, Box::new(|layer, x| layer.forward(x))));
    let integers = BACKWARD.map(|(name, backward)| {
        let forward = move |layer, x| {
            QuantizedLinear::from(layer)
                .with_backward(backward)
                .forward(x)
        };
        passes(name, DType::F32, Box::new(forward))
    });
    floats.chain(integers).collect()
}

fn step_cases(sizes: [usize; 2], device: &Device) -> Vec<Case> {
    let named = |name: &str| format!("mlp_{name}_{}x{}", sizes[0], sizes[1]);
    let floats = float_types(device).into_iter().map(|dtype| {
        let mut step = mlp::step(sizes, (dtype, device), |layer| layer, Linear::forward);
        Case::new(named(dtype.name()), (), move |()| step())
    });
    let integers = BACKWARD.map(|(name, backward)| {
        let convert = |layer| QuantizedLinear::from(layer).with_backward(backward);
        let mut step = mlp::step(
            sizes,
            (DType::F32, device),
            convert,
            QuantizedLinear::forward,
        );
        Case::new(named(name), (), move |()| step())
    });
    floats.chain(integers).collect()
}

fn main() {
    burn_compress::keep_freed_memory();
    timing::run(|device, divisor| {
        let (shapes, training): (&[_], _) = match is_gpu(device) {
            true => (&GPU_SHAPES, GPU_TRAINING),
            false => (&CPU_SHAPES, CPU_TRAINING),
        };
        for shape in shapes {
            report(
                forward_cases(shape.map(|size| size.div_ceil(divisor)), device),
                device,
            );
        }
        let [layer, mlps @ ..] = training.map(|sizes| sizes.map(|size| size.div_ceil(divisor)));
        report(passes_cases(layer, device), device);
        for sizes in mlps {
            report(step_cases(sizes, device), device);
        }
    });
}
