//! Turns one rank's gradients into the mean over all ranks: agree, then sum or skip.

use burn::module::ParamId;

use super::agreement::{self, Offer, Verdict};
use super::config::Settings;
use super::feedback::Feedback;
use super::moments::Moments;
use super::parameters::{self, Devices, Flat, Parameter};
use super::{Residuals, Skip, Stats};
use crate::comm::{Call, Description, Pending, odd_one_out};
use crate::ops::scan::scan;
use crate::reduce::{Residual, Work};
use crate::{Error, Result, Worker};

/// It holds no worker, because it may itself live in one's background job.
pub(super) struct Reducer {
    pub id: u32,
    /// Tells this run's checkpoints from those of others. A resumed run inherits it.
    pub run: u64,
    /// The step count at the last checkpoint.
    pub saved_at: Option<u64>,
    pub feedback: Feedback,
    pub moments: Moments,
    pub counts: Counts,
    pub last_skip: Option<Skip>,
    /// In delayed mode, the mean that the model has yet to receive.
    pub late: Option<Flat>,
    /// Becomes `late`.
    in_flight: Option<Pending<Result<(Flat, Work)>>>,
    /// The model that all ranks last showed each other.
    pub agreed_model: Description,
    work: Work,
}

/// The same on every rank, but for skips between exchanges.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Counts {
    pub steps: u64,
    pub skipped_steps: u64,
    /// Steps in a row, up to the last, that were skipped as not finite.
    pub non_finite_run: u64,
}

/// What one rank brings to a step, if it has found no fault of its own.
#[derive(Default)]
pub(super) struct Contribution {
    pub gradients: Flat,
    pub weight: Weight,
    pub rates: Vec<u64>,
    pub checksum: Option<u64>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Weight {
    #[default]
    Equal,
    Samples(usize),
    /// For a sum in place of a mean.
    Whole,
}

pub(super) enum Outcome {
    Skipped(Skip),
    Agreed(Agreed),
}

/// A sum that all ranks are about to make.
pub(super) struct Agreed {
    /// This rank's. Only active ones may be there.
    pub values: Flat,
    pub active: Vec<bool>,
    scale: f64,
    /// How many dense exchanges it takes the place of.
    pub steps: u64,
}

impl Reducer {
    /// Collective. `purpose` must be the same on every rank, like the settings.
    pub fn new(config: &Settings, purpose: &str, worker: &Worker) -> Result<Self> {
        let all = worker.all_gather(
            Call::Init,
            config.validate().map(|()| config.describe(purpose)),
        )?;
        odd_one_out(
            &all,
            |settings| settings,
            |odd, usual| odd.difference(usual),
        )?;
        Ok(Self {
            id: worker.new_id(),
            run: ParamId::new().val(),
            saved_at: None,
            feedback: Feedback::new(config.clone(), worker.size()),
            moments: Moments::default(),
            counts: Counts::default(),
            last_skip: None,
            late: None,
            in_flight: None,
            agreed_model: Description::default(),
            work: Work::default(),
        })
    }

    /// Changes nothing but the count of skips.
    pub fn agree_on(
        &mut self,
        call: Call,
        parameters: &[Parameter],
        own: Result<Contribution>,
        worker: &Worker,
    ) -> Result<Outcome> {
        let (mut gradients, mut weight) = (Flat::new(), Weight::Equal);
        let offer = own.and_then(|own| {
            (gradients, weight) = (own.gradients, own.weight);
            // Before the wait for the last step, so that it overlaps too.
            let non_finite = self.first_non_finite(&gradients, parameters, weight, worker)?;
            if self.feedback.config.delay {
                Devices::of(parameters).release()?;
            }
            Ok(Offer {
                rates: own.rates,
                checksum: own.checksum,
                samples: match weight {
                    Weight::Samples(samples) => Some(samples as u64),
                    Weight::Equal | Weight::Whole => None,
                },
                has_gradient: agreement::to_bits(gradients.iter().map(Option::is_some)),
                non_finite,
                ..self.offer(parameters, worker)?
            })
        });
        let offers = self.agree(call, parameters, offer, worker)?;

        let verdict = agreement::decide(&offers, worker.rank(), parameters);
        let (active, share) = match worker.alone(verdict)? {
            Verdict::Reduce { active, share } => (active, share),
            Verdict::Skip(skip) => {
                self.counts.skipped_steps += 1;
                self.counts.non_finite_run += u64::from(skip != Skip::NoSamples);
                self.last_skip = Some(skip.clone());
                return Ok(Outcome::Skipped(skip));
            }
        };
        let scale = if weight == Weight::Whole { 1.0 } else { share };
        Ok(Outcome::Agreed(Agreed {
            values: gradients,
            active,
            scale,
            steps: 1,
        }))
    }

    /// In delayed mode the result is the last step's, so at first there is none.
    pub fn sum(
        &mut self,
        parameters: &[Parameter],
        agreed: Agreed,
        worker: &Worker,
    ) -> Result<Option<Flat>> {
        let summation =
            self.feedback
                .begin(parameters, (agreed.values, agreed.active), agreed.scale);
        let mean = if self.feedback.config.delay {
            let devices = Devices::of(parameters);
            let job = move |worker: &Worker| {
                let summed = summation.run(worker)?;
                worker.alone(devices.release()).map(|()| summed)
            };
            self.in_flight = Some(worker.spawn(job)?);
            self.late.take()
        } else {
            let (mean, mut work) = summation.run(worker)?;
            work.dense_payload_bytes *= agreed.steps;
            self.work += work;
            Some(mean)
        };
        (self.counts.non_finite_run, self.last_skip) = (0, None);
        Ok(mean)
    }

    /// Checks that all ranks are making this call in the same state, with no sum under way.
    pub fn meet(&mut self, call: Call, parameters: &[Parameter], worker: &Worker) -> Result<()> {
        let offer = self.offer(parameters, worker);
        self.agree(call, parameters, offer, worker).map(drop)
    }

    /// The part of an offer that says where this rank stands. It waits for a sum under way.
    fn offer(&mut self, parameters: &[Parameter], worker: &Worker) -> Result<Offer> {
        if let Some(in_flight) = self.in_flight.take() {
            let (mean, work) = in_flight.wait()?;
            self.work += work;
            self.late = Some(mean);
        }
        parameters::refuse_none(parameters)?;
        self.feedback.check(parameters, worker)?;
        let model = parameters::describe(parameters);
        Ok(Offer {
            optimizer: self.id,
            step: self.counts.steps,
            is_behind: self.late.is_some(),
            compression: self.feedback.summary(parameters),
            model: (model != self.agreed_model).then_some(model),
            ..Offer::default()
        })
    }

    fn agree(
        &mut self,
        call: Call,
        parameters: &[Parameter],
        offer: Result<Offer>,
        worker: &Worker,
    ) -> Result<Vec<Offer>> {
        let offers = worker.all_gather(call, offer)?;
        agreement::check_alike(&offers, &self.agreed_model)?;
        if offers[worker.rank()].model.is_some() {
            self.agreed_model = parameters::describe(parameters);
        }
        Ok(offers)
    }

    /// A finite value counts too if it would overflow in its codec, and so spoil the residual.
    pub fn first_non_finite(
        &self,
        flat: &Flat,
        parameters: &[Parameter],
        weight: Weight,
        worker: &Worker,
    ) -> Result<Option<usize>> {
        let growth = if weight == Weight::Whole {
            worker.size() as f64
        } else {
            1.0
        };
        let scans = scan(&flat.iter().flatten().collect::<Vec<_>>())?;
        let mut scanned = (0..flat.len())
            .filter(|&index| flat[index].is_some())
            .zip(scans);
        Ok(scanned.find_map(|(index, scan)| {
            let limit = self.feedback.largest_input(&parameters[index]) / growth;
            (scan.largest.is_nan() || scan.largest > limit).then_some(index)
        }))
    }

    /// Whether a delayed gradient has yet to reach the model.
    pub fn is_behind(&self) -> bool {
        self.in_flight.is_some() || self.late.is_some()
    }

    pub fn residuals(&self, worker: &Worker) -> Result<Residuals> {
        let residuals = self.feedback.save(worker)?;
        if self.is_behind() {
            let reason = "a delayed gradient would be missing from the residuals; call `flush` \
                          first, or use `save_checkpoint`";
            return Err(Error::setting("moment to save", reason));
        }
        Ok(residuals)
    }

    pub fn load_residuals(
        &mut self,
        parameters: &[Parameter],
        saved: &Residuals,
        worker: &Worker,
    ) -> Result<()> {
        let residuals = saved.upload(parameters, &self.feedback.slots(parameters), worker)?;
        self.feedback.steps = saved.steps;
        self.replace_residuals(parameters, residuals, worker);
        Ok(())
    }

    /// A delayed gradient goes with the old ones.
    pub fn replace_residuals(
        &mut self,
        parameters: &[Parameter],
        residuals: Vec<Residual>,
        worker: &Worker,
    ) {
        self.feedback.replace(parameters, residuals, worker);
        (self.in_flight, self.late) = (None, None);
    }

    /// `worker` has counted the traffic beside the payloads.
    pub fn stats(&self, worker: &Worker) -> Stats {
        let (work, traffic) = (self.work, worker.traffic());
        Stats {
            steps: self.counts.steps,
            skipped_steps: self.counts.skipped_steps,
            bytes_sent: traffic.bytes_sent + work.payload_bytes,
            dense_bytes: traffic.bytes_sent + work.dense_payload_bytes,
            encode_time: work.encode_time,
            exchange_time: traffic.time + work.exchange_time,
            decode_time: work.decode_time,
        }
    }
}

impl Drop for Reducer {
    fn drop(&mut self) {
        if self.is_behind() && self.saved_at != Some(self.counts.steps) {
            log::warn!(
                "the last step's gradients were never applied; call `flush` when training ends"
            );
        }
    }
}
