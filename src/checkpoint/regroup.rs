//! Counts each saved rank's own work once, in a load on other ranks.
//!
//! Each saved rank has one heir. An heir folds in the buffers that it inherits, and a later merge does
//! the rest. Local steps are averaged over all heirs at once, so that every rank goes on from their mean.

use burn::module::Module;
use burn::tensor::TensorData;

use super::file::from_cbor;
use super::mean_steps::{InheritedSteps, MeanSteps};
use super::reader::StateReader;
use super::state::method::fetch_local;
use super::state::weights::{SavedTensors, model_of};
use super::state::{Layout, ledger_of};
use crate::comm::Call;
use crate::compat::device::moved;
use crate::method::LocalState;
use crate::model::Flat;
use crate::model::tensors::{for_each, with_values};
use crate::replicas::{Buffer, BufferSync, Ledger, Meaning};
use crate::{Result, StateRule};

/// Collective. Changes the buffers in `own` and the ledger of `sync`, which are those of one saved rank.
pub(super) fn regroup(
    reader: &StateReader,
    (shared, own): (&SavedTensors, &mut SavedTensors),
    sync: &mut BufferSync,
    model: &impl Module,
    layout: &Layout,
) -> Result<Option<MeanSteps>> {
    let is_folded = |one: &Buffer| {
        matches!(
            one.meaning,
            Meaning::Statistic | Meaning::Declared(StateRule::Mean | StateRule::Sum)
        )
    };
    let mut buffers = Vec::from_iter(
        sync.list(model, &[])
            .into_iter()
            .filter(is_folded)
            .map(Fold::new),
    );
    let mut steps = reader
        .has_local_steps()
        .then(|| InheritedSteps::new(layout.parameters.len()));
    for turn in reader.inheritances() {
        let tensors = reader.fetch_any(
            |rank| turn[rank].map(model_of),
            |bytes| SavedTensors::unpack(bytes, model, None),
        )?;
        let ledger = reader.fetch_any(
            |rank| turn[rank].map(ledger_of),
            |bytes| from_cbor::<Ledger>(&bytes),
        )?;
        let local = steps
            .as_ref()
            .map(|_| fetch_local(reader, |rank| turn[rank], layout))
            .transpose()?;
        let saved = |position: usize| {
            tensors
                .as_ref()
                .and_then(|own| own.tensors[position].as_ref())
                .or(shared.tensors[position].as_ref())
        };
        let mut added = Ok(());
        if turn[reader.worker.rank()].is_some() {
            let ledger = ledger.unwrap_or_default();
            buffers
                .iter_mut()
                .for_each(|fold| fold.add(saved(fold.buffer.position), &ledger));
            if let Some((steps, local)) = steps.as_mut().zip(local.flatten()) {
                added =
                    as_live(model, saved, &local, layout).map(|weights| steps.add(weights, local));
            }
        }
        reader.worker.all_ok(Call::Load, added)?;
    }
    for fold in buffers {
        fold.finish(own, &mut sync.ledger);
    }
    steps.map(|steps| steps.mean(layout)).transpose()
}

/// One buffer of the ranks that this one inherits from.
struct Fold {
    buffer: Buffer,
    /// The sum of their changes, or of their values times their samples.
    total: Vec<f64>,
    samples: u64,
}

impl Fold {
    fn new(buffer: Buffer) -> Self {
        Self {
            buffer,
            total: Vec::new(),
            samples: 0,
        }
    }

    fn is_sum(&self) -> bool {
        self.buffer.meaning == Meaning::Declared(StateRule::Sum)
    }

    fn add(&mut self, saved: Option<&TensorData>, ledger: &Ledger) {
        let Some(values) = saved.map(|saved| Vec::from_iter(saved.iter::<f64>())) else {
            return;
        };
        self.total.resize(values.len(), 0.0);
        let samples = ledger.samples.get(&self.buffer.path).copied().unwrap_or(0);
        if self.is_sum() {
            let base = ledger.bases.get(&self.buffer.path).unwrap_or(&values);
            (self.total.iter_mut().zip(&values).zip(base))
                .for_each(|((total, value), base)| *total += value - base);
        } else if samples > 0 && values.iter().all(|value| value.is_finite()) {
            (self.total.iter_mut().zip(values))
                .for_each(|(total, value)| *total += samples as f64 * value);
            self.samples = self.samples.saturating_add(samples);
        }
    }

    fn finish(mut self, own: &mut SavedTensors, ledger: &mut Ledger) {
        let (path, is_sum) = (&self.buffer.path, self.is_sum());
        let Some(tensor) = &mut own.tensors[self.buffer.position] else {
            return;
        };
        self.total.resize(tensor.num_elements(), 0.0);
        ledger.samples.insert(path.clone(), self.samples);
        let base = ledger
            .bases
            .get(path)
            .filter(|base| is_sum && base.len() == self.total.len());
        if let Some(base) = base {
            *tensor = with_values(
                tensor,
                base.iter()
                    .zip(self.total)
                    .map(|(base, change)| base + change)
                    .collect(),
            );
        } else if self.samples > 0 {
            *tensor = with_values(
                tensor,
                self.total
                    .iter()
                    .map(|total| total / self.samples as f64)
                    .collect(),
            );
        }
    }
}

/// One saved rank's weights, for the parameters that are trained or have local steps.
fn as_live<'a>(
    model: &impl Module,
    saved: impl Fn(usize) -> Option<&'a TensorData>,
    local: &LocalState,
    layout: &Layout,
) -> Result<Flat> {
    let (parameters, mut positions, mut indices) = (&layout.parameters, 0.., 0..);
    let floats = for_each(model, |_, tensor| {
        let (position, index) = (
            positions.next()?,
            tensor.is_float().then(|| indices.next())??,
        );
        let parameter: &crate::model::Parameter = &parameters[index];
        let is_wanted =
            (parameter.is_trained || local.anchors[index].is_some()) && parameter.len() > 0;
        let live = |saved: &TensorData| {
            moved(
                tensor.as_live(saved.clone(), parameter.precision())?,
                &parameters[0].device,
            )
        };
        Some(saved(position).filter(|_| is_wanted).map(live).transpose())
    });
    floats.into_iter().flatten().collect()
}
