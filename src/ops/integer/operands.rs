//! What every kind of packed weights checks and casts.

use burn::backend::Dispatch;
use burn::tensor::kind::Basic;
use burn::tensor::{DType, Device, Tensor, TensorData};

use super::bands::padded_len;
use crate::backends::{IntegerOps, check_support};
use crate::compat::device::download;
use crate::layout::Precision;
use crate::ops::flat::cast;
use crate::{Error, Result};

/// Calls `multiply` on an input that has rows, no autodiff and the type of `bias`. The result has
/// the input's own type. `dims` are those of the weights.
#[track_caller]
pub(crate) fn product_of<const D: usize>(
    operation: &str,
    input: Tensor<D>,
    (dims, bias): ([usize; 2], &Tensor<1>),
    multiply: impl FnOnce(Tensor<D>) -> Result<Tensor<D>>,
) -> Result<Tensor<D>> {
    let input = input.without_autodiff().dequantize();
    let (mut shape, dtype, device) = (input.dims(), input.dtype(), input.device());
    assert!(
        shape[D - 1] == dims[0] && device == bias.device(),
        "{operation}: cannot multiply {shape:?} on {device:?} with {dims:?} on {:?}",
        bias.device(),
    );
    if shape.contains(&0) {
        shape[D - 1] = dims[1];
        return Ok(Tensor::zeros(shape, (&device, dtype)));
    }
    Ok(convert(multiply(convert(input, bias.dtype()))?, dtype))
}

/// A quick cast of a tensor that has no autodiff.
pub(crate) fn convert<const D: usize>(tensor: Tensor<D>, dtype: DType) -> Tensor<D> {
    if tensor.dtype() == dtype {
        return tensor;
    }
    Tensor::from_dispatch(Dispatch::convert_floats(
        tensor.into_dispatch(),
        dtype.into(),
    ))
}

/// `bias`, with the type and the device of the one that it replaces.
#[track_caller]
pub(crate) fn fitted_bias(bias: Tensor<1>, replaced: &Tensor<1>) -> Tensor<1> {
    let ([len], [channels]) = (bias.dims(), replaced.dims());
    assert!(
        len == channels,
        "a bias of {len} values does not fit {channels} output channels"
    );
    cast(bias.without_autodiff().dequantize(), replaced.dtype()).to_device(&replaced.device())
}

/// Downloads 32-bit values as their bit patterns in i32, which every store holds.
pub(crate) fn download_bits<K: Basic>(tensor: Tensor<1, K>) -> Result<TensorData> {
    let (dims, bytes) = (tensor.dims(), download(tensor)?.as_bytes().to_vec());
    Ok(TensorData::from_bytes_vec(bytes, dims, DType::I32))
}

/// Burn's loaders check the shape, but keep the file's type. A mapper can change either.
#[track_caller]
pub(crate) fn fitted(data: TensorData, shape: &[usize], dtype: DType) -> TensorData {
    let found = data.shape().as_slice();
    assert!(
        found == shape,
        "{found:?} cannot replace {shape:?} in packed weights"
    );
    if let Err(reason) = check_range(&data, dtype) {
        panic!("{reason}");
    }
    data.convert_dtype(dtype)
}

/// Says which of the integers in `data` is too large for `dtype`, if any is.
pub(crate) fn check_range(data: &TensorData, dtype: DType) -> Result<(), String> {
    if data.dtype() == dtype {
        return Ok(());
    }
    let end = f64::from(1u32 << (8 * dtype.size() - 1));
    let Some(value) = data
        .iter::<f64>()
        .find(|value| !(-end..end).contains(value))
    else {
        return Ok(());
    };
    let (found, dtype) = (data.dtype().name(), dtype.name());
    Err(format!(
        "packed weights are {dtype}, and the {found} value {value} does not fit"
    ))
}

pub(crate) fn check_weights(device: &Device, precision: Precision, dims: [usize; 2]) -> Result<()> {
    if dims.contains(&0) {
        return Err(Error::setting(
            "size",
            format!("weights of {dims:?} are empty"),
        ));
    }
    check_support(device, precision, padded_len([dims[0], 1]))
}
