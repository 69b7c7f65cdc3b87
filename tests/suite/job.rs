//! A small but real training job, for tests that stop it, resume it or move it between transports.

use std::path::Path;

use burn::module::{ModuleMapper, ModuleVisitor, Param};
use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig, LinearLayout};
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn::tensor::activation::relu;
use burn_compress::{BoxError, CompressedOptimizerConfig, Method, Worker};

use crate::support::{CODECS, adam, random, setting, small_config, tensor, values};

pub const STEPS: usize = 6;

/// It has what a checkpoint can get wrong: a layer stored transposed, and statistics of each rank.
#[derive(Module, Debug)]
pub struct Net {
    input: Linear,
    norm: BatchNorm,
    output: Linear,
}

impl Net {
    /// Its weights are not yet drawn.
    pub fn lazy(device: &Device) -> Self {
        let device = device.clone().autodiff();
        Self {
            input: LinearConfig::new(12, 20)
                .with_layout(LinearLayout::Col)
                .with_bias(false)
                .init(&device),
            norm: BatchNormConfig::new(20).init(&device),
            output: LinearConfig::new(20, 3).init(&device),
        }
    }

    /// Not from Burn's generator, which the tests of one process share.
    pub fn fixed(device: &Device) -> Self {
        struct Filler;
        impl ModuleMapper for Filler {
            fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
                param.map(|old| {
                    let values = random::<f32>(old.shape().num_elements(), D as u64);
                    tensor(&values, old.dims(), &old.device()).require_grad()
                })
            }
        }
        let Self {
            input,
            norm,
            output,
        } = Self::lazy(device);
        Self {
            input: input.map(&mut Filler),
            norm,
            output: output.map(&mut Filler),
        }
    }

    pub fn gradients(&self, rank: usize, step: usize) -> GradientsParams {
        let device = self.output.weight.device();
        let seed = (1000 * step + rank) as u64;
        let input = tensor(&random::<f32>(4 * 12, seed), [4, 12], &device);
        let features = relu(self.norm.forward(self.input.forward(input)));
        let loss = (self.output.forward(features) - 1.0).square().mean();
        GradientsParams::from_grads(loss.backward(), self)
    }

    /// Those of its two matrices.
    #[cfg(feature = "flex")]
    pub fn weights(&self) -> Vec<f32> {
        [&self.input, &self.output]
            .map(|layer| values(layer.weight.val()))
            .concat()
    }
}

/// Every float of a model, its running statistics included.
pub fn bits(model: &impl Module) -> Vec<u32> {
    struct Reader(Vec<u32>);
    impl ModuleVisitor for Reader {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0
                .extend(values::<f32, D>(param.val()).into_iter().map(f32::to_bits));
        }
    }
    let mut reader = Reader(Vec::new());
    model.valid().visit(&mut reader);
    reader.0
}

pub fn floats(model: &impl Module) -> Vec<f32> {
    bits(model).into_iter().map(f32::from_bits).collect()
}

/// Every codec with and without a delay, top-K with all that it can remember, and every method.
pub fn every_mode() -> Vec<CompressedOptimizerConfig> {
    let both = |codec| [false, true].map(|delay| small_config(codec).with_delay(delay));
    let mut modes = CODECS.map(both).concat();
    modes.push(
        small_config("topk:0.03")
            .with_density_warmup(5)
            .with_local_momentum(0.5),
    );
    let updates = small_config("1bit").with_method(Method::Updates);
    modes.push(updates.clone().with_residual_decay(0.1));
    modes.push(
        updates
            .with_local_steps(2)
            .with_outer_momentum(0.5)
            .with_dense_warmup(1),
    );
    modes.push(
        small_config("1bit")
            .with_method(Method::OneBitAdam)
            .with_dense_warmup(2),
    );
    // Signs have blocks of their own, so a warm-up's end changes who owns what.
    modes.push(small_config("signs").with_dense_warmup(2));
    modes.push(
        small_config("signs")
            .with_delay(true)
            .with_local_momentum(0.5),
    );
    modes.push(
        small_config("lowrank:1")
            .with_delay(true)
            .with_local_momentum(0.5),
    );
    modes.push(
        small_config("lowrank:1")
            .with_method(Method::Updates)
            .with_dense_warmup(2),
    );
    // Several parts to a tensor.
    let in_parts = small_config("1bit").with_bucket_size(32);
    modes.push(in_parts.clone());
    modes.push(in_parts.with_delay(true).with_delayed_agreement(true));
    modes.push(small_config("sparse:0.1"));
    let outer = |codec| small_config(codec).with_method(Method::Outer);
    modes.push(outer("1bit").with_local_steps(3));
    modes.push(outer("signs").with_local_steps(2).with_dense_warmup(1));
    modes.push(small_config("default"));
    modes.push(
        small_config("scaled3")
            .with_sharding(true)
            .with_dense_warmup(1),
    );
    modes.push(outer("scaled3").with_local_steps(2));
    modes
}

/// Trains under Adam until `stop` of the `STEPS` are done. With a folder it resumes from there,
/// and saves after each step, or with the local steps of updates after every third. Returns this rank's model.
pub fn train(
    worker: &Worker,
    (config, model): (&CompressedOptimizerConfig, Net),
    folder: Option<&Path>,
    stop: usize,
) -> Result<Vec<u32>, BoxError> {
    let mut optim = adam(config, worker);
    let (mut model, done) = match folder {
        Some(folder) => optim.load_checkpoint(folder, model)?,
        None => (model, None),
    };
    if done.is_none() {
        model = optim.broadcast(model)?;
    }
    let must_flush = setting(config, "local_steps") != 1 && setting(config, "method") != "outer";
    for step in done.unwrap_or(0)..stop {
        assert_eq!(optim.stats().steps, step as u64);
        let gradients = model.gradients(worker.rank(), step);
        model = optim.step(0.05, model, gradients)?;
        if must_flush && step % 3 < 2 {
            continue;
        }
        if must_flush {
            model = optim.flush(0.05, model)?;
        }
        if let Some(folder) = folder {
            optim.save_checkpoint(folder, &model, &(step + 1))?;
        }
    }
    // Before the flush as well, since that averages the statistics.
    Ok([bits(&model), bits(&optim.flush(0.05, model)?)].concat())
}
