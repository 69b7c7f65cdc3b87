//! The test suite reaches only the instruction set that this CPU prefers, and mostly one thread.

use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};

use super::*;
use crate::kernels::cpu::tests::supported_levels;

fn random(len: usize) -> Vec<f32> {
    let mut rng = ChaCha8Rng::seed_from_u64(len as u64);
    (0..len).map(|_| rng.random_range(-1.0..1.0)).collect()
}

/// What every kernel makes of one matrix, as bits.
fn results(level: Level, [rows, columns]: [usize; 2], is_transposed: bool) -> Vec<Vec<i32>> {
    let (values, factors) = (&random(rows * columns), &random(rows));
    let matrix = Matrix {
        values,
        rows,
        is_transposed,
    };
    let all_terms = weight_terms(level, matrix);
    let terms = WeightTerms::new(&all_terms, rows);
    let (mut weights, scales) = pack_weights(level, matrix, terms);
    let weights = weights.steps().as_flattened();
    let decoded = decode(
        level,
        (weights, &scales),
        terms,
        &[0, columns as i32 - 1],
        true,
    );
    let input = encode_input(level, values, terms);

    let (mut packed, packed_scales) = pack_columns(level, matrix, factors);
    let (words, word_scales) = encode_columns(level, matrix, factors);
    assert!(panels::to_rows(packed.steps().as_flattened(), columns, Width::I8) == words);
    assert_eq!(packed_scales, word_scales);

    let sizes = mean_magnitudes(level, matrix);
    let floats = [
        &all_terms,
        &scales,
        &decoded,
        &input.scales,
        &input.offsets,
        &word_scales,
        &sizes,
    ];
    let floats = floats.map(|floats| bytemuck::cast_slice(floats).to_vec());
    [weights.to_vec(), input.words, words]
        .into_iter()
        .chain(floats)
        .collect()
}

#[test]
fn every_instruction_set_gives_the_same_bits() {
    for (dims, is_transposed) in [([497, 21], false), ([83, 70], true)] {
        let expected = results(Level::new(), dims, is_transposed);
        for level in supported_levels() {
            assert!(
                results(level, dims, is_transposed) == expected,
                "{level:?}, {dims:?}"
            );
        }
    }
}

#[test]
fn threads_give_the_same_bits() {
    let on_threads = |threads, is_transposed| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build();
        pool.unwrap()
            .install(|| results(Level::new(), [520, 530], is_transposed))
    };
    for is_transposed in [false, true] {
        assert!(on_threads(1, is_transposed) == on_threads(3, is_transposed));
    }
}
