//! One owner's share of a sharded optimizer, and a load that shares the state out anew.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use burn::module::Module;
use burn::optim::ModuleOptimizer;
use burn::tensor::Tensor;

use super::{Layout, inner};
use crate::checkpoint::Job;
use crate::checkpoint::file::{File, at};
use crate::checkpoint::reader::StateReader;
use crate::comm::Call;
use crate::compat::OptimizerState;
use crate::compat::device::download;
use crate::method::pieces::{self, Assembled, Assembly, Patchwork};
use crate::method::share_label::ShareLabel;
use crate::model::{Flat, Parameter, parameters};
use crate::ops::flat;
use crate::{BoxError, Result};

/// The number is the format's version.
const PREFIX: &str = "share1-";

fn share_of(rank: usize) -> String {
    format!("{PREFIX}{rank}.bpk")
}

pub(in crate::checkpoint) fn names_in<'a>(reader: &'a StateReader) -> Vec<&'a str> {
    let names = reader.files.keys().map(String::as_str);
    names.filter(|name| name.starts_with(PREFIX)).collect()
}

/// This rank's share, named for `rank`. With `is_behind`, the replicas have newer weights than it has.
pub(in crate::checkpoint) fn file(
    job: &Job,
    (rank, is_behind): (usize, bool),
    layout: &Layout,
    ids: HashMap<u64, u64>,
) -> Result<File> {
    let mut owned = Vec::new();
    for (index, (parameter, stripe)) in layout.parameters.iter().zip(stripes(layout)).enumerate() {
        let read = |array: &Flat| {
            array
                .get(index)
                .cloned()
                .flatten()
                .filter(|_| !is_behind)
                .map(download)
                .transpose()
        };
        if !stripe.is_empty() && parameter.tie.is_none() {
            owned.push((
                parameter.id.val(),
                stripe,
                [
                    read(&job.state.exact)?,
                    read(&job.reducer.clipper().deferred)?,
                ],
            ));
        }
    }
    let label = ShareLabel::new(&layout.parameters, &stripes(layout));
    let complete = move |state: &mut OptimizerState| {
        label.check(state).map(|_| pieces::describe(state, owned))
    };
    Ok(inner::file(
        share_of(rank),
        job.inner,
        &layout.parameters,
        ids,
        complete,
    ))
}

fn stripes(layout: &Layout) -> Vec<Range<usize>> {
    layout.policy.own_stripes(&layout.parameters)
}

/// What a rank takes over beside its optimizer.
#[derive(Default)]
pub(in crate::checkpoint) struct Arrays([BTreeMap<usize, Patchwork>; 2]);

/// Collective. `optimizer` with this rank's share of the state in the files of those `names`.
pub(in crate::checkpoint) fn load(
    optimizer: &ModuleOptimizer,
    (reader, names): (&StateReader, &[&str]),
    ids: &HashMap<u64, u64>,
    layout: &Layout,
) -> Result<(ModuleOptimizer, Arrays)> {
    let (parameters, worker, stripes) = (&layout.parameters, layout.worker, &stripes(layout));
    let (mut assembly, mut is_done) = (Assembly::new(parameters, stripes), false);
    // Most resumes have the same shares, and then no rank needs another's.
    if layout.policy.is_sharded && reader.is_of_these_ranks() && !names_in(reader).is_empty() {
        reader.fetch_own(
            |rank| Some(share_of(rank)),
            |bytes| assembly.add(inner::read(bytes, ids)?),
        )?;
        is_done = !worker
            .all_gather(Call::Load, Ok(assembly.has_other_stripes))?
            .contains(&true);
    }
    if !is_done {
        assembly = Assembly::new(parameters, stripes);
        for name in names {
            reader.fetch(name, |bytes| assembly.add(inner::read(bytes, ids)?))?;
        }
    }
    let piece = |(index, one): (usize, &Parameter)| Parameter {
        shape: assembly.shape_of(index),
        ..one.clone()
    };
    let pieces = Vec::from_iter(parameters.iter().enumerate().map(piece));
    let restore = |Assembled { state, arrays }| {
        Ok::<_, BoxError>((inner::restore(optimizer, state, &pieces)?, Arrays(arrays)))
    };
    worker.all_ok(
        Call::Load,
        assembly
            .finish()
            .and_then(restore)
            .map_err(at(&reader.home)),
    )
}

impl Arrays {
    /// This rank's share of the exact weights. Where their owner is lost, the replica's take their place.
    pub fn exact(&mut self, model: &impl Module, layout: &Layout) -> Result<Flat> {
        let (saved, stripes) = (&mut self.0[0], stripes(layout));
        let chosen = Vec::from_iter((0..stripes.len()).map(|index| saved.contains_key(&index)));
        let lay = |(index, (whole, stripe)): (usize, (Option<Tensor<1>>, Range<usize>))| {
            Some(saved.remove(&index)?.over(whole?.slice(stripe)))
        };
        Ok(parameters::read(model, &layout.parameters, &chosen)?
            .into_iter()
            .zip(stripes)
            .enumerate()
            .map(lay)
            .collect())
    }

    /// This rank's share of the deferred coding error. `whole` has what an unsharded run has saved.
    pub fn deferred(&mut self, whole: Flat, layout: &Layout) -> Flat {
        let mut whole = whole.into_iter();
        let share = |(index, stripe): (usize, Range<usize>)| {
            let saved = whole.next().flatten().filter(|_| !stripe.is_empty());
            let zeros = || {
                flat::zeros(
                    stripe.len(),
                    layout.parameters[index].precision().float(),
                    &layout.parameters[0].device,
                )
            };
            let patchwork = self.0[1]
                .remove(&index)
                .filter(|_| layout.policy.has_mean_gradient);
            patchwork
                .map(|patchwork| patchwork.over(zeros()))
                .or(saved.map(|saved| saved.slice(stripe)))
        };
        stripes(layout).into_iter().enumerate().map(share).collect()
    }
}
