//! A GPU that runs out of memory or is lost. Every rank must get an error with the cause, since a
//! panic would take the model with it.

#![cfg(any(feature = "wgpu", feature = "cuda"))]

use std::fmt::Debug;

use burn::module::Param;
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn_compress::{
    AllReduce, CompressedOptimizerConfig, Error, Method, QuantizedLinearConfig, Result, Worker,
};
use tempfile::TempDir;

use crate::support::{Bag, adam, assert_mentions, small_config};
use crate::transports::run_tapped;

on_every_backend!(@ "wgpu", wgpu, Device::wgpu(Default::default()),
    a_step_without_memory_fails_everywhere_and_can_be_repeated
    a_local_step_without_memory_tells_the_others
    weights_without_memory_fail_a_broadcast_and_a_save
    optimizer_state_without_memory_fails_a_save
    a_plain_tensor_without_memory_fails_everywhere
);
on_every_backend!(@ "cuda", cuda, Device::cuda(0),
    a_step_without_memory_fails_everywhere_and_can_be_repeated
    a_local_step_without_memory_tells_the_others
    weights_without_memory_fail_a_broadcast_and_a_save
    optimizer_state_without_memory_fails_a_save
    a_plain_tensor_without_memory_fails_everywhere
);

const LEN: usize = 100;
/// What CubeCL says of an allocation that it cannot make.
const NO_MEMORY: &str = "allocate";

/// `LEN` values that depend on four terabytes.
fn beyond_memory(device: &Device) -> Tensor<1> {
    let huge = Tensor::<1>::empty([1usize << 40], &device.clone().without_autodiff());
    huge.narrow(0, 0, LEN) + 1.0
}

fn spoilt_gradients(model: &Bag, device: &Device) -> GradientsParams {
    let mut gradients = GradientsParams::new();
    gradients.register(model.tensors[0].id, beyond_memory(device));
    gradients
}

/// The error of each of two ranks.
fn errors_of<T: Debug + Send>(work: impl Fn(Worker) -> Result<T> + Sync) -> Vec<Error> {
    let results = run_tapped(2, |_, _, _| Ok(()), work);
    results.into_iter().map(Result::unwrap_err).collect()
}

#[track_caller]
fn assert_blame(errors: &[Error], culprit: usize, cause: &str) {
    assert_mentions(&errors[culprit], &[cause]);
    assert_mentions(&errors[1 - culprit], &[&format!("rank {culprit}"), cause]);
}

fn every_method() -> [CompressedOptimizerConfig; 4] {
    [
        small_config("1bit"),
        small_config("topk:0.1").with_delay(true),
        small_config("1bit").with_method(Method::Updates),
        small_config("1bit")
            .with_method(Method::OneBitAdam)
            .with_dense_warmup(1),
    ]
}

fn a_step_without_memory_fails_everywhere_and_can_be_repeated(device: &Device) {
    for config in every_method() {
        let errors = errors_of(|worker| {
            let (mut optim, model) = (adam(&config, &worker), Bag::new(&[LEN], device));
            let gradients = match worker.rank() {
                0 => model.random_gradients(0, 0),
                _ => spoilt_gradients(&model, device),
            };
            let (error, model) = optim.step(0.1, model, gradients).unwrap_err().into_parts();
            assert_eq!(model.weights(), [[1.0; LEN]]);

            let gradients = model.random_gradients(worker.rank(), 0);
            let model = optim.step(0.1, model, gradients).unwrap();
            assert_ne!(optim.flush(0.1, model).unwrap().weights(), [[1.0; LEN]]);
            Err::<(), _>(error)
        });
        assert!(matches!(errors[1], Error::Device(_)), "{}", errors[1]);
        assert_blame(&errors, 1, NO_MEMORY);
    }
}

fn a_local_step_without_memory_tells_the_others(device: &Device) {
    let config = small_config("1bit")
        .with_method(Method::Updates)
        .with_local_steps(2);
    let errors = errors_of(|worker| {
        let (mut optim, mut model) = (adam(&config, &worker), Bag::new(&[LEN], device));
        for step in 0..2 {
            let gradients = match worker.rank() {
                0 => model.random_gradients(0, step),
                _ => spoilt_gradients(&model, device),
            };
            model = optim.step(0.1, model, gradients)?;
        }
        Ok(())
    });
    assert_blame(&errors, 1, NO_MEMORY);
}

fn weights_without_memory_fail_a_broadcast_and_a_save(device: &Device) {
    let model_of = |worker: &Worker, culprit| {
        if worker.rank() == culprit {
            Bag {
                tensors: vec![Param::from_tensor(beyond_memory(device).autodiff())],
            }
        } else {
            Bag::new(&[LEN], device)
        }
    };
    let config = small_config("1bit");
    let errors = errors_of(|worker| Ok(adam(&config, &worker).broadcast(model_of(&worker, 0))?));
    assert_blame(&errors, 0, NO_MEMORY);

    let folder = TempDir::new().unwrap();
    let errors = errors_of(|worker| {
        adam(&config, &worker).save_checkpoint(&folder, &model_of(&worker, 1), &())
    });
    assert_blame(&errors, 1, NO_MEMORY);

    // A frozen layer reads its codes from the device when it is visited.
    let errors = errors_of(|worker| {
        let mut layer = burn::nn::Linear::from(QuantizedLinearConfig::new(10, 10).init(device));
        if worker.rank() == 0 {
            layer.weight = Param::from_tensor(beyond_memory(device).reshape([10, 10]));
        }
        let frozen = burn_compress::QuantizedLinear::from(layer).into_frozen();
        Ok(adam(&config, &worker).broadcast(frozen)?)
    });
    assert_blame(&errors, 0, NO_MEMORY);
}

fn optimizer_state_without_memory_fails_a_save(device: &Device) {
    let folder = TempDir::new().unwrap();
    let errors = errors_of(|worker| {
        let (mut optim, model) = (
            adam(&small_config("1bit"), &worker),
            Bag::new(&[LEN], device),
        );
        let gradients = spoilt_gradients(&model, device);
        optim.inner_mut().step(0.1, model.clone(), gradients);
        optim.save_checkpoint(&folder, &model, &())
    });
    for error in errors {
        assert_mentions(error, &["checkpoint", NO_MEMORY]);
    }
}

fn a_plain_tensor_without_memory_fails_everywhere(device: &Device) {
    let errors = errors_of(|worker| {
        let tensor = match worker.rank() {
            0 => beyond_memory(device),
            _ => Tensor::ones([LEN], device),
        };
        let mut all_reduce = AllReduce::sum(small_config("4bit"), &worker)?;
        all_reduce.start(vec![tensor]).wait()
    });
    assert_blame(&errors, 0, NO_MEMORY);
}

/// Only wgpu lets a test lose a device, and leave the others alone.
#[cfg(feature = "wgpu")]
mod lost {
    mod wgpu {
        use std::sync::Mutex;

        use burn::tensor::wgpu::WgpuSetup;
        use burn::tensor::wgpu::wgpu::{DeviceDescriptor, Features, Instance, InstanceDescriptor};
        use cubecl::future::block_on;

        use super::super::*;

        /// A device of its own, and the handle that destroys it.
        fn doomed_device() -> (Device, WgpuSetup) {
            // Some drivers crash if two threads make instances at once.
            static MAKING: Mutex<()> = Mutex::new(());
            let _making = MAKING.lock();
            let instance = Instance::new(InstanceDescriptor::new_without_display_handle());
            let adapter = block_on(instance.request_adapter(&Default::default())).unwrap();
            let descriptor = DeviceDescriptor {
                required_features: adapter.features()
                    - Features::all_experimental_mask()
                    - Features::MAPPABLE_PRIMARY_BUFFERS,
                required_limits: adapter.limits(),
                ..Default::default()
            };
            let (device, queue) = block_on(adapter.request_device(&descriptor)).unwrap();
            let setup = WgpuSetup {
                backend: adapter.get_info().backend,
                instance,
                adapter,
                device,
                queue,
            };
            let device = Device::wgpu_options().setup(setup.clone()).init().unwrap();
            (device, setup)
        }

        /// Rank 1 loses its device before exchange number `exchange` of a whole job.
        fn lose_before(exchange: usize) -> Vec<Result<()>> {
            let ((doomed, setup), folder) = (doomed_device(), TempDir::new().unwrap());
            let tap = move |rank, number, _: &mut [Vec<u8>]| {
                if (rank, number) == (1, exchange) {
                    setup.device.destroy();
                }
                Ok(())
            };
            let sound = Device::wgpu(Default::default());
            run_tapped(2, tap, |worker| {
                let device = [&sound, &doomed][worker.rank()];
                let config = small_config("1bit");
                let mut optim = config.init(burn::optim::SgdConfig::new().init(), &worker)?;
                let model = optim.broadcast(Bag::new(&[LEN], device))?;
                let gradients = model.random_gradients(worker.rank(), 0);
                let model = optim.step(0.1, model, gradients)?;
                optim.save_checkpoint(&folder, &model, &())?;
                optim.load_checkpoint::<_, ()>(&folder, model)?;
                Ok(())
            })
        }

        #[test]
        fn a_device_lost_at_any_moment_is_an_error_on_every_rank() {
            let mut failures = 0;
            for exchange in 0.. {
                let results = lose_before(exchange);
                if results.iter().all(Result::is_ok) {
                    break;
                }
                let errors: Vec<_> = results.into_iter().map(Result::unwrap_err).collect();
                // What wgpu says depends on the call that notices.
                let cause = match &errors[1] {
                    Error::Device(cause) => cause.to_string(),
                    Error::Checkpoint { reason, .. } => reason.clone(),
                    other => panic!("at exchange {exchange}: {other}"),
                };
                assert_mentions(&errors[0], &[&cause]);
                failures += 1;
            }
            assert!(failures > 10, "the job failed at only {failures} moments");
        }
    }
}
