//! Encodes and decodes [`BandFormat`].
//!
//! An encoder reads a tile twice. A team of units takes a group of rows, and each unit some *quads* of
//! four neighbouring columns. So a unit has whole words of codes and of factors to itself.

mod decode;
mod scaled;
mod signs;
mod tile;

use burn::backend::cubecl::dtype_to_storage_type;
use burn::tensor::DType;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;

use self::tile::{ROWS, Teams};
use super::columns::ColumnTable;
use super::cube_shape::CubeShape;
use super::launch::{Grid, allocate, buffer, lanes_for, scalar, writable};
use crate::layout::{BandFormat, Columns, WriteMode};

fn table_of(like: &CubeTensor, bands: &Columns, format: BandFormat) -> ColumnTable {
    ColumnTable::new(like, bands, |len| {
        let stacks = format.rows(len).div_ceil(ROWS) * format.width;
        [format.record_words(len), stacks]
    })
}

/// A power of two that divides the length of every row, also of a short one.
fn common_row_len(table: &ColumnTable, format: BandFormat) -> usize {
    1 << (format.width | table.common_len()).trailing_zeros()
}

/// Encodes `scale * values + addend`. Returns the records, and the error in place of `values`.
pub(crate) fn encode(
    values: CubeTensor,
    scale: f64,
    addend: CubeTensor,
    bands: &Columns,
    format: BandFormat,
) -> (CubeTensor, CubeTensor) {
    let input = into_contiguous(addend);
    let residual = writable(values, WriteMode::Add);
    let records = allocate(&input, format.words(bands), DType::U32);
    let table = table_of(&input, bands, format);
    let shape = CubeShape::of(&input, format.precision);
    let teams = Teams::among(shape.units);
    let shape = shape.with_units(teams.count * teams.members);
    let (tiles, is_signs) = (table.count * format.tiles(), format.bits == 1);
    let cubes = if is_signs {
        tiles
    } else {
        tiles.div_ceil(teams.count)
    };
    let Grid { count, dim } = Grid::of_cubes(&input, cubes, shape.units);
    let launch = match is_signs {
        true => signs::encode_signs::launch_unchecked,
        false => scaled::encode_scaled::launch_unchecked,
    };
    // SAFETY: a unit clamps its reads to its band and writes only what is live in it, and the table
    // covers the tensors.
    unsafe {
        launch(
            &input.client,
            count,
            dim,
            lanes_for(&[&input, &residual], common_row_len(&table, format)),
            buffer(&input),
            buffer(&residual),
            buffer(&records),
            table.argument(),
            scalar(scale, format.precision),
            format.width,
            format.bits,
            teams,
            shape,
            dtype_to_storage_type(input.dtype),
        );
    }
    (records, residual)
}

/// The sum of the payloads in `records`, added in order, in the memory of `values`.
pub(crate) fn decode(
    records: CubeTensor,
    values: CubeTensor,
    bands: &Columns,
    format: BandFormat,
) -> CubeTensor {
    let records = into_contiguous(records);
    let values = writable(values, WriteMode::Overwrite);
    let table = table_of(&values, bands, format);
    let (lanes, payload_words) = (
        lanes_for(&[&values], common_row_len(&table, format)),
        format.words(bands),
    );
    let vectors = bands.sum(|len| format.rows(len).div_ceil(ROWS)) * format.width / lanes;
    let Grid { count, dim } = Grid::covering(&values, vectors);
    assert!(
        records.meta.num_elements().is_multiple_of(payload_words),
        "decode_bands: the records do not fit their bands"
    );
    // SAFETY: a unit's rows and words lie within its band, and the table covers the tensors. No
    // index depends on what the records hold.
    unsafe {
        decode::decode_bands::launch_unchecked(
            &values.client,
            count,
            dim,
            lanes,
            buffer(&records),
            buffer(&values),
            table.argument(),
            vectors,
            format.width,
            payload_words,
            format.bits,
            dtype_to_storage_type(values.dtype),
        );
    }
    values
}
