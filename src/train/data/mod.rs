//! Gives each rank its batches. Nothing here talks to another rank.

mod builder;
mod deal;
mod indexed;
mod order;
mod pool;
mod replayed;

pub use builder::{DistributedLoader, DistributedLoaderBuilder};
pub(super) use deal::{Batch, Deal, Loader, Pass, Passed, Shard};
pub(super) use indexed::Indexed;
pub(super) use order::Order;
pub(super) use replayed::{Replayed, batches_of, race, slice_of};

/// Where the batches of the training or of the validation come from.
pub(super) enum Source<B> {
    Indexed(Box<Indexed<B>>),
    Replayed(Replayed<B>),
}

impl<B: Send + 'static> Source<B> {
    pub fn pass(&self, epoch: usize) -> Box<dyn Pass<B> + '_> {
        match self {
            Self::Indexed(source) => Box::new(source.pass(epoch)),
            Self::Replayed(source) => Box::new(source.pass(epoch)),
        }
    }
}
