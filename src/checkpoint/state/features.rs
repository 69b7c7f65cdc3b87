//! The files of the features that keep state from one run to the next.

use serde::{Deserialize, Serialize};

use super::{Layout, StateWriter, Stateful};
use crate::Result;
use crate::checkpoint::file::{File, from_cbor};
use crate::checkpoint::reader::StateReader;
use crate::features::{Features, FrozenBase, FrozenChecksums, Seeds};
use crate::layout::Version;

/// A feature that is not named here starts afresh after a load.
impl Stateful for Features {
    type Loaded = Self;

    fn save(&self, writer: &mut StateWriter, layout: &Layout) -> Result<()> {
        self.base.save(writer, layout)?;
        self.seeds.save(writer, layout)
    }

    fn load(&self, reader: &StateReader, layout: &Layout) -> Result<Self> {
        Ok(Self {
            base: self.base.load(reader, layout)?,
            seeds: self.seeds.load(reader, layout)?,
            buffers: self.buffers.resumed(),
            ..Self::new(self.settings)
        })
    }
}

pub(in crate::checkpoint) const BASE: &str = "base.cbor";

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredBase {
    version: Version<1>,
    checksums: FrozenChecksums,
}

impl Stateful for FrozenBase {
    type Loaded = Self;

    fn save(&self, writer: &mut StateWriter, layout: &Layout) -> Result<()> {
        if let Some(checksums) = layout.left_out.clone().filter(|_| writer.rank.is_none()) {
            writer.files.push(File::cbor(
                BASE,
                StoredBase {
                    version: Version,
                    checksums,
                },
            ));
        }
        Ok(())
    }

    fn load(&self, reader: &StateReader, _: &Layout) -> Result<Self> {
        let saved = reader.shared_cbor(BASE, |stored: StoredBase| Ok(stored.checksums))?;
        let mut base = self.clone();
        // A tensor that was trained before the save must not pass for one that a new run would build.
        base.checksums = Some(saved.or(base.checksums).unwrap_or_default());
        Ok(base)
    }
}

fn seed_of(rank: usize) -> String {
    format!("seed-{rank}.cbor")
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredSeed {
    version: Version<1>,
    key: u64,
}

impl Stateful for Seeds {
    type Loaded = Self;

    fn save(&self, writer: &mut StateWriter, _: &Layout) -> Result<()> {
        if let Some((rank, key)) = writer.rank.zip(self.key) {
            writer.files.push(File::cbor(
                seed_of(rank),
                StoredSeed {
                    version: Version,
                    key,
                },
            ));
        }
        Ok(())
    }

    fn load(&self, reader: &StateReader, layout: &Layout) -> Result<Self> {
        let own = |rank| Some(seed_of(reader.part_for(rank))).filter(|name| reader.has(name));
        let mut stored = None;
        if (0..layout.worker.size()).any(|rank| own(rank).is_some()) {
            stored = reader.fetch_own(own, |bytes| from_cbor::<StoredSeed>(&bytes))?;
        }
        Ok(Self::new(self.is_on, stored.map(|stored| stored.key)))
    }
}
