//! A `QuantizedLinear` is a `Linear` to Burn's configs and loaders, and its packed weights follow
//! every change to its floats.

use burn::module::{ModuleMapper, Param};
use burn::nn::{Initializer, Linear, LinearConfig, LinearLayout};
use burn::optim::{GradientsParams, SgdConfig};
use burn::prelude::*;
use burn::store::{ModuleSnapshot, PyTorchToBurnAdapter, SafetensorsStore};
use burn_compress::{BackwardPrecision, LinearPrecision, QuantizedLinear, QuantizedLinearConfig};

use crate::integer_reference::Plain;
use crate::support::{assert_close, assert_mentions, fixture, random, tensor, values};

on_every_backend!(
    records_go_both_ways,
    loads_pytorch_safetensors,
    packed_weights_are_never_stale,
    threads_of_one_pool_can_share_a_new_layer,
    initialises_and_prints_like_linear,
);

/// Checks that `layer` multiplies with the floats that it holds now, and returns those.
#[track_caller]
fn assert_fresh(layer: &QuantizedLinear) -> Vec<f32> {
    let plain = Plain {
        dims: layer.weight().dims(),
        weight: values(layer.weight().val()),
        bias: layer.bias().map(|bias| values(bias.val())),
    };
    let input = random::<f32>(plain.dims[0], 3);
    let output = layer.forward(tensor(&input, [input.len()], &layer.weight().device()));
    let expected = match layer.precision() {
        LinearPrecision::Int8Rotated => {
            let device = layer.weight().device();
            let new = plain.layer(layer.precision(), &device);
            values(new.forward(tensor(&input, [input.len()], &device)))
        }
        precision => plain.forward(&input, precision),
    };
    assert_close(&values(output), &expected, 1e-5);
    plain.weight
}

fn records_go_both_ways(device: &Device) {
    for layout in [LinearLayout::Row, LinearLayout::Col] {
        for d_output in [5, 3] {
            let config = LinearConfig::new(5, d_output).with_layout(layout);
            let float = config.init(device);
            let layer = QuantizedLinearConfig::from(config.clone()).init(device);
            let layer = layer.load_record(float.clone().into_record());
            assert_eq!(assert_fresh(&layer), values::<f32, 2>(float.weight.val()));

            let back = config.init(device).load_record(layer.into_record());
            assert_eq!(
                back.weight.val().into_data(),
                float.weight.val().into_data()
            );
            assert_eq!(
                back.bias.unwrap().val().into_data(),
                float.bias.unwrap().val().into_data()
            );
        }
    }
}

#[derive(Module, Debug)]
struct Model {
    fc: QuantizedLinear,
}

/// What PyTorch writes for `fc = nn.Linear(d_input, d_output)` with the weights 1, 2, 3 and so on.
fn pytorch_file(d_input: usize, d_output: usize) -> Vec<u8> {
    let (split, len) = (d_input * d_output, (d_input + 1) * d_output);
    let header = serde_json::json!({
        "fc.weight": {"dtype": "F32", "shape": [d_output, d_input], "data_offsets": [0, 4 * split]},
        "fc.bias": {"dtype": "F32", "shape": [d_output], "data_offsets": [4 * split, 4 * len]},
    });
    let header = header.to_string().into_bytes();
    let data = (1..=len).flat_map(|value| (value as f32).to_le_bytes());
    [
        (header.len() as u64).to_le_bytes().into(),
        header,
        data.collect(),
    ]
    .concat()
}

fn loads_pytorch_safetensors(device: &Device) {
    // With square weights, a missing transpose would fail no shape check.
    for (d_input, expected) in [
        (2, vec![1.0, 3.0, 2.0, 4.0]),
        (3, vec![1.0, 4.0, 2.0, 5.0, 3.0, 6.0]),
    ] {
        let mut model = Model {
            fc: QuantizedLinearConfig::new(d_input, 2).init(device),
        };
        assert_fresh(&model.fc);
        let store = SafetensorsStore::from_bytes(Some(pytorch_file(d_input, 2)));
        model
            .load_from(&mut store.with_from_adapter(PyTorchToBurnAdapter))
            .unwrap();
        assert_eq!(assert_fresh(&model.fc), expected);
    }
}

fn packed_weights_are_never_stale(device: &Device) {
    struct Negate;
    impl ModuleMapper for Negate {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            param.map(Tensor::neg)
        }
    }
    let autodiff = device.clone().autodiff();
    let original = Plain::random([6, 4], 1).layer(LinearPrecision::Int8, &autodiff);
    let weights = assert_fresh(&original);

    let loss = original.forward(Tensor::<1>::ones([6], &autodiff)).sum();
    let grads = GradientsParams::from_grads(loss.backward(), &original);
    let stepped = SgdConfig::new().init().step(0.5, original.clone(), grads);
    let loaded = original
        .clone()
        .load_record(Plain::random([6, 4], 5).linear(device).into_record());
    for changed in [stepped, loaded, original.clone().map(&mut Negate)] {
        assert_ne!(assert_fresh(&changed), weights);
    }
    // With several backends enabled, the default device is another one for all but one of them.
    for same in [
        original.clone().with_precision(LinearPrecision::Int16),
        original.valid().to_device(&Device::default()),
        original.valid().fork(&Device::default()),
        original.valid().train(),
        original,
    ] {
        assert_eq!(assert_fresh(&same), weights);
    }
}

/// Packing waits for the pool, and a waiting thread takes up other calls of `forward`.
fn threads_of_one_pool_can_share_a_new_layer(device: &Device) {
    use rayon::prelude::*;
    let layer = Plain::random([512, 600], 1).layer(LinearPrecision::Int8, device);
    let forward = |_| values::<f32, 1>(layer.forward(Tensor::ones([512], device)));
    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(3)
        .build()
        .unwrap();
    let outputs: Vec<_> = pool.install(|| (0..6).into_par_iter().map(forward).collect());
    assert!(outputs.iter().all(|output| *output == outputs[0]));
}

fn initialises_and_prints_like_linear(device: &Device) {
    let mut defaults = serde_json::to_value(LinearConfig::new(5, 3)).unwrap();
    defaults["precision"] = "Int8Rotated".into();
    defaults["backward"] = "Float".into();
    assert_eq!(
        serde_json::to_value(QuantizedLinearConfig::new(5, 3)).unwrap(),
        defaults
    );

    let config =
        QuantizedLinearConfig::new(5, 3).with_initializer(Initializer::Constant { value: 0.5 });
    let model = Model {
        fc: config.init(device),
    };
    assert_mentions(
        &model,
        &[
            "fc: QuantizedLinear {d_input: 5, d_output: 3",
            "Int8",
            "params: 18",
        ],
    );
    assert_eq!(
        values::<f32, 2>(Linear::from(model.fc).weight.val()),
        [0.5; 15]
    );
}

#[test]
fn saved_settings_open() {
    let config = QuantizedLinearConfig::load(fixture("linear_config.json")).unwrap();
    assert_eq!(
        (config.d_input, config.d_output, config.bias),
        (5, 3, false)
    );
    assert_eq!(config.precision, LinearPrecision::Int8Weights);

    assert_eq!(config.backward, BackwardPrecision::Float);
    let later = QuantizedLinearConfig::load(fixture("linear_config_v2.json")).unwrap();
    assert_eq!(
        (later.precision, later.backward),
        (
            LinearPrecision::Int8Rotated,
            BackwardPrecision::Int8InputGradient
        )
    );

    let load = |json: String| QuantizedLinearConfig::load_binary(json.as_bytes());
    assert_eq!(
        load(LinearConfig::new(5, 3).to_string()).unwrap().precision,
        LinearPrecision::Int8Rotated
    );
    assert_mentions(
        load(config.to_string().replace("precision", "precison")).unwrap_err(),
        &["precison"],
    );
}
