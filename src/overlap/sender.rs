//! Sends each gradient off at its ready point, in the middle of a backward pass.
//!
//! A ready point is a guess from an earlier pass. The step checks what was sent, and if the guess was wrong,
//! a pass is studied again.

use std::collections::HashMap;
use std::sync::mpsc::Sender;

use burn::module::Module;
use burn::optim::GradientsParams;
use burn::tensor::Tensor;

use super::ready::{self, ReadyPoint, ReadyPoints};
use crate::collective::{Contribution, Delivery, Policy, Reducer, Share};
use crate::comm::Description;
use crate::compat::for_another_thread;
use crate::model::{Flat, Parameter, parameters};
use crate::ops::flat;
use crate::ops::gradient_hook::Gradient;
use crate::ops::scan::{self, are_equal};
use crate::{Result, Worker};

/// After each unused sum in a row, twice as many passes go without one, up to two to this power.
const MOST_DOUBLINGS: u32 = 8;
const LOSSES_TO_WARN_OF: u32 = 4;
/// A gradient whose ready point has moved in this many studies waits for the end of the pass.
const MOST_MOVES: u32 = 2;

#[derive(Default)]
pub(crate) struct Overlap {
    model: Description,
    ready_points: ReadyPoints,
    /// For each parameter, how often a study has moved its ready point.
    moves: Vec<u32>,
    is_studied: bool,
    sent: Option<Sent>,
    losses_in_a_row: u32,
    passes_to_sit_out: u32,
    has_warned: bool,
}

/// What the last pass has sent.
struct Sent {
    gradients: Flat,
    largest: Vec<Option<f64>>,
    share: Share,
}

/// Picks the gradients out of a pass, and sends them to the sum.
struct GradientSender {
    parameters: Vec<Parameter>,
    /// The parameters that each ready point is for.
    ready_points: HashMap<ReadyPoint, Vec<usize>>,
    earlier: Flat,
    sender: Sender<Delivery>,
    sent: Sent,
    /// The parameters whose gradients have been taken since the last delivery.
    unsent: Vec<usize>,
    /// A delivery waits for the device, so it is for at least this many values.
    fewest_values: usize,
}

impl GradientSender {
    fn see(&mut self, ready_point: ReadyPoint, gradient: Gradient) {
        let Some(indices) = self.ready_points.remove(&ready_point) else {
            return;
        };
        let gradient = gradient.into_flat();
        for index in indices {
            // The step meets the same error, and reports it.
            if let Ok(flat) = self.complete(index, gradient.clone()) {
                self.take(index, flat);
            }
        }
        let values = self
            .unsent
            .iter()
            .map(|&index| self.parameters[index].len());
        if values.sum::<usize>() >= self.fewest_values {
            self.deliver();
        }
    }

    /// The gradient in working form, with the earlier gradient added in the parameter's own type.
    fn complete(&mut self, index: usize, new: Tensor<1>) -> Result<Tensor<1>> {
        let (parameter, device) = (&self.parameters[index], &self.parameters[0].device);
        let new = parameters::to_working_form(new, parameter, device)?;
        let Some(earlier) = self.earlier[index].take() else {
            return Ok(new);
        };
        let [earlier, new] = [earlier, new].map(|one| flat::cast(one, parameter.dtype));
        parameters::to_working_form(earlier + new, parameter, device)
    }

    fn take(&mut self, index: usize, flat: Tensor<1>) {
        self.sent.gradients[index] = Some(flat);
        self.unsent.push(index);
    }

    /// The scan waits for the device, after which the gradients can go to another thread.
    fn deliver(&mut self) {
        let Sent {
            gradients, largest, ..
        } = &mut self.sent;
        let mut scans = scan::largest(self.unsent.iter().map(|&index| &gradients[index]))
            .unwrap_or_default()
            .into_iter();
        for index in self.unsent.drain(..) {
            // The step hears of a fault of the device, and of a sum that has ended.
            let Some((flat, size)) = gradients[index].take().zip(scans.next().flatten()) else {
                continue;
            };
            drop((self.sender).send((index, for_another_thread(flat.clone()), size)));
            (gradients[index], largest[index]) = (Some(flat), Some(size));
        }
    }
}

impl Overlap {
    /// `obstacle` says why the settings rule out any overlap, if they do.
    pub fn backward<M: Module>(
        &mut self,
        (loss, model, earlier): (Tensor<1>, &M, GradientsParams),
        share: Share,
        obstacle: impl FnOnce(&Policy, &[Parameter]) -> Result<Option<String>>,
        reducer: &mut Reducer,
        worker: &Worker,
    ) -> Result<GradientsParams> {
        let parameters = parameters::list(model);
        parameters::refuse_none(&parameters)?;
        let obstacle = obstacle(reducer.policy(), &parameters)?.or_else(|| {
            (!worker.has_bulk_channel()).then(|| "the transport has no bulk channel".into())
        });
        if let Some(obstacle) = obstacle
            .as_ref()
            .filter(|_| worker.size() > 1 && !self.has_warned)
        {
            log::warn!("`backward` sends nothing early, and training is the same: {obstacle}");
            self.has_warned = true;
        }
        self.adopt(&parameters);
        self.note_verdict(reducer.speculation().take_verdict()?);
        let takes_part = obstacle.is_none()
            && worker.size() > 1
            && share != Share::Samples(0)
            && self.passes_to_sit_out == 0;
        self.passes_to_sit_out = self.passes_to_sit_out.saturating_sub(1);
        if takes_part && !self.is_studied {
            let (new, ready_points) = ready::studied(loss, model, &parameters);
            self.learn(ready_points);
            return Ok(ready::added(earlier, new, model));
        }
        let ready_points = (0..parameters.len()).map(|index| self.ready_point_of(index));
        let arrivals = ready_points
            .map(|ready_point| ready_point.map_or(u32::MAX, |&(place, _)| place))
            .collect();
        let started = takes_part.then(|| reducer.speculate(&parameters, share, arrivals, worker));
        let Some(sender) = started.transpose()?.flatten() else {
            let new = GradientsParams::from_grads(loss.backward(), model);
            return Ok(ready::added(earlier, new, model));
        };

        let copy = |gradients: &_, chosen: Vec<bool>| {
            parameters::copy_gradients(model, &parameters, gradients, &chosen)
        };
        let gradient_sender = GradientSender {
            parameters: parameters.clone(),
            ready_points: self.parameters_by_ready_point(),
            earlier: copy(&earlier, vec![true; parameters.len()]),
            sender,
            sent: Sent {
                gradients: vec![None; parameters.len()],
                largest: vec![None; parameters.len()],
                share,
            },
            unsent: Vec::new(),
            fewest_values: reducer.policy().sizes.bucket.div_ceil(2),
        };
        let (new, mut gradient_sender) =
            ready::watched(loss, model, gradient_sender, GradientSender::see);
        let all = ready::added(earlier, new, model);
        let rest = copy(
            &all,
            gradient_sender
                .sent
                .gradients
                .iter()
                .map(Option::is_none)
                .collect(),
        );
        for (index, flat) in rest
            .into_iter()
            .enumerate()
            .filter_map(|(index, flat)| Some((index, flat?)))
        {
            gradient_sender.take(index, flat);
        }
        gradient_sender.deliver();
        self.sent = Some(gradient_sender.sent);
        Ok(all)
    }

    fn ready_point_of(&self, index: usize) -> Option<&(u32, ReadyPoint)> {
        self.ready_points[index]
            .as_ref()
            .filter(|_| self.moves[index] < MOST_MOVES)
    }

    fn parameters_by_ready_point(&self) -> HashMap<ReadyPoint, Vec<usize>> {
        let mut all = HashMap::<_, Vec<_>>::new();
        for index in 0..self.ready_points.len() {
            if let Some((_, ready_point)) = self.ready_point_of(index) {
                all.entry(ready_point.clone()).or_default().push(index);
            }
        }
        all
    }

    /// This rank's side of a step on `gradients`. Those that the last pass has sent need no second scan.
    pub fn contribution(
        &mut self,
        gradients: Flat,
        share: Share,
        reducer: &mut Reducer,
    ) -> Result<Contribution> {
        let fits = |sent: &Sent| sent.share == share && sent.gradients.len() == gradients.len();
        if let Some(sent) = self.sent.take().filter(fits)
            && are_equal(&sent.gradients, &gradients)?
            && reducer.speculation().is_joined()
        {
            return Ok(Contribution::sent_early(gradients, sent.largest, share));
        }
        Contribution::scanned(gradients, share)
    }

    fn adopt(&mut self, parameters: &[Parameter]) {
        let model = parameters::describe(parameters);
        if model != self.model {
            *self = Self {
                model,
                ready_points: vec![None; parameters.len()],
                moves: vec![0; parameters.len()],
                ..Self::default()
            };
        }
    }

    /// An unused sum has cost a step's traffic, so the next one waits.
    fn note_verdict(&mut self, was_used: Option<bool>) {
        self.sent = None;
        match was_used {
            None => {}
            Some(true) => self.losses_in_a_row = 0,
            Some(false) => {
                self.is_studied = false;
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

    fn learn(&mut self, ready_points: ReadyPoints) {
        for ((old, new), moves) in self
            .ready_points
            .iter()
            .zip(&ready_points)
            .zip(&mut self.moves)
        {
            *moves += u32::from(matches!((old, new), (Some(old), Some(new)) if old.1 != new.1));
        }
        (self.ready_points, self.is_studied) = (ready_points, true);
    }
}
