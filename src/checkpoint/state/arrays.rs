//! Stores up to two tensors for each parameter, in the layout of a rank's residuals: one array as the
//! `sender` residuals, and one as the `velocity`.

use super::{Layout, StateWriter};
use crate::checkpoint::file::File;
use crate::checkpoint::reader::StateReader;
use crate::model::Flat;
use crate::reduce::Residual;
use crate::{Residuals, Result};

pub(super) fn download(arrays: [&Flat; 2], layout: &Layout) -> Result<Residuals> {
    let mut stored = Residuals::new(&layout.policy, 0);
    for (index, (parameter, slot)) in layout.parameters.iter().zip(&layout.slots).enumerate() {
        let [sender, velocity] = arrays.map(|array| array.get(index).cloned().flatten());
        stored.add(
            &parameter.path,
            slot,
            Residual {
                sender,
                velocity,
                ..Residual::default()
            },
        )?;
    }
    Ok(stored)
}

pub(super) fn upload(stored: Residuals, layout: &Layout) -> Result<[Flat; 2]> {
    let Layout {
        parameters,
        slots,
        policy,
        ..
    } = layout;
    let mut own = Residuals::new(policy, 0);
    own.absorb(stored, parameters, slots)?;
    let uploaded = own.upload(parameters, slots, policy)?.into_iter();
    let (first, second) = uploaded.map(|entry| (entry.sender, entry.velocity)).unzip();
    Ok([first, second])
}

/// Empty arrays get no file.
pub(super) fn save(
    name: &str,
    arrays: [&Flat; 2],
    writer: &mut StateWriter,
    layout: &Layout,
) -> Result<()> {
    if arrays.iter().any(|array| array.iter().any(Option::is_some)) {
        writer
            .files
            .push(File::cbor(name, download(arrays, layout)?));
    }
    Ok(())
}

/// Collective. Without that file the arrays are empty.
pub(in crate::checkpoint) fn load(
    name: &str,
    reader: &StateReader,
    layout: &Layout,
) -> Result<[Flat; 2]> {
    let loaded = reader.shared_cbor(name, |stored| upload(stored, layout))?;
    Ok(loaded.unwrap_or_else(|| [(); 2].map(|()| vec![None; layout.parameters.len()])))
}
