use std::any::Any;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// Consecutive columns of one length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Run {
    pub column_len: usize,
    pub count: usize,
}

type DeviceTables = Vec<Box<dyn Any + Send>>;

/// How a flat tensor is cut into columns.
///
/// A matrix is one run. A bucket of gradients has several, since each ends in a short column.
#[derive(Clone, Debug, Default)]
pub(crate) struct Columns {
    runs: Vec<Run>,
    #[cfg_attr(not(feature = "_cube"), allow(dead_code))]
    device_tables: Arc<Mutex<DeviceTables>>,
}

impl Columns {
    pub fn uniform(count: usize, column_len: usize) -> Self {
        let mut columns = Self::default();
        columns.push(count, column_len);
        columns
    }

    pub fn blocks(len: usize, block: usize) -> Self {
        let mut columns = Self::default();
        columns.push_blocks(len, block);
        columns
    }

    /// Appends `len` values as columns of `block` values and, if some are left, a shorter one.
    pub fn push_blocks(&mut self, len: usize, block: usize) {
        self.push(len / block, block);
        self.push((len % block).min(1), len % block);
    }

    pub fn append(&mut self, more: &Self) {
        for run in &more.runs {
            self.push(run.count, run.column_len);
        }
    }

    fn push(&mut self, count: usize, column_len: usize) {
        match self.runs.last_mut() {
            _ if count == 0 => {}
            Some(last) if last.column_len == column_len => last.count += count,
            _ => self.runs.push(Run { column_len, count }),
        }
    }

    /// Where GPU kernels keep what they have uploaded about these columns. Clones share it.
    #[cfg_attr(not(feature = "_cube"), allow(dead_code))]
    pub fn device_tables(&self) -> MutexGuard<'_, DeviceTables> {
        let tables = self.device_tables.lock();
        tables.unwrap_or_else(PoisonError::into_inner)
    }

    pub fn runs(&self) -> &[Run] {
        &self.runs
    }

    /// Each column's length.
    pub fn lens(&self) -> impl Iterator<Item = usize> {
        self.runs
            .iter()
            .flat_map(|run| std::iter::repeat_n(run.column_len, run.count))
    }

    /// The sum over all columns of a function of their length.
    pub fn sum(&self, of_len: impl Fn(usize) -> usize) -> usize {
        let per_run = |run: &Run| run.count * of_len(run.column_len);
        self.runs.iter().map(per_run).sum()
    }

    pub fn values(&self) -> usize {
        self.sum(|len| len)
    }
}
