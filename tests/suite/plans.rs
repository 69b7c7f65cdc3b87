//! Whole models of twins: precisions by path, files, and the error report.

#![cfg(feature = "flex")]

use std::path::Path;

use burn::module::{Lora, Param, ParamGroup};
use burn::nn::{EmbeddingConfig, LayerNorm, LayerNormConfig, LinearConfig};
use burn::prelude::*;
use burn::store::{
    BurnToPyTorchAdapter, FloatCastAdapter, ModuleAdapter, ModuleSnapshot, PyTorchToBurnAdapter,
    SafetensorsStore,
};
use burn::tensor::DType;
use burn_compress::LinearPrecision::{self, Int4Blocks, Int8, Int8Blocks, Int8Weights, Int16};
use burn_compress::twins::{Embedding, Linear, Plan, add_lora, load_frozen};

use crate::block_reference::{assert_within, distance, tensors_of};
use crate::support::{Shift, assert_mentions, fixture, random, tensor, values};

#[derive(Module, Debug)]
pub struct Model {
    pub table: Embedding,
    pub layers: Vec<Linear>,
    norm: LayerNorm,
}

impl Model {
    /// Its weights are not drawn.
    pub fn new(device: &Device) -> Self {
        Self {
            table: EmbeddingConfig::new(9, 12).init(device).into(),
            layers: (0..5)
                .map(|_| LinearConfig::new(12, 12).init(device).into())
                .collect(),
            norm: LayerNormConfig::new(12).init(device),
        }
    }

    /// The same every time.
    pub fn filled(device: &Device) -> Self {
        struct Fill(u64);
        impl burn::module::ModuleMapper for Fill {
            fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
                let (shape, device) = (param.lazy_shape(), param.lazy_device());
                self.0 += 1;
                Param::from_tensor(tensor(
                    &random::<f32>(shape.num_elements(), self.0),
                    shape.dims(),
                    &device,
                ))
            }
        }
        Self::new(device).map(&mut Fill(0))
    }

    pub fn forward(&self) -> Tensor<3> {
        let x = self
            .table
            .forward(Tensor::from_ints([[8, 0, 3]], &self.norm.gamma.device()));
        let x = self.layers.iter().fold(x, |x, layer| {
            self.norm.forward(layer.forward(x.clone()) + x)
        });
        self.table.logits(x)
    }

    pub fn output(&self) -> Vec<f32> {
        values(self.forward())
    }

    pub fn precisions(&self) -> Vec<Option<LinearPrecision>> {
        self.layers
            .iter()
            .map(Linear::precision)
            .chain([self.table.precision()])
            .collect()
    }
}

pub const MIXED: [Option<LinearPrecision>; 6] = [
    Some(Int8),
    Some(Int16),
    Some(Int8Weights),
    None,
    Some(Int8Blocks),
    Some(Int4Blocks),
];

pub fn mixed() -> Plan {
    let layer = |index| ParamGroup::from_path(format!("layers.{index}.weight"));
    let plan = Plan::new(Int4Blocks).with(ParamGroup::from_predicate("layers"), Int8Blocks);
    (0..4).fold(plan, |plan, index| plan.with(layer(index), MIXED[index]))
}

pub fn frozen(mut model: Model) -> Model {
    mixed().freeze(&mut model).unwrap();
    model
}

#[test]
fn the_last_rule_wins_and_freezing_keeps_the_outputs() {
    let mut model = Model::filled(&Device::flex());
    mixed().apply(&mut model).unwrap();
    assert_eq!(model.precisions(), MIXED);
    let frozen = frozen(model.clone());
    assert_eq!(
        (frozen.precisions(), frozen.output()),
        (MIXED.into(), model.output())
    );
    assert!(frozen.table.weight().is_none() && frozen.layers[3].weight().is_some());
    assert_mentions(
        &frozen,
        &["Embedding {d_model: 12, n_embedding: 9, precision: Some(Int4Blocks), frozen: true"],
    );
}

#[test]
fn a_plan_that_cannot_hold_names_the_cause_and_changes_nothing() {
    let device = Device::flex();
    let (mut model, mut frozen) = (Model::filled(&device), frozen(Model::filled(&device)));
    let mistyped = Plan::new(None).with(ParamGroup::from_path("layers.0"), Int8);
    let refusals = [
        (
            mistyped.freeze(&mut model),
            ["rule 1", "layers.0", "`table.weight`"],
        ),
        (
            Plan::new(Int8).freeze(&mut model),
            ["`table.weight`", "embedding table", "not Int8"],
        ),
        (
            mixed().freeze_on_load(&mut model),
            ["`table.weight`", "values already", "`freeze`"],
        ),
        (
            Plan::default().apply(&mut frozen),
            ["`table.weight`", "frozen", "cannot change"],
        ),
        (
            mixed().errors(&frozen, Model::output).map(drop),
            ["`table.weight`", "frozen", "before"],
        ),
        (
            mixed().apply(&mut LinearConfig::new(2, 2).init(&device)),
            ["no layer", "twins", "Burn's"],
        ),
        (
            Plan::default()
                .freeze_on_load(&mut Linear::from(LinearConfig::new(0, 2).init(&device))),
            ["`weight`", "Int8Rotated", "empty"],
        ),
        (
            add_lora(&mut model, &Lora::new(0, 1.0)),
            ["invalid", "rank", "at least 1"],
        ),
        (
            add_lora(
                &mut model,
                &Lora::new(1, 1.0).set_param_group(ParamGroup::from_predicate("head")),
            ),
            ["head", "no twin", "Linear"],
        ),
    ];
    for (result, words) in refusals {
        assert_mentions(result.unwrap_err(), &words);
    }
    assert_eq!(model.output(), Model::filled(&device).output());
    assert_eq!(frozen.precisions(), MIXED);
}

#[test]
fn float_files_of_any_type_load_straight_into_a_frozen_model() {
    let device = Device::flex();
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        // A layer's weights and its bias are in different files.
        let shards = ["weight$", "(bias|gamma|beta)$"].map(|pattern| {
            let adapter = BurnToPyTorchAdapter.chain(FloatCastAdapter::to(dtype));
            let mut store = SafetensorsStore::from_bytes(None)
                .with_regex(pattern)
                .with_to_adapter(adapter);
            Model::filled(&device).save_into(&mut store).unwrap();
            store.get_bytes().unwrap()
        });
        let loaded = |mut model: Model| {
            for shard in &shards {
                let adapter = PyTorchToBurnAdapter.chain(FloatCastAdapter::to(DType::F32));
                let store = SafetensorsStore::from_bytes(Some(shard.clone())).allow_partial(true);
                model
                    .load_from(&mut store.with_from_adapter(adapter))
                    .unwrap();
            }
            model
        };
        let mut waiting = Model::new(&device);
        mixed().freeze_on_load(&mut waiting).unwrap();
        let (direct, floats) = (loaded(waiting), loaded(Model::new(&device)));
        assert_within(&floats.output(), &Model::filled(&device).output(), 0.1);
        assert_eq!(tensors_of(direct), tensors_of(frozen(floats)));
    }
}

#[test]
fn version_1_of_a_frozen_model_opens_with_its_precisions() {
    let (device, folder) = (Device::flex(), tempfile::tempdir().unwrap());
    let (made, file) = (
        frozen(Model::filled(&device)),
        folder.path().join("model.bpk"),
    );
    made.clone().save_file(&file).unwrap();
    let load = |file| {
        let mut model = Model::new(&device);
        let weight = model.table.weight().unwrap().clone();
        load_frozen(&mut model, file).unwrap();
        assert!(!weight.is_initialized());
        assert_eq!(model.precisions(), MIXED);
        model
    };
    assert_eq!(load(file).output(), made.output());

    // The release rounded its table in another way, and was as far from the floats.
    let mut exact = Model::filled(&device);
    Plan::new(None).apply(&mut exact).unwrap();
    let stored = load(fixture("twins_v1.bpk"));
    assert_within(&stored.output(), &exact.output(), 0.1);
    let input = tensor(&random::<f32>(12, 1), [12], &device);
    for (stored, exact) in stored.layers.iter().zip(&exact.layers) {
        let [stored, exact] = [stored, exact].map(|layer| values(layer.forward(input.clone())));
        assert_within(&stored, &exact, 0.02);
    }
}

#[test]
fn a_wrong_file_is_named_and_changes_nothing() {
    let (device, folder) = (Device::flex(), tempfile::tempdir().unwrap());
    let (mut model, file) = (Model::filled(&device), folder.path().join("model.bpk"));
    let mut refuse = |words: &[&str]| {
        let error = load_frozen(&mut model, &file).unwrap_err();
        assert_mentions(error, &[words, &["model.bpk"]].concat());
    };
    refuse(&[]);
    Model::filled(&device).save_file(&file).unwrap();
    refuse(&["no frozen layer", "freeze_on_load"]);
    let mut shorter = frozen(Model::filled(&device));
    shorter.layers.pop();
    shorter.save_file(&file).unwrap();
    refuse(&["Missing", "layers.4.weight"]);
    for (name, dtype) in [
        ("table.int4_blocks_v1", DType::F32),
        ("table.input_bits", DType::U32),
        ("norm.gamma", DType::I32),
    ] {
        write_retyped(name, dtype, &file);
        refuse(&[name, dtype.name()]);
    }
    std::fs::write(
        &file,
        &std::fs::read(fixture("twins_v1.bpk")).unwrap()[..4000],
    )
    .unwrap();
    refuse(&[]);
    assert_eq!(model.output(), Model::filled(&device).output());
}

fn write_retyped(name: &str, dtype: DType, file: &Path) {
    let reader = burn_pack::Reader::from_file(fixture("twins_v1.bpk")).unwrap();
    let mut tensors = reader.into_tensors().unwrap();
    tensors
        .iter_mut()
        .find(|tensor| tensor.name == name)
        .unwrap()
        .dtype = dtype;
    burn_pack::Writer::new(tensors).write_to_file(file).unwrap();
}

#[test]
fn the_report_has_each_layers_own_error_and_the_worst_first() {
    let mut model = Model::filled(&Device::flex());
    let mut seen = Vec::new();
    let errors = mixed()
        .errors(&model, |model| seen = model.output())
        .unwrap();
    let paths: Vec<_> = errors
        .iter()
        .map(|layer| (&*layer.path, layer.precision))
        .collect();
    assert_eq!(
        (paths.len(), paths[0], paths[4]),
        (5, ("table.weight", Int4Blocks), ("layers.1.weight", Int16))
    );
    assert!(errors.is_sorted_by(|a, b| a.error >= b.error));

    let samples = [1, 2].map(|seed| tensor(&random::<f32>(12, seed), [12], &Device::flex()));
    let run = |model: &Model| {
        samples
            .clone()
            .map(|x| values::<f32, 1>(model.layers[4].forward(x)))
            .concat()
    };
    mixed().apply(&mut model).unwrap();
    let (errors, rounded) = (mixed().errors(&model, run).unwrap(), run(&model));
    Plan::new(None).apply(&mut model).unwrap();
    assert_eq!(seen, model.output());
    assert_eq!(errors.len(), 1);
    assert!((errors[0].error / distance(&rounded, &run(&model)) - 1.0).abs() < 1e-3);
}

/// In a process of its own, so that the heap holds nothing else.
#[test]
#[cfg(unix)]
fn a_load_needs_the_frozen_model_and_one_layer_more() {
    const SIZE: usize = 128;
    const LAYERS: usize = 48;
    let cast = crate::process::cast!(|role| {
        let (heap, file) = (
            &crate::scaling::HEAP,
            role.folder.join("floats.safetensors"),
        );
        let layer = || LinearConfig::new(SIZE, SIZE).with_initializer(burn::nn::Initializer::Ones);
        let new_model = || -> Vec<Linear> {
            (0..LAYERS)
                .map(|_| layer().init(&Device::flex()).into())
                .collect()
        };
        new_model()
            .save_into(&mut SafetensorsStore::from_file(&file))
            .unwrap();

        let mut model = new_model();
        Plan::default().freeze_on_load(&mut model).unwrap();
        heap.reset_peak_usage();
        let before = heap.current_usage();
        model
            .load_from(&mut SafetensorsStore::from_file(&file))
            .unwrap();
        let (after, peak) = (heap.current_usage(), heap.peak_usage());
        let float_layer = 4 * SIZE * SIZE;
        assert!(
            after - before < LAYERS * float_layer * 30 / 100,
            "{before} to {after}"
        );
        // So small a layer is one band, of which the encoder has a few copies.
        assert!(peak - after < 5 * float_layer, "{peak} above {after}");
    });
    cast.succeed(&[], "load");
}

#[test]
fn weights_that_a_mapper_draws_do_not_freeze() {
    let mut model = Model::new(&Device::flex());
    mixed().freeze_on_load(&mut model).unwrap();
    let model = model
        .map(&mut Shift)
        .load_record(Model::filled(&Device::flex()).into_record());
    assert_eq!(
        model.output(),
        frozen(Model::filled(&Device::flex())).output()
    );
}

#[test]
fn a_table_keeps_its_float_type() {
    let ids = Tensor::zeros([1, 1], &Device::flex());
    let weight = Param::from_tensor(Tensor::ones([2, 3], (&Device::flex(), DType::F16)));
    assert_eq!(
        Embedding::from(burn::nn::Embedding { weight })
            .forward(ids)
            .dtype(),
        DType::F16
    );
}

#[test]
fn a_half_model_keeps_its_type_when_frozen_saved_and_loaded() {
    struct Cast(DType);
    impl burn::module::ModuleMapper for Cast {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            param.map(|tensor| tensor.cast(self.0))
        }
    }
    let (device, folder) = (Device::flex(), tempfile::tempdir().unwrap());
    let file = folder.path().join("model.bpk");
    for (dtype, precision) in [
        (DType::BF16, LinearPrecision::default()),
        (DType::F16, Int4Blocks),
    ] {
        let (mut model, mut loaded) = (
            Model::filled(&device).map(&mut Cast(dtype)),
            Model::new(&device),
        );
        Plan::new(precision).apply(&mut model).unwrap();
        let expected = model.forward().into_data();
        assert_eq!(expected.dtype(), dtype);
        Plan::new(precision).freeze(&mut model).unwrap();
        assert_eq!(model.forward().into_data(), expected);
        model.clone().save_file(&file).unwrap();
        load_frozen(&mut loaded, &file).unwrap();
        assert_eq!(loaded.forward().into_data(), expected);
        assert_eq!(
            loaded.map(&mut Cast(DType::F32)).forward().dtype(),
            DType::F32
        );
    }
    let mut stored = Model::new(&device);
    load_frozen(&mut stored, fixture("twins_half_v1.bpk")).unwrap();
    assert_eq!(stored.forward().dtype(), DType::BF16);
    assert_within(&stored.output(), &Model::filled(&device).output(), 0.05);
}

#[test]
fn the_error_report_names_the_worst_channel() {
    let device = Device::flex();
    // Channel 2 reads only a small input, which the large ones drown.
    let weight = tensor(
        &[1f32, 1.0, 0.0, 1.0, -1.0, 0.0, 0.0, 0.0, 1.0],
        [3, 3],
        &device,
    );
    let layer = Linear::from(burn::nn::Linear {
        weight: Param::from_tensor(weight),
        bias: None,
    });
    let input = tensor(&[127f32, 50.0, 0.25], [1, 3], &device);
    let errors = Plan::new(Int8)
        .errors(&layer, |layer| layer.forward(input))
        .unwrap();
    assert!(errors[0].error < 0.002);
    assert_eq!((errors[0].worst_channel, errors[0].channel_error), (2, 1.0));
    assert_mentions(&errors[0], &["100.00% in channel 2"]);

    let table = Model::filled(&device).table;
    let ids = Tensor::from_ints([[7, 7]], &device);
    let errors = Plan::default()
        .errors(&table, |table| table.forward(ids))
        .unwrap();
    assert_eq!(
        (errors[0].worst_channel, errors[0].channel_error),
        (7, errors[0].error)
    );
}
