//! Finds the newest checkpoint in a folder that loads on all ranks.

use std::path::Path;

use burn::module::Module;
use serde::de::DeserializeOwned;

use super::mark::{self, Mark};
use super::reader::StateReader;
use super::shards::{self, Survey, Verdicts};
use super::unpack::unpack;
use super::{Job, Snapshot, gathered};
use crate::comm::{Call, odd_one_out};
use crate::{Error, Result};

/// How a load may go on when the newest checkpoint is not whole.
#[derive(Default)]
pub(crate) struct LoadOptions {
    /// Whether a load may do without the files of some ranks.
    pub lacks_parts: bool,
    /// If a load may take an older checkpoint, it lists here what was wrong with each newer one.
    pub passed_over: Option<Vec<Error>>,
    pub verdicts: Verdicts,
}

/// Collective. `None` if `root` has no checkpoint.
pub(crate) fn load<M: Module, P: DeserializeOwned>(
    job: &Job,
    root: &Path,
    model: &M,
    options: &mut LoadOptions,
) -> Result<Option<Snapshot<M, P>>> {
    let worker = &job.worker;
    let own = gathered::newest(root, worker).map(|newest| {
        (
            job.reducer.id(),
            (newest, (shards::look(root), Mark::all_in(root))),
        )
    });
    let seen = worker.all_gather(Call::Load, own)?;
    odd_one_out(
        &seen,
        |(optimizer, _)| *optimizer,
        |odd, usual| format!("it is loading optimizer {odd}, not {usual}, in order of creation"),
    )?;
    let (newest, (sightings, marks)): (Vec<_>, (Vec<_>, Vec<_>)) =
        seen.into_iter().map(|(_, seen)| seen).unzip();
    let gathered = gathered::open(root, &newest, worker)?;
    let read = |reader: StateReader| {
        let (parts, ranks, steps) = (&reader.parts, reader.manifest.ranks, reader.manifest.steps);
        if parts.len() < ranks && worker.rank() == 0 {
            log::warn!("of {ranks} ranks, only {parts:?} have their residuals after step {steps}");
        }
        unpack(reader, job, job.reducer.policy(), model, false)
    };

    let floor = gathered.as_ref().map(|source| source.manifest.steps);
    let mut faults = Vec::new();
    let mut snapshot = None;
    let (surveys, mut verdicts) = (
        Survey::newest_first(sightings, options.lacks_parts),
        Verdicts::default(),
    );
    let of_gathered = gathered.iter().map(|source| Mark {
        run: source.manifest.run,
        steps: source.manifest.steps,
    });
    let newest = of_gathered
        .chain(surveys.iter().map(Survey::mark))
        .max_by_key(|mark| mark.steps);
    mark::refuse_missing(&marks, newest, root)?;
    for survey in surveys
        .iter()
        .filter(|survey| floor.is_none_or(|steps| survey.is_later_than(steps)))
    {
        if let Some(source) = &gathered {
            survey.refuse_other_run(root, source.manifest.run)?;
        }
        match survey.load(root, worker, &mut verdicts, read) {
            Ok(None) => continue,
            Ok(found) => snapshot = found,
            Err(fault @ Error::Checkpoint { .. }) if options.passed_over.is_some() => {
                faults.push(fault);
                continue;
            }
            Err(error) => return Err(error),
        }
        break;
    }
    if snapshot.is_none() {
        snapshot = gathered.map(read).transpose()?;
    }
    if snapshot.is_none() && !faults.is_empty() {
        return Err(faults.remove(0));
    }
    if snapshot.is_none() {
        surveys
            .iter()
            .try_for_each(|survey| survey.refuse_lost_disk(root))?;
        mark::refuse_missing(&marks, None, root)?;
    }
    (options.passed_over, options.verdicts) = (Some(faults), verdicts);
    Ok(snapshot)
}
