//! The register tile that every matmul kernel shares. A kernel only says how to take one step.

use std::hint::black_box;
use std::ops::Range;

use crate::kernels::cpu::panels::LANES;
use crate::kernels::cpu::prefetch::prefetch;

/// How many steps ahead the few-rows kernel asks for its weights.
const AHEAD: usize = 32;
/// From this many rows, widening the weights once pays.
pub(super) const MANY_ROWS: usize = 8;

/// One row's sums for the channels of one panel.
pub(super) type Sums<S> = [S; LANES];

/// Where a row's sums must start, to take off the 128 that every weight carries.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[inline(always)]
pub(super) fn start_of(row: &[i32]) -> i32 {
    let sum_of =
        |&word: &i32| (word << 24 >> 24) + (word << 16 >> 24) + (word << 8 >> 24) + (word >> 24);
    -128 * row.iter().map(sum_of).sum::<i32>()
}

/// Multiplies one word of a row with one step of a panel.
pub(super) trait Dot: Copy {
    type Word;
    type Step;
    type Sum;
    /// A step in registers, ready for several rows.
    type Weights: Copy;
    /// [`Sums`] in registers.
    type Running: Copy;

    /// The most steps between `start` and `finish`.
    const SPAN: usize = usize::MAX;

    fn start(self, sums: &Sums<Self::Sum>) -> Self::Running;
    fn load(self, step: &Self::Step) -> Self::Weights;
    /// By reference, the word is broadcast straight from memory.
    fn add(self, sums: Self::Running, word: &Self::Word, weights: Self::Weights) -> Self::Running;
    fn finish(self, running: Self::Running, sums: &mut Sums<Self::Sum>);
}

/// Equally long lines in one slice: the rows of an input, or panels.
pub(crate) struct Lines<'a, E> {
    elements: &'a [E],
    stride: usize,
    pub count: usize,
    pub len: usize,
}

impl<E> Copy for Lines<'_, E> {}
impl<E> Clone for Lines<'_, E> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<'a, E> Lines<'a, E> {
    #[inline(always)]
    pub fn new(elements: &'a [E], len: usize) -> Self {
        Self {
            elements,
            stride: len,
            count: elements.len() / len,
            len,
        }
    }

    #[inline(always)]
    pub fn line(self, index: usize) -> &'a [E] {
        &self.elements[index * self.stride..][..self.len]
    }

    #[inline(always)]
    pub fn select(self, lines: Range<usize>) -> Self {
        Self {
            elements: &self.elements[lines.start * self.stride..],
            count: lines.len(),
            ..self
        }
    }

    /// The same lines, whose length is even, with two elements as one.
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    #[inline(always)]
    pub fn in_twos(self) -> Lines<'a, [E; 2]> {
        Lines {
            elements: self.elements.as_chunks().0,
            stride: self.stride / 2,
            count: self.count,
            len: self.len / 2,
        }
    }

    /// At most `len` elements of every line, from `start`.
    #[inline(always)]
    pub fn window(self, start: usize, len: usize) -> Self {
        Self {
            elements: &self.elements[start..],
            len: len.min(self.len - start),
            ..self
        }
    }
}

/// Adds every row's products with every panel to `sums[panel * rows.count + row]`.
///
/// Rows go in tiles of `ROWS` by `PANELS`, and those left over in one lower tile. A single row goes
/// against `FEW_PANELS`, so that several streams of weights keep memory busy.
#[inline(always)]
pub(super) fn sweep<D: Dot, const ROWS: usize, const PANELS: usize, const FEW_PANELS: usize>(
    dot: D,
    rows: Lines<D::Word>,
    panels: Lines<D::Step>,
    sums: &mut [Sums<D::Sum>],
) {
    let tiled = rows.count / ROWS * ROWS;
    for start in (0..rows.len).step_by(D::SPAN) {
        let (rows, panels) = (rows.window(start, D::SPAN), panels.window(start, D::SPAN));
        sweep_rows::<D, ROWS, PANELS>(dot, rows, 0..tiled, panels, sums);
        let rest = tiled..rows.count;
        match rest.len() {
            5 if ROWS > 5 => sweep_rows::<D, 5, PANELS>(dot, rows, rest, panels, sums),
            4 if ROWS > 4 => sweep_rows::<D, 4, PANELS>(dot, rows, rest, panels, sums),
            3 if ROWS > 3 => sweep_rows::<D, 3, PANELS>(dot, rows, rest, panels, sums),
            2 if ROWS > 2 && PANELS == FEW_PANELS => {
                sweep_rows::<D, 2, PANELS>(dot, rows, rest, panels, sums)
            }
            _ => sweep_rows::<D, 1, FEW_PANELS>(dot, rows, rest, panels, sums),
        }
    }
}

#[inline(always)]
fn sweep_rows<D: Dot, const ROWS: usize, const PANELS: usize>(
    dot: D,
    rows: Lines<D::Word>,
    range: Range<usize>,
    panels: Lines<D::Step>,
    sums: &mut [Sums<D::Sum>],
) {
    let mut panel = 0;
    while panel < panels.count {
        let width = match panels.count - panel {
            left if left >= PANELS => PANELS,
            // A tall tile of one panel has too few sums to hide the latency.
            left @ (2 | 3) if ROWS >= 6 => left,
            _ => 1,
        };
        for row in range.clone().step_by(ROWS) {
            let (rows, panels) = ((rows, row), (panels, panel));
            match width {
                _ if PANELS == 1 || width == PANELS => {
                    tile::<D, ROWS, PANELS>(dot, rows, panels, sums)
                }
                3 if ROWS >= 6 && PANELS > 3 => tile::<D, ROWS, 3>(dot, rows, panels, sums),
                2 if ROWS >= 6 && PANELS > 2 => tile::<D, ROWS, 2>(dot, rows, panels, sums),
                _ => tile::<D, ROWS, 1>(dot, rows, panels, sums),
            }
        }
        panel += width;
    }
}

// Indexed loops with constant bounds unroll, which keeps the arrays in registers.
#[allow(clippy::needless_range_loop)]
#[inline(always)]
fn tile<D: Dot, const ROWS: usize, const PANELS: usize>(
    dot: D,
    (all_rows, first_row): (Lines<D::Word>, usize),
    (all_panels, first_panel): (Lines<D::Step>, usize),
    sums: &mut [Sums<D::Sum>],
) {
    let len = all_rows.len;
    let (mut rows, mut panels) = ([&[][..]; ROWS], [&[][..]; PANELS]);
    for row in 0..ROWS {
        // Or the compiler works out each row's address from the last one's, at every step.
        rows[row] = &black_box(all_rows.line(first_row + row))[..len];
    }
    for panel in 0..PANELS {
        panels[panel] = &all_panels.line(first_panel + panel)[..len];
    }
    let sums = &mut sums[first_panel * all_rows.count + first_row..];
    let mut running = [[dot.start(&sums[0]); PANELS]; ROWS];
    for row in 0..ROWS {
        for panel in 0..PANELS {
            running[row][panel] = dot.start(&sums[panel * all_rows.count + row]);
        }
    }
    // Successive wide tiles each ask for one of the panels that come next.
    let coming = (PANELS + first_row / ROWS % PANELS) * all_panels.stride;
    let coming = panels[0].as_ptr().wrapping_add(coming);
    for step in 0..len {
        if ROWS > 2 && PANELS > 1 {
            prefetch(coming.wrapping_add(step));
        }
        // Past its end, each panel asks for the one that takes its place in the next tile.
        let beyond = if step + AHEAD < len {
            0
        } else {
            (PANELS - 1) * all_panels.stride
        };
        for panel in 0..PANELS {
            if ROWS <= 2 {
                prefetch(panels[panel].as_ptr().wrapping_add(step + AHEAD + beyond));
            }
            let weights = dot.load(&panels[panel][step]);
            for row in 0..ROWS {
                running[row][panel] = dot.add(running[row][panel], &rows[row][step], weights);
            }
        }
    }
    for row in 0..ROWS {
        for panel in 0..PANELS {
            dot.finish(running[row][panel], &mut sums[panel * all_rows.count + row]);
        }
    }
}
