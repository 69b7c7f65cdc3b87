//! A sum that runs during the backward pass, ahead of its step's agreement.
//!
//! It assumes that the step will bring the gradients that were sent, for the same parameters as the
//! step before. The step commits it only if every rank finds that true. Otherwise the step makes its
//! own sum, so the bits are those of a plain step either way.

use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant};

use burn::tensor::Tensor;
use serde::{Deserialize, Serialize};

use super::clipper::{self, Units};
use super::relay::{Relay, Supply};
use super::summation::{Sum, plans_for_gpu};
use super::{Policy, Share, Summation};
use crate::comm::{Pending, lock};
use crate::compat::device::wait_for;
use crate::model::{Parameter, parameters};
use crate::reduce::{Reduction, Slot, Work};
use crate::{Result, Worker};

/// MPI moves bytes only while it is being called. A socket's buffers last this long on a fast link.
const POLL: Duration = Duration::from_millis(1);

/// A parameter's index, its gradient, and the largest magnitude in that. A gradient that has not come
/// when the sender is dropped is zero.
pub(crate) type Delivery = (usize, Tensor<1>, f64);

/// `None` unless all ranks have started the same sum.
type Agreed = Result<Option<Pending<Result<SpeculativeSum>>>>;

#[derive(Default)]
pub(crate) struct Speculation {
    /// How many steps have committed such a sum.
    pub(super) steps: u64,
    /// The traffic counts whether or not a sum is used.
    pub(super) work: Work,
    /// Whether the last sum was committed, until that is asked.
    was_used: Option<bool>,
    /// The parameters that were active in the last step.
    active: Vec<bool>,
    agreement: Option<Pending<Agreed>>,
    /// The result of that agreement, once it has been awaited.
    agreed: Option<Agreed>,
}

/// A sum that waits for its step, with the terms that it has assumed.
struct SpeculativeSum {
    reduction: Reduction,
    slots: Vec<Slot>,
    active: Vec<bool>,
    units: Units,
}

/// What one rank tells the others before such a sum.
#[derive(Serialize, Deserialize)]
struct Terms {
    /// A checksum of all that decides the messages' lengths.
    layout: u32,
    samples: Option<u64>,
    is_on_gpu: bool,
    arrivals: Vec<u32>,
}

impl Speculation {
    /// Whether a step has shown which of `parameters` have gradients.
    pub(super) fn knows(&self, parameters: &[Parameter]) -> bool {
        self.active.len() == parameters.len()
    }

    /// Starts a sum of the gradients that are yet to come, each at about the time in `arrivals`.
    pub(super) fn start(
        &mut self,
        mut summation: Summation,
        (optimizer, policy, parameters): (u32, &Policy, &[Parameter]),
        (share, arrivals): (Share, Vec<u32>),
        worker: &Worker,
    ) -> Result<Sender<Delivery>> {
        summation.schedule.active = self.active.clone();
        let (codecs, model) = (policy.summary(parameters), parameters::describe(parameters));
        let layout = format!("{optimizer} {codecs} {model:?} {:?}", self.active);
        let terms = Terms {
            layout: crc32fast::hash(layout.as_bytes()),
            samples: share.samples(),
            is_on_gpu: plans_for_gpu(&summation.device, worker),
            arrivals,
        };
        let (sender, deliveries) = channel();
        let supply = Gradients {
            deliveries,
            has_come: vec![false; parameters.len()],
            units: summation.clipping.units.clone(),
            limits: summation
                .slots
                .iter()
                .map(|slot| policy.largest_input(&slot.spec))
                .collect(),
        };
        let agree = |worker: &Worker| {
            let all = worker.gather_if_in_backward(terms)?;
            let agreed = all.and_then(|all| on_terms(summation, &all, worker.rank()));
            let spawn =
                |sum| worker.spawn_sum(|worker| worker.abort_on_error(run(sum, supply, worker)));
            agreed.map(spawn).transpose()
        };
        self.agreement = Some(worker.spawn_agreement(agree)?);
        Ok(sender)
    }

    /// Whether the other ranks have joined the last sum. A step would wait for that answer anyway.
    pub fn is_joined(&mut self) -> bool {
        if let Some(agreement) = self.agreement.take() {
            self.agreed = Some(agreement.wait());
        }
        matches!(self.agreed, Some(Ok(Some(_))))
    }

    /// Waits for the sum, if there is one.
    fn take(&mut self) -> Result<Option<SpeculativeSum>> {
        let start = Instant::now();
        self.is_joined();
        let Some(agreed) = self.agreed.take() else {
            return Ok(None);
        };
        let mut sum = agreed?.map(Pending::wait).transpose()?;
        self.work.exchange_time += start.elapsed();
        if let Some(sum) = &mut sum {
            self.work += sum.reduction.take_work();
            self.was_used = Some(false);
        }
        Ok(sum)
    }

    /// Ends any sum that no step has taken.
    pub(super) fn discard(&mut self) -> Result<()> {
        self.take().map(drop)
    }

    /// Whether a step has used the last sum, if there has been one since the last call.
    pub fn take_verdict(&mut self) -> Result<Option<bool>> {
        self.discard().map(|()| self.was_used.take())
    }

    /// Commits the sum, if it is the one that the ranks have agreed on.
    pub(super) fn commit(&mut self, agreed: &Summation) -> Result<Option<Sum>> {
        self.active = agreed.schedule.active.clone();
        let is_right = |sum: &SpeculativeSum| {
            agreed.was_sent_early
                && (&sum.slots, &sum.active) == (&agreed.slots, &agreed.schedule.active)
        };
        let Some(sum) = self.take()?.filter(is_right) else {
            return Ok(None);
        };
        let differs = |index| {
            clipper::unit_of(&sum.units, index) != clipper::unit_of(&agreed.clipping.units, index)
        };
        if !agreed.clipping.exact.is_empty() || (0..agreed.slots.len()).any(differs) {
            // The gradients have jumped in size, which is no reason to doubt the next pass.
            self.was_used = None;
            return Ok(None);
        }
        let mut plan = lock(&agreed.residuals);
        let (results, work) = sum
            .reduction
            .commit(plan.as_mut().expect("the sum has made a plan"));
        (self.steps, self.was_used) = (self.steps + 1, Some(true));
        Ok(Some(agreed.gives(Ok(results), work)))
    }

    pub(super) fn forget(&mut self) {
        (self.active, self.agreement, self.agreed) = (Vec::new(), None, None);
    }
}

/// `None` if the ranks' terms differ, which is for the step to report.
fn on_terms(mut summation: Summation, all: &[Terms], rank: usize) -> Option<Summation> {
    let kind = |terms: &Terms| (terms.layout, terms.samples.is_some(), terms.arrivals.len());
    let weight = |terms: &Terms| terms.samples.unwrap_or(1) as f64;
    let total: f64 = all.iter().map(weight).sum();
    if total == 0.0 || all.iter().any(|terms| kind(terms) != kind(&all[rank])) {
        return None;
    }
    let latest = |index: usize| all.iter().map(|terms| terms.arrivals[index]).max();
    summation.schedule.arrivals = (0..summation.slots.len()).filter_map(latest).collect();
    summation.schedule.has_gpu = all.iter().any(|terms| terms.is_on_gpu);
    summation.weighting.scale = weight(&all[rank]) / total;
    Some(summation)
}

fn run(summation: Summation, mut supply: Gradients, worker: &Worker) -> Result<SpeculativeSum> {
    let (mut residuals, hosts) = (lock(&summation.residuals), summation.hosts(worker));
    let (plan, none) = (
        summation.plan(&mut residuals, worker),
        vec![None; summation.slots.len()],
    );
    let mut reduction = Reduction::new(plan, summation.schedule.clone(), none, summation.weighting);
    let place = (worker.rank(), worker.size());
    let relayed =
        Relay::new(plan, &mut reduction, &mut worker.bulk(), &hosts, place).run(Some(&mut supply));
    if let Err(error) = relayed {
        reduction.leave_in_doubt(plan, &error, |_| {});
        return Err(error);
    }
    // Gradients of parameters that were not active would stay in memory until the step.
    reduction.scatter.tensors.fill(None);
    // Another thread commits the sum.
    wait_for(&summation.device)?;
    Ok(SpeculativeSum {
        reduction,
        slots: summation.slots,
        active: summation.schedule.active,
        units: summation.clipping.units,
    })
}

struct Gradients {
    deliveries: Receiver<Delivery>,
    has_come: Vec<bool>,
    /// The largest magnitude that each gradient can have.
    limits: Vec<f64>,
    /// The units of the last step, which the next is likely to keep.
    units: Units,
}

impl Supply for Gradients {
    fn fill(&mut self, tensors: &mut [Option<Tensor<1>>], wanted: &[usize], is_busy: bool) -> bool {
        let patience = if is_busy { POLL } else { Duration::MAX };
        while !wanted.iter().all(|&slot| self.has_come[slot]) {
            match self.deliveries.recv_timeout(patience) {
                Ok((index, gradient, largest)) => {
                    self.has_come[index] = true;
                    // A gradient that its codec cannot take goes as zeros. The step finds it, and skips.
                    let factor = 1.0 / clipper::unit_of(&self.units, index);
                    tensors[index] =
                        (largest <= self.limits[index]).then(|| clipper::times(gradient, factor));
                }
                Err(RecvTimeoutError::Timeout) => return false,
                Err(RecvTimeoutError::Disconnected) => self.has_come.fill(true),
            }
        }
        true
    }
}
