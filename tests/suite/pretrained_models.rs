//! The examples' models give what `transformers` does, on tiny models with random weights.

#![cfg(feature = "flex")]
#![allow(dead_code, reason = "the examples use the rest")]

#[path = "../../examples/sentences/bert.rs"]
mod bert;
#[path = "../../examples/classify/model.rs"]
mod classifier;
#[path = "../../examples/classify/data.rs"]
mod data;
#[path = "../../examples/llm/models/mod.rs"]
mod models;
#[path = "../../examples/sentences/pooling.rs"]
mod pooling;
#[path = "../../examples/pretrained/mod.rs"]
mod pretrained;
#[path = "../../examples/llm/text.rs"]
mod text;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use burn::prelude::*;
use burn::tensor::bf16;
use burn_compress::twins::Plan;
use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempDir;

use self::models::{Model, Precision, Weights};
use self::pooling::Pooling;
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

fn copy_of(name: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    for entry in fs::read_dir(tiny(name).0).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    folder
}

/// Sets those keys in a JSON file, which may be new.
fn set(folder: &TempDir, name: &str, keys: Value) {
    let file = folder.path().join(name);
    let mut all: Value =
        fs::read(&file).map_or(json!({}), |bytes| serde_json::from_slice(&bytes).unwrap());
    all.as_object_mut()
        .unwrap()
        .extend(keys.as_object().unwrap().clone());
    fs::create_dir_all(file.parent().unwrap()).unwrap();
    fs::write(file, all.to_string()).unwrap();
}

fn load(folder: &TempDir) -> anyhow::Result<Model> {
    Model::load(
        folder.path(),
        Weights::Folder(Precision::Int8),
        &Device::flex(),
    )
}

fn last_logits(model: anyhow::Result<Model>) -> Vec<f32> {
    let ids = tiny("llama").1.ids;
    let model = model.unwrap();
    values(model.logits(&ids, 1, &mut model.cache(ids.len())))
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
        let load =
            |precision| Model::load(&folder, Weights::Folder(precision), &Device::flex()).unwrap();
        // Several tokens on an empty cache, several on a used one, and one.
        let logits = |model: &Model| {
            let (mut cache, len) = (model.cache(ids.len()), ids.len());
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
fn keys_or_values_beyond_a_half_cache_are_refused() {
    for layer in ["k_proj", "v_proj"] {
        let (folder, ids) = (copy_of("llama"), tiny("llama").1.ids);
        let file = folder.path().join("model-00001-of-00002.safetensors");
        let mut bytes = fs::read(&file).unwrap();
        let start = 8 + u64::from_le_bytes(*bytes.first_chunk().unwrap()) as usize;
        let header: Value = serde_json::from_slice(&bytes[8..start]).unwrap();
        let place = &header[format!("model.layers.0.self_attn.{layer}.weight")]["data_offsets"];
        let [first, end] = [0, 1].map(|side| start + place[side].as_u64().unwrap() as usize);
        for value in bytes[first..end].as_chunks_mut().0 {
            *value = (bf16::from_f32(1e7) * bf16::from_le_bytes(*value)).to_le_bytes();
        }
        fs::write(file, bytes).unwrap();

        let write = |precision| {
            let model = Model::load(folder.path(), Weights::Folder(precision), &Device::flex());
            text::generate(&model.unwrap(), &ids, 2, |_| Ok(true))
        };
        assert_mentions(write(Precision::Int8).err().unwrap(), &["--precision f32"]);
        write(Precision::F32).unwrap();
    }
}

#[test]
fn sentence_encoder() {
    let (device, (folder, expected)) = (Device::flex(), tiny("bert"));
    for (plan, limit) in [(Plan::new(None), 1e-5), (Plan::default(), 0.03)] {
        let model = bert::Bert::load(&folder, &plan, &device).unwrap();
        assert_within(
            &values(
                Pooling::Mean.embed(model.states(pretrained::ids_on(&expected.ids, &device), None)),
            ),
            &expected.output,
            limit,
        );
    }
}

#[test]
fn a_folder_that_does_not_fit_is_refused_with_the_cause() {
    let refusal = |change: &dyn Fn(&Path)| {
        let folder = copy_of("llama");
        change(folder.path());
        format!("{:#}", load(&folder).err().unwrap())
    };
    for (old, new, cause) in [
        ("\"llama\"", "\"mamba\"", "\"mamba\", and not one of"),
        ("\"llama3\"", "\"yarn\"", "yarn"),
        (
            "\"num_hidden_layers\": 2",
            "\"num_hidden_layers\": 1",
            "no place for it",
        ),
        (
            "\"head_dim\"",
            "\"quantization_config\": {}, \"head_dim\"",
            "quantization_config",
        ),
        (
            "\"head_dim\"",
            "\"partial_rotary_factor\": 0.5, \"head_dim\"",
            "partial_rotary_factor",
        ),
        (
            "\"tie_word_embeddings\": false",
            "\"tie_word_embeddings\": true",
            "differs from the table",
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
    assert_mentions(refusal(&lose_a_shard), &["the index names", "00002-of"]);
    let add_adapter = |folder: &Path| fs::write(folder.join("adapter_config.json"), "{}").unwrap();
    assert_mentions(refusal(&add_adapter), &["adapter_config.json"]);
}

#[test]
fn stale_shards_do_not_count_and_a_tied_table_may_have_either_name() {
    let folder = copy_of("llama");
    let expected = last_logits(load(&folder));
    fs::copy(
        tiny("gpt2").0.join("model.safetensors"),
        folder.path().join("model-00003-of-00003.safetensors"),
    )
    .unwrap();
    assert_eq!(last_logits(load(&folder)), expected);

    let folder = copy_of("gpt2");
    let (expected, file) = (
        last_logits(load(&folder)),
        folder.path().join("model.safetensors"),
    );
    let bytes = fs::read(&file).unwrap();
    let tensors = safetensors::SafeTensors::deserialize(&bytes)
        .unwrap()
        .tensors();
    let table = tensors
        .iter()
        .find(|(name, _)| name.contains("wte"))
        .unwrap()
        .1
        .clone();
    for keeps_table in [true, false] {
        let kept = tensors
            .iter()
            .filter(|(name, _)| keeps_table || !name.contains("wte"))
            .cloned();
        let all = kept.chain([("lm_head.weight".to_owned(), table.clone())]);
        fs::write(&file, safetensors::serialize(all, None).unwrap()).unwrap();
        assert_eq!(last_logits(load(&folder)), expected);
    }
}

#[test]
fn rope_scaling_takes_the_place_of_rope_parameters() {
    let folder = copy_of("llama");
    let config: Value =
        serde_json::from_slice(&fs::read(folder.path().join("config.json")).unwrap()).unwrap();
    let expected = last_logits(load(&folder));
    set(
        &folder,
        "config.json",
        json!({ "rope_parameters": { "rope_type": "default", "rope_theta": 7.0 } }),
    );
    assert_ne!(last_logits(load(&folder)), expected);
    set(
        &folder,
        "config.json",
        json!({ "rope_scaling": config["rope_parameters"] }),
    );
    assert_eq!(last_logits(load(&folder)), expected);
}

#[test]
fn the_settings_for_writing_are_obeyed_or_named() {
    let (folder, file) = (copy_of("gpt2"), "generation_config.json");
    assert_eq!(load(&folder).unwrap().generation.stop_tokens, [0]);
    set(
        &folder,
        file,
        json!({ "eos_token_id": [2, 5], "temperature": 0.6, "num_beams": 1 }),
    );
    let generation = load(&folder).unwrap().generation;
    assert_eq!(
        (generation.stop_tokens, generation.unsupported),
        (vec![2, 5], vec![])
    );
    set(
        &folder,
        file,
        json!({ "do_sample": true, "repetition_penalty": 1.1 }),
    );
    assert_eq!(
        load(&folder).unwrap().generation.unsupported,
        ["do_sample = true", "repetition_penalty = 1.1"]
    );
}

#[test]
fn a_language_model_starts_from_its_frozen_file() {
    for folder in ["llama", "gpt2"].map(copy_of) {
        let file = folder.path().join("frozen.bpk");
        load(&folder).unwrap().save(&file).unwrap();
        let frozen = Model::load(folder.path(), Weights::Frozen(&file), &Device::flex());
        assert_eq!(last_logits(frozen), last_logits(load(&folder)));
    }
}

#[test]
fn the_pooling_is_the_folders_or_is_refused() {
    let states =
        || Tensor::<3>::from_floats([[[3.0, -4.0], [-3.0, 4.0], [0.0, 3.0]]], &Device::flex());
    let read = |file, keys| {
        let folder = copy_of("bert");
        set(&folder, file, keys);
        Pooling::read(folder.path()).map_err(|error| format!("{error:#}"))
    };
    let file = "1_Pooling/config.json";
    for (keys, expected) in [
        (
            json!({ "pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false }),
            [0.6, -0.8],
        ),
        (json!({ "pooling_mode": "max" }), [0.6, 0.8]),
        (json!({ "pooling_mode": ["mean"] }), [0.0, 1.0]),
    ] {
        assert_within(
            &values(read(file, keys).unwrap().embed(states())),
            &expected,
            1e-6,
        );
    }
    assert_mentions(
        read(file, json!({ "pooling_mode_lasttoken": true })).unwrap_err(),
        &["lasttoken"],
    );
    let prompted = read(
        "config_sentence_transformers.json",
        json!({ "default_prompt_name": "query" }),
    );
    assert_mentions(prompted.unwrap_err(), &["default_prompt_name"]);

    let folder = copy_of("bert");
    let stages = json!([{ "path": "2_Dense", "type": "sentence_transformers.models.Dense" }]);
    fs::write(folder.path().join("modules.json"), stages.to_string()).unwrap();
    assert_mentions(Pooling::read(folder.path()).unwrap_err(), &["Dense"]);
    fs::write(
        folder.path().join("config.json"),
        r#"{ "model_type": "mpnet" }"#,
    )
    .unwrap();
    assert_mentions(
        bert::Bert::new(folder.path(), &Device::flex()).unwrap_err(),
        &["mpnet"],
    );
}

#[test]
fn the_longest_sentence_is_the_folders() {
    let folder = copy_of("bert");
    let longest = || {
        pooling::Limits::read(folder.path(), 64)
            .unwrap()
            .max_seq_length
    };
    assert_eq!(longest(), Some(64));
    set(
        &folder,
        "tokenizer_config.json",
        json!({ "model_max_length": 16 }),
    );
    assert_eq!(longest(), Some(16));
    set(&folder, "sentence_bert_config.json", json!({}));
    for (file, keys, expected) in [
        (
            "tokenizer_config.json",
            json!({ "model_max_length": 1e30 }),
            64,
        ),
        (
            "tokenizer_config.json",
            json!({ "model_max_length": 20 }),
            20,
        ),
        (
            "sentence_bert_config.json",
            json!({ "max_seq_length": 3 }),
            3,
        ),
    ] {
        set(&folder, file, keys);
        assert_eq!(longest(), Some(expected));
    }
    let mut ids = vec![101, 5, 6, 7, 102];
    assert!(bert::cut_to(&mut ids, 3) && ids == [101, 5, 102]);
}

#[test]
fn the_adapters_of_peft_give_its_logits_and_save_as_it_wrote_them() {
    let (device, (folder, expected), again) = (
        Device::flex(),
        tiny("bert_adapters"),
        TempDir::new().unwrap(),
    );
    let read = |folder: &Path| {
        let bytes = fs::read(folder.join("adapter_model.safetensors")).unwrap();
        let tensors = safetensors::SafeTensors::deserialize(&bytes)
            .unwrap()
            .tensors()
            .into_iter();
        BTreeMap::from_iter(
            tensors.map(|(name, view)| (name, (view.shape().to_vec(), view.data().to_vec()))),
        )
    };
    // These logits are sums that nearly cancel, and a merge rounds the weights twice.
    for (plan, limit) in [(Plan::new(None), 1e-5), (Plan::default(), 0.15)] {
        let base = bert::Bert::load(&tiny("bert").0, &plan, &device).unwrap();
        let mut model = classifier::Classifier::new(base, 3, &device);
        classifier::peft().load(&mut model, &folder).unwrap();
        // The second sentence is padded.
        let batch = [&expected.ids[..], &expected.ids[..7]];
        assert_within(
            &values(model.logits(&batch, &device)),
            &expected.output,
            limit,
        );
        classifier::peft().save(&model, &again).unwrap();
        assert!(read(again.path()) == read(&folder));
        assert_within(
            &values(model.materialize().logits(&batch, &device)),
            &expected.output,
            limit,
        );
    }
}

#[test]
fn labelled_texts_load_as_people_save_them_or_name_the_line() {
    let folder = TempDir::new().unwrap();
    let read = |name: &str, text: &str| {
        let (data, [text_column, label_column]) = (
            folder.path().join(name),
            ["text", "label"].map(String::from),
        );
        fs::write(&data, text).unwrap();
        let source = data::Source {
            data,
            text_column,
            label_column,
            delimiter: None,
        };
        source.read().map_err(|error| format!("{error:#}"))
    };
    for (name, text) in [
        ("a.csv", "text,label\n\"Wet, cold\",1\nDry,0\n"),
        (
            "b.CSV",
            "\u{feff}\r\nid, Label ,Text\r\n7, 1 ,\"Wet, cold\"\r\n,,\r\n8,0,Dry,",
        ),
        ("c.tsv", "text\tlabel\nWet, cold\t1\nDry\t0\n"),
        (
            "d.jsonl",
            "{\"text\": \"Wet, cold\", \"label\": 1}\n\n{\"label\": \"0\", \"Text\": \"Dry\"}",
        ),
    ] {
        let labelled = read(name, text).unwrap();
        assert_eq!(labelled.labels, ["0", "1"]);
        assert_eq!(labelled.texts, [("Wet, cold".into(), 1), ("Dry".into(), 0)]);
    }
    for (name, text, cause) in [
        (
            "a.csv",
            "text,label\nDry,\u{e9}\nWet,e\u{301}.\n",
            "spell them alike",
        ),
        ("a.csv", "text;label\nDry;0\n", "--delimiter"),
        (
            "a.csv",
            "text,label\nDry,0\nWet, cold,1\n",
            "line 3 has more cells",
        ),
        (
            "a.csv",
            "text,label\nDry,No\nWet,no\n",
            "line 3 has the label `no`",
        ),
        (
            "a.csv",
            "text,label\nDry\n",
            "line 2 has no text or no label",
        ),
        (
            "d.jsonl",
            "\n{\"text\": \"Dry\", \"label\": null}",
            "line 2",
        ),
    ] {
        assert_mentions(read(name, text).unwrap_err(), &[cause]);
    }
}
