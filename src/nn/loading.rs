//! Checks the type of a loaded tensor, since Burn's loaders check only names and shapes.

use std::panic::{AssertUnwindSafe, catch_unwind};

use burn::module::{Module, ModuleMapper, Param, Parameter};
use burn::tensor::kind::Basic;
use burn::tensor::{DType, Tensor};

use crate::compat::fail_load;
use crate::error::message_of;
use crate::ops::check_range;

/// Maps a field whose values must fit `dtype`. If they do not, the field stays as it was.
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
    mapper.enter_module(name, container);
    let mapped = catch_unwind(AssertUnwindSafe(|| Module::map(param.clone(), mapper)));
    mapper.exit_module(name, container);
    let reason = match mapped {
        Ok(mapped) if !mapped.is_initialized() || dtype.is_float() || mapped.dtype() == dtype => {
            return mapped;
        }
        Ok(mapped) if mapped.dtype().is_float() || mapped.dtype().size() < dtype.size() => {
            let (found, wanted) = (mapped.dtype().name(), dtype.name());
            format!("it is {found}, and must be {wanted}")
        }
        Ok(mapped) => match check_range(&mapped.val().into_data(), dtype) {
            Ok(()) => return mapped,
            Err(reason) => reason,
        },
        Err(panic) => format!("it must be {}: {}", dtype.name(), message_of(&*panic)),
    };
    let is_loader = fail_load(mapper, [name, container], &param, &reason);
    assert!(is_loader, "{container}: `{name}` does not fit: {reason}");
    // A loader that allows missing tensors says nothing.
    log::error!("`{name}` was not loaded: {reason}");
    param
}
