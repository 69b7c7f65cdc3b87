//! A folder of `peft`. An input is its config, a zero, and its tensors.

use std::fs;

use burn::module::Lora;
use burn::prelude::*;
use burn_compress::twins::{Linear, Peft, Plan, add_lora};

use super::Target;
use super::model::{model, ramp};

pub const TARGET: Target = Target {
    name: "peft",
    seeds,
    check,
};

const FILES: [&str; 2] = ["adapter_config.json", "adapter_model.safetensors"];

fn base() -> Vec<Linear> {
    let mut base = vec![Linear::from(model())];
    Plan::default().freeze(&mut base).unwrap();
    base
}

fn seeds() -> Vec<Vec<u8>> {
    let (mut tuned, folder) = (base(), tempfile::tempdir().unwrap());
    add_lora(&mut tuned, &Lora::new(2, 4.0)).unwrap();
    Peft::new(str::to_owned).save(&tuned, &folder).unwrap();
    vec![
        FILES
            .map(|name| fs::read(folder.path().join(name)).unwrap())
            .join(&0),
    ]
}

fn check(bytes: &[u8]) -> bool {
    let (mut layers, folder) = (base(), tempfile::tempdir().unwrap());
    for (name, content) in FILES.iter().zip(bytes.splitn(2, |&byte| byte == 0)) {
        fs::write(folder.path().join(name), content).unwrap();
    }
    if Peft::new(str::to_owned).load(&mut layers, &folder).is_err() {
        return false;
    }
    assert_eq!(
        layers.materialize()[0].forward(ramp([9, 7], 0)).dims(),
        [9, 5]
    );
    true
}
