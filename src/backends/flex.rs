use std::borrow::Cow;

use burn::backend::Flex;
use burn::backend::flex::FlexTensor;
use burn::tensor::{Element, TensorData};
use bytemuck::Pod;

use super::GradientOps;
use super::host::HostBackend;

impl GradientOps for Flex {}

impl HostBackend for Flex {
    type Tensor = FlexTensor;

    fn from_data(data: TensorData) -> FlexTensor {
        FlexTensor::from_data(data)
    }

    fn is_contiguous(tensor: &FlexTensor) -> bool {
        tensor.is_contiguous()
    }

    fn read<E: Element + Pod>(tensor: &FlexTensor) -> Cow<'_, [E]> {
        match tensor.as_slice() {
            Some(values) => Cow::Borrowed(values),
            None => Cow::Owned(tensor.to_contiguous().storage().to_vec()),
        }
    }

    fn modify<E: Element + Pod>(tensor: &mut FlexTensor) -> &mut [E] {
        // Left shared, a view would make `storage_mut` copy the whole buffer behind it.
        if !tensor.is_unique() || !tensor.is_contiguous() {
            *tensor = tensor.to_contiguous();
        }
        let (start, len) = (
            tensor.layout().start_offset(),
            tensor.layout().num_elements(),
        );
        &mut tensor.storage_mut()[start..][..len]
    }
}
