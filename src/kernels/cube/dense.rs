//! Adds uncompressed payloads.

use burn::backend::cubecl::dtype_to_storage_type;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::launch::{Grid, allocate, buffer, lanes_for};

/// The sum of the consecutive rows of `len` values, from the first to the last.
pub(crate) fn add_rows(rows: CubeTensor, len: usize) -> CubeTensor {
    let rows = into_contiguous(rows);
    let sums = allocate(&rows, len, rows.dtype);
    let lanes = lanes_for(&[&rows, &sums], len);
    let Grid { count, dim } = Grid::covering(&rows, len / lanes);
    let float = dtype_to_storage_type(rows.dtype);
    sum_rows::launch(
        &rows.client,
        count,
        dim,
        lanes,
        buffer(&rows),
        buffer(&sums),
        float,
    );
    sums
}

#[cube(launch)]
fn sum_rows<F: Float, N: Size>(
    rows: &[Vector<F, N>],
    sums: &mut [Vector<F, N>],
    #[define(F)] _type: ElemType,
) {
    let len = sums.len();
    if ABSOLUTE_POS < len {
        let mut sum = rows[ABSOLUTE_POS];
        for index in range_stepped(ABSOLUTE_POS + len, rows.len(), len) {
            sum += rows[index];
        }
        sums[ABSOLUTE_POS] = sum;
    }
}
