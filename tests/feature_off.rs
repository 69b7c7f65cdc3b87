//! Burn has a backend that this crate was built without. Run it with
//! `cargo test --no-default-features --features burn/flex --test feature_off`.

#![cfg(not(any(feature = "flex", feature = "ndarray", feature = "_cube")))]

use burn::nn::LinearConfig;
use burn::optim::{GradientsParams, SgdConfig};
use burn::prelude::*;
use burn::tensor::DType;
use burn_compress::{
    CompressedOptimizerConfig, Compression, Quantization, QuantizedLinearConfig, QuantizedMatrix,
    QuantizedMultiplier, SymmetricQuantizer, quantize, run_threads,
};

#[test]
fn every_entry_point_names_the_missing_feature() {
    let device = Device::default();
    let input = Tensor::<2>::ones([1, 4], &device);
    let stepped = run_threads(2, |worker| {
        let config = CompressedOptimizerConfig::new(Compression::one_bit());
        let mut optim = config.init(SgdConfig::new().init(), &worker)?;
        let model = LinearConfig::new(4, 4).init(&device.clone().autodiff());
        let grads = GradientsParams::from_grads(model.weight.val().sum().backward(), &model);
        Ok(optim.step(0.1, model, grads)?)
    });
    for error in [
        SymmetricQuantizer::default()
            .quantize(input.clone())
            .unwrap_err(),
        QuantizedMultiplier::default()
            .set_constant_b(input.clone())
            .unwrap_err(),
        quantize(input.clone(), input, Quantization::new(1).unwrap()).unwrap_err(),
        QuantizedMatrix::from_bytes(&[0; 12], [1, 4], 1, DType::F32, &device).unwrap_err(),
        stepped.unwrap_err(),
    ] {
        assert!(
            error.to_string().contains("enable the `flex` feature"),
            "{error}"
        );
    }
}

#[test]
#[should_panic(expected = "enable the `flex` feature")]
fn the_layer_names_the_missing_feature() {
    let device = Device::default();
    let layer = QuantizedLinearConfig::new(4, 4).init(&device);
    layer.forward(Tensor::<1>::ones([4], &device));
}
