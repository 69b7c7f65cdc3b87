//! Settles what a saved run still owed its model, so that another method can go on from there.
//!
//! The methods' residuals are in different units. Unsent updates go into the weights at once, and
//! unsent gradients into the next step.

use burn::module::Module;
use burn::tensor::Tensor;

use super::mean_steps::MeanSteps;
use super::reader::StateReader;
use super::state::method::place_of;
use super::state::{Layout, arrays};
use crate::collective::{ReducerState, plans_for_gpu, sum_exactly};
use crate::comm::Call;
use crate::method::{ARRIVED, EditMark, OWED, State, VELOCITY};
use crate::model::{Flat, are_present, parameters};
use crate::{Error, Method, Result};

pub(super) fn refuse_impossible(reader: &StateReader, method: Method) -> Result<()> {
    if reader.manifest.method != Method::OneBitAdam || method == Method::OneBitAdam {
        return Ok(());
    }
    let reason = format!(
        "its method is onebit-adam, whose moments no optimizer under {method} can take; to start a new \
         run from its weights, load `model.bpk` as a Burn record"
    );
    Err(Error::checkpoint(&reader.home, reason))
}

/// Collective. The sum of all ranks' residuals, which are then empty.
fn take_unsent(reducer: &mut ReducerState, layout: &Layout) -> Result<Flat> {
    let Layout {
        parameters,
        slots,
        worker,
        ..
    } = layout;
    let residuals = reducer.residuals.iter_mut().zip(slots);
    let own: Flat = residuals
        .map(|(residual, slot)| std::mem::take(residual).into_unsent(slot, worker.rank()))
        .collect();
    let all = worker.all_gather(
        Call::Load,
        Ok((
            are_present(&own),
            plans_for_gpu(&parameters[0].device, worker),
        )),
    )?;
    let active =
        (0..own.len()).map(|index| all.iter().any(|rank| rank.0.get(index) == Some(&true)));
    sum_exactly(
        own.clone(),
        active.collect(),
        parameters,
        all.iter().any(|rank| rank.1),
        worker,
    )
}

/// Collective. The state that `fresh` names, for today's method, and what is to be added to the weights.
pub(super) fn switch(
    reader: &StateReader,
    fresh: &State,
    is_local: bool,
    reducer: &mut ReducerState,
    layout: &Layout,
) -> Result<(State, Flat)> {
    let (was_local, none) = (reader.manifest.method.is_local(), || {
        vec![None; layout.parameters.len()]
    });
    let mut unsent = if was_local || is_local {
        take_unsent(reducer, layout)?
    } else {
        none()
    };
    let mut state = State::default();
    for &(name, _) in &fresh.arrays {
        let array = match name {
            VELOCITY | OWED if was_local => saved_array(name, reader, layout)?,
            OWED => (unsent.iter_mut().zip(&layout.parameters))
                .map(|(unsent, one)| unsent.take().filter(|_| one.is_trained))
                .collect(),
            _ => none(),
        };
        state.arrays.push((name, array));
    }
    if was_local && !is_local {
        let owed = saved_array(OWED, reader, layout)?
            .into_iter()
            .zip(&layout.slots);
        for (residual, (owed, slot)) in reducer.residuals.iter_mut().zip(owed) {
            residual.sender =
                owed.filter(|_| slot.is_leader() && slot.owner(layout.worker.rank()) == 0);
        }
    }
    Ok((state, unsent))
}

fn saved_array(name: &str, reader: &StateReader, layout: &Layout) -> Result<Flat> {
    let (file, place) = place_of(name);
    Ok(std::mem::take(
        &mut arrays::load(&file, reader, layout)?[place],
    ))
}

/// Collective. The shared weights of `model` with every update so far: the `unsent` ones, a mean that
/// had arrived, and the local `steps`. None gets outer momentum.
pub(super) fn settled_weights(
    reader: &StateReader,
    model: &impl Module,
    unsent: Flat,
    mut steps: Option<MeanSteps>,
    layout: &Layout,
) -> Result<Flat> {
    let arrived = saved_array(ARRIVED, reader, layout)?;
    let is_owed = |index: usize| {
        layout.parameters[index].is_trained && (unsent[index].is_some() || arrived[index].is_some())
    };
    let resting = parameters::read(
        model,
        &layout.parameters,
        &Vec::from_iter((0..unsent.len()).map(is_owed)),
    );
    let mut all = layout.worker.all_ok(Call::Load, resting)?;
    for (index, (mut arrived, unsent)) in arrived.into_iter().zip(unsent).enumerate() {
        let mut shared = all[index].take();
        if let Some(MeanSteps { weights, local }) = &mut steps
            && let Some((own, start)) = weights[index].take().zip(local.starts[index].take())
        {
            if local.tallies[index].edit == EditMark::Changed {
                all[index] = Some(own);
                continue;
            }
            let anchor = arrived
                .take_if(|_| local.tallies[index].is_replaced)
                .or(local.anchors[index].take());
            shared = anchor.map(|anchor| anchor + (own - start));
        }
        all[index] = shared.map(|shared| {
            [arrived, unsent]
                .into_iter()
                .flatten()
                .fold(shared, Tensor::add)
        });
    }
    Ok(all)
}
