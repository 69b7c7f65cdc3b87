//! Times a whole training step of one worker under each codec.
//!
//! The cases take turns in rounds, so a noisy moment hits them all.

pub mod models;

use std::time::{Duration, Instant};

use burn::optim::momentum::MomentumConfig;
use burn::optim::{AdamConfig, ModuleOptimizer, SgdConfig};
use burn::prelude::*;
use burn_compress::{BoxError, CompressedOptimizer, CompressedOptimizerConfig, Worker};

use self::models::Model;

const RATE: f64 = 0.0001;

/// They fill the pipeline of a delayed case, and use up the burst that an idle link has saved.
const WARM_UP_STEPS: usize = 2;
const TIMED_STEPS: usize = 6;
/// In these, the ranks meet before `reduce`, so that its time has no wait for the slower rank.
const ALIGNED_STEPS: usize = 3;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Inner {
    /// With momentum.
    Sgd,
    Adam,
}

impl Inner {
    fn init(self) -> ModuleOptimizer {
        let momentum = MomentumConfig::new().with_momentum(0.9).with_dampening(0.0);
        match self {
            Self::Sgd => SgdConfig::new().with_momentum(Some(momentum)).init(),
            Self::Adam => AdamConfig::new().init(),
        }
    }
}

enum Optimizer {
    Local(ModuleOptimizer),
    Compressed(Box<CompressedOptimizer>),
}

struct Case<M> {
    name: String,
    worker: Worker,
    optimizer: Optimizer,
    overlaps: bool,
    model: Option<M>,
    /// Of each timed step, and of the call to `reduce` and the codec in each aligned step.
    times: [Vec<Duration>; 3],
}

/// `case` is a compression, which may end in a mode.
pub fn config_of(case: &str) -> Result<CompressedOptimizerConfig, BoxError> {
    let (codec, mode) = case.split_once('_').unwrap_or((case, ""));
    let config = CompressedOptimizerConfig::new(codec.parse()?);
    Ok(match mode {
        "" | "overlap" => config,
        "two_level" => config.with_two_level(true),
        "sharded" => config.with_sharding(true),
        "delayed" => config.with_delay(true),
        "all_delayed" => config.with_delay(true).with_delayed_agreement(true),
        _ => {
            return Err(format!(
                "`{mode}` is not `overlap`, `two_level`, `sharded`, `delayed` or `all_delayed`"
            )
            .into());
        }
    })
}

impl<M: Model> Case<M> {
    fn new(name: &str, model: M, inner: Inner, worker: &Worker) -> Result<Self, BoxError> {
        let optimizer = if name == "local" {
            Optimizer::Local(inner.init())
        } else {
            Optimizer::Compressed(Box::new(
                config_of(name.trim_start_matches("iroh_"))?.init(inner.init(), worker)?,
            ))
        };
        Ok(Self {
            name: name.into(),
            worker: worker.clone(),
            optimizer,
            overlaps: name.ends_with("_overlap"),
            model: Some(model),
            times: Default::default(),
        })
    }

    fn take_turn(&mut self, device: &Device) -> Result<(), BoxError> {
        let worker = &self.worker;
        let batches: Vec<_> = (0..WARM_UP_STEPS + TIMED_STEPS + ALIGNED_STEPS)
            .map(|_| M::batch(device))
            .collect();
        let mut model = self.model.take().expect("the last turn put it back");
        worker.barrier()?;
        for (step, (inputs, labels)) in batches.into_iter().enumerate() {
            let (start, is_aligned) = (Instant::now(), step >= WARM_UP_STEPS + TIMED_STEPS);
            let [steps, calls, codecs] = &mut self.times;
            model = match &mut self.optimizer {
                Optimizer::Local(_) if is_aligned => break,
                Optimizer::Local(optimizer) => {
                    let gradients = model.gradients(inputs, labels);
                    optimizer.step(RATE, model, gradients)
                }
                Optimizer::Compressed(optimizer) => {
                    let gradients = match self.overlaps {
                        true => optimizer.backward(model.loss(inputs, labels), &model)?,
                        false => model.gradients(inputs, labels),
                    };
                    if is_aligned {
                        worker.barrier()?;
                    }
                    let (called, before) = (Instant::now(), codec_time(optimizer));
                    // A sharded step has no `reduce` of its own.
                    let (model, means) = match self.name.ends_with("_sharded") {
                        true => (optimizer.step(RATE, model, gradients)?, None),
                        false => optimizer
                            .reduce(&model, gradients)
                            .map(|means| (model, means))?,
                    };
                    if is_aligned {
                        calls.push(called.elapsed());
                        codecs.push(codec_time(optimizer) - before);
                    }
                    match means {
                        Some(means) => optimizer.inner_mut().step(RATE, model, means),
                        None => model,
                    }
                }
            };
            device.sync()?;
            if step >= WARM_UP_STEPS && !is_aligned {
                steps.push(start.elapsed());
            }
        }
        if let Optimizer::Compressed(optimizer) = &mut self.optimizer {
            // A sharded flush would add the whole model to the bytes of a few steps.
            if !self.name.ends_with("_sharded") {
                model = optimizer.flush(RATE, model)?;
            }
            assert_eq!(
                optimizer.stats().skipped_steps,
                0,
                "a skipped step sends nothing"
            );
        }
        self.model = Some(model);
        Ok(())
    }

    fn megabytes_per_step(&self) -> f64 {
        match &self.optimizer {
            Optimizer::Local(_) => 0.0,
            Optimizer::Compressed(optimizer) => {
                let stats = optimizer.stats();
                stats.bytes_sent as f64 / stats.steps as f64 / 1e6
            }
        }
    }
}

fn codec_time(optimizer: &CompressedOptimizer) -> Duration {
    let stats = optimizer.stats();
    stats.encode_time + stats.decode_time
}

fn median_ms(mut times: Vec<Duration>) -> f64 {
    if times.is_empty() {
        return 0.0;
    }
    times.sort_unstable();
    (times[(times.len() - 1) / 2] + times[times.len() / 2]).as_secs_f64() / 2.0 * 1e3
}

/// A case is `local` for no exchange, or a compression, which may end in a mode such as `_delayed`.
/// One that starts with `iroh_` goes through the second worker.
pub fn measure<M: Model>(
    cases: &[String],
    (inner, rounds): (Inner, usize),
    build: impl FnOnce(&Device) -> M,
    (worker, iroh): (Worker, Option<Worker>),
    device: &Device,
) -> Result<(), BoxError> {
    let device = device.clone().autodiff();
    device.seed(worker.rank() as u64);
    let mut courier =
        CompressedOptimizerConfig::default().init(SgdConfig::new().init(), &worker)?;
    let model = courier.broadcast(build(&device))?;
    let cases = cases.iter().map(|name| {
        let own = if name.starts_with("iroh_") {
            iroh.as_ref()
        } else {
            Some(&worker)
        };
        Case::new(
            name,
            model.clone(),
            inner,
            own.ok_or("this run has no iroh")?,
        )
    });
    let mut cases = cases.collect::<Result<Vec<_>, _>>()?;
    drop(model);
    for _ in 0..rounds {
        for case in &mut cases {
            case.take_turn(&device)?;
        }
    }
    let mut steps = Vec::new();
    for case in cases {
        let (megabytes, name) = (case.megabytes_per_step(), case.name);
        let [step, call, codec] = worker.mean(case.times.map(median_ms), 1)?;
        if worker.rank() == 0 {
            println!("ms step_{name} {step:.1}");
            if megabytes > 0.0 {
                println!(
                    "ms call_{name} {call:.1}\nms codec_{name} {codec:.1}\nmb sent_{name} {megabytes:.2}"
                );
            }
        }
        steps.push((name, step));
    }
    let of = |wanted| {
        steps
            .iter()
            .find(|(name, _)| name == wanted)
            .map_or(f64::NAN, |case| case.1)
    };
    let ratio = (of("1bit") - of("local")) / (of("none") - of("local"));
    if worker.rank() == 0 && ratio.is_finite() {
        println!("ratio added_1bit_over_none {ratio:.3}");
    }
    Ok(())
}
