//! A layer that the load has passed over trains, and is never frozen at random weights.

#![cfg(feature = "flex")]

use burn::module::{Lora, ParamGroup};
use burn::nn::LinearConfig;
use burn::nn::conv::{Conv1dConfig, ConvTranspose2dConfig};
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn::store::{BurnpackStore, ModuleSnapshot};
use burn_compress::run_threads;
use burn_compress::twins::{Linear, Peft, Plan, add_lora, add_lora_with, mark_loaded};

use crate::plans::{Model, frozen, mixed};
use crate::support::{Shift, adam, assert_mentions, small_config, values};

#[derive(Module, Debug)]
pub struct Headed {
    base: Model,
    head: Linear,
}

impl Headed {
    fn on(base: Model, device: &Device) -> Self {
        Self {
            base,
            head: LinearConfig::new(9, 3).init(device).into(),
        }
    }

    /// The file has no head.
    fn loaded(device: &Device, prepare: impl FnOnce(&mut Self)) -> Self {
        let new = |base| Self::on(base, device);
        let mut store = BurnpackStore::from_bytes(None).with_regex("^base");
        new(Model::filled(device)).save_into(&mut store).unwrap();
        let mut model = new(Model::new(device));
        prepare(&mut model);
        let file = BurnpackStore::from_bytes(Some(store.get_bytes().unwrap()));
        model.load_from(&mut file.allow_partial(true)).unwrap();
        model
    }

    pub fn awaiting(device: &Device) -> Self {
        Self::loaded(device, |model| {
            Plan::default().freeze_on_load(model).unwrap()
        })
    }

    pub fn logits(&self) -> Tensor<3> {
        self.head.forward(self.base.forward())
    }
}

#[test]
fn a_new_head_trains_and_is_never_frozen_at_random_weights() {
    let (device, lora, head) = (
        Device::flex().autodiff(),
        Lora::new(2, 2.0),
        ParamGroup::from_predicate("head"),
    );
    let words = ["head.weight", "random weights"];
    assert_mentions(
        Plan::default()
            .freeze(&mut Headed::loaded(&device, |_| {}))
            .unwrap_err(),
        &words,
    );
    assert_mentions(
        add_lora(&mut Headed::awaiting(&device), &lora).unwrap_err(),
        &words,
    );
    let drawn = Headed::loaded(&device, |_| {});
    drawn.logits();
    let drawn_before_the_load = Headed::loaded(&device, |model| drop(model.logits()));
    let mapped = [
        drawn.clone().no_grad(),
        Headed::loaded(&device, |_| {}).no_grad(),
    ];
    let others = [
        drawn,
        drawn_before_the_load,
        Headed::loaded(&device, |_| {}).valid(),
    ];
    for mut model in mapped.into_iter().chain(others) {
        assert_mentions(add_lora(&mut model, &lora).unwrap_err(), &words);
        assert_mentions(Plan::default().freeze(&mut model).unwrap_err(), &words);
    }
    let mut plain_head = (
        frozen(Model::filled(&device)),
        LinearConfig::new(9, 3).init(&device),
    );
    assert_mentions(
        add_lora(&mut plain_head, &lora).unwrap_err(),
        &["1.weight", "add_lora_with"],
    );
    plain_head.1.forward(Tensor::<2>::ones([1, 9], &device));
    for mut model in [plain_head.clone(), plain_head.valid()] {
        assert_mentions(
            add_lora(&mut model, &lora).unwrap_err(),
            &["1.weight", "no twin"],
        );
        model.1 = model.1.no_grad();
        add_lora(&mut model, &lora).unwrap();
    }
    let of_base = ParamGroup::from_predicate("layers.0");
    assert_mentions(
        add_lora_with(&mut Headed::awaiting(&device), &lora, of_base).unwrap_err(),
        &["layers.0", "frozen"],
    );

    for is_broadcast_first in [false, true] {
        let folder = tempfile::tempdir().unwrap();
        let outputs = run_threads(2, |worker| {
            let (mut optim, mut model) = (
                adam(&small_config("4bit"), &worker),
                Headed::awaiting(&device),
            );
            if is_broadcast_first {
                model = optim.broadcast(model)?;
                assert_mentions(add_lora(&mut model, &lora).unwrap_err(), &words);
            }
            add_lora_with(&mut model, &lora, head.clone())?;
            let model = optim.broadcast(model)?;
            let grads = GradientsParams::from_grads(model.logits().sum().backward(), &model);
            assert_eq!(grads.len(), 2 * 5 + 2);
            let model = optim.step(0.1, model, grads)?;
            optim.save_checkpoint(&folder, &model, &())?;

            let mut resumed = Headed::awaiting(&device);
            add_lora_with(&mut resumed, &lora, head.clone())?;
            let (resumed, _) =
                adam(&small_config("4bit"), &worker).load_checkpoint::<_, ()>(&folder, resumed)?;
            assert!(resumed.head.weight().unwrap().is_require_grad());
            Ok([model, resumed].map(|model| values::<f32, 3>(model.logits())))
        });
        let outputs = outputs.unwrap().concat();
        assert!(outputs.iter().all(|output| *output == outputs[0]));
    }
}

#[test]
fn neither_a_broadcast_nor_a_resume_passes_for_the_load() {
    let (device, folder) = (Device::flex().autodiff(), tempfile::tempdir().unwrap());
    run_threads(2, |worker| {
        let (mut optim, mut early) = (adam(&small_config("4bit"), &worker), Model::new(&device));
        mixed().freeze_on_load(&mut early)?;
        assert_mentions(
            optim.broadcast(early).unwrap_err(),
            &["freeze_on_load", "before the broadcast"],
        );
        let model = optim.broadcast(Headed::awaiting(&device))?;
        optim.save_checkpoint(&folder, &model, &())?;
        let (resumed, _) = optim.load_checkpoint::<_, ()>(&folder, Headed::awaiting(&device))?;
        assert!(model.head.weight().is_some() && resumed.head.weight().is_some());
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_broadcast_does_not_hide_a_new_head_and_a_step_makes_it_a_trained_one() {
    let (device, words) = (Device::flex().autodiff(), ["head.weight", "random weights"]);
    run_threads(2, |worker| {
        for model in [Headed::awaiting(&device), Headed::loaded(&device, |_| {})] {
            let mut optim = adam(&small_config("4bit"), &worker);
            let mut model = optim.broadcast(model)?;
            assert_mentions(Plan::default().freeze(&mut model).unwrap_err(), &words);
            let grads = GradientsParams::from_grads(model.logits().sum().backward(), &model);
            Plan::default().freeze(&mut optim.step(0.1, model, grads)?)?;
        }
        let early = Headed::loaded(&device, |model| {
            Plan::default().freeze_on_load(model).unwrap();
            add_lora(model, &Lora::new(2, 2.0)).unwrap();
        });
        assert_mentions(
            adam(&small_config("4bit"), &worker)
                .broadcast(early)
                .unwrap_err(),
            &words,
        );
        Ok(())
    })
    .unwrap();

    let (lora, only_weight) = (Lora::new(2, 2.0), ParamGroup::from_path("head.weight"));
    assert_mentions(
        add_lora_with(&mut Headed::awaiting(&device), &lora, only_weight).unwrap_err(),
        &["head.bias"],
    );
    // This is how a model gets ready for Burn's own loaders.
    add_lora(&mut frozen(Model::new(&device)), &lora).unwrap();
}

#[test]
fn a_new_head_is_found_in_any_order_and_by_what_rank_0_has_loaded() {
    let (device, lora) = (Device::flex().autodiff(), Lora::new(2, 2.0));
    let words = ["head.weight", "random weights", "mark_loaded"];
    run_threads(2, |worker| {
        let mut optim = adam(&small_config("4bit"), &worker);
        let broadcast_first = Headed::loaded(&device, |model| {
            *model = optim.broadcast(model.clone()).unwrap()
        });
        let own = match worker.rank() {
            0 => Headed::loaded(&device, |_| {}),
            _ => Headed::on(Model::new(&device), &device),
        };
        for mut model in [broadcast_first, optim.broadcast(own)?] {
            assert_mentions(add_lora(&mut model, &lora).unwrap_err(), &words);
            mark_loaded(&mut model, &ParamGroup::from_predicate("head"))?;
            Plan::default().freeze(&mut model.no_grad())?;
        }
        let own = Headed::loaded(&device, |_| {});
        let whole = if worker.rank() == 0 {
            own.map(&mut Shift)
        } else {
            own
        };
        add_lora(&mut optim.broadcast(whole)?, &lora)?;

        let adapted_first = Headed::loaded(&device, |model| add_lora(model, &lora).unwrap());
        assert_mentions(optim.broadcast(adapted_first.clone()).unwrap_err(), &words);
        let saved = Peft::new(str::to_owned).save(&adapted_first, tempfile::tempdir()?);
        assert_mentions(saved.unwrap_err(), &words);
        let stepped =
            adam(&small_config("4bit"), &worker).step(0.1, adapted_first, GradientsParams::new());
        assert_mentions(stepped.unwrap_err(), &words);
        Ok(())
    })
    .unwrap();
    let mut unloaded = (Model::new(&device), LinearConfig::new(9, 3).init(&device));
    assert_mentions(
        add_lora(&mut unloaded, &lora).unwrap_err(),
        &["1.weight", "no twin"],
    );
}

#[test]
fn a_convolution_that_a_broadcast_has_drawn_is_not_taken_for_a_loaded_one() {
    let (device, lora) = (Device::flex().autodiff(), Lora::new(2, 2.0));
    run_threads(2, |worker| {
        let heads = (
            Conv1dConfig::new(9, 3, 1).init(&device),
            ConvTranspose2dConfig::new([9, 3], [2, 2]).init(&device),
        );
        let mut optim = adam(&small_config("4bit"), &worker);
        let mut model = optim.broadcast((Model::filled(&device), heads))?;
        assert_mentions(
            add_lora(&mut model, &lora).unwrap_err(),
            &["1.0.weight", "no_grad"],
        );
        model.1.0 = model.1.0.no_grad();
        assert_mentions(add_lora(&mut model, &lora).unwrap_err(), &["1.1.weight"]);
        add_lora_with(&mut model, &lora, ParamGroup::from_regex(r"^1\.1").unwrap())?;
        assert!(model.1.1.weight.is_require_grad() && !model.1.0.weight.is_require_grad());
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_new_model_takes_adapters_once_its_other_layers_are_fixed() {
    for device in [Device::flex(), Device::flex().autodiff()] {
        let others = (
            Conv1dConfig::new(9, 3, 1).init(&device),
            LinearConfig::new(9, 3).init(&device),
        );
        let (mut model, lora) = ((Model::new(&device), others), Lora::new(2, 2.0));
        assert_mentions(
            add_lora(&mut model, &lora).unwrap_err(),
            &["1.0.weight", "no_grad"],
        );
        model.1 = model.1.no_grad();
        add_lora(&mut model, &lora).unwrap();
    }
}

#[test]
fn marking_needs_a_layer_to_mark() {
    let mut model = Headed::awaiting(&Device::flex());
    let error = mark_loaded(&mut model, &ParamGroup::from_predicate("tail")).unwrap_err();
    assert_mentions(error, &["tail", "matches no twin layer"]);
}
