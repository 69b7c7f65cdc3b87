//! Turns one rank's gradients into the mean over all ranks: agree, then sum or skip.

use burn::module::Module;
use burn::optim::GradientsParams;
use burn::optim::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::tensor::{Device, Tensor};

use super::agreement::{self, Offer, Verdict};
use super::feedback::Feedback;
use super::parameters::{self, Parameter};
use super::{CompressedOptimizerConfig, Skip, Stats, broadcast};
use crate::comm::{Call, Description, Traffic};
use crate::ops::scan::scan;
use crate::reduce::Work;
use crate::{Error, Result, Worker};

/// The most steps between two comparisons of the replicas.
const CHECK_INTERVAL: u64 = 256;

pub(super) struct Reducer {
    config: CompressedOptimizerConfig,
    worker: Worker,
    id: u32,
    pub feedback: Feedback,
    /// The model that all ranks last showed each other.
    agreed_model: Description,
    /// The parameters that the last step updated.
    updated: Vec<bool>,
    steps: u64,
    skipped_steps: u64,
    non_finite_run: usize,
    last_skip: Option<Skip>,
    traffic: Traffic,
    work: Work,
}

impl Reducer {
    pub fn new(config: CompressedOptimizerConfig, worker: Worker) -> Self {
        Self {
            id: worker.new_id(),
            feedback: Feedback::new(config.clone(), worker.clone()),
            config,
            worker,
            agreed_model: Description::default(),
            updated: Vec::new(),
            steps: 0,
            skipped_steps: 0,
            non_finite_run: 0,
            last_skip: None,
            traffic: Traffic::default(),
            work: Work::default(),
        }
    }

    pub fn receive_weights(&mut self, model: &impl Module) -> Result<broadcast::Weights> {
        self.counted(|reducer| broadcast::exchange(model, &reducer.worker))
    }

    pub fn build_in_turn<M: Module>(&mut self, build: impl FnOnce() -> M) -> Result<M> {
        self.counted(|reducer| broadcast::build_in_turn(build, &reducer.worker))
    }

    /// The mean gradients, or `None` if all ranks skip this step.
    pub fn reduce(
        &mut self,
        model: &impl Module,
        gradients: GradientsParams,
        samples: Option<usize>,
        rates: Option<&ModuleLearningRate>,
    ) -> Result<Option<GradientsParams>> {
        // A mean over no samples is often NaN, and must not count.
        let gradients = if samples == Some(0) {
            GradientsParams::new()
        } else {
            gradients
        };
        self.counted(|reducer| reducer.agree_and_sum(model, gradients, samples, rates))
    }

    fn agree_and_sum(
        &mut self,
        model: &impl Module,
        gradients: GradientsParams,
        samples: Option<usize>,
        rates: Option<&ModuleLearningRate>,
    ) -> Result<Option<GradientsParams>> {
        let parameters = parameters::list(model);
        let Some(device) = parameters.first().map(|first| first.device.clone()) else {
            let error = Error::setting("model", "it has no float parameters");
            return self
                .worker
                .all_gather::<Offer>(Call::Step, Err(error))
                .map(|_| None);
        };
        let description = parameters::describe(&parameters);

        let mut flat = Vec::new();
        let offer = self.feedback.check(&description, &device).and_then(|()| {
            flat = parameters::take_gradients(model, &parameters, gradients, &device)?;
            Ok(Offer {
                optimizer: self.id,
                step: self.steps,
                compression: self.feedback.compression().to_string(),
                model: (description != self.agreed_model).then(|| description.clone()),
                rates: rates
                    .map(|rates| distinct_rates(rates, &parameters))
                    .unwrap_or_default(),
                checksum: self.checksum_if_due(model, &description, &device)?,
                samples: samples.map(|samples| samples as u64),
                has_gradient: agreement::to_bits(flat.iter().map(Option::is_some)),
                non_finite: self.first_non_finite(&flat, &parameters)?,
            })
        });
        let offers = self.worker.all_gather(Call::Step, offer)?;
        agreement::check_alike(&offers, &self.agreed_model)?;
        self.agreed_model = description;

        let verdict = agreement::decide(&offers, self.worker.rank(), &parameters);
        match verdict.inspect_err(|error| self.worker.abort(error))? {
            Verdict::Skip(skip) => self.skip(skip).map(|()| None),
            Verdict::Reduce { active, share } => {
                self.feedback
                    .sum(&parameters, &mut flat, &active, share, &mut self.work)?;
                self.steps += 1;
                (self.updated, self.non_finite_run, self.last_skip) = (active, 0, None);
                Ok(Some(parameters::restore_gradients(model, flat)))
            }
        }
    }

    fn checksum_if_due(
        &self,
        model: &impl Module,
        description: &Description,
        device: &Device,
    ) -> Result<Option<u64>> {
        let is_due = self.steps.is_multiple_of(CHECK_INTERVAL)
            || self.steps < CHECK_INTERVAL && self.steps.is_power_of_two();
        let is_comparable = self.worker.size() > 1 && *description == self.agreed_model;
        if !(self.config.replica_check && is_due && is_comparable) {
            return Ok(None);
        }
        let weights = parameters::weights(model, &self.updated, device);
        let scans = scan(&weights.iter().collect::<Vec<_>>())?;
        Ok(Some(scans.iter().fold(0, |sum: u64, scan| {
            sum.rotate_left(7) ^ scan.checksum
        })))
    }

    /// A finite value counts too if it would overflow in its codec, and so spoil the residual.
    fn first_non_finite(
        &self,
        flat: &[Option<Tensor<1>>],
        parameters: &[Parameter],
    ) -> Result<Option<usize>> {
        let scans = scan(&flat.iter().flatten().collect::<Vec<_>>())?;
        let mut scanned = (0..flat.len())
            .filter(|&index| flat[index].is_some())
            .zip(scans);
        Ok(scanned.find_map(|(index, scan)| {
            let limit = self.feedback.largest_input(&parameters[index]);
            (scan.largest.is_nan() || scan.largest > limit).then_some(index)
        }))
    }

    fn skip(&mut self, skip: Skip) -> Result<()> {
        if self.worker.rank() == 0 {
            log::warn!("skipping a step: {skip}");
        }
        self.skipped_steps += 1;
        self.last_skip = Some(skip.clone());
        if let Skip::NonFinite { ranks, path } = skip {
            self.non_finite_run += 1;
            if self.non_finite_run > self.config.max_skipped_steps {
                return Err(Error::Diverged {
                    steps: self.non_finite_run,
                    ranks,
                    path,
                });
            }
        }
        Ok(())
    }

    pub fn last_skip(&self) -> Option<&Skip> {
        self.last_skip.as_ref()
    }

    pub fn stats(&self) -> Stats {
        let Work {
            encode_time,
            decode_time,
            payload_bytes,
            dense_payload_bytes,
        } = self.work;
        Stats {
            steps: self.steps,
            skipped_steps: self.skipped_steps,
            bytes_sent: self.traffic.bytes_sent,
            dense_bytes: (self.traffic.bytes_sent + dense_payload_bytes)
                .saturating_sub(payload_bytes),
            encode_time,
            exchange_time: self.traffic.time,
            decode_time,
        }
    }

    /// Counts the traffic of `work` alone, since the worker carries the caller's too.
    fn counted<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let before = self.worker.traffic();
        let result = work(self);
        let after = self.worker.traffic();
        self.traffic.bytes_sent += after.bytes_sent - before.bytes_sent;
        self.traffic.time += after.time - before.time;
        result
    }
}

fn distinct_rates(rates: &ModuleLearningRate, parameters: &[Parameter]) -> Vec<u64> {
    let mut distinct = Vec::new();
    for parameter in parameters {
        let rate = rates
            .lr_from_param(parameter.id, Some(&parameter.path))
            .to_bits();
        if !distinct.contains(&rate) {
            distinct.push(rate);
        }
    }
    distinct
}
