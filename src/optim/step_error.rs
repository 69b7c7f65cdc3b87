use std::fmt;
use std::sync::{Mutex, PoisonError};

use crate::Error;
use crate::error::Culprit;

/// An [`Error`] from a call that took the model, with the model as it was before the call.
///
/// `?` converts it to an [`Error`] or to a boxed error. Use [`into_parts`](Self::into_parts) to
/// save the model first.
///
/// ```
/// use burn::nn::LinearConfig;
/// use burn::optim::SgdConfig;
/// use burn::prelude::*;
/// use burn_compress::{CompressedOptimizerConfig, run_threads};
///
/// run_threads(2, |worker| {
///     let mut optim = CompressedOptimizerConfig::default().init(SgdConfig::new().init(), &worker)?;
///     // By mistake, the ranks' models differ.
///     let model = LinearConfig::new(4, 2 + worker.rank()).init(&Device::flex().autodiff());
///     let (error, model) = optim.broadcast(model).unwrap_err().into_parts();
///     assert!(error.to_string().contains("weight"));
///     assert_eq!(model.weight.dims(), [4, 2 + worker.rank()]);
///     Ok(())
/// })?;
/// # Ok::<(), burn_compress::Error>(())
/// ```
pub struct StepError<M>(Box<Parts<M>>);

struct Parts<M> {
    error: Error,
    culprit: Option<Culprit>,
    /// Never locked. It makes the error `Sync`, which a module need not be.
    model: Mutex<M>,
}

impl<M> StepError<M> {
    pub(crate) fn new(error: Error, model: M) -> Self {
        Self(Box::new(Parts {
            culprit: error.culprit().map(Culprit),
            error,
            model: Mutex::new(model),
        }))
    }

    /// What went wrong.
    pub fn error(&self) -> &Error {
        &self.0.error
    }

    /// The unchanged model.
    pub fn into_model(self) -> M {
        self.into_parts().1
    }

    /// The error and the unchanged model.
    pub fn into_parts(self) -> (Error, M) {
        let Parts { error, model, .. } = *self.0;
        (
            error,
            model.into_inner().unwrap_or_else(PoisonError::into_inner),
        )
    }
}

impl<M> From<StepError<M>> for Error {
    fn from(failed: StepError<M>) -> Self {
        failed.0.error
    }
}

impl<M> fmt::Debug for StepError<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self.error(), f)
    }
}

impl<M> fmt::Display for StepError<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self.error(), f)
    }
}

impl<M> std::error::Error for StepError<M> {
    /// Not the error itself, whose message is this one's.
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        let culprit = self.0.culprit.as_ref().map(|culprit| culprit as _);
        culprit.or_else(|| self.error().source())
    }
}
