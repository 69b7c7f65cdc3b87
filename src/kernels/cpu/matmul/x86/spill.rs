//! Prepares int8 rows so that no 16-bit sum of the kernels without VNNI can overflow.
//!
//! Against weights from 0 to 255, a group of inputs is safe if its positive values add up to at
//! most 128, and its negative ones likewise. What makes a group unsafe is *spilled*: taken out of
//! its row, and multiplied on its own afterwards. Of normally distributed inputs, one pair in
//! seventy is unsafe, and one group of two pairs in seven.

use fearless_simd::{i16x32, i32x16, prelude::*, u64x8};

use crate::kernels::cpu::matmul::tile::Lines;
use crate::kernels::cpu::panels::{LANES, Step};
use crate::kernels::cpu::vector::load_partial;

const LIMIT: i16 = i16::MAX / 255;
/// The words that one mask covers.
const STRETCH: usize = u64::BITS as usize;

/// Rows in which no group can overflow, and what was taken out of them.
pub(crate) struct SafeRows {
    /// Whether a group is the same half of two steps, and not just of one.
    pub are_doubled: bool,
    words: Vec<i32>,
    len: usize,
    spills: Vec<Spill>,
    /// Where each row's spills start, and where the last ones end.
    bounds: Vec<usize>,
}

/// Two spilled pairs share a word, and with it their multiplication.
#[derive(Clone, Copy, Default)]
pub(super) struct Spill {
    /// Where in a panel, in bytes, the weights of the word's low half and of its high half lie.
    pub offsets: [u32; 2],
    pub pairs: [[i8; 2]; 2],
}

impl SafeRows {
    #[inline(always)]
    pub fn new<S: Simd>(simd: S, rows: Lines<i32>, are_doubled: bool) -> Self {
        assert!(rows.len <= u32::MAX as usize / size_of::<Step>());
        let mut safe = Self {
            are_doubled,
            words: Vec::with_capacity(rows.count * rows.len + LANES),
            len: rows.len,
            spills: Vec::new(),
            bounds: Vec::with_capacity(rows.count + 1),
        };
        safe.bounds.push(0);
        for row in 0..rows.count {
            let mut ends = [safe.spills.len(); 2];
            for (stretch, words) in rows.line(row).chunks(STRETCH).enumerate() {
                let (taken, changed) = safe.keep(simd, words);
                for half in 0..2 {
                    let pairs = (stretch * STRETCH, &taken, changed[half]);
                    ends[half] = safe.list(pairs, half, ends[half]);
                }
            }
            safe.bounds.push(safe.spills.len());
        }
        safe
    }

    /// Appends what is safe of `words`. Returns the rest, and for each half which words have any.
    #[inline(always)]
    fn keep<S: Simd>(&mut self, simd: S, words: &[i32]) -> ([i32; STRETCH], [u64; 2]) {
        let (mut all_taken, mut changed) = ([0; STRETCH], [0; 2]);
        let (end, parts) = (self.words.len() + words.len(), all_taken.as_chunks_mut().0);
        for (part, (words, all_taken)) in words.chunks(LANES).zip(parts).enumerate() {
            let words = match words.try_into() {
                Ok(whole) => i32x16::load_array_ref(simd, whole),
                Err(_) => load_partial(simd, words),
            };
            let mut kept = without_unsafe_seconds(words.bitcast());
            if self.are_doubled {
                kept ^= unsafe_second_steps(kept);
            }
            let kept: i32x16<S> = kept.bitcast();
            self.words.extend_from_slice(&kept.to_array());
            let taken = words ^ kept;
            taken.store_array(all_taken);
            changed[0] |= (taken << 16u32).simd_ne(0).to_bitmask() << (part * LANES);
            changed[1] |= (taken >> 16u32).simd_ne(0).to_bitmask() << (part * LANES);
        }
        self.words.truncate(end);
        (all_taken, changed)
    }

    /// Writes one half of the changed words into the spills from `end`, and returns the new end.
    #[inline(always)]
    fn list(
        &mut self,
        (first_step, taken, mut changed): (usize, &[i32; STRETCH], u64),
        half: usize,
        mut end: usize,
    ) -> usize {
        while changed != 0 {
            let step = changed.trailing_zeros() as usize;
            changed &= changed - 1;
            let mut put = |pair: [i8; 2]| {
                if end == self.spills.len() {
                    self.spills.push(Spill::default());
                }
                self.spills[end].offsets[half] = ((first_step + step) * size_of::<Step>()) as u32;
                self.spills[end].pairs[half] = pair;
                end += 1;
            };
            let [first, second] = bytemuck::cast::<_, [[i8; 2]; 2]>(taken[step])[half];
            if (i16::from(first) + i16::from(second)).abs() > LIMIT {
                put([first, 0]);
                put([0, second]);
            } else {
                put([first, second]);
            }
        }
        end
    }

    /// Whether so much was spilled that Winograd's kernel is faster for many rows.
    pub fn is_crowded(&self) -> bool {
        3 * self.spills.len() > self.words.len()
    }

    #[inline(always)]
    pub(super) fn words(&self) -> Lines<'_, i32> {
        Lines::new(&self.words, self.len)
    }

    /// Row by row.
    #[inline(always)]
    pub(super) fn spills(&self) -> impl Iterator<Item = &[Spill]> {
        self.bounds
            .windows(2)
            .map(|row| &self.spills[row[0]..row[1]])
    }
}

#[inline(always)]
fn values_of<S: Simd>(pairs: i16x32<S>) -> [i16x32<S>; 2] {
    [(pairs << 8) >> 8, pairs >> 8]
}

#[inline(always)]
fn without_unsafe_seconds<S: Simd>(pairs: i16x32<S>) -> i16x32<S> {
    let [first, second] = values_of(pairs);
    let sum = first + second;
    sum.max(-sum).simd_gt(LIMIT).select(pairs & 0xff, pairs)
}

/// The pairs of odd steps that are unsafe beside those of the step before, and zeros elsewhere.
#[inline(always)]
fn unsafe_second_steps<S: Simd>(pairs: i16x32<S>) -> i16x32<S> {
    let [first, second] = values_of(pairs);
    let (sum, size) = (first + second, first.max(-first) + second.max(-second));
    let (sum, size) = (sum + from_step_before(sum), size + from_step_before(size));
    // The larger of the positive and the negative total is half of this.
    let is_unsafe = (size + sum.max(-sum)).simd_gt(2 * LIMIT);
    is_unsafe.select(pairs, i16x32::splat(pairs.simd, 0))
}

/// Moves each even step's lanes to the odd step after it, and leaves zeros.
#[inline(always)]
fn from_step_before<S: Simd>(lanes: i16x32<S>) -> i16x32<S> {
    (lanes.bitcast::<u64x8<S>>() << 32).bitcast()
}
