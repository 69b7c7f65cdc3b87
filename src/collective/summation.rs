//! Carries one sum's messages between the reduction and the other ranks.

use std::sync::{Arc, Mutex};

use burn::tensor::Device;
use bytes::Bytes;

use super::mask::NonzeroMask;
use super::norm_ratio::{self, Divisors};
use super::relay::Relay;
use crate::backends::is_gpu;
use crate::comm::{Bulk, Call, Hosts, lock, seal};
use crate::model::Flat;
use crate::reduce::{Factoring, Reduction, Residual, Schedule, Slot, SumPlan, Weighting, Work};
use crate::{Result, Worker};

/// One rank's residuals, if it has any. A sum holds the lock, so a panic in it shows as poison.
pub(crate) type Store = Arc<Mutex<Option<SumPlan>>>;

/// A sum that all ranks have agreed on, ready to run on any thread.
pub(crate) struct Summation {
    /// This rank's values. Only those of active parameters may be there.
    pub values: Flat,
    /// How many dense exchanges it takes the place of.
    pub steps: u64,
    pub schedule: Schedule,
    pub weighting: Weighting,
    pub divisors: Divisors,
    pub slots: Vec<Slot>,
    pub bucket_len: usize,
    pub device: Device,
    pub store: Store,
    /// `None` on one level.
    pub hosts: Option<Arc<Hosts>>,
    pub news: StepFlags,
    /// With `keep_zeros`, the values that have had a gradient.
    pub live: Option<NonzeroMask>,
    /// Whether every rank has sent these very values during its backward pass.
    pub was_sent_early: bool,
}

/// What an agreement has brought to light, beside the terms of its sum.
#[derive(Clone, Copy, Default)]
pub(crate) struct StepFlags {
    /// Whether a rank has asked for this step to be the last.
    pub is_last: bool,
    /// Whether the tensors that have no gradient differ among the ranks.
    pub state_differs: bool,
    /// What all values were divided by, to keep them within a limit.
    pub divisor: Option<f64>,
    /// Whether the checksums of the weights differ among the ranks.
    pub replicas_differ: bool,
}

/// The first parameter whose values a rank cannot send, if any.
pub(crate) type FirstNonFinite = Option<usize>;

#[derive(Default)]
pub(crate) struct Sum {
    /// Empty if a rank has objected.
    pub results: Flat,
    pub non_finite: Vec<FirstNonFinite>,
    pub work: Work,
    /// The factor on this rank's values.
    pub share: f64,
    pub news: StepFlags,
}

/// Whether this rank asks for sums with few waves and large buckets, as a GPU needs them.
pub(crate) fn plans_for_gpu(device: &Device, worker: &Worker) -> bool {
    is_gpu(device) || worker.poses_as_gpu()
}

impl Summation {
    /// On one level, with no residuals so far.
    pub fn new(values: Flat, slots: Vec<Slot>, bucket_len: usize, device: Device) -> Self {
        Self {
            values,
            steps: 1,
            schedule: Schedule::default(),
            weighting: Weighting::NONE,
            divisors: Divisors::new(),
            slots,
            bucket_len,
            device,
            store: Store::default(),
            hosts: None,
            news: StepFlags::default(),
            live: None,
            was_sent_early: false,
        }
    }

    /// Whether any rank has values for each parameter.
    pub fn active(&self) -> &[bool] {
        &self.schedule.active
    }

    /// The residuals change only if it succeeds and no rank objects. An non_finite is for values
    /// that were made after the agreement: all ranks give one or none does, and it travels with
    /// the first stripes.
    pub fn run(
        mut self,
        non_finite: Option<Result<FirstNonFinite>>,
        worker: &Worker,
    ) -> Result<Sum> {
        norm_ratio::scale_down(&mut self.values, &self.divisors);
        // A lone worker's values are the sum, once any restored residual has been delivered.
        let has_unsent = lock(&self.store)
            .as_ref()
            .is_some_and(|plan| plan.unsent().next().is_some());
        if worker.size() == 1 && self.weighting.momentum == 0.0 && !has_unsent {
            return Ok(Sum {
                results: self.values,
                non_finite: non_finite.into_iter().collect::<Result<_>>()?,
                work: Work::default(),
                share: self.weighting.scale,
                news: self.news,
            });
        }
        self.run_stages(non_finite, worker)
    }

    /// The residuals in `store`, for the slots of this sum.
    pub fn plan<'a>(&self, store: &'a mut Option<SumPlan>, worker: &Worker) -> &'a mut SumPlan {
        let plan = match store.take() {
            Some(plan) if plan.slots() == self.slots => plan,
            Some(plan) => plan.into_slots(self.slots.clone()),
            None => {
                let (none, rank) = (vec![Residual::default(); self.slots.len()], worker.rank());
                SumPlan::new(
                    self.slots.clone(),
                    none,
                    self.bucket_len,
                    rank,
                    self.device.clone(),
                )
            }
        };
        store.insert(plan)
    }

    pub fn run_stages(
        mut self,
        non_finite: Option<Result<FirstNonFinite>>,
        worker: &Worker,
    ) -> Result<Sum> {
        let mut store = lock(&self.store);
        let plan = self.plan(&mut store, worker);
        let exchange =
            |reduction: &mut Reduction, note: Option<&[u8]>, bulk: &mut Bulk| match &self.hosts {
                None => exchange(reduction, note, bulk),
                Some(hosts) => exchange_on_two_levels(reduction, note, bulk, hosts, worker),
            };
        let mut bulk = worker.bulk();
        let mut live_bytes = 0;
        if let Some(live) = &self.live {
            let place = (&self.slots[..], &self.device, worker.size());
            match worker.abort_on_error(live.widen(&self.values, place, &mut bulk)) {
                Ok(bytes) => live_bytes = bytes,
                Err(error) => return non_finite.transpose().and(Err(error)),
            }
        }
        let mut schedule = Schedule {
            overlaps: bulk.overlaps(),
            ..self.schedule
        };
        let mut factoring = Factoring::new(plan, &mut schedule, &mut self.values, self.weighting);
        if let Some((mut plan, products)) = factoring.first_sum(plan) {
            let active = vec![true; products.len()];
            let schedule = Schedule {
                active,
                ..schedule.clone()
            };
            let mut first = Reduction::new(&mut plan, schedule, products, Weighting::NONE);
            if let Err(error) = worker.abort_on_error(exchange(&mut first, None, &mut bulk)) {
                return non_finite.transpose().and(Err(error));
            }
            factoring.project(first.commit(), &mut self.values);
        }
        let mut reduction = Reduction::new(plan, schedule, self.values, self.weighting);

        let note = non_finite
            .as_ref()
            .map(|non_finite| seal(Call::Update, non_finite));
        let notes = worker.abort_on_error(exchange(&mut reduction, note.as_deref(), &mut bulk));
        let notes = non_finite.transpose().and(notes)?;
        let non_finite: Vec<FirstNonFinite> = worker.open(&notes)?;
        let (results, mut work) = if non_finite.iter().all(Option::is_none) {
            let (mut results, mut work) = reduction.commit();
            work += factoring.commit(plan, &mut results);
            self.live.inspect(|live| live.mask(&mut results));
            (results, work)
        } else {
            let mut work = reduction.abandon();
            work += factoring.abandon();
            (Flat::new(), work)
        };
        let note_bytes = (note.map_or(0, |note| note.len()) * (worker.size() - 1)) as u64;
        work.payload_bytes += note_bytes + live_bytes;
        work.dense_payload_bytes =
            (work.dense_payload_bytes.saturating_mul(self.steps)).saturating_add(note_bytes);
        work.exchange_time = bulk.time;
        Ok(Sum {
            results,
            non_finite,
            work,
            share: self.weighting.scale,
            news: self.news,
        })
    }
}

/// Every wave of a stage leaves before the first is awaited, so a stage pays the link's delay once.
/// Returns each rank's note, if this rank has one.
fn exchange(reduction: &mut Reduction, note: Option<&[u8]>, bulk: &mut Bulk) -> Result<Vec<Bytes>> {
    let waves = 0..reduction.waves();
    let note_in = |wave| note.filter(|_| wave == 0);
    for wave in waves.clone() {
        let messages = reduction.stripes(wave, note_in(wave).unwrap_or_default())?;
        bulk.send(messages.into_iter().map(Bytes::from).collect())?;
    }
    let mut notes = Vec::new();
    for wave in waves.clone() {
        let mut inbox = bulk.receive()?;
        if note_in(wave).is_some() {
            let start = reduction.stripe_bytes(wave);
            let cut_off =
                |message: &mut Bytes| message.split_off(start.min(message.len())).to_vec().into();
            notes = inbox.iter_mut().map(cut_off).collect();
        }
        let ranks = inbox.len();
        bulk.send(vec![Bytes::from(reduction.sum(wave, inbox)?); ranks])?;
    }
    for wave in waves {
        reduction.accept(wave, bulk.receive()?)?;
    }
    Ok(notes)
}

/// A note goes to every rank, so it has an exchange of its own.
fn exchange_on_two_levels(
    reduction: &mut Reduction,
    note: Option<&[u8]>,
    bulk: &mut Bulk,
    hosts: &Hosts,
    worker: &Worker,
) -> Result<Vec<Bytes>> {
    let mut notes = Vec::new();
    if let Some(note) = note {
        bulk.send(vec![Bytes::copy_from_slice(note); worker.size()])?;
        notes = bulk.receive()?;
    }
    Relay::new(reduction, bulk, hosts, (worker.rank(), worker.size())).run(None)?;
    Ok(notes)
}
