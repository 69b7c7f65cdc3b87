//! The file of the low-rank factors that the next step starts from. They are the same on all ranks.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::compat::device::{confirm, download};
use crate::layout::Version;
use crate::model::{Flat, Parameter};
use crate::ops::flat;
use crate::reduce::Slot;
use crate::{Error, Result};

pub(super) const NAME: &str = "factors.cbor";

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Factors {
    version: Version<1>,
    /// By the parameter's path, as little-endian floats of the type of its residual.
    right: BTreeMap<String, ByteBuf>,
}

impl Factors {
    /// `None` if there is no factor.
    pub fn download(factors: Flat, parameters: &[Parameter]) -> Result<Option<Self>> {
        let mut stored = Self::default();
        for (factor, parameter) in factors.into_iter().zip(parameters) {
            if let Some(factor) = factor {
                let bytes = ByteBuf::from(download(factor)?.as_bytes());
                stored.right.insert(parameter.path.clone(), bytes);
            }
        }
        Ok(Some(stored).filter(|stored| !stored.right.is_empty()))
    }

    /// Under another compression or rank a factor is of no use, and holds nothing that is unsent.
    pub fn upload(mut self, parameters: &[Parameter], slots: &[Slot]) -> Result<Flat> {
        let mut factors = vec![None; parameters.len()];
        for ((factor, parameter), slot) in factors.iter_mut().zip(parameters).zip(slots) {
            let precision = slot.spec.precision;
            let wanted = slot
                .low_rank()
                .map(|format| format.right_len() * precision.bytes());
            let saved = self.right.remove(&parameter.path);
            let Some(bytes) = saved.filter(|bytes| Some(bytes.len()) == wanted) else {
                continue;
            };
            if !precision.are_finite(&bytes) {
                return Err(Error::parameter(
                    &parameter.path,
                    "has a factor that is not finite",
                ));
            }
            let uploaded = flat::upload(bytes.into_vec(), precision.float(), &parameters[0].device);
            confirm(factor.insert(uploaded).clone())?;
        }
        Ok(factors)
    }
}
