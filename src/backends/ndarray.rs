// Burn has deprecated this backend, but still ships it.
#![allow(deprecated)]

use std::borrow::Cow;

use burn::backend::NdArray;
use burn::backend::ndarray::NdArrayTensor;
use burn::tensor::{Element, TensorData};
use bytemuck::Pod;

use super::GradientOps;
use super::host::HostBackend;

impl GradientOps for NdArray {}

/// Evaluates `$body` with the storage of any type that the ops use.
macro_rules! with_storage {
    ($tensor:expr, $storage:ident => $body:expr) => {
        match $tensor {
            NdArrayTensor::F32($storage) => $body,
            NdArrayTensor::F64($storage) => $body,
            NdArrayTensor::I32($storage) => $body,
            NdArrayTensor::U32($storage) => $body,
            NdArrayTensor::U64($storage) => $body,
            _ => unreachable!("the ops pass only f32, f64 and their words"),
        }
    };
}

impl HostBackend for NdArray {
    type Tensor = NdArrayTensor;

    fn from_data(data: TensorData) -> NdArrayTensor {
        NdArrayTensor::from_data(data)
    }

    fn is_contiguous(tensor: &NdArrayTensor) -> bool {
        with_storage!(tensor, storage => storage.view().is_standard_layout())
    }

    fn read<E: Element + Pod>(tensor: &NdArrayTensor) -> Cow<'_, [E]> {
        with_storage!(tensor, storage => match storage.view().to_slice() {
            Some(values) => Cow::Borrowed(bytemuck::cast_slice(values)),
            None => Cow::Owned(storage.view().iter().copied().map(bytemuck::cast).collect()),
        })
    }

    fn modify<E: Element + Pod>(tensor: &mut NdArrayTensor) -> &mut [E] {
        with_storage!(tensor, storage => {
            let array = storage.ensure_owned();
            if !array.is_standard_layout() {
                *array = array.as_standard_layout().into_owned().into_shared();
            }
            bytemuck::cast_slice_mut(array.as_slice_mut().expect("the layout is standard"))
        })
    }
}
