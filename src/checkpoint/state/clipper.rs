//! The state of clipping, which all ranks share.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Layout, StateWriter, Stateful, arrays};
use crate::checkpoint::file::File;
use crate::checkpoint::reader::StateReader;
use crate::collective::{Clipper, Unit};
use crate::layout::Version;
use crate::model::Flat;
use crate::{Error, Result};

const NAME: &str = "clipping.cbor";
pub(super) const DEFERRED: &str = "deferred.cbor";

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Stored {
    version: Version<1>,
    /// The unit of all gradients together, and those of single parameters by path.
    unit: Option<Unit>,
    units: BTreeMap<String, Unit>,
    peak: f64,
}

impl Stateful for Clipper {
    type Loaded = Self;

    fn save(&self, writer: &mut StateWriter, layout: &Layout) -> Result<()> {
        if self.peak > 0.0 || !self.units.is_empty() {
            let named = |(scope, &unit): (&Option<usize>, &Unit)| {
                Some((layout.parameters.get((*scope)?)?.path.clone(), unit))
            };
            let stored = Stored {
                version: Version,
                unit: self.units.get(&None).copied(),
                units: self.units.iter().filter_map(named).collect(),
                peak: self.peak,
            };
            writer.files.push(File::cbor(NAME, stored));
        }
        // Under sharding, each owner has its part of that in its share.
        if layout.policy.is_sharded {
            return Ok(());
        }
        arrays::save(DEFERRED, [&self.deferred, &Flat::new()], writer, layout)
    }

    fn load(&self, reader: &StateReader, layout: &Layout) -> Result<Self> {
        let upload = |stored: Stored| {
            let paths = layout.parameters.iter().enumerate();
            let units =
                paths.filter_map(|(index, one)| Some((Some(index), *stored.units.get(&one.path)?)));
            let units: BTreeMap<_, _> = units.chain(stored.unit.map(|unit| (None, unit))).collect();
            if !units
                .values()
                .all(|unit| (1.0..=1e32).contains(&unit.size) && unit.fill.is_normal())
                || !stored.peak.is_finite()
            {
                return Err(Error::bytes("a unit is out of range".into()));
            }
            Ok(Self {
                units,
                peak: stored.peak,
                ..Self::default()
            })
        };
        let mut clipper = reader.shared_cbor(NAME, upload)?.unwrap_or_default();
        if layout.policy.has_mean_gradient {
            [clipper.deferred, _] = arrays::load(DEFERRED, reader, layout)?;
        }
        Ok(clipper)
    }
}
