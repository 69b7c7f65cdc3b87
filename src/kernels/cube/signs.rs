//! Encodes and decodes [`SignFormat`].
//!
//! A cube encodes a tile, which it reads twice: for the factors, and then for the scales and the
//! signs. A team of units takes a group of rows, and each unit some *quads* of four neighbouring
//! columns. So a unit has whole words of signs and of factors to itself.

use burn::backend::cubecl::dtype_to_storage_type;
use burn::tensor::DType;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::bf16::{round_to_bf16, value_of};
use super::columns::{Column, ColumnTable, ITEMS, Table, column_at, column_of};
use super::cube_shape::{CubeShape, sum_over};
use super::floats::divide;
use super::launch::{Grid, WARP, allocate, buffer, lanes_for, scalar, writable};
use crate::layout::{Columns, SignFormat, WriteMode};

const TILE_WIDTH: usize = SignFormat::TILE_WIDTH;
const GROUP_ROWS: usize = SignFormat::GROUP_ROWS;
const GROUPS: usize = SignFormat::BAND_ROWS / GROUP_ROWS;
const GAIN: f32 = SignFormat::GAIN;
const MIN_SCALE: f32 = SignFormat::MIN_SCALE;
const MAX_SCALE: f32 = SignFormat::MAX_SCALE;
const FACTOR_BIAS: u32 = SignFormat::FACTOR_BIAS;
const FACTOR_SHIFT: u32 = SignFormat::FACTOR_SHIFT;
/// Half a step of a factor's code.
const FACTOR_ROUNDING: u32 = 1 << (FACTOR_SHIFT - 1);

const QUAD: usize = 4;
/// The rows that a unit has in hand, so that their loads are in flight together.
const ROWS: usize = 4;

/// How a cube's units share a tile. All are powers of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Teams {
    count: usize,
    members: usize,
    /// Of each unit.
    quads: usize,
    /// Whether a unit's values fit its registers, which takes unrolled loops.
    is_unrolled: bool,
}

impl Teams {
    fn among(most_units: usize) -> Self {
        let count = GROUPS.min(most_units);
        let members = WARP.min(most_units / count);
        Self {
            count,
            members,
            quads: TILE_WIDTH / QUAD / members,
            is_unrolled: members == WARP,
        }
    }
}

fn table_of(like: &CubeTensor, bands: &Columns, format: SignFormat) -> ColumnTable {
    ColumnTable::new(like, bands, |len| {
        let stacks = (len / format.width).div_ceil(ROWS) * format.width;
        [format.record_words(len), stacks]
    })
}

/// Encodes `scale * values + addend`. Returns the records, and the error in place of `values`.
pub(crate) fn encode(
    values: CubeTensor,
    scale: f64,
    addend: CubeTensor,
    bands: &Columns,
    format: SignFormat,
) -> (CubeTensor, CubeTensor) {
    let input = into_contiguous(addend);
    let residual = writable(values, WriteMode::Add);
    let records = allocate(&input, format.words(bands), DType::U32);
    let table = table_of(&input, bands, format);
    let shape = CubeShape::of(&input, format.precision);
    let teams = Teams::among(shape.units);
    let shape = shape.with_units(teams.count * teams.members);
    let Grid { count, dim } = Grid::of_cubes(&input, table.count * format.tiles(), shape.units);
    // SAFETY: a unit clamps its reads to its band and writes only what is live in it, and the table
    // covers the tensors.
    unsafe {
        encode_signs::launch_unchecked(
            &input.client,
            count,
            dim,
            lanes_for(&[&input, &residual], format.width),
            buffer(&input),
            buffer(&residual),
            buffer(&records),
            table.argument(),
            scalar(scale, format.precision),
            format.width,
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
    format: SignFormat,
) -> CubeTensor {
    let records = into_contiguous(records);
    let values = writable(values, WriteMode::Overwrite);
    let table = table_of(&values, bands, format);
    let (lanes, payload_words) = (lanes_for(&[&values], format.width), format.words(bands));
    let vectors = bands.sum(|len| (len / format.width).div_ceil(ROWS)) * format.width / lanes;
    let Grid { count, dim } = Grid::covering(&values, vectors);
    assert!(
        records.meta.num_elements().is_multiple_of(payload_words),
        "decode_signs: the records do not fit their bands"
    );
    // SAFETY: a unit's rows and words lie within its band, and the table covers the tensors. No
    // index depends on what the records hold.
    unsafe {
        decode_signs::launch_unchecked(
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
            dtype_to_storage_type(values.dtype),
        );
    }
    values
}

/// Where a band's values lie, and the parts of its record.
#[derive(CubeType)]
struct Band {
    start: usize,
    width: usize,
    rows: usize,
    signs: usize,
    factors: usize,
    /// Those of one tile.
    scales: usize,
}

#[cube]
fn band_of(column: &Column, width: usize, tile: usize) -> Band {
    let rows = column.len / width;
    let factors = column.record + rows.div_ceil(GROUP_ROWS) * width;
    Band {
        start: column.start,
        width,
        rows,
        signs: column.record,
        factors,
        scales: factors + width.div_ceil(QUAD) + tile * rows.div_ceil(2),
    }
}

/// The column of a unit's value number `own` in a row. It may lie beyond the band.
#[cube]
fn column_number(first_column: usize, own: usize, #[comptime] teams: Teams) -> usize {
    first_column + own / QUAD * comptime!(QUAD * teams.members) + own % QUAD
}

#[cube(launch_unchecked)]
fn encode_signs<F: Float, N: Size>(
    input: &[Vector<F, N>],
    residual: &mut [Vector<F, N>],
    records: &mut [u32],
    table: &Table,
    scale: InputScalar,
    width: usize,
    #[comptime] teams: Teams,
    #[comptime] shape: CubeShape,
    #[define(F)] _type: ElemType,
) {
    let (across, lanes) = (width.div_ceil(TILE_WIDTH), N::value());
    let (number, tile) = (CUBE_POS / across, CUBE_POS % across);
    let mut band = band_of(
        &column_at(table, min(number, table.columns - 1)),
        width,
        tile,
    );
    // A cube beyond the last tile meets the barriers too, and has nothing to write.
    band.rows = select(number < table.columns, band.rows, 0);
    let (team, member) = (
        UNIT_POS as usize / teams.members,
        UNIT_POS as usize % teams.members,
    );
    let first_column = tile * TILE_WIDTH + member * QUAD;
    let owned = comptime!(QUAD * teams.quads);
    let (scale, zero) = (scale.get::<F>(), F::new(0.0f32));

    let mut values = Array::<F>::new(comptime!(ROWS * owned));
    let mut factors = Array::<F>::new(owned);
    #[unroll(teams.is_unrolled)]
    for own in 0..owned {
        factors[own] = zero;
    }
    for turn in 0..comptime!(GROUPS / teams.count) {
        let group = team + turn * teams.count;
        let end = min((group + 1) * GROUP_ROWS, band.rows);
        for first_row in range_stepped(group * GROUP_ROWS, end, ROWS) {
            let corner = (first_row, first_column);
            load::<F, N>(input, &*residual, scale, &band, corner, &mut values, teams);
            #[unroll(teams.is_unrolled)]
            for index in 0..comptime!(ROWS * owned) {
                factors[index % owned] += values[index].abs();
            }
        }
    }
    let tile_width = min(width - tile * TILE_WIDTH, TILE_WIDTH);
    let gain = turn_sums_into_factors::<F>(
        &mut factors,
        records,
        &band,
        first_column,
        tile_width,
        teams,
        shape,
    );

    let mut words = Array::<u32>::new(owned);
    for turn in 0..comptime!(GROUPS / teams.count) {
        let group = team + turn * teams.count;
        #[unroll(teams.is_unrolled)]
        for own in 0..owned {
            words[own] = 0;
        }
        for stack in 0..comptime!(GROUP_ROWS / ROWS) {
            let first_row = group * GROUP_ROWS + stack * ROWS;
            let corner = (first_row, first_column);
            load::<F, N>(input, &*residual, scale, &band, corner, &mut values, teams);
            let scales = fit_scales::<F>(&values, &factors, gain, teams, shape);
            #[unroll]
            for row in 0..ROWS {
                let is_live = first_row + row < band.rows;
                if comptime!(row % 2 == 0) {
                    let pair = scales[row] | (scales[comptime!(row | 1)] << 16);
                    if is_live && member == 0 {
                        records[band.scales + (first_row + row) / 2] = pair;
                    }
                }
                let (size, bit) = (
                    value_of::<F>(scales[row]),
                    1u32 << (stack * ROWS + row) as u32,
                );
                #[unroll(teams.is_unrolled)]
                for vector in 0..comptime!(owned / lanes) {
                    let mut left = Vector::<F, N>::new(zero);
                    #[unroll]
                    for lane in 0..lanes {
                        let own = vector * lanes + lane;
                        let (value, sent) = (values[row * owned + own], size * factors[own]);
                        left.insert(lane, value - select(value < zero, -sent, sent));
                        words[own] |= select(value < zero, bit, 0);
                    }
                    let column = column_number(first_column, vector * lanes, teams);
                    if is_live && column < width {
                        residual[(band.start + (first_row + row) * width + column) / lanes] = left;
                    }
                }
            }
        }
        #[unroll(teams.is_unrolled)]
        for own in 0..owned {
            let column = column_number(first_column, own, teams);
            if group * GROUP_ROWS < band.rows && column < width {
                records[band.signs + group * width + column] = words[own];
            }
        }
    }
}

/// A unit's values in the rows from `corner` on, with zeros for what lies beyond the band.
#[cube]
fn load<F: Float, N: Size>(
    input: &[Vector<F, N>],
    residual: &[Vector<F, N>],
    scale: F,
    band: &Band,
    corner: (usize, usize),
    values: &mut Array<F>,
    #[comptime] teams: Teams,
) {
    let (first_row, first_column) = corner;
    let (owned, lanes) = (comptime!(QUAD * teams.quads), N::value());
    #[unroll]
    for row in 0..ROWS {
        #[unroll(teams.is_unrolled)]
        for vector in 0..comptime!(owned / lanes) {
            let column = column_number(first_column, vector * lanes, teams);
            let is_live = first_row + row < band.rows && column < band.width;
            let offset = select(is_live, (first_row + row) * band.width + column, 0);
            let index = (band.start + offset) / lanes;
            let sum = fma(residual[index], Vector::new(scale), input[index]);
            #[unroll]
            for lane in 0..lanes {
                let value = select(is_live, sum.extract(lane), F::new(0.0f32));
                values[row * owned + vector * lanes + lane] = value;
            }
        }
    }
}

/// Adds up the teams' sums of each column, rounds each over their mean, and writes the codes.
/// Returns what turns a row's weighted sum into its scale. All units of the cube must call it.
#[cube]
fn turn_sums_into_factors<F: Float>(
    sums: &mut Array<F>,
    records: &mut [u32],
    band: &Band,
    first_column: usize,
    tile_width: usize,
    #[comptime] teams: Teams,
    #[comptime] shape: CubeShape,
) -> F {
    let mut totals = Vector::<F, Const<QUAD>>::new(F::new(0.0f32));
    #[unroll(teams.is_unrolled)]
    for quad in 0..teams.quads {
        let mut four = totals;
        #[unroll]
        for lane in 0..QUAD {
            four.insert(lane, sums[quad * QUAD + lane]);
        }
        four = sum_over::<F>(four, teams.members, shape.units, shape);
        #[unroll]
        for lane in 0..QUAD {
            sums[quad * QUAD + lane] = four.extract(lane);
        }
        totals += four;
    }
    let total = lanes_sum::<F>(sum_over::<F>(totals, 1usize, teams.members, shape));
    let per_sum = divide::<F>(F::cast_from(tile_width), max(total, F::new(MIN_SCALE)));

    let mut squares = Vector::<F, Const<QUAD>>::new(F::new(0.0f32));
    #[unroll(teams.is_unrolled)]
    for quad in 0..teams.quads {
        let mut word = 0u32;
        #[unroll]
        for lane in 0..QUAD {
            let bits = u32::reinterpret(f32::cast_from(sums[quad * QUAD + lane] * per_sum));
            let top = (bits + FACTOR_ROUNDING) >> FACTOR_SHIFT;
            let code = min(max(top, FACTOR_BIAS) - FACTOR_BIAS, 0xff);
            let factor = factor_of::<F>(code);
            sums[quad * QUAD + lane] = factor;
            squares.insert(lane, squares.extract(lane) + factor * factor);
            word |= code << (8 * lane as u32);
        }
        let column = column_number(first_column, quad * QUAD, teams);
        if (UNIT_POS as usize) < teams.members && band.rows > 0 && column < band.width {
            records[band.factors + column / QUAD] = word;
        }
    }
    let squares = lanes_sum::<F>(sum_over::<F>(squares, 1usize, teams.members, shape));
    F::new(GAIN) / max(squares, F::new(1.0f32))
}

/// The bf16 scale of each row in hand. All units of the cube must call it.
#[cube]
fn fit_scales<F: Float>(
    values: &Array<F>,
    factors: &Array<F>,
    gain: F,
    #[comptime] teams: Teams,
    #[comptime] shape: CubeShape,
) -> Array<u32> {
    let owned = comptime!(QUAD * teams.quads);
    let mut sums = Vector::<F, Const<ROWS>>::new(F::new(0.0f32));
    #[unroll]
    for row in 0..ROWS {
        let mut sum = F::new(0.0f32);
        #[unroll(teams.is_unrolled)]
        for own in 0..owned {
            sum += values[row * owned + own].abs() * factors[own];
        }
        sums.insert(row, sum);
    }
    sums = sum_over::<F>(sums, 1usize, teams.members, shape);
    let mut codes = Array::<u32>::new(ROWS);
    #[unroll]
    for row in 0..ROWS {
        let scale = f32::cast_from(sums.extract(row) * gain);
        let code = round_to_bf16(min(scale, MAX_SCALE));
        codes[row] = select(scale >= MIN_SCALE, code, 0);
    }
    codes
}

#[cube]
fn lanes_sum<F: Float>(four: Vector<F, Const<4>>) -> F {
    (four.extract(0usize) + four.extract(1usize)) + (four.extract(2usize) + four.extract(3usize))
}

/// The value of the low 8 bits.
#[cube]
fn factor_of<F: Float>(codes: u32) -> F {
    let code = codes & 0xff;
    F::cast_from(f32::reinterpret(select(
        code == 0,
        0,
        (code + FACTOR_BIAS) << FACTOR_SHIFT,
    )))
}

/// A unit takes one vector in each of a few rows.
#[cube(launch_unchecked)]
fn decode_signs<F: Float, N: Size>(
    records: &[u32],
    values: &mut [Vector<F, N>],
    table: &Table,
    vectors: usize,
    width: usize,
    payload_words: usize,
    #[define(F)] _type: ElemType,
) {
    if ABSOLUTE_POS < vectors {
        let lanes = N::value();
        let place = column_of(table, ABSOLUTE_POS * lanes, ITEMS);
        let item = ABSOLUTE_POS * lanes - place.first_item;
        let (first_row, column) = (item / width * ROWS, item % width);
        let band = band_of(&place, width, column / TILE_WIDTH);

        let mut sums = Array::<F>::new(comptime!(ROWS * lanes));
        #[unroll]
        for index in 0..comptime!(ROWS * lanes) {
            sums[index] = F::new(0.0f32);
        }
        for payload in range_stepped(0, records.len(), payload_words) {
            let codes = records[payload + band.factors + column / QUAD];
            let mut scales = Array::<F>::new(ROWS);
            #[unroll]
            for row in 0..ROWS {
                let pair = records[payload + band.scales + min(first_row + row, band.rows - 1) / 2];
                scales[row] = value_of::<F>(pair >> (16 * (row % 2) as u32));
            }
            #[unroll]
            for lane in 0..lanes {
                let factor = factor_of::<F>(codes >> (8 * ((column + lane) % QUAD) as u32));
                let word = payload + band.signs + first_row / GROUP_ROWS * width + column + lane;
                let signs = records[word] >> (first_row % GROUP_ROWS) as u32;
                #[unroll]
                for row in 0..ROWS {
                    let size = scales[row] * factor;
                    sums[row * lanes + lane] += select((signs >> row as u32) & 1 == 1, -size, size);
                }
            }
        }
        #[unroll]
        for row in 0..ROWS {
            let mut vector = Vector::<F, N>::new(F::new(0.0f32));
            #[unroll]
            for lane in 0..lanes {
                vector.insert(lane, sums[row * lanes + lane]);
            }
            if first_row + row < band.rows {
                values[(band.start + (first_row + row) * width + column) / lanes] = vector;
            }
        }
    }
}
