//! What the user says that a tensor without a gradient means.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// How the ranks' values of a tensor without a gradient become those of one device. Give it to
/// [`with_state`](crate::CompressedOptimizerConfig::with_state).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum StateRule {
    /// The mean of the ranks, each weighed as in the step. It suits a codebook or any other moving
    /// average, and is only for floats. A rank whose values are not finite is left out.
    Mean,
    /// Every rank's changes add up, from the values of the last broadcast or load. It suits a counter.
    ///
    /// A change that every rank makes counts once for each, so call `broadcast` right after you reset or
    /// load it. A count that has fallen on every rank is refused.
    Sum,
    /// The values of rank 0. It suits indices.
    First,
    /// Each rank keeps its own, also in a broadcast, a flush, a checkpoint and a recovery. It suits a
    /// recurrent memory. After a resume on more ranks, a new rank starts with a copy of another's. Its
    /// shape must stay the same on all ranks, so pad a short batch.
    Own,
}

/// Whether `pattern` names `path`, or a module that holds it.
pub(super) fn matches(pattern: &str, path: &str) -> bool {
    let mut names = path.split('.');
    let fits = |wanted: &str| {
        names
            .next()
            .is_some_and(|name| wanted == "*" || wanted == name)
    };
    pattern.split('.').all(fits)
}

pub(super) fn rule_for(rules: &BTreeMap<String, StateRule>, path: &str) -> Option<StateRule> {
    let matching = rules.iter().filter(|(pattern, _)| matches(pattern, path));
    let best = matching.max_by_key(|(pattern, _)| {
        (
            pattern.split('.').count(),
            Reverse(pattern.matches('*').count()),
        )
    });
    best.map(|(_, &rule)| rule)
}
