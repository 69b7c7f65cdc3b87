//! Drives all sums of one optimizer on one rank: it proposes, starts, finishes and counts them.

mod way_back;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use super::agreement::{self, AgreedModel, Offer, Wish};
use super::limits::{SentSketch, norm_of};
use super::pending::Stage;
use super::store::SharedPlan;
use super::summation::StepFlags;
use super::{
    Clipper, Contribution, Delivery, NonzeroMask, Outcome, PendingSum, Policy, Proposal,
    ResidualStore, Residuals, Share, Shares, Skip, Speculation, Start, Stats, Summation,
};
use crate::comm::{Call, Description, Hosts, Membership, lock, odd_one_out};
use crate::model::edits::Edit;
use crate::model::{Flat, Parameter, parameters};
use crate::reduce::{Halves, Residual, Slot, SumPlan, Work};
use crate::{Compression, Error, Result, Worker};

/// How far [`Reducer::held_back`] may overstate what a heavy rank has held back. From twice on, the
/// steps that undo the excess would make the residual swing.
const MOST_HELD_BACK: f64 = 1.25;

/// One rank's residuals, counts and codec policy. It holds no worker, because it may
/// itself live in a worker's background job.
pub(crate) struct Reducer {
    id: u32,
    membership: Membership,
    policy: Policy,
    counts: Counts,
    last_skip: Option<Skip>,
    /// Set when this rank wants the run to end.
    stop_wish: Arc<AtomicBool>,
    wants_pause: bool,
    flags: StepFlags,
    /// How long this rank has waited for its sums to end.
    waited: Duration,
    store: ResidualStore,
    /// Under sharding, the plan of the way back.
    way_back: SharedPlan,
    mask: Option<NonzeroMask>,
    clipper: Clipper,
    /// The model that the mask and the clipper are for.
    model: Description,
    speculation: Speculation,
    agreed_model: AgreedModel,
    work: Work,
    /// This rank's weight in the last sum.
    last_share: f64,
    /// The parameters whose results in the last sum were weights, and not updates.
    replaced: Vec<usize>,
}

/// These counts are equal on all ranks, except for skipped local steps.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Counts {
    pub steps: u64,
    pub skipped_steps: u64,
    /// Steps in a row, up to the last, that were skipped as not finite.
    pub non_finite_run: u64,
}

/// What a checkpoint gives back to a reducer.
pub(crate) struct ReducerState {
    pub counts: Counts,
    pub exchanges: u64,
    pub chosen: Option<Compression>,
    pub shares: Option<Arc<Shares>>,
    pub residuals: Vec<Residual>,
    pub mask: Flat,
    pub clipper: Clipper,
}

/// The calls that make a sum.
impl Reducer {
    /// Collective. `settings` must be the same on every rank.
    pub fn new(
        policy: impl FnOnce(&Hosts) -> Policy,
        settings: Result<Description>,
        worker: &Worker,
    ) -> Result<Self> {
        let (all, membership) = worker.introduce(Call::Init, settings)?;
        odd_one_out(
            &all,
            |settings| settings,
            |odd, usual| odd.difference(usual),
        )?;
        let policy = policy(&membership.hosts);
        Ok(Self {
            id: worker.new_id(),
            membership,
            mask: policy.keeps_zeros.then(NonzeroMask::default),
            policy,
            counts: Counts::default(),
            last_skip: None,
            stop_wish: Arc::default(),
            wants_pause: false,
            flags: StepFlags::default(),
            waited: Duration::ZERO,
            store: ResidualStore::default(),
            way_back: SharedPlan::default(),
            speculation: Speculation::default(),
            agreed_model: AgreedModel::default(),
            work: Work::default(),
            last_share: 1.0,
            replaced: Vec::new(),
            clipper: Clipper::default(),
            model: Description::default(),
        })
    }

    /// The part of an offer that says where this rank stands.
    fn offer(&self, parameters: &[Parameter], is_behind: bool) -> Result<Offer> {
        let model = self.store.check(parameters)?;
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

    /// This rank's side of an agreement. An error in `own` goes to the other ranks with it.
    pub fn propose(
        &self,
        call: Call,
        parameters: &[Parameter],
        mut own: Result<Contribution>,
        is_behind: bool,
    ) -> Proposal {
        let undeclared = own
            .as_mut()
            .map_or(Vec::new(), |own| std::mem::take(&mut own.undeclared));
        let checksums = Vec::from_iter(
            undeclared
                .iter()
                .flat_map(|(_, checksum)| checksum.to_le_bytes()),
        );
        let prepare = |own: Contribution| {
            let standing = self.offer(parameters, is_behind)?;
            let mut summation = self.summation(call, parameters);
            let has_values = |index| {
                matches!(own.values.get(index), Some(Some(_)))
                    || own.moved.get(index) == Some(&true)
            };
            let is_watched = own.may_be_clipped && summation.slots.iter().any(Slot::is_lossy);
            let offer = Offer {
                non_finite: self.policy.first_non_finite(&own, &summation.slots),
                has_values: agreement::to_bits((0..parameters.len()).map(has_values)),
                rates: own.rates,
                checksum: own.checksum,
                samples: own.share.samples(),
                earlier_samples: own.earlier_samples as u64,
                samples_each: own.samples_each,
                needs_no_samples: own.needs_no_samples,
                wish: match self.stop_wish.load(Ordering::Relaxed) {
                    true => Wish::Stop,
                    false if self.wants_pause => Wish::Pause,
                    false => Wish::GoOn,
                },
                has_sent_early: own.was_sent_early,
                undeclared: crc32fast::hash(&checksums),
                sketches: own.sketches.into_iter().map(SentSketch::new).collect(),
                fills: (own.limits.values.iter())
                    .filter_map(|(&index, limit)| Some((index, own.largest[index]? / limit)))
                    .collect(),
                peak: is_watched.then(|| own.largest.iter().flatten().copied().fold(0.0, f64::max)),
                gather_ratios: own.gather_ratios,
                replaced: own
                    .replacements
                    .iter()
                    .map(|(&index, one)| (index, one.has_changed))
                    .collect(),
                ..standing
            };
            (summation.values, summation.clipping.limits) = (own.values, own.limits);
            for (index, replacement) in own.replacements {
                summation.replacements.resize(parameters.len(), None);
                summation.replacements[index] = replacement.weights;
            }
            Ok((offer, summation))
        };
        Proposal {
            call,
            ranks: self.policy.ranks,
            parameters: parameters.to_vec(),
            agreed_model: Arc::clone(&self.agreed_model),
            is_mean: own.as_ref().is_ok_and(|own| own.share != Share::Whole),
            prepared: own.and_then(prepare),
            undeclared,
        }
    }

    /// The next sum, with no values and with nothing that the ranks agree on.
    fn summation(&self, call: Call, parameters: &[Parameter]) -> Summation {
        let (slots, device) = (self.policy.slots(parameters), parameters[0].device.clone());
        let mut summation = Summation::new(Flat::new(), slots, self.policy.sizes.bucket, device);
        (summation.call, summation.weighting) = (call, self.policy.weighting());
        (summation.hosts, summation.mask) = (self.policy.hosts.clone(), self.mask.clone());
        (summation.residuals, summation.exchange) =
            (Arc::clone(&self.store.plan), self.policy.exchanges);
        summation.clipping = self.clipper.terms(self.policy.has_mean_gradient);
        if self.policy.is_sharded {
            summation.schedule.halves = Halves::Scatter;
        }
        summation
    }

    /// Collective. The sum to make, or `None` if all ranks skip the step.
    pub fn agree(&mut self, proposal: Proposal, worker: &Worker) -> Result<Option<Summation>> {
        match proposal.agree(worker)? {
            Outcome::Agreed(summation) => Ok(Some(*summation)),
            Outcome::Skipped(skip) => {
                self.speculation.discard()?;
                self.skip(skip, worker).map(|()| None)
            }
        }
    }

    /// Starts a sum of the gradients that a backward pass is about to make, each at about the time in
    /// `arrivals`. `None` if the next step is the first, or will fail.
    pub fn speculate(
        &mut self,
        parameters: &[Parameter],
        share: Share,
        arrivals: Vec<u32>,
        worker: &Worker,
    ) -> Result<Option<Sender<Delivery>>> {
        let can_start = worker.size() == self.policy.ranks
            && self.speculation.knows(parameters)
            // Without a mean gradient, each clipped step has other units.
            && (self.policy.has_mean_gradient || self.clipper.units.is_empty())
            && self.store.check(parameters).is_ok();
        let summation = can_start.then(|| self.summation(Call::Step, parameters));
        let job = (self.id, &self.policy, parameters);
        let start = |summation| {
            self.speculation
                .start(summation, job, (share, arrivals), worker)
        };
        summation.map(start).transpose()
    }

    /// What the ranks share of one model is of no use for another.
    fn adopt(&mut self, parameters: &[Parameter]) {
        let model = parameters::describe(parameters);
        if model != self.model {
            self.mask.iter().for_each(|mask| mask.set(Flat::new()));
            (self.clipper.deferred, self.model) = (Flat::new(), model);
        }
    }

    /// Every sum begins here, though an inline one runs only in [`finish`](Self::finish). A sum counts
    /// as an exchange unless it turns out to give no results.
    pub fn start(
        &mut self,
        start: Start,
        parameters: &[Parameter],
        worker: &Worker,
    ) -> Result<PendingSum> {
        if !self.store.is_bound() {
            self.adopt(parameters);
        }
        let (is_inline, is_agreed) = (
            matches!(start, Start::Inline(_)),
            matches!(start, Start::Background(_)),
        );
        let early = match &start {
            Start::Inline(summation) => self.speculation.commit(summation)?,
            _ => None,
        };
        let mut pending = PendingSum::new(start, worker)?;
        if let Some(sum) = early {
            pending.stage = Stage::Done(Ok(sum));
        }
        if is_agreed {
            self.end_skips(pending.call);
        }
        // A lone worker has no residuals, so it may go on with another model once its sum is done.
        if !is_inline || self.policy.ranks > 1 || self.policy.local_momentum > 0.0 {
            self.store.bind(parameters);
        }
        self.policy.exchanges = self.policy.exchanges.saturating_add(1);
        Ok(pending)
    }

    /// Collective. The result for each active parameter, or `None` if all ranks have skipped the step.
    /// Without results, the residuals are as they were.
    pub fn finish(&mut self, pending: PendingSum, worker: &Worker) -> Result<Option<Flat>> {
        let start = Instant::now();
        let PendingSum { call, stage } = pending.completed(worker);
        self.waited += start.elapsed();
        let (results, takes_step_back) = match stage {
            Stage::Done(Ok(mut sum)) => {
                self.flags = StepFlags {
                    is_last: self.flags.is_last || sum.flags.is_last,
                    pauses: self.flags.pauses || sum.flags.pauses,
                    replicas_differ: self.flags.replicas_differ || sum.flags.replicas_differ,
                };
                (self.last_share, self.replaced) = (sum.share, sum.replaced);
                self.work += sum.work;
                let whole_norm = |own| match self.policy.is_sharded {
                    true => Ok(norm_of(&worker.all_gather(Call::Update, Ok(own))?)),
                    false => Ok(own),
                };
                let clip = |means| self.clipper.finish(means, &sum.clipping, whole_norm);
                let clipped = worker.abort_on_error(sum.results.as_mut().map_or(Ok(()), clip));
                (clipped.map(|()| sum.results), false)
            }
            // A failed `AllReduce` or delayed agreement was already counted as a step.
            Stage::Done(Err(error)) => (Err(error), call == Call::AllReduce),
            Stage::NotAgreed(skip) => (skip.map(Err), call == Call::Step),
            _ => unreachable!("the sum is complete"),
        };
        if !matches!(results, Ok(Ok(_))) {
            self.policy.exchanges = self.policy.exchanges.saturating_sub(1);
            self.counts.steps -= u64::from(takes_step_back);
        }
        match results? {
            Ok(results) => {
                self.end_skips(call);
                Ok(Some(results))
            }
            Err(skip) => self.skip(skip, worker).map(|()| None),
        }
    }
}

/// The counts of steps and skips.
impl Reducer {
    pub fn counts(&self) -> Counts {
        self.counts
    }

    pub fn count_step(&mut self) {
        self.counts.steps += 1;
    }

    pub fn last_skip(&self) -> Option<&Skip> {
        self.last_skip.as_ref()
    }

    /// Notes whether a step with no exchange was skipped. That is never an error.
    pub fn note_local_skip(&mut self, skip: Option<Skip>) {
        self.counts.skipped_steps += u64::from(skip.is_some());
        self.last_skip = skip;
    }

    /// Counts a step that all ranks have skipped. Too many in a row are an error.
    fn skip(&mut self, skip: Skip, worker: &Worker) -> Result<()> {
        if worker.rank() == 0 {
            log::warn!("skipping a step: {skip}");
        }
        self.counts.non_finite_run += u64::from(skip != Skip::NoSamples);
        self.note_local_skip(Some(skip.clone()));
        let steps = self.counts.non_finite_run;
        match skip {
            Skip::NonFinite { ranks, path } if steps > self.policy.max_skipped_steps => {
                Err(Error::Diverged { steps, ranks, path })
            }
            _ => Ok(()),
        }
    }

    fn end_skips(&mut self, call: Call) {
        self.counts.non_finite_run = 0;
        // An exchange of updates says nothing of the last local step.
        self.last_skip.take_if(|_| call != Call::Update);
    }

    /// `worker` has counted the traffic beside the payloads.
    pub fn stats(&self, worker: &Worker) -> Stats {
        let (mut work, traffic) = (self.work, worker.traffic());
        work += self.speculation.work;
        Stats {
            steps: self.counts.steps,
            skipped_steps: self.counts.skipped_steps,
            overlapped_steps: self.speculation.steps,
            bytes_sent: traffic.bytes_sent + work.payload_bytes,
            dense_bytes: traffic.bytes_sent + work.dense_payload_bytes,
            encode_time: work.encode_time,
            exchange_time: traffic.time + work.exchange_time,
            decode_time: work.decode_time,
            gradient_norm: self.clipper.last_norm,
        }
    }
}

/// The state between two sums.
impl Reducer {
    /// Tells apart the reducers that share a worker.
    pub fn id(&self) -> u32 {
        self.id
    }

    pub fn membership(&self) -> &Membership {
        &self.membership
    }

    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    pub fn store(&self) -> &ResidualStore {
        &self.store
    }

    pub fn mask(&self) -> Option<&NonzeroMask> {
        self.mask.as_ref()
    }

    pub fn speculation(&mut self) -> &mut Speculation {
        &mut self.speculation
    }

    pub fn stop_wish(&self) -> &Arc<AtomicBool> {
        &self.stop_wish
    }

    /// The flags of the last sum. A wish to stop and a difference of replicas stay until they are met.
    pub fn flags(&self) -> StepFlags {
        self.flags
    }

    /// The next agreement carries it.
    pub fn wish_pause(&mut self, wants_pause: bool) {
        self.wants_pause = wants_pause;
    }

    /// Whether a sum since the last call has brought a wish for a pause.
    pub fn take_pause(&mut self) -> bool {
        std::mem::take(&mut self.flags.pauses)
    }

    pub fn waited(&self) -> Duration {
        self.waited
    }

    pub fn replaced(&self) -> &[usize] {
        &self.replaced
    }

    pub fn clipper(&self) -> &Clipper {
        &self.clipper
    }

    pub fn note_reconciled(&mut self) {
        self.flags.replicas_differ = false;
    }

    /// Ends any warm-up.
    pub fn set_compression(&mut self, compression: Compression) {
        self.policy.chosen = Some(compression);
    }

    /// Sets the count of exchanges, which the warm-ups and a codec's `Turn` follow.
    pub fn set_warmup_progress(&mut self, exchanges: u64) {
        self.policy.exchanges = exchanges;
    }

    /// After a sum, what this rank has yet to send of the chosen parameters, in about the units of its
    /// own values.
    pub fn held_back(&self, chosen: &[bool], worker: &Worker) -> Result<Flat> {
        // The residual is a share of the mean. A light rank's may date from when it counted for more.
        let factor = (self.policy.owners() as f64).min(MOST_HELD_BACK / self.last_share);
        let residuals = self.store.idle(worker)?.as_ref().map(SumPlan::residuals);
        let own = |(index, &is_chosen): (usize, &bool)| {
            let sender = residuals.as_ref()?[index].sender.clone();
            Some(sender.filter(|_| is_chosen)? * factor)
        };
        Ok(chosen.iter().enumerate().map(own).collect())
    }

    /// A residual of the weights before a load, such as a huge batch's, must not reach those after it.
    pub fn spare_edited(&mut self, edits: &[Edit], worker: &Worker) -> Result<()> {
        let large = BTreeMap::from_iter(
            edits
                .iter()
                .filter(|edit| edit.is_large)
                .map(|edit| (edit.index, edit)),
        );
        if large.is_empty() {
            return Ok(());
        }
        // A sum that began in the backward pass has the old residuals.
        self.speculation.discard()?;
        for (&index, edit) in &large {
            self.clipper
                .deferred
                .get_mut(index)
                .into_iter()
                .for_each(|deferred| match self.policy.is_sharded {
                    // An owner has only its share of that.
                    true => *deferred = None,
                    false => edit.spare(deferred),
                });
        }
        let (mut plan, indices) = (
            self.store.idle(worker)?,
            Vec::from_iter(large.keys().copied()),
        );
        *plan = (plan.take()).map(|plan| {
            plan.with_unsent_changed(&indices, |index, unsent| large[&index].spare(unsent))
        });
        Ok(())
    }

    /// The next step may then bring any model. What all ranks share stays, since one may call this alone.
    pub fn reset_residuals(&mut self, worker: &Worker) {
        worker.wait_idle();
        self.speculation.forget();
        self.store = ResidualStore::default();
    }

    /// The residuals for a user to store, with the mask that says which of them are coding errors alone.
    pub fn residuals_with_mask(&self, worker: &Worker) -> Result<Residuals> {
        worker.wait_idle();
        let mask = self.mask.as_ref().map(NonzeroMask::get).unwrap_or_default();
        self.store.download(&mask, &self.policy, worker)
    }

    /// Checks and uploads what this rank has saved, and leaves the counts as they are.
    pub fn state_with(&self, saved: &Residuals, parameters: &[Parameter]) -> Result<ReducerState> {
        let (exchanges, chosen) = (saved.steps, self.policy.chosen);
        let slots = self.policy.after(exchanges, chosen).slots(parameters);
        let residuals = saved.restriped(parameters, &slots, &self.policy)?.upload(
            parameters,
            &slots,
            &self.policy,
        )?;
        // A mask that is in use holds the saved one, and the other ranks have it too.
        let in_use = self
            .mask
            .as_ref()
            .filter(|_| self.model == parameters::describe(parameters));
        let mask = in_use.map_or_else(
            || saved.upload_mask(parameters, &slots),
            |mask| Ok(mask.get()),
        )?;
        Ok(ReducerState {
            counts: self.counts,
            exchanges,
            chosen,
            shares: self.policy.shares.clone(),
            residuals,
            mask,
            clipper: self.clipper.clone(),
        })
    }

    pub fn restore(&mut self, state: ReducerState, parameters: &[Parameter], worker: &Worker) {
        self.reset_residuals(worker);
        (self.counts, self.policy.shares, self.way_back) =
            (state.counts, state.shares, SharedPlan::default());
        (self.policy.exchanges, self.policy.chosen) = (state.exchanges, state.chosen);
        self.store = ResidualStore::new(state.residuals, parameters, &self.policy);
        if let Some(mask) = &self.mask {
            mask.set(state.mask);
        }
        (self.clipper, self.model) = (state.clipper, parameters::describe(parameters));
    }

    /// What the last step has shown says nothing of a state that has been loaded since.
    pub fn forget_last_step(&mut self) {
        self.last_skip = None;
        self.flags = StepFlags {
            is_last: self.flags.is_last,
            ..StepFlags::default()
        };
    }

    /// Goes on with other ranks. A [`restore`](Self::restore) must follow.
    pub fn reconfigure(&mut self, membership: Membership, policy: Policy) {
        (self.membership, self.policy, self.flags.is_last) = (membership, policy, false);
        // A failed agreement may have reached only some ranks.
        self.agreed_model = AgreedModel::default();
    }
}
