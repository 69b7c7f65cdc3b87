use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use burn::optim::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::tensor::Device;
use burn::train::{
    InferenceStep, Learner, LearnerModel, LearningResult, SupervisedTraining, TrainLoader,
    TrainStep, TrainingStrategy, ValidLoader,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::agreement::device_of;
use super::data::DistributedLoader;
use super::gauges::Gauge;
use super::rank::Rank;
use super::silent::SilentRenderer;
use super::strategy::{Given, ParkedModel, Strategy};
use crate::comm::{Call, lock};
use crate::compat::PerEpochLogger;
use crate::error::message_of;
use crate::optim::Store;
use crate::{BoxError, Checkpoints, CompressedOptimizer, Error, StepError};

/// Takes the place of Burn's `Learner`, to run a `SupervisedTraining` on every rank.
///
/// The ranks share out the items of each epoch, so N of them train as one device would with their
/// batches joined. Rank 0 has the dashboard, the logs and the metrics of all ranks' batches, and its
/// early stopping ends every rank.
///
/// ```
/// # use burn::data::dataloader::batcher::Batcher;
/// # use burn::data::dataset::InMemDataset;
/// # use burn::{module::Param, prelude::*};
/// # use burn::train::{InferenceStep, RegressionOutput, TrainOutput, TrainStep};
/// # #[derive(Module, Debug)]
/// # struct Mean { value: Param<Tensor<2>> }
/// # impl InferenceStep for Mean {
/// #     type Input = Tensor<2>;
/// #     type Output = RegressionOutput;
/// #     fn step(&self, items: Tensor<2>) -> RegressionOutput {
/// #         let loss = (self.value.val() - items.clone()).square().mean();
/// #         RegressionOutput::new(loss, self.value.val(), items)
/// #     }
/// # }
/// # impl TrainStep for Mean {
/// #     type Input = Tensor<2>;
/// #     type Output = RegressionOutput;
/// #     fn step(&self, items: Tensor<2>) -> TrainOutput<RegressionOutput> {
/// #         let output = InferenceStep::step(self, items);
/// #         TrainOutput::new(self, output.loss.backward(), output)
/// #     }
/// # }
/// # struct Column;
/// # impl Batcher<f32, Tensor<2>> for Column {
/// #     fn batch(&self, items: Vec<f32>, device: &Device) -> Tensor<2> {
/// #         Tensor::<1>::from_floats(items.as_slice(), device).unsqueeze_dim(1)
/// #     }
/// # }
/// # let model = || Mean { value: Param::from_tensor(Tensor::zeros([1, 1], &Device::flex().autodiff())) };
/// # let folder = tempfile::tempdir()?;
/// use burn::optim::SgdConfig;
/// use burn::train::SupervisedTraining;
/// use burn_compress::{CompressedLearner, CompressedOptimizerConfig, DistributedLoaderBuilder, run_threads};
///
/// // The model learns the mean of its data.
/// let items = InMemDataset::new(vec![1.0, 2.0, 4.0, 5.0]);
/// let data = DistributedLoaderBuilder::new(Column).batch_size(2).shuffle(1).num_workers(2).build(items);
/// let learnt = run_threads(2, |worker| {
///     let optim = CompressedOptimizerConfig::default().init(SgdConfig::new().init(), &worker)?;
///     let result = CompressedLearner::new(model(), optim, 0.5).launch_on(data.clone(), data.clone(), |train, valid| {
///         SupervisedTraining::new(folder.path(), train, valid).num_epochs(1)
///     })?;
///     Ok(result.model.value.val().into_scalar::<f32>())
/// })?;
/// assert_eq!(learnt, [3.0; 2]);
/// # Ok::<(), burn_compress::BoxError>(())
/// ```
pub struct CompressedLearner<M> {
    model: M,
    rank: Rank,
}

impl<M: LearnerModel> CompressedLearner<M> {
    /// The model trains on its own device, which must have autodiff. It is broadcast from rank 0.
    pub fn new(
        model: M,
        optim: CompressedOptimizer,
        lr_scheduler: impl Into<ModuleLrScheduler>,
    ) -> Self {
        Self {
            model,
            rank: Rank::new(optim, lr_scheduler.into()),
        }
    }

    /// Like [`new`](Self::new), with a schedule that `build` makes from the number of steps in the whole run.
    ///
    /// The schedule then ends with the run, on any ranks and after any resume. For a linear decay, pass
    /// `|steps| LinearLrSchedulerConfig::new(1e-3, 0.0, steps).init()`.
    pub fn scheduled<S: Into<ModuleLrScheduler>, E: Into<BoxError>>(
        model: M,
        optim: CompressedOptimizer,
        build: impl FnOnce(usize) -> Result<S, E> + Send + Sync + 'static,
    ) -> Self {
        let mut learner = Self::new(model, optim, 0.0);
        let build = |steps| build(steps).map(Into::into).map_err(Into::into);
        learner.rank.schedule.build = Some(Box::new(build));
        learner
    }

    /// Each rank's loaders hold only that rank's data, and it uses all of that. Off by default.
    ///
    /// It is for files that are spread over the machines, and for [`Worker::share`](crate::Worker::share).
    /// Without it, all ranks must have the same data.
    #[must_use]
    pub fn with_own_data(mut self, has_own_data: bool) -> Self {
        self.rank.has_own_data = has_own_data;
        self
    }

    /// Whether the schedule is that of a run on one device, with the loader's batch size. If so, each
    /// step on N ranks moves it N times, and otherwise once.
    ///
    /// Without this call a step moves it once, but a decay that ends about where one device's run would is refused.
    #[must_use]
    pub fn with_schedule_for_one_device(mut self, is_for_one: bool) -> Self {
        self.rank.schedule.is_for_one_device = Some(is_for_one);
        self
    }

    /// Says how an output of type `T` travels to rank 0, for the metrics. Ranks in other processes or
    /// on other devices need it for a type of your own. For Burn's own, it saves sending them whole.
    ///
    /// `pack` gives any serde value, such as a tuple of `TensorData`, and may leave out what your
    /// metrics do not need.
    #[must_use]
    pub fn with_output<T: 'static, S: Serialize + DeserializeOwned + 'static>(
        mut self,
        pack: fn(&T) -> S,
        unpack: fn(S, &Device) -> T,
    ) -> Self {
        self.rank.packings.add(pack, unpack);
        self
    }

    /// Saves a checkpoint with every rank's residuals into `folder` after each epoch and at an
    /// interruption, and resumes from it if it has one. Early stopping takes its history from Burn's logs, so keep those too.
    /// Where ranks can join, each also [rescues](Checkpoints::rescue) its last step there when a rank is lost.
    #[must_use]
    pub fn with_checkpoints(mut self, folder: impl Into<PathBuf>) -> Self {
        self.rank.store = Store::Gathered(folder.into());
        self
    }

    /// Like [`with_checkpoints`](Self::with_checkpoints), where each rank writes its own part. When
    /// a rank is lost, the others also [rescue](Checkpoints::rescue) their last step.
    #[must_use]
    pub fn with_checkpoint_parts(mut self, checkpoints: Checkpoints) -> Self {
        self.rank.store = Store::Parts(checkpoints);
        self
    }

    /// When a rank is lost, the others [recover](CompressedOptimizer::recover), split the data
    /// again, and go on from the same point of the epoch. Off by default.
    ///
    /// The dashboard and the logs end with the first rank 0, and early stopping then starts anew.
    #[must_use]
    pub fn with_recovery(mut self, recovers: bool) -> Self {
        self.rank.recovers = recovers;
        self
    }

    /// Lets a slow rank sit out steps, as [`TrainingLoop::with_pacing`](crate::TrainingLoop::with_pacing) does.
    /// It is on by default where ranks can join: under `run_iroh` and [`with_recovery`](Self::with_recovery).
    ///
    /// The others get that rank's items, so it takes [`launch_on`](Self::launch_on), and the same data and batch size on all.
    #[must_use]
    pub fn with_pacing(mut self, is_on: bool) -> Self {
        self.rank.paces = Some(is_on);
        self
    }

    /// An unfinished epoch starts again where it cannot go on exactly, and so repeats items. By default
    /// such a resume or recovery is refused.
    ///
    /// That is with own data on other ranks, with changed data, and always under [`launch`](Self::launch).
    #[must_use]
    pub fn with_epoch_restart(mut self, restarts: bool) -> Self {
        self.rank.restarts_epoch = restarts;
        self
    }

    /// `SupervisedTraining::checkpoint` may go on from Burn's files of a compressed run. They lack the
    /// residuals, the method's moments, the count of warm-up steps, and what differs from rank to rank.
    ///
    /// By default such a resume is refused. [`with_checkpoints`](Self::with_checkpoints) loses nothing.
    #[must_use]
    pub fn with_residual_reset(mut self, resets: bool) -> Self {
        self.rank.resets_residuals = resets;
        self
    }

    /// Trains on `train` and validates on `valid`. Every rank calls it, and gets the same model.
    ///
    /// `build` gives its two arguments to `SupervisedTraining::new`, and adds the metrics and the rest as
    /// for one device. Any strategy is replaced. With `SupervisedTraining::checkpoint` the run goes on
    /// from Burn's own files, unless its own checkpoint is as far, or they
    /// [lack its residuals](Self::with_residual_reset).
    ///
    /// # Errors
    ///
    /// Those of the optimizer, and on every rank any that Burn would put into the result's `error`.
    /// Also if the ranks' datasets differ without [`with_own_data`](Self::with_own_data), if a dataset
    /// ignores its index, or if there is nothing to train on.
    pub fn launch_on(
        self,
        train: DistributedLoader<<M as TrainStep>::Input>,
        valid: DistributedLoader<<M as InferenceStep>::Input>,
        build: impl FnOnce(TrainLoader<M>, ValidLoader<M>) -> SupervisedTraining<M>,
    ) -> Result<LearningResult<M>, StepError<M>> {
        let device = device_of(&self.model);
        let stand_ins = (train.stand_in(&device), valid.stand_in(&device));
        let training = build(Arc::clone(&stand_ins.0), Arc::clone(&stand_ins.1));
        self.run(
            training,
            Some((train, stand_ins.0)),
            Some((valid, stand_ins.1)),
        )
    }

    /// Like [`launch_on`](Self::launch_on), for a training over Burn's own loaders.
    ///
    /// Those hide their data. So without [`with_own_data`](Self::with_own_data), every rank loads every
    /// batch and keeps each N-th. First an extra pass checks that all ranks draw the same batches, by
    /// running `InferenceStep::step` on some of them.
    ///
    /// # Errors
    ///
    /// As for `launch_on`, and if that check fails, as it does for a loader with several workers.
    pub fn launch(
        self,
        training: SupervisedTraining<M>,
    ) -> Result<LearningResult<M>, StepError<M>> {
        self.run(training, None, None)
    }

    fn run(
        self,
        training: SupervisedTraining<M>,
        train: Given<<M as TrainStep>::Input>,
        valid: Given<<M as InferenceStep>::Input>,
    ) -> Result<LearningResult<M>, StepError<M>> {
        let Self { model, mut rank } = self;
        let model = rank.optim.broadcast(model)?;
        let (model, position) = rank.store.load(&mut rank.optim, model)?;
        rank.position = position.unwrap_or_default();
        let is_first = rank.is_first();
        let training = if is_first {
            (Gauge::all(&rank.stats).into_iter())
                .fold(training, SupervisedTraining::metric_train_numeric)
        } else {
            // The other ranks would fight with rank 0 over the terminal and the log files.
            training
                .renderer(Box::new(SilentRenderer))
                .with_metric_logger(PerEpochLogger::default())
                .with_application_logger(None)
        };
        // Burn loads any checkpoint of its own into this learner.
        let learner = Learner::new(
            model.clone(),
            rank.mark.watch(rank.optim.inner()),
            rank.schedule.scheduler.clone(),
        );
        let (rank, model) = (
            Arc::new(Mutex::new(rank)),
            Arc::new(Mutex::new(Some(ParkedModel::new(model, is_first)))),
        );
        let strategy = Strategy {
            rank: Arc::clone(&rank),
            model: Arc::clone(&model),
            train,
            valid,
        };
        let training =
            training.with_training_strategy(TrainingStrategy::Custom(Arc::new(strategy)));
        let result = catch_unwind(AssertUnwindSafe(|| training.launch(learner)));

        let mut rank = lock(&rank);
        let result = match (result, lock(&model).take()) {
            (Ok(result), _) => result,
            (Err(panic), None) => resume_unwind(panic),
            // Burn panics at a checkpoint that is missing, damaged or of another model.
            (Err(panic), Some(model)) => {
                let error = Error::setting(
                    "training",
                    format!("Burn cannot start it: {}", message_of(&*panic)),
                );
                let told = rank.optim.worker().all_ok::<()>(Call::Learner, Err(error));
                return Err(StepError::new(
                    told.expect_err("it was an error"),
                    model.into_model(),
                ));
            }
        };
        // Burn's last writes can still fail after the ranks have agreed to end.
        let ended = rank.error.take().map_or_else(
            || {
                let own = result
                    .error
                    .clone()
                    .map_or(Ok(()), |error| Err(rank.failure(error)));
                rank.optim.worker().all_ok(Call::Learner, own)
            },
            Err,
        );
        match ended {
            Ok(()) => Ok(result),
            Err(error) => Err(StepError::new(error, result.model)),
        }
    }
}

impl<M> fmt::Debug for CompressedLearner<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompressedLearner")
            .field("optim", &self.rank.optim)
            .finish_non_exhaustive()
    }
}
