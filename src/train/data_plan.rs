//! How the present ranks have agreed to share their data, and the counts that follow from it.

use std::collections::HashSet;
use std::sync::Arc;

use burn::module::Module;
use burn::tensor::Device;
use burn::train::{InferenceStep, LearnerModel, TrainLoader, TrainStep, ValidLoader};
use serde::{Deserialize, Serialize};

use super::output_gather::{OutputGather, Placement};
use super::rank::Rank;
use super::sharder::Sharding;
use crate::comm::{Call, odd_one_out};
use crate::compat::{count_layers, has_threads};
use crate::model::{Parameter, parameters};
use crate::replicas::statistics::is_of_batch_norm;
use crate::{Error, Result};

/// An output of this size is always worth sending.
const SMALL_OUTPUT: usize = 1 << 16;
/// A larger output may take one byte for so many parameters, which is half of what their signs take.
const PARAMETERS_PER_BYTE: usize = 16;

const OWN_DATA: &str = "if each rank has data of its own, say so with `with_own_data`";

/// What each rank tells the others about its training.
#[derive(Serialize, Deserialize)]
struct RankInfo {
    has_own_data: bool,
    train_items: usize,
    valid_items: usize,
    /// This and `addresses` describe the training loader, and then the validation loader.
    has_threads: [bool; 2],
    addresses: [usize; 2],
    accumulation: usize,
    epochs: usize,
    device: String,
}

pub(super) struct DataPlan<M: LearnerModel> {
    pub size: EpochSize,
    pub train_gather: OutputGather<<M as TrainStep>::Output>,
    pub valid_gather: OutputGather<<M as InferenceStep>::Output>,
    /// It is `None` if the ranks cannot share the validation.
    pub valid_sharding: Option<Sharding>,
    pub valid_items: usize,
}

/// The size of an epoch of training.
#[derive(Clone, Copy)]
pub(super) struct EpochSize {
    pub sharding: Sharding,
    pub ranks: usize,
    pub accumulation: usize,
    /// The items of all ranks together, or zero for a stream.
    pub items: usize,
    /// The items of the rank that has most, which matters only with own data.
    most_items: usize,
}

pub(super) fn device_of(model: &impl Module) -> Device {
    model.devices().into_iter().next().unwrap_or_default()
}

/// Whether the model has a batch norm that sees only its own rank's batch.
fn has_local_batch_norm(model: &impl LearnerModel, parameters: &[Parameter]) -> bool {
    let statistics = parameters.iter().filter(|one| is_of_batch_norm(&one.path));
    // `BatchNorm` and `SyncBatchNorm` have the same paths, and two statistics each.
    statistics.count() > 2 * count_layers(model, "SyncBatchNorm")
}

impl<M: LearnerModel> DataPlan<M> {
    /// Collective. Compares the ranks' loaders, and picks how to share them.
    pub fn agree(
        rank: &Rank,
        model: &M,
        (train, valid): &(TrainLoader<M>, ValidLoader<M>),
        (epochs, accumulation): (usize, usize),
    ) -> Result<Self> {
        let (worker, plain_device) = (rank.optim.worker(), device_of(model).without_autodiff());
        let info = RankInfo {
            has_own_data: rank.has_own_data,
            train_items: train.num_items(),
            valid_items: valid.num_items(),
            has_threads: [has_threads(&**train), has_threads(&**valid)],
            addresses: [Arc::as_ptr(train).addr(), Arc::as_ptr(valid).addr()],
            accumulation,
            epochs,
            device: format!("{plain_device:?}"),
        };
        let (infos, membership) = worker.introduce(Call::Learner, Ok(info))?;
        odd_one_out(
            &infos,
            |info| (info.epochs, info.accumulation, info.has_own_data),
            |odd, usual| {
                format!("its epochs, accumulation and `with_own_data` are {odd:?}, not {usual:?}")
            },
        )?;
        odd_one_out(
            &infos,
            |info| info.train_items * usize::from(!rank.has_own_data),
            |odd, usual| format!("its training loader has {odd} items, not {usual}; {OWN_DATA}"),
        )?;

        let parameters = parameters::list(model);
        // Threads that share one loader take turns at its generator.
        let is_unordered = |split: usize| {
            let places = infos.iter().zip(&membership.processes);
            let loaders: HashSet<_> = places
                .map(|(info, process)| (process, info.addresses[split]))
                .collect();
            let is_odd =
                loaders.len() < infos.len() || infos.iter().any(|info| info.has_threads[split]);
            is_odd && infos.len() > 1 && [infos[0].train_items, infos[0].valid_items][split] > 0
        };
        let warn = |message: &str| {
            if rank.is_first() {
                log::warn!("{message}");
            }
        };
        let sharding = if rank.has_own_data {
            Sharding::OwnData
        } else if !is_unordered(0) {
            Sharding::RoundRobin
        } else if rank.optim.has_local_steps() || has_local_batch_norm(model, &parameters) {
            warn(
                "a loader that has workers, or that threads share, gives each rank another order, and \
                 slices of sorted data would spoil batch norm and local steps; so an epoch repeats some \
                 batches and misses others, unless you use `Worker::share` and `with_own_data`",
            );
            Sharding::RoundRobin
        } else {
            Sharding::Slices
        };
        let valid_sharding = if sharding == Sharding::OwnData {
            Some(Sharding::OwnData)
        } else if infos
            .iter()
            .any(|info| info.valid_items != infos[0].valid_items)
        {
            warn(&format!(
                "the validation loaders differ in length, so only rank 0's is used; {OWN_DATA}"
            ));
            None
        } else {
            Some(if is_unordered(1) {
                Sharding::Slices
            } else {
                Sharding::RoundRobin
            })
        };
        let total = |count: fn(&RankInfo) -> usize| match sharding {
            Sharding::OwnData => infos.iter().map(count).sum(),
            _ => count(&infos[0]),
        };
        let values: usize = parameters
            .iter()
            .filter(|one| one.is_trained)
            .map(|one| one.len())
            .sum();
        let placement = Placement {
            job: membership.id,
            rank: worker.rank(),
            is_with_rank_0: membership.processes[worker.rank()] == 0
                && infos[worker.rank()].device == infos[0].device,
            device: plain_device,
            limit: SMALL_OUTPUT.max(values / PARAMETERS_PER_BYTE / rank.optim.local_steps()),
        };
        Ok(Self {
            size: EpochSize {
                sharding,
                ranks: worker.size(),
                accumulation,
                items: total(|info| info.train_items),
                most_items: infos.iter().map(|info| info.train_items).max().unwrap_or(0),
            },
            train_gather: OutputGather::new(placement.clone(), rank.packings.get(), true),
            valid_gather: OutputGather::new(placement, rank.packings.get(), false),
            valid_sharding,
            valid_items: total(|info| info.valid_items),
        })
    }
}

/// How many batches an epoch has.
#[derive(Clone, Copy)]
pub(super) struct BatchCount {
    pub total: usize,
    /// The batches of the rank that has most.
    pub most: usize,
}

impl EpochSize {
    /// Predicts an epoch's batches, if all but the last have `batch_size` items.
    pub fn estimate(&self, batch_size: usize) -> Option<BatchCount> {
        let total = (self.items > 0 && batch_size > 0).then(|| self.items.div_ceil(batch_size))?;
        let most = match self.sharding {
            Sharding::OwnData => self.most_items.div_ceil(batch_size),
            _ => total.div_ceil(self.ranks),
        };
        Some(BatchCount { total, most })
    }

    /// Counts a finished epoch's batches, from how many each rank has read from its loader.
    pub fn count(&self, passed: &[usize]) -> Result<BatchCount> {
        let most = passed.iter().copied().max().unwrap_or(0);
        if self.sharding != Sharding::RoundRobin {
            let total = passed.iter().sum();
            return Ok(BatchCount { total, most });
        }
        if self.items == 0 && passed.iter().any(|&own| own != most) {
            let reason = format!("the ranks' streams have {passed:?} batches; {OWN_DATA}");
            return Err(Error::setting("training loader", reason));
        }
        Ok(BatchCount {
            total: most,
            most: most.div_ceil(self.ranks),
        })
    }

    /// How often a schedule of that pace moves in a whole epoch.
    pub fn moves_in(&self, count: BatchCount, pace: usize) -> u64 {
        match self.sharding {
            Sharding::OwnData if pace > 1 => count.most.div_ceil(self.accumulation) as u64,
            _ => count.total.div_ceil(self.accumulation * pace) as u64,
        }
    }

    /// How often the schedule has moved after so many batches of an epoch, counted as if no rank ran out.
    pub fn moves_after(&self, batches: usize, pace: usize) -> u64 {
        let rounds = (batches / self.accumulation) as u128;
        let moves = match self.sharding {
            Sharding::OwnData if pace > 1 => rounds / self.ranks as u128,
            Sharding::OwnData if self.items > 0 => {
                rounds * self.items as u128 / (self.ranks * self.most_items) as u128
            }
            _ => rounds / pace as u128,
        };
        moves as u64
    }
}
