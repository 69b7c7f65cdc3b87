//! The time and the heap memory of one reduce at 10 and at 100 million parameters, on 2 workers.
//!
//! Memory is per worker, in copies of the gradients, beyond the model and the gradients themselves.

use std::time::Instant;

use burn::module::Param;
use burn::optim::{GradientsParams, SgdConfig};
use burn::prelude::*;
use burn::tensor::Distribution;
use burn_compress::{BoxError, CompressedOptimizerConfig, Compression, Worker, run_threads};
use peak_alloc::PeakAlloc;

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

const WORKERS: usize = 2;
const SIZES: [usize; 2] = [10_000_000, 100_000_000];
const STEPS: usize = 7;
/// A gradient is this many random values over and over, since drawing them is slow.
const PATTERN_LEN: usize = 50_000;

/// How the parameters are cut into tensors.
#[derive(Clone, Copy, Debug)]
enum Cut {
    /// Of 2.5 million values.
    Layers,
    /// Of 50,000, which share buckets.
    Small,
    Whole,
}

struct Figures {
    seconds: f64,
    /// After a step.
    kept: f64,
    peak: f64,
}

fn gradients(model: &[Param<Tensor<1>>], device: &Device) -> GradientsParams {
    let pattern = Tensor::<1>::random([PATTERN_LEN], Distribution::Normal(0.0, 1.0), device);
    let pattern: Vec<f32> = pattern.try_into_vec_as().expect("it is f32");
    let mut gradients = GradientsParams::new();
    for param in model {
        let [len] = param.dims();
        let values = TensorData::new(pattern.repeat(len / PATTERN_LEN), [len]);
        gradients.register(param.id, Tensor::<1>::from_data(values, device));
    }
    gradients
}

fn measure(
    worker: Worker,
    config: &CompressedOptimizerConfig,
    cut: Cut,
    size: usize,
) -> Result<Figures, BoxError> {
    let device = Device::flex();
    let len = match cut {
        Cut::Layers => 2_500_000,
        Cut::Small => PATTERN_LEN,
        Cut::Whole => size,
    };
    let param = |_| Param::initialized(Default::default(), Tensor::<1>::zeros([len], &device));
    let model: Vec<_> = (0..size / len).map(param).collect();
    let mut optimizer = config.init(SgdConfig::new().init(), &worker)?;
    worker.barrier()?;
    let base = HEAP.current_usage() as f64;
    let copies = |bytes: usize| (bytes as f64 - base) / (4 * size * WORKERS) as f64;
    worker.barrier()?;

    let (mut times, mut peak) = (Vec::new(), 0);
    for _ in 0..STEPS {
        let gradients = gradients(&model, &device);
        worker.barrier()?;
        HEAP.reset_peak_usage();
        worker.barrier()?;
        let start = Instant::now();
        let mean = optimizer.reduce(&model, gradients)?;
        worker.barrier()?;
        times.push(start.elapsed().as_secs_f64());
        peak = HEAP.peak_usage().max(peak);
        worker.barrier()?;
        drop(mean);
    }
    worker.barrier()?;
    let (kept, peak) = (copies(HEAP.current_usage()), copies(peak) - 1.0);
    times.sort_by(f64::total_cmp);
    Ok(Figures {
        seconds: times[STEPS / 2],
        kept,
        peak,
    })
}

fn main() -> Result<(), BoxError> {
    burn_compress::keep_freed_memory();
    // Before Rayon starts: each worker then runs its kernels on its own thread.
    rayon::ThreadPoolBuilder::new()
        .num_threads(1)
        .build_global()?;
    let config = |codec: &str| {
        codec
            .parse::<Compression>()
            .map(CompressedOptimizerConfig::new)
    };
    let mut cases = Vec::new();
    for codec in ["1bit", "topk"] {
        for cut in [Cut::Layers, Cut::Small, Cut::Whole] {
            cases.push((
                format!("{codec}_{cut:?}").to_lowercase(),
                config(codec)?,
                cut,
            ));
        }
    }
    for (name, config) in [
        ("4bit", config("4bit")?),
        ("bf16", config("bf16")?),
        ("none", config("none")?),
        ("topk_momentum", config("topk")?.with_local_momentum(0.9)),
    ] {
        cases.push((format!("{name}_layers"), config, Cut::Layers));
    }

    println!(
        "{:<22} {:>8} {:>8} {:>6} {:>6} {:>6}",
        "case", "ms 10M", "ms 100M", "ratio", "kept", "peak"
    );
    for (name, config, cut) in cases {
        let run = |size| run_threads(WORKERS, |worker| measure(worker, &config, cut, size));
        let (small, large) = (run(SIZES[0])?.remove(0), run(SIZES[1])?.remove(0));
        let (ms, ratio) = (
            [small.seconds * 1e3, large.seconds * 1e3],
            large.seconds / small.seconds,
        );
        println!(
            "{name:<22} {:>8.1} {:>8.1} {ratio:>6.1} {:>6.2} {:>6.2}",
            ms[0], ms[1], large.kept, large.peak
        );
    }
    Ok(())
}
