//! Steps half-precision parameters in the default float type, as a checkpoint needs it.
//!
//! Burn loads all of an optimizer's state as the float type of `Device::default()`, and then cannot
//! step a parameter of another type with it.

use burn::optim::ModuleOptimizer;
use burn::tensor::{DType, Device};

use crate::compat::OptimizerState;
use crate::compat::device::catch_fault;
use crate::model::Parameter;
use crate::{Error, Result};

#[derive(Default)]
pub(crate) struct Widening {
    /// `None` until the first step, and again after a load.
    is_on: Option<bool>,
    /// The user's own steps are in the parameters' types, so their state must keep those.
    pub is_stepped_by_hand: bool,
}

fn default_type() -> DType {
    Device::default().settings().float_dtype.into()
}

/// The half-precision parameters, if Burn would load their state as a wider type.
fn narrow(parameters: &[Parameter]) -> impl Iterator<Item = &Parameter> {
    // The cheap test comes first, so that most models never touch the default device.
    let is_narrow =
        |one: &&Parameter| one.is_narrower_than(DType::F32) && one.is_narrower_than(default_type());
    parameters.iter().filter(is_narrow)
}

impl Widening {
    pub fn dtype(&self) -> Option<DType> {
        (self.is_on == Some(true)).then(default_type)
    }

    /// Widens any state that is still narrow, so that a later save and load change no bit.
    pub fn decide(&mut self, inner: &mut ModuleOptimizer, parameters: &[Parameter]) -> Result<()> {
        if self.is_on.is_some() || self.is_stepped_by_hand {
            return Ok(());
        }
        let is_wide = has_wide_state(inner, parameters)?;
        // Burn would narrow any state in f64 on the way.
        let can_widen =
            is_wide != Some(false) || parameters.iter().all(|one| one.dtype != DType::F64);
        if is_wide == Some(false) && can_widen {
            *inner = catch_fault(|| inner.clone().load_record(inner.to_record()))?;
        }
        self.is_on = Some(can_widen && narrow(parameters).next().is_some());
        Ok(())
    }
}

/// `None` if no narrow parameter has state.
fn has_wide_state(inner: &ModuleOptimizer, parameters: &[Parameter]) -> Result<Option<bool>> {
    if narrow(parameters).next().is_none() {
        return Ok(None);
    }
    let state = OptimizerState::of(inner)
        .map_err(|error| Error::setting("inner optimizer", error.to_string()))?;
    let is_wide = |one: &Parameter| {
        let own = state
            .tensors
            .iter()
            .filter(|tensor| tensor.param_id == Some(one.id.val()));
        own.map(|tensor| tensor.dtype != one.dtype)
            .reduce(|all, next| all && next)
    };
    Ok(narrow(parameters)
        .filter_map(is_wide)
        .reduce(|all, next| all && next))
}
