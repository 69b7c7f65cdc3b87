//! Decides which gradients can leave in the middle of a backward pass.
//!
//! Burn does not tell when a gradient is complete. So one pass finds the depth of the graph, and the
//! next which gradients stay as they first appear. A step checks that they did, and if not, it
//! starts that study again.

use std::sync::mpsc::Sender;

use burn::module::Module;
use burn::optim::GradientsParams;
use burn::tensor::Tensor;

use crate::collective::{Delivery, Reducer, Share};
use crate::comm::Description;
use crate::model::backward::{self, Sighting, Watcher};
use crate::model::{Devices, Flat, Parameter, parameters};
use crate::ops::scan::{are_equal, scan};
use crate::{Result, Worker};

/// After each lost bet in a row, twice as many passes go without one, up to two to this power.
const MOST_DOUBLINGS: u32 = 8;
const LOSSES_TO_WARN_OF: u32 = 4;

#[derive(Default)]
pub(super) struct Overlap {
    model: Description,
    /// Of the last loss.
    depth: usize,
    /// For each parameter, whether its gradient has ever changed after it appeared.
    grows: Vec<bool>,
    /// When each gradient is complete. Empty until a pass has been studied.
    arrivals: Vec<u32>,
    bet: Option<Bet>,
    losses_in_a_row: u32,
    passes_to_sit_out: u32,
}

/// What the last pass has sent.
struct Bet {
    gradients: Flat,
    share: Share,
}

/// Keeps the gradients that a pass shows it, and sends them on if it has a way to.
struct Courier {
    parameters: Vec<Parameter>,
    grows: Vec<bool>,
    sender: Option<Sender<Delivery>>,
    loss_depth: Option<usize>,
    seen: Flat,
    /// The depth at which each was seen.
    depths: Vec<usize>,
    unsent: Delivery,
    /// A delivery waits for the device, so it is for at least this many values.
    fewest_values: usize,
}

impl Watcher for Courier {
    fn at_depth(&mut self, depth: usize, new: Vec<Sighting>) {
        self.loss_depth.get_or_insert(depth);
        for (index, flat) in new.into_iter().filter(|&(index, _)| !self.grows[index]) {
            let device = &self.parameters[0].device;
            // The step meets the same error, and reports it.
            if let Ok(flat) = parameters::to_working_form(flat, &self.parameters[index], device) {
                (self.seen[index], self.depths[index]) = (Some(flat.clone()), depth);
                self.unsent.push((index, flat));
            }
        }
        let values = self.unsent.iter().map(|(_, flat)| flat.dims()[0]);
        if values.sum::<usize>() >= self.fewest_values {
            self.deliver();
        }
    }
}

impl Courier {
    fn deliver(&mut self) {
        let delivery = std::mem::take(&mut self.unsent);
        if let Some(sender) = &self.sender {
            // The step hears of a fault of the device, and of a sum that has ended.
            drop(Devices::of(&self.parameters[..1]).release());
            drop(sender.send(delivery));
        }
    }
}

impl Overlap {
    pub fn backward<M: Module>(
        &mut self,
        (loss, model, earlier): (Tensor<1>, &M, GradientsParams),
        share: Share,
        reducer: &mut Reducer,
        worker: &Worker,
    ) -> Result<GradientsParams> {
        let parameters = parameters::list(model);
        parameters::refuse_none(&parameters)?;
        self.adopt(&parameters);
        self.judge(reducer.judge_early()?);
        if worker.size() == 1 || share == Share::Samples(0) || self.passes_to_sit_out > 0 {
            self.passes_to_sit_out = self.passes_to_sit_out.saturating_sub(1);
            return Ok(backward::added(loss, model, earlier));
        }
        let is_study = self.arrivals.is_empty() && self.depth > 0;
        let sender = match self.arrivals.is_empty() {
            true => None,
            false => reducer.start_early(&parameters, share, self.arrivals.clone(), worker)?,
        };
        let depth = if is_study || sender.is_some() {
            self.depth
        } else {
            0
        };
        let courier = Courier {
            parameters: parameters.clone(),
            grows: self.grows.clone(),
            sender,
            loss_depth: None,
            seen: vec![None; parameters.len()],
            depths: vec![0; parameters.len()],
            unsent: Delivery::new(),
            fewest_values: reducer.policy.sizes.bucket.div_ceil(2),
        };
        let (gradients, mut courier) = backward::watched(loss, model, earlier, depth, courier);
        self.depth = courier.loss_depth.unwrap_or(0);

        let copy =
            |chosen: Vec<bool>| parameters::copy_gradients(model, &parameters, &gradients, &chosen);
        if is_study {
            let finals = copy(parameters::are_present(&courier.seen));
            self.study(&courier, &finals)?;
        } else if courier.sender.is_some() {
            let rest = copy(courier.seen.iter().map(Option::is_none).collect());
            for (index, flat) in rest.into_iter().enumerate() {
                courier
                    .unsent
                    .extend(flat.clone().map(|flat| (index, flat)));
                courier.seen[index] = courier.seen[index].take().or(flat);
            }
            courier.deliver();
            self.bet = Some(Bet {
                gradients: courier.seen,
                share,
            });
        }
        Ok(gradients)
    }

    /// Whether the last pass has sent what a step brings. It lets go of those gradients.
    pub fn has_sent(&mut self, gradients: &Flat, share: Share) -> Result<bool> {
        let Some(bet) = &mut self.bet else {
            return Ok(false);
        };
        let sent = std::mem::take(&mut bet.gradients);
        let fits = bet.share == share && sent.len() == gradients.len();
        Ok(fits
            && are_equal(&sent, gradients)?
                .into_iter()
                .all(|is_equal| is_equal))
    }

    fn adopt(&mut self, parameters: &[Parameter]) {
        let model = parameters::describe(parameters);
        if model != self.model {
            *self = Self {
                model,
                grows: vec![false; parameters.len()],
                ..Self::default()
            };
        }
    }

    /// A lost bet has cost a step's traffic, so the next one waits.
    fn judge(&mut self, has_won: Option<bool>) {
        self.bet = None;
        match has_won {
            None => {}
            Some(true) => self.losses_in_a_row = 0,
            Some(false) => {
                self.arrivals.clear();
                self.passes_to_sit_out = (1 << self.losses_in_a_row.min(MOST_DOUBLINGS)) - 1;
                self.losses_in_a_row += 1;
                if self.losses_in_a_row == LOSSES_TO_WARN_OF {
                    log::warn!(
                        "steps keep bringing other gradients than `backward` has sent, so they do \
                         not overlap; call it on every rank, for the last micro-batch only, and \
                         pass its result on unchanged"
                    );
                }
            }
        }
    }

    fn study(&mut self, courier: &Courier, finals: &Flat) -> Result<()> {
        let equal = are_equal(&courier.seen, finals)?;
        // A NaN differs from itself, and says nothing of the graph.
        for ((grows, is_equal), scan) in self.grows.iter_mut().zip(equal).zip(scan(finals)?) {
            *grows |= !is_equal && scan.is_some_and(|scan| scan.largest.is_finite());
        }
        let arrival = |(&depth, &grows): (&usize, &bool)| {
            self.depth.saturating_sub(if grows { 0 } else { depth }) as u32
        };
        self.arrivals = courier
            .depths
            .iter()
            .zip(&self.grows)
            .map(arrival)
            .collect();
        Ok(())
    }
}
