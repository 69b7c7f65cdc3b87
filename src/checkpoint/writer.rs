//! Writes a checkpoint's files on a thread of its own, while the next ones are packed or travel.

use std::panic::resume_unwind;
use std::path::Path;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::{self, Scope, ScopedJoinHandle};

use super::draft::Draft;
use super::file::{Content, at};
use crate::Result;

type File = (String, Content);

/// Dropping the writer removes the draft, before the scope ends.
pub(super) struct Writer<'scope> {
    files: SyncSender<File>,
    thread: ScopedJoinHandle<'scope, Result<Draft>>,
}

impl<'scope> Writer<'scope> {
    pub fn start(mut draft: Draft, root: &Path, scope: &'scope Scope<'scope, '_>) -> Result<Self> {
        // With no queue, only the file being written and the next are in memory.
        let (files, incoming) = sync_channel::<File>(0);
        let write_all = move || {
            for (name, bytes) in incoming {
                draft.write(&name, &bytes)?;
            }
            Ok(draft)
        };
        let thread = thread::Builder::new()
            .spawn_scoped(scope, write_all)
            .map_err(at(root))?;
        Ok(Self { files, thread })
    }

    /// A failure shows only in [`finish`](Self::finish), so that no rank waits to hear of each write.
    pub fn write(&self, name: String, bytes: Content) {
        let _ = self.files.send((name, bytes));
    }

    pub fn finish(self) -> Result<Draft> {
        drop(self.files);
        self.thread
            .join()
            .unwrap_or_else(|panic| resume_unwind(panic))
    }
}
