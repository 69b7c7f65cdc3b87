//! The calls at which a device's fault, such as a lack of memory or a lost card, comes to light.
//! Burn would panic at each, and here it is an error. `tests/suite/device_faults.rs` pins when a fault shows.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use burn::tensor::kind::Basic;
use burn::tensor::{Device, ExecutionError, Tensor, TensorData, Transaction};

use crate::Result;
use crate::error::message_of;

/// Waits for the device.
pub(crate) fn download<const D: usize, K: Basic>(tensor: Tensor<D, K>) -> Result<TensorData> {
    note_wait();
    let data = catch_fault(|| tensor.try_into_data())??;
    // A GPU's bytes are fetched at their first use, which panics if that fails.
    catch_fault(|| data.bytes().read(Default::default()).map(drop))?
        .map_err(|error| ExecutionError::with_context(error.to_string()))?;
    Ok(data)
}

/// Waits for the device once, however many tensors there are.
pub(crate) fn download_all(tensors: Transaction) -> Result<Vec<TensorData>> {
    note_wait();
    Ok(catch_fault(|| tensors.try_execute())??)
}

fn note_wait() {
    log::trace!("waiting for the device");
}

pub(crate) fn wait_for(device: &Device) -> Result<()> {
    note_wait();
    Ok(catch_fault(|| device.sync())??)
}

/// Fails if the device could not make `tensor`. On a GPU it neither waits nor copies.
pub(crate) fn confirm<const D: usize, K: Basic>(tensor: Tensor<D, K>) -> Result<()> {
    Ok(catch_fault(|| tensor.try_into_data())?.map(drop)?)
}

pub(crate) fn moved<const D: usize, K: Basic>(
    tensor: Tensor<D, K>,
    device: &Device,
) -> Result<Tensor<D, K>> {
    if tensor.device() == *device {
        return Ok(tensor);
    }
    confirm(tensor.clone())?;
    catch_fault(|| tensor.to_device(device))
}

/// Turns the panic of a call into Burn that reads from a faulty device into an error.
pub(crate) fn catch_fault<T>(read: impl FnOnce() -> T) -> Result<T> {
    let fault = |panic: Box<dyn Any + Send>| ExecutionError::with_context(message_of(&*panic));
    Ok(catch_unwind(AssertUnwindSafe(read)).map_err(fault)?)
}
