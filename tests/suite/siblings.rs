//! Frozen layers that share an input.

use burn::module::{Lora, Param, ParamGroup};
use burn::nn::{self, LinearConfig};
use burn::prelude::*;
use burn::store::{ModuleSnapshot, SafetensorsStore};
use burn::tensor::DType;
use burn_compress::LinearPrecision::Int4Blocks;
use burn_compress::twins::{Linear, Plan, add_lora, load_frozen, share_input};
use proptest::prelude::*;

use crate::block_reference::{assert_within, distance, tensors_of};
use crate::rotated_reference::Stored;
use crate::support::{Shift, assert_mentions, check, filled, panic_of, random, tensor, values};
use crate::twins::{flat, input};

on_every_backend!(
    one_rounding_gives_each_layers_own_product,
    gradients_and_adapters_are_those_of_single_calls
);

const LEN: usize = 70;
const WIDTHS: [usize; 3] = [96, 33, 33];

type Three = [Linear; 3];

fn layer_of(weights: &[f32], len: usize, device: &Device) -> Linear {
    let weight = Param::from_tensor(tensor(weights, [len, weights.len() / len], device));
    nn::Linear { weight, bias: None }.into()
}

fn weights(len: usize, seed: u64) -> [Vec<f32>; 3] {
    [0, 1, 2].map(|index| random(len * WIDTHS[index], seed + index as u64))
}

fn shared(mut layers: Three) -> Three {
    share_input(&mut layers);
    layers
}

fn frozen(mut layers: Three) -> Three {
    Plan::default().freeze(&mut layers).unwrap();
    layers
}

/// Their weights are not drawn.
fn new_layers() -> Three {
    shared(WIDTHS.map(|width| {
        LinearConfig::new(LEN, width)
            .init(&Device::default())
            .into()
    }))
}

fn awaiting() -> Three {
    let mut layers = new_layers();
    Plan::default().freeze_on_load(&mut layers).unwrap();
    layers
}

fn round_alike(first: &Linear, second: &Linear) -> bool {
    let [first, second] = [first, second].map(|layer| Stored::of(layer.clone()));
    (first.direction, first.spreads) == (second.direction, second.spreads)
}

fn one_rounding_gives_each_layers_own_product(device: &Device) {
    for (len, dims) in [(LEN, [1, 1]), (LEN, [2, 0]), (300, [3, 3]), (64, [2, 131])] {
        let floats = weights(len, 1);
        let layers = frozen(shared(
            floats.each_ref().map(|own| layer_of(own, len, device)),
        ));
        assert!(round_alike(&layers[0], &layers[1]) && round_alike(&layers[0], &layers[2]));
        let x = input([dims[0], dims[1], len], 9, device);
        let outputs = Linear::forward_all(layers.each_ref(), x.clone());
        for ((layer, output), floats) in layers.iter().zip(outputs).zip(&floats) {
            assert_eq!(output.to_data(), layer.forward(x.clone()).into_data());
            if dims[1] > 0 {
                let (output, matrix) = (
                    flat(output),
                    tensor(floats, [1, len, floats.len() / len], device),
                );
                assert_within(
                    &output,
                    &Stored::of(layer.clone()).forward(&flat(x.clone())),
                    1e-3,
                );
                assert_within(&output, &flat(x.clone().matmul(matrix)), 0.02);
            }
        }
    }
}

fn gradients_and_adapters_are_those_of_single_calls(device: &Device) {
    let device = &device.clone().autodiff();
    let mut layers = frozen(shared(
        weights(LEN, 1).map(|own| layer_of(&own, LEN, device)),
    ));
    add_lora(&mut layers, &Lora::new(2, 4.0)).unwrap();
    let layers = Module::map(layers, &mut Shift).fork(device);
    let results = |forward: &dyn Fn(Tensor<2>) -> [Tensor<2>; 3]| {
        let x = input([5, LEN], 9, device).require_grad();
        let all = Tensor::cat(forward(x.clone()).into(), 1);
        let gradient = x.grad(&all.clone().square().sum().backward()).unwrap();
        (flat(all), flat(gradient))
    };
    let together = results(&|x| Linear::forward_all(layers.each_ref(), x));
    let apart = results(&|x| layers.each_ref().map(|layer| layer.forward(x.clone())));
    assert_within(&together.0, &apart.0, 1e-6);
    assert_within(&together.1, &apart.1, 1e-5);
}

#[test]
#[cfg(feature = "flex")]
fn an_input_keeps_its_type_and_a_wrong_one_is_named() {
    let device = &Device::flex();
    let layers = frozen(shared(
        weights(LEN, 1).map(|own| layer_of(&own, LEN, device)),
    ));
    let halves = input([3, LEN], 9, device).cast(DType::F16);
    let [.., last] = Linear::forward_all(layers.each_ref(), halves.clone());
    assert_eq!(last.into_data(), layers[2].forward(halves).into_data());
    let message =
        panic_of(|| Linear::forward_all(layers.each_ref(), input([3, LEN + 1], 9, device)));
    assert_mentions(message, &["cannot multiply [3, 71]", "[70, 96]"]);
}

fn file_of(layers: &Three, keeps: impl Fn(usize) -> bool) -> SafetensorsStore {
    let names = (0..6).filter(|&index| keeps(index));
    let names = names.map(|index| format!("{}.{}", index / 2, ["weight", "bias"][index % 2]));
    let mut store =
        SafetensorsStore::from_bytes(None).with_full_paths(names.chain(["none".into()]));
    layers.save_into(&mut store).unwrap();
    SafetensorsStore::from_bytes(Some(store.get_bytes().unwrap())).allow_partial(true)
}

#[test]
fn a_load_freezes_together_the_layers_that_it_completes() {
    let floats = filled(new_layers());
    assert!(round_alike(
        &frozen(floats.clone())[0],
        &frozen(floats.clone())[2]
    ));
    let draws = (proptest::array::uniform6(0..3usize), any::<bool>());
    check(32, draws, |(file_of_tensor, looks)| {
        let (mut layers, mut expected) = (awaiting(), floats.clone());
        for file in 0..3 {
            layers
                .load_from(&mut file_of(&floats, |index| file_of_tensor[index] == file))
                .unwrap();
            if looks {
                layers.num_params();
            }
            let completed = (expected.iter_mut().zip(file_of_tensor.chunks(2)))
                .filter(|(_, files)| files[0].max(files[1]) == file);
            share_input(completed.map(|(layer, _)| layer));
        }
        assert_eq!(tensors_of(layers), tensors_of(frozen(expected)));
    });
}

#[test]
fn cloned_blocks_and_those_with_a_replaced_layer_still_share() {
    let blocks = || {
        let (whole, mut broken) = (filled(new_layers()), filled(new_layers()));
        broken[1] = filled(Linear::from(
            LinearConfig::new(LEN, 33).init(&Device::default()),
        ));
        [whole.clone(), Module::map(whole, &mut Shift), broken]
    };
    let (mut expected, mut store) = (blocks(), SafetensorsStore::from_bytes(None));
    expected.save_into(&mut store).unwrap();
    Plan::default().freeze(&mut expected).unwrap();
    for block in &expected {
        assert!(round_alike(&block[0], &block[2]));
    }
    assert!(!round_alike(&expected[2][0], &expected[2][1]));

    let mut loaded = [new_layers(), new_layers(), new_layers()];
    loaded[2][1] = LinearConfig::new(LEN, 33).init(&Device::default()).into();
    Plan::default().freeze_on_load(&mut loaded).unwrap();
    let mut file = SafetensorsStore::from_bytes(Some(store.get_bytes().unwrap()));
    loaded.load_from(&mut file).unwrap();
    // A frozen record fits only if no layer is left in floats.
    loaded
        .clone()
        .try_load_record(expected.clone().into_record())
        .unwrap();
    assert_eq!(tensors_of(loaded), tensors_of(expected));
}

#[test]
fn clones_that_load_in_turns_keep_their_own_weights() {
    let first = filled(new_layers());
    let floats = [first.clone(), Module::map(first, &mut Shift)];
    let new = awaiting();
    let mut clones = [new.clone(), new];
    for is_early in [true, false] {
        for (clone, floats) in clones.iter_mut().zip(&floats) {
            clone
                .load_from(&mut file_of(floats, |index| (index % 2 == 0) == is_early))
                .unwrap();
        }
    }
    assert_eq!(clones.map(tensors_of), floats.map(frozen).map(tensors_of));
}

#[test]
fn a_layer_whose_sibling_is_never_loaded_is_frozen_by_itself() {
    let (floats, mut layers) = (filled(new_layers()), awaiting());
    layers
        .load_from(&mut file_of(&floats, |index| index < 2))
        .unwrap();
    assert!(layers[0].weight().is_none() && layers[1].weight().is_some());
    let mut alone = floats[0].clone();
    Plan::default().freeze(&mut alone).unwrap();
    assert_eq!(tensors_of(layers[0].clone()), tensors_of(alone));
}

#[test]
fn a_saved_model_and_the_error_report_have_the_common_terms() {
    let (floats, folder) = (filled(new_layers()), tempfile::tempdir().unwrap());
    let (made, file) = (frozen(floats.clone()), folder.path().join("model.bpk"));
    made.clone().save_file(&file).unwrap();
    let mut loaded = new_layers();
    load_frozen(&mut loaded, file).unwrap();
    let x = input([4, LEN], 9, &Device::default());
    let last_of =
        |layers: &Three| flat(Linear::forward_all(layers.each_ref(), x.clone())[2].clone());
    assert_eq!(last_of(&loaded), last_of(&made));

    let mut exact = Vec::new();
    let errors = Plan::default()
        .errors(&floats, |layers| exact = last_of(layers))
        .unwrap();
    let reported = errors
        .iter()
        .find(|layer| layer.path == "2.weight")
        .unwrap()
        .error;
    assert!((reported / distance(&last_of(&made), &exact) - 1.0).abs() < 1e-3);
}

#[test]
fn a_layer_of_another_precision_or_size_stays_apart() {
    let device = &Device::default();
    let mut mixed = filled(new_layers());
    Plan::default()
        .with(ParamGroup::from_path("0.weight"), Int4Blocks)
        .freeze(&mut mixed)
        .unwrap();
    let lens = [LEN, LEN, LEN + 1];
    let uneven = frozen(shared([0, 1, 2].map(|seed| {
        layer_of(&random(lens[seed] * 40, seed as u64), lens[seed], device)
    })));
    assert!(round_alike(&mixed[1], &mixed[2]) && round_alike(&uneven[0], &uneven[1]));
    let x = input([4, LEN], 9, device);
    for (output, layer) in Linear::forward_all(mixed.each_ref(), x.clone())
        .into_iter()
        .zip(&mixed)
    {
        assert_eq!(flat(output), flat(layer.forward(x.clone())));
    }
}

/// How the last layer differs from its siblings.
#[derive(Clone, Copy, Debug)]
enum Oddity {
    None,
    /// It has small weights for some inputs, which are as much larger.
    LargeInputs(f32),
    /// It has weights this much smaller for one input, which is huge.
    OneHugeInput(f32),
    /// It reads no eighth input, and those are huge.
    SkippedInputs,
    /// Its channels share a part of this size.
    CommonPart(f32),
    Triangular,
}

#[test]
fn sharing_never_costs_a_layer_much_accuracy() {
    let device = &Device::default();
    let oddity = prop_oneof![
        Just(Oddity::None),
        (2f32..200.0).prop_map(Oddity::LargeInputs),
        (2f32..50.0).prop_map(Oddity::OneHugeInput),
        Just(Oddity::SkippedInputs),
        (0.1f32..30.0).prop_map(Oddity::CommonPart),
        Just(Oddity::Triangular),
    ];
    check(
        60,
        (oddity, 40..300usize, 0..1000u64),
        |(oddity, len, seed)| {
            let (mut floats, mut x) = (weights(len, seed), random::<f32>(32 * len, seed + 5));
            let common = random::<f32>(len, seed + 6);
            for (place, weight) in floats[2].iter_mut().enumerate() {
                let (row, column) = (place / WIDTHS[2], place % WIDTHS[2]);
                match oddity {
                    Oddity::LargeInputs(size) if row % 8 == 0 => *weight /= size,
                    Oddity::OneHugeInput(size) if row == 7 => *weight /= size,
                    Oddity::SkippedInputs if row % 8 == 0 => *weight = 0.0,
                    Oddity::CommonPart(size) => *weight += size * common[row],
                    Oddity::Triangular if row < column => *weight = 0.0,
                    _ => {}
                }
            }
            for value in x.chunks_mut(len).flat_map(|row| row.iter_mut().step_by(8)) {
                match oddity {
                    Oddity::LargeInputs(size) => *value *= size,
                    Oddity::SkippedInputs => *value *= 1e3,
                    _ => {}
                }
            }
            if let Oddity::OneHugeInput(_) = oddity {
                x.chunks_mut(len).for_each(|row| row[7] = 300.0);
            }
            let (layers, x) = (
                floats.each_ref().map(|own| layer_of(own, len, device)),
                tensor(&x, [32, len], device),
            );
            let exact = flat(
                x.clone()
                    .matmul(tensor(&floats[2], [len, WIDTHS[2]], device)),
            );
            let (together, apart) = (frozen(shared(layers.clone())), frozen(layers));
            let [joint, own] = [&together, &apart].map(|layers| {
                let [.., last] = Linear::forward_all(layers.each_ref(), x.clone());
                distance(&values::<f32, 2>(last), &exact)
            });
            let most = if matches!(oddity, Oddity::OneHugeInput(_)) {
                2.5
            } else {
                1.5
            };
            assert!(joint < most * own, "{joint} against {own}");
            // A short layer can fit its own terms by chance, and then rightly keeps them.
            if len >= 64 && matches!(oddity, Oddity::None | Oddity::Triangular) {
                assert!(round_alike(&together[0], &together[1]));
            }
        },
    );
}
