//! A frozen layer's file. An input is a precision, and the file.

use burn::prelude::*;
use burn::store::ModuleRecord;
use burn::tensor::{Bytes, DType};
use burn_compress::{LinearPrecision, QuantizedLinear, QuantizedLinearConfig};
use burn_pack::Reader;

use super::Target;
use super::model::{model, ramp};

pub const TARGET: Target = Target {
    name: "frozen",
    seeds,
    check,
};

const PRECISIONS: [LinearPrecision; 3] = [
    LinearPrecision::Int8,
    LinearPrecision::Int16,
    LinearPrecision::Int8Weights,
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
    let &[index @ ..3, ref file @ ..] = bytes else {
        return false;
    };
    let config = QuantizedLinearConfig::new(7, 5).with_precision(PRECISIONS[index as usize]);
    if has_another_type(file, PRECISIONS[index as usize]) {
        return false;
    }
    let record = ModuleRecord::from_bytes(Bytes::from_bytes_vec(file.into()));
    let load = |record| config.init_frozen(&Device::flex()).try_load_record(record);
    let Ok(layer) = record.and_then(load) else {
        return false;
    };
    assert_eq!(layer.forward(ramp([9, 7], 0)).dims(), [9, 5]);
    true
}

/// Burn's loader panics on a float in place of an integer, and gives a module no way to refuse.
fn has_another_type(file: &[u8], precision: LinearPrecision) -> bool {
    let is_another = |tensor: &burn_pack::Tensor| match &*tensor.name {
        "bias" => !tensor.dtype.is_float(),
        "scale_bits" => tensor.dtype != DType::I32,
        _ if precision == LinearPrecision::Int16 => tensor.dtype != DType::I16,
        _ => tensor.dtype != DType::I8,
    };
    let tensors =
        Reader::from_bytes(Bytes::from_bytes_vec(file.into())).and_then(Reader::into_tensors);
    tensors.is_ok_and(|tensors| tensors.iter().any(is_another))
}
