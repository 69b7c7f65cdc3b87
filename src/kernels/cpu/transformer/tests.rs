//! The suite checks these kernels against a reference, but only with this CPU's best instructions.

use fearless_simd::Level;

use super::{Floats, Heads, Operands, activate, attend, normalise_rms};
use crate::kernels::cpu::tests::supported_levels;
use crate::layout::{Curve, Mask, Scoring};

fn wavy(len: usize, step: f32) -> Vec<f32> {
    (0..len)
        .map(|index| 3.0 * (index as f32 * step).sin())
        .collect()
}

fn heads<V>(values: V, [heads, len, width]: [usize; 3]) -> Heads<V> {
    Heads {
        values,
        dims: [1, heads, len, width],
        strides: [0, len * width, width],
    }
}

fn assert_alike(run: impl Fn(Level) -> Vec<f32>) {
    let bits = |level| Vec::from_iter(run(level).into_iter().map(f32::to_bits));
    for level in supported_levels() {
        assert!(bits(level) == bits(Level::new()), "{level:?}");
    }
}

#[test]
fn attention_has_the_same_bits_on_every_instruction_set() {
    for (len, keys, width) in [(1, 270, 16), (58, 70, 5)] {
        let [queries, all] = [wavy(2 * len * width, 0.7), wavy(keys * width, 1.3)];
        let is_hidden = (0..len * keys).map(|index| index % keys > 40 + index / keys);
        let operands = Operands {
            queries: heads(&queries[..], [2, len, width]),
            keys: heads(Floats::Single(&all), [1, keys, width]),
            values: heads(Floats::Single(&all), [1, keys, width]),
            masks: &[Mask {
                is_hidden: is_hidden.collect(),
                dims: [1, len, keys],
            }],
            scoring: Scoring::CAUSAL,
        };
        assert_alike(|level| attend(level, &operands));
    }
}

#[test]
fn so_have_the_activations_and_the_norm() {
    assert_alike(|level| {
        let (mut values, factors) = (wavy(111, 0.7), wavy(111, 1.3));
        for curve in [Curve::Gelu, Curve::TanhGelu, Curve::Silu] {
            activate(level, &mut values, Some(&factors), curve);
            normalise_rms(level, &mut values, &factors[..37], 1e-5);
        }
        values
    });
}
