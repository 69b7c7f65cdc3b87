//! Finds the rank that differs from the others.

use std::cmp::Reverse;

use crate::{Error, Result};

/// Checks that `key` is the same for every rank's item.
///
/// The majority is taken to be right, and the lowest rank breaks a tie. `describe` gets the odd
/// key and the usual one.
pub(crate) fn odd_one_out<'a, T, K: PartialEq>(
    items: &'a [T],
    key: impl Fn(&'a T) -> K,
    describe: impl FnOnce(&K, &K) -> String,
) -> Result<()> {
    let keys: Vec<K> = items.iter().map(key).collect();
    if keys.windows(2).all(|pair| pair[0] == pair[1]) {
        return Ok(());
    }
    let votes = |&rank: &usize| Reverse(keys.iter().filter(|&key| *key == keys[rank]).count());
    let reference = (0..keys.len()).min_by_key(votes).unwrap_or_default();
    let rank = keys
        .iter()
        .position(|key| *key != keys[reference])
        .unwrap_or_default();
    let difference = describe(&keys[rank], &keys[reference]);
    Err(Error::RankMismatch {
        rank,
        reference,
        difference,
    })
}

/// Lines that must be the same on every rank, in words that can go into an error.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Description(pub Vec<String>);

impl Description {
    /// The first place where `self` departs from `usual`.
    pub fn difference(&self, usual: &Self) -> String {
        let same = self
            .0
            .iter()
            .zip(&usual.0)
            .take_while(|(a, b)| a == b)
            .count();
        match (self.0.get(same), usual.0.get(same)) {
            (Some(odd), Some(usual)) => format!("it has {odd} in place of {usual}"),
            (Some(odd), None) => format!("it also has {odd}"),
            (None, Some(usual)) => format!("it lacks {usual}"),
            (None, None) => "nothing".into(),
        }
    }
}
