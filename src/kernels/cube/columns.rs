//! Tells a unit where its column lies, from a small table of the runs of equal columns.

use burn::tensor::{DType, Shape};
use burn_cubecl::CubeDevice;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use cubecl::server::Handle;

use super::launch::buffer;
use crate::layout::{Columns, RecordFormat, SparseFormat};

/// What an index counts. A table entry holds, for each of these, the run's first index and then
/// how many a column has.
const COLUMNS: usize = 0;
pub(super) const VALUES: usize = 2;
pub(super) const WORDS: usize = 4;
pub(super) const ITEMS: usize = 6;
const FIELDS: usize = 8;

pub(super) const BOUNDS: usize = RecordFormat::BOUNDS;

pub(super) struct ColumnTable {
    runs: CubeTensor,
    entries: Vec<u32>,
    pub count: usize,
    pub longest: usize,
}

impl ColumnTable {
    pub fn quantized(like: &CubeTensor, columns: &Columns, format: RecordFormat) -> Self {
        Self::new(like, columns, |len| {
            [format.record_words(len), format.code_words(len)]
        })
    }

    pub fn sparse(like: &CubeTensor, columns: &Columns, format: SparseFormat) -> Self {
        Self::new(like, columns, |len| {
            [format.record_words(len), format.entries(len)]
        })
    }

    pub fn new(
        like: &CubeTensor,
        columns: &Columns,
        words_and_items: impl Fn(usize) -> [usize; 2],
    ) -> Self {
        let mut entries = Vec::with_capacity(FIELDS * columns.runs().len());
        let (mut firsts, mut longest) = ([0; 4], 0);
        for run in columns.runs() {
            let [words, items] = words_and_items(run.column_len);
            for (first, size) in firsts.iter_mut().zip([1, run.column_len, words, items]) {
                entries.extend([*first as u32, size as u32]);
                *first += run.count * size;
            }
            longest = longest.max(run.column_len);
        }
        let (client, device) = (like.client.clone(), like.device.clone());
        let handle = match columns.runs() {
            // A single run travels in the launch's arguments, which saves an upload.
            [_] => client.empty(size_of_val(entries.as_slice())),
            _ => uploaded_once(like, columns, &entries),
        };
        let shape = Shape::new([entries.len()]);
        Self {
            runs: CubeTensor::new_contiguous(client, device, shape, handle, DType::U32),
            entries,
            count: firsts[0],
            longest,
        }
    }

    /// A number that divides every column's length.
    pub fn common_len(&self) -> usize {
        self.common(VALUES)
    }

    /// A number that divides every column's count of items.
    pub fn common_items(&self) -> usize {
        self.common(ITEMS)
    }

    fn common(&self, counted: usize) -> usize {
        let sizes = self.entries.iter().skip(counted + 1).step_by(FIELDS);
        1 << sizes.fold(0, |all, size| all | size).trailing_zeros()
    }

    pub fn argument(&self) -> TableLaunch {
        let size = |counted: usize| self.entries[counted + 1] as usize;
        TableLaunch::new(
            buffer(&self.runs),
            self.count,
            size(VALUES),
            size(WORDS),
            size(ITEMS),
        )
    }
}

/// A table on a device. It stays with its columns, which a training step uses again and again.
struct Uploaded {
    device: CubeDevice,
    entries: Vec<u32>,
    handle: Handle,
}

fn uploaded_once(like: &CubeTensor, columns: &Columns, entries: &[u32]) -> Handle {
    let (mut tables, device) = (columns.device_tables(), like.device.clone());
    let mut uploads = tables
        .iter()
        .filter_map(|table| table.downcast_ref::<Uploaded>());
    if let Some(same) = uploads.find(|table| table.device == device && table.entries == entries) {
        return same.handle.clone();
    }
    log::trace!("uploading a table of columns");
    let handle = like.client.create_from_slice(bytemuck::cast_slice(entries));
    tables.push(Box::new(Uploaded {
        device,
        entries: entries.to_vec(),
        handle: handle.clone(),
    }));
    handle
}

/// A [`ColumnTable`] in a kernel.
#[derive(CubeType, CubeLaunch)]
pub(super) struct Table {
    runs: Box<[u32]>,
    pub columns: usize,
    first_len: usize,
    first_words: usize,
    first_items: usize,
}

#[derive(CubeType)]
pub(super) struct Column {
    pub index: usize,
    /// The index of its first value.
    pub start: usize,
    pub len: usize,
    /// The index of its record's first word.
    pub record: usize,
    pub first_item: usize,
    /// What its kernels share out, such as the code words of a quantized record.
    pub items: usize,
}

#[cube]
pub(super) fn column_at(table: &Table, index: usize) -> Column {
    column_of(table, index, COLUMNS)
}

/// The column that holds number `index` of what `counted` names.
#[cube]
pub(super) fn column_of(table: &Table, index: usize, #[comptime] counted: usize) -> Column {
    let mut run = Array::<usize>::new(FIELDS);
    #[unroll]
    for field in 0..FIELDS {
        run[field] = 0;
    }
    run[COLUMNS + 1] = 1;
    run[VALUES + 1] = table.first_len;
    run[WORDS + 1] = table.first_words;
    run[ITEMS + 1] = table.first_items;

    let mut low = 0usize;
    let mut high = table.runs.len() / FIELDS;
    if high > 1 {
        while high - low > 1 {
            let middle = (low + high) / 2;
            if table.runs[middle * FIELDS + counted] as usize <= index {
                low = middle;
            } else {
                high = middle;
            }
        }
        #[unroll]
        for field in 0..FIELDS {
            run[field] = table.runs[low * FIELDS + field] as usize;
        }
    }

    let mut column = index - run[counted];
    if comptime!(counted != COLUMNS) {
        column /= run[counted + 1];
    }
    Column {
        index: run[COLUMNS] + column,
        start: run[VALUES] + column * run[VALUES + 1],
        len: run[VALUES + 1],
        record: run[WORDS] + column * run[WORDS + 1],
        first_item: run[ITEMS] + column * run[ITEMS + 1],
        items: run[ITEMS + 1],
    }
}
