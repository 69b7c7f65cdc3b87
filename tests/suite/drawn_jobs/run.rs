//! Runs a drawn job on threads, through the calls that users make.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use burn::optim::GradientsParams;
use burn_compress::{Checkpoints, CompressedOptimizer, Error, Result, Worker};
use serde::Deserialize;

use super::draw::{Act, Cluster, Job, Loss, ROWS, STEPS, Store};
use super::model::{ADAM_EPSILON, Model, RATE, optimizer};
use crate::cluster::{self, Death, Node};

/// What all ranks that live have at the end.
#[derive(Default)]
pub struct Outcome {
    pub weights: Vec<f32>,
    residuals: Vec<StoredResidual>,
    pub has_overlapped: bool,
    pub has_recovered: bool,
    pub has_drifted: bool,
}

/// The part of the stored format that says what a rank has not sent.
#[derive(Deserialize)]
struct StoredResidual {
    path: String,
    #[serde(with = "serde_bytes")]
    sender: Vec<u8>,
    owner_start: usize,
    #[serde(with = "serde_bytes")]
    owner: Vec<u8>,
}

impl Outcome {
    /// The weights as they would be if every residual were applied.
    pub fn with_residuals(&self, job: &Job) -> Vec<f32> {
        let factor = if job.steps_alone() { 1.0 } else { -RATE as f32 };
        let mut weights = self.weights.clone();
        for residual in self
            .residuals
            .iter()
            .filter(|one| !one.path.ends_with(" mask"))
        {
            let position: usize = residual.path.split('.').nth(1).unwrap().parse().unwrap();
            let earlier = job.shapes[..position].iter();
            let start: usize = earlier.map(|shape| shape.iter().product::<usize>()).sum();
            for (offset, bytes) in [
                (0, &residual.sender),
                (residual.owner_start, &residual.owner),
            ] {
                for (weight, bytes) in weights[start + offset..].iter_mut().zip(bytes.chunks(4)) {
                    *weight += factor * bytemuck::pod_read_unaligned::<f32>(bytes);
                }
            }
        }
        weights
    }
}

/// One rank's side of a run.
struct Rank<'a> {
    job: &'a Job,
    cluster: &'a Cluster,
    worker: Worker,
    optim: CompressedOptimizer,
    node: Arc<Node>,
    /// The weights after each act since the last recovery.
    history: BTreeMap<usize, Vec<f32>>,
}

impl Rank<'_> {
    fn act(&mut self, act: Act, model: Model) -> Result<Model> {
        let (job, optim) = (self.job, &mut self.optim);
        let step = match act {
            Act::Step(step) => step,
            Act::Flush => return Ok(optim.flush(RATE, model)?),
            Act::Shift => return Ok(model.shifted()),
            Act::Switch(codec) => {
                optim.set_compression(codec.parse()?);
                return Ok(model);
            }
        };
        let rows = job.rows(step, self.worker.rank(), self.worker.size());
        let model = model.observe(rows.clone(), self.node.id);
        let samples = job.is_uneven.then_some(rows.len());
        let gradients = match (!rows.is_empty()).then(|| model.loss(job, step, rows)) {
            None => GradientsParams::new(),
            Some(loss) if self.cluster.overlaps && job.can_overlap() => {
                optim.backward_onto(GradientsParams::new(), loss, &model, samples)?
            }
            Some(loss) => GradientsParams::from_grads(loss.backward(), &model),
        };
        Ok(match samples {
            Some(samples) => optim.step_weighted(RATE, model, gradients, samples)?,
            None => optim.step(RATE, model, gradients)?,
        })
    }

    /// Goes from act number `done` to `end`, and outlives the loss of another rank.
    fn train(&mut self, mut model: Model, mut done: usize, end: usize) -> Result<Model> {
        let loss = self.job.loss().filter(|loss| loss.rank == self.node.id);
        loop {
            self.node.arm_if(loss.is_some_and(|loss| loss.act == done));
            let result = if done < end {
                self.act(self.job.acts[done], model.clone())
            } else if loss.is_some() {
                // The job had fewer exchanges than it was to live for.
                return Ok(model);
            } else {
                // No rank may leave while another can still need it for a recovery.
                match self.worker.barrier() {
                    Ok(()) => {
                        self.history.insert(end - 1, model.weights(self.job));
                        if self.job.has_state && end == self.job.acts.len() {
                            self.check_state(&model.state());
                        }
                        return Ok(model);
                    }
                    Err(error) => Err(error),
                }
            };
            (model, done) = match result {
                Ok(model) => {
                    self.history.insert(done, model.weights(self.job));
                    (model, done + 1)
                }
                Err(Error::Comm(_)) if self.outlives_a_loss() => {
                    self.history.clear();
                    self.optim.recover(model, &done)?
                }
                Err(error) => return Err(error),
            };
        }
    }

    /// The state after the last flush.
    fn check_state(&self, state: &[f32]) {
        let (job, steps) = (self.job, STEPS as f32);
        assert_eq!(state[2], steps, "rank 0's state");
        // A lost rank takes its changes since the last merge with it.
        if job.loss().is_none() {
            assert_eq!(state[1], steps * ROWS as f32, "the sum");
        }
        if job.loss().is_none() && !job.changes_ranks() {
            assert_eq!(state[3], steps * (1 + self.node.id) as f32, "its own state");
            assert!((state[0] - steps).abs() < 1e-4, "the mean is {}", state[0]);
        }
    }

    fn outlives_a_loss(&self) -> bool {
        self.job
            .loss()
            .is_some_and(|loss| loss.rank != self.node.id)
            && self.worker.size() == self.cluster.hosts.len()
    }

    fn run(&mut self, folder: Option<&Path>, end: usize) -> Result<()> {
        let model = self
            .optim
            .broadcast(Model::new(self.job, self.worker.rank()))?;
        let Some(folder) = folder else {
            return self.train(model, 0, end).map(drop);
        };
        let store = self.job.store;
        let mut parts = Checkpoints::new(folder).with_background(store == Store::Background);
        let (model, done) = parts.load(&mut self.optim, model)?;
        let model = self.train(model, done.unwrap_or(0), end)?;
        match store {
            _ if done.is_some() => Ok(()),
            Store::Gathered => self.optim.save_checkpoint(folder, &model, &end),
            _ => (parts.save(&mut self.optim, &model, &end)).and_then(|()| parts.wait(&self.optim)),
        }
    }

    fn residuals(&self) -> Vec<StoredResidual> {
        #[derive(Deserialize)]
        struct Stored {
            parameters: Vec<StoredResidual>,
        }
        let mut bytes = Vec::new();
        ciborium::into_writer(&self.optim.residuals().unwrap(), &mut bytes).unwrap();
        ciborium::from_reader::<Stored, _>(&bytes[..])
            .unwrap()
            .parameters
    }
}

/// Runs the acts up to number `end`, and checks that the replicas are equal whenever they should be.
/// With a folder it resumes from there, or else saves there at the end.
pub fn run(job: &Job, cluster: &Cluster, folder: Option<&Path>, end: usize) -> Outcome {
    let death = |loss: Loss| Death {
        rank: loss.rank,
        after: loss.exchange,
        unreached: None,
    };
    let threads = cluster::Cluster {
        hosts: cluster.hosts.clone(),
        deaths: job.loss().map(death).into_iter().collect(),
        lacks_bulk_channel: !cluster.has_bulk_channel,
    };
    let mut config = job.config();
    if job.settings["method"] == "onebit-adam" {
        config = config.with_adam_epsilon(ADAM_EPSILON.into());
    }
    let ranks = threads.run(|worker, node| {
        worker.set_timeout(Duration::from_secs(60));
        if cluster.gpu == Some(worker.rank()) {
            worker.pose_as_gpu();
        }
        let inner = optimizer(job.inner, job.drifts.then_some(worker.rank() % 3));
        let mut rank = Rank {
            optim: config.init(inner, &worker).unwrap(),
            history: BTreeMap::new(),
            job,
            cluster,
            worker,
            node,
        };
        let result = rank.run(folder, end);
        if job.loss().is_some_and(|loss| loss.rank == rank.node.id) {
            return None;
        }
        result.unwrap();
        let has_residuals = job.loses_nothing() && end == job.acts.len();
        let residuals = has_residuals.then(|| rank.residuals());
        Some((rank.history, residuals, rank.optim.stats()))
    });
    let ranks: Vec<_> = ranks.into_iter().flatten().collect();
    let mut outcome = Outcome {
        has_recovered: ranks.len() < cluster.hosts.len(),
        ..Outcome::default()
    };
    let mut agreed = BTreeMap::new();
    for (history, residuals, stats) in ranks {
        for (act, weights) in history {
            let differs = *agreed.entry(act).or_insert_with(|| weights.clone()) != weights;
            let may_differ = (job.steps_alone() || job.drifts && !job.has("sharding"))
                && job.acts[act] != Act::Flush;
            assert!(
                may_differ || !differs,
                "the replicas differ after act {act}"
            );
            outcome.has_drifted |= differs && !job.steps_alone();
        }
        outcome.residuals.extend(residuals.into_iter().flatten());
        outcome.has_overlapped |= stats.overlapped_steps > 0;
    }
    outcome.weights = agreed.pop_last().unwrap().1;
    outcome
}
