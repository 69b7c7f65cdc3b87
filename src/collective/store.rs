//! Holds one rank's residuals, and knows which model they belong to.

use std::sync::{Arc, Mutex, MutexGuard};

use burn::tensor::Device;

use super::{PackedResiduals, Policy, Residuals};
use crate::comm::{Description, lock};
use crate::model::{Flat, Parameter, parameters};
use crate::ops::scan::total_norm;
use crate::reduce::{Residual, SumPlan};
use crate::{Error, Result, Worker};

/// The residuals, if there are any. A sum holds the lock, so a panic in it shows as poison.
pub(super) type SharedPlan = Arc<Mutex<Option<SumPlan>>>;

#[derive(Default)]
pub(crate) struct ResidualStore {
    pub(super) plan: SharedPlan,
    /// While no model is bound, the store accepts any.
    model: Option<BoundModel>,
}

struct BoundModel {
    description: Description,
    paths: Vec<String>,
    device: Device,
}

impl ResidualStore {
    /// Takes one residual for each parameter.
    pub(super) fn new(residuals: Vec<Residual>, parameters: &[Parameter], policy: &Policy) -> Self {
        let mut store = Self::default();
        if let Some(first) = parameters.first() {
            let (slots, device) = (policy.slots(parameters), first.device.clone());
            let plan = SumPlan::new(slots, residuals, policy.sizes.bucket, policy.rank, device);
            *lock(&store.plan) = Some(plan);
            store.bind(parameters);
        }
        store
    }

    pub(super) fn is_bound(&self) -> bool {
        self.model.is_some()
    }

    /// Refuses other models from now on, which a residual or a late mean would not fit.
    pub(super) fn bind(&mut self, parameters: &[Parameter]) {
        self.model.get_or_insert_with(|| BoundModel {
            description: parameters::describe(parameters),
            paths: parameters.iter().map(|one| one.path.clone()).collect(),
            device: parameters[0].device.clone(),
        });
    }

    /// Describes the parameters, or refuses them if these residuals cannot serve them.
    pub fn check(&self, parameters: &[Parameter]) -> Result<Description> {
        parameters::refuse_none(parameters)?;
        if self.plan.is_poisoned() {
            return Err(Error::ResidualsDamaged);
        }
        let model = parameters::describe(parameters);
        let change = match &self.model {
            Some(own) if own.description != model => model.difference(&own.description),
            Some(own) if own.device != parameters[0].device => {
                format!("it has moved to {:?}", parameters[0].device)
            }
            _ => return Ok(model),
        };
        let reason = format!(
            "it is not the one that the residuals belong to, as {change}; use one optimizer or \
             `AllReduce` for each, carry them over with `residuals` and `load_residuals`, or call \
             `reset_residuals`"
        );
        Err(Error::setting("model or tensor list", reason))
    }

    /// Waits for any sum in the background, which has the residuals meanwhile.
    pub(super) fn idle(&self, worker: &Worker) -> Result<MutexGuard<'_, Option<SumPlan>>> {
        worker.wait_idle();
        self.plan.lock().map_err(|_| Error::ResidualsDamaged)
    }

    pub fn download(&self, mask: &Flat, policy: &Policy, worker: &Worker) -> Result<Residuals> {
        let mut saved = Residuals::new(policy, policy.exchanges);
        if let (Some(plan), Some(model)) = (&*self.idle(worker)?, &self.model) {
            for ((path, slot), residual) in
                model.paths.iter().zip(plan.slots()).zip(plan.residuals())
            {
                saved.add(path, slot, residual)?;
            }
            for ((path, slot), mask) in model.paths.iter().zip(plan.slots()).zip(mask) {
                saved.add_mask(path, slot, mask.clone())?;
            }
        }
        Ok(saved)
    }

    /// Like [`download`](Self::download) with no mask, but residuals in 8 bits stay so.
    pub fn download_as_stored(
        &self,
        policy: &Policy,
        worker: &Worker,
    ) -> Result<(Residuals, PackedResiduals)> {
        let (mut floats, mut packed) = (
            Residuals::new(policy, policy.exchanges),
            PackedResiduals::default(),
        );
        if let Some((plan, BoundModel { paths, .. })) =
            self.idle(worker)?.as_ref().zip(self.model.as_ref())
        {
            for (index, residual) in plan.other_residuals().into_iter().enumerate() {
                floats.add(&paths[index], &plan.slots()[index], residual)?;
            }
            for (members, records) in plan.packed() {
                packed.add(
                    members.iter().map(|&index| paths[index].clone()).collect(),
                    records,
                )?;
            }
        }
        Ok((floats, packed))
    }

    /// This rank's residuals, with no owner's part, as they are once all ranks count so many `exchanges`.
    /// It is empty if those are not known.
    pub fn as_after(
        &self,
        exchanges: u64,
        policy: &Policy,
        worker: &Worker,
    ) -> Result<Vec<Residual>> {
        let plan = self.idle(worker)?;
        let Some(plan) = plan.as_ref() else {
            return Ok(Vec::new());
        };
        let residuals = match exchanges.checked_sub(policy.exchanges) {
            Some(0) => plan.residuals(),
            Some(1) => plan.in_doubt.clone().unwrap_or_default(),
            _ => Vec::new(),
        };
        let whole = |(residual, slot): (Residual, _)| Residual {
            velocity: residual.velocity.clone(),
            sender: residual.into_unsent(slot, policy.rank),
            ..Residual::default()
        };
        Ok(residuals.into_iter().zip(plan.slots()).map(whole).collect())
    }

    /// For each parameter, the low-rank factor that its next sum starts from.
    pub fn factors(&self, worker: &Worker) -> Result<Flat> {
        Ok(self
            .idle(worker)?
            .as_ref()
            .map(SumPlan::factors)
            .unwrap_or_default())
    }

    /// The L2 norm of all residuals together.
    pub fn norm(&self, worker: &Worker) -> Result<f64> {
        let plan = self.idle(worker)?;
        let unsent = plan.iter().flat_map(SumPlan::unsent).map(Some);
        total_norm(&unsent.collect::<Flat>())
    }
}
