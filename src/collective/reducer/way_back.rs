//! The second half of a sharded step, in which the owners send their stripes to all.

use std::sync::Arc;

use super::Reducer;
use crate::collective::store::SharedPlan;
use crate::collective::{Clipper, Shares, Skip, Summation};
use crate::comm::{Call, lock};
use crate::model::{Flat, Parameter};
use crate::reduce::{SumPlan, Taker};
use crate::{Error, Result, Worker};

/// What a step's first half changes beside the residuals.
pub(crate) struct Before {
    exchanges: u64,
    clipper: Clipper,
}

impl Reducer {
    pub fn set_shares(&mut self, shares: Option<Arc<Shares>>) {
        self.policy.shares = shares;
    }

    /// The way back of a sum that has been agreed on, before that sum moves any warm-up on.
    pub fn way_back(&self, sum: &Summation, parameters: &[Parameter]) -> Summation {
        sum.way_back(self.policy.slots_back(parameters, false), &self.way_back)
    }

    /// A way back with no codec, for the parameters that are `active`.
    pub fn exact_way_back(
        &self,
        parameters: &[Parameter],
        active: Vec<bool>,
        has_gpu: bool,
    ) -> Summation {
        let mut sum = self.summation(Call::Flush, parameters);
        (sum.schedule.active, sum.schedule.has_gpu) = (active, has_gpu);
        sum.way_back(
            self.policy.slots_back(parameters, true),
            &SharedPlan::default(),
        )
    }

    /// Collective. Gives every rank all owners' `stripes`, but for those that `take` has taken in its turns.
    /// Those begin once all have arrived, and the first half can then no longer be taken back.
    pub fn gather(
        &mut self,
        mut way_back: Summation,
        stripes: Flat,
        (parameters, worker): (&[Parameter], &Worker),
        take: &mut Taker,
    ) -> Result<Flat> {
        way_back.set_late_values(Ok((stripes, Flat::new())), parameters, &self.policy);
        let sum = way_back.exchange_then(worker, &mut |results| {
            lock(&self.store.plan).iter_mut().for_each(SumPlan::settle);
            take(results);
        })?;
        self.work += sum.work;
        sum.results.map_err(|skip| match skip {
            Skip::NonFinite { path, .. } => Error::parameter(
                &path,
                "has overflowed in the inner optimizer's step; lower the learning rate",
            ),
            Skip::NoSamples => unreachable!("only an agreement counts samples"),
        })
    }

    pub fn before_first_half(&self) -> Before {
        Before {
            exchanges: self.policy.exchanges,
            clipper: self.clipper.clone(),
        }
    }

    /// For a step that has failed, in either half.
    pub fn take_first_half_back(&mut self, before: Before) {
        (self.policy.exchanges, self.clipper) = (before.exchanges, before.clipper);
        lock(&self.store.plan)
            .iter_mut()
            .for_each(SumPlan::take_back);
    }
}
