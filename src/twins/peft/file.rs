//! PEFT's `adapter_model.safetensors`, as f32 values by name.

use std::collections::BTreeMap;

use burn::tensor::{DType, TensorData};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::BoxError;

pub(super) type Tensors = BTreeMap<String, TensorData>;

const PREFIX: &str = "base_model.model.";

pub(super) fn to_bytes(tensors: &Tensors) -> Result<Vec<u8>, BoxError> {
    let mut views = Vec::new();
    for (name, data) in tensors {
        let view = TensorView::new(Dtype::F32, data.shape().to_vec(), data.as_bytes())?;
        views.push((format!("{PREFIX}{name}"), view));
    }
    Ok(safetensors::serialize(
        views,
        Some([("format".into(), "pt".into())].into()),
    )?)
}

pub(super) fn from_bytes(bytes: &[u8]) -> Result<Tensors, BoxError> {
    let mut tensors = Tensors::new();
    for (name, view) in SafeTensors::deserialize(bytes)?.iter() {
        let dtype = match view.dtype() {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            other => return Err(format!("`{name}` is {other}, and not F32, F16 or BF16").into()),
        };
        let data =
            TensorData::try_from_bytes_vec(view.data().to_vec(), view.shape().to_vec(), dtype)?;
        let own = name.strip_prefix(PREFIX).unwrap_or(name);
        tensors.insert(own.into(), data.convert_dtype(DType::F32));
    }
    Ok(tensors)
}
