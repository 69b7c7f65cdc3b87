//! Times the public ops beside the least that error feedback can cost: one plain `r[i] += g[i]`
//! pass over the same number of values.

mod timing;

use std::hint::black_box;

use burn::prelude::*;
use burn::tensor::Distribution;
use burn_compress::{Quantization, TopK, ValueFormat, quantize, top_k, unquantize_add};
use timing::{Case, is_gpu};

/// A GPU needs more values before they outweigh a launch and leave its cache.
fn shape(device: &Device) -> [usize; 2] {
    [if is_gpu(device) { 32_768 } else { 2048 }, 2048]
}

fn random(device: &Device) -> Tensor<2> {
    Tensor::random(shape(device), Distribution::Normal(0.0, 1.0), device)
}

fn plain_pass(device: &Device) -> Case {
    if is_gpu(device) {
        let gradient = random(device);
        return Case::new("plain_add", random(device), move |r| r + gradient.clone());
    }
    let values = || random(device).try_into_vec_as::<f32>().unwrap();
    let gradient = values();
    Case::new("plain_add", values(), move |mut residual| {
        for (r, g) in residual.iter_mut().zip(&gradient) {
            *r += g;
        }
        residual
    })
}

fn quantize_case(bits: u32, device: &Device) -> Case {
    let (gradient, quantization) = (random(device), Quantization::new(bits).unwrap());
    Case::new(
        format!("quantize_{bits}bit"),
        random(device),
        move |residual| {
            let (matrix, residual) = quantize(gradient.clone(), residual, quantization).unwrap();
            black_box(matrix);
            residual
        },
    )
}

fn unquantize_add_case(bits: u32, device: &Device) -> Case {
    let (matrix, _) = quantize(
        random(device),
        random(device),
        Quantization::new(bits).unwrap(),
    )
    .unwrap();
    Case::new(
        format!("unquantize_add_{bits}bit"),
        random(device),
        move |sum| unquantize_add(&matrix, sum),
    )
}

fn top_k_case(name: &str, selection: TopK, device: &Device) -> Case {
    let (gradient, selection) = (random(device), selection.with_values(ValueFormat::Bf16));
    Case::new(name, random(device), move |residual| {
        let (sparse, residual) = top_k(gradient.clone(), residual, selection).unwrap();
        black_box(sparse);
        residual
    })
}

fn measure(device: &Device) {
    let values = shape(device).iter().product::<usize>();
    let mut cases = vec![plain_pass(device)];
    cases.extend([1, 2, 4, 8].map(|bits| quantize_case(bits, device)));
    cases.extend([1, 4].map(|bits| unquantize_add_case(bits, device)));
    cases.push(top_k_case("topk_block", TopK::per_block(5), device));
    cases.push(top_k_case(
        "topk_global",
        TopK::global(values / 100),
        device,
    ));
    let medians = timing::medians(&mut cases, device);

    println!("{:?} f32", shape(device));
    for (case, seconds) in cases.iter().zip(&medians) {
        println!(
            "{:<22}{:.4} ns per value",
            case.name,
            seconds * 1e9 / values as f64
        );
    }
    for (case, seconds) in cases.iter().zip(&medians).skip(1) {
        println!("ratio {} {:.2}", case.name, seconds / medians[0]);
    }
}

fn main() {
    timing::run(measure);
}
