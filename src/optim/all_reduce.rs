//! The compressed all-reduce on plain tensors.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard};

use burn::module::ParamId;
use burn::tensor::Tensor;

use crate::collective::{Contribution, Outcome, PendingSum, Reducer, Share, Start};
use crate::comm::{Call, Pending, lock};
use crate::compat::for_another_thread;
use crate::model::{Devices, Flat, Parameter, parameters};
use crate::{CompressedOptimizerConfig, Error, Residuals, Result, Skip, Stats, Worker};

/// Sums or averages a list of tensors over all ranks, compressed, while you compute.
///
/// What the codec drops is added to the next call's tensors. So every call takes the same shapes
/// and types; make another `AllReduce` for other ones. Flatten tensors that differ in their number
/// of dimensions. All ranks get the same bits.
///
/// ```
/// use burn::prelude::*;
/// use burn_compress::{AllReduce, Compression, run_threads};
///
/// let sums = run_threads(3, |worker| {
///     let mut all_reduce = AllReduce::sum(Compression::one_bit(), &worker)?;
///     let tensor = Tensor::<2>::full([64, 64], worker.rank() as f32, &Device::flex());
///     let pending = all_reduce.start(vec![tensor]);
///     // Work here overlaps with the exchange.
///     Ok(pending.wait()?.remove(0).mean().into_scalar::<f32>())
/// })?;
/// assert_eq!(sums, [3.0; 3]);
/// # Ok::<(), burn_compress::Error>(())
/// ```
pub struct AllReduce {
    reducer: Arc<Mutex<Reducer>>,
    share: Share,
    worker: Worker,
}

/// An all-reduce under way. Dropping it discards the result; the exchange still takes place.
#[must_use = "call `wait` for the result, or for the error"]
#[derive(Debug)]
pub struct PendingAllReduce<const D: usize>(Result<Pending<Result<Summing<D>>>>);

/// What a call becomes once the ranks have agreed on it.
type Summing<const D: usize> = Pending<Result<Vec<Tensor<D>>>>;

impl<const D: usize> PendingAllReduce<D> {
    /// Sleeps until the results are there. Each has the shape, type and device of its input,
    /// and no autodiff.
    ///
    /// # Errors
    ///
    /// If a rank is lost or gave other shapes, or [`Error::NonFinite`] on every rank.
    pub fn wait(self) -> Result<Vec<Tensor<D>>> {
        self.0?.wait()?.wait()
    }
}

impl AllReduce {
    /// One that sums. Every rank must call it, with the same settings.
    ///
    /// `settings` is a [`Compression`](crate::Compression), or a [`CompressedOptimizerConfig`] for
    /// its sizes, top-K settings, warm-ups and decay. Its other settings do not apply.
    pub fn sum(settings: impl Into<CompressedOptimizerConfig>, worker: &Worker) -> Result<Self> {
        Self::new(settings.into(), Share::Whole, "a sum", worker)
    }

    /// One that averages. See [`sum`](Self::sum).
    pub fn mean(settings: impl Into<CompressedOptimizerConfig>, worker: &Worker) -> Result<Self> {
        Self::new(settings.into(), Share::Equal, "a mean", worker)
    }

    fn new(
        config: CompressedOptimizerConfig,
        share: Share,
        purpose: &str,
        worker: &Worker,
    ) -> Result<Self> {
        let reason = "auto is for an optimizer, whose steps it can time";
        let purpose = match config.0.compression.is_auto() {
            true => Err(Error::setting("compression", reason)),
            false => Ok(purpose),
        };
        let reducer = config.0.for_plain_tensors().reducer(purpose, worker)?;
        let (reducer, worker) = (Arc::new(Mutex::new(reducer)), worker.metered());
        Ok(Self {
            reducer,
            share,
            worker,
        })
    }

    /// Starts on a background thread. It waits only for a GPU to finish what has been queued.
    ///
    /// It is collective. Several may be under way, and they run in the order they were started.
    /// A small collective, such as [`Worker::mean`], waits only for their agreements if the
    /// transport has a [bulk channel](crate::Communicator::bulk_channel), as ours do.
    pub fn start<const D: usize>(&mut self, tensors: Vec<Tensor<D>>) -> PendingAllReduce<D> {
        let (reducer, share) = (Arc::clone(&self.reducer), self.share);
        let tensors: Vec<_> = tensors.into_iter().map(Tensor::without_autodiff).collect();
        let (parameters, tensors) = (describe(&tensors), for_another_thread(tensors));
        let tensors = Devices::of(&parameters).release().map(|()| tensors);
        PendingAllReduce(self.worker.spawn_agreement(move |worker| {
            let own = tensors.and_then(|tensors| contribution(tensors, &parameters, share));
            let pending = agree_and_start(&reducer, own, &parameters, worker)?;
            worker.spawn_sum(move |worker| {
                // The next agreement needs the lock meanwhile.
                let pending = pending.completed(worker);
                let results = lock(&reducer).finish(pending, worker)?.unwrap_or_default();
                worker.abort_on_error(restore(results, &parameters, share))
            })
        }))
    }

    /// This rank's traffic and time so far. It waits for what has been started.
    pub fn stats(&self) -> Stats {
        self.reducer().stats(&self.worker)
    }

    /// Copies this rank's residuals out. It waits for what has been started.
    pub fn residuals(&self) -> Result<Residuals> {
        self.reducer().residuals_with_mask(&self.worker)
    }

    /// Replaces this rank's residuals with saved ones, for tensors `like` these.
    ///
    /// # Errors
    ///
    /// If they are from another rank, worker count, list of tensors or block size.
    pub fn load_residuals<const D: usize>(
        &mut self,
        like: &[Tensor<D>],
        residuals: &Residuals,
    ) -> Result<()> {
        let (mut reducer, parameters) = (self.reducer(), describe(like));
        let state = reducer.state_with(residuals, &parameters)?;
        reducer.restore(state, &parameters, &self.worker);
        Ok(())
    }

    /// Discards this rank's residuals. The next call may bring other shapes.
    pub fn reset_residuals(&mut self) {
        self.reducer().reset_residuals(&self.worker);
    }

    fn reducer(&self) -> MutexGuard<'_, Reducer> {
        self.worker.wait_idle();
        lock(&self.reducer)
    }
}

/// As parameters whose paths are their positions.
fn describe<const D: usize>(tensors: &[Tensor<D>]) -> Vec<Parameter> {
    let parameter = |(index, tensor): (usize, &Tensor<D>)| Parameter {
        path: index.to_string(),
        id: ParamId::from(index as u64),
        shape: tensor.shape(),
        dtype: tensor.dtype(),
        is_trained: true,
        device: tensor.device().without_autodiff(),
        tie: None,
    };
    tensors.iter().enumerate().map(parameter).collect()
}

fn contribution<const D: usize>(
    tensors: Vec<Tensor<D>>,
    parameters: &[Parameter],
    share: Share,
) -> Result<Contribution> {
    if tensors.is_empty() {
        return Err(Error::setting("tensor list", "it is empty"));
    }
    let flatten = |(tensor, parameter): (Tensor<D>, &Parameter)| {
        let flat = (parameter.len() > 0).then(|| tensor.reshape([parameter.len()]));
        flat.map(|flat| parameters::to_working_form(flat, parameter, &parameters[0].device))
            .transpose()
    };
    let values = tensors.into_iter().zip(parameters).map(flatten);
    Contribution::scanned(values.collect::<Result<_>>()?, share)
}

/// Collective. It does not hold the lock while it waits, since an earlier sum needs that to end.
fn agree_and_start(
    reducer: &Mutex<Reducer>,
    own: Result<Contribution>,
    parameters: &[Parameter],
    worker: &Worker,
) -> Result<PendingSum> {
    let proposal = lock(reducer).propose(Call::AllReduce, parameters, own, false);
    let outcome = proposal.agree(worker)?;
    let mut reducer = lock(reducer);
    match outcome {
        Outcome::Agreed(summation) => {
            let pending = reducer.start(Start::Inline(*summation), parameters, worker)?;
            reducer.count_step();
            Ok(pending)
        }
        Outcome::Skipped(Skip::NonFinite { ranks, path }) => {
            let (all, first) = (ranks.clone(), path.clone());
            reducer.note_local_skip(Some(Skip::NonFinite {
                ranks: all,
                path: first,
            }));
            let index = path.parse().unwrap_or_default();
            Err(Error::NonFinite { ranks, index })
        }
        Outcome::Skipped(skip) => Err(Error::bytes(skip.to_string())),
    }
}

/// The results in the form of the inputs, ready for the caller's thread.
fn restore<const D: usize>(
    results: Flat,
    parameters: &[Parameter],
    share: Share,
) -> Result<Vec<Tensor<D>>> {
    let restore = |(flat, parameter): (Option<Tensor<1>>, &Parameter)| match flat {
        // A sum can really be too large for its type, and must then show it.
        Some(flat) => parameters::from_working_form(flat, parameter, share != Share::Whole),
        None => Tensor::empty(
            parameter.shape.clone(),
            (&parameter.device, parameter.dtype),
        ),
    };
    let results = parameters::send_home(results, parameters)?.into_iter();
    let results = results.zip(parameters).map(restore).collect();
    Devices::of(parameters).release().map(|()| results)
}

impl fmt::Debug for AllReduce {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AllReduce")
            .field("worker", &self.worker)
            .finish_non_exhaustive()
    }
}
