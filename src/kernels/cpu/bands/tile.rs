//! The two passes that the encoders share.
//!
//! The first leaves a tile's inputs in a buffer that the cache holds, and the second rounds those. Each
//! asks for one of the next tile's two operands, so that memory is busy all the time.

use fearless_simd::prelude::*;

use crate::kernels::cpu::prefetch::prefetch;
use crate::kernels::cpu::range::Input;
use crate::kernels::cpu::vector::{Floats, MAX_LANES, Real, Words, load_partial, store_partial};
use crate::layout::BandFormat;

pub(super) const TILE_WIDTH: usize = BandFormat::TILE_WIDTH;
/// In a row of f64.
pub(super) const MOST_VECTORS: usize = TILE_WIDTH / 8;

pub(super) struct Tile<'a, T> {
    pub format: BandFormat,
    pub rows: usize,
    pub columns: usize,
    /// Whether every row has all columns.
    is_whole: bool,
    /// These three start at the tile's first column.
    values: &'a mut [T],
    input: Input<'a, T>,
    codes: &'a mut [u32],
    pub factors: &'a mut [u8],
    pub scales: &'a mut [u16],
    /// The inputs, in rows that zeros pad to whole vectors.
    buffer: &'a mut [T],
    /// How far the next tile's values lie from these.
    ahead: usize,
}

/// Calls `encode` for each tile of a band. It is inlined twice, since a whole tile's rows fit in registers.
#[inline(always)]
pub(super) fn for_each<T: Real>(
    format: BandFormat,
    (band, input): (&mut [T], Input<T>),
    (record, buffer): (&mut [u32], &mut Vec<T>),
    encode: impl Fn(Tile<T>),
) {
    let (len, rows, width) = (band.len(), format.rows(band.len()), format.width);
    let (codes, rest) = record.split_at_mut(format.factors_at(rows));
    let (factors, scales) = rest.split_at_mut(width.div_ceil(4));
    let factors = bytemuck::cast_slice_mut::<_, u8>(factors)[..width].chunks_mut(TILE_WIDTH);
    let scales = bytemuck::cast_slice_mut::<_, u16>(scales).chunks_mut(rows.next_multiple_of(2));
    // A vector that lies in two cache lines takes twice as long.
    buffer.resize(
        rows * width.min(TILE_WIDTH).next_multiple_of(MAX_LANES) + MAX_LANES,
        T::zero(),
    );
    let skipped = buffer.as_ptr().align_offset(64).min(MAX_LANES);
    for (first, (factors, scales)) in (0..len).step_by(TILE_WIDTH).zip(factors.zip(scales)) {
        let tile = Tile {
            format,
            rows,
            columns: factors.len(),
            is_whole: false,
            values: &mut band[first..],
            input: Input {
                addend: &input.addend[first..],
                ..input
            },
            codes: &mut codes[first..],
            factors,
            scales,
            buffer: &mut buffer[skipped..],
            ahead: if first + TILE_WIDTH < width {
                TILE_WIDTH
            } else {
                len - first
            },
        };
        if (rows - 1) * width + first + TILE_WIDTH <= len && tile.columns == TILE_WIDTH {
            encode(Tile {
                columns: TILE_WIDTH,
                is_whole: true,
                ..tile
            });
        } else {
            encode(tile);
        }
    }
}

impl<T: Real> Tile<'_, T> {
    #[inline(always)]
    fn stride(&self) -> usize {
        self.columns.next_multiple_of(MAX_LANES)
    }

    /// Where a row starts in the band's values, and how many it has.
    #[inline(always)]
    fn place_of(&self, row: usize) -> (usize, usize) {
        let start = self.values.len().min(row * self.format.width);
        let len = self.columns.min(self.values.len() - start);
        (start, if self.is_whole { TILE_WIDTH } else { len })
    }

    /// A row's inputs, once they are loaded.
    #[inline(always)]
    pub fn row(&self, row: usize) -> &[T] {
        &self.buffer[row * self.stride()..][..self.stride()]
    }

    /// Makes a row's inputs, and shows `visit` each vector of them with its number.
    #[inline(always)]
    pub fn load<S: Simd>(
        &mut self,
        simd: S,
        row: usize,
        mut visit: impl FnMut(usize, Floats<T, S>),
    ) {
        let ((start, len), lanes, stride) =
            (self.place_of(row), Floats::<T, S>::LEN, self.stride());
        let (values, addend) = (
            &self.values[start..][..len],
            &self.input.addend[start..][..len],
        );
        let (buffer, whole) = (&mut self.buffer[row * stride..][..stride], len / lanes);
        for index in 0..whole {
            let place = index * lanes..(index + 1) * lanes;
            prefetch(addend.as_ptr().wrapping_add(self.ahead + place.start));
            let new = Floats::<T, S>::from_slice(simd, &values[place.clone()]) * self.input.scale
                + Floats::<T, S>::from_slice(simd, &addend[place.clone()]);
            new.store_slice(&mut buffer[place]);
            visit(index, new);
        }
        for index in whole..stride / lanes {
            let rest = len.min(index * lanes)..len;
            let new = load_partial::<S, Floats<T, S>>(simd, &values[rest.clone()])
                * self.input.scale
                + load_partial::<S, Floats<T, S>>(simd, &addend[rest]);
            new.store_slice(&mut buffer[index * lanes..][..lanes]);
            visit(index, new);
        }
    }

    /// Rounds all rows. `begin` gets the tile and a row's number. `round` gets its result, and a vector of that row's
    /// inputs with its first column. It returns what the codes lack, and the codes.
    #[inline(always)]
    pub fn round<S: Simd, Row: Copy>(
        &mut self,
        simd: S,
        begin: impl Fn(&mut Self, usize) -> Row,
        round: impl Fn(Row, usize, Floats<T, S>) -> (Floats<T, S>, Words<T, S>),
    ) {
        let (BandFormat { width, bits, .. }, lanes) = (self.format, Floats::<T, S>::LEN);
        let (vectors, stride) = (self.columns.div_ceil(lanes), self.stride());
        let mut words = [Words::<T, S>::splat(simd, Default::default()); MOST_VECTORS];
        for row in 0..self.rows {
            let (own, (start, len), shift) = (
                begin(self, row),
                self.place_of(row),
                (row * bits % 32) as u32,
            );
            let (inputs, values) = (
                &self.buffer[row * stride..][..stride],
                &mut self.values[start..][..len],
            );
            let codes = &mut self.codes[row * bits / 32 * width..][..self.columns];
            for (index, word) in words[..vectors].iter_mut().enumerate() {
                let first = index * lanes;
                prefetch(values.as_ptr().wrapping_add(self.ahead + first));
                let (left, code) = round(
                    own,
                    first,
                    Floats::<T, S>::from_slice(simd, &inputs[first..][..lanes]),
                );
                match values.get_mut(first..first + lanes) {
                    Some(values) => left.store_slice(values),
                    None => store_partial(left, &mut values[len.min(first)..]),
                }
                *word |= code << shift;
                if shift + bits as u32 >= 32 {
                    store_words::<S, T>(*word, &mut codes[first..]);
                    // Now and then three bits lie in two words.
                    *word = code >> (32 - shift);
                }
            }
        }
        if !(self.rows * bits).is_multiple_of(32) {
            let codes = &mut self.codes[self.rows * bits / 32 * width..][..self.columns];
            for (&word, codes) in words.iter().zip(codes.chunks_mut(lanes)) {
                store_words::<S, T>(word, codes);
            }
        }
    }
}

/// Stores the low 32 bits of as many lanes as fit.
#[inline(always)]
fn store_words<S: Simd, T: Real>(words: Words<T, S>, codes: &mut [u32]) {
    let lanes = Floats::<T, S>::LEN;
    let low = |word| bytemuck::cast_slice::<_, u32>(std::slice::from_ref(word))[0];
    let lows: [u32; MAX_LANES] = std::array::from_fn(|lane| low(&words.as_slice()[lane % lanes]));
    match codes.get_mut(..lanes) {
        Some(codes) => codes.copy_from_slice(&lows[..lanes]),
        None => codes.copy_from_slice(&lows[..codes.len()]),
    }
}
