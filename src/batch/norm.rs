use burn::module::{
    Content, Devices, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper, ModuleVisitor,
};
use burn::nn::BatchNorm;
use burn::tensor::{DType, Device, Tensor};

use crate::comm::WeakWorker;
use crate::nn::modules::display_on_one_line;
use crate::ops::flat::cast;
use crate::{Result, Worker};

/// Burn's `BatchNorm`, with the statistics of all ranks' batches together. Use it when a rank's
/// batch is too small for statistics of its own.
///
/// It has the paths of `BatchNorm`, so each loads the other's files. While it trains, it makes one
/// [gather](Worker::gather) in the forward pass and one exchange in the backward pass, and the rules
/// of a gather apply. A rank may give it no rows. If an exchange fails, the next step reports that.
///
/// ```
/// use burn::{nn::BatchNormConfig, prelude::*};
/// use burn_compress::{SyncBatchNorm, run_threads};
///
/// let outputs = run_threads(2, |worker| {
///     let device = Device::flex().autodiff();
///     let norm = SyncBatchNorm::new(BatchNormConfig::new(1).init(&device), &worker);
///     let one_sample = Tensor::<2>::full([1, 1], 10.0 * worker.rank() as f32, &device);
///     Ok(norm.forward(one_sample).into_scalar::<f32>().round())
/// })?;
/// assert_eq!(outputs, [-1.0, 1.0]);
/// # Ok::<(), burn_compress::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct SyncBatchNorm {
    norm: BatchNorm,
    worker: WeakWorker,
    /// Names the layer until a broadcast or a load has shown its path.
    number: u32,
}

impl SyncBatchNorm {
    /// Wraps `norm`. Once the job has ended, the layer acts as a plain `BatchNorm`.
    pub fn new(norm: BatchNorm, worker: &Worker) -> Self {
        let mut log = worker.gathers();
        log.norms += 1;
        Self {
            norm,
            worker: worker.downgrade(),
            number: log.norms,
        }
    }

    /// The plain layer.
    pub fn into_inner(self) -> BatchNorm {
        self.norm
    }

    /// Maps `[batch, channels, ..]` to the same shape.
    ///
    /// # Panics
    ///
    /// If the input has another number of channels.
    #[track_caller]
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        let trains = input.device().is_autodiff() && self.norm.training.is_enabled();
        let fits = input.dims().get(1) == Some(&self.norm.gamma.dims()[0]);
        let worker = self.worker.upgrade();
        let Some(worker) = worker.filter(|worker| trains && fits && worker.size() > 1) else {
            return self.norm.forward(input);
        };
        self.normalize(input.clone(), &worker)
            .unwrap_or_else(|error| {
                worker.fail_next_step(error);
                input
            })
    }

    fn name(&self, worker: &Worker) -> String {
        match worker.gathers().paths.get(&self.norm.gamma.id.val()) {
            Some(path) => format!("the norm of `{path}`"),
            None => format!("norm number {}, in order of creation", self.number),
        }
    }

    fn normalize<const D: usize>(&self, input: Tensor<D>, worker: &Worker) -> Result<Tensor<D>> {
        let (dims, dtype, device) = (input.dims(), input.dtype(), input.device());
        let (samples, channels, len) = (dims[0], dims[1], dims[2..].iter().product::<usize>());
        let wide = if dtype == DType::F64 {
            dtype
        } else {
            DType::F32
        };
        let values = (samples * len > 0)
            .then(|| cast(input.clone(), wide).reshape([samples, channels, len]));
        let moments = |values: Tensor<3>| {
            let mean_of = |values: Tensor<3>| values.mean_dim(2).mean_dim(0);
            let mean = mean_of(values.clone());
            let variance = mean_of((values - mean.clone()).square());
            // Sequences may have another length on each rank.
            let count = Tensor::full([1, channels, 1], (samples * len) as f64, (&device, wide));
            Tensor::cat(vec![mean, variance, count], 2)
        };
        let own = (values.clone())
            .map_or_else(|| Tensor::empty([0, channels, 3], (&device, wide)), moments);
        let all = worker.gather_as(self.name(worker), own, samples)?;
        if all.dims()[0] == 0 {
            return Ok(input);
        }
        let [means, variances, counts] = [0, 1, 2].map(|place| all.clone().narrow(2, place, 1));
        let counts = counts.detach();
        let shares = counts.clone() / counts.sum_dim(0);
        let mean = (means.clone() * shares.clone()).sum_dim(0);
        let variance = ((variances + (means - mean.clone()).square()) * shares).sum_dim(0);

        let BatchNorm {
            gamma,
            beta,
            running_mean,
            running_var,
            momentum,
            epsilon,
            ..
        } = &self.norm;
        for (running, new) in [(running_mean, &mean), (running_var, &variance)] {
            let old = running.value_sync().to_device(&device);
            let new = cast(new.clone().detach().reshape([channels]), old.dtype());
            running.update((old * (1.0 - momentum) + new * *momentum).detach());
        }
        let Some(values) = values else {
            return Ok(input);
        };
        let [gamma, beta] =
            [gamma, beta].map(|one| cast(one.val(), wide).reshape([1, channels, 1]));
        let output = (values - mean) * (gamma / (variance + *epsilon).sqrt()) + beta;
        Ok(cast(output.reshape(dims), dtype))
    }

    fn changed(self, change: impl FnOnce(BatchNorm) -> BatchNorm) -> Self {
        let norm = change(self.norm);
        Self { norm, ..self }
    }
}

/// A derived `Module` would add a step to each path.
impl Module for SyncBatchNorm {
    fn collect_devices(&self, devices: Devices) -> Devices {
        self.norm.collect_devices(devices)
    }

    fn fork(self, device: &Device) -> Self {
        self.changed(|norm| norm.fork(device))
    }

    fn to_device(self, device: &Device) -> Self {
        self.changed(|norm| norm.to_device(device))
    }

    fn train(self) -> Self {
        self.changed(Module::train)
    }

    fn valid(&self) -> Self {
        self.clone().changed(|norm| norm.valid())
    }

    fn materialize(self) -> Self {
        self.changed(Module::materialize)
    }

    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        self.norm.visit(visitor);
    }

    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        self.changed(|norm| norm.map(mapper))
    }
}

impl ModuleDisplayDefault for SyncBatchNorm {
    fn content(&self, content: Content) -> Option<Content> {
        self.norm
            .custom_content(content.set_top_level_type("SyncBatchNorm"))
    }

    fn num_params(&self) -> usize {
        Module::num_params(self)
    }
}

display_on_one_line!(SyncBatchNorm);
