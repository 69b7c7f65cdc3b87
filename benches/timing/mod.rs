//! What the benchmarks share: the device, and a fair way to time several cases.
//!
//! The cases take turns in rounds, so a noisy moment hits them all. Each turn starts with
//! untimed calls, so every case meets the cache as its own work leaves it.

use std::hint::black_box;
use std::time::Instant;

use burn::prelude::*;
use clap::Parser;

const ROUNDS: usize = 25;
const WARM_UP_SAMPLES: usize = 2;
const TIMED_SAMPLES: usize = 5;
/// A sample repeats a quick call for this long, so that reading the clock does not count.
const SAMPLE_SECONDS: f64 = 1e-4;
const QUEUED_CALLS: usize = 20;
const QUEUED_SAMPLES: usize = 9;

#[derive(Parser)]
struct Args {
    /// flex, wgpu, cuda or cpu. All but flex need the Cargo feature of the same name.
    #[arg(long, default_value = "flex", value_parser = device_named)]
    device: Device,
    /// Threads for the CPU kernels.
    #[arg(long, default_value_t = 1)]
    threads: usize,
    /// Only tries the benchmark, on small sizes. Its figures mean nothing.
    #[arg(long)]
    smoke: bool,
    /// Cargo passes this.
    #[arg(long = "bench", hide = true)]
    _bench: bool,
}

fn device_named(name: &str) -> Result<Device, &'static str> {
    match name {
        "flex" => Ok(Device::flex()),
        #[cfg(feature = "wgpu")]
        "wgpu" => Ok(Device::wgpu(Default::default())),
        #[cfg(feature = "cuda")]
        "cuda" => Ok(Device::cuda(0)),
        #[cfg(feature = "cpu")]
        "cpu" => Ok(Device::cpu()),
        _ => Err("this build has no such device"),
    }
}

/// Calls `measure` on the device and the threads that the command line names, with what to divide
/// its sizes by.
pub fn run(measure: impl FnOnce(&Device, usize) + Send) {
    let args = Args::parse();
    args.device.seed(1);
    println!(
        "{:?}, {} thread(s), medians of {} samples",
        args.device,
        args.threads,
        ROUNDS * TIMED_SAMPLES
    );
    let is_software = describe_gpu(&args.device);
    let is_trial = args.smoke || is_software;
    if is_trial {
        println!("trial on small sizes, whose figures mean nothing");
    }
    let pool = rayon::ThreadPoolBuilder::new().num_threads(args.threads);
    let pool = pool.build().expect("the threads start");
    pool.install(|| measure(&args.device, if is_trial { 64 } else { 1 }));
}

/// Prints the name of a GPU. Returns whether it is Mesa's stand-in, on which full sizes take hours.
#[cfg_attr(not(feature = "_cube"), allow(unused_variables))]
fn describe_gpu(device: &Device) -> bool {
    #[cfg(feature = "_cube")]
    if let Some(identity) = device.identity() {
        println!("device {}", identity.name);
        return identity.name.starts_with("llvmpipe");
    }
    false
}

pub fn is_gpu(device: &Device) -> bool {
    *device != Device::flex()
}

pub struct Case {
    pub name: String,
    /// It returns its seconds, if it times itself.
    call: Box<dyn FnMut() -> Option<f64>>,
}

impl Case {
    /// `call` takes the state that the last call returned.
    pub fn new<S: 'static>(
        name: impl Into<String>,
        state: S,
        mut call: impl FnMut(S) -> S + 'static,
    ) -> Self {
        let mut state = Some(state);
        Self::timing_itself(name, move || {
            state = black_box(state.take().map(&mut call));
            None
        })
    }

    /// For work that is only a part of a public call, which reports its time.
    pub fn timing_itself(
        name: impl Into<String>,
        call: impl FnMut() -> Option<f64> + 'static,
    ) -> Self {
        let (name, call) = (name.into(), Box::new(call));
        Self { name, call }
    }

    /// Seconds per call. On a GPU, each call ends by waiting for the device.
    fn sample(&mut self, calls: usize, device: &Device) -> f64 {
        let (is_gpu, start) = (is_gpu(device), Instant::now());
        let mut own_seconds = Some(0.0);
        for _ in 0..calls {
            own_seconds = (self.call)().zip(own_seconds).map(|(more, sum)| sum + more);
            if is_gpu {
                device.sync().expect("the device works");
            }
        }
        own_seconds.unwrap_or(start.elapsed().as_secs_f64()) / calls as f64
    }

    /// Seconds per call if the host runs ahead of the device, as it does in a model.
    fn queued_sample(&mut self, device: &Device) -> f64 {
        let start = Instant::now();
        for _ in 0..QUEUED_CALLS {
            (self.call)();
            // Or fusion would merge the calls, and skip those whose results are dropped.
            device.flush().expect("the device works");
        }
        device.sync().expect("the device works");
        start.elapsed().as_secs_f64() / QUEUED_CALLS as f64
    }
}

/// The median seconds of one call of each case.
pub fn medians(cases: &mut [Case], device: &Device) -> Vec<f64> {
    let mut samples = vec![Vec::new(); cases.len()];
    for _ in 0..ROUNDS {
        for (case, samples) in cases.iter_mut().zip(&mut samples) {
            let mut calls = 1;
            for _ in 0..WARM_UP_SAMPLES {
                calls = (SAMPLE_SECONDS / case.sample(calls, device).max(1e-9)).ceil() as usize;
            }
            samples.extend((0..TIMED_SAMPLES).map(|_| case.sample(calls, device)));
        }
    }
    samples.into_iter().map(median).collect()
}

/// On a GPU, prints each case's median time in a queue of calls with one wait at its end.
pub fn print_queued(cases: &mut [Case], device: &Device) {
    if !is_gpu(device) {
        return;
    }
    let mut samples = vec![Vec::new(); cases.len()];
    for _ in 0..QUEUED_SAMPLES {
        for (case, samples) in cases.iter_mut().zip(&mut samples) {
            samples.push(case.queued_sample(device));
        }
    }
    for (case, samples) in cases.iter().zip(samples) {
        println!("queued_ms {} {:.6}", case.name, median(samples) * 1e3);
    }
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}
