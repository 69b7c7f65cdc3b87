//! No bytes from outside cause a panic. `fuzz/run` searches the same targets for much longer.

#![cfg(feature = "flex")]

use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};

use crate::parsers::TARGETS;

#[test]
fn each_parser_takes_its_seeds_and_survives_changed_ones() {
    let mut rng = ChaCha8Rng::seed_from_u64(1);
    for target in TARGETS {
        let seeds = (target.seeds)();
        for (index, seed) in seeds.iter().enumerate() {
            assert!((target.check)(seed), "{}, seed {index}", target.name);
        }
        let mut refused = 0;
        for seed in seeds.iter().cycle().take(100) {
            let (mut bytes, index) = (seed.clone(), rng.random_range(0..seed.len()));
            match rng.random_ratio(1, 5) {
                true => bytes.truncate(index),
                false => bytes[index] = rng.random(),
            }
            refused += usize::from(!(target.check)(&bytes));
        }
        assert!(refused >= 10, "{} refused {refused}", target.name);
    }
}
