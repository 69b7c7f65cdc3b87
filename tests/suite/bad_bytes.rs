//! No bytes from outside cause a panic. `fuzz/run` searches the same targets for much longer.

#![cfg(feature = "flex")]

use burn::tensor::Bytes;
use burn_pack::{Reader, Writer};
use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};

use crate::parsers::TARGETS;
use crate::parsers::checkpoint::{SAVED, edit_manifest, resume_with};
use crate::support::assert_mentions;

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
            if rng.random_ratio(1, 5) {
                bytes.truncate(index)
            } else {
                bytes[index] = rng.random()
            }
            refused += usize::from(!(target.check)(&bytes));
        }
        assert!(refused >= 10, "{} refused {refused}", target.name);
    }
}

#[test]
fn a_checkpoints_counts_cannot_overflow() {
    let resume = |key, count: u64| {
        let mut manifest = SAVED[6]["manifest"].clone();
        edit_manifest(&mut manifest, &[key], count.into());
        resume_with(6, "manifest", &manifest)
    };
    for key in ["steps", "skipped_steps", "non_finite_run", "moments_age"] {
        let error = resume(key, u64::MAX).unwrap_err();
        assert_mentions(error, &["manifest", "no run has taken"]);
    }
    assert_mentions(resume("ranks", 0).unwrap_err(), &["manifest", "no ranks"]);
    resume("warmup_steps", u64::MAX).unwrap();
}

#[test]
fn optimizer_state_of_another_rank_is_refused() {
    let file = Bytes::from_bytes_vec(SAVED[3]["optimizer.bpk"].clone());
    for rank in [0usize, 3, 200] {
        let reader = Reader::from_bytes(file.clone()).unwrap();
        let mut scalars = reader.scalars().clone();
        scalars.insert("1.__rank".into(), rank.into()).unwrap();
        let mut writer = Writer::new(reader.into_tensors().unwrap());
        for (name, value) in &scalars {
            writer = writer.with_scalar(name, *value);
        }
        let error = resume_with(3, "optimizer.bpk", &writer.into_bytes().unwrap()).unwrap_err();
        assert_mentions(error, &["optimizer.bpk", "another optimizer"]);
    }
}
