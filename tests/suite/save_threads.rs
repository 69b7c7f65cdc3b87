//! Which thread reads the inner optimizer for a save in the background.

use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

use burn::optim::{LearningRate, Optimizer, RecordState, StateSink, StateSource};
use burn::prelude::*;
use burn_compress::{Checkpoints, run_threads};

use crate::support::{Bag, small_config};

/// An optimizer, and its own state, that notes each thread which saves it.
#[derive(Clone, Default)]
struct Witness(Arc<Mutex<Vec<ThreadId>>>);

impl RecordState for Witness {
    fn state_flatten(&self, _: &str, _: &mut StateSink) {
        self.0.lock().unwrap().push(thread::current().id());
    }

    fn state_unflatten(_: &str, _: &mut StateSource, _: &Device) -> Option<Self> {
        Some(Self::default())
    }
}

impl Optimizer for Witness {
    type State<const D: usize> = Self;

    fn step<const D: usize>(
        &self,
        _: LearningRate,
        weights: Tensor<D>,
        _: Tensor<D>,
        _: Option<Self>,
    ) -> (Tensor<D>, Option<Self>) {
        (weights, Some(self.clone()))
    }

    fn to_device<const D: usize>(state: Self, _: &Device) -> Self {
        state
    }
}

/// The thread that trains, and the one that reads for each of three saves.
fn threads(device: &Device) -> (ThreadId, Vec<ThreadId>) {
    let (folder, witness) = (tempfile::tempdir().unwrap(), Witness::default());
    let trainers = run_threads(1, |worker| {
        let mut optim = small_config("none").init(witness.clone(), &worker)?;
        let mut checkpoints = Checkpoints::new(folder.path()).with_background(true);
        let mut model = Bag::new(&[3], device);
        for step in 0..3 {
            let gradients = model.random_gradients(0, step);
            model = optim.step(0.1, model, gradients)?;
            checkpoints.save(&mut optim, &model, &step)?;
        }
        checkpoints.wait(&optim)?;
        Ok(thread::current().id())
    });
    // The first save also reads two trial steps, to learn the kind of weight decay.
    let readers = witness.0.lock().unwrap()[2..].to_vec();
    (trainers.unwrap()[0], readers)
}

/// CubeCL keeps a stream and its pinned memory for each thread, so there must be only one.
#[test]
#[cfg(not(feature = "_cube"))]
fn one_thread_in_the_background_copies_the_state_of_a_cpu() {
    let (trainer, readers) = threads(&Device::flex());
    assert_eq!(readers, [readers[0]; 3]);
    assert_ne!(readers[0], trainer);
}

/// Burn's fusion can free a tensor too early if two threads hold clones of it.
#[cfg(feature = "wgpu")]
mod wgpu {
    #[test]
    fn the_state_of_a_gpu_leaves_its_thread_as_a_record() {
        let (trainer, readers) = super::threads(&super::Device::wgpu(Default::default()));
        assert_eq!(readers, [trainer; 3]);
    }
}
