//! Turns the output of a step into bytes and back, for its way to rank 0.

use std::any::Any;
use std::sync::Arc;

use burn::tensor::kind::Basic;
use burn::tensor::{Device, Tensor, TensorData};
use burn::train::{
    ClassificationOutput, MultiLabelClassificationOutput, RegressionOutput, SequenceOutput,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::BoxError;
use crate::compat::device::catch_fault;

type Pack<T> = dyn Fn(&T) -> Result<Vec<u8>, BoxError> + Send + Sync;
type Unpack<T> = dyn Fn(&[u8], &Device) -> Result<T, BoxError> + Send + Sync;

pub(super) struct Packing<T> {
    pub pack: Box<Pack<T>>,
    pub unpack: Box<Unpack<T>>,
}

/// A packing for each type that has one. Of two for one type, the later is used.
pub(super) struct Packings(Vec<Arc<dyn Any + Send + Sync>>);

impl Packings {
    pub fn add<T: 'static, S: Serialize + DeserializeOwned + 'static>(
        &mut self,
        pack: fn(&T) -> S,
        unpack: fn(S, &Device) -> T,
    ) {
        self.0.push(Arc::new(Packing::<T> {
            pack: Box::new(move |output| {
                let mut bytes = Vec::new();
                ciborium::into_writer(&catch_fault(|| pack(output))?, &mut bytes)?;
                Ok(bytes)
            }),
            unpack: Box::new(move |bytes, device| {
                let plain = ciborium::from_reader(bytes)?;
                Ok(catch_fault(|| unpack(plain, device))?)
            }),
        }));
    }

    pub fn get<T: 'static>(&self) -> Option<Arc<Packing<T>>> {
        self.0
            .iter()
            .rev()
            .find_map(|any| Arc::clone(any).downcast().ok())
    }
}

/// The loss, the output and the targets, if `output` has one of Burn's own types.
pub(super) fn tensors_of(output: &dyn Any) -> Option<[TensorData; 3]> {
    macro_rules! read {
        ($($output:ty: $field:ident),+) => {
            None$(.or_else(|| {
                let one = output.downcast_ref::<$output>()?;
                Some([one.loss.to_data(), one.$field.to_data(), one.targets.to_data()])
            }))+
        };
    }
    read!(
        ClassificationOutput: output,
        MultiLabelClassificationOutput: output,
        RegressionOutput: output,
        SequenceOutput: logits
    )
}

fn upload<const D: usize, K: Basic>(data: TensorData, device: &Device) -> Tensor<D, K> {
    let dtype = data.dtype();
    Tensor::from_data(data, (device, dtype))
}

impl Default for Packings {
    /// The packings of Burn's own output types.
    fn default() -> Self {
        let mut packings = Self(Vec::new());
        macro_rules! add {
            ($($output:ty),+) => {$(packings.add(
                |one: &$output| [one.loss.to_data(), one.output.to_data(), one.targets.to_data()],
                |[loss, output, targets], device| {
                    <$output>::new(upload(loss, device), upload(output, device), upload(targets, device))
                },
            );)+};
        }
        add!(
            ClassificationOutput,
            MultiLabelClassificationOutput,
            RegressionOutput
        );
        packings.add(
            |one: &SequenceOutput| {
                let predictions = one.predictions.as_ref().map(Tensor::to_data);
                (
                    one.loss.to_data(),
                    one.logits.to_data(),
                    predictions,
                    one.targets.to_data(),
                )
            },
            |(loss, logits, predictions, targets), device| {
                let predictions = predictions.map(|data| upload(data, device));
                SequenceOutput::new(
                    upload(loss, device),
                    upload(logits, device),
                    predictions,
                    upload(targets, device),
                )
            },
        );
        packings
    }
}
