//! Runs one sum that the ranks have agreed on.

use std::collections::BTreeMap;
use std::sync::Arc;

use burn::tensor::{Device, Shape};

use super::clipper::{self, Terms};
use super::mask::NonzeroMask;
use super::relay::Relay;
use super::store::SharedPlan;
use super::{Contribution, Policy, Share, Skip};
use crate::backends::is_gpu;
use crate::comm::{Bulk, Call, Hosts, lock, seal};
use crate::compat::device::wait_for;
use crate::compat::for_another_thread;
use crate::layout::Precision;
use crate::model::{Flat, Parameter};
use crate::reduce::{
    Factoring, Halves, Reduction, Residual, Schedule, Sizes, Slot, SumPlan, Taker, TensorSpec,
    Weighting, Work,
};
use crate::{Compression, Result, Worker};

/// In an exact sum, every tensor goes whole, and is cut evenly.
const EXACT: Sizes = Sizes {
    block: 1,
    dense_below: usize::MAX,
    bucket: 1 << 20,
};

/// A sum with all that it needs, so that any thread can run it.
pub(crate) struct Summation {
    /// This rank's values. Only those of active parameters may be there.
    pub values: Flat,
    /// How many dense exchanges it takes the place of, for the statistics.
    pub dense_exchanges: u64,
    pub schedule: Schedule,
    pub weighting: Weighting,
    pub(super) call: Call,
    /// How many exchanges have come before.
    pub(super) exchange: u64,
    pub(super) clipping: Terms,
    is_in_units: bool,
    /// Further factors on some of the values, by the parameter's index.
    pub(super) corrections: BTreeMap<usize, f64>,
    /// The weights of the parameters that the user has replaced on this rank.
    pub(super) replacements: Flat,
    /// The parameters whose result is the mean of those weights, each with this rank's share in it.
    pub(super) replaced: BTreeMap<usize, f64>,
    pub(super) slots: Vec<Slot>,
    pub(super) bucket_len: usize,
    pub(super) device: Device,
    pub(super) residuals: SharedPlan,
    /// This is `None` unless the sum has two levels.
    pub(super) hosts: Option<Arc<Hosts>>,
    pub(super) flags: StepFlags,
    pub(super) mask: Option<NonzeroMask>,
    /// Whether every rank has sent these very values during its backward pass.
    pub(super) was_sent_early: bool,
    late_check: Option<LateCheck>,
}

/// For values that were made after the agreement. Each rank's finding travels with its first stripes.
struct LateCheck {
    first_non_finite: Result<Option<usize>>,
    parameters: Vec<Parameter>,
}

/// What an agreement has shown, beside the terms of its sum.
#[derive(Clone, Copy, Default)]
pub(crate) struct StepFlags {
    /// Whether a rank has asked for this step to be the last.
    pub is_last: bool,
    /// Whether a rank has asked for a pause after it.
    pub pauses: bool,
    /// Whether the checksums of the weights differ among the ranks.
    pub replicas_differ: bool,
}

pub(crate) struct Sum {
    /// The weighted sum of each active parameter, or why all ranks have given the sum up.
    pub results: Result<Flat, Skip>,
    pub work: Work,
    /// The factor on this rank's values.
    pub(super) share: f64,
    pub(super) flags: StepFlags,
    pub(super) clipping: Box<Terms>,
    /// The parameters whose results are weights, and not updates.
    pub(super) replaced: Vec<usize>,
}

/// Whether this rank asks for sums with few waves and large buckets, as a GPU needs them.
pub(crate) fn plans_for_gpu(device: &Device, worker: &Worker) -> bool {
    is_gpu(device) || worker.poses_as_gpu()
}

/// Collective. The plain sum of the `active` parameters' values, with no codec and no residuals.
pub(crate) fn sum_exactly(
    values: Flat,
    active: Vec<bool>,
    parameters: &[Parameter],
    has_gpu: bool,
    worker: &Worker,
) -> Result<Flat> {
    let specs = parameters
        .iter()
        .map(|one| (one.shape.clone(), one.precision()));
    let schedule = Schedule {
        active,
        has_gpu,
        ..Schedule::default()
    };
    let summation = Summation::exact(
        values,
        specs,
        schedule,
        parameters[0].device.clone(),
        worker,
    );
    Ok(summation.run(worker)?.results.unwrap_or_default())
}

impl Summation {
    fn exact(
        values: Flat,
        specs: impl Iterator<Item = (Shape, Precision)>,
        schedule: Schedule,
        device: Device,
        worker: &Worker,
    ) -> Self {
        let spec = |(shape, precision)| TensorSpec {
            shape,
            precision,
            codecs: [Compression::none().plain(precision); 2],
        };
        let slots = Slot::list(specs.map(spec), EXACT, worker.size());
        Self {
            schedule,
            ..Self::new(values, slots, EXACT.bucket, device)
        }
    }

    /// A sum on one level, with no residuals so far.
    pub fn new(values: Flat, slots: Vec<Slot>, bucket_len: usize, device: Device) -> Self {
        Self {
            values,
            dense_exchanges: 1,
            schedule: Schedule::default(),
            weighting: Weighting::NONE,
            call: Call::Step,
            exchange: 0,
            clipping: Terms::default(),
            is_in_units: false,
            corrections: BTreeMap::new(),
            replacements: Flat::new(),
            replaced: BTreeMap::new(),
            slots,
            bucket_len,
            device,
            residuals: SharedPlan::default(),
            hosts: None,
            flags: StepFlags::default(),
            mask: None,
            was_sent_early: false,
            late_check: None,
        }
    }

    /// Another sum of the same tensors, which goes on from this one's residuals.
    pub fn followed_by(&self, values: Flat) -> Self {
        Self {
            schedule: self.schedule.clone(),
            weighting: self.weighting,
            residuals: Arc::clone(&self.residuals),
            ..Self::new(
                values,
                self.slots.clone(),
                self.bucket_len,
                self.device.clone(),
            )
        }
    }

    /// Takes values that were made after the agreement. All ranks do so or none does, and all skip
    /// the step if any rank's cannot be sent. `values` has the updates and the replacements.
    pub fn set_late_values(
        &mut self,
        values: Result<(Flat, Flat)>,
        parameters: &[Parameter],
        policy: &Policy,
    ) {
        self.values = vec![None; parameters.len()];
        let own = values.and_then(|(values, weights)| {
            Ok((Contribution::scanned(values, Share::Equal)?, weights))
        });
        let first_non_finite = own.map(|(own, weights)| {
            let first = policy.first_non_finite(&own, &self.slots);
            if first.is_none() {
                (self.values, self.replacements) = (own.values, weights);
            }
            first
        });
        let parameters = parameters.to_vec();
        self.late_check = Some(LateCheck {
            first_non_finite,
            parameters,
        });
    }

    /// The second half of this sum, which has only its first. It goes on from `plan`, if that is of an earlier one.
    pub(super) fn way_back(&self, slots: Vec<Slot>, plan: &SharedPlan) -> Self {
        Self {
            schedule: Schedule {
                halves: Halves::Gather,
                ..self.schedule.clone()
            },
            residuals: Arc::clone(plan),
            hosts: self.hosts.clone(),
            ..Self::new(Flat::new(), slots, self.bucket_len, self.device.clone())
        }
    }

    /// Waits for the device, so that another thread can take the values.
    pub(super) fn released(mut self) -> Result<Self> {
        self.values = for_another_thread(self.values);
        self.replacements = for_another_thread(self.replacements);
        wait_for(&self.device).map(|()| self)
    }

    /// Collective. The residuals change only if it gives results.
    pub fn run(mut self, worker: &Worker) -> Result<Sum> {
        self.divide_by_units();
        let (residuals, replaced) = (
            Arc::clone(&self.residuals),
            Vec::from_iter(self.replaced.keys().copied()),
        );
        let exact = self
            .split_off_exact(worker)
            .map(|exact| exact.run(worker))
            .transpose()?;
        let slots = (exact.is_some() && self.schedule.halves == Halves::Scatter)
            .then(|| self.slots.clone());
        let mut sum = self.run_with_codecs(worker)?;
        if let Some(exact) = exact {
            sum.work.payload_bytes += exact.work.payload_bytes;
            sum.work.dense_payload_bytes += exact.work.dense_payload_bytes;
            sum.work.exchange_time += exact.work.exchange_time;
            if let (Ok(results), Ok(mut exact)) = (&mut sum.results, exact.results) {
                for (exact, slot) in exact.iter_mut().zip(slots.into_iter().flatten()) {
                    *exact = exact
                        .take()
                        .and_then(|whole| slot.own_part_of(whole, worker.rank()));
                }
                results.resize(exact.len(), None);
                for (result, exact) in results.iter_mut().zip(exact) {
                    *result = exact.or(result.take());
                }
                // What was unsent of the old weights' updates must not reach the new ones.
                let mut plan = lock(&residuals);
                *plan = plan
                    .take()
                    .map(|plan| plan.with_unsent_changed(&replaced, |_, unsent| *unsent = None));
                sum.replaced = replaced;
            }
        }
        Ok(sum)
    }

    /// A method that works on the values before their sum calls it first. A second call does nothing.
    pub fn divide_by_units(&mut self) {
        if !std::mem::replace(&mut self.is_in_units, true) {
            for (index, values) in self.values.iter_mut().enumerate() {
                let correction = self.corrections.get(&index).unwrap_or(&1.0);
                let factor = correction / clipper::unit_of(&self.clipping.units, index);
                *values = values.take().map(|values| clipper::times(values, factor));
            }
        }
    }

    /// Moves what must bypass the codecs into a sum of its own.
    fn split_off_exact(&mut self, worker: &Worker) -> Option<Self> {
        if self.clipping.exact.is_empty() && self.replaced.is_empty() {
            return None;
        }
        let count = self.slots.len();
        self.values.resize(count, None);
        self.replacements.resize(count, None);
        let (mut values, mut active) = (vec![None; count], vec![false; count]);
        for index in 0..count {
            let own = match self.replaced.get(&index) {
                Some(&share) => self.replacements[index]
                    .take()
                    .map(|weights| (weights, share)),
                None if self.clipping.exact.contains(&index) && self.schedule.active[index] => self
                    .values[index]
                    .take()
                    .map(|values| (values, self.weighting.scale)),
                None => continue,
            };
            values[index] = own.map(|(values, share)| clipper::times(values, share));
            (
                self.values[index],
                self.schedule.active[index],
                active[index],
            ) = (None, false, true);
        }
        let specs = self
            .slots
            .iter()
            .map(|slot| (slot.spec.shape.clone(), slot.spec.precision));
        let schedule = Schedule {
            active,
            has_gpu: self.schedule.has_gpu,
            ..Schedule::default()
        };
        Some(Self::exact(
            values,
            specs,
            schedule,
            self.device.clone(),
            worker,
        ))
    }

    fn run_with_codecs(mut self, worker: &Worker) -> Result<Sum> {
        let has_unsent = || {
            lock(&self.residuals)
                .iter()
                .flat_map(SumPlan::unsent)
                .next()
                .is_some()
        };
        if worker.size() > 1 || self.weighting.momentum > 0.0 || has_unsent() {
            return self.encode_and_exchange(worker);
        }
        // A lone worker's values are the sum, once any restored residual has been delivered.
        let skip = match self.late_check.take() {
            Some(late) => Skip::for_non_finite(&[late.first_non_finite?], &late.parameters)?,
            None => None,
        };
        let results = skip.map_or(Ok(std::mem::take(&mut self.values)), Err);
        Ok(self.gives(results, Work::default()))
    }

    pub(super) fn gives(&self, results: Result<Flat, Skip>, work: Work) -> Sum {
        Sum {
            results,
            work,
            share: self.weighting.scale,
            flags: self.flags,
            clipping: self.clipping.clone().into(),
            replaced: Vec::new(),
        }
    }

    /// Like [`run`](Self::run), and even a lone worker encodes.
    pub fn encode_and_exchange(self, worker: &Worker) -> Result<Sum> {
        self.exchange_then(worker, &mut |_| {})
    }

    /// The same. Once nothing can fail, `take` gets [turns](Reduction::commit_in_turns) at the results.
    pub(super) fn exchange_then(mut self, worker: &Worker, take: &mut Taker) -> Result<Sum> {
        let late = self.late_check.take();
        let note = late
            .as_ref()
            .map(|late| seal(Call::Update, &late.first_non_finite));
        let (own, parameters) = late.map_or((Ok(None), Vec::new()), |late| {
            (late.first_non_finite, late.parameters)
        });
        let mut bulk = worker.bulk();
        let exchanged = self.exchange(note.as_deref(), &parameters, (&mut bulk, worker), take);
        // This rank's own error says more than the copy that has come back in its note.
        let (results, mut work) = own.and(exchanged)?;

        let note_bytes = (note.map_or(0, |note| note.len()) * (worker.size() - 1)) as u64;
        let dense_bytes = work
            .dense_payload_bytes
            .saturating_mul(self.dense_exchanges);
        work.payload_bytes += note_bytes;
        work.dense_payload_bytes = dense_bytes.saturating_add(note_bytes);
        work.exchange_time = bulk.time;
        Ok(self.gives(results, work))
    }

    /// Exchanges the mask's additions, the left factors of low rank and then the values, and commits them.
    fn exchange(
        &mut self,
        note: Option<&[u8]>,
        parameters: &[Parameter],
        (bulk, worker): (&mut Bulk, &Worker),
        take: &mut Taker,
    ) -> Result<(Result<Flat, Skip>, Work)> {
        let (mut values, mut work) = (std::mem::take(&mut self.values), Work::default());
        let mut residuals = lock(&self.residuals);
        let (plan, hosts) = (self.plan(&mut residuals, worker), self.hosts(worker));
        if let Some(mask) = &self.mask {
            let place = (&self.slots[..], &self.device, worker.size());
            work.payload_bytes = worker.abort_on_error(mask.widen(&values, place, bulk))?;
        }
        let mut schedule = Schedule {
            overlaps: bulk.overlaps(),
            ..self.schedule.clone()
        };
        let mut relay = |plan: &SumPlan, reduction: &mut Reduction, note: Option<&[u8]>| {
            let relay = Relay::new(
                plan,
                reduction,
                bulk,
                &hosts,
                (worker.rank(), worker.size()),
            );
            worker.abort_on_error(relay.run_with_note(note))
        };

        let mut factoring = Factoring::new(plan, &mut schedule, &mut values, self.weighting);
        if let Some((mut plan, products)) = factoring.first_sum(plan) {
            let schedule = Schedule {
                active: vec![true; products.len()],
                ..schedule.clone()
            };
            plan.exchange = self.exchange;
            let mut first = Reduction::new(&mut plan, schedule, products, Weighting::NONE);
            relay(&plan, &mut first, None)?;
            factoring.project(first.commit(&mut plan), &mut values);
        }
        let mut reduction = Reduction::new(plan, schedule, values, self.weighting);
        let firsts: Vec<Option<usize>> = match relay(plan, &mut reduction, note) {
            Ok(notes) => worker.open(&notes)?,
            Err(error) => {
                reduction.leave_in_doubt(plan, &error, |after| factoring.move_residuals_on(after));
                return Err(error);
            }
        };
        if let Some(skip) = worker.abort_on_error(Skip::for_non_finite(&firsts, parameters))? {
            work += reduction.take_work();
            work += factoring.abandon();
            return Ok((Err(skip), work));
        }
        let (mut results, reduced) = reduction.commit_in_turns(plan, take);
        work += reduced;
        work += factoring.commit(plan, &mut results);
        if let Some(mask) = &self.mask {
            mask.apply(&mut results);
        }
        Ok((Ok(results), work))
    }

    /// On one level, each rank is a host.
    pub(super) fn hosts(&self, worker: &Worker) -> Arc<Hosts> {
        let apart = || Hosts::apart(worker.size()).into();
        self.hosts.clone().unwrap_or_else(apart)
    }

    /// The plan in `residuals`, laid out for the slots of this sum.
    pub(super) fn plan<'a>(
        &self,
        residuals: &'a mut Option<SumPlan>,
        worker: &Worker,
    ) -> &'a mut SumPlan {
        let mut plan = match residuals.take() {
            Some(plan) if plan.slots() == self.slots => plan,
            Some(plan) => plan.into_slots(self.slots.clone()),
            None => {
                let (slots, device) = (self.slots.clone(), self.device.clone());
                let none = vec![Residual::default(); slots.len()];
                SumPlan::new(slots, none, self.bucket_len, worker.rank(), device)
            }
        };
        plan.exchange = self.exchange;
        residuals.insert(plan)
    }
}
