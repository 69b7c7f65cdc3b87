//! Keeps a run going: its checkpoints, the signals that stop it, and the workers that it loses.

use std::path::PathBuf;

use burn::module::Module;
use burn_compress::{Checkpoints, CompressedOptimizer, Error, Result, Worker};
use serde::{Deserialize, Serialize};

use super::Shared;

/// Where a run is.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Place {
    pub steps: usize,
    /// Of all workers together. It stays when some are lost, and so does the schedule.
    pub batch_size: usize,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Saved {
    /// What rank 0 saves alone, which resumes with the batch size of the flags.
    Units(usize),
    Place(Place),
}

pub struct Keeper {
    pub place: Place,
    steps_per_unit: usize,
    folder: Option<PathBuf>,
    parts: Option<Checkpoints>,
    survives: bool,
    worker: Worker,
}

impl Keeper {
    /// `batch_size` is that of one worker. Without parts, a checkpoint counts in units of so many steps.
    pub fn new(args: &Shared, worker: &Worker, batch_size: usize, steps_per_unit: usize) -> Self {
        let in_parts = |folder| {
            Checkpoints::new(folder)
                .with_keep(args.keep.unwrap_or(2))
                .with_background(args.keep.is_some())
                .with_lost_parts(args.survive)
        };
        let has_parts = args.survive || args.keep.is_some();
        Self {
            place: Place {
                steps: 0,
                batch_size: batch_size * worker.size(),
            },
            steps_per_unit,
            folder: args.checkpoint.clone(),
            parts: args.checkpoint.as_ref().filter(|_| has_parts).map(in_parts),
            survives: args.survive,
            worker: worker.clone(),
        }
    }

    /// Resumes from the checkpoint, if there is one, and runs `train`. After the loss of a worker,
    /// it runs that again from the [`place`](Self::place) that the others have reached.
    pub fn run<M: Module, T>(
        mut self,
        optim: &mut CompressedOptimizer,
        model: M,
        mut train: impl FnMut(&mut Self, &mut CompressedOptimizer, &mut M) -> Result<T>,
    ) -> Result<T> {
        if self.survives && self.parts.is_some() {
            optim.stop_on_signals()?;
        }
        let mut model = self.load(optim, model)?;
        loop {
            let result = train(&mut self, optim, &mut model).and_then(|value| {
                let saved = self.parts.as_mut().map(|parts| parts.wait(optim));
                saved.transpose().map(|_| value)
            });
            match result {
                Err(Error::Comm(cause)) if self.survives => {
                    if let Some(Err(error)) =
                        (self.parts.as_mut()).map(|parts| parts.rescue(optim, &model, &self.place))
                    {
                        eprintln!("cannot save the last step: {error}");
                    }
                    (model, self.place) = optim.recover(model, &self.place)?;
                    let (size, steps) = (self.worker.size(), self.place.steps);
                    self.say(format!(
                        "{cause}. Going on with {size} workers after step {steps}."
                    ));
                }
                result => return result,
            }
        }
    }

    fn load<M: Module>(&mut self, optim: &mut CompressedOptimizer, model: M) -> Result<M> {
        let (model, saved) = match (&mut self.parts, &self.folder) {
            (Some(parts), _) => parts.load(optim, model)?,
            (None, Some(folder)) => optim.load_checkpoint(folder, model)?,
            (None, None) => (model, None),
        };
        for fault in self.parts.iter().flat_map(Checkpoints::passed_over) {
            self.say(format!("Passing over a {fault}."));
        }
        match saved {
            Some(Saved::Units(units)) => self.place.steps = units * self.steps_per_unit,
            Some(Saved::Place(place)) => self.place = place,
            None => return Ok(model),
        }
        self.say(format!("Resuming after step {}.", self.place.steps));
        Ok(model)
    }

    pub fn save(&mut self, optim: &mut CompressedOptimizer, model: &impl Module) -> Result<()> {
        match (&mut self.parts, &self.folder) {
            (Some(parts), _) => parts.save(optim, model, &self.place),
            (None, Some(folder)) => {
                optim.save_checkpoint(folder, model, &(self.place.steps / self.steps_per_unit))
            }
            (None, None) => Ok(()),
        }
    }

    /// Counts a step. If a signal has asked for it to be the last, it saves and says so.
    pub fn ends_after_step(
        &mut self,
        optim: &mut CompressedOptimizer,
        model: &impl Module,
    ) -> Result<bool> {
        self.place.steps += 1;
        if optim.should_stop() {
            self.save(optim, model)?;
            self.say(format!(
                "Stopping on a signal after step {}.",
                self.place.steps
            ));
        }
        Ok(optim.should_stop())
    }

    fn say(&self, line: String) {
        if self.worker.rank() == 0 {
            println!("{line}");
        }
    }
}
