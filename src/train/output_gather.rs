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

use super::packing::Packing;
use crate::comm::lock;
use crate::{BoxError, Error};

/// One batch's output.
pub(super) struct BatchOutput<T> {
    pub output: T,
    pub items: usize,
    pub rate: Option<ModuleLearningRate>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct PackedOutput {
    #[serde(with = "serde_bytes")]
    output: Vec<u8>,
    items: usize,
    /// The number of the output's step, counted from the last poll.
    step: usize,
}

/// Outputs that threads hand to rank 0, each with its sender's rank.
type Mailbox = Mutex<Vec<(usize, Box<dyn Any + Send>)>>;

/// A mailbox's job, and whether the mailbox is for training or for validation.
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

/// Where a rank is, which decides how its outputs reach rank 0.
#[derive(Clone)]
pub(super) struct Placement {
    pub job: u64,
    pub rank: usize,
    /// Whether the rank shares its process and its device with rank 0.
    pub is_with_rank_0: bool,
    pub device: Device,
}

pub(super) struct OutputGather<T> {
    placement: Placement,
    mailbox: Arc<Mailbox>,
    packing: Option<Arc<Packing<T>>>,
    packed: Vec<PackedOutput>,
    /// The learning rates of the steps since the last poll.
    rates: Vec<Option<ModuleLearningRate>>,
}

impl<T: ItemLazy + 'static> OutputGather<T> {
    pub fn new(
        placement: Placement,
        packing: Option<Arc<Packing<T>>>,
        is_for_training: bool,
    ) -> Result<Self, Error> {
        if !placement.is_with_rank_0 && packing.is_none() {
            let reason = format!(
                "the metrics need each `{}` of rank {}, which is in another process or on another \
                 device than rank 0; say how to send it with `with_output`",
                type_name::<T>(),
                placement.rank
            );
            return Err(Error::setting("output", reason));
        }
        Ok(Self {
            mailbox: mailbox((placement.job, is_for_training)),
            placement,
            packing,
            packed: Vec::new(),
            rates: Vec::new(),
        })
    }

    /// Queues the outputs of one step for rank 0, each with its count of items. Every rank calls it for every step.
    pub fn send(
        &mut self,
        outputs: Vec<(T, usize)>,
        rate: Option<ModuleLearningRate>,
    ) -> Result<(), BoxError> {
        let rank = self.placement.rank;
        for (output, items) in outputs {
            if self.placement.is_with_rank_0 {
                // Rank 0's own outputs go straight to Burn, which syncs them itself.
                let (output, rate) = (if rank > 0 { output.sync()? } else { output }, rate.clone());
                lock(&self.mailbox).push((
                    rank,
                    Box::new(BatchOutput {
                        output,
                        items,
                        rate,
                    }),
                ));
            } else if let Some(packing) = &self.packing {
                self.packed.push(PackedOutput {
                    output: (packing.pack)(&output)?,
                    items,
                    step: self.rates.len(),
                });
            }
        }
        self.rates.push(rate);
        Ok(())
    }

    /// Takes the packed outputs, which the next poll carries.
    pub fn take_packed(&mut self) -> Vec<PackedOutput> {
        std::mem::take(&mut self.packed)
    }

    /// On rank 0, takes the outputs that threads have handed over.
    pub fn handed_over(&self) -> Vec<BatchOutput<T>> {
        if self.placement.rank > 0 {
            return Vec::new();
        }
        let mut outputs = std::mem::take(&mut *lock(&self.mailbox));
        outputs.sort_by_key(|&(rank, _)| rank);
        outputs
            .into_iter()
            .filter_map(|(_, output)| Some(*output.downcast().ok()?))
            .collect()
    }

    /// On rank 0, takes the outputs that were handed over, and unpacks those that a poll has brought.
    pub fn receive(&mut self, packed: Vec<PackedOutput>) -> Result<Vec<BatchOutput<T>>, BoxError> {
        let (mut outputs, rates) = (self.handed_over(), std::mem::take(&mut self.rates));
        for one in packed {
            let packing = self
                .packing
                .as_ref()
                .ok_or("only another rank has `with_output`")?;
            let output = (packing.unpack)(&one.output, &self.placement.device)?;
            let (items, rate) = (one.items, rates.get(one.step).cloned().flatten());
            outputs.push(BatchOutput {
                output,
                items,
                rate,
            });
        }
        Ok(outputs)
    }
}
