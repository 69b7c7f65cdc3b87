//! What the tests share.

use std::path::PathBuf;

use burn::module::{ModuleMapper, Param, ParamId};
use burn::optim::{AdamConfig, GradientsParams, SgdConfig};
use burn::prelude::*;
use burn::tensor::{DType, Element};
use burn_compress::{CompressedOptimizer, CompressedOptimizerConfig, Compression, Method, Worker};
use proptest::prelude::Strategy;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};
use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};

/// The codecs that take any tensor.
pub const CODECS: [&str; 7] = ["none", "bf16", "1bit", "2bit", "4bit", "8bit", "topk:0.1"];

/// These heed a tensor's shape, so a test of them needs matrices, such as a [`MatrixBag`].
pub const MATRIX_CODECS: [&str; 6] = [
    "signs",
    "lowrank:1",
    "sparse:0.1",
    "scaled2",
    "scaled3",
    "scaled4",
];

pub trait Real: num_traits::Float + Element + bytemuck::Pod {
    const BITS: u32 = 8 * size_of::<Self>() as u32;

    fn of(value: f64) -> Self {
        <Self as num_traits::NumCast>::from(value).unwrap()
    }

    fn wide(self) -> f64 {
        num_traits::ToPrimitive::to_f64(&self).unwrap()
    }
}
impl Real for f32 {}
impl Real for f64 {}

/// Calls a generic test with f32, and with f64 if the device has it.
macro_rules! for_each_float {
    ($test:ident($device:expr $(, $argument:expr)*)) => {{
        $test::<f32>($device $(, $argument)*);
        if $device.supports_dtype(burn::tensor::DType::F64) {
            $test::<f64>($device $(, $argument)*);
        }
    }};
}
pub(crate) use for_each_float;

/// Whether the device rounds each operation as IEEE 754 says. A GPU may fuse and flush.
pub fn is_exact(device: &Device) -> bool {
    !format!("{device:?}").contains("Cube")
}

pub fn fixture(name: &str) -> PathBuf {
    // Read when the test runs, so that it can run away from the checkout.
    let root = std::env::var("CARGO_MANIFEST_DIR").unwrap_or(env!("CARGO_MANIFEST_DIR").into());
    [&root, "tests", "fixtures", name].iter().collect()
}

/// Runs `test` on the same `cases` values every time.
pub fn check<S: Strategy>(cases: u32, strategy: S, test: impl Fn(S::Value)) {
    let config = Config {
        cases,
        failure_persistence: None,
        max_shrink_iters: 32,
        ..Config::default()
    };
    let mut runner =
        TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha));
    let result = runner.run(&strategy, |value| {
        test(value);
        Ok(())
    });
    result.unwrap();
}

/// Skewed and off centre, so that the two thresholds and the two range rules all disagree.
pub fn random<T: Real>(len: usize, seed: u64) -> Vec<T> {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    (0..len)
        .map(|_| T::of(rng.random_range(-1.0..1.3f64).powi(3)))
        .collect()
}

/// Like [`random`], and it repeats after a prime number of values. Drawing millions takes seconds.
pub fn tiled_random<T: Real>(len: usize, seed: u64) -> Vec<T> {
    const PERIOD: usize = 4099;
    let mut values = random(PERIOD.min(len), seed).repeat(len.div_ceil(PERIOD));
    values.truncate(len);
    values.shrink_to_fit();
    values
}

pub fn tensor<T: Real, const D: usize>(
    values: &[T],
    dims: [usize; D],
    device: &Device,
) -> Tensor<D> {
    Tensor::from_data(TensorData::new(values.to_vec(), dims), (device, T::dtype()))
}

pub fn values<T: Real, const D: usize>(tensor: Tensor<D>) -> Vec<T> {
    tensor.try_into_vec_as().unwrap()
}

#[track_caller]
pub fn assert_close<T: Real>(actual: &[T], expected: &[T], tolerance: f64) {
    assert_eq!(actual.len(), expected.len());
    for (index, (a, e)) in actual.iter().zip(expected).enumerate() {
        let (a, e) = (a.wide(), e.wide());
        assert!(
            (a - e).abs() <= tolerance,
            "at {index}: {a:e} is not within {tolerance:e} of {e:e}"
        );
    }
}

#[track_caller]
pub fn assert_mentions(error: impl ToString, parts: &[&str]) {
    let message = error.to_string();
    assert!(
        parts.iter().all(|part| message.contains(part)),
        "expected {parts:?} in: {message}"
    );
}

/// A model that is only its tensors, so that tests choose the gradients.
#[derive(Module, Debug)]
pub struct BagOf<const D: usize> {
    pub tensors: Vec<Param<Tensor<D>>>,
}

pub type Bag = BagOf<1>;
pub type MatrixBag = BagOf<2>;

impl Bag {
    pub fn new(lens: &[usize], device: &Device) -> Self {
        Self::of_type(lens, DType::F32, device)
    }

    pub fn of_type(lens: &[usize], dtype: DType, device: &Device) -> Self {
        Self::of_shapes(
            &Vec::from_iter(lens.iter().map(|&len| [len])),
            dtype,
            device,
        )
    }
}

impl MatrixBag {
    pub fn new(shapes: &[[usize; 2]], device: &Device) -> Self {
        Self::of_shapes(shapes, DType::F32, device)
    }
}

impl<const D: usize> BagOf<D> {
    pub fn of_shapes(shapes: &[[usize; D]], dtype: DType, device: &Device) -> Self {
        let device = device.clone().autodiff();
        let param = |&dims| {
            Param::initialized(
                ParamId::new(),
                Tensor::ones(dims, (&device, dtype)).require_grad(),
            )
        };
        Self {
            tensors: shapes.iter().map(param).collect(),
        }
    }

    pub fn gradients<T: Real>(&self, gradients: &[Option<Vec<T>>]) -> GradientsParams {
        let mut params = GradientsParams::new();
        for (param, gradient) in self.tensors.iter().zip(gradients) {
            if let Some(gradient) = gradient {
                // The first axis takes up any misfit, for the tests that want one.
                let mut dims = param.dims();
                dims[0] = gradient.len() / dims[1..].iter().product::<usize>();
                let gradient = tensor(gradient, dims, &param.device().without_autodiff());
                params.register(param.id, gradient.cast(param.dtype()));
            }
        }
        params
    }

    /// A gradient for every tensor, different for each rank and step.
    pub fn random_values<T: Real>(&self, rank: usize, step: usize) -> Vec<Option<Vec<T>>> {
        let seed = |index: usize| (1_000_000 * step + 1000 * rank + index) as u64;
        let tensors = self.tensors.iter().enumerate();
        tensors
            .map(|(index, param)| Some(random(param.shape().num_elements(), seed(index))))
            .collect()
    }

    pub fn random_gradients(&self, rank: usize, step: usize) -> GradientsParams {
        self.gradients(&self.random_values::<f32>(rank, step))
    }

    pub fn read<T: Real>(&self, gradients: &GradientsParams) -> Vec<Option<Vec<T>>> {
        self.tensors
            .iter()
            .map(|param| gradients.get::<D>(param.id).map(values))
            .collect()
    }

    pub fn weights(&self) -> Vec<Vec<f32>> {
        self.tensors
            .iter()
            .map(|param| values(param.val()))
            .collect()
    }
}

/// Small blocks, so that small tensors have many.
pub fn small_config(codec: &str) -> CompressedOptimizerConfig {
    let compression: Compression = codec.parse().unwrap();
    CompressedOptimizerConfig::new(compression)
        .with_block_size(32)
        .with_dense_below(10)
}

pub fn sgd(config: &CompressedOptimizerConfig, worker: &Worker) -> CompressedOptimizer {
    config.init(SgdConfig::new().init(), worker).unwrap()
}

/// Every setting by its key, even those that were not set. A binary format has them all.
pub fn every_setting(config: &CompressedOptimizerConfig) -> serde_json::Value {
    let mut bytes = Vec::new();
    ciborium::into_writer(config, &mut bytes).unwrap();
    ciborium::from_reader(&bytes[..]).unwrap()
}

pub fn setting(config: &CompressedOptimizerConfig, key: &str) -> serde_json::Value {
    every_setting(config)[key].take()
}

/// Adam, which one of the methods is by itself.
pub fn adam(config: &CompressedOptimizerConfig, worker: &Worker) -> CompressedOptimizer {
    if setting(config, "method") == "onebit-adam" {
        sgd(config, worker)
    } else {
        config.init(AdamConfig::new().init(), worker).unwrap()
    }
}

/// The message with which `call` panics.
#[track_caller]
pub fn panic_of<T>(call: impl FnOnce() -> T) -> String {
    let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(call));
    *result.err().expect("it panics").downcast().unwrap()
}

/// Gradients, updates, local steps, 1-bit Adam and the outer method.
pub fn every_method(base: &CompressedOptimizerConfig) -> [CompressedOptimizerConfig; 5] {
    // Without momentum, it moves the weights as far as the others do.
    let outer = base
        .clone()
        .with_method(Method::Outer)
        .with_outer_momentum(0.0);
    let updates = base.clone().with_method(Method::Updates);
    let adam = base
        .clone()
        .with_method(Method::OneBitAdam)
        .with_dense_warmup(2);
    [
        base.clone(),
        updates.clone(),
        updates.with_local_steps(3),
        adam,
        outer.with_local_steps(2),
    ]
}

#[track_caller]
pub fn assert_alike<T: PartialEq>(results: &[T]) {
    assert!(
        results.iter().all(|other| *other == results[0]),
        "the replicas differ"
    );
}

/// `model` with matrices that are not from Burn's generator, which the tests of one process share.
/// Its biases are zero.
pub fn filled<M: Module>(model: M) -> M {
    struct Filler(u64, bool);
    impl ModuleMapper for Filler {
        fn enter_module(&mut self, name: &str, _: &str) {
            self.1 = name == "bias";
        }

        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            if D == 1 && !self.1 {
                return param;
            }
            self.0 += 1;
            param.map(|old| {
                let (len, mut rng) = (
                    old.shape().num_elements(),
                    ChaCha8Rng::seed_from_u64(self.0),
                );
                let size = if D == 1 {
                    0.0
                } else {
                    (len as f32).powf(-0.25)
                };
                let values: Vec<f32> = (0..len)
                    .map(|_| size * rng.random_range(-1.0..1.0))
                    .collect();
                tensor(&values, old.dims(), &old.device()).set_require_grad(old.is_require_grad())
            })
        }
    }
    model.map(&mut Filler(0, false))
}

pub struct Shift;
impl ModuleMapper for Shift {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|values| values + 0.3)
    }
}
