//! libFuzzer on the target that `FUZZ_TARGET` names. It first puts the seeds into `FUZZ_CORPUS`.

#![no_main]

#[path = "../tests/suite/parsers/mod.rs"]
mod parsers;

use std::path::Path;
use std::sync::LazyLock;
use std::{env, fs, panic, process};

use parsers::{TARGETS, Target};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = env::var("FUZZ_TARGET").unwrap_or_default();
    let found = TARGETS.iter().find(|target| target.name == name);
    found.unwrap_or_else(|| {
        eprintln!(
            "`{name}` is not one of {:?}",
            Vec::from_iter(TARGETS.iter().map(|t| t.name))
        );
        process::exit(2)
    })
});

libfuzzer_sys::fuzz_target!(init: prepare(), |bytes: &[u8]| {
    (TARGET.check)(bytes);
});

fn prepare() {
    // libFuzzer's hook aborts even on a panic that the crate turns into an error.
    drop(panic::take_hook());
    let corpus = env::var_os("FUZZ_CORPUS").expect("`fuzz/run` sets FUZZ_CORPUS");
    for (index, seed) in (TARGET.seeds)().iter().enumerate() {
        let path = Path::new(&corpus).join(format!("seed-{index}"));
        fs::write(path, seed).expect("the corpus is writable");
    }
}
