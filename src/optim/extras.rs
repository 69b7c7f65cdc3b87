use std::cell::RefCell;
use std::fmt;

use burn::module::Module;
use burn::optim::ModuleOptimizer;
use burn::optim::lr_scheduler::LrSchedulerRecord;
use burn::optim::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;

use crate::checkpoint::{Extra, ExtraReader, Snapshot, StateWriter};
use crate::compat::{FloatSnapshot, apply_running_updates};
use crate::model::parameters;
use crate::{CompressedOptimizer, Error, Result};

/// What a checkpoint is to hold beside the model and its optimizer. All are saved together or not
/// at all, and a load changes all of them or none.
///
/// Make one for each save or load, alike on every rank. A name is of letters, digits, `-` and `_`.
///
/// ```
/// use burn::lr_scheduler::linear::LinearLrSchedulerConfig;
/// use burn::{nn::LinearConfig, optim::AdamConfig, prelude::*};
/// use burn_compress::{CompressedOptimizerConfig, Extras, run_threads};
///
/// let folder = tempfile::tempdir()?;
/// let next_rate = || run_threads(2, |worker| {
///     let mut optim = CompressedOptimizerConfig::default().init(AdamConfig::new().init(), &worker)?;
///     let model = optim.broadcast(LinearConfig::new(8, 8).init(&Device::flex().autodiff()))?;
///     let mut average = model.valid();
///     let mut schedule = LinearLrSchedulerConfig::new(1.0, 0.0, 4).init()?;
///
///     let extras = Extras::new().scheduler("rate", &mut schedule).module("average", &mut average);
///     let (model, _) = optim.load_checkpoint_with::<_, ()>(&folder, model, extras)?;
///     let rate = schedule.step().base();
///     let extras = Extras::new().scheduler("rate", &mut schedule).module("average", &mut average);
///     optim.save_checkpoint_with(&folder, &model, &(), extras)?;
///     Ok(rate)
/// });
/// assert_eq!([next_rate()?, next_rate()?], [[1.0; 2], [0.75; 2]]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Default)]
#[must_use]
pub struct Extras<'a>(pub(super) Vec<(String, Box<dyn Extra + 'a>)>);

impl<'a> Extras<'a> {
    /// None so far.
    pub fn new() -> Self {
        Self::default()
    }

    /// A schedule of the learning rate.
    pub fn scheduler(self, name: &str, scheduler: &'a mut ModuleLrScheduler) -> Self {
        let staged = RefCell::default();
        self.with(name, Schedule { scheduler, staged })
    }

    /// A module that is the same on all ranks, such as a moving average of the model.
    pub fn module<M: Module>(self, name: &str, module: &'a mut M) -> Self {
        self.with(
            name,
            Plain {
                module: Staged::new(module),
                optimizer: None,
            },
        )
    }

    /// A second model with its optimizer, such as a critic. Each rank's residuals are saved too.
    pub fn optimizer<M: Module>(
        self,
        name: &str,
        optimizer: &'a mut CompressedOptimizer,
        model: &'a mut M,
    ) -> Self {
        self.with(
            name,
            Compressed {
                model: Staged::new(model),
                optimizer,
            },
        )
    }

    /// A module with one of Burn's own optimizers, both the same on all ranks.
    pub fn plain_optimizer<M: Module>(
        self,
        name: &str,
        optimizer: &'a mut ModuleOptimizer,
        module: &'a mut M,
    ) -> Self {
        self.with(
            name,
            Plain {
                module: Staged::new(module),
                optimizer: Some(optimizer),
            },
        )
    }

    fn with(mut self, name: &str, extra: impl Extra + 'a) -> Self {
        self.0.push((name.into(), Box::new(extra)));
        self
    }

    /// The names become those of files, on disks that may not tell case apart.
    pub(super) fn check(&self) -> Result<()> {
        for (index, (name, _)) in self.0.iter().enumerate() {
            let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
            let reason = if !(1..=100).contains(&name.len()) || !name.bytes().all(is_plain) {
                "is not 1 to 100 letters, digits, `-` and `_`"
            } else if self.0[..index]
                .iter()
                .any(|(other, _)| other.eq_ignore_ascii_case(name))
            {
                "is used twice"
            } else {
                continue;
            };
            return Err(Error::setting(
                "extras",
                format!("the name `{name}` {reason}"),
            ));
        }
        Ok(())
    }

    pub(super) fn each(
        &mut self,
        mut call: impl FnMut(&mut dyn Extra) -> Result<()>,
    ) -> Result<()> {
        self.check()?;
        self.0
            .iter_mut()
            .try_for_each(|(_, extra)| call(&mut **extra))
    }

    pub(super) fn end_load(mut self, has_succeeded: bool) {
        for (_, extra) in &mut self.0 {
            extra.end_load(has_succeeded);
        }
    }
}

impl fmt::Debug for Extras<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.0.iter().map(|(name, _)| name).collect();
        write!(f, "Extras({names:?})")
    }
}

struct Schedule<'a> {
    scheduler: &'a mut ModuleLrScheduler,
    staged: RefCell<Option<LrSchedulerRecord>>,
}

impl Extra for Schedule<'_> {
    fn save(&self, writer: &mut StateWriter) -> Result<()> {
        writer.scheduler(self.scheduler.to_record());
        Ok(())
    }

    fn stage(&self, reader: ExtraReader) -> Result<()> {
        self.staged
            .replace(Some(reader.scheduler(self.scheduler.to_record())?));
        Ok(())
    }

    fn end_load(&mut self, has_succeeded: bool) {
        if let Some(record) = self.staged.take().filter(|_| has_succeeded) {
            *self.scheduler = self.scheduler.clone().load_record(record);
        }
    }
}

/// A module, and what a load has read for it.
struct Staged<'a, M, T> {
    live: &'a mut M,
    /// With the running statistics from before, which reading replaces.
    read: RefCell<Option<(FloatSnapshot, Option<T>)>>,
}

impl<'a, M: Module, T> Staged<'a, M, T> {
    fn new(live: &'a mut M) -> Self {
        let read = RefCell::new(None);
        Self { live, read }
    }

    fn stage(&self, read: impl FnOnce(&M) -> Result<T>) -> Result<()> {
        let mut staged = self.read.borrow_mut();
        // A load may try several checkpoints.
        let (_, place) = staged.get_or_insert_with(|| {
            apply_running_updates(self.live);
            (FloatSnapshot::of(self.live), None)
        });
        *place = Some(read(self.live)?);
        Ok(())
    }

    fn take(&mut self, has_succeeded: bool) -> Option<T> {
        let (before, read) = self.read.take()?;
        if !has_succeeded {
            before.put_back(self.live);
        }
        read.filter(|_| has_succeeded)
    }
}

struct Plain<'a, M> {
    module: Staged<'a, M, (M, Option<ModuleOptimizer>)>,
    optimizer: Option<&'a mut ModuleOptimizer>,
}

impl<M: Module> Extra for Plain<'_, M> {
    fn save(&self, writer: &mut StateWriter) -> Result<()> {
        writer.module(self.module.live, self.optimizer.as_deref())
    }

    fn stage(&self, reader: ExtraReader) -> Result<()> {
        self.module
            .stage(|module| reader.module(module, self.optimizer.as_deref()))
    }

    fn end_load(&mut self, has_succeeded: bool) {
        if let Some((module, optimizer)) = self.module.take(has_succeeded) {
            *self.module.live = module;
            if let Some((live, loaded)) = self.optimizer.as_deref_mut().zip(optimizer) {
                *live = loaded;
            }
        }
    }
}

struct Compressed<'a, M> {
    model: Staged<'a, M, Snapshot<M, ()>>,
    optimizer: &'a mut CompressedOptimizer,
}

impl<M: Module> Extra for Compressed<'_, M> {
    fn meet(&mut self) -> Result<()> {
        let check = &mut self.optimizer.features.check;
        let parameters = check.as_trained(parameters::list(self.model.live));
        *self.model.live = self.optimizer.meet_and_mend(self.model.live, &parameters)?;
        self.optimizer.watch_edits(self.model.live, &parameters);
        Ok(())
    }

    fn prepare(&mut self) -> Result<()> {
        self.optimizer.finish_sum_after_failure();
        self.optimizer.prepare_save(self.model.live)?;
        self.optimizer.note_save();
        Ok(())
    }

    fn save(&self, writer: &mut StateWriter) -> Result<()> {
        writer.job(
            &self.optimizer.job(&parameters::list(self.model.live)),
            self.model.live,
        )
    }

    fn stage(&self, reader: ExtraReader) -> Result<()> {
        self.model
            .stage(|model| reader.job(&self.optimizer.job(&[]), model))
    }

    fn end_load(&mut self, has_succeeded: bool) {
        if let Some(snapshot) = self.model.take(has_succeeded) {
            (*self.model.live, ()) = self.optimizer.restore(snapshot);
            self.optimizer.note_save();
        }
    }
}
