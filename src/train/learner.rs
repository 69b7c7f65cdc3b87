use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use burn::optim::SgdConfig;
use burn::optim::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::train::{Learner, LearnerModel, LearningResult, SupervisedTraining, TrainingStrategy};

use super::fit::Rank;
use super::logger::FromAnyEpoch;
use super::ratio::RatioMetric;
use super::silent::Silent;
use super::store::Store;
use super::strategy::Strategy;
use crate::comm::{Call, lock};
use crate::{Checkpoints, CompressedOptimizer, StepError};

/// Takes the place of Burn's `Learner`, to run a `SupervisedTraining` on every rank.
///
/// Each rank builds the same training, with loaders over all of the data, and trains on its share.
/// Rank 0 has the dashboard, the logs and the metrics, with one for the compression ratio. It
/// validates on the whole set, and its early stopping ends every rank.
///
/// ```
/// # use burn::data::dataloader::{DataLoaderBuilder, batcher::Batcher};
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
/// # let loader = |items: [f32; 4]| DataLoaderBuilder::new(Column).batch_size(2).build(InMemDataset::new(items.into()));
/// # let model = || Mean { value: Param::from_tensor(Tensor::zeros([1, 1], &Device::flex().autodiff())) };
/// # let folder = tempfile::tempdir()?;
/// use burn::optim::SgdConfig;
/// use burn::train::SupervisedTraining;
/// use burn_compress::{CompressedLearner, CompressedOptimizerConfig, run_threads};
///
/// // The model learns the mean of its data.
/// let data = [1.0, 2.0, 4.0, 5.0];
/// let learnt = run_threads(2, |worker| {
///     let training = SupervisedTraining::new(folder.path(), loader(data), loader(data));
///     let optim = CompressedOptimizerConfig::default().init(SgdConfig::new().init(), &worker)?;
///     // Was `training.launch(Learner::new(model(), optim, 0.5))`.
///     let result = CompressedLearner::new(model(), optim, 0.5).launch(training)?;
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

    /// Saves a checkpoint with every rank's residuals into `folder` after each epoch, and resumes
    /// from it if it has one. Early stopping takes its history from Burn's logs, so keep those too.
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

    /// Trains. Every rank calls it, and gets the same model.
    ///
    /// It replaces any strategy that `training` has, and does not call `TrainStep::optimize`.
    ///
    /// # Errors
    ///
    /// Those of the optimizer, and on every rank any that Burn would put into the result's `error`.
    ///
    /// `SupervisedTraining::checkpoint` is refused, since it would resume without the residuals.
    /// Before that, Burn itself panics on a rank that lacks its files.
    pub fn launch(
        self,
        training: SupervisedTraining<M>,
    ) -> Result<LearningResult<M>, StepError<M>> {
        let Self { model, mut rank } = self;
        let model = rank.optim.broadcast(model)?;
        let (model, position) = rank.store.load(&mut rank.optim, model)?;
        rank.resume(position.unwrap_or_default());
        let training = if rank.is_first() {
            training.metric_train_numeric(RatioMetric::new(&rank.ratio))
        } else {
            // They would fight over the terminal and the log files.
            training
                .renderer(Box::new(Silent))
                .with_metric_logger(FromAnyEpoch::default())
                .with_application_logger(None)
        };
        let rank = Arc::new(Mutex::new(rank));
        let strategy = TrainingStrategy::Custom(Arc::new(Strategy(Arc::clone(&rank))));
        // Burn's learner only carries the model there.
        let result = training
            .with_training_strategy(strategy)
            .launch(Learner::new(model, SgdConfig::new().init(), 0.0));

        let mut rank = lock(&rank);
        // Burn's last writes can still fail after the ranks have agreed to end.
        let ended = rank.error.take().map_or_else(
            || {
                let own = result
                    .error
                    .clone()
                    .map_or(Ok(()), |error| Err(rank.failure(error)));
                rank.optim.worker().together(Call::Learner, own)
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
