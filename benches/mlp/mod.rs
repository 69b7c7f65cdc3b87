//! A training step of an MLP, for the benchmarks of the integer backward pass.

use burn::module::{ModuleMapper, Param};
use burn::nn::{Linear, LinearConfig};
use burn::optim::{AdamWConfig, GradientsParams};
use burn::prelude::*;
use burn::tensor::activation::relu;
use burn::tensor::{DType, Distribution};

const LAYERS: usize = 3;

/// Gives every float of a module this type.
pub struct Cast(pub DType);

impl ModuleMapper for Cast {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|tensor| {
            let is_trained = tensor.is_require_grad();
            tensor.cast(self.0).detach().set_require_grad(is_trained)
        })
    }
}

pub fn normal(dims: [usize; 2], dtype: DType, device: &Device) -> Tensor<2> {
    Tensor::random(dims, Distribution::Normal(0.0, 1.0), (device, dtype))
}

/// Returns a step with AdamW, on square layers that `convert` makes of Burn's.
pub fn step<L: Module + 'static>(
    [rows, width]: [usize; 2],
    (dtype, device): (DType, &Device),
    convert: impl Fn(Linear) -> L,
    forward: fn(&L, Tensor<2>) -> Tensor<2>,
) -> impl FnMut() + 'static {
    let device = device.clone().autodiff();
    let layer = |_| {
        convert(
            LinearConfig::new(width, width)
                .init(&device)
                .map(&mut Cast(dtype)),
        )
    };
    let mut model: Vec<L> = (0..LAYERS).map(layer).collect();
    let mut optimizer = AdamWConfig::new().init();
    let [input, target] = [(); 2].map(|()| normal([rows, width], dtype, &device));
    move || {
        let (last, hidden) = model.split_last().expect("the model has layers");
        let hidden = hidden
            .iter()
            .fold(input.clone(), |x, layer| relu(forward(layer, x)));
        let loss = (forward(last, hidden) - target.clone()).square().mean();
        let gradients = GradientsParams::from_grads(loss.backward(), &model);
        model = optimizer.step(1e-5, std::mem::take(&mut model), gradients);
    }
}
