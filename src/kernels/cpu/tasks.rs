//! Cuts work into tasks, and runs them on Rayon's current pool when that pays.

use std::sync::Mutex;

use super::team;
use crate::layout::Columns;

/// Values in a task: tens of microseconds of work.
pub(super) const TASK_LEN: usize = 1 << 16;

/// Below this many values, waking other threads costs more than it saves.
const PARALLEL_LEN: usize = 4 * TASK_LEN;

/// What work of `len` values counts as in a model. Its ops follow each other before the threads sleep, so
/// less is worth sharing.
pub(super) fn in_a_model(len: usize) -> usize {
    len.saturating_mul(18)
}

/// How many tasks keep the threads evenly busy with work that is worth `len` values.
pub(super) fn wanted(len: usize) -> usize {
    if len < PARALLEL_LEN || rayon::current_num_threads() == 1 {
        return 1;
    }
    (2 * rayon::current_num_threads()).min(len / TASK_LEN)
}

/// Runs `work` on every task and returns the results in order. The tasks hold `len` values.
pub(super) fn run<Task: Send, Output: Send>(
    len: usize,
    tasks: impl Iterator<Item = Task>,
    work: impl Fn(Task) -> Output + Send + Sync,
) -> Vec<Output> {
    if wanted(len) == 1 {
        return tasks.map(work).collect();
    }
    let tasks: Vec<Task> = tasks.collect();
    let threads = rayon::current_num_threads().min(tasks.len());
    let mut outputs: Vec<Option<Output>> = tasks.iter().map(|_| None).collect();
    let queue = Mutex::new(tasks.into_iter().zip(&mut outputs));
    let next = || queue.lock().expect("no work is done under the lock").next();
    let take_tasks = || {
        while let Some((task, output)) = next() {
            *output = Some(work(task));
        }
    };
    team::share(threads - 1, &take_tasks);
    let done = |output: Option<Output>| output.expect("the queue is empty");
    outputs.into_iter().map(done).collect()
}

/// Runs a cheap pass of a model over `values`. `work` gets each piece after the index of its first value.
pub(super) fn in_pieces<T: Send>(values: &mut [T], work: impl Fn(usize, &mut [T]) + Send + Sync) {
    const PIECE: usize = TASK_LEN / 8;
    let (len, pieces) = (values.len(), values.chunks_mut(PIECE).enumerate());
    run(in_a_model(len / 2), pieces, |(piece, values)| {
        work(piece * PIECE, values)
    });
}

/// Groups whole columns into tasks, each given as its column length and its column count.
fn column_groups(columns: &Columns) -> impl Iterator<Item = (usize, usize)> {
    columns.runs().iter().flat_map(|run| {
        let group = (TASK_LEN / run.column_len).max(1);
        let firsts = (0..run.count).step_by(group);
        firsts.map(move |first| (run.column_len, group.min(run.count - first)))
    })
}

/// Each task's column length, and its part of the input, the residual and the records.
pub(super) fn encoding_groups<'a, T, W>(
    columns: &Columns,
    record_words: impl Fn(usize) -> usize,
    mut input: &'a [T],
    mut residual: &'a mut [T],
    mut records: &'a mut [W],
) -> impl Iterator<Item = (usize, &'a [T], &'a mut [T], &'a mut [W])> {
    column_groups(columns).map_while(move |(len, count)| {
        let input = input.split_off(..count * len)?;
        let residual = residual.split_off_mut(..count * len)?;
        Some((
            len,
            input,
            residual,
            records.split_off_mut(..count * record_words(len))?,
        ))
    })
}

/// Each task's column length, and its part of the records and the values.
pub(super) fn decoding_groups<'a, T, W>(
    columns: &Columns,
    record_words: impl Fn(usize) -> usize,
    mut records: &'a [W],
    mut values: &'a mut [T],
) -> impl Iterator<Item = (usize, &'a [W], &'a mut [T])> {
    column_groups(columns).map_while(move |(len, count)| {
        let records = records.split_off(..count * record_words(len))?;
        Some((len, records, values.split_off_mut(..count * len)?))
    })
}

/// Cuts slots of `words` values into tiles of `tile_words`. A tile is one stretch of each slot.
pub(super) fn tiles<T>(
    values: &mut [T],
    words: usize,
    tile_words: usize,
) -> impl Iterator<Item = Vec<&mut [T]>> {
    let slots = values.chunks_mut(words);
    let mut slots: Vec<_> = slots.map(|slot| slot.chunks_mut(tile_words)).collect();
    (0..words.div_ceil(tile_words))
        .map(move |_| slots.iter_mut().flat_map(Iterator::next).collect())
}
