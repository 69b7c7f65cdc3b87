//! Averages the saved ranks' local steps over all their heirs, so that every rank goes on from that mean.

use burn::tensor::Tensor;

use super::state::Layout;
use crate::Result;
use crate::collective::{plans_for_gpu, sum_exactly};
use crate::comm::Call;
use crate::method::{EditMark, LocalState, Tally};
use crate::model::{Flat, are_present};

/// What a sent sample weighs beside an unsent one. It counts only if no rank has any of those.
const IDLE_WEIGHT: f64 = 1e-9;

/// The mean of the saved ranks' local steps.
pub(super) struct MeanSteps {
    /// The weights that hold those steps.
    pub weights: Flat,
    pub local: LocalState,
}

/// The local steps that this rank inherits. Those of ranks that have replaced a parameter are apart,
/// since only they count if any has changed it.
pub(super) struct InheritedSteps {
    plain: StepSums,
    edited: StepSums,
}

impl InheritedSteps {
    pub fn new(parameters: usize) -> Self {
        Self {
            plain: StepSums::new(parameters),
            edited: StepSums::new(parameters),
        }
    }

    pub fn add(&mut self, weights: Flat, mut local: LocalState) {
        for (index, weights) in weights
            .into_iter()
            .enumerate()
            .filter(|(_, weights)| weights.is_some())
        {
            let (tally, is_anchored) = (local.tallies[index], local.anchors[index].is_some());
            let idle = IDLE_WEIGHT * (tally.sent_samples as f64).max(IDLE_WEIGHT);
            let weight = (tally.unshared_samples() as f64).max(idle);
            let anchor = local.anchors[index].take().or(weights.clone());
            let start = local.starts[index].take().or(anchor.clone());
            let arrays = [weights, anchor, start, local.held_back[index].take()];
            let sums = if tally.edit == EditMark::None {
                &mut self.plain
            } else {
                &mut self.edited
            };
            sums.add(
                index,
                arrays.map(|array| Some(array? * weight)),
                (weight, tally, is_anchored),
            );
        }
    }

    /// Collective.
    pub fn mean(self, layout: &Layout) -> Result<MeanSteps> {
        let Self {
            mut plain,
            mut edited,
        } = self;
        let own = Vec::from_iter(
            edited
                .totals
                .iter()
                .map(|total| total.1.edit == EditMark::Changed),
        );
        let all = layout.worker.all_gather(Call::Load, Ok(own))?;
        for (index, (weight, tally, is_anchored)) in plain.totals.into_iter().enumerate() {
            let counts = !all.iter().any(|rank| rank.get(index) == Some(&true));
            let arrays = plain
                .sums
                .each_mut()
                .map(|sums| sums[index].take().filter(|_| counts));
            edited.add(
                index,
                arrays,
                (weight * f64::from(counts), tally, is_anchored),
            );
        }
        edited.mean(layout)
    }
}

/// Local steps, each times its rank's samples.
struct StepSums {
    /// The weights, the anchors, the starts and what was held back.
    sums: [Flat; 4],
    /// For each parameter: the total weight, the total tally, and whether any rank has left the shared weights.
    totals: Vec<(f64, Tally, bool)>,
}

fn join(total: &mut (f64, Tally, bool), (weight, tally, is_anchored): (f64, Tally, bool)) {
    let steps = total.1.steps.max(tally.steps);
    total.1 += Tally { steps: 0, ..tally };
    (total.0, total.1.steps, total.2) = (total.0 + weight, steps, total.2 || is_anchored);
}

impl StepSums {
    fn new(parameters: usize) -> Self {
        Self {
            sums: std::array::from_fn(|_| vec![None; parameters]),
            totals: vec![Default::default(); parameters],
        }
    }

    fn add(&mut self, index: usize, arrays: [Option<Tensor<1>>; 4], total: (f64, Tally, bool)) {
        for (sums, new) in self.sums.iter_mut().zip(arrays) {
            sums[index] = sums[index]
                .take()
                .into_iter()
                .chain(new)
                .reduce(Tensor::add);
        }
        join(&mut self.totals[index], total);
    }

    /// Collective.
    fn mean(
        self,
        Layout {
            parameters, worker, ..
        }: &Layout,
    ) -> Result<MeanSteps> {
        let own = (
            self.totals,
            are_present(&self.sums[3]),
            plans_for_gpu(&parameters[0].device, worker),
        );
        let all = worker.all_gather(Call::Load, Ok(own))?;
        let (mut totals, mut is_held) = (
            vec![Default::default(); parameters.len()],
            vec![false; parameters.len()],
        );
        for (others, are_held, _) in &all {
            totals
                .iter_mut()
                .zip(others)
                .for_each(|(total, &other)| join(total, other));
            is_held
                .iter_mut()
                .zip(are_held)
                .for_each(|(is_held, other)| *is_held |= other);
        }
        let (is_anchored, has_gpu) = (
            Vec::from_iter(totals.iter().map(|total| total.2)),
            all.iter().any(|rank| rank.2),
        );
        let mean = |sums: Flat, active: &[bool]| {
            let share = |((sum, total), &is_active): ((Option<Tensor<1>>, &(f64, _, _)), &bool)| {
                Some(sum.filter(|_| is_active)? / total.0)
            };
            let shares = sums
                .into_iter()
                .zip(&totals)
                .zip(active)
                .map(share)
                .collect();
            sum_exactly(shares, active.to_vec(), parameters, has_gpu, worker)
        };
        let [weights, anchors, starts, held_back] = self.sums;
        let share_out = |&(_, tally, _): &(f64, Tally, bool)| Tally {
            samples: 0,
            sent_samples: 0,
            has_inherited: tally.has_inherited || tally.unshared_samples() > 0,
            ..tally
        };
        Ok(MeanSteps {
            weights: mean(weights, &is_anchored)?,
            local: LocalState {
                anchors: mean(anchors, &is_anchored)?,
                starts: mean(starts, &is_anchored)?,
                held_back: mean(held_back, &is_held)?,
                tallies: totals.iter().map(share_out).collect(),
            },
        })
    }
}
