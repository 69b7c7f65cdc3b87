//! The 8-bit residuals of a sharded optimizer, as a checkpoint has them. In floats they would set a rank's peak memory.

use std::collections::HashMap;

use burn::tensor::DType;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::{Policy, Residuals};
use crate::backends::check_support;
use crate::codec::Payload;
use crate::layout::{BandFormat, Precision, Version};
use crate::model::Parameter;
use crate::reduce::{Packed, Residual, Slot};
use crate::{Error, Result};

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct PackedResiduals {
    version: Version<1>,
    buckets: Vec<Entry>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    paths: Vec<String>,
    dtype: Precision,
    width: u32,
    records: ByteBuf,
}

impl PackedResiduals {
    pub fn is_empty(&self) -> bool {
        self.buckets.is_empty()
    }

    pub(super) fn add(&mut self, paths: Vec<String>, packed: &Packed) -> Result<()> {
        let records = Payload::download(vec![Payload::Words(packed.records.clone())])?;
        self.buckets.push(Entry {
            paths,
            dtype: packed.format.precision,
            width: packed.format.width as u32,
            records: records[0].as_bytes().to_vec().into(),
        });
        Ok(())
    }

    pub fn unpack(
        self,
        parameters: &[Parameter],
        slots: &[Slot],
        policy: &Policy,
    ) -> Result<Residuals> {
        let mut unclaimed =
            HashMap::<_, _>::from_iter(parameters.iter().map(|one| &one.path).zip(slots));
        let mut residuals = Residuals::new(policy, 0);
        for entry in self.buckets.iter().filter(|entry| !entry.paths.is_empty()) {
            let claim = |path: &String| {
                let fits = |slot: &&Slot| slot.len() > 0 && slot.spec.precision == entry.dtype;
                let reason = "has a saved residual that does not fit this model";
                (unclaimed.remove(path).filter(fits)).ok_or_else(|| Error::parameter(path, reason))
            };
            let slots = entry.paths.iter().map(claim).collect::<Result<Vec<_>>>()?;
            let packed = entry.upload(
                slots.iter().map(|slot| slot.len()).collect(),
                &parameters[0],
            )?;
            for ((path, slot), sender) in entry.paths.iter().zip(slots).zip(packed.into_tensors()) {
                residuals.add(
                    path,
                    slot,
                    Residual {
                        sender,
                        ..Residual::default()
                    },
                )?;
            }
        }
        Ok(residuals)
    }
}

impl Entry {
    fn upload(&self, lens: Vec<usize>, Parameter { device, .. }: &Parameter) -> Result<Packed> {
        let (len, width) = (self.records.len(), self.width as usize);
        let format = BandFormat {
            width,
            bits: Packed::BITS,
            precision: self.dtype,
        };
        let refuse = |reason: &str| {
            Error::parameter(&self.paths[0], format!("has a damaged residual: {reason}"))
        };
        let bands = (1..=len)
            .contains(&width)
            .then(|| Packed::bands(format, &lens));
        let bands = bands
            .filter(|bands| 4 * format.words(bands) == len)
            .ok_or_else(|| refuse("its length is wrong"))?;
        format
            .validate(&self.records, &bands)
            .map_err(|reason| refuse(&reason))?;
        check_support(device, self.dtype, bands.values())?;
        let fill = |_, bytes: &mut [u8]| bytes.copy_from_slice(&self.records);
        let Payload::Words(records) = Payload::upload(1, len, DType::U32, device, fill) else {
            unreachable!("the type is an integer");
        };
        Ok(Packed {
            format,
            lens,
            records,
        })
    }
}
