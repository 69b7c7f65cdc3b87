//! The exchanges that find where replicas differ, and mend them with rank 0's weights.

use serde::{Deserialize, Serialize};

use super::tolerance;
use super::{ReplicaCheck, Scope};
use crate::comm::{Call, Receiver, odd_one_out};
use crate::compat::device::{confirm, download};
use crate::model::{Flat, Parameter, parameters};
use crate::ops::flat;
use crate::ops::scan::checksums;
use crate::{Error, Result, Worker};

/// A small gap does no harm, so it is mended only once in this many exchanges. That sends 1/32 of a
/// bit for each f32 value and exchange.
const MEND_INTERVAL: u64 = 1024;

/// What one rank tells the others of its replica.
#[derive(Serialize, Deserialize)]
struct Report {
    /// A checksum of the parameters' paths, shapes and types.
    model: u32,
    /// Whether to mend every gap, however small it is. There are no samples then.
    is_due: bool,
    /// The checksum and a sample of each parameter that it watches.
    parameters: Vec<Option<(u64, Vec<f32>)>>,
}

impl Report {
    fn new(parameters: &[Parameter], weights: &Flat, is_due: bool) -> Result<Self> {
        let mut samples = match is_due {
            true => Vec::new(),
            false => tolerance::samples(weights)?,
        }
        .into_iter();
        let with_sample = |checksum: Option<u64>| {
            let sample = samples.next().flatten().unwrap_or_default();
            Some((
                checksum?,
                sample.into_iter().map(|value| value as f32).collect(),
            ))
        };
        Ok(Self {
            model: crc32fast::hash(parameters::describe(parameters).0.concat().as_bytes()),
            is_due,
            parameters: checksums(weights)?.into_iter().map(with_sample).collect(),
        })
    }
}

/// Every rank has the same reports, and so comes to the same answer.
fn is_worth_mending(reports: &[Report], index: usize, parameter: &Parameter) -> bool {
    let own = reports
        .iter()
        .map(|report| report.parameters.get(index)?.as_ref());
    // Only a parameter that every rank trains has to be equal.
    let Some(all) = own.collect::<Option<Vec<_>>>() else {
        return false;
    };
    let is_due = reports.iter().any(|report| report.is_due);
    all.iter().any(|(checksum, sample)| {
        *checksum != all[0].0 && (is_due || tolerance::is_notable(parameter, [sample, &all[0].1]))
    })
}

impl ReplicaCheck {
    /// Collective. Returns rank 0's weights for the parameters to mend. `read` gives the chosen
    /// weights, as they are after so many `exchanges`.
    ///
    /// A step mends the first difference, and then what is overdue or notably apart. A flush or a
    /// save mends every difference.
    ///
    /// # Errors
    ///
    /// If rounding cannot explain a difference. The error names the parameter.
    pub fn reconcile(
        &mut self,
        scope: Scope,
        parameters: &[Parameter],
        exchanges: u64,
        read: impl FnOnce(&[bool]) -> Result<Flat>,
        worker: &Worker,
    ) -> Result<Flat> {
        if !self.is_on {
            return Ok(Flat::new());
        }
        let is_overdue = self
            .copied_at
            .is_none_or(|then| exchanges >= then + MEND_INTERVAL);
        let (is_in_step, mut weights) = (scope == Scope::Updating, Flat::new());
        let report = read(&self.watched(parameters, scope)).and_then(|own| {
            weights = own;
            Report::new(parameters, &weights, is_overdue || !is_in_step)
        });
        let reports = worker.all_gather(Call::Compare, report)?;
        for (index, (own, parameter)) in weights.iter_mut().zip(parameters).enumerate() {
            own.take_if(|_| !is_worth_mending(&reports, index, parameter));
        }
        // The agreement that comes next says how the models differ, if they do.
        let has_one_model = reports
            .iter()
            .all(|report| report.model == reports[0].model);
        if !has_one_model || weights.iter().all(Option::is_none) {
            return Ok(Flat::new());
        }
        let copies = self.copy_from_first(weights, parameters, exchanges, worker);
        self.has_refused = matches!(copies, Err(Error::RankMismatch { .. }));
        let copies = copies?;
        if worker.rank() == 0 && self.copied_at.is_none() {
            let first = copies.iter().position(Option::is_some).unwrap_or_default();
            log::info!(
                "the replicas have drifted in `{}`, as they do on GPUs; all take the weights of rank 0",
                parameters[first].path
            );
        }
        if is_in_step && is_overdue {
            self.copied_at = Some(exchanges);
        }
        Ok(copies)
    }

    /// Collective. Rank 0's values for each of `weights`, if every rank's are that but for rounding.
    fn copy_from_first(
        &self,
        weights: Flat,
        parameters: &[Parameter],
        exchanges: u64,
        worker: &Worker,
    ) -> Result<Flat> {
        let pack = || {
            let mut bytes = Vec::new();
            for tensor in weights.iter().flatten() {
                bytes.extend_from_slice(download(tensor.clone())?.as_bytes());
            }
            Ok(bytes)
        };
        let bytes = worker.transfer(Call::Compare, 0, Receiver::All, pack)?;
        let bytes = bytes.unwrap_or_default();

        let mut copies: Flat = vec![None; weights.len()];
        let first_misfit = || {
            let mut rest = &bytes[..];
            for (index, own) in weights.into_iter().enumerate() {
                let Some(own) = own else {
                    continue;
                };
                let (parameter, device, own) = (&parameters[index], own.device(), download(own)?);
                let (precision, own) = (parameter.precision(), own.as_bytes());
                let first = (rest.split_off(..own.len()))
                    .ok_or_else(|| Error::bytes_from(0, "the weights do not fit the model"))?;
                let start = self.starts.get(index).and_then(Option::as_ref);
                if !tolerance::is_rounding(parameter, [own, first], start, exchanges) {
                    return Ok(Some(parameter.path.clone()));
                }
                // Rank 0 takes its own bytes too, so that all ranks have one layout in memory.
                let copy = flat::upload(first.to_vec(), precision.float(), &device);
                confirm(copies[index].insert(copy).clone())?;
            }
            Ok(None)
        };
        let misfits = worker.all_gather(Call::Compare, first_misfit())?;
        odd_one_out(&misfits, Option::as_deref, |odd, usual| {
            format!(
                "its weights are not the same, and rounding cannot explain that of `{}`; call \
                 `broadcast` before training, give every rank the same inner optimizer, and change \
                 weights alike on all ranks",
                odd.or(*usual).unwrap_or_default()
            )
        })?;
        Ok(copies)
    }
}
