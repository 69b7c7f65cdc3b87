//! What the ranks that are there have agreed on about their data, and the counts that follow from it.

use std::collections::HashSet;
use std::sync::Arc;

use burn::module::Module;
use burn::tensor::Device;
use burn::train::{InferenceStep, LearnerModel, TrainLoader, TrainStep, ValidLoader};
use serde::{Deserialize, Serialize};

use super::dealer::{Way, has_threads};
use super::fit::Rank;
use super::post::{Address, Post};
use crate::comm::{Call, odd_one_out};
use crate::model::{Parameter, parameters};
use crate::replicas::statistics::is_of_batch_norm;
use crate::{Error, Result};

/// An output of this size is always worth sending.
const SMALL_OUTPUT: usize = 1 << 16;
/// A larger one may take a byte for so many parameters, which is half of their signs.
const PARAMETERS_PER_BYTE: usize = 16;

const OWN_DATA: &str = "if each rank has data of its own, say so with `with_own_data`";

#[derive(Serialize, Deserialize)]
struct Card {
    has_own_data: bool,
    train_items: usize,
    valid_items: usize,
    /// Of the two loaders.
    has_threads: [bool; 2],
    addresses: [usize; 2],
    accumulation: usize,
    epochs: usize,
    device: String,
}

pub(super) struct Course<M: LearnerModel> {
    pub size: Size,
    pub train_post: Post<<M as TrainStep>::Output>,
    pub valid_post: Post<<M as InferenceStep>::Output>,
    /// `None` if the ranks cannot share the work.
    pub valid_way: Option<Way>,
    pub valid_items: usize,
}

/// The size of an epoch of training.
#[derive(Clone, Copy)]
pub(super) struct Size {
    pub way: Way,
    pub ranks: usize,
    pub accumulation: usize,
    /// Of all ranks together. Zero for a stream.
    pub items: usize,
    /// With own data, those of the rank that has most.
    most_items: usize,
}

pub(super) fn device_of(model: &impl Module) -> Device {
    model.devices().into_iter().next().unwrap_or_default()
}

/// Whether a batch's items change each other's outputs on their rank alone.
fn has_local_batch_norm(model: &impl LearnerModel, parameters: &[Parameter]) -> bool {
    let statistics = parameters.iter().filter(|one| is_of_batch_norm(&one.path));
    // The two kinds have the same paths, and two statistics each.
    statistics.count() > 2 * model.to_string().matches("SyncBatchNorm").count()
}

impl<M: LearnerModel> Course<M> {
    /// Collective.
    pub fn agree(
        rank: &Rank,
        model: &M,
        (train, valid): (&TrainLoader<M>, &ValidLoader<M>),
        (epochs, accumulation): (usize, usize),
    ) -> Result<Self> {
        let (worker, plain_device) = (rank.optim.worker(), device_of(model).without_autodiff());
        let card = Card {
            has_own_data: rank.has_own_data,
            train_items: train.num_items(),
            valid_items: valid.num_items(),
            has_threads: [has_threads(train), has_threads(valid)],
            addresses: [Arc::as_ptr(train).addr(), Arc::as_ptr(valid).addr()],
            accumulation,
            epochs,
            device: format!("{plain_device:?}"),
        };
        let (cards, membership) = worker.introduce(Call::Learner, Ok(card))?;
        odd_one_out(
            &cards,
            |card| (card.epochs, card.accumulation, card.has_own_data),
            |odd, usual| {
                format!("its epochs, accumulation and `with_own_data` are {odd:?}, not {usual:?}")
            },
        )?;
        odd_one_out(
            &cards,
            |card| {
                if rank.has_own_data {
                    0
                } else {
                    card.train_items
                }
            },
            |odd, usual| format!("its training loader has {odd} items, not {usual}; {OWN_DATA}"),
        )?;

        let parameters = parameters::list(model);
        // Threads that share one loader take turns at its generator.
        let is_unordered = |split: usize| {
            let places = cards.iter().zip(&membership.processes);
            let loaders: HashSet<_> = places
                .map(|(card, process)| (process, card.addresses[split]))
                .collect();
            let is_odd =
                loaders.len() < cards.len() || cards.iter().any(|card| card.has_threads[split]);
            is_odd && cards.len() > 1 && [cards[0].train_items, cards[0].valid_items][split] > 0
        };
        let warn = |message: &str| {
            if rank.is_first() {
                log::warn!("{message}");
            }
        };
        let way = if rank.has_own_data {
            Way::Own
        } else if !is_unordered(0) {
            Way::Turns
        } else if rank.optim.has_local_steps() || has_local_batch_norm(model, &parameters) {
            warn(
                "a loader that has workers, or that threads share, gives each rank another order, and \
                 slices of sorted data would spoil batch norm and local steps; so an epoch repeats some \
                 batches and misses others, unless you use `Worker::share` and `with_own_data`",
            );
            Way::Turns
        } else {
            Way::Slices
        };
        let valid_way = if way == Way::Own {
            Some(Way::Own)
        } else if cards
            .iter()
            .any(|card| card.valid_items != cards[0].valid_items)
        {
            warn(&format!(
                "the validation loaders differ in length, so only rank 0's is used; {OWN_DATA}"
            ));
            None
        } else {
            Some(if is_unordered(1) {
                Way::Slices
            } else {
                Way::Turns
            })
        };
        let total = |count: fn(&Card) -> usize| match way {
            Way::Own => cards.iter().map(count).sum(),
            _ => count(&cards[0]),
        };
        let values: usize = parameters
            .iter()
            .filter(|one| one.is_trained)
            .map(|one| one.len())
            .sum();
        let address = Address {
            job: membership.id,
            rank: worker.rank(),
            is_beside_first: membership.processes[worker.rank()] == 0
                && cards[worker.rank()].device == cards[0].device,
            device: plain_device,
            limit: SMALL_OUTPUT.max(values / PARAMETERS_PER_BYTE / rank.optim.local_steps()),
        };
        Ok(Self {
            size: Size {
                way,
                ranks: worker.size(),
                accumulation,
                items: total(|card| card.train_items),
                most_items: cards.iter().map(|card| card.train_items).max().unwrap_or(0),
            },
            train_post: Post::new(address.clone(), rank.packings.get(), true),
            valid_post: Post::new(address, rank.packings.get(), false),
            valid_way,
            valid_items: total(|card| card.valid_items),
        })
    }
}

/// How many batches an epoch has.
#[derive(Clone, Copy)]
pub(super) struct Count {
    pub total: usize,
    /// On the rank that has most.
    pub most: usize,
}

impl Size {
    /// For a loader whose batches are all of one size, but for the last.
    pub fn estimate(&self, batch_size: usize) -> Option<Count> {
        let total = (self.items > 0 && batch_size > 0).then(|| self.items.div_ceil(batch_size))?;
        let most = match self.way {
            Way::Own => self.most_items.div_ceil(batch_size),
            _ => total.div_ceil(self.ranks),
        };
        Some(Count { total, most })
    }

    /// From the batches that each rank has had from its loader by the end of an epoch.
    pub fn count(&self, passed: &[usize]) -> Result<Count> {
        let most = passed.iter().copied().max().unwrap_or(0);
        if self.way != Way::Turns {
            let total = passed.iter().sum();
            return Ok(Count { total, most });
        }
        if self.items == 0 && passed.iter().any(|&own| own != most) {
            let reason = format!("the ranks' streams have {passed:?} batches; {OWN_DATA}");
            return Err(Error::setting("training loader", reason));
        }
        Ok(Count {
            total: most,
            most: most.div_ceil(self.ranks),
        })
    }

    /// How often a schedule of that pace moves in a whole epoch.
    pub fn moves_in(&self, count: Count, pace: usize) -> u64 {
        match self.way {
            Way::Own if pace > 1 => count.most.div_ceil(self.accumulation) as u64,
            _ => count.total.div_ceil(self.accumulation * pace) as u64,
        }
    }

    /// How often it has moved after so many batches of an epoch, counted as if no rank ran out.
    pub fn moves_after(&self, batches: usize, pace: usize) -> u64 {
        let rounds = (batches / self.accumulation) as u128;
        let moves = match self.way {
            Way::Own if pace > 1 => rounds / self.ranks as u128,
            Way::Own if self.items > 0 => {
                rounds * self.items as u128 / (self.ranks * self.most_items) as u128
            }
            _ => rounds / pace as u128,
        };
        moves as u64
    }
}
