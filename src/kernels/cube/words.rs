//! Shares out the code words of quantized records among units.
//!
//! A unit per word touches neighbouring values only if a column has enough words. With fewer,
//! several units share a word and take its slots in turn.

use cubecl::prelude::*;

use super::columns::{Column, ColumnTable, column_at};
use crate::layout::RecordFormat;

/// A team is `words * sharers` units, and it takes `per_column` of them to cover a column.
#[derive(CubeType, CubeLaunch, Clone, Copy)]
pub(super) struct Teams {
    pub columns: usize,
    pub per_column: usize,
    pub words: usize,
    pub sharers: usize,
}

impl Teams {
    /// Teams of at most `units`, a power of two.
    pub fn of(table: &ColumnTable, format: RecordFormat, units: usize) -> Self {
        let all_words = format.code_words(table.longest);
        let words = all_words.next_power_of_two().min(units);
        let slots = table.longest.div_ceil(all_words);
        Self {
            columns: table.count,
            per_column: all_words.div_ceil(words),
            words,
            sharers: slots.next_power_of_two().min(units / words),
        }
    }

    pub fn units(self) -> usize {
        self.words * self.sharers
    }

    pub fn argument(self) -> TeamsLaunch {
        TeamsLaunch::new(self.columns, self.per_column, self.words, self.sharers)
    }
}

/// This unit's place in the work.
#[derive(CubeType)]
pub(super) struct Seat {
    pub column: Column,
    /// It may lie beyond the column's last word.
    pub word: usize,
    /// Its first slot.
    pub sharer: usize,
    pub has_column: bool,
}

/// Seats the units of a launch that has `teams_per_column` teams for each column.
#[cube]
pub(super) fn take_seat(
    runs: &[u32],
    teams: &Teams,
    teams_per_column: usize,
    #[comptime] units: usize,
) -> Seat {
    let (unit, size) = (UNIT_POS as usize, teams.words * teams.sharers);
    // Grouped so that no product outgrows 32 bits when there are many short columns.
    let team = CUBE_POS * (units / size) + unit / size;
    Seat {
        column: column_at(runs, team / teams_per_column),
        word: team % teams_per_column * teams.words + unit % teams.words,
        sharer: unit % size / teams.words,
        has_column: team / teams_per_column < teams.columns,
    }
}
