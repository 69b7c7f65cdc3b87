//! Takes every rank's outputs to rank 0, whose metrics then see all batches.
//!
//! Burn's metrics, logs and dashboard are one sealed unit that takes only outputs, so finished
//! values from other ranks cannot be put in. Between threads on one device an output is only handed
//! over. Otherwise it travels with the next poll.

use std::any::{Any, type_name};
use std::sync::{Arc, Mutex, Weak};

use burn::optim::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::tensor::Device;
use burn::train::ItemLazy;
use serde::{Deserialize, Serialize};

use super::outputs::Packing;
use crate::BoxError;
use crate::comm::lock;

/// One batch's output.
pub(super) struct Letter<T> {
    pub output: T,
    pub items: usize,
    pub rate: Option<ModuleLearningRate>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Parcel {
    #[serde(with = "serde_bytes")]
    output: Vec<u8>,
    items: usize,
    /// Among the steps since the last poll.
    step: usize,
}

/// Letters, each with its sender.
type Mailbox = Mutex<Vec<(usize, Box<dyn Any + Send>)>>;

/// The job, and whether it is for training.
type Key = (u64, bool);

/// The one mailbox of that key in this process.
fn mailbox(key: Key) -> Arc<Mailbox> {
    static OPEN: Mutex<Vec<(Key, Weak<Mailbox>)>> = Mutex::new(Vec::new());
    let mut open = lock(&OPEN);
    open.retain(|(_, mailbox)| mailbox.strong_count() > 0);
    let found = open.iter().find(|(other, _)| *other == key);
    found
        .and_then(|(_, mailbox)| mailbox.upgrade())
        .unwrap_or_else(|| {
            let new = Arc::default();
            open.push((key, Arc::downgrade(&new)));
            new
        })
}

/// Where a rank is, as far as its outputs go.
#[derive(Clone)]
pub(super) struct Address {
    pub job: u64,
    pub rank: usize,
    /// Whether it shares its process and its device with rank 0.
    pub is_beside_first: bool,
    pub device: Device,
    /// The most bytes of one of Burn's outputs that are worth sending.
    pub limit: usize,
}

pub(super) struct Post<T> {
    address: Address,
    mailbox: Arc<Mailbox>,
    packing: Option<Arc<Packing<T>>>,
    parcels: Vec<Parcel>,
    /// Those of the steps since the last poll.
    rates: Vec<Option<ModuleLearningRate>>,
    /// Why this rank's outputs stay here, if they do.
    pub obstacle: Option<String>,
    pub has_met_limit: bool,
}

impl<T: ItemLazy + 'static> Post<T> {
    pub fn new(address: Address, packing: Option<Arc<Packing<T>>>, is_for_training: bool) -> Self {
        let is_stuck = !address.is_beside_first && packing.is_none();
        Self {
            mailbox: mailbox((address.job, is_for_training)),
            obstacle: is_stuck.then(|| format!("it cannot send a `{}`", type_name::<T>())),
            has_met_limit: false,
            address,
            packing,
            parcels: Vec::new(),
            rates: Vec::new(),
        }
    }

    /// The outputs of one step, each with its items. Every rank calls it for every step.
    pub fn send(
        &mut self,
        outputs: Vec<(T, usize)>,
        rate: Option<ModuleLearningRate>,
    ) -> Result<(), BoxError> {
        let Address { rank, limit, .. } = self.address;
        for (output, items) in outputs {
            if self.address.is_beside_first {
                // Rank 0's own go straight to Burn, which does the same.
                let (output, rate) = (if rank > 0 { output.sync()? } else { output }, rate.clone());
                lock(&self.mailbox).push((
                    rank,
                    Box::new(Letter {
                        output,
                        items,
                        rate,
                    }),
                ));
            } else if let Some(packing) = self.packing.as_ref().filter(|_| self.obstacle.is_none())
            {
                let (output, step) = ((packing.pack)(&output)?, self.rates.len());
                if packing.is_burns && rate.is_some() && output.len() > limit {
                    let bytes = output.len();
                    self.obstacle = Some(format!(
                        "an output has {bytes} bytes, and it sends up to {limit}"
                    ));
                    self.has_met_limit = true;
                } else {
                    self.parcels.push(Parcel {
                        output,
                        items,
                        step,
                    });
                }
            }
        }
        self.rates.push(rate);
        Ok(())
    }

    /// For the next poll.
    pub fn parcels(&mut self) -> Vec<Parcel> {
        std::mem::take(&mut self.parcels)
    }

    /// On rank 0, the letters that have been handed over.
    pub fn handed_over(&self) -> Vec<Letter<T>> {
        if self.address.rank > 0 {
            return Vec::new();
        }
        let mut letters = std::mem::take(&mut *lock(&self.mailbox));
        letters.sort_by_key(|&(rank, _)| rank);
        letters
            .into_iter()
            .filter_map(|(_, letter)| Some(*letter.downcast().ok()?))
            .collect()
    }

    /// After a poll, those and the ones in its `parcels`.
    pub fn receive(&mut self, parcels: Vec<Parcel>) -> Result<Vec<Letter<T>>, BoxError> {
        let (mut letters, rates) = (self.handed_over(), std::mem::take(&mut self.rates));
        for Parcel {
            output,
            items,
            step,
        } in parcels
        {
            let packing = self
                .packing
                .as_ref()
                .ok_or("only another rank has `with_output`")?;
            let output = (packing.unpack)(&output, &self.address.device)?;
            let rate = rates.get(step).cloned().flatten();
            letters.push(Letter {
                output,
                items,
                rate,
            });
        }
        Ok(letters)
    }
}
