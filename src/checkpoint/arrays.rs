//! A method's named arrays as files. A file has the layout of a rank's residuals, so it holds up to
//! two arrays: one as the `sender` residuals, and one as the `velocity`.

use std::collections::BTreeMap;

use crate::collective::Policy;
use crate::method::State;
use crate::model::{Flat, Parameter};
use crate::reduce::{Residual, Slot};
use crate::{Residuals, Result};

/// An array's file, and its place there. Those of the first two lines are of different methods, so they never meet.
pub(super) fn place_of(name: &str) -> (String, usize) {
    match name {
        "adam-momentum" | "outer-velocity" => ("moments.cbor".into(), 0),
        "adam-variance" => ("moments.cbor".into(), 1),
        _ => (format!("{name}.cbor"), 0),
    }
}

/// The arrays of each file that is not empty.
pub(super) fn by_file(state: &State) -> BTreeMap<String, [Flat; 2]> {
    let mut files = BTreeMap::<_, [Flat; 2]>::new();
    for (name, array) in &state.arrays {
        if array.iter().any(Option::is_some) {
            let (file, place) = place_of(name);
            files.entry(file).or_default()[place] = array.clone();
        }
    }
    files
}

pub(super) fn download(
    arrays: &[Flat; 2],
    parameters: &[Parameter],
    slots: &[Slot],
    policy: &Policy,
) -> Result<Residuals> {
    let mut stored = Residuals::new(policy, 0);
    for (index, (parameter, slot)) in parameters.iter().zip(slots).enumerate() {
        let [sender, velocity] = arrays
            .each_ref()
            .map(|array| array.get(index).cloned().flatten());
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

pub(super) fn upload(
    stored: Residuals,
    parameters: &[Parameter],
    slots: &[Slot],
    policy: &Policy,
) -> Result<[Flat; 2]> {
    let mut own = Residuals::new(policy, 0);
    own.absorb(stored, parameters, slots)?;
    let uploaded = own.upload(parameters, slots, policy)?.into_iter();
    let (first, second) = uploaded.map(|entry| (entry.sender, entry.velocity)).unzip();
    Ok([first, second])
}
