//! Turns a tensor of the wrong type in a file into an error of the loader that reads it.
//!
//! `Module::map` cannot fail, and Burn's loaders check only names and shapes. So after a misfit the
//! loader is asked again, for a tensor that it cannot have.

use std::panic::{AssertUnwindSafe, catch_unwind};

use burn::module::{Module, ModuleMapper, Param, Parameter};
use burn::tensor::kind::Basic;
use burn::tensor::{DType, Device, Shape, Tensor};

use super::modules::map_field;
use crate::error::message_of;
use crate::ops::check_range;

/// Like [`map_field`], for a tensor whose values must fit `dtype`. If they do not, it stays as it was.
///
/// # Panics
///
/// At a misfit, if the mapper is no loader, and so has no way to report it.
pub(super) fn map_checked<const D: usize, K: Basic + 'static>(
    mapper: &mut impl ModuleMapper,
    [name, container]: [&str; 2],
    param: Param<Tensor<D, K>>,
    dtype: DType,
) -> Param<Tensor<D, K>>
where
    Tensor<D, K>: Parameter,
    Param<Tensor<D, K>>: Module,
{
    let (id, device, dims) = (
        param.id,
        param.lazy_device(),
        param.lazy_shape().dims::<D>(),
    );
    mapper.enter_module(name, container);
    let mapped = catch_unwind(AssertUnwindSafe(|| Module::map(param.clone(), mapper)));
    mapper.exit_module(name, container);
    let reason = match mapped {
        Ok(mapped) if !mapped.is_initialized() || dtype.is_float() || mapped.dtype() == dtype => {
            return mapped;
        }
        Ok(mapped) if mapped.dtype().is_float() || mapped.dtype().size() < dtype.size() => {
            format!(
                "it is {}, and must be {}",
                mapped.dtype().name(),
                dtype.name()
            )
        }
        Ok(mapped) => match check_range(&mapped.val().into_data(), dtype) {
            Ok(()) => return mapped,
            Err(reason) => reason,
        },
        Err(panic) => format!("it must be {}: {}", dtype.name(), message_of(&*panic)),
    };
    let mut ask_for = |name: &str| {
        let shape = Shape::new(dims.map(|len| len + 1));
        let make = move |device: &Device, _| Tensor::<D, K>::zeros(dims, device);
        let decoy = Param::uninitialized(id, make, device.clone(), false, shape);
        map_field(mapper, [name, container], decoy).is_initialized()
    };
    let is_loader = !ask_for(name) && !ask_for(&format!("{name} ({reason})"));
    assert!(is_loader, "{container}: `{name}` does not fit: {reason}");
    // A loader that allows missing tensors says nothing.
    log::error!("`{name}` was not loaded: {reason}");
    param
}
