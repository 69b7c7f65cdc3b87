//! A frozen layer's file. An input is a precision, and the file.

use burn::prelude::*;
use burn::store::ModuleRecord;
use burn::tensor::Bytes;
use burn_compress::{LinearPrecision, QuantizedLinear, QuantizedLinearConfig};

use super::Target;
use super::model::{model, ramp};

pub const TARGET: Target = Target {
    name: "frozen",
    seeds,
    check,
};

const PRECISIONS: [LinearPrecision; 4] = [
    LinearPrecision::Int8,
    LinearPrecision::Int16,
    LinearPrecision::Int8Weights,
    LinearPrecision::Int8Rotated,
];

fn seeds() -> Vec<Vec<u8>> {
    let seed = |(index, precision)| {
        let layer = QuantizedLinear::from(model()).with_precision(precision);
        let file = layer.into_frozen().into_record().into_bytes().unwrap();
        [&[index], &file[..]].concat()
    };
    (0..).zip(PRECISIONS).map(seed).collect()
}

fn check(bytes: &[u8]) -> bool {
    let &[index @ ..4, ref file @ ..] = bytes else {
        return false;
    };
    let config = QuantizedLinearConfig::new(7, 5).with_precision(PRECISIONS[index as usize]);
    let record = ModuleRecord::from_bytes(Bytes::from_bytes_vec(file.into()));
    let load = |record| config.init_frozen(&Device::flex()).try_load_record(record);
    let Ok(layer) = record.and_then(load) else {
        return false;
    };
    assert_eq!(layer.forward(ramp([9, 7], 0)).dims(), [9, 5]);
    true
}
