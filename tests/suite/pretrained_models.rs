//! The examples' models give what `transformers` does, on tiny models with random weights.

#![cfg(feature = "flex")]
#![allow(dead_code, reason = "the examples use the rest")]

#[path = "../../examples/sentences/bert.rs"]
mod bert;
#[path = "../../examples/llm/models/mod.rs"]
mod models;
#[path = "../../examples/pretrained/mod.rs"]
mod pretrained;
#[path = "../../examples/llm/text.rs"]
mod text;

use std::fs;
use std::path::{Path, PathBuf};

use burn::prelude::*;
use burn_compress::twins::Plan;
use serde::Deserialize;

use self::models::{Cache, Model, Precision};
use crate::block_reference::assert_within;
use crate::support::{assert_mentions, fixture, values};

#[derive(Deserialize)]
struct Expected {
    ids: Vec<u32>,
    /// The logits of the last three tokens, or the sentence's embedding.
    output: Vec<f32>,
    perplexity: Option<f64>,
    written: Option<Vec<u32>>,
}

fn tiny(name: &str) -> (PathBuf, Expected) {
    let folder = fixture("pretrained").join(name);
    let expected = serde_json::from_slice(&fs::read(folder.join("expected.json")).unwrap());
    (folder, expected.unwrap())
}

#[test]
fn language_models() {
    for name in ["llama", "gpt2"] {
        let (
            folder,
            Expected {
                ids,
                output,
                perplexity,
                written,
            },
        ) = tiny(name);
        let load = |precision| Model::load(&folder, precision, &Device::flex()).unwrap();
        // Several tokens on an empty cache, several on a used one, and one.
        let logits = |model: &Model| {
            let (mut cache, len) = (Cache::new(ids.len()), ids.len());
            model.logits(&ids[..len - 3], 1, &mut cache);
            let parts = [&ids[len - 3..len - 1], &ids[len - 1..]];
            parts
                .map(|ids| values::<f32, 2>(model.logits(ids, ids.len(), &mut cache)))
                .concat()
        };
        let [floats, int8, int4] = [Precision::F32, Precision::Int8, Precision::Int4].map(load);
        for (model, limit) in [(&floats, 1e-5), (&int8, 0.04), (&int4, 0.4)] {
            assert_within(&logits(model), &output, limit);
        }
        // Blocks pad these narrow layers, so only both against the floats say anything.
        assert!(int4.weight_bytes().max(int8.weight_bytes()) < floats.weight_bytes());
        assert!(
            (text::perplexity(&floats, &ids, 512).unwrap() / perplexity.unwrap() - 1.0).abs()
                < 1e-4
        );

        let mut tokens = Vec::new();
        let collect = |token| {
            tokens.push(token);
            Ok(true)
        };
        text::generate(&floats, &ids, 4, collect).unwrap();
        assert_eq!(Some(tokens), written);
        assert_mentions(
            text::generate(&floats, &ids, 99, |_| Ok(true))
                .err()
                .unwrap(),
            &["more than the model's 64"],
        );
    }
}

#[test]
fn sentence_encoder() {
    let (device, (folder, expected)) = (Device::flex(), tiny("bert"));
    for (plan, limit) in [(Plan::new(None), 1e-5), (Plan::default(), 0.03)] {
        let model = bert::Bert::load(&folder, &plan, &device).unwrap();
        assert_within(
            &values(model.embed(&expected.ids, &device)),
            &expected.output,
            limit,
        );
    }
}

#[test]
fn a_folder_that_does_not_fit_is_refused_with_the_cause() {
    let refusal = |change: &dyn Fn(&Path)| {
        let folder = tempfile::tempdir().unwrap();
        for entry in fs::read_dir(tiny("llama").0).unwrap().map(Result::unwrap) {
            fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
        }
        change(folder.path());
        format!(
            "{:#}",
            Model::load(folder.path(), Precision::Int8, &Device::flex())
                .err()
                .unwrap()
        )
    };
    for (old, new, cause) in [
        ("\"llama\"", "\"mamba\"", "expected `llama` or `gpt2`"),
        ("\"llama3\"", "\"yarn\"", "yarn"),
        (
            "\"num_hidden_layers\": 2",
            "\"num_hidden_layers\": 1",
            "no place for it",
        ),
        ("\"silu\"", "\"relu\"", "only silu"),
        (
            "\"hidden_size\": 16",
            "\"hidden_size\": 24",
            "ShapeMismatch",
        ),
        (
            "\"num_hidden_layers\": 2",
            "\"num_hidden_layers\": 3",
            "has the tensor layers.2",
        ),
    ] {
        let edit = |folder: &Path| {
            let file = folder.join("config.json");
            fs::write(&file, fs::read_to_string(&file).unwrap().replace(old, new)).unwrap();
        };
        assert_mentions(refusal(&edit), &[cause]);
    }
    let lose_a_shard =
        |folder: &Path| fs::remove_file(folder.join("model-00002-of-00002.safetensors")).unwrap();
    assert_mentions(refusal(&lose_a_shard), &["no file in", "has the tensor"]);
}
