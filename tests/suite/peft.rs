//! Adapters in the folders of `peft`.

#![cfg(feature = "flex")]

use burn::module::{Lora, ParamGroup, RunningState};
use burn::nn::{self, BatchNormConfig, LinearConfig};
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn::tensor::FloatDType;
use burn_compress::twins::{Linear, Peft, Plan, add_lora, add_lora_with, thaw};

use crate::block_reference::assert_within;
use crate::lora::{Tune, exact, with_table};
use crate::new_heads::Headed;
use crate::plans::{Model, frozen};
use crate::support::{assert_mentions, random, tensor, values};

#[test]
fn a_peft_folder_holds_the_adapters_and_the_head_and_is_checked() {
    let (device, folder, peft) = (
        Device::flex(),
        tempfile::tempdir().unwrap(),
        Peft::new(str::to_owned),
    );
    let adapted = |lora: Lora| {
        let mut model = Headed::awaiting(&device);
        add_lora_with(&mut model, &lora, ParamGroup::from_predicate("head")).unwrap();
        model
    };
    assert_mentions(
        peft.save(&Headed::awaiting(&device), &folder).unwrap_err(),
        &["no adapter"],
    );
    let saved = adapted(with_table(2.0)).map(&mut Tune(0.5, Vec::new()));
    assert_mentions(
        Peft::new(|_| "one".into())
            .save(&saved, &folder)
            .unwrap_err(),
        &["two tensors"],
    );
    peft.save(&saved.valid(), &folder).unwrap();
    for mut model in [
        Headed::awaiting(&device),
        adapted(with_table(2.0)),
        Headed::awaiting(&device.clone().autodiff()),
    ] {
        peft.load(&mut model, &folder).unwrap();
        assert_eq!(
            values::<f32, 3>(model.valid().logits()),
            values::<f32, 3>(saved.logits())
        );
        let model = model.valid().train();
        assert_eq!(
            GradientsParams::from_grads(model.logits().sum().backward(), &model).len(),
            2 * 6 + 2
        );
    }

    let refusal = |mut model: Headed| peft.load(&mut model, &folder).unwrap_err();
    assert_mentions(refusal(adapted(with_table(4.0))), &["alpha 2", "alpha 4"]);
    assert_mentions(refusal(adapted(Lora::new(3, 3.0))), &["rank 2", "rank 3"]);
    assert_mentions(
        peft.load(&mut exact(), &folder).unwrap_err(),
        &["no twin layer", "base.layers.0"],
    );
    let file = folder.path().join("adapter_config.json");
    let config = std::fs::read_to_string(&file).unwrap();
    for (old, new, cause) in [
        ("{", r#"{"use_dora": true,"#, "use_dora"),
        ("{", r#"{"init_lora_weights": "pissa","#, "pissa"),
        ("{", r#"{"alpha_pattern": {"head": 4},"#, "alpha_pattern"),
        ("LORA", "IA3", "IA3"),
        (r#""r": 2"#, r#""r": 3"#, "has shape [2, 9]"),
    ] {
        std::fs::write(&file, config.replace(old, new)).unwrap();
        assert_mentions(refusal(Headed::awaiting(&device)), &[cause]);
    }
}

#[test]
fn column_major_layers_thaw_and_take_a_whole_module() {
    let (device, folder) = (Device::flex(), tempfile::tempdir().unwrap());
    let new = |outputs| {
        LinearConfig::new(12, outputs)
            .with_layout(nn::LinearLayout::Col)
            .init(&device)
    };
    let x = || tensor(&random::<f32>(12, 1), [12], &device);
    let mut layer = Linear::from(new(12));
    Plan::default().freeze(&mut layer).unwrap();
    let base = layer.clone();
    thaw(&mut layer, FloatDType::F32).unwrap();
    assert_within(
        &values(
            new(12)
                .load_record(layer.clone().into_record())
                .forward(x()),
        ),
        &values(layer.forward(x())),
        1e-6,
    );

    let (peft, mut saved, mut loaded) = (
        Peft::new(str::to_owned),
        (base.clone(), new(3)),
        (base, new(3)).no_grad(),
    );
    add_lora_with(
        &mut saved,
        &Lora::new(2, 2.0),
        ParamGroup::from_regex("^1").unwrap(),
    )
    .unwrap();
    peft.save(&saved, &folder).unwrap();
    peft.load(&mut loaded, &folder).unwrap();
    assert_within(
        &values(loaded.1.forward(x())),
        &values(saved.1.forward(x())),
        1e-6,
    );
    assert!(loaded.train().1.weight.is_require_grad());
}

#[test]
fn adapters_keep_running_state_of_any_name_that_does_not_train() {
    #[derive(Module, Debug)]
    struct Codebook {
        usage: RunningState<Tensor<1>>,
    }

    let (device, folder) = (Device::flex().autodiff(), tempfile::tempdir().unwrap());
    let base = frozen(Model::filled(&device));
    let new = || {
        let usage = RunningState::new(Tensor::zeros([2], &device));
        (
            base.clone(),
            BatchNormConfig::new(2).init(&device),
            Codebook { usage },
        )
    };
    let (mut tuned, mut loaded, peft) = (new(), new(), Peft::new(str::to_owned));
    add_lora(&mut tuned, &Lora::new(2, 2.0)).unwrap();
    tuned.1.running_mean.update(Tensor::full([2], 3.0, &device));
    tuned.2.usage.update(Tensor::full([2], 5.0, &device));
    peft.save(&tuned, &folder).unwrap();
    peft.load(&mut loaded, &folder).unwrap();
    let states =
        [loaded.1.running_mean, loaded.2.usage].map(|state| values::<f32, 1>(state.value()));
    assert_eq!(states, [[3.0; 2], [5.0; 2]]);
    let config = std::fs::read(folder.path().join("adapter_config.json")).unwrap();
    let config: serde_json::Value = serde_json::from_slice(&config).unwrap();
    assert_eq!(config["modules_to_save"], serde_json::json!(["1", "2"]));
}
