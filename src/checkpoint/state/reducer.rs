//! Each rank's residuals, and the low-rank factors and the mask that all ranks share.

use super::clipper::DEFERRED;
use super::factors::{self, Factors};
use super::{Layout, StateWriter, Stateful, arrays, method};
use crate::checkpoint::file::{File, at, from_cbor};
use crate::checkpoint::reader::StateReader;
use crate::collective::{Counts, PackedResiduals, Reducer, ReducerState};
use crate::comm::Call;
use crate::method::delayed::DELAYED;
use crate::reduce::Residual;
use crate::{BoxError, Residuals, Result};

const MASK: &str = "live.cbor";

fn residuals_of(rank: usize) -> String {
    format!("residuals-{rank}.cbor")
}

fn packed_of(rank: usize) -> String {
    format!("packed-{rank}.cbor")
}

impl Stateful for Reducer {
    type Loaded = ReducerState;

    fn save(&self, writer: &mut StateWriter, layout: &Layout) -> Result<()> {
        if let Some(rank) = writer.rank {
            let (floats, packed) = self
                .store()
                .download_as_stored(self.policy(), layout.worker)?;
            writer.files.push(File::cbor(residuals_of(rank), floats));
            if !packed.is_empty() {
                writer.files.push(File::cbor(packed_of(rank), packed));
            }
            return Ok(());
        }
        let stored = Factors::download(self.store().factors(layout.worker)?, &layout.parameters)?;
        writer
            .files
            .extend(stored.map(|stored| File::cbor(factors::NAME, stored)));
        self.clipper().save(writer, layout)?;
        let mask = self.mask().map(|mask| mask.get()).unwrap_or_default();
        arrays::save(MASK, [&mask, &Vec::new()], writer, layout)
    }

    fn load(&self, reader: &StateReader, layout: &Layout) -> Result<ReducerState> {
        let [mask, _] = match self.mask() {
            Some(_) => arrays::load(MASK, reader, layout)?,
            None => Default::default(),
        };
        let mut residuals = load_residuals(reader, layout)?;
        let upload = |stored: Factors| stored.upload(&layout.parameters, &layout.slots);
        let factors = reader
            .shared_cbor(factors::NAME, upload)?
            .unwrap_or_default();
        for (residual, factor) in residuals.iter_mut().zip(factors) {
            residual.factor = factor;
        }
        let manifest = &reader.manifest;
        Ok(ReducerState {
            counts: Counts {
                steps: manifest.steps,
                skipped_steps: manifest.skipped_steps,
                non_finite_run: manifest.non_finite_run,
            },
            exchanges: layout.policy.exchanges,
            chosen: layout.policy.chosen,
            shares: layout.policy.shares.clone(),
            residuals,
            mask,
            clipper: self.clipper().load(reader, layout)?,
        })
    }
}

/// The saved ranks' residuals go round today's ranks, which keeps their sum.
fn load_residuals(reader: &StateReader, layout: &Layout) -> Result<Vec<Residual>> {
    let Layout {
        parameters,
        slots,
        policy,
        worker,
        ..
    } = layout;
    let mut own = Residuals::new(policy, 0);
    let mut absorb = |bytes: Vec<u8>| {
        let saved = from_cbor(&bytes)?;
        drop(bytes);
        own.absorb(saved, parameters, slots)
            .map_err(|error| error.to_string())
    };
    for turn in reader.inheritances() {
        reader.fetch_own(|rank| turn[rank].map(residuals_of), &mut absorb)?;
    }
    // A mean that has no place under today's settings goes out with the next step, as a residual.
    let (delayed, _) = method::place_of(DELAYED);
    for (name, has_place) in [
        (&*delayed, layout.has_delay),
        (DEFERRED, policy.has_mean_gradient),
    ] {
        reader.fetch_any(
            |rank| (rank == 0 && !has_place).then(|| name.into()),
            &mut absorb,
        )?;
    }
    for turn in reader.inheritances() {
        let absorb = |bytes: Vec<u8>| {
            let saved = from_cbor::<PackedResiduals>(&bytes)?.unpack(parameters, slots, policy)?;
            Ok::<_, BoxError>(own.absorb(saved, parameters, slots)?)
        };
        reader.fetch_any(|rank| turn[rank].map(packed_of), absorb)?;
    }
    let uploaded = own
        .upload(parameters, slots, policy)
        .map_err(at(&reader.home));
    worker.all_ok(Call::Load, uploaded)
}
