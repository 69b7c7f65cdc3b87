//! Everything that reads bytes from outside, as targets for `fuzz/run` and for `bad_bytes.rs`.
//!
//! A target panics only on a fault. What a parser accepts is also used, since a missing check often
//! shows only then. The fuzzer builds this folder alone, so it uses nothing else of the suite.

pub mod checkpoint;
mod frozen;
#[path = "../../../examples/mnist/idx.rs"]
mod idx;
pub mod messages;
pub mod model;
mod peft;
mod records;

use std::io::Write;

use burn::config::Config;
use burn_compress::CompressedOptimizerConfig;
use flate2::write::GzEncoder;

pub struct Target {
    pub name: &'static str,
    /// Good inputs.
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// Whether the input was accepted.
    pub check: fn(&[u8]) -> bool,
}

pub const TARGETS: &[Target] = &[
    records::TARGET,
    messages::TARGET,
    checkpoint::TARGET,
    frozen::TARGET,
    peft::TARGET,
    SETTINGS,
    IDX,
    #[cfg(feature = "iroh")]
    Target {
        name: "iroh",
        seeds: burn_compress::Rendezvous::samples,
        check: burn_compress::Rendezvous::parses,
    },
];

const SETTINGS: Target = Target {
    name: "settings",
    seeds: || vec![include_bytes!("../../fixtures/optimizer_config_v1.json").into()],
    check: |bytes| {
        let Ok(config) = CompressedOptimizerConfig::load_binary(bytes) else {
            return false;
        };
        let saved = serde_json::to_vec(&config).unwrap();
        CompressedOptimizerConfig::load_binary(&saved).expect("what loads can be saved");
        true
    },
};

const IDX: Target = Target {
    name: "idx",
    seeds: || {
        let header = [0x0803u32, 2, 2, 3].map(u32::to_be_bytes).concat();
        let plain = [header, vec![7; 12]].concat();
        let mut packed = GzEncoder::new(Vec::new(), flate2::Compression::fast());
        packed.write_all(&plain).unwrap();
        vec![plain, packed.finish().unwrap()]
    },
    check: |bytes| {
        let items = idx::read(bytes, &[2, 3]);
        items
            .inspect(|items| assert_eq!(items.len() % 6, 0))
            .is_ok()
    },
};

fn to_cbor(value: &impl serde::Serialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    ciborium::into_writer(value, &mut bytes).unwrap();
    bytes
}
