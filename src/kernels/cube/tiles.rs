//! Shares out the values of quantized records among units.
//!
//! A column is a table with a row for each slot and a place in it for each code word. A team takes
//! a tile of it: every slot of some words. Neighbouring units take neighbouring vectors of words,
//! and several *sharers* take the slots of one word in turn.

use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::columns::{Column, ColumnTable, Table, column_at};
use super::cube_shape::CubeShape;
use super::launch::{Grid, lanes_for};
use crate::layout::RecordFormat;

/// They stay in registers, and their loads are in flight together.
const VALUES_PER_UNIT: usize = 16;

/// The vectors that one unit takes: `slots` for each of `words` vectors of words.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Share {
    pub lanes: usize,
    pub slots: usize,
    pub words: usize,
}

impl Share {
    pub fn vectors(self) -> usize {
        self.slots * self.words
    }
}

/// A team has `2^team_bits` units, of which `2^word_bits` lie side by side.
#[derive(CubeType, CubeLaunch, Clone, Copy)]
pub(super) struct Teams {
    pub per_column: usize,
    pub word_bits: usize,
    pub team_bits: usize,
}

pub(super) struct Tiling {
    pub shape: CubeShape,
    pub share: Share,
    pub teams: Teams,
    /// Of all columns.
    pub tiles: usize,
}

impl Tiling {
    /// `tensors` are all that hold the columns' values.
    pub fn of(tensors: &[&CubeTensor], table: &ColumnTable, format: RecordFormat) -> Self {
        let shape = CubeShape::of(tensors[0], format.precision);
        let lanes = lanes_for(tensors, table.common_len().min(table.common_items()));
        let vectors = VALUES_PER_UNIT / lanes;
        // A cube must cover every slot, however few units it has.
        let slots = vectors
            .max(format.slots() / shape.units)
            .min(format.slots());
        let words = vectors.div_ceil(slots);

        let sharers = format.slots().min(table.longest).div_ceil(slots);
        let sharers = sharers.next_power_of_two();
        let across = (format.code_words(table.longest) / lanes).div_ceil(words);
        let side_by_side = across.next_power_of_two().min(shape.units / sharers);
        let per_column = across.div_ceil(side_by_side);
        Self {
            shape,
            share: Share {
                lanes,
                slots,
                words,
            },
            teams: Teams {
                per_column,
                word_bits: side_by_side.ilog2() as usize,
                team_bits: (side_by_side * sharers).ilog2() as usize,
            },
            tiles: table.count * per_column,
        }
    }

    pub fn grid(&self, like: &CubeTensor) -> Grid {
        let cubes = self
            .tiles
            .div_ceil(self.shape.units >> self.teams.team_bits);
        Grid::of_cubes(like, cubes, self.shape.units)
    }

    pub fn argument(&self) -> TeamsLaunch {
        let teams = self.teams;
        TeamsLaunch::new(teams.per_column, teams.word_bits, teams.team_bits)
    }
}

/// The part of a tile that this unit works on.
#[derive(CubeType)]
pub(super) struct Role {
    /// Teams beyond the last tile get the last column, and nothing in it.
    pub column: Column,
    pub tile: usize,
    pub has_tile: bool,
    /// Whether it is the first unit of a team that has a tile.
    pub is_leader: bool,
    pub sharer: usize,
    sharers: usize,
    first_word: usize,
    side_by_side: usize,
}

/// Where one of a unit's vectors lies.
#[derive(CubeType)]
pub(super) struct Place {
    /// Whether the column reaches this far.
    pub is_live: bool,
    /// Among all vectors. If it is not live, this is the column's first, so it can always be read.
    pub index: usize,
    /// The same if it is live. A store through it holds no address from an earlier load.
    pub live_index: usize,
    pub slot: usize,
}

#[cube]
pub(super) fn role_of(
    table: &Table,
    teams: &Teams,
    #[comptime] share: Share,
    #[comptime] shape: CubeShape,
) -> Role {
    let unit = UNIT_POS as usize;
    let (size, side_by_side) = (1usize << teams.team_bits, 1usize << teams.word_bits);
    // Grouped so that no product outgrows 32 bits when there are many short columns.
    let tile = CUBE_POS * (shape.units.runtime() >> teams.team_bits) + (unit >> teams.team_bits);
    let (column, member) = (tile / teams.per_column, unit & (size - 1));
    let in_column = tile - column * teams.per_column;
    Role {
        column: column_at(table, min(column, table.columns - 1)),
        tile,
        has_tile: column < table.columns,
        is_leader: column < table.columns && member == 0,
        sharer: member >> teams.word_bits,
        sharers: size >> teams.word_bits,
        first_word: in_column * side_by_side * share.words + (unit & (side_by_side - 1)),
        side_by_side,
    }
}

/// The first word of a unit's vector of words number `turn`. It may lie beyond the column's last.
#[cube]
pub(super) fn word_of(role: &Role, turn: usize, #[comptime] share: Share) -> usize {
    (role.first_word + turn * role.side_by_side) * share.lanes
}

/// Where a unit's vector number `turn` lies.
#[cube]
pub(super) fn place_of(role: &Role, turn: usize, #[comptime] share: Share) -> Place {
    let column = &role.column;
    let word = word_of(role, turn / share.slots, share);
    let slot = role.sharer + turn % share.slots * role.sharers;
    let offset = slot * column.items + word;
    let is_live = role.has_tile && word < column.items && offset < column.len;
    Place {
        is_live,
        index: (column.start + select(is_live, offset, 0)) / share.lanes,
        live_index: (column.start + offset) / share.lanes,
        slot,
    }
}

#[cfg(test)]
mod tests {
    use burn::tensor::{DType, Shape};

    use crate::kernels::cube::launch::test_tensor;
    use crate::kernels::cube::{quantize::quantize, unquantize::unquantize};
    use crate::layout::{Columns, Precision, RecordFormat, Statistic, WriteMode};

    /// The bytes of the records, the residual and the decoded values.
    fn round_trip(values: &[f32], columns: &Columns, bits: u32) -> [Vec<u8>; 3] {
        let upload = || test_tensor(values, Shape::new([values.len()]), DType::F32);
        let precision = Precision::F32;
        let format = RecordFormat { bits, precision };
        let statistic = [Statistic::Extremes, Statistic::SplitAtZero][usize::from(bits == 1)];
        let (records, left) = quantize(upload(), 1.0, upload(), columns, format, statistic);
        let sums = unquantize(records.clone(), upload(), columns, format, WriteMode::Add);
        [records, left, sums].map(|tensor| {
            let bytes = tensor.client.read_one(tensor.handle).unwrap();
            bytes[..4 * tensor.meta.num_elements()].to_vec()
        })
    }

    /// Tiles are sized for a bucket's longest column. The suite checks single runs against the
    /// reference, and its buckets are too uneven to be read as vectors.
    #[test]
    fn a_bucket_equals_its_columns_alone() {
        for (block, lens) in [(512, [1280, 128, 896]), (8192, [8576, 256, 4096])] {
            let mut columns = Columns::default();
            lens.iter().for_each(|&len| columns.push_blocks(len, block));
            // Small integers add up alike in any order.
            let value = |index: usize| (index * index % 61) as f32 - 25.0;
            let values: Vec<f32> = (0..columns.values()).map(value).collect();
            for bits in [1, 4] {
                let (mut alone, mut rest) = ([const { Vec::new() }; 3], values.as_slice());
                for len in columns.lens() {
                    let column = rest.split_off(..len).unwrap();
                    let parts = round_trip(column, &Columns::uniform(1, len), bits);
                    for (all, part) in alone.iter_mut().zip(parts) {
                        all.extend(part);
                    }
                }
                assert!(
                    round_trip(&values, &columns, bits) == alone,
                    "{bits} bits in {block}"
                );
            }
        }
    }
}
