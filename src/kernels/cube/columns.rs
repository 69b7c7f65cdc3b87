//! Tells a unit where its column lies, from a small table of the runs of equal columns.

use burn::tensor::{DType, Shape};
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use crate::layout::{Columns, RecordFormat, SparseFormat};

/// What an index counts. A table entry holds, for each of these, the run's first index and then
/// how many a column has.
pub(super) const COLUMNS: usize = 0;
const VALUES: usize = 2;
pub(super) const WORDS: usize = 4;
pub(super) const ITEMS: usize = 6;
const FIELDS: usize = 8;

pub(super) const BOUNDS: usize = RecordFormat::BOUNDS;

pub(super) struct ColumnTable {
    pub runs: CubeTensor,
    pub count: usize,
    pub longest: usize,
}

impl ColumnTable {
    pub fn quantized(like: &CubeTensor, columns: &Columns, format: RecordFormat) -> Self {
        Self::upload(like, columns, |len| {
            [format.record_words(len), format.code_words(len)]
        })
    }

    pub fn sparse(like: &CubeTensor, columns: &Columns, format: SparseFormat) -> Self {
        Self::upload(like, columns, |len| {
            [format.record_words(len), format.entries(len)]
        })
    }

    fn upload(
        like: &CubeTensor,
        columns: &Columns,
        words_and_items: impl Fn(usize) -> [usize; 2],
    ) -> Self {
        let mut table = Vec::with_capacity(FIELDS * columns.runs().len());
        let (mut firsts, mut longest) = ([0; 4], 0);
        for run in columns.runs() {
            let [words, items] = words_and_items(run.column_len);
            for (first, size) in firsts.iter_mut().zip([1, run.column_len, words, items]) {
                table.extend([*first as u32, size as u32]);
                *first += run.count * size;
            }
            longest = longest.max(run.column_len);
        }
        let (client, device) = (like.client.clone(), like.device.clone());
        let handle = client.create_from_slice(bytemuck::cast_slice(&table));
        let shape = Shape::new([table.len()]);
        let runs = CubeTensor::new_contiguous(client, device, shape, handle, DType::U32);
        Self {
            runs,
            count: firsts[0],
            longest,
        }
    }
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
    /// The code words of a quantized record, or the entries of a sparse one.
    pub items: usize,
}

#[cube]
pub(super) fn column_at(runs: &[u32], index: usize) -> Column {
    column_of(runs, index, COLUMNS)
}

/// The column that holds number `index` of what `counted` names.
#[cube]
pub(super) fn column_of(runs: &[u32], index: usize, #[comptime] counted: usize) -> Column {
    let mut low = 0usize;
    let mut high = runs.len() / FIELDS;
    while high - low > 1 {
        let middle = (low + high) / 2;
        if runs[middle * FIELDS + counted] as usize <= index {
            low = middle;
        } else {
            high = middle;
        }
    }
    let run = low * FIELDS;
    let column = (index - runs[run + counted] as usize) / runs[run + counted + 1] as usize;
    Column {
        index: first(runs, run + COLUMNS, column),
        start: first(runs, run + VALUES, column),
        len: runs[run + VALUES + 1] as usize,
        record: first(runs, run + WORDS, column),
        first_item: first(runs, run + ITEMS, column),
        items: runs[run + ITEMS + 1] as usize,
    }
}

#[cube]
fn first(runs: &[u32], field: usize, column: usize) -> usize {
    runs[field] as usize + column * runs[field + 1] as usize
}
