//! A method's named arrays, and what one rank has done since its last exchanges.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Layout, StateWriter, Stateful, arrays};
use crate::checkpoint::file::{File, from_cbor};
use crate::checkpoint::reader::StateReader;
use crate::layout::Version;
use crate::method::{LocalState, State, Tally};
use crate::model::{Flat, Parameter};
use crate::{BoxError, Error, Residuals, Result};

/// Far more than a few rounds can have.
const MAX_STEPS: u64 = 1 << 40;

/// An array's file, and its place there. Two arrays can share a place if no method has both.
pub(in crate::checkpoint) fn place_of(name: &str) -> (String, usize) {
    match name {
        "adam-momentum" | "outer-velocity" => ("moments.cbor".into(), 0),
        "adam-variance" => ("moments.cbor".into(), 1),
        _ => (format!("{name}.cbor"), 0),
    }
}

fn local_state_of(rank: usize) -> String {
    format!("drift-{rank}.cbor")
}

impl Stateful for State {
    type Loaded = Self;

    fn save(&self, writer: &mut StateWriter, layout: &Layout) -> Result<()> {
        let Some(rank) = writer.rank else {
            let (none, mut files) = (Flat::new(), BTreeMap::new());
            for (name, array) in &self.arrays {
                let (file, place) = place_of(name);
                files.entry(file).or_insert([&none; 2])[place] = array;
            }
            return files
                .into_iter()
                .try_for_each(|(file, both)| arrays::save(&file, both, writer, layout));
        };
        if let Some(local) = &self.local {
            writer.files.push(File::cbor(
                local_state_of(rank),
                StoredLocalState::download(local, layout)?,
            ));
        }
        Ok(())
    }

    fn load(&self, reader: &StateReader, layout: &Layout) -> Result<Self> {
        let (mut files, age) = (BTreeMap::new(), reader.manifest.moments_age);
        let mut state = Self {
            age,
            ..Self::default()
        };
        for &(name, _) in &self.arrays {
            let (file, place) = place_of(name);
            if !files.contains_key(&file) {
                files.insert(file.clone(), arrays::load(&file, reader, layout)?);
            }
            state.arrays.push((name, files[&file][place].clone()));
        }
        if reader.has_local_steps() && reader.is_of_these_ranks() {
            state.local = fetch_local(reader, Some, layout)?;
        }
        Ok(state)
    }
}

/// Collective. Each rank gets the local state of the saved rank that `saved` gives it, if any.
pub(in crate::checkpoint) fn fetch_local(
    reader: &StateReader,
    saved: impl Fn(usize) -> Option<usize>,
    layout: &Layout,
) -> Result<Option<LocalState>> {
    let upload =
        |bytes: Vec<u8>| Ok::<_, BoxError>(from_cbor::<StoredLocalState>(&bytes)?.upload(layout)?);
    reader.fetch_own(|rank| saved(rank).map(local_state_of), upload)
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredLocalState {
    version: Version<3>,
    /// By the parameter's path.
    tallies: BTreeMap<String, Tally>,
    /// The anchors and the starts.
    weights: Residuals,
    held_back: Residuals,
}

impl StoredLocalState {
    fn download(local: &LocalState, layout: &Layout) -> Result<Self> {
        let paths = layout
            .parameters
            .iter()
            .map(|parameter| parameter.path.clone());
        Ok(Self {
            version: Version,
            tallies: paths.zip(local.tallies.iter().copied()).collect(),
            weights: arrays::download([&local.anchors, &local.starts], layout)?,
            held_back: arrays::download([&local.held_back, &Flat::new()], layout)?,
        })
    }

    fn upload(self, layout: &Layout) -> Result<LocalState> {
        let tally = |Parameter { path, .. }: &Parameter| match self.tallies.get(path) {
            Some(&tally) if tally.steps <= MAX_STEPS => Ok(tally),
            _ => Err(Error::parameter(path, "has no sound count of local steps")),
        };
        let tallies = layout.parameters.iter().map(tally).collect::<Result<_>>()?;
        let [anchors, starts] = arrays::upload(self.weights, layout)?;
        let [held_back, _] = arrays::upload(self.held_back, layout)?;
        Ok(LocalState {
            anchors,
            starts,
            held_back,
            tallies,
        })
    }
}
