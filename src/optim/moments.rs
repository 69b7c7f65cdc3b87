//! Running averages that are the same on every rank: 1-bit Adam's, and the outer momentum.

use super::parameters::{self, Flat, Parameter};
use crate::comm::Description;

#[derive(Default)]
pub(super) struct Moments {
    model: Description,
    /// The steps that have gone into them.
    pub age: u64,
    pub first: Flat,
    pub second: Flat,
}

impl Moments {
    /// Starts afresh if they are of another model, as they can be after `reset_residuals`.
    pub fn of(&mut self, parameters: &[Parameter]) -> &mut Self {
        let model = parameters::describe(parameters);
        if self.model != model {
            let none = vec![None; parameters.len()];
            *self = Self {
                model,
                age: 0,
                first: none.clone(),
                second: none,
            };
        }
        self
    }
}
