//! How a part of a job saves and loads itself.

use crate::checkpoint::file::File;
use crate::checkpoint::reader::StateReader;
use crate::collective::Policy;
use crate::features::FrozenChecksums;
use crate::model::Parameter;
use crate::reduce::Slot;
use crate::{Result, Worker};

/// A part of a job that has files of its own names in a checkpoint.
pub(in crate::checkpoint) trait Stateful {
    /// What takes this part's place, once every part has loaded on every rank.
    type Loaded;

    /// It is called once for the shared files, and once for each rank's own.
    fn save(&self, writer: &mut StateWriter, layout: &Layout) -> Result<()>;

    /// Collective. It changes nothing. An older checkpoint may lack this part's files.
    fn load(&self, reader: &StateReader, layout: &Layout) -> Result<Self::Loaded>;
}

/// Takes the files of a save. They must own their values, since another thread may encode them.
pub(crate) struct StateWriter<'a> {
    /// The rank whose own files are wanted, or `None` for the shared ones.
    pub(in crate::checkpoint) rank: Option<usize>,
    /// The name of the extra that is being saved, if one is.
    pub(in crate::checkpoint) extra: &'a str,
    pub(in crate::checkpoint) files: Vec<File>,
}

/// The model and the ranks that a part is saved from, or loaded for.
pub(in crate::checkpoint) struct Layout<'a> {
    pub parameters: Vec<Parameter>,
    pub slots: Vec<Slot>,
    pub policy: Policy,
    pub worker: &'a Worker,
    /// Whether the method has a place for a delayed mean.
    pub has_delay: bool,
    /// In a save, the frozen tensors that it leaves out, if it may.
    pub left_out: Option<FrozenChecksums>,
}
