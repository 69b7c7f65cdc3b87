//! The files of the features that keep state from one run to the next.

use std::collections::BTreeMap;

use burn::optim::ModuleOptimizer;
use serde::{Deserialize, Serialize};

use super::{Layout, StateWriter, Stateful};
use crate::checkpoint::file::{File, from_cbor};
use crate::checkpoint::reader::StateReader;
use crate::features::{DecayCheck, FeatureSettings, Features, FrozenBase, FrozenChecksums, Seeds};
use crate::layout::Version;
use crate::replicas::{BufferSync, Ledger};
use crate::{Error, Result};

/// A feature that is not named here starts afresh after a load.
impl Stateful for Features {
    type Loaded = Self;

    fn save(&self, writer: &mut StateWriter, layout: &Layout) -> Result<()> {
        self.base.save(writer, layout)?;
        self.buffers.save(writer, layout)?;
        self.decay.save(writer);
        self.seeds.save(writer, layout)
    }

    fn load(&self, reader: &StateReader, layout: &Layout) -> Result<Self> {
        let is_alone = layout.policy.ranks == 1;
        let mut loaded = Self::new(FeatureSettings {
            is_alone,
            ..self.settings.clone()
        });
        loaded.base = self.base.load(reader, layout)?;
        loaded.seeds = self.seeds.load(reader, layout)?;
        loaded.buffers.ledger = self.buffers.load(reader, layout)?;
        Ok(loaded)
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

    fn load(&self, reader: &StateReader, _: &Layout) -> Result<Self> {
        let own = |rank| Some(seed_of(reader.part_for(rank)));
        let stored = reader.fetch_any(own, |bytes| from_cbor::<StoredSeed>(&bytes))?;
        Ok(Self::new(self.is_on, stored.map(|stored| stored.key)))
    }
}

pub(in crate::checkpoint) fn ledger_of(rank: usize) -> String {
    format!("buffers-{rank}.cbor")
}

impl Stateful for BufferSync {
    type Loaded = Ledger;

    fn save(&self, writer: &mut StateWriter, _: &Layout) -> Result<()> {
        if let Some(rank) = writer.rank.filter(|_| self.ledger != Ledger::default()) {
            writer
                .files
                .push(File::cbor(ledger_of(rank), self.ledger.clone()));
        }
        Ok(())
    }

    fn load(&self, reader: &StateReader, _: &Layout) -> Result<Ledger> {
        let own = |rank| Some(ledger_of(reader.part_for(rank)));
        Ok(reader
            .fetch_any(own, |bytes| from_cbor(&bytes))?
            .unwrap_or_default())
    }
}

const DECAY: &str = "decay.cbor";

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredDecay {
    version: Version<1>,
    is_decoupled: BTreeMap<String, bool>,
}

impl DecayCheck {
    /// Collective. Refuses an optimizer whose weight decay is of another kind than the saved one's.
    pub(in crate::checkpoint) fn compare(
        &mut self,
        inner: &ModuleOptimizer,
        reader: &StateReader,
        layout: &Layout,
    ) -> Result<()> {
        let compare = |stored: StoredDecay| {
            self.note(inner, &layout.parameters);
            let differs =
                |(path, saved): &(String, bool)| self.kinds.get(path) == Some(&Some(!saved));
            let Some((path, saved)) = stored.is_decoupled.into_iter().find(differs) else {
                return Ok(());
            };
            let [there, here] = if saved {
                ["had", "has none"]
            } else {
                ["had no", "has"]
            };
            let reason = format!(
                "the saved one {there} decoupled weight decay on `{path}`, as in AdamW, and this one {here}; to \
                 change over, load with the old one, and then give its record to the new one through `inner_mut`"
            );
            Err(Error::setting("inner optimizer", reason))
        };
        reader.shared_cbor(DECAY, compare).map(drop)
    }

    fn save(&self, writer: &mut StateWriter) {
        let kinds = self
            .kinds
            .iter()
            .filter_map(|(path, kind)| Some((path.clone(), (*kind)?)));
        let is_decoupled: BTreeMap<_, _> = kinds.collect();
        if writer.rank.is_none() && !is_decoupled.is_empty() {
            writer.files.push(File::cbor(
                DECAY,
                StoredDecay {
                    version: Version,
                    is_decoupled,
                },
            ));
        }
    }
}
