//! Finds what a codec costs on this rank, with made-up gradients and no link.

use std::time::{Duration, Instant};

use burn::tensor::{Tensor, TensorData};
use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};
use serde::{Deserialize, Serialize};

use crate::backends::{check_support, is_gpu};
use crate::collective::{Policy, Summation};
use crate::compat::device::wait_for;
use crate::model::Parameter;
use crate::reduce::{Slot, Weighting};
use crate::{Compression, Result, ThreadCommunicator, Worker};

/// A sample of this many values outgrows a CPU's caches.
const SAMPLE_ON_CPU: usize = 1 << 22;
/// On a GPU it takes this many to outweigh the launches.
const SAMPLE_ON_GPU: usize = 1 << 25;
/// The tensors in the sample of a larger model.
const SAMPLED_TENSORS: usize = 8;
/// The first run compiles kernels and makes the residuals, and the best of the others counts.
const RUNS: usize = 3;

/// Of one exchange of the whole model, for one rank.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Cost {
    pub bytes: u64,
    pub codec_time: Duration,
    /// How often the exchange pays the link's latency.
    pub latencies: u32,
}

/// The cost of each of `compressions` on one level, with all other settings as in `policy`.
pub(super) fn costs(
    compressions: &[Compression],
    policy: &Policy,
    parameters: &[Parameter],
) -> Result<Vec<Cost>> {
    let policy = &Policy {
        hosts: None,
        shares: None,
        ..policy.clone()
    };
    let trains_none = !parameters.iter().any(|parameter| parameter.is_trained);
    let is_sent =
        |parameter: &&Parameter| (parameter.is_trained || trains_none) && parameter.len() > 0;
    let sent: Vec<Parameter> = parameters.iter().filter(is_sent).cloned().collect();
    if sent.is_empty() || policy.ranks == 1 {
        return Ok(vec![Cost::default(); compressions.len()]);
    }
    for parameter in &sent {
        check_support(&sent[0].device, parameter.precision(), parameter.len())?;
    }
    let sample = sample(&sent);
    let scale = values_in(&sent) as f64 / values_in(&sample) as f64;
    // Not from Burn's generator, which a seeded run counts on.
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let mut make_up = |parameter: &Parameter| {
        let values = (0..parameter.len()).map(|_| random.random::<f32>() - 0.5);
        let data = TensorData::new(values.collect(), [parameter.len()]);
        Tensor::from_data(data, (&sent[0].device, parameter.precision().float()))
    };
    let gradients: Vec<Tensor<1>> = sample.iter().map(&mut make_up).collect();

    let cost = |&compression: &Compression| {
        let slots_of = |parameters| policy.after(0, Some(compression)).slots(parameters);
        let slots = slots_of(&sent);
        Ok(Cost {
            bytes: slots.iter().map(Slot::mean_bytes).sum::<f64>() as u64,
            codec_time: codec_time(slots_of(&sample), &gradients, policy)?.mul_f64(scale),
            latencies: if has_factors(&slots) { 5 } else { 3 },
        })
    };
    compressions.iter().map(cost).collect()
}

fn values_in(parameters: &[Parameter]) -> usize {
    parameters.iter().map(Parameter::len).sum()
}

fn has_factors(slots: &[Slot]) -> bool {
    slots.iter().any(|slot| slot.low_rank().is_some())
}

/// A small model whole. Of a large one, the first rows of the tensors that hold evenly spaced values.
fn sample(parameters: &[Parameter]) -> Vec<Parameter> {
    let most = match is_gpu(&parameters[0].device) {
        true => SAMPLE_ON_GPU,
        false => SAMPLE_ON_CPU,
    };
    let total = values_in(parameters);
    if total <= most {
        return parameters.to_vec();
    }
    let (mut sample, mut end) = (Vec::new(), 0);
    for parameter in parameters {
        end += parameter.len();
        while (2 * sample.len() + 1) * total < 2 * SAMPLED_TENSORS * end {
            let part = sample.push_mut(parameter.clone());
            let too_large = part.len().div_ceil(most / SAMPLED_TENSORS);
            let longest = (0..part.shape.len())
                .rev()
                .max_by_key(|&axis| part.shape[axis]);
            let axis = longest.expect("a tensor has an axis");
            part.shape[axis] = part.shape[axis].div_ceil(too_large);
        }
    }
    sample
}

/// Runs the real sum as the only rank, which owns every stripe.
fn codec_time(slots: Vec<Slot>, gradients: &[Tensor<1>], policy: &Policy) -> Result<Duration> {
    let alone = Worker::new(ThreadCommunicator::group(1)?.remove(0))?;
    // Such a rank encodes all values twice, where one of many encodes only its stripe again.
    let encoded_share = match has_factors(&slots) {
        true => 1.0,
        false => (1.0 + 1.0 / policy.ranks as f64) / 2.0,
    };
    let slots = Slot::list(slots.into_iter().map(|slot| slot.spec), policy.sizes, 1);
    let device = gradients[0].device();
    let mut first = Summation::new(Vec::new(), slots, policy.sizes.bucket, device.clone());
    (first.schedule.active, first.schedule.has_gpu) =
        (vec![true; gradients.len()], is_gpu(&device));
    first.weighting = Weighting {
        scale: 1.0 / policy.ranks as f64,
        ..policy.weighting()
    };
    let mut best = Duration::MAX;
    for run in 0..RUNS {
        // The encoder may write over these copies.
        let summation = first.followed_by(gradients.iter().map(|one| Some(-one.clone())).collect());
        wait_for(&device)?;
        let sum = summation.encode_and_exchange(&alone)?;
        // A GPU has only queued the last decoding.
        let queued = Instant::now();
        wait_for(&device)?;
        let decoding = sum.work.decode_time + queued.elapsed();
        if run > 0 {
            best = best.min(sum.work.encode_time.mul_f64(encoded_share) + decoding);
        }
    }
    Ok(best)
}
