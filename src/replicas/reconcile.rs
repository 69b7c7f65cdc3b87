//! The exchanges that find where replicas differ, and mend them with rank 0's weights.

use serde::{Deserialize, Serialize};

use super::ReplicaCheck;
use super::tolerance::{Gap, Sample};
use crate::comm::{Call, Receiver, odd_one_out};
use crate::model::{Flat, Parameter, parameters};
use crate::ops::device::{confirm, download};
use crate::ops::flat;
use crate::ops::scan::checksums;
use crate::{Error, Result, Worker};

/// A small gap does no harm, so it is mended only once in this many exchanges. That sends 1/32 of a
/// bit for each f32 value and exchange.
const MEND_INTERVAL: u64 = 1024;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Occasion {
    /// A step, which mends what is overdue or notably apart.
    Step,
    /// A call that only borrows the model, and so can mend nothing. It looks for real differences.
    Reduce,
    /// A flush, which mends every difference.
    Flush,
    /// A save, which mends every difference in its copy of the model.
    Save,
}

/// What one rank tells the others of its replica.
#[derive(Serialize, Deserialize)]
struct Report {
    /// A checksum of the parameters' paths, shapes and types.
    model: u32,
    parameters: Vec<Option<Summary>>,
}

#[derive(Serialize, Deserialize)]
struct Summary {
    checksum: u64,
    /// Whether to compare it in full, however small the gap is.
    is_due: bool,
    /// Empty if it is due.
    sample: Vec<f32>,
}

impl ReplicaCheck {
    /// Collective. Returns rank 0's weights for the parameters to mend. `read` gives the chosen
    /// weights, as they are after so many `exchanges`.
    ///
    /// # Errors
    ///
    /// If rounding cannot explain a difference. The error names the parameter.
    pub fn reconcile(
        &mut self,
        occasion: Occasion,
        parameters: &[Parameter],
        exchanges: u64,
        read: impl FnOnce(&[bool]) -> Result<Flat>,
        worker: &Worker,
    ) -> Result<Flat> {
        if !self.is_on {
            return Ok(Flat::new());
        }
        let (mut weights, mut samples) = (Flat::new(), Vec::new());
        let report = read(&self.watched(parameters)).and_then(|own| {
            (samples, weights) = (Sample::of_each(&own, exchanges)?, own);
            self.report(occasion, parameters, &weights, &samples)
        });
        let reports = worker.all_gather(Call::Compare, report)?;
        // The agreement that comes next says how the models differ.
        if reports
            .iter()
            .any(|report| report.model != reports[0].model)
        {
            return Ok(Flat::new());
        }
        self.candidates.fill(None);

        let mut equal_again = Vec::new();
        for (index, parameter) in parameters.iter().enumerate() {
            let summaries = reports
                .iter()
                .map(|report| report.parameters.get(index)?.as_ref());
            // Only a parameter that every rank trains has to be equal.
            let summaries: Vec<&Summary> = summaries.collect::<Option<_>>().unwrap_or_default();
            let differs = summaries
                .iter()
                .any(|one| one.checksum != summaries[0].checksum);
            let is_mended = differs && is_worth_mending(&summaries, parameter);
            weights[index].take_if(|_| !is_mended);
            if !differs || is_mended && matches!(occasion, Occasion::Step | Occasion::Flush) {
                equal_again.push(index);
            }
        }
        if weights.iter().any(Option::is_some) {
            weights = self.copy_from_first(weights, parameters, &samples, worker)?;
        }
        for index in equal_again {
            self.baselines[index] = samples[index].take();
        }
        Ok(weights)
    }

    fn report(
        &self,
        occasion: Occasion,
        parameters: &[Parameter],
        weights: &Flat,
        samples: &[Option<Sample>],
    ) -> Result<Report> {
        let summary = |(index, checksum): (usize, Option<u64>)| {
            let (checksum, sample) = checksum.zip(samples[index].as_ref())?;
            let since = self.baselines[index]
                .as_ref()
                .map_or(0, |then| then.exchanges);
            let is_due = match occasion {
                Occasion::Step => sample.exchanges >= since + MEND_INTERVAL,
                Occasion::Reduce => false,
                Occasion::Flush | Occasion::Save => true,
            };
            let values = sample.values.iter().filter(|_| !is_due);
            Some(Summary {
                checksum,
                is_due,
                sample: values.map(|&value| value as f32).collect(),
            })
        };
        Ok(Report {
            model: crc32fast::hash(parameters::describe(parameters).0.concat().as_bytes()),
            parameters: checksums(weights)?
                .into_iter()
                .enumerate()
                .map(summary)
                .collect(),
        })
    }

    /// Collective. Rank 0's values for each of `weights`, if every rank's are that but for rounding.
    fn copy_from_first(
        &self,
        weights: Flat,
        parameters: &[Parameter],
        samples: &[Option<Sample>],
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
                let Some((own, now)) = own.zip(samples[index].as_ref()) else {
                    continue;
                };
                let (parameter, device, own) = (&parameters[index], own.device(), download(own)?);
                let (precision, own) = (parameter.precision(), own.as_bytes());
                let first = (rest.split_off(..own.len()))
                    .ok_or_else(|| Error::bytes_from(0, "the weights do not fit the model"))?;
                let gap = Gap::between(precision.values(own).zip(precision.values(first)));
                if !gap.is_rounding(parameter, self.baselines[index].as_ref(), now) {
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

/// Every rank has the same summaries, and so comes to the same answer.
fn is_worth_mending(summaries: &[&Summary], parameter: &Parameter) -> bool {
    let is_far = |summary: &Summary| {
        let pairs = summary.sample.iter().zip(&summaries[0].sample);
        Gap::between(pairs.map(|(&own, &first)| (own.into(), first.into()))).is_notable(parameter)
    };
    summaries
        .iter()
        .any(|summary| summary.is_due || is_far(summary))
}
