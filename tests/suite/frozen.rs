//! A frozen layer keeps its outputs through files and moves, at a quarter of the size.

use burn::module::{ModuleMapper, Param};
use burn::prelude::*;
use burn::store::{ModuleRecord, ModuleSnapshot, SafetensorsStore};
use burn::tensor::{Bytes, DType};
use burn_compress::{FrozenLinear, LinearPrecision, QuantizedLinearConfig};

use crate::integer_reference::{PRECISIONS, Plain};
use crate::support::{assert_close, assert_mentions, fixture, panic_of, random, tensor, values};

on_every_backend!(
    outputs_survive_freezing_and_files,
    outputs_survive_a_move,
    the_file_is_a_quarter_of_the_size,
    version_1_opens_and_is_what_is_written,
    another_layers_file_is_refused,
    a_code_out_of_range_is_named,
    a_file_with_a_wrong_type_is_an_error_that_names_the_tensor,
    casts_of_a_models_tensors_leave_the_weights_whole,
);

#[derive(Module, Debug)]
struct Model {
    layers: Vec<FrozenLinear>,
}

fn blank(dims: [usize; 2], precision: LinearPrecision, device: &Device) -> FrozenLinear {
    QuantizedLinearConfig::new(dims[0], dims[1])
        .with_precision(precision)
        .init_frozen(device)
}

fn bytes(module: impl Module) -> Vec<u8> {
    module.into_record().into_bytes().unwrap().to_vec()
}

fn record(bytes: &[u8]) -> ModuleRecord {
    ModuleRecord::from_bytes(Bytes::from_bytes_vec(bytes.into())).unwrap()
}

fn outputs_survive_freezing_and_files(device: &Device) {
    for (dims, has_bias) in [([33, 17], true), ([1, 1], false), ([64, 32], true)] {
        let input = tensor(&random::<f32>(3 * dims[0], 3), [3, dims[0]], device);
        let mut plain = Plain::random(dims, 1);
        plain.bias.take_if(|_| !has_bias);
        for precision in PRECISIONS {
            let layer = plain.layer(precision, device);
            let expected = values::<f32, 2>(layer.forward(input.clone()));
            let frozen = layer.into_frozen();

            let config = QuantizedLinearConfig::new(dims[0], dims[1]).with_bias(has_bias);
            let blank = config.with_precision(precision).init_frozen(device);
            let (mut store, mut from_safetensors) =
                (SafetensorsStore::from_bytes(None), blank.clone());
            frozen.save_into(&mut store).unwrap();
            from_safetensors
                .load_from(&mut SafetensorsStore::from_bytes(store.get_bytes().ok()))
                .unwrap();
            let from_record = blank.load_record(record(&bytes(frozen.clone())));

            for layer in [
                frozen.valid().train().unfreeze(),
                frozen,
                from_record,
                from_safetensors,
            ] {
                assert_eq!(values::<f32, 2>(layer.forward(input.clone())), expected);
            }
        }
    }
}

fn outputs_survive_a_move(device: &Device) {
    // With several backends enabled, this is another one for all but one of them.
    let other = Device::default();
    let (plain, input) = (Plain::random([33, 17], 1), random::<f32>(33, 3));
    for precision in PRECISIONS {
        for (from, to) in [(device, &other), (&other, device)] {
            let moved = plain.layer(precision, from).into_frozen().to_device(to);
            assert_eq!(moved.devices(), std::slice::from_ref(to));
            let output = moved.forward(tensor(&input, [33], to));
            assert_close(&values(output), &plain.forward(&input, precision), 1e-4);
        }
    }
}

fn casts_of_a_models_tensors_leave_the_weights_whole(device: &Device) {
    /// What saving as f16 does to floats, and a tool that knows no i16 to integers.
    struct Cast;
    impl ModuleMapper for Cast {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            param.map(|tensor| {
                Tensor::from_data(tensor.to_data().convert_dtype(DType::F16), &tensor.device())
            })
        }

        fn map_int<const D: usize>(
            &mut self,
            param: Param<Tensor<D, Int>>,
        ) -> Param<Tensor<D, Int>> {
            param.map(|tensor| Tensor::from_data(tensor.to_data(), (&tensor.device(), DType::I32)))
        }
    }
    let plain = Plain {
        dims: [2, 1],
        weight: vec![1e-4, 3e-4],
        bias: None,
    };
    let frozen = plain
        .layer(LinearPrecision::Int16, device)
        .into_frozen()
        .map(&mut Cast);
    assert_close(
        &values(frozen.forward(Tensor::<1>::ones([2], device))),
        &[4e-4f32],
        1e-8,
    );
}

fn the_file_is_a_quarter_of_the_size(device: &Device) {
    let layer = QuantizedLinearConfig::new(400, 200).init(device);
    let float = bytes(layer.clone()).len() as f64;
    for (precision, share) in [(LinearPrecision::Int8, 0.25), (LinearPrecision::Int16, 0.5)] {
        let frozen = layer.clone().with_precision(precision).into_frozen();
        assert_mentions(
            &frozen,
            &["FrozenLinear {d_input: 400, d_output: 200", "params: 80200"],
        );
        assert_close(&[bytes(frozen).len() as f64 / float], &[share], 0.01);
    }
}

/// The name, type, shape and values of every tensor in a module's file.
fn contents(model: &Model) -> Vec<(String, DType, Vec<usize>, Vec<f64>)> {
    let describe = |tensor: burn::store::burn_pack::Tensor| {
        let (name, dtype, shape, _, bytes) = tensor.into_parts().unwrap();
        let data = TensorData::from_bytes(bytes, shape.clone(), dtype);
        (name, dtype, shape.to_vec(), data.iter().collect())
    };
    let reader =
        burn::store::burn_pack::Reader::from_bytes(Bytes::from_bytes_vec(bytes(model.clone())));
    reader
        .unwrap()
        .into_tensors()
        .unwrap()
        .into_iter()
        .map(describe)
        .collect()
}

fn version_1_opens_and_is_what_is_written(device: &Device) {
    let precisions = [
        (LinearPrecision::Int8, 127.0),
        (LinearPrecision::Int16, 32767.0),
    ];
    let made = precisions.map(|(precision, top)| {
        let weight = vec![top, -1.0, 2.0, top / 2.0, -3.0, 0.5];
        let plain = Plain {
            dims: [3, 2],
            weight,
            bias: Some(vec![0.25, -4.0]),
        };
        plain.layer(precision, device).into_frozen()
    });
    let made = Model {
        layers: made.into(),
    };

    let layers = precisions
        .map(|(precision, _)| blank([3, 2], precision, device))
        .into();
    let loaded = Model { layers }
        .try_load_file(fixture("frozen_v1.bpk"))
        .unwrap();

    assert_eq!(contents(&loaded), contents(&made));
    let codes = vec![127f64, 2.0, -3.0, -2.0, 127.0, 1.0];
    assert!(contents(&loaded).contains(&(
        "layers.0.int8_codes_v1".into(),
        DType::I8,
        vec![2, 3],
        codes
    )));
    for (layer, (_, top)) in loaded.layers.iter().zip(precisions) {
        let output = layer.forward(tensor(&[top, 0.0, 1.0], [3], device));
        assert_eq!(
            values::<f32, 1>(output),
            [top * top - 3.0 + 0.25, -top + 0.5 - 4.0]
        );
    }
}

fn another_layers_file_is_refused(device: &Device) {
    let int8 = LinearPrecision::Int8;
    let file = bytes(blank([33, 4], int8, device));
    let error = |layer: FrozenLinear, file: &[u8]| layer.try_load_record(record(file)).unwrap_err();
    assert_mentions(
        error(blank([34, 4], int8, device), &file),
        &["shape mismatch", "34", "33"],
    );
    assert_mentions(
        error(blank([33, 4], LinearPrecision::Int16, device), &file),
        &["int16_codes_v1"],
    );

    let mut later = file.clone();
    let name = file
        .windows(8)
        .position(|name| name == b"codes_v1")
        .unwrap();
    later[name + 7] = b'2';
    let float = bytes(QuantizedLinearConfig::new(33, 4).init(device));
    for file in [later, float] {
        assert_mentions(
            error(blank([33, 4], int8, device), &file),
            &["Missing", "int8_codes_v1"],
        );
    }
}

fn a_code_out_of_range_is_named(device: &Device) {
    struct Fill(i32);
    impl ModuleMapper for Fill {
        fn map_int<const D: usize>(
            &mut self,
            param: Param<Tensor<D, Int>>,
        ) -> Param<Tensor<D, Int>> {
            param.map(|tensor| Tensor::full(tensor.shape(), self.0, (&tensor.device(), DType::I32)))
        }
    }
    let fill = |code| blank([3, 2], LinearPrecision::Int8, device).map(&mut Fill(code));
    fill(127);
    fill(-128);
    assert_mentions(panic_of(|| fill(128)), &["are i8", "i32 value 128"]);
}

fn a_file_with_a_wrong_type_is_an_error_that_names_the_tensor(device: &Device) {
    for precision in [
        LinearPrecision::Int8,
        LinearPrecision::Int8Rotated,
        LinearPrecision::Int4Blocks,
    ] {
        let file = Bytes::from_bytes_vec(bytes(blank([32, 4], precision, device)));
        let tensors = || {
            burn_pack::Reader::from_bytes(file.clone())
                .unwrap()
                .into_tensors()
                .unwrap()
        };
        for (index, sound) in tensors().into_iter().enumerate() {
            let too_large = (sound.dtype == DType::I8).then_some(DType::I32);
            let other_kind = if sound.dtype.is_float() {
                DType::I32
            } else {
                DType::F32
            };
            for dtype in too_large.into_iter().chain([other_kind]) {
                let (mut all, values) = (
                    tensors(),
                    Bytes::from_elems(vec![1000i32; sound.shape.num_elements()]),
                );
                all[index] = burn_pack::Tensor::new(
                    sound.name.clone(),
                    dtype,
                    sound.shape.clone(),
                    sound.param_id,
                    values,
                );
                let changed = burn_pack::Writer::new(all).into_bytes().unwrap();
                let error = blank([32, 4], precision, device)
                    .try_load_record(record(&changed))
                    .unwrap_err();
                assert_mentions(error, &[&format!("{} (", sound.name)]);
            }
        }
    }
}
