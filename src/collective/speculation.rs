//! A sum that runs during the backward pass, ahead of its step's agreement.
//!
//! It is a bet that the step will bring the gradients that were sent, for the same parameters as
//! the step before. The step commits it only if every rank finds that true. Otherwise the step makes
//! its own sum, so the bits are those of a plain step either way.

use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant};

use burn::tensor::Tensor;
use serde::{Deserialize, Serialize};

use super::relay::{Relay, Supply};
use super::summation::{Sum, plans_for_gpu};
use super::{Reducer, Share, Summation};
use crate::comm::{Hosts, Pending, lock};
use crate::model::{Parameter, parameters};
use crate::ops::device::wait_for;
use crate::reduce::{Reduction, Slot, Uncommitted};
use crate::{Result, Worker};

/// MPI moves bytes only while it is being called. A socket's buffers last this long on a fast link.
const POLL: Duration = Duration::from_millis(1);

/// A parameter's index, its gradient, and the largest magnitude in that. Those that have not come
/// when the sender is dropped are zero.
pub(crate) type Delivery = (usize, Tensor<1>, f64);

#[derive(Default)]
pub(super) struct Early {
    /// The steps that have committed such a sum.
    pub steps: u64,
    /// Whether the last such sum was committed, until that is asked.
    was_used: Option<bool>,
    /// The parameters in the last sum.
    active: Vec<bool>,
    agreement: Option<Pending<Result<Option<Summing>>>>,
    /// What has come of that agreement.
    agreed: Option<Result<Option<Summing>>>,
}

/// There is none unless all ranks have made the same bet.
type Summing = Pending<Result<Bet>>;

impl Early {
    fn await_agreement(&mut self) {
        if let Some(agreement) = self.agreement.take() {
            self.agreed = Some(agreement.wait());
        }
    }

    pub fn forget(&mut self) {
        (self.active, self.agreement, self.agreed) = (Vec::new(), None, None);
    }
}

/// A sum that waits for its step, and what it took for granted.
struct Bet {
    sum: Uncommitted,
    slots: Vec<Slot>,
    active: Vec<bool>,
    scale: f64,
}

#[derive(Serialize, Deserialize)]
struct Terms {
    /// A checksum of all that decides the messages' lengths.
    layout: u32,
    samples: Option<u64>,
    is_on_gpu: bool,
    arrivals: Vec<u32>,
}

impl Reducer {
    /// Starts a sum of the gradients that are yet to come, each at about the time in `arrivals`.
    /// `None` if this step cannot have one. [`judge_early`](Self::judge_early) comes first.
    pub fn start_early(
        &mut self,
        parameters: &[Parameter],
        share: Share,
        arrivals: Vec<u32>,
        worker: &Worker,
    ) -> Result<Option<Sender<Delivery>>> {
        let can_start = worker.has_bulk_channel()
            && self.live.is_none()
            && worker.size() == self.policy.ranks
            && self.early.active.len() == parameters.len()
            && self.check(parameters).is_ok();
        let summation = can_start.then(|| self.summation(parameters));
        // Low rank has a sum of its own first, and few bytes to hide.
        let is_plain = |sum: &Summation| sum.slots.iter().all(|slot| slot.low_rank().is_none());
        let Some(mut summation) = summation.filter(is_plain) else {
            return Ok(None);
        };
        summation.schedule.active = self.early.active.clone();
        let layout = format!(
            "{} {} {:?} {:?}",
            self.id,
            self.policy.summary(parameters),
            parameters::describe(parameters),
            summation.schedule.active
        );
        let terms = Terms {
            layout: crc32fast::hash(layout.as_bytes()),
            samples: share.samples(),
            is_on_gpu: plans_for_gpu(&summation.device, worker),
            arrivals,
        };
        let limit = |slot: &Slot| self.policy.largest_input(&slot.spec);
        let (sender, deliveries) = channel();
        let supply = Gradients {
            deliveries,
            has_come: vec![false; parameters.len()],
            limits: summation.slots.iter().map(limit).collect(),
        };
        let agree = |worker: &Worker| {
            let all = worker.gather_if_in_backward(terms)?;
            let agreed = all.and_then(|all| summation.on_terms(&all, worker.rank()));
            let run = |sum: Summation| {
                worker.spawn_sum(|worker| worker.abort_on_error(sum.bet(supply, worker)))
            };
            agreed.map(run).transpose()
        };
        self.early.agreement = Some(worker.spawn_agreement(agree)?);
        Ok(Some(sender))
    }

    /// Whether the other ranks have joined the last early sum. A step would wait for that anyway.
    pub fn has_early_sum(&mut self) -> bool {
        self.early.await_agreement();
        matches!(self.early.agreed, Some(Ok(Some(_))))
    }

    /// Waits for the early sum, if there is one. Its traffic counts whether or not it is used.
    fn take_bet(&mut self) -> Result<Option<Bet>> {
        let start = Instant::now();
        self.early.await_agreement();
        let Some(agreed) = self.early.agreed.take() else {
            return Ok(None);
        };
        let mut bet = agreed?.map(Pending::wait).transpose()?;
        self.work.exchange_time += start.elapsed();
        if let Some(bet) = &mut bet {
            self.work += std::mem::take(&mut bet.sum.work);
            self.early.was_used = Some(false);
        }
        Ok(bet)
    }

    /// Ends the early sum of a step that commits nothing.
    pub(super) fn drop_early(&mut self) -> Result<()> {
        self.take_bet().map(drop)
    }

    /// Commits the early sum, if it is the one that the ranks have agreed on.
    pub(super) fn land_early(&mut self, agreed: &Summation) -> Result<Option<Sum>> {
        self.early.active = agreed.schedule.active.clone();
        let is_won = |bet: &Bet| {
            agreed.was_sent_early
                && (&bet.slots, &bet.active) == (&agreed.slots, &agreed.schedule.active)
        };
        let Some(bet) = self.take_bet()?.filter(is_won) else {
            return Ok(None);
        };
        let mut store = lock(&agreed.store);
        let (results, work) = bet
            .sum
            .commit(store.as_mut().expect("the sum has made a plan"));
        (self.early.steps, self.early.was_used) = (self.early.steps + 1, Some(true));
        Ok(Some(Sum {
            results,
            non_finite: Vec::new(),
            work,
            share: bet.scale,
            news: agreed.news,
        }))
    }

    /// Whether the last early sum was of use, if there has been one since the last call.
    pub fn judge_early(&mut self) -> Result<Option<bool>> {
        self.drop_early().map(|()| self.early.was_used.take())
    }
}

impl Summation {
    /// `None` if the ranks differ, which is for the step to report.
    fn on_terms(mut self, all: &[Terms], rank: usize) -> Option<Self> {
        let kind = |terms: &Terms| (terms.layout, terms.samples.is_some(), terms.arrivals.len());
        let weight = |terms: &Terms| terms.samples.unwrap_or(1) as f64;
        let total: f64 = all.iter().map(weight).sum();
        if total == 0.0 || all.iter().any(|terms| kind(terms) != kind(&all[rank])) {
            return None;
        }
        let latest = |index: usize| all.iter().map(|terms| terms.arrivals[index]).max();
        self.schedule.arrivals = (0..self.slots.len()).filter_map(latest).collect();
        self.schedule.has_gpu = all.iter().any(|terms| terms.is_on_gpu);
        self.weighting.scale = weight(&all[rank]) / total;
        Some(self)
    }

    fn bet(self, mut supply: Gradients, worker: &Worker) -> Result<Bet> {
        let mut store = lock(&self.store);
        let (plan, none) = (self.plan(&mut store, worker), vec![None; self.slots.len()]);
        let mut reduction = Reduction::new(plan, self.schedule.clone(), none, self.weighting);
        let hosts = self
            .hosts
            .unwrap_or_else(|| Hosts::new(&Vec::from_iter(0..worker.size())).into());
        let place = (worker.rank(), worker.size());
        Relay::new(&mut reduction, &mut worker.bulk(), &hosts, place).run(Some(&mut supply))?;
        // Another thread commits.
        wait_for(&self.device)?;
        Ok(Bet {
            sum: reduction.set_aside(),
            slots: self.slots,
            active: self.schedule.active,
            scale: self.weighting.scale,
        })
    }
}

struct Gradients {
    deliveries: Receiver<Delivery>,
    has_come: Vec<bool>,
    /// The largest magnitude that each can have.
    limits: Vec<f64>,
}

impl Supply for Gradients {
    fn fill(&mut self, reduction: &mut Reduction, wave: usize, is_busy: bool) -> bool {
        let patience = if is_busy { POLL } else { Duration::MAX };
        while !reduction.members_of(wave).all(|slot| self.has_come[slot]) {
            match self.deliveries.recv_timeout(patience) {
                Ok((index, gradient, largest)) => {
                    self.has_come[index] = true;
                    // One that its codec cannot take goes as zeros. The step will find it, and skip.
                    if largest <= self.limits[index] {
                        reduction.supply(index, gradient);
                    }
                }
                Err(RecvTimeoutError::Timeout) => return false,
                Err(RecvTimeoutError::Disconnected) => self.has_come.fill(true),
            }
        }
        true
    }
}
