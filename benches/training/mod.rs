//! Times a whole training step of one worker under each codec.
//!
//! The cases take turns in rounds, so a noisy moment hits them all.

use std::time::{Duration, Instant};

use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{Linear, LinearConfig};
use burn::optim::momentum::MomentumConfig;
use burn::optim::{GradientsParams, ModuleOptimizer, SgdConfig};
use burn::prelude::*;
use burn::tensor::Distribution;
use burn::tensor::activation::relu;
use burn_compress::{BoxError, CompressedOptimizer, CompressedOptimizerConfig, Worker};

const WIDTHS: [usize; 4] = [784, 2048, 2048, 10];
const BATCH_SIZE: usize = 64;
const RATE: f64 = 0.01;

/// They fill the pipeline of a delayed case, and use up the burst that an idle link has saved.
const WARM_UP_STEPS: usize = 2;
const TIMED_STEPS: usize = 6;

#[derive(Module, Debug)]
struct Mlp {
    layers: Vec<Linear>,
}

impl Mlp {
    fn new(divisor: usize, device: &Device) -> Self {
        let [inputs, first, second, classes] = WIDTHS;
        let widths = [inputs, first / divisor, second / divisor, classes];
        let layer = |widths: &[usize]| LinearConfig::new(widths[0], widths[1]).init(device);
        Self {
            layers: widths.windows(2).map(layer).collect(),
        }
    }

    fn gradients(&self, (images, labels): Batch) -> GradientsParams {
        let loss = CrossEntropyLossConfig::new().init(&images.device());
        let (last, hidden) = self.layers.split_last().expect("it has layers");
        let features = hidden
            .iter()
            .fold(images, |input, layer| relu(layer.forward(input)));
        GradientsParams::from_grads(
            loss.forward(last.forward(features), labels).backward(),
            self,
        )
    }
}

type Batch = (Tensor<2>, Tensor<1, Int>);

/// New each step, or the model would learn it by heart and its gradients would vanish.
fn batch(device: &Device) -> Batch {
    let classes = Distribution::Uniform(0.0, WIDTHS[3] as f64);
    let images = Tensor::random(
        [BATCH_SIZE, WIDTHS[0]],
        Distribution::Normal(0.0, 1.0),
        device,
    );
    (images, Tensor::random([BATCH_SIZE], classes, device))
}

enum Optimizer {
    Local(ModuleOptimizer),
    Compressed(Box<CompressedOptimizer>),
}

struct Case {
    name: String,
    optimizer: Optimizer,
    model: Option<Mlp>,
    times: Vec<Duration>,
}

impl Case {
    fn new(name: &str, divisor: usize, worker: &Worker, device: &Device) -> Result<Self, BoxError> {
        let momentum = MomentumConfig::new().with_momentum(0.9).with_dampening(0.0);
        let sgd = SgdConfig::new().with_momentum(Some(momentum)).init();
        let (optimizer, model) = if name == "local" {
            (Optimizer::Local(sgd), Mlp::new(divisor, device))
        } else {
            let codec = name.strip_suffix("_delayed");
            let mut optimizer = CompressedOptimizerConfig::new(codec.unwrap_or(name).parse()?)
                .with_delay(codec.is_some())
                .init(sgd, worker)?;
            let model = optimizer.broadcast(Mlp::new(divisor, device))?;
            (Optimizer::Compressed(Box::new(optimizer)), model)
        };
        Ok(Self {
            name: name.into(),
            optimizer,
            model: Some(model),
            times: Vec::new(),
        })
    }

    fn take_turn(&mut self, worker: &Worker, device: &Device) -> Result<(), BoxError> {
        let batches: Vec<Batch> = (0..WARM_UP_STEPS + TIMED_STEPS)
            .map(|_| batch(device))
            .collect();
        let mut model = self.model.take().expect("the last turn put it back");
        worker.barrier()?;
        for (step, batch) in batches.into_iter().enumerate() {
            let start = Instant::now();
            let gradients = model.gradients(batch);
            model = match &mut self.optimizer {
                Optimizer::Local(optimizer) => optimizer.step(RATE, model, gradients),
                Optimizer::Compressed(optimizer) => optimizer.step(RATE, model, gradients)?,
            };
            device.sync()?;
            if step >= WARM_UP_STEPS {
                self.times.push(start.elapsed());
            }
        }
        if let Optimizer::Compressed(optimizer) = &mut self.optimizer {
            model = optimizer.flush(RATE, model)?;
            assert_eq!(
                optimizer.stats().skipped_steps,
                0,
                "a skipped step sends nothing"
            );
        }
        self.model = Some(model);
        Ok(())
    }
}

/// A case is `local` for no exchange, or a compression, which may end in `_delayed`. The
/// hidden layers' widths are divided by `divisor`.
pub fn measure(
    cases: &[String],
    (rounds, divisor): (usize, usize),
    worker: Worker,
    device: &Device,
) -> Result<(), BoxError> {
    let device = device.clone().autodiff();
    device.seed(worker.rank() as u64);
    let cases = cases
        .iter()
        .map(|name| Case::new(name, divisor, &worker, &device));
    let mut cases = cases.collect::<Result<Vec<_>, _>>()?;
    for _ in 0..rounds {
        for case in &mut cases {
            case.take_turn(&worker, &device)?;
        }
    }
    let mut medians = Vec::new();
    for Case {
        name, mut times, ..
    } in cases
    {
        times.sort_unstable();
        let middle = (times[(times.len() - 1) / 2] + times[times.len() / 2]) / 2;
        let [median] = worker.mean([middle.as_secs_f64() * 1e3], 1)?;
        medians.push((name, median));
    }
    if worker.rank() == 0 {
        for (name, median) in &medians {
            println!("ms step_{name} {median:.1}");
        }
        let of = |wanted| {
            medians
                .iter()
                .find(|(name, _)| name == wanted)
                .map_or(f64::NAN, |case| case.1)
        };
        let added = |name| of(name) - of("local");
        let ratio = added("1bit") / added("none");
        if ratio.is_finite() {
            println!("ratio added_1bit_over_none {ratio:.3}");
        }
    }
    Ok(())
}
