//! What a training graph holds. It has a process to itself, since it counts every allocation.

#![cfg(feature = "flex")]

use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::activation::relu;
use burn_compress::{BackwardPrecision, QuantizedLinear};

#[global_allocator]
static HEAP: peak_alloc::PeakAlloc = peak_alloc::PeakAlloc;

const ROWS: usize = 512;
const WIDTH: usize = 64;
const LAYERS: usize = 4;

/// The bytes that a forward pass leaves for the backward pass.
fn held<L: Module>(convert: fn(Linear) -> L, forward: fn(&L, Tensor<2>) -> Tensor<2>) -> usize {
    let device = Device::flex().autodiff();
    let layers = [(); LAYERS].map(|()| convert(LinearConfig::new(WIDTH, WIDTH).init(&device)));
    let input = Tensor::ones([ROWS, WIDTH], &device);
    let before = HEAP.current_usage();
    let loss = layers
        .iter()
        .fold(input.clone(), |x, layer| relu(forward(layer, x)))
        .sum();
    let held = HEAP.current_usage() - before;
    loss.backward();
    held
}

#[test]
fn the_integer_backward_pass_keeps_a_byte_for_each_input() {
    let float = held(|layer| layer, Linear::forward);
    let convert = |layer| QuantizedLinear::from(layer).with_backward(BackwardPrecision::Int8);
    let integer = held(convert, QuantizedLinear::forward);
    // The caller holds the first layer's floats either way.
    let saved = 2 * ROWS * WIDTH * (LAYERS - 1);
    assert!(integer + saved < float, "{integer} and {float}");
}
