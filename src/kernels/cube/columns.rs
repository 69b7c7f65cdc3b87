//! Tells a unit where its column lies, from a small table of the runs of equal columns.

use burn::tensor::{DType, Shape};
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use crate::layout::{Columns, RecordFormat};

// The fields of a table entry.
const FIRST_COLUMN: usize = 0;
const FIRST_VALUE: usize = 1;
const FIRST_WORD: usize = 2;
const COLUMN_LEN: usize = 3;
const CODE_WORDS: usize = 4;
const FIELDS: usize = 5;

pub(super) const BOUNDS: usize = RecordFormat::BOUNDS;

pub(super) struct ColumnTable {
    pub runs: CubeTensor,
    pub count: usize,
    pub longest: usize,
}

impl ColumnTable {
    pub fn upload(like: &CubeTensor, columns: &Columns, format: RecordFormat) -> Self {
        let mut table = Vec::with_capacity(FIELDS * columns.runs().len());
        let (mut count, mut value, mut word, mut longest) = (0, 0, 0, 0);
        for run in columns.runs() {
            let len = run.column_len;
            table.extend(
                [count, value, word, len, format.code_words(len)].map(|field| field as u32),
            );
            count += run.count;
            value += run.count * len;
            word += run.count * format.record_words(len);
            longest = longest.max(len);
        }
        let (client, device) = (like.client.clone(), like.device.clone());
        let handle = client.create_from_slice(bytemuck::cast_slice(&table));
        let shape = Shape::new([table.len()]);
        let runs = CubeTensor::new_contiguous(client, device, shape, handle, DType::U32);
        Self {
            runs,
            count,
            longest,
        }
    }
}

#[derive(CubeType)]
pub(super) struct Column {
    /// The index of its first value.
    pub start: usize,
    pub len: usize,
    /// The index of its record's first word.
    pub record: usize,
    pub code_words: usize,
}

#[cube]
pub(super) fn column_at(runs: &[u32], index: usize) -> Column {
    let run = find_run(runs, index, FIRST_COLUMN);
    column_in_run(runs, run, index - runs[run + FIRST_COLUMN] as usize)
}

#[cube]
pub(super) fn column_of_value(runs: &[u32], index: usize) -> Column {
    let run = find_run(runs, index, FIRST_VALUE);
    let offset = index - runs[run + FIRST_VALUE] as usize;
    column_in_run(runs, run, offset / runs[run + COLUMN_LEN] as usize)
}

#[cube]
fn column_in_run(runs: &[u32], run: usize, index: usize) -> Column {
    let len = runs[run + COLUMN_LEN] as usize;
    let code_words = runs[run + CODE_WORDS] as usize;
    Column {
        start: runs[run + FIRST_VALUE] as usize + index * len,
        len,
        record: runs[run + FIRST_WORD] as usize + index * (BOUNDS + code_words),
        code_words,
    }
}

/// Where in the table the last entry starts whose `field` is at most `key`.
#[cube]
fn find_run(runs: &[u32], key: usize, #[comptime] field: usize) -> usize {
    let mut low = 0usize;
    let mut high = runs.len() / FIELDS;
    while high - low > 1 {
        let middle = (low + high) / 2;
        if runs[middle * FIELDS + field] as usize <= key {
            low = middle;
        } else {
            high = middle;
        }
    }
    low * FIELDS
}
