//! Tells Adam from AdamW. Their states are alike, so Burn would load one into the other.

use std::collections::BTreeMap;

use burn::optim::ModuleOptimizer;

use crate::model::{Parameter, probe};

#[derive(Default)]
pub(crate) struct DecayCheck {
    /// By path, whether the inner optimizer decays that parameter apart from its state. `None` if it has no state.
    pub kinds: BTreeMap<String, Option<bool>>,
}

impl DecayCheck {
    /// Finds out about the trained parameters that are new.
    pub fn note(&mut self, inner: &ModuleOptimizer, parameters: &[Parameter]) {
        for one in parameters.iter().filter(|one| one.is_trained) {
            self.kinds
                .entry(one.path.clone())
                .or_insert_with(|| probe::decays_apart(inner, one));
        }
    }
}
