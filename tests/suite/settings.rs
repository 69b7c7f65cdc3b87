//! Settings as files, and those that every method shares: warm-up, decay and groups.

use burn::config::Config;
use burn::module::ParamGroup;
use burn::prelude::*;
use burn_compress::{
    CompressedOptimizerConfig, Compression, Method, StateRule, ValueFormat, run_threads,
};

use crate::support::{
    Bag, assert_close, assert_mentions, every_setting, fixture, sgd, small_config,
};

on_every_backend!(
    a_dense_warm_up_comes_before_every_codec_and_local_step,
    decay_forgets_its_share_of_both_residuals,
    groups_have_their_own_codecs_and_must_match_alike,
);

/// The value of every setting, whether or not it was set.
fn json(config: &CompressedOptimizerConfig) -> serde_json::Value {
    let mut all = every_setting(config);
    all["keys"].take();
    all
}

#[test]
fn a_saved_file_holds_only_what_was_set_and_version_6_opens_from_both() {
    let config = (CompressedOptimizerConfig::default().with_block_size(512))
        .with_state("codes", StateRule::Mean)
        .with_state("layers.*.memory", StateRule::Own);
    let expected = serde_json::json!({
        "version": 7, "block_size": 512, "state": { "codes": "mean", "layers.*.memory": "own" }
    });
    let mut cbor = Vec::new();
    ciborium::into_writer(&config, &mut cbor).unwrap();
    let bytes = std::fs::read(fixture("optimizer_config_v6.postcard")).unwrap();
    for copy in [
        CompressedOptimizerConfig::load(fixture("optimizer_config_v6.json")).unwrap(),
        postcard::from_bytes(&bytes).unwrap(),
        ciborium::from_reader(&cbor[..]).unwrap(),
        config,
    ] {
        assert_eq!(serde_json::to_value(&copy).unwrap(), expected);
        let outer = json(&copy.with_method(Method::Outer));
        assert_eq!(
            (&outer["outer_momentum"], &outer["dense_below"]),
            (&0.5.into(), &0.into())
        );
    }
}

#[test]
fn version_7_opens_from_both_and_sharding_has_a_default_of_its_own() {
    let config = CompressedOptimizerConfig::default().with_sharding(true);
    let bytes = std::fs::read(fixture("optimizer_config_v7.postcard")).unwrap();
    let loaded = CompressedOptimizerConfig::load(fixture("optimizer_config_v7.json")).unwrap();
    for copy in [loaded, postcard::from_bytes(&bytes).unwrap()] {
        assert_eq!(
            (json(&copy), &json(&copy)["compression"]),
            (json(&config), &"scaled3".into())
        );
        assert_eq!(json(&copy.with_sharding(false))["compression"], "scaled4");
    }
}

#[test]
fn an_older_file_follows_a_new_method_but_for_what_was_chosen() {
    let postcard = std::fs::read(fixture("optimizer_config_v5.postcard")).unwrap();
    let loaded = CompressedOptimizerConfig::load(fixture("optimizer_config_v5.json")).unwrap();
    for old in [loaded, postcard::from_bytes(&postcard).unwrap()] {
        assert_eq!(json(&old.with_method(Method::Outer))["outer_momentum"], 0.5);
    }
    let chosen = CompressedOptimizerConfig::load(fixture("optimizer_config_v1.json")).unwrap();
    assert_eq!(json(&chosen.with_method(Method::Outer))["dense_below"], 100);
    let zero = CompressedOptimizerConfig::default().with_outer_momentum(0.0);
    let zero = CompressedOptimizerConfig::load_binary(&serde_json::to_vec(&zero).unwrap()).unwrap();
    assert_eq!(
        json(&zero.with_method(Method::Outer))["outer_momentum"],
        0.0
    );
}

#[test]
fn names_load_in_any_letter_case() {
    let typed = br#"{ "Compression": " TopK:0.1 ", "method": "OneBit-Adam", "DENSE_WARMUP": 2,
        "top_k_values": "Int8", "state": { "Codes": " MEAN" } }"#;
    let expected = CompressedOptimizerConfig::new(Compression::top_k(0.1).unwrap())
        .with_method(Method::OneBitAdam)
        .with_dense_warmup(2)
        .with_top_k_values(ValueFormat::Int8)
        .with_state("Codes", StateRule::Mean);
    assert_eq!(
        json(&CompressedOptimizerConfig::load_binary(typed).unwrap()),
        json(&expected)
    );
    assert_eq!(
        " SIGNS".parse::<Compression>().unwrap(),
        Compression::signs()
    );
    assert_eq!("Outer ".parse::<Method>().unwrap(), Method::Outer);
}

#[test]
fn the_version_1_fixture_opens_and_saves_again() {
    let expected = CompressedOptimizerConfig::new(Compression::top_k(0.05).unwrap())
        .with_method(Method::Updates)
        .with_group(ParamGroup::from_predicate("embedding"), Compression::bf16())
        .with_group(
            ParamGroup::from_regex(r"^head\.")
                .unwrap()
                .exclude(ParamGroup::from_path("head.bias")),
            Compression::one_bit(),
        )
        .with_dense_warmup(20)
        .with_residual_decay(0.01)
        .with_local_steps(8)
        .with_outer_momentum(0.5)
        .with_outer_rate(0.7)
        .with_top_k_values(ValueFormat::Int8)
        .with_gather_quota(2)
        .with_density_warmup(30)
        .with_dense_below(100)
        .with_block_size(256)
        .with_bucket_size(4096)
        .with_max_skipped_steps(3)
        .with_replica_check(false);
    let loaded = CompressedOptimizerConfig::load(fixture("optimizer_config_v1.json")).unwrap();
    assert_eq!(json(&loaded), json(&expected));

    let file = tempfile::NamedTempFile::new().unwrap();
    loaded.save(&file).unwrap();
    std::fs::write(
        &file,
        format!("\u{feff}{}", std::fs::read_to_string(&file).unwrap()),
    )
    .unwrap();
    assert_eq!(
        json(&CompressedOptimizerConfig::load(&file).unwrap()),
        json(&expected)
    );
}

/// A format without keys has no way to tell that a later field is missing.
#[test]
fn version_1_opens_from_postcard_and_version_2_from_both() {
    let bytes = std::fs::read(fixture("optimizer_config_v1.postcard")).unwrap();
    let (old, next): (CompressedOptimizerConfig, u8) =
        postcard::from_bytes(&[&bytes[..], &[1]].concat()).unwrap();
    let expected = CompressedOptimizerConfig::load(fixture("optimizer_config_v1.json")).unwrap();
    assert_eq!((json(&old), next), (json(&expected), 1));

    let new = CompressedOptimizerConfig::new(Compression::bits(4).unwrap())
        .with_delay(true)
        .with_delayed_agreement(true);
    let loaded = CompressedOptimizerConfig::load(fixture("optimizer_config_v2.json")).unwrap();
    assert_eq!(json(&loaded), json(&new));
    let bytes = postcard::to_allocvec(&new).unwrap();
    assert_eq!(json(&postcard::from_bytes(&bytes).unwrap()), json(&new));
}

#[test]
fn version_2_opens_from_postcard_and_version_3_from_both() {
    // Version 2 is the first with one more setting.
    let mut bytes = std::fs::read(fixture("optimizer_config_v1.postcard")).unwrap();
    bytes[0] = 2;
    let (old, next): (CompressedOptimizerConfig, u8) =
        postcard::from_bytes(&[&bytes[..], &[0, 7]].concat()).unwrap();
    let expected = CompressedOptimizerConfig::load(fixture("optimizer_config_v1.json")).unwrap();
    assert_eq!((json(&old), next), (json(&expected), 7));

    let new = CompressedOptimizerConfig::new(Compression::sparse(0.02).unwrap())
        .with_method(Method::Outer)
        .with_local_steps(20)
        .with_overlap_steps(3);
    let loaded = CompressedOptimizerConfig::load(fixture("optimizer_config_v3.json")).unwrap();
    let bytes = std::fs::read(fixture("optimizer_config_v3.postcard")).unwrap();
    for copy in [loaded, postcard::from_bytes(&bytes).unwrap()] {
        assert_eq!(json(&copy), json(&new));
    }
}

#[test]
fn versions_4_and_5_open_from_both() {
    let fourth = CompressedOptimizerConfig::new(Compression::signs()).with_two_level(true);
    let fifth = (fourth.clone().with_clip_norm(1.5).with_keep_zeros(true))
        .with_state_merging(false)
        .with_rank_seeds(false)
        .with_save_frozen(false);
    for (version, expected) in [(4, fourth), (5, fifth)] {
        let file = |kind| fixture(&format!("optimizer_config_v{version}.{kind}"));
        let loaded = CompressedOptimizerConfig::load(file("json")).unwrap();
        let bytes = std::fs::read(file("postcard")).unwrap();
        for copy in [loaded, postcard::from_bytes(&bytes).unwrap()] {
            assert_eq!(json(&copy), json(&expected));
        }
    }
}

#[test]
fn what_is_left_out_has_its_default() {
    let empty = json(&CompressedOptimizerConfig::load_binary(b"{}").unwrap());
    assert_eq!(
        empty,
        json(&CompressedOptimizerConfig::new(
            Compression::scaled(4).unwrap()
        ))
    );
    assert_eq!(empty["method"], "gradients");
    for method in [
        Method::Gradients,
        Method::Updates,
        Method::OneBitAdam,
        Method::Outer,
    ] {
        assert_eq!(method.to_string().parse::<Method>().unwrap(), method);
        assert_eq!(serde_json::to_value(method).unwrap(), method.to_string());
    }
}

#[test]
fn a_wrong_key_or_value_is_named() {
    for (members, parts) in [
        (r#""blok_size": 8"#, ["blok_size", "block_size"]),
        (r#""block_size": 0"#, ["block_size", "0 is not from 1"]),
        (r#""block_size": -1"#, ["block_size", "-1"]),
        (r#""delay": true, "delay": false"#, ["delay", "duplicate"]),
        (r#""compression": "3bit""#, ["compression", "3bit"]),
        (r#""compression": "topk:2""#, ["compression", "2 is not in"]),
        (r#""method": "update""#, ["method", "updates"]),
        (r#""residual_decay": 1"#, ["residual_decay", "[0, 1)"]),
        (
            r#""method": "updates", "outer_rate": 0"#,
            ["outer_rate", "positive"],
        ),
        (
            r#""local_steps": 4"#,
            ["local_steps", "for the method updates"],
        ),
        (
            r#""method": "updates", "delay": true"#,
            ["delay", "for the method gradients"],
        ),
        (r#""method": "onebit-adam""#, ["dense_warmup", "variance"]),
        (
            r#""groups": [{ "compresion": "1bit" }]"#,
            ["groups[0]", "compresion"],
        ),
        (
            r#""groups": [{
                "compression": "1bit",
                "parameters": { "matcher": "All", "exclude": "All" }
            }]"#,
            ["groups.0.parameters.exclude", "unknown"],
        ),
        (
            r#""delayed_agreement": true"#,
            ["delayed_agreement", "needs `delay`"],
        ),
        (
            r#""overlap_steps": 2"#,
            ["overlap_steps", "for the method outer"],
        ),
        (r#""version": 8"#, ["version 8", "unknown"]),
        (r#""clip_norm": -1"#, ["clip_norm", "positive"]),
    ] {
        let loaded = CompressedOptimizerConfig::load_binary(format!("{{ {members} }}").as_bytes());
        assert_mentions(loaded.unwrap_err(), &parts);
    }
}

fn a_dense_warm_up_comes_before_every_codec_and_local_step(device: &Device) {
    let base = small_config("1bit")
        .with_dense_warmup(2)
        .with_group(ParamGroup::from_path("tensors.1"), Compression::bf16());
    let local = base
        .clone()
        .with_method(Method::Updates)
        .with_local_steps(3)
        .with_outer_momentum(0.9);
    for (config, first_compressed) in [(base, 2), (local, 4)] {
        run_threads(2, |worker| {
            let mut runs = [config.clone(), small_config("none")]
                .map(|config| (sgd(&config, &worker), Bag::new(&[64, 64], device)));
            for step in 0..=first_compressed {
                for (optim, model) in &mut runs {
                    *model = optim.step(
                        0.1,
                        model.clone(),
                        model.random_gradients(worker.rank(), step),
                    )?;
                }
                assert_eq!(runs[0].0.residual_norm()? > 0.0, step == first_compressed);
                if step < 2 {
                    assert_close(
                        &runs[0].1.weights().concat(),
                        &runs[1].1.weights().concat(),
                        1e-6,
                    );
                }
            }
            Ok(())
        })
        .unwrap();
    }
}

fn decay_forgets_its_share_of_both_residuals(device: &Device) {
    run_threads(3, |worker| {
        let model = Bag::new(&[200], device);
        let leftovers = |decay| {
            let mut optim = sgd(&small_config("1bit").with_residual_decay(decay), &worker);
            optim
                .reduce(&model, model.random_gradients(worker.rank(), 0))
                .unwrap();
            optim.set_compression(Compression::none());
            let mean = optim.reduce(&model, model.gradients(&[Some(vec![0.0f32; 200])]));
            model
                .read::<f32>(&mean.unwrap().unwrap())
                .remove(0)
                .unwrap()
        };
        let kept: Vec<f32> = leftovers(0.0).iter().map(|value| 0.75 * value).collect();
        assert!(kept.iter().any(|value| value.abs() > 0.1));
        assert_close(&leftovers(0.25), &kept, 1e-6);
        Ok(())
    })
    .unwrap();
}

fn groups_have_their_own_codecs_and_must_match_alike(device: &Device) {
    run_threads(3, |worker| {
        let model = Bag::new(&[64; 3], device);
        let mean = |config: CompressedOptimizerConfig| {
            let mean =
                sgd(&config, &worker).reduce(&model, model.random_gradients(worker.rank(), 0))?;
            Ok::<_, burn_compress::Error>(model.read::<f32>(&mean.unwrap()))
        };
        let by_id = |index: usize| ParamGroup::from_ids(vec![model.tensors[index].id]);
        let grouped = small_config("4bit")
            .with_group(
                ParamGroup::from_regex("[12]$").unwrap(),
                Compression::none(),
            )
            .with_group(by_id(2), Compression::bf16());
        for (index, (mean_in_group, codec)) in mean(grouped)?
            .into_iter()
            .zip(["4bit", "none", "bf16"])
            .enumerate()
        {
            assert_eq!(mean_in_group, mean(small_config(codec))?[index]);
        }
        let misspelt =
            small_config("4bit").with_group(ParamGroup::from_path("tensor.0"), Compression::none());
        assert_mentions(
            mean(misspelt).unwrap_err(),
            &["group 0 matches no parameter"],
        );
        let stray = small_config("4bit").with_group(by_id(worker.rank() % 2), Compression::none());
        assert_mentions(mean(stray).unwrap_err(), &["rank 1 differs", "groups"]);
        Ok(())
    })
    .unwrap();
}
