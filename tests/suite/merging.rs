//! Tensors that a loop changes without a gradient: floats become their mean, and integers those of rank 0.

use burn::module::{Param, ParamId, RunningState};
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn_compress::{CompressedOptimizer, Worker, run_threads};

use crate::support::{Bag, adam, every_method, setting, small_config, values};

on_every_backend!(a_codebook_and_its_counts_are_equal_after_each_step);

#[derive(Module, Debug)]
struct Quantizer {
    bag: Bag,
    codes: Param<Tensor<1>>,
    /// Only this kind can change in a forward pass.
    usage: RunningState<Tensor<1>>,
    counts: Param<Tensor<1, Int>>,
}

impl Quantizer {
    fn new(device: &Device) -> Self {
        Self {
            bag: Bag::new(&[4], device),
            codes: Param::initialized(ParamId::new(), Tensor::zeros([2], device)),
            usage: RunningState::new(Tensor::zeros([2], device)),
            counts: Param::initialized(ParamId::new(), Tensor::zeros([2], device)),
        }
    }

    /// Adds 1 on rank 0, and 3 on rank 1.
    fn observe(mut self, worker: &Worker) -> Self {
        let seen = 1 + 2 * worker.rank() as i32;
        self.codes = self.codes.map(|codes| codes + seen);
        self.counts = self.counts.map(|counts| counts + seen);
        self.usage.update(self.usage.value_sync() + seen);
        self
    }

    fn step(self, optim: &mut CompressedOptimizer) -> Self {
        let gradients: GradientsParams = self.bag.random_gradients(0, 0);
        optim.step(0.1, self, gradients).unwrap()
    }

    fn state(&self) -> [f32; 3] {
        let counts = self.counts.val().float();
        [self.codes.val(), self.usage.value_sync(), counts].map(|one| values(one)[0])
    }
}

fn a_codebook_and_its_counts_are_equal_after_each_step(device: &Device) {
    run_threads(2, |worker| {
        let mut optim = adam(&small_config("none"), &worker);
        let mut model = optim.broadcast(Quantizer::new(device))?;
        let mut seen = 0.0;
        // It starts between two of the steps at which all tensors are read, and pauses once.
        for observes in [false, false, false, true, true, false, true] {
            if observes {
                (model, seen) = (model.observe(&worker), seen + 1.0);
            }
            model = model.step(&mut optim);
            assert_eq!(model.state(), [2.0 * seen, 2.0 * seen, seen]);
        }
        Ok(())
    })
    .unwrap();
}

#[test]
#[cfg(feature = "flex")]
fn they_are_equal_after_a_flush_under_every_method_and_setting() {
    let base = small_config("1bit");
    let others = [
        base.clone().with_delay(true).with_delayed_agreement(true),
        base.clone().with_state_merging(false),
    ];
    for config in every_method(&base).into_iter().chain(others) {
        run_threads(2, |worker| {
            let (mut optim, mut model) = (adam(&config, &worker), Quantizer::new(&Device::flex()));
            for _ in 0..4 {
                model = model.observe(&worker).step(&mut optim);
            }
            let steps_alone =
                ["updates", "outer"].contains(&setting(&config, "method").as_str().unwrap());
            let waits = steps_alone || setting(&config, "state_merging") == false;
            let own = 4.0 + 8.0 * worker.rank() as f32;
            assert_eq!(
                model.state(),
                if waits { [own; 3] } else { [8.0, 8.0, 4.0] },
                "{config:?}"
            );
            assert_eq!(optim.flush(0.1, model)?.state(), [8.0, 8.0, 4.0]);
            Ok(())
        })
        .unwrap();
    }
}

#[test]
#[cfg(feature = "flex")]
fn state_that_stays_equal_costs_no_exchange() {
    crate::cluster::Cluster::of(&[0, 1]).run(|worker, node| {
        let mut optim = adam(&small_config("1bit"), &worker);
        let mut model = Quantizer::new(&Device::flex());
        node.arm_if(true);
        for _ in 0..5 {
            model.codes = model.codes.map(|codes| codes + 1);
            model = model.step(&mut optim);
        }
        assert_eq!(node.exchanges(), 5 * 3);
    });
}

#[test]
#[cfg(feature = "flex")]
fn the_same_values_in_other_places_are_a_difference() {
    run_threads(2, |worker| {
        let (mut optim, device) = (adam(&small_config("none"), &worker), Device::flex());
        for flushes in [false, true] {
            let mut model = Quantizer::new(&device);
            let own = [[1.0, 0.0], [0.0, 1.0]][worker.rank()];
            model.codes = model.codes.map(|_| Tensor::from_floats(own, &device));
            model = if flushes {
                optim.flush(0.1, model)?
            } else {
                model.step(&mut optim)
            };
            assert_eq!(values::<f32, 1>(model.codes.val()), [0.5; 2]);
        }
        Ok(())
    })
    .unwrap();
}

#[test]
#[cfg(feature = "flex")]
fn a_resumed_run_with_a_delay_merges_in_its_first_step() {
    let (config, folder) = (
        small_config("1bit").with_delay(true),
        tempfile::tempdir().unwrap(),
    );
    run_threads(2, |worker| {
        let (mut optim, mut model) = (adam(&config, &worker), Quantizer::new(&Device::flex()));
        for _ in 0..3 {
            model = model.observe(&worker).step(&mut optim);
        }
        optim.save_checkpoint(&folder, &model, &())?;
        let mut optim = adam(&config, &worker);
        let (model, _) =
            optim.load_checkpoint::<_, ()>(&folder, Quantizer::new(&Device::flex()))?;
        assert_eq!(
            model.observe(&worker).step(&mut optim).state(),
            [8.0, 8.0, 4.0]
        );
        Ok(())
    })
    .unwrap();
}
