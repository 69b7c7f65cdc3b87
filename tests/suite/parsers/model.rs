//! A tiny job whose bytes are the same in every run.

use burn::module::{Param, ParamId};
use burn::nn::Linear;
use burn::optim::{AdamConfig, GradientsParams, SgdConfig};
use burn::prelude::*;
use burn_compress::{BoxError, CompressedOptimizer, CompressedOptimizerConfig, Method, Worker};

pub const MODES: u8 = 13;

/// Distinct values from -1 to 1.
pub fn ramp<const D: usize>(dims: [usize; D], phase: usize) -> Tensor<D> {
    let values = (0..dims.iter().product()).map(|index: usize| ((index + phase) as f32).sin());
    let data = TensorData::new(values.collect(), dims);
    Tensor::from_data(data, &Device::flex())
}

pub fn model() -> Linear {
    fn param<const D: usize>(id: u64, dims: [usize; D]) -> Param<Tensor<D>> {
        Param::initialized(ParamId::from(id), ramp(dims, 0).autodiff().require_grad())
    }
    Linear {
        weight: param(1, [7, 5]),
        bias: Some(param(2, [5])),
    }
}

pub fn optimizer(mode: u8, worker: &Worker) -> Result<CompressedOptimizer, BoxError> {
    let codec = [
        "none",
        "bf16",
        "4bit",
        "topk:0.1",
        "1bit",
        "1bit",
        "1bit",
        "signs",
        "lowrank:1",
        "sparse:0.1",
        "scaled3",
        "scaled4",
        "scaled2",
    ][mode as usize];
    let config = CompressedOptimizerConfig::new(codec.parse()?)
        .with_dense_below(8)
        .with_block_size(16);
    let (adam, sgd) = (AdamConfig::new().init(), SgdConfig::new().init());
    let (config, inner) = match mode {
        4 => (config.with_delay(true).with_local_momentum(0.5), adam),
        5 => (
            config.with_method(Method::Updates).with_outer_momentum(0.5),
            adam,
        ),
        6 => (
            config.with_method(Method::OneBitAdam).with_dense_warmup(1),
            sgd,
        ),
        // With larger blocks, so small a matrix would go at 4 bits.
        7 | 8 => (config.with_block_size(4), adam),
        9 => (config.with_method(Method::Outer).with_local_steps(2), adam),
        12 => (config.with_sharding(true), adam),
        _ => (config, adam),
    };
    Ok(config.init(inner, worker)?)
}

pub fn two_steps(
    optimizer: &mut CompressedOptimizer,
    mut model: Linear,
    worker: &Worker,
) -> Result<Linear, BoxError> {
    for _ in 0..2 {
        let loss = model
            .forward(ramp([2, 7], worker.rank()).autodiff())
            .square()
            .mean();
        let gradients = GradientsParams::from_grads(loss.backward(), &model);
        model = optimizer.step_weighted(0.01, model, gradients, 2)?;
    }
    Ok(model)
}
