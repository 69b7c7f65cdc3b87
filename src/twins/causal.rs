//! What a language model of your own needs between its linear layers, and Burn has no module for.

use std::ops::Range;

use burn::tensor::{DType, Device, Tensor, TensorData};

use super::attention::Keys;
use super::past::Past;
use crate::layout::Scoring;
use crate::ops::convert;
use crate::ops::transformer::{Attention, Masks, rotate_halves};

/// One layer's keys and values so far, and causal attention to them.
///
/// ```
/// use burn::prelude::*;
/// use burn_compress::twins::KeyValueCache;
///
/// let (device, mut cache) = (Device::default(), KeyValueCache::with_capacity(100));
/// for tokens in [5, 1] {
///     let heads = |count| Tensor::<4>::ones([1, tokens, count, 16], &device);
///     assert_eq!(cache.attend(heads(6), heads(2), heads(2)).dims(), [1, tokens, 96]);
/// }
/// assert_eq!(cache.len(), 6);
/// ```
#[derive(Clone, Debug, Default)]
pub struct KeyValueCache {
    kept: Keys,
    is_half: bool,
}

impl KeyValueCache {
    /// It has room for so many `positions`, and doubles that whenever it is full.
    pub fn with_capacity(positions: usize) -> Self {
        let [keys, values] = [(); 2].map(|()| Past::with_capacity(positions));
        Self {
            kept: Keys { keys, values },
            is_half: false,
        }
    }

    /// Whether a new cache keeps f16, as llama.cpp's does. That halves its memory and speeds up long texts.
    /// Keys and values are then off by up to 0.05%, and must stay below 65,504.
    ///
    /// # Panics
    ///
    /// If it has positions already.
    #[must_use]
    #[track_caller]
    pub fn with_half_floats(self, is_half: bool) -> Self {
        assert!(
            self.is_empty(),
            "KeyValueCache: only an empty one can change its type"
        );
        Self { is_half, ..self }
    }

    /// The positions so far.
    pub fn len(&self) -> usize {
        self.kept.keys.len()
    }

    /// Whether it has no position.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Adds new positions, and lets each attend to itself and to all before it.
    ///
    /// Each tensor is `[batch, positions, heads, width]`, and the result `[batch, positions, heads * width]`.
    /// With fewer heads of keys and values, neighbouring heads of queries share one.
    ///
    /// # Panics
    ///
    /// If the shapes do not fit each other, or those of earlier calls.
    #[track_caller]
    pub fn attend(&mut self, queries: Tensor<4>, keys: Tensor<4>, values: Tensor<4>) -> Tensor<3> {
        let ([batch, len, heads, width], shared) = (queries.dims(), keys.dims()[2]);
        assert!(
            [keys.dims(), values.dims()] == [[batch, len, shared, width]; 2]
                && heads.is_multiple_of(shared),
            "KeyValueCache: queries {:?}, keys {:?} and values {:?} do not fit",
            queries.dims(),
            keys.dims(),
            values.dims(),
        );
        if len == 0 {
            return Tensor::zeros(
                [batch, 0, heads * width],
                (&queries.device(), queries.dtype()),
            );
        }
        let stored = |new: Tensor<4>| match self.is_half {
            true if new.is_autodiff() => new.cast(DType::F16),
            true => convert(new, DType::F16),
            false => new,
        };
        let [keys, values] = [keys, values].map(|new| stored(new).swap_dims(1, 2));
        let all = [self.kept.keys.append(keys), self.kept.values.append(values)];
        let attention = Attention {
            dropout: None,
            scoring: Scoring::CAUSAL,
        };
        attention.context(queries.swap_dims(1, 2), all, &Masks::default())
    }
}

/// Rotary positions as Hugging Face's models have them: value `i` of a head turns with value `i` of its
/// second half. Burn's `RotaryEncoding` turns neighbours.
#[derive(Clone, Debug)]
pub struct RotaryHalves(Tensor<2>);

impl RotaryHalves {
    /// There is one of the `frequencies` for each value in half a head, in radians for each position.
    pub fn new(frequencies: &[f32], positions: Range<usize>, device: &Device) -> Self {
        let dims = [positions.len(), 2 * frequencies.len()];
        let turns = positions.flat_map(|position| {
            let angles = frequencies
                .iter()
                .map(move |frequency| position as f32 * frequency);
            angles.clone().map(f32::cos).chain(angles.map(f32::sin))
        });
        let data = TensorData::new(turns.collect(), dims);
        Self(Tensor::from_data(data, (device, DType::F32)))
    }

    /// Turns queries or keys of `[batch, positions, heads, width]`.
    ///
    /// # Panics
    ///
    /// If they have other positions, or another width.
    #[track_caller]
    pub fn apply(&self, heads: Tensor<4>) -> Tensor<4> {
        let (dims, [positions, width]) = (heads.dims(), self.0.dims());
        assert!(
            [dims[1], dims[3]] == [positions, width],
            "RotaryHalves: {dims:?} does not fit {positions} positions and heads of width {width}"
        );
        rotate_halves(heads, self.0.clone())
    }
}
