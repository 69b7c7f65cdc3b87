//! Notices ranks that deal different samples, which would train on some twice and on others never.

use std::fmt;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use super::lock;
use crate::{Error, Result};

/// A loop with a seed for each epoch has no end of deals. Beyond this many, none is compared.
const MOST_DEALS: usize = 8;

/// What all ranks must give to their [`Batches`](crate::Batches). A loader that reads ahead may be in another epoch.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Deal {
    pub samples: usize,
    pub batch_size: usize,
    pub seed: Option<u64>,
}

impl fmt::Display for Deal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (samples, batch_size) = (self.samples, self.batch_size);
        write!(f, "{samples} samples in batches of {batch_size}")?;
        match self.seed {
            Some(seed) => write!(f, " with seed {seed}"),
            None => write!(f, " in order"),
        }
    }
}

/// The deals from which a rank has taken a batch so far.
#[derive(Clone, Debug, Default)]
pub(crate) struct Deals(Arc<Mutex<Vec<Deal>>>);

impl Deals {
    pub(super) fn note(&self, deal: Deal) {
        let mut deals = lock(&self.0);
        if deals.len() <= MOST_DEALS && !deals.contains(&deal) {
            deals.push(deal);
        }
    }

    /// All of them, or none.
    pub fn to_compare(&self) -> Vec<Deal> {
        let deals = lock(&self.0).clone();
        Some(deals)
            .filter(|deals| deals.len() <= MOST_DEALS)
            .unwrap_or_default()
    }
}

/// Ranks that take one step have the deal of its batch in common, whatever else they have dealt.
pub(crate) fn check_deals<'a>(by_rank: impl Iterator<Item = &'a [Deal]> + Clone) -> Result<()> {
    // A count of the batches or an evaluation has no seed, and must not hide different ones.
    let seeded =
        |deals: &[Deal]| Vec::from_iter(deals.iter().copied().filter(|deal| deal.seed.is_some()));
    check_overlap(by_rank.clone().map(seeded))?;
    check_overlap(by_rank.map(<[Deal]>::to_vec))
}

fn check_overlap(by_rank: impl Iterator<Item = Vec<Deal>>) -> Result<()> {
    let mut dealers = by_rank.enumerate().filter(|(_, deals)| !deals.is_empty());
    let Some((reference, usual)) = dealers.next() else {
        return Ok(());
    };
    match dealers.find(|(_, own)| !own.iter().any(|deal| usual.contains(deal))) {
        Some((rank, own)) => Err(Error::RankMismatch {
            rank,
            reference,
            difference: format!(
                "it deals {}, not {}; give all ranks the same data, batch size and seed",
                own[0], usual[0]
            ),
        }),
        None => Ok(()),
    }
}
