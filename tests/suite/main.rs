//! One suite for every enabled backend, in one binary because each binary links all of Burn.

#![cfg(any(feature = "flex", feature = "ndarray", feature = "_cube"))]

/// Runs each `fn(&Device)` as a test on every enabled backend. A missing adapter fails.
macro_rules! on_every_backend {
    ($($test:ident),+ $(,)?) => {
        on_every_backend!(@ "flex", flex, Device::flex(), $($test)+);
        on_every_backend!(@ "ndarray", ndarray, Device::ndarray(), $($test)+);
        on_every_backend!(@ "wgpu", wgpu, Device::wgpu(Default::default()), $($test)+);
        on_every_backend!(@ "cuda", cuda, Device::cuda(0), $($test)+);
        on_every_backend!(@ "rocm", rocm, Device::rocm(0), $($test)+);
        on_every_backend!(@ "cpu", cpu, Device::cpu(), $($test)+);
    };
    (@ $feature:literal, $name:ident, $device:expr, $($test:ident)+) => {
        #[cfg(feature = $feature)]
        #[allow(deprecated)]
        mod $name {
            use burn::tensor::Device;
            $(#[test] fn $test() { super::$test(&$device) })+
        }
    };
}

mod all_reduce;
mod auto;
mod backward;
mod bad_bytes;
mod block_reference;
mod blocks;
mod broadcast;
mod checkpoint_faults;
mod checkpoints;
mod clipping;
mod cluster;
mod cntk;
mod cntk_symmetric;
mod device_faults;
mod drawn_jobs;
mod edits;
mod extras;
mod faults;
mod frozen;
mod gather;
mod hashes;
mod huge;
mod integer_backward;
mod integer_reference;
mod internet;
mod job;
mod launches;
mod learner;
mod linear;
mod linear_state;
mod linear_training;
mod lora;
mod low_rank;
mod masked;
mod matrix;
mod methods;
mod models;
mod mpi;
mod mpirun;
mod multiplier;
mod new_heads;
mod outer;
mod overlap;
#[cfg(feature = "flex")]
mod pacing;
mod parsers;
mod parts;
mod peft;
mod plain_tensors;
mod plans;
mod pretrained_models;
#[cfg(all(unix, feature = "flex"))]
mod process;
mod quantize;
mod recovery;
mod reference;
mod regrouping;
mod replicas;
mod residuals;
mod restarts;
mod resuming;
mod rotated;
mod rotated_reference;
mod round_trips;
#[cfg(any(all(feature = "flex", not(feature = "_cube")), feature = "wgpu"))]
mod save_threads;
mod scaled;
mod scaling;
mod seeds;
mod settings;
mod sharding;
mod siblings;
mod signs;
mod skipping;
mod sparse_training;
mod state;
mod sums;
mod support;
mod ties;
mod top_k;
mod training;
mod training_loop;
mod transformer;
mod transports;
mod twins;
mod two_level;
mod ulfm;
mod workers;
mod zeros;
