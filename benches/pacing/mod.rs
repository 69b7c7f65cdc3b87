//! Measures for how much of the time the others compute, beside one rank of half their speed.
//!
//! The ranks share a few cores, so each makes one real pass for each batch and sleeps for the rest of its time.

use std::time::{Duration, Instant};

use burn::optim::{GradientsParams, SgdConfig};
use burn::tensor::Device;
use burn_compress::{BoxError, CompressedOptimizerConfig, Method, TrainingLoop, Worker};

use crate::training::models::{Mlp, Model};

const LOCAL_STEPS: u64 = 50;
const STEPS: usize = 400;
const BATCH_SIZE: usize = 64;
/// What a usual rank takes for such a batch.
const BATCH_TIME: Duration = Duration::from_millis(250);

pub fn measure(
    config: CompressedOptimizerConfig,
    is_paced: bool,
    worker: &Worker,
) -> Result<(), BoxError> {
    let (device, is_slow) = (
        Device::flex().autodiff(),
        worker.rank() + 1 == worker.size(),
    );
    let config = config
        .with_method(Method::Outer)
        .with_local_steps(LOCAL_STEPS);
    let mut optim = config.init(SgdConfig::new().init(), worker)?;
    let model = optim.broadcast(Mlp::new(1, &device))?;
    let (start, mut busy, mut taken) = (Instant::now(), Duration::ZERO, 0.0);
    let mut calls = Vec::new();
    TrainingLoop::new()
        .with_pacing(is_paced)
        .run(&mut optim, model, 0, |run| {
            let total = BATCH_SIZE * worker.size();
            for (step, samples) in worker
                .shared_batches(STEPS * total, total)?
                .enumerate()
                .skip(*run.progress())
            {
                let (begun, mut gradients) = (Instant::now(), GradientsParams::new());
                if !samples.is_empty() {
                    let (inputs, labels) = Mlp::batch(&device);
                    gradients = run.model().gradients(inputs, labels);
                    let time = BATCH_TIME * (samples.len() << u8::from(is_slow)) as u32
                        / BATCH_SIZE as u32;
                    std::thread::sleep(time.saturating_sub(begun.elapsed()));
                    (busy, taken) = (busy + begun.elapsed(), taken + 1.0);
                }
                let begun = Instant::now();
                run.step_weighted(1e-4, gradients, samples.len(), step + 1)?;
                calls.push(begun.elapsed());
            }
            Ok(())
        })?;
    let seconds = start.elapsed().as_secs_f64();
    // Most steps have no exchange to wait for, so the median call is the optimizer's own work.
    calls.sort_unstable();
    busy += calls[calls.len() / 2] * STEPS as u32;
    let [share] = worker.mean(
        [100.0 * busy.as_secs_f64() / seconds],
        usize::from(!is_slow),
    )?;
    let [taken] = worker.mean([taken], usize::from(is_slow))?;
    if worker.rank() == 0 {
        println!("s run {seconds:.1}\npercent others_compute {share:.1}\nsteps slow_rank {taken}");
    }
    Ok(())
}
