//! A checkpoint that only rank 0 writes and reads. One rename commits the state of every rank.

use std::path::Path;
use std::thread;

use burn::module::Module;
use serde::Serialize;

use super::file::{File, at};
use super::folder;
use super::manifest::{self, Manifest};
use super::mark::Mark;
use super::pack::Packer;
use super::reader::{Location, StateReader};
use super::state::weights;
use super::writer::Writer;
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

    let saved = thread::scope(|scope| {
        let begin = || {
            shards::refuse_other_run(root, job.run)?;
            let draft = folder::begin(
                root,
                packer.manifest(progress, root)?,
                job.reducer.membership().id,
            )?;
            let writer = Writer::start(draft, root, scope)?;
            for file in packer.shared()? {
                writer.write(file.name.clone(), file.encode(root)?);
            }
            Ok(writer)
        };
        // The other ranks copy their files meanwhile.
        let (mut writer, mut own) = (None, Vec::<File>::new());
        let names = (worker.rank() == 0)
            .then(begin)
            .transpose()
            .and_then(|begun| {
                (writer, own) = (begun, packer.own(worker.rank(), differs)?);
                Ok(Vec::from_iter(own.iter().map(|file| file.name.clone())))
            });
        let (names, mut own) = (worker.all_gather(Call::Save, names)?, own.into_iter());
        for (rank, names) in names.into_iter().enumerate() {
            for name in names {
                let encode = || Ok(own.next().expect("it has named it").encode(root)?.to_vec());
                let bytes = worker.transfer(Call::Save, rank, Receiver::Only(0), encode)?;
                if let Some((writer, bytes)) = writer.as_ref().zip(bytes) {
                    writer.write(name, Box::new(bytes));
                }
            }
        }
        let commit = |writer: Writer| folder::commit(writer.finish()?, root);
        worker.all_ok(Call::Save, writer.map_or(Ok(()), commit))
    });
    let mark = Mark {
        run: job.run,
        steps: job.reducer.counts().steps,
    };
    saved.inspect(|()| mark.leave(root, folder::newest_in(root) == Some(mark)))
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
