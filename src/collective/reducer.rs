//! One rank's side of all the exchanges of one optimizer: its residuals, counts and totals.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, MutexGuard};

use burn::tensor::Device;

use super::agreement::{self, AgreedModel, Offer, Outcome, Proposal};
use super::mask::NonzeroMask;
use super::speculation::Early;
use super::summation::{FirstNonFinite, StepFlags, Store, Sum};
use super::{Contribution, Policy, Residuals, Share, Skip, Stats, Summation};
use crate::comm::{Call, Description, Hosts, lock, odd_one_out};
use crate::model::{Flat, Parameter, parameters};
use crate::ops::scan::total_norm;
use crate::reduce::{Residual, Slot, SumPlan, Weighting, Work};
use crate::{Error, Result, Worker};

/// How far [`Reducer::held_back`] may overstate what a heavy rank has held back. From twice on, the
/// steps that undo the excess would make the residual swing.
const MOST_HELD_BACK: f64 = 1.25;

/// It holds no worker, because it may itself live in a worker's background job.
pub(crate) struct Reducer {
    pub id: u32,
    /// Random, and the same on all ranks until they change.
    pub session: u64,
    pub policy: Policy,
    pub counts: Counts,
    pub last_skip: Option<Skip>,
    /// Set when this rank wants the run to end.
    pub stop_wish: Arc<AtomicBool>,
    /// Whether all ranks have heard such a wish.
    pub is_stopping: bool,
    /// Whether an agreement has shown checksums that differ, until the ranks have reconciled them.
    pub replicas_differ: bool,
    /// Of the last sum.
    pub news: StepFlags,
    /// For each rank, the first one of its process.
    pub processes: Vec<usize>,
    pub live: Option<NonzeroMask>,
    pub(super) early: Early,
    store: Store,
    /// The model that the residuals belong to. Without one, any model will do.
    owner: Option<Owner>,
    agreed_model: AgreedModel,
    pub(super) work: Work,
    /// This rank's weight in the last sum in the background.
    last_share: f64,
}

struct Owner {
    model: Description,
    paths: Vec<String>,
    device: Device,
}

/// The same on every rank, but for skips between exchanges.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Counts {
    pub steps: u64,
    pub skipped_steps: u64,
    /// Steps in a row, up to the last, that were skipped as not finite.
    pub non_finite_run: u64,
}

impl Reducer {
    /// Collective. `settings` must be the same on every rank.
    pub fn new(
        policy: impl FnOnce(Hosts) -> Policy,
        settings: Result<Description>,
        worker: &Worker,
    ) -> Result<Self> {
        let (all, membership) = worker.introduce(Call::Init, settings)?;
        odd_one_out(
            &all,
            |settings| settings,
            |odd, usual| odd.difference(usual),
        )?;
        let policy = policy(membership.hosts);
        Ok(Self {
            id: worker.new_id(),
            session: membership.id,
            news: StepFlags::default(),
            processes: membership.processes,
            live: policy.keeps_zeros.then(NonzeroMask::default),
            policy,
            stop_wish: Arc::default(),
            is_stopping: false,
            replicas_differ: false,
            early: Early::default(),
            counts: Counts::default(),
            last_skip: None,
            store: Store::default(),
            owner: None,
            agreed_model: AgreedModel::default(),
            work: Work::default(),
            last_share: 1.0,
        })
    }

    /// A failed agreement may have reached only some ranks.
    pub fn forget_agreed_model(&mut self) {
        self.agreed_model = AgreedModel::default();
    }

    /// Refuses parameters that these residuals cannot serve.
    pub fn check(&self, parameters: &[Parameter]) -> Result<Description> {
        parameters::refuse_none(parameters)?;
        if self.store.is_poisoned() {
            return Err(Error::ResidualsDamaged);
        }
        let model = parameters::describe(parameters);
        let change = match &self.owner {
            Some(owner) if owner.model != model => model.difference(&owner.model),
            Some(owner) if owner.device != parameters[0].device => {
                format!("it has moved to {:?}", parameters[0].device)
            }
            _ => return Ok(model),
        };
        let reason = format!(
            "it is not the one that the residuals belong to, as {change}; use one optimizer or \
             `AllReduce` for each, or call `reset_residuals`"
        );
        Err(Error::setting("model or tensor list", reason))
    }

    /// The part of an offer that says where this rank stands.
    fn offer(&self, parameters: &[Parameter], is_behind: bool) -> Result<Offer> {
        let model = self.check(parameters)?;
        Ok(Offer {
            optimizer: self.id,
            step: self.counts.steps,
            is_behind,
            compression: self.policy.summary(parameters),
            model: (model != *lock(&self.agreed_model)).then_some(model),
            ..Offer::default()
        })
    }

    /// Collective. Checks that all ranks are making this call in the same state.
    pub fn meet(
        &self,
        call: Call,
        parameters: &[Parameter],
        is_behind: bool,
        worker: &Worker,
    ) -> Result<()> {
        let offer = agreement::check_size(self.policy.ranks, worker)
            .and_then(|()| self.offer(parameters, is_behind));
        agreement::compare(call, offer, &self.agreed_model, worker).map(drop)
    }

    /// A rank with an error in place of its contribution tells the others of it.
    pub fn propose(
        &self,
        call: Call,
        parameters: &[Parameter],
        own: Result<Contribution>,
        is_behind: bool,
    ) -> Proposal {
        let prepare = |own: Contribution| {
            let standing = self.offer(parameters, is_behind)?;
            let mut summation = self.summation(parameters);
            let has_values = |index| {
                matches!(own.values.get(index), Some(Some(_)))
                    || own.moved.get(index) == Some(&true)
            };
            let offer = Offer {
                non_finite: self.non_finite(&own, &summation.slots),
                has_values: agreement::to_bits((0..parameters.len()).map(has_values)),
                rates: own.rates,
                checksum: own.checksum,
                samples: own.share.samples(),
                earlier_samples: own.earlier_samples as u64,
                wants_to_stop: self.stop_wish.load(Ordering::Relaxed),
                has_sent_early: own.was_sent_early,
                state: own.state,
                norm_ratios: own.norm_ratios,
                ..standing
            };
            summation.values = own.values;
            Ok((offer, summation))
        };
        Proposal {
            call,
            ranks: self.policy.ranks,
            parameters: parameters.to_vec(),
            agreed_model: Arc::clone(&self.agreed_model),
            is_mean: own.as_ref().is_ok_and(|own| own.share != Share::Whole),
            prepared: own.and_then(prepare),
        }
    }

    /// The next sum, with no values and with nothing that the ranks agree on.
    pub(super) fn summation(&self, parameters: &[Parameter]) -> Summation {
        let (slots, device) = (self.policy.slots(parameters), parameters[0].device.clone());
        Summation {
            weighting: Weighting {
                scale: 1.0,
                momentum: self.policy.local_momentum,
                decay: self.policy.residual_decay,
            },
            store: Arc::clone(&self.store),
            hosts: self.policy.hosts.clone(),
            live: self.live.clone(),
            ..Summation::new(Flat::new(), slots, self.policy.sizes.bucket, device)
        }
    }

    /// The first parameter with a value that is not finite, or would overflow in its codec.
    pub fn non_finite(&self, own: &Contribution, slots: &[Slot]) -> FirstNonFinite {
        let growth = if own.share == Share::Whole {
            self.policy.ranks as f64
        } else {
            1.0
        };
        own.largest.iter().zip(slots).position(|(largest, slot)| {
            largest.is_some_and(|largest| {
                largest.is_nan() || largest > self.policy.largest_input(&slot.spec) / growth
            })
        })
    }

    /// Collective. The sum to make, or `None` if all ranks skip the step.
    pub fn agree(&mut self, proposal: Proposal, worker: &Worker) -> Result<Option<Summation>> {
        match proposal.agree(worker)? {
            Outcome::Agreed(summation) => Ok(Some(*summation)),
            Outcome::Skipped(skip) => {
                self.drop_early()?;
                self.skip(skip, worker).map(|()| None)
            }
        }
    }

    /// Counts a step that all ranks have skipped. Too many in a row are an error.
    pub(super) fn skip(&mut self, skip: Skip, worker: &Worker) -> Result<()> {
        if worker.rank() == 0 {
            log::warn!("skipping a step: {skip}");
        }
        self.counts.skipped_steps += 1;
        self.counts.non_finite_run += u64::from(skip != Skip::NoSamples);
        self.last_skip = Some(skip.clone());
        let steps = self.counts.non_finite_run;
        match skip {
            Skip::NonFinite { ranks, path } if steps > self.policy.max_skipped_steps => {
                Err(Error::Diverged { steps, ranks, path })
            }
            _ => Ok(()),
        }
    }

    pub(super) fn end_skips(&mut self) {
        (self.counts.non_finite_run, self.last_skip) = (0, None);
    }

    /// Collective. The mean of each active parameter. After an error the residuals are as they were.
    pub fn sum(
        &mut self,
        summation: Summation,
        parameters: &[Parameter],
        worker: &Worker,
    ) -> Result<Flat> {
        let means = self.sum_and_count(summation, None, parameters, worker)?;
        Ok(means.expect("no rank can object"))
    }

    /// Like [`sum`](Self::sum), for values that were made after the agreement. If any rank's cannot
    /// be sent, all ranks skip the step, and the result is `None`.
    pub fn sum_late_values(
        &mut self,
        mut summation: Summation,
        values: Result<Flat>,
        parameters: &[Parameter],
        worker: &Worker,
    ) -> Result<Option<Flat>> {
        summation.values = vec![None; parameters.len()];
        let own = values.and_then(|values| Contribution::scanned(values, Share::Equal));
        let non_finite = own.map(|own| {
            let non_finite = self.non_finite(&own, &summation.slots);
            if non_finite.is_none() {
                summation.values = own.values;
            }
            non_finite
        });
        self.sum_and_count(summation, Some(non_finite), parameters, worker)
    }

    fn sum_and_count(
        &mut self,
        summation: Summation,
        non_finite: Option<Result<FirstNonFinite>>,
        parameters: &[Parameter],
        worker: &Worker,
    ) -> Result<Option<Flat>> {
        self.bind_residuals(parameters);
        let sum = match self.land_early(&summation)? {
            Some(sum) => sum,
            None => summation.run(non_finite, worker)?,
        };
        self.work += sum.work;
        self.hear(sum.news);
        if let Some(skip) =
            worker.abort_on_error(agreement::skip_for(&sum.non_finite, parameters))?
        {
            return self.skip(skip, worker).map(|()| None);
        }
        self.policy.exchanges = self.policy.exchanges.saturating_add(1);
        self.end_skips();
        Ok(Some(sum.results))
    }

    /// Counts a sum that is about to run in the background.
    pub fn begin_sum(&mut self, parameters: &[Parameter]) {
        self.bind_residuals(parameters);
        self.policy.exchanges = self.policy.exchanges.saturating_add(1);
    }

    /// Takes back [`begin_sum`](Self::begin_sum).
    pub(super) fn cancel_sum(&mut self) {
        self.policy.exchanges = self.policy.exchanges.saturating_sub(1);
    }

    /// The results of a sum that has run in the background.
    pub fn end_sum(&mut self, sum: Result<Sum>) -> Result<Flat> {
        let sum = sum.inspect_err(|_| self.cancel_sum())?;
        self.last_share = sum.share;
        self.hear(sum.news);
        self.work += sum.work;
        Ok(sum.results)
    }

    fn hear(&mut self, news: StepFlags) {
        self.is_stopping |= news.is_last;
        self.replicas_differ |= news.replicas_differ;
        self.news = news;
    }

    /// A lone worker has no residuals, so it may go on with another model.
    fn bind_residuals(&mut self, parameters: &[Parameter]) {
        if self.policy.ranks > 1 || self.policy.local_momentum > 0.0 {
            self.bind(parameters);
        }
    }

    /// Refuses other models from now on, which a residual or a late mean would not fit.
    pub(super) fn bind(&mut self, parameters: &[Parameter]) {
        self.owner.get_or_insert_with(|| Owner {
            model: parameters::describe(parameters),
            paths: parameters
                .iter()
                .map(|parameter| parameter.path.clone())
                .collect(),
            device: parameters[0].device.clone(),
        });
    }

    /// It waits for a sum in the background, which has the residuals meanwhile.
    fn plan(&self, worker: &Worker) -> Result<MutexGuard<'_, Option<SumPlan>>> {
        worker.wait_idle();
        self.store.lock().map_err(|_| Error::ResidualsDamaged)
    }

    pub fn residuals(&self, worker: &Worker) -> Result<Residuals> {
        let mut saved = Residuals::new(&self.policy, self.policy.exchanges);
        if let (Some(plan), Some(owner)) = (&*self.plan(worker)?, &self.owner) {
            for ((path, slot), residual) in
                owner.paths.iter().zip(plan.slots()).zip(plan.residuals())
            {
                saved.add(path, slot, residual)?;
            }
        }
        Ok(saved)
    }

    /// After a sum in the background, what this rank has yet to send of the chosen parameters, in
    /// about the units of its own values.
    pub fn held_back(&self, chosen: &[bool], worker: &Worker) -> Result<Flat> {
        // The residual is a share of the mean. A light rank's may date from when it counted for more.
        let factor = (self.policy.owners() as f64).min(MOST_HELD_BACK / self.last_share);
        let residuals = self.plan(worker)?.as_ref().map(SumPlan::residuals);
        let own = |(index, &is_chosen): (usize, &bool)| {
            let sender = residuals.as_ref()?[index].sender.clone();
            Some(sender.filter(|_| is_chosen)? * factor)
        };
        Ok(chosen.iter().enumerate().map(own).collect())
    }

    /// For each parameter, the low-rank factor that its next sum starts from.
    pub fn factors(&self, worker: &Worker) -> Result<Flat> {
        let plan = self.plan(worker)?;
        Ok(plan.as_ref().map(SumPlan::factors).unwrap_or_default())
    }

    /// The L2 norm of all residuals together.
    pub fn residual_norm(&self, worker: &Worker) -> Result<f64> {
        let plan = self.plan(worker)?;
        let unsent = plan.iter().flat_map(SumPlan::unsent).cloned().map(Some);
        total_norm(&unsent.collect::<Flat>())
    }

    /// The next step may then bring any model.
    pub fn reset_residuals(&mut self, worker: &Worker) {
        worker.wait_idle();
        self.early.forget();
        self.live.iter().for_each(|live| live.set(Flat::new()));
        (self.store, self.owner) = (Store::default(), None);
    }

    /// Checks and uploads what this rank has saved, for [`replace_residuals`](Self::replace_residuals).
    pub fn upload(&self, saved: &Residuals, parameters: &[Parameter]) -> Result<Vec<Residual>> {
        let slots = self
            .policy
            .slots_after(saved.steps, self.policy.chosen, parameters);
        saved.upload(parameters, &slots, &self.policy)
    }

    /// Takes one residual for each parameter, as they were after so many `exchanges`.
    pub fn replace_residuals(
        &mut self,
        parameters: &[Parameter],
        residuals: Vec<Residual>,
        exchanges: u64,
        worker: &Worker,
    ) {
        self.reset_residuals(worker);
        self.policy.exchanges = exchanges;
        if let Some(first) = parameters.first() {
            let (slots, bucket_len) = (self.policy.slots(parameters), self.policy.sizes.bucket);
            *lock(&self.store) = Some(SumPlan::new(
                slots,
                residuals,
                bucket_len,
                worker.rank(),
                first.device.clone(),
            ));
            self.bind(parameters);
        }
    }

    /// `worker` has counted the traffic beside the payloads.
    pub fn stats(&self, worker: &Worker) -> Stats {
        let (work, traffic) = (self.work, worker.traffic());
        Stats {
            steps: self.counts.steps,
            skipped_steps: self.counts.skipped_steps,
            overlapped_steps: self.early.steps,
            bytes_sent: traffic.bytes_sent + work.payload_bytes,
            dense_bytes: traffic.bytes_sent + work.dense_payload_bytes,
            encode_time: work.encode_time,
            exchange_time: traffic.time + work.exchange_time,
            decode_time: work.decode_time,
            gradient_norm: None,
        }
    }
}
