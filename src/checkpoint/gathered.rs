//! A checkpoint that only rank 0 writes and reads. One rename commits the state of every rank.

use std::path::Path;

use burn::module::Module;
use serde::Serialize;

use super::file::{File, at};
use super::folder;
use super::manifest::{self, Manifest};
use super::mark::Mark;
use super::pack::Packer;
use super::reader::{Location, StateReader};
use super::state::weights;
use super::{Job, shards};
use crate::comm::{Call, Receiver};
use crate::{Error, Result, Worker};

/// Collective. The caller must have run `meet_to_save`.
pub(crate) fn save(
    job: &Job,
    root: &Path,
    model: &impl Module,
    progress: &impl Serialize,
) -> Result<()> {
    let worker = &job.worker;
    let packer = worker.abort_on_error(Packer::new(job, model))?;
    let ids: Vec<u64> = packer
        .layout
        .parameters
        .iter()
        .map(|one| one.id.val())
        .collect();
    let summary =
        (packer.refuse_overflow(root)).and_then(|()| Ok((weights::checksums(model)?, ids)));
    let (checksums, ids): (Vec<_>, Vec<_>) =
        worker.all_gather(Call::Save, summary)?.into_iter().unzip();
    let packer = packer.under_ids(ids[0].iter().copied());
    let differs = |index| checksums[worker.rank()].get(index) != checksums[0].get(index);

    let begin = || {
        shards::refuse_other_run(root, job.run)?;
        let mut draft = folder::begin(
            root,
            packer.manifest(progress, root)?,
            job.reducer.membership().id,
        )?;
        // One file follows another, so that their copies never add up in memory.
        packer
            .shared()?
            .into_iter()
            .try_for_each(|file| draft.write(file))?;
        packer
            .own(0, differs)?
            .into_iter()
            .try_for_each(|file| draft.write(file))?;
        Ok(draft)
    };
    // The other ranks copy their files meanwhile.
    let (mut draft, mut own) = (None, Vec::<File>::new());
    let begun = match worker.rank() {
        0 => begin().map(|begun| draft = Some(Ok(begun))),
        rank => packer.own(rank, differs).map(|files| own = files),
    };
    let names = begun.map(|()| Vec::from_iter(own.iter().map(|file| file.name.clone())));
    let (names, mut own) = (worker.all_gather(Call::Save, names)?, own.into_iter());
    for (rank, names) in names.into_iter().enumerate() {
        for name in names {
            let encode = || own.next().expect("it has named it").encode(root);
            let bytes = worker.transfer(Call::Save, rank, Receiver::Only(0), encode)?;
            // A failure shows only at the end, so that no rank waits to hear of each write.
            if let Some((Ok(open), bytes)) = draft.as_mut().zip(bytes)
                && let Err(error) = open.write(File::new(name, || Ok(bytes)))
            {
                draft = Some(Err(error));
            }
        }
    }
    let saved = worker.all_ok(
        Call::Save,
        draft.map_or(Ok(()), |draft| folder::commit(draft?, root)),
    );
    let mark = Mark {
        run: job.run,
        steps: job.reducer.counts().steps,
    };
    saved?;
    mark.leave(root, folder::newest_in(root) == Some(mark));
    worker.all_ok(Call::Save, shards::supersede(root, mark.run, mark.steps))
}

/// The number of the newest checkpoint that this rank sees. Only rank 0 must be able to look.
pub(super) fn newest(root: &Path, worker: &Worker) -> Result<Option<u64>> {
    match folder::list(root) {
        Err(_) if worker.rank() > 0 => Ok(None),
        numbers => numbers.map(|numbers| numbers.last().copied()),
    }
}

/// Collective. `seen` has each rank's [`newest`].
pub(super) fn open<'a>(
    root: &Path,
    seen: &[Option<u64>],
    worker: &'a Worker,
) -> Result<Option<StateReader<'a>>> {
    // Without a shared disk, rank 0 may have come up on another machine than last time.
    if let Some(rank) = seen.iter().position(|&other| other > seen[0]) {
        let path = folder::path_of(root, seen[rank].unwrap_or_default());
        let reason = format!(
            "rank {rank} has it and rank 0 does not; copy it to the machine of rank 0, or \
             delete it if it is from another run"
        );
        return Err(Error::checkpoint(&path, reason));
    }
    let Some(home) = seen[0].map(|number| folder::path_of(root, number)) else {
        return Ok(None);
    };
    let path = home.join(manifest::NAME);
    let read = || manifest::read(&path);
    let bytes = worker.transfer(Call::Load, 0, Receiver::All, read)?;
    let manifest = Manifest::from_bytes(&bytes.unwrap_or_default()).map_err(at(&path));
    let manifest = worker.all_ok(Call::Load, manifest)?;
    Ok(Some(StateReader {
        // Each has a file, so a higher count is wrong, and fails at the first that is missing.
        parts: (0..manifest.ranks.min(manifest.files.len() + 1)).collect(),
        files: Location::list(&manifest, &home, 0).collect(),
        read: Box::new(folder::read),
        manifest,
        home,
        worker,
    }))
}
