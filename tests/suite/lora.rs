//! Adapters from start to end: adding, training, and merging them.

#![cfg(feature = "flex")]

use burn::module::{Lora, Param, ParamGroup};
use burn::nn::{self, EmbeddingConfig, LinearConfig};
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn::tensor::FloatDType;
use burn_compress::LinearPrecision::{self, Int8Rotated};
use burn_compress::twins::{Embedding, Linear, Plan, add_lora, load_frozen, thaw};
use burn_compress::{QuantizedLinear, run_threads};

use crate::block_reference::{assert_within, distance, tensors_of};
use crate::plans::{MIXED, Model, frozen};
use crate::support::{Shift, adam, assert_mentions, fixture, random, small_config, tensor, values};

on_every_backend!(adapters_get_burns_gradients_and_merge);

fn adapters_get_burns_gradients_and_merge(device: &Device) {
    let (device, lora) = (&device.clone().autodiff(), Lora::new(2, 6.0));
    let weight = Param::from_tensor(tensor(&random::<f32>(80 * 48, 1), [80, 48], device));
    let float = nn::Linear { weight, bias: None };
    let mut twin = Linear::from(float.clone());
    Plan::default().freeze(&mut twin).unwrap();
    add_lora(&mut twin, &lora).unwrap();
    let x = tensor(&random::<f32>(20 * 80, 2), [20, 80], device);
    let twin = twin.map(&mut Tune(0.5, Vec::new()));
    let float = float.apply_lora(lora).map(&mut Tune(0.5, Vec::new()));
    let (ours, burns) = (twin.forward(x.clone()), float.forward(x.clone()));
    assert_within(&values(ours.clone()), &values(burns.clone()), 0.02);
    let gradients =
        |output: Tensor<2>, model: &dyn Fn(_) -> Vec<f32>| model(output.square().sum().backward());
    let expected = gradients(burns, &|all| factor_gradients(&float, all));
    assert_eq!(expected.len(), 2 * (80 + 48));
    assert_within(
        &gradients(ours.clone(), &|all| factor_gradients(&twin, all)),
        &expected,
        0.03,
    );
    assert_within(&values(twin.materialize().forward(x)), &values(ours), 0.03);
}

fn factor_gradients(model: &impl Module, all: burn::tensor::Gradients) -> Vec<f32> {
    struct Collect(burn::tensor::Gradients, Vec<f32>);
    impl burn::module::ModuleVisitor for Collect {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            if param.dims().contains(&2) {
                self.1
                    .extend(values::<f32, D>(param.grad(&self.0).unwrap()));
            }
        }
    }
    let mut collect = Collect(all, Vec::new());
    model.visit(&mut collect);
    collect.1
}

#[test]
fn adapters_train_over_a_frozen_model_on_two_ranks() {
    let (lora, folder) = (Lora::new(2, 2.0), tempfile::tempdir().unwrap());
    let is_adapter = |tensor: &(String, Vec<u8>)| tensor.0.contains(".weight.lora.");
    let trained = run_threads(2, |worker| {
        let mut model = frozen(Model::filled(&Device::flex().autodiff()));
        let base = tensors_of(model.clone());
        add_lora(&mut model, &lora)?;
        let mut optim = adam(&small_config("4bit"), &worker);
        let (mut model, mut losses) = (optim.broadcast(model)?, Vec::new());
        for _ in 0..12 {
            let loss = (model.forward() - worker.rank() as f32 / 10.0)
                .square()
                .mean();
            losses.push(loss.clone().into_scalar::<f32>());
            let grads = GradientsParams::from_grads(loss.backward(), &model);
            assert_eq!(grads.len(), 2 * 5);
            model = optim.step(0.05, model, grads)?;
        }
        assert!(losses[11] < 0.6 * losses[0], "{losses:?}");
        let kept = tensors_of(model.clone())
            .into_iter()
            .filter(|tensor| !is_adapter(tensor));
        assert_eq!(kept.collect::<Vec<_>>(), base);
        Ok(model.valid())
    })
    .unwrap();
    assert_eq!(trained[0].output(), trained[1].output());

    let (mut loaded, file) = (Model::new(&Device::flex()), folder.path().join("model.bpk"));
    trained[0].clone().save_file(&file).unwrap();
    add_lora(&mut loaded, &lora).unwrap();
    load_frozen(&mut loaded, &file).unwrap();
    assert_eq!(loaded.output(), trained[0].output());
    assert_mentions(
        add_lora(&mut loaded, &lora).unwrap_err(),
        &["layers.0.weight", "already"],
    );
}

#[test]
fn an_adapter_is_burns() {
    let (device, lora) = (Device::flex(), Lora::new(2, 6.0));
    let new_layer = || LinearConfig::new(12, 5).init(&device);
    let float = new_layer().apply_lora(lora.clone());
    let (float, mut twin) = (float.map(&mut Shift), Linear::from(new_layer()));
    Plan::new(None).apply(&mut twin).unwrap();
    add_lora(&mut twin, &lora).unwrap();
    let (twin, x) = (
        twin.load_record(float.clone().into_record()),
        tensor(&random::<f32>(12, 1), [12], &device),
    );
    assert_within(
        &values(twin.forward(x.clone())),
        &values(float.forward(x)),
        1e-5,
    );
}

#[test]
fn adapters_and_frozen_rows_follow_the_models_checkpointing() {
    let mut model = frozen(Model::filled(
        &Device::flex().autodiff().gradient_checkpointing(),
    ));
    add_lora(&mut model, &Lora::new(2, 2.0)).unwrap();
    let grads = GradientsParams::from_grads(model.forward().sum().backward(), &model);
    assert_eq!(grads.len(), 2 * 5);
}

#[test]
fn a_new_column_major_layer_takes_its_file_and_an_adapter() {
    let (device, folder) = (Device::flex(), tempfile::tempdir().unwrap());
    let config = LinearConfig::new(12, 5).with_layout(burn::nn::LinearLayout::Col);
    let [mut saved, mut loaded] = [(); 2].map(|()| Linear::from(config.init(&device)));
    Plan::default().freeze(&mut saved).unwrap();
    for layer in [&mut saved, &mut loaded] {
        add_lora(layer, &Lora::new(2, 2.0)).unwrap();
    }
    saved
        .clone()
        .save_file(folder.path().join("layer.bpk"))
        .unwrap();
    load_frozen(&mut loaded, folder.path().join("layer.bpk")).unwrap();
    let output = |layer: Linear| layer.forward(Tensor::<1>::ones([12], &device)).into_data();
    assert_eq!(output(loaded), output(saved));
}

/// Gives the adapters' factors random values of about that size.
pub struct Tune(pub f32, pub Vec<String>);
impl burn::module::ModuleMapper for Tune {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.1.push(name.into());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.1.pop();
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let (path, shape) = (self.1.join("."), param.lazy_shape());
        if !path.contains(".lora.") {
            return param;
        }
        let drawn = random::<f32>(
            shape.num_elements(),
            crc32fast::hash(path.as_bytes()).into(),
        );
        param.map(|old| {
            (tensor(&drawn, shape.dims(), &old.device()) * self.0)
                .detach()
                .set_require_grad(old.is_require_grad())
        })
    }
}

pub fn with_table(alpha: f64) -> Lora {
    Lora::new(2, alpha).set_param_group(ParamGroup::from_any_predicates(vec!["table", "layers"]))
}

fn tuned(mut model: Model, alpha: f64) -> Model {
    add_lora(&mut model, &with_table(alpha)).unwrap();
    model.map(&mut Tune(0.5, Vec::new()))
}

pub fn exact() -> Model {
    let mut model = Model::filled(&Device::flex());
    Plan::new(None).apply(&mut model).unwrap();
    model
}

#[test]
fn a_table_that_the_group_names_gets_the_adapter_of_burns() {
    let (device, lora) = (
        Device::flex(),
        Lora::new(2, 6.0).set_param_group(ParamGroup::from_path("weight")),
    );
    let float = EmbeddingConfig::new(9, 12).init(&device);
    let mut twin = Embedding::from(float.clone());
    Plan::new(None).apply(&mut twin).unwrap();
    assert_mentions(
        add_lora(&mut twin, &Lora::new(2, 6.0)).unwrap_err(),
        &["no twin"],
    );
    add_lora(&mut twin, &lora).unwrap();
    let float = float.apply_lora(lora).map(&mut Shift);
    let twin = twin.load_record(float.clone().into_record());
    let (ids, x) = (
        Tensor::from_ints([[8, 0, 3]], &device),
        tensor(&random::<f32>(24, 1), [2, 12], &device),
    );
    assert_within(
        &values(twin.forward(ids.clone())),
        &values(float.forward(ids)),
        1e-5,
    );
    assert_within(
        &values(twin.logits(x.clone())),
        &values(x.matmul(float.weight.val().transpose())),
        1e-5,
    );
}

#[test]
fn adapters_merge_into_floats_and_into_frozen_layers() {
    let (device, folder) = (Device::flex(), tempfile::tempdir().unwrap());
    let file = folder.path().join("merged.bpk");
    let model = tuned(exact(), 2.0);
    assert!(distance(&exact().output(), &model.output()) > 0.2);
    model.clone().materialize().save_file(&file).unwrap();
    assert_within(&exact().load_file(&file).output(), &model.output(), 1e-5);

    let (mut base, mut served) = (Model::filled(&device), Model::new(&device));
    Plan::default().freeze(&mut base).unwrap();
    let model = tuned(base, 2.0);
    model.clone().materialize().save_file(&file).unwrap();
    load_frozen(&mut served, &file).unwrap();
    assert_eq!(served.precisions(), [Some(Int8Rotated); 6]);
    assert_within(&served.output(), &model.output(), 0.05);
    assert_eq!(
        tuned(frozen(Model::filled(&device)), 2.0)
            .materialize()
            .precisions(),
        MIXED
    );
}

#[test]
fn a_change_of_under_half_a_step_survives_a_merge_on_average() {
    use LinearPrecision::{Int4Blocks, Int8, Int8Blocks};
    let weights_of = |mut layer: Vec<Linear>| {
        thaw(&mut layer, FloatDType::F32).unwrap();
        values::<f32, 2>(layer.materialize()[0].weight().unwrap().val())
    };
    for (precision, alpha) in [
        (Int8Rotated, 2e-3),
        (Int8, 2e-3),
        (Int8Blocks, 2e-3),
        (Int4Blocks, 3e-2),
    ] {
        let weight = Param::from_tensor(tensor(
            &random::<f32>(256 * 256, 1),
            [256, 256],
            &Device::flex(),
        ));
        let mut layer = vec![Linear::from(nn::Linear { weight, bias: None })];
        Plan::new(precision).freeze(&mut layer).unwrap();
        let base = weights_of(layer.clone());
        add_lora(&mut layer, &Lora::new(2, alpha)).unwrap();
        let layer = layer.map(&mut Tune(2.0, Vec::new()));
        let (wanted, merged) = (weights_of(layer.clone()), weights_of(layer.materialize()));
        let along = |weights: &[f32]| -> f32 {
            (0..base.len())
                .map(|at| (weights[at] - base[at]) * (wanted[at] - base[at]))
                .sum()
        };
        let arrived = along(&merged) / along(&wanted);
        assert!((0.85..1.15).contains(&arrived), "{precision:?}: {arrived}");
    }
}

#[test]
fn a_frozen_model_thaws_to_its_rounded_weights_and_trains() {
    let (device, folder) = (Device::flex().autodiff(), tempfile::tempdir().unwrap());
    let mut model = frozen(Model::filled(&device));
    let expected = model.output();
    thaw(&mut model, FloatDType::F32).unwrap();
    assert_eq!(model.precisions(), [None; 6]);
    assert_within(&model.output(), &expected, 0.05);
    assert_eq!(
        GradientsParams::from_grads(model.forward().sum().backward(), &model).len(),
        13
    );
    model
        .clone()
        .save_file(folder.path().join("floats.bpk"))
        .unwrap();
    assert_eq!(
        exact().load_file(folder.path().join("floats.bpk")).output(),
        model.valid().output()
    );

    let float = LinearConfig::new(40, 7).init(&Device::flex());
    let thawed = nn::Linear::from(QuantizedLinear::from(float.clone()).into_frozen());
    assert_within(
        &values(thawed.weight.val()),
        &values(float.weight.val()),
        0.02,
    );
    assert_eq!(
        thawed.bias.unwrap().to_data(),
        float.bias.unwrap().to_data()
    );
}

#[test]
fn a_record_brings_its_alpha() {
    let saved = tuned(exact(), 2.0);
    assert_eq!(
        tuned(exact(), 4.0)
            .load_record(saved.clone().into_record())
            .output(),
        saved.output()
    );

    let (mut stored, expected) = (
        Model::new(&Device::flex()),
        tuned(frozen(Model::filled(&Device::flex())), 2.0),
    );
    add_lora(&mut stored, &with_table(32.0)).unwrap();
    load_frozen(&mut stored, fixture("adapters_v1.bpk")).unwrap();
    assert_within(&stored.output(), &expected.output(), 0.1);
}

#[test]
fn a_plan_names_the_linear_layers_that_it_cannot_reach() {
    let mut model = (
        Model::filled(&Device::flex()),
        [(); 2].map(|()| LinearConfig::new(9, 3).init(&Device::flex())),
    );
    assert_mentions(
        Plan::default().freeze(&mut model).unwrap_err(),
        &["1.0.weight", "1.1.weight", "`None`"],
    );
    assert!(model.0.table.weight().is_some());
    Plan::default()
        .with(ParamGroup::from_regex("^1").unwrap(), None)
        .freeze(&mut model)
        .unwrap();
    assert!(model.0.table.weight().is_none());
}

#[test]
fn a_channel_of_zeros_merges() {
    let (device, mut drawn) = (Device::flex(), random::<f32>(32 * 4, 1));
    drawn.iter_mut().step_by(4).for_each(|weight| *weight = 0.0);
    for precision in MIXED.into_iter().chain([Some(Int8Rotated)]) {
        let weight = Param::from_tensor(tensor(&drawn, [32, 4], &device));
        let mut layer = vec![Linear::from(nn::Linear { weight, bias: None })];
        Plan::new(precision).freeze(&mut layer).unwrap();
        add_lora(&mut layer, &Lora::new(2, 2.0)).unwrap();
        let (layer, x) = (
            layer.map(&mut Tune(1.0, Vec::new())),
            tensor(&random::<f32>(256, 2), [8, 32], &device),
        );
        let expected = values(layer[0].forward(x.clone()));
        assert_within(&values(layer.materialize()[0].forward(x)), &expected, 0.15);
    }
}

#[test]
fn a_resume_and_a_broadcast_refuse_another_alpha() {
    let folder = tempfile::tempdir().unwrap();
    run_threads(2, |worker| {
        let mut optim = adam(&small_config("4bit"), &worker);
        let error = optim
            .broadcast(tuned(exact(), [2.0, 8.0][worker.rank()]))
            .unwrap_err();
        assert_mentions(error, &["layers.0", "alpha"]);
        optim.save_checkpoint(&folder, &tuned(exact(), 2.0), &())?;
        for folder in [folder.path(), &fixture("adapters_v1")] {
            optim.load_checkpoint::<_, ()>(folder, tuned(exact(), 2.0))?;
            let error = optim
                .load_checkpoint::<_, ()>(folder, tuned(exact(), 8.0))
                .unwrap_err();
            assert_mentions(error, &["alpha", "is 4", "saved with 1"]);
        }
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_twin_in_floats_takes_an_empty_batch() {
    let layer = &exact().layers[0];
    assert_eq!(
        layer
            .forward(Tensor::<3>::zeros([0, 2, 12], &Device::flex()))
            .dims(),
        [0, 2, 12]
    );
}
