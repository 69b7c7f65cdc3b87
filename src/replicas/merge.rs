//! Gives the ranks' buffers the values that one device would have.

use std::collections::{BTreeMap, BTreeSet};

use burn::module::Module;
use burn::tensor::TensorData;
use serde::{Deserialize, Serialize};

use super::buffers::{Buffer, checksums, module_of};
use super::{BufferSync, Effort, Meaning, StateRule};
use crate::collective::{plans_for_gpu, refuse_undeclared, sum_exactly};
use crate::comm::{Call, Receiver, odd_one_out};
use crate::compat::apply_running_updates;
use crate::compat::device::catch_fault;
use crate::model::tensors::{Form, Replacer, read_stored, with_values};
use crate::model::{Flat, Parameter, parameters};
use crate::{Error, Result, Worker};

const SUM: Meaning = Meaning::Declared(StateRule::Sum);
const FIRST: Meaning = Meaning::Declared(StateRule::First);

/// What one rank tells the others before a merge.
#[derive(Serialize, Deserialize)]
struct Summary {
    tensors: usize,
    is_on_gpu: bool,
    undeclared: Vec<(String, u64)>,
    /// By position.
    reports: BTreeMap<usize, Report>,
}

#[derive(Serialize, Deserialize)]
struct Report {
    checksum: u64,
    is_finite: bool,
    weight: u64,
    /// Of a sum: the values on rank 0, and the changes on the others.
    addend: Vec<f64>,
    /// Whether a sum that has no negative values has fallen anywhere.
    has_fallen: bool,
}

impl BufferSync {
    /// Whether a step that ends a round makes a [`merge`](Self::merge).
    pub fn merges_in_steps(&self) -> bool {
        self.in_steps && self.rules.values().any(|&rule| rule != StateRule::Own)
    }

    /// Counts a step's samples towards each declared mean.
    pub fn count_means(&mut self, buffers: &[Buffer], samples: u64) {
        for one in buffers
            .iter()
            .filter(|one| one.meaning == Meaning::Declared(StateRule::Mean))
        {
            self.ledger.add_samples(&one.path, samples);
        }
    }

    /// Takes the buffers of `model` for those that all ranks share. Statistics count only if `is_flush`.
    pub fn settle(
        &mut self,
        model: &impl Module,
        parameters: &[Parameter],
        buffers: &[Buffer],
        is_flush: bool,
    ) -> Result<()> {
        let is_settled = |one: &&Buffer| is_flush || one.meaning != Meaning::Statistic;
        for one in buffers.iter().filter(is_settled) {
            self.ledger.samples.remove(&one.path);
            self.ledger.bases.remove(&one.path);
        }
        let statistics = Vec::from_iter(
            buffers
                .iter()
                .filter(|one| is_flush && one.meaning == Meaning::Statistic),
        );
        for (one, (checksum, _)) in
            statistics
                .iter()
                .zip(checksums(model, parameters, &statistics)?)
        {
            self.ledger.checksums.insert(one.path.clone(), checksum);
        }
        self.start_sums(model, buffers)
    }

    /// Two optimizers would each take the other's sums for changes.
    pub fn claim_sums(&mut self, model: &impl Module, optimizer: u32, worker: &Worker) {
        if self.rules.values().any(|&rule| rule == StateRule::Sum) {
            let sums = self
                .list(model, &[])
                .into_iter()
                .filter(|one| one.meaning == SUM);
            worker
                .sum_owners()
                .extend(sums.map(|one| (one.id, optimizer)));
            self.owner = Some(optimizer);
        }
    }

    /// The changes of a sum that has no base yet count from now on.
    pub fn start_sums(&mut self, model: &impl Module, buffers: &[Buffer]) -> Result<()> {
        if self.is_alone {
            // A lone worker merges nothing, so its ledger would go stale.
            self.ledger = Default::default();
            return Ok(());
        }
        let new = Vec::from_iter(
            buffers
                .iter()
                .filter(|one| one.meaning == SUM && !self.ledger.bases.contains_key(&one.path)),
        );
        let values = read_stored(model, new.iter().map(|one| one.position))?;
        for one in new {
            self.ledger.bases.insert(
                one.path.clone(),
                values[&one.position].iter::<f64>().collect(),
            );
        }
        Ok(())
    }

    /// Collective. A copy of `model` with its declared buffers merged. A flush also merges statistics
    /// and frozen weights, and refuses any other buffer that differs.
    pub fn merge<M: Module>(
        &mut self,
        model: &M,
        parameters: &[Parameter],
        buffers: &[Buffer],
        is_flush: bool,
        worker: &Worker,
    ) -> Result<M> {
        let (mut chosen, mut sums) = (Vec::new(), BTreeMap::new());
        let mut summarise = || {
            self.check_rules(model)?;
            let undeclared = is_flush
                .then(|| self.undeclared(model, buffers, parameters, Effort::All))
                .transpose()?;
            let is_chosen = |one: &&Buffer| match one.meaning {
                Meaning::Declared(rule) => rule != StateRule::Own,
                Meaning::Statistic => is_flush,
                Meaning::Undeclared => is_flush && self.is_frozen_weights(one),
            };
            chosen = buffers.iter().filter(is_chosen).collect();
            apply_running_updates(model);
            sums = read_stored(
                model,
                chosen
                    .iter()
                    .filter(|one| one.meaning == SUM)
                    .map(|one| one.position),
            )?;
            let reports = chosen.iter().zip(checksums(model, parameters, &chosen)?);
            let has_changed = |(one, (checksum, _)): &(&&Buffer, (u64, bool))| {
                self.ledger.checksums.get(&one.path) != Some(checksum)
            };
            let statistics = reports
                .clone()
                .filter(|(one, _)| one.meaning == Meaning::Statistic);
            let norms_run = BTreeSet::from_iter(
                statistics
                    .filter(has_changed)
                    .map(|(one, _)| module_of(&one.path)),
            );
            let report = |(one, scan): (&&Buffer, _)| {
                Ok((
                    one.position,
                    self.report(
                        one,
                        norms_run.contains(module_of(&one.path)),
                        scan,
                        sums.get(&one.position),
                        worker,
                    )?,
                ))
            };
            Ok(Summary {
                tensors: parameters.len(),
                is_on_gpu: plans_for_gpu(&parameters[0].device, worker),
                undeclared: undeclared.unwrap_or_default(),
                reports: reports.map(report).collect::<Result<_>>()?,
            })
        };
        let mut all = worker.all_gather(
            Call::Merge,
            parameters::refuse_none(parameters).and_then(|()| summarise()),
        )?;
        odd_one_out(
            &all,
            |one| one.tensors,
            |odd, usual| format!("it has {odd} parameters, not {usual}"),
        )?;
        refuse_undeclared(&Vec::from_iter(
            all.iter_mut()
                .map(|one| std::mem::take(&mut one.undeclared)),
        ))?;

        // Another rank may still train a tensor, or hold local steps in it.
        chosen.retain(|one| {
            all.iter()
                .all(|rank| rank.reports.contains_key(&one.position))
        });
        if let Some(one) = chosen.iter().find(|one| {
            all.iter()
                .all(|rank| rank.reports[&one.position].has_fallen)
        }) {
            let reason = "is a sum of changes, and has fallen on every rank, which would count once for each; call \
                          `broadcast` right after you reset or load it. For a count that decays, drop the rule \
                          and add `worker.gather(change).sum_dim(0)` on every rank";
            return Err(Error::parameter(&one.path, reason));
        }
        let mut whole = BTreeMap::new();
        for (position, own) in sums
            .into_iter()
            .filter(|(position, _)| chosen.iter().any(|one| one.position == *position))
        {
            whole.insert(
                position,
                worker.abort_on_error(add_up(&own, position, &all))?,
            );
        }
        let differs = |one: &&Buffer| {
            all.iter().any(|rank| {
                rank.reports[&one.position].checksum != all[0].reports[&one.position].checksum
            })
        };
        let (firsts, averaged): (Vec<_>, Vec<_>) = chosen
            .into_iter()
            .filter(|one| one.meaning != SUM)
            .filter(differs)
            .partition(|one| one.meaning == FIRST);
        whole.extend(of_first_rank(model, &firsts, worker)?);
        let means = means(model, parameters, &averaged, &all, worker)?;

        let write = || {
            let mut model = parameters::write(
                model.clone(),
                parameters,
                parameters::send_home(means, parameters)?,
            );
            if let Some(&last) = whole.keys().last() {
                let tensors = (0..=last).map(|position| whole.remove(&position)).collect();
                model = catch_fault(|| model.map(&mut Replacer::new(tensors, Form::Stored)))?;
            }
            self.settle(&model, parameters, buffers, is_flush)
                .map(|()| model)
        };
        worker.abort_on_error({ write }())
    }

    fn report(
        &self,
        buffer: &Buffer,
        has_run: bool,
        (checksum, is_finite): (u64, bool),
        sum: Option<&TensorData>,
        worker: &Worker,
    ) -> Result<Report> {
        let samples = self.ledger.samples.get(&buffer.path).copied().unwrap_or(0);
        let weight = match buffer.meaning {
            Meaning::Statistic if !has_run => 0,
            // A forward pass with no step has moved them too.
            Meaning::Statistic => samples.max(1),
            _ => samples,
        };
        let mut addend = sum.map_or(Vec::new(), |sum| sum.iter::<f64>().collect());
        let mut has_fallen = false;
        if sum.is_some() {
            let base = self
                .ledger
                .bases
                .get(&buffer.path)
                .filter(|base| base.len() == addend.len());
            let reason = "is a sum of changes, and its values before them are not known; call `broadcast` before the loop changes it";
            let base = base.ok_or_else(|| Error::parameter(&buffer.path, reason))?;
            if worker
                .sum_owners()
                .get(&buffer.id)
                .is_some_and(|&owner| Some(owner) != self.owner)
            {
                let reason = "is a sum of changes in two optimizers, which would count each change again and \
                              again; declare it as `StateRule::Own` in all but one";
                return Err(Error::parameter(&buffer.path, reason));
            }
            let is_count = addend.iter().chain(base).all(|&value| value >= 0.0);
            has_fallen = is_count && addend.iter().zip(base).any(|(value, base)| value < base);
            if worker.rank() > 0 {
                addend
                    .iter_mut()
                    .zip(base)
                    .for_each(|(value, base)| *value -= base);
            }
        }
        Ok(Report {
            checksum,
            is_finite,
            weight,
            addend,
            has_fallen,
        })
    }
}

/// The sum of all ranks' addends, in the shape and the type of `own`.
fn add_up(own: &TensorData, position: usize, all: &[Summary]) -> Result<TensorData> {
    let mut total = vec![0.0; own.num_elements()];
    for (rank, summary) in all.iter().enumerate() {
        let addend = &summary.reports[&position].addend;
        if addend.len() != total.len() {
            return Err(Error::bytes_from(rank, "a sum of changes has another size"));
        }
        total
            .iter_mut()
            .zip(addend)
            .for_each(|(total, value)| *total += value);
    }
    Ok(with_values(own, total))
}

/// Collective. Rank 0's values of those buffers, by position.
fn of_first_rank(
    model: &impl Module,
    buffers: &[&Buffer],
    worker: &Worker,
) -> Result<BTreeMap<usize, TensorData>> {
    if buffers.is_empty() {
        return Ok(BTreeMap::new());
    }
    let pack = || {
        let tensors = read_stored(model, buffers.iter().map(|one| one.position))?;
        Ok(
            postcard::to_allocvec(&Vec::from_iter(tensors.into_values()))
                .expect("it is plain data"),
        )
    };
    let bytes = worker.transfer(Call::Merge, 0, Receiver::All, pack)?;
    let tensors = postcard::from_bytes::<Vec<TensorData>>(&bytes.unwrap_or_default());
    let tensors = worker.abort_on_error(tensors.map_err(|error| Error::bytes_from(0, error)))?;
    Ok(buffers
        .iter()
        .map(|one| one.position)
        .zip(tensors)
        .collect())
}

/// Collective. The weighted mean of each of those buffers. A rank whose values a NaN has spoilt is
/// left out, so the mean mends them.
fn means(
    model: &impl Module,
    parameters: &[Parameter],
    buffers: &[&Buffer],
    all: &[Summary],
    worker: &Worker,
) -> Result<Flat> {
    let is_sound = |rank: &&Summary| {
        buffers
            .iter()
            .all(|one| rank.reports[&one.position].is_finite)
    };
    let sound = Vec::from_iter(all.iter().filter(is_sound));
    if buffers.is_empty() || sound.is_empty() {
        return Ok(Flat::new());
    }
    let (own, mut shares) = (&all[worker.rank()], vec![None; parameters.len()]);
    for (one, index) in buffers.iter().filter_map(|one| Some((one, one.index?))) {
        let weight = |rank: &Summary| rank.reports[&one.position].weight as f64;
        shares[index] = Some(match sound.iter().map(|rank| weight(rank)).sum::<f64>() {
            _ if !is_sound(&own) => 0.0,
            0.0 => 1.0 / sound.len() as f64,
            total => weight(own) / total,
        });
    }
    let counts = Vec::from_iter(
        shares
            .iter()
            .map(|share| share.is_some_and(|share| share > 0.0)),
    );
    let values = worker.abort_on_error(parameters::read(model, parameters, &counts))?;
    let values = values
        .into_iter()
        .zip(&shares)
        .map(|(values, share)| Some(values? * (*share)?));
    let (active, has_gpu) = (
        shares.iter().map(Option::is_some),
        all.iter().any(|rank| rank.is_on_gpu),
    );
    sum_exactly(
        values.collect(),
        active.collect(),
        parameters,
        has_gpu,
        worker,
    )
}
