//! Plain scalar quantization, a sort for top-K, and a serial all-reduce. They share no code with
//! the crate.

use burn_compress::{Quantization, RangeRule, Threshold};

use crate::support::Real;

#[derive(Clone, Copy, Debug)]
pub struct Rule {
    pub bits: u32,
    /// At 1 bit the zero threshold, otherwise the min-max range.
    pub is_default: bool,
}

impl Rule {
    /// Every width up to `max_bits`, under both of its rules.
    pub fn all(max_bits: u32) -> impl Iterator<Item = Self> {
        let widths = (0..=max_bits.ilog2()).map(|power| 1 << power);
        widths.flat_map(|bits| [true, false].map(|is_default| Self { bits, is_default }))
    }

    pub fn quantization(self) -> Quantization {
        let quantization = Quantization::new(self.bits).unwrap();
        if self.is_default {
            quantization
        } else {
            quantization
                .with_threshold(Threshold::Mean)
                .with_range(RangeRule::Cntk)
        }
    }

    fn top(self) -> u64 {
        u64::MAX >> (64 - self.bits)
    }

    fn cells<T: Real>(self) -> T {
        T::of(if self.bits == 1 {
            2.0
        } else {
            self.top() as f64
        })
    }

    pub fn bounds<T: Real>(self, column: &[T]) -> (T, T) {
        let sum = |values: &[T]| values.iter().fold(T::zero(), |sum, &value| sum + value);
        let count = |values: &[T]| T::of(values.len() as f64);
        let split = |threshold: T| {
            column
                .iter()
                .partition::<Vec<T>, _>(|&&value| value < threshold)
        };
        match (self.bits, self.is_default) {
            (1, true) => {
                let mean = |class: Vec<T>| sum(&class) / count(&class).max(T::one());
                let (low, high) = split(T::zero());
                let (low, high) = (mean(low), mean(high));
                let centre = T::of(0.5) * (low + high);
                let half_width = T::of(2.0) * (high - centre);
                (centre - half_width, centre + half_width)
            }
            (1, false) => {
                let mean = sum(column) / count(column);
                let (low, high) = split(mean);
                let deviation =
                    (count(&low) * mean - sum(&low)) + (sum(&high) - count(&high) * mean);
                let half_width = T::of(2.0) * (deviation / count(column));
                (mean - half_width, mean + half_width)
            }
            (_, true) => {
                let min = column.iter().copied().fold(T::infinity(), T::min);
                let max = column.iter().copied().fold(T::neg_infinity(), T::max);
                let half_cell = (max - min) / self.cells() / T::of(2.0);
                (min - half_cell, max - half_cell)
            }
            (_, false) => {
                let squares: Vec<T> = column.iter().map(|&value| value * value).collect();
                let reach = T::of(4.0) * (sum(&squares) / count(column)).sqrt();
                (T::zero() - reach, reach)
            }
        }
    }

    /// The factors into and out of codes.
    fn factors<T: Real>(self, (lower, upper): (T, T)) -> (T, T) {
        match upper - lower {
            range if range < T::of(1e-36f32.into()) => (T::zero(), T::zero()),
            range => (self.cells::<T>() / range, range / self.cells()),
        }
    }

    pub fn encode<T: Real>(self, value: T, bounds @ (lower, upper): (T, T)) -> u64 {
        match self.bits {
            1 if self.is_default => (value >= T::zero()).into(),
            1 => (value >= T::of(0.5) * (upper + lower)).into(),
            bits if bits == T::BITS => word(bytemuck::bytes_of(&value)),
            _ if value <= lower => 0,
            _ if value >= upper => self.top(),
            _ => ((value - lower) * self.factors(bounds).0).wide() as u64,
        }
    }

    pub fn decode<T: Real>(self, code: u64, bounds: (T, T)) -> T {
        if self.bits == T::BITS {
            bytemuck::pod_read_unaligned(&code.to_le_bytes()[..size_of::<T>()])
        } else {
            (T::of(code as f64) + T::of(0.5)) * self.factors(bounds).1 + bounds.0
        }
    }

    fn words<T: Real>(self, len: usize) -> usize {
        (len * self.bits as usize).div_ceil(T::BITS as usize)
    }

    pub fn record_bytes<T: Real>(self, len: usize) -> usize {
        (self.words::<T>(len) + 2) * size_of::<T>()
    }

    pub fn pack<T: Real>(self, (lower, upper): (T, T), codes: &[u64]) -> Vec<u8> {
        let count = self.words::<T>(codes.len());
        let mut words = vec![0u64; count];
        for (row, code) in codes.iter().enumerate() {
            words[row % count] |= code << (row / count * self.bits as usize);
        }
        let mut bytes = bytemuck::cast_slice(&[lower, upper]).to_vec();
        bytes.extend(
            words
                .iter()
                .flat_map(|word| word.to_le_bytes().into_iter().take(size_of::<T>())),
        );
        bytes
    }

    pub fn unpack<T: Real>(self, record: &[u8], len: usize) -> ((T, T), Vec<u64>) {
        let fields: Vec<&[u8]> = record.chunks(size_of::<T>()).collect();
        let count = fields.len() - 2;
        let code = |row: usize| {
            (word(fields[2 + row % count]) >> (row / count * self.bits as usize)) & self.top()
        };
        let bound = |index: usize| bytemuck::pod_read_unaligned(fields[index]);
        ((bound(0), bound(1)), (0..len).map(code).collect())
    }
}

fn word(bytes: &[u8]) -> u64 {
    bytes
        .iter()
        .rev()
        .fold(0, |word, &byte| word << 8 | u64::from(byte))
}

/// The indices of the `k` largest magnitudes, rising. The sort is stable, so ties keep their order.
pub fn largest<T: Real>(values: &[T], k: usize) -> Vec<usize> {
    let magnitudes: Vec<f64> = values.iter().map(|value| value.wide().abs()).collect();
    let mut indices: Vec<usize> = (0..values.len()).collect();
    indices.sort_by(|&a, &b| magnitudes[b].total_cmp(&magnitudes[a]));
    indices.truncate(k);
    indices.sort_unstable();
    indices
}

/// One tensor's all-reduce, computed in one place. Blocks are independent, so stripes do not show.
pub struct SerialAllReduce<T> {
    codec: &'static str,
    block: usize,
    pub senders: Vec<Vec<T>>,
    owners: Vec<T>,
}

impl<T: Real> SerialAllReduce<T> {
    pub fn new(codec: &'static str, block: usize, len: usize, ranks: usize) -> Self {
        let zeros = vec![T::zero(); len];
        Self {
            codec,
            block,
            senders: vec![zeros.clone(); ranks],
            owners: zeros,
        }
    }

    /// The mean of each rank's gradient, weighed by its samples.
    pub fn step(&mut self, gradients: &[(Option<Vec<T>>, usize)]) -> Option<Vec<T>> {
        if gradients
            .iter()
            .all(|(gradient, samples)| gradient.is_none() || *samples == 0)
        {
            return None;
        }
        let total: usize = gradients.iter().map(|(_, samples)| samples).sum();
        let mut sum = vec![T::zero(); self.owners.len()];
        for ((gradient, samples), residual) in gradients.iter().zip(&mut self.senders) {
            let share = T::of(*samples as f64 / total as f64);
            let scaled = |index: usize| {
                gradient
                    .as_ref()
                    .map_or(T::zero(), |gradient| gradient[index] * share)
            };
            let scaled: Vec<T> = (0..sum.len()).map(scaled).collect();
            for (sum, sent) in
                sum.iter_mut()
                    .zip(send(self.codec, (self.block, 1), &scaled, residual))
            {
                *sum = *sum + sent;
            }
        }
        let quota = self.senders.len().min(4);
        Some(send(
            self.codec,
            (self.block, quota),
            &sum,
            &mut self.owners,
        ))
    }
}

/// What arrives of `values + residual`. The rest stays in `residual`.
fn send<T: Real>(
    codec: &str,
    (block, quota): (usize, usize),
    values: &[T],
    residual: &mut [T],
) -> Vec<T> {
    let wanted: Vec<T> = values
        .iter()
        .zip(&*residual)
        .map(|(&a, &b)| a + b)
        .collect();
    let to_bf16 = |value: &T| T::of(half::bf16::from_f32(value.wide() as f32).into());
    let through_codec = |column: &[T]| -> Vec<T> {
        match codec {
            "none" => column.to_vec(),
            "bf16" => column.iter().map(to_bf16).collect(),
            "topk:0.1" => {
                let k = (0.1 * column.len() as f64).round().max(1.0) as usize;
                let mut sent = vec![T::zero(); column.len()];
                for index in largest(column, quota * k) {
                    sent[index] = to_bf16(&column[index]);
                }
                sent
            }
            _ => {
                let rule = Rule {
                    bits: codec[..1].parse().unwrap(),
                    is_default: true,
                };
                let bounds = rule.bounds(column);
                column
                    .iter()
                    .map(|&value| rule.decode(rule.encode(value, bounds), bounds))
                    .collect()
            }
        }
    };
    let arrived: Vec<T> = wanted.chunks(block).flat_map(through_codec).collect();
    for (index, left) in residual.iter_mut().enumerate() {
        *left = wanted[index] - arrived[index];
    }
    arrived
}
