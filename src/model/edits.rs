//! Finds the weights that the user has loaded, rescaled or pruned since the last call gave them out.

use burn::module::{Module, ModuleVisitor, Param};
use burn::tensor::Tensor;

use super::walk::address_of;
use super::{Flat, Parameter, parameters};
use crate::Result;
use crate::comm::Description;
use crate::compat::device::moved;
use crate::layout::Precision;
use crate::ops::{flat, scan};

/// A parameter that has another `Param` than it had. Its values may be the same.
pub(crate) struct Edit {
    pub index: usize,
    pub before: Tensor<1>,
    after: Tensor<1>,
    pub has_changed: bool,
    pub is_large: bool,
}

/// An edit of this share of a tensor's norm is a load or a pruning. A smaller one may be a clamp in every step.
const LARGE: f64 = 1.0 / 16.0;

impl Edit {
    /// Makes this edit to `exact`, which has the weights from `start` on that the edited ones were near.
    ///
    /// Loaded weights are at least as far from the old ones as `exact` was, and replace it. A far smaller edit,
    /// such as a rescaling in every step, moves `exact` along, or the gap between the two would be lost each time.
    pub fn apply_to(&self, exact: Tensor<1>, start: usize) -> Tensor<1> {
        let len = exact.dims()[0];
        let [before, after] =
            [&self.before, &self.after].map(|whole| whole.clone().narrow(0, start, len));
        let (change, gap) = (
            after.clone() - before.clone(),
            exact.clone() - before.clone(),
        );
        let (is_same, is_zero) = (after.clone().equal(before), after.clone().equal_scalar(0.0));
        let is_left_out = is_same.clone().bool_or(is_zero.clone());
        let size = |values: Tensor<1>| values.mask_fill(is_left_out.clone(), 0.0).abs().sum();
        let is_slight = (size(change) * 2.0).lower(size(gap.clone())).expand([len]);
        let moved = after.clone() + gap;
        after
            .mask_where(is_slight.bool_and(is_zero.bool_not()), moved)
            .mask_where(is_same, exact)
    }

    /// Takes out of an update that is still to come what was meant for the old weights. Those are all
    /// that a large edit has changed, and else those that were just pruned.
    pub fn spare(&self, update: &mut Option<Tensor<1>>) {
        *update = update.take().map(|update| {
            let mut is_stale = self.after.clone().not_equal(self.before.clone());
            if !self.is_large {
                is_stale = is_stale.bool_and(self.after.clone().equal_scalar(0.0));
            }
            update.mask_fill(is_stale, 0.0)
        });
    }
}

/// The address of a `Param`, and a way to read it. That holds a clone, which keeps others from the address.
type Kept = (usize, Box<dyn FnOnce(Precision) -> Tensor<1> + Send>);

#[derive(Default)]
pub(crate) struct EditWatch {
    model: Description,
    kept: Vec<Option<Kept>>,
    /// The parameters for which a load has brought residuals or updates, before any step has moved them.
    pub loaded: Vec<bool>,
}

fn keep(model: &impl Module, chosen: &[bool]) -> Vec<Option<Kept>> {
    struct Keeper<'a>(&'a [bool], Vec<Option<Kept>>);
    impl ModuleVisitor for Keeper<'_> {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            let kept = (self.0.get(self.1.len()) == Some(&true)).then(|| {
                let (address, param) = (address_of(param), param.clone());
                (
                    address,
                    Box::new(move |precision| flat::flatten(param.val(), precision)) as _,
                )
            });
            self.1.push(kept);
        }
    }
    let mut keeper = Keeper(chosen, Vec::new());
    model.visit(&mut keeper);
    keeper.1
}

impl EditWatch {
    /// Remembers the chosen parameters of a model that goes back to the user. It copies nothing.
    pub fn remember(&mut self, model: &impl Module, parameters: &[Parameter], chosen: &[bool]) {
        (self.model, self.kept) = (parameters::describe(parameters), keep(model, chosen));
    }

    /// The edits of a model that comes from the user. The old weights are let go.
    pub fn take(&mut self, model: &impl Module, parameters: &[Parameter]) -> Result<Vec<Edit>> {
        if self.kept.is_empty() || self.model != parameters::describe(parameters) {
            return Ok(Vec::new());
        }
        let kept = std::mem::take(&mut self.kept);
        let now = keep(model, &Vec::from_iter(kept.iter().map(Option::is_some)));
        let mut edits = Vec::new();
        for (index, both) in kept.into_iter().zip(now).enumerate() {
            if let (Some((was_at, before)), Some((is_at, after))) = both
                && was_at != is_at
            {
                let (precision, device) = (parameters[index].precision(), &parameters[0].device);
                let [before, after] = [before, after].map(|read| moved(read(precision), device));
                edits.push(Edit {
                    index,
                    before: before?,
                    after: after?,
                    has_changed: false,
                    is_large: false,
                });
            }
        }
        measure(&mut edits).map(|()| edits)
    }
}

fn measure(edits: &mut [Edit]) -> Result<()> {
    let both = |edit: &Edit| (Some(edit.before.clone()), Some(edit.after.clone()));
    let (before, after): (Flat, Flat) = edits.iter().map(both).unzip();
    let (gaps, mut sizes) = (scan::gaps(&before, &after)?, Flat::new());
    for (edit, gap) in edits.iter_mut().zip(&gaps) {
        edit.has_changed = *gap != 0.0;
        sizes.push(edit.has_changed.then(|| edit.before.clone().abs().sum()));
    }
    for ((edit, gap), size) in edits.iter_mut().zip(gaps).zip(scan::largest(&sizes)?) {
        edit.is_large = size.is_some_and(|size| !gap.is_finite() || gap > LARGE * size);
    }
    Ok(())
}
