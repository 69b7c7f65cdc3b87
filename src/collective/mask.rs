//! Keeps a codec's error out of the values that have never had a gradient on any rank.
//!
//! All ranks know which values those are. Before a sum, each tells the others of those that have
//! their first gradient, and in most steps there are none.

use std::sync::{Arc, Mutex};

use burn::tensor::{DType, Device, Tensor};
use bytes::Bytes;

use crate::comm::{Bulk, lock};
use crate::compat::device::download;
use crate::model::Flat;
use crate::ops::flat;
use crate::ops::scan::largest;
use crate::reduce::Slot;
use crate::{Error, Result};

/// For each parameter that has been compressed, 1 where it has had a gradient, and 0 elsewhere.
#[derive(Clone, Default)]
pub(crate) struct NonzeroMask(Arc<Mutex<Flat>>);

/// A parameter's index, and the lengths of its runs of other and of new values, in turn.
type FirstGradients = (usize, Vec<usize>);

impl NonzeroMask {
    pub fn get(&self) -> Flat {
        lock(&self.0).clone()
    }

    pub fn set(&self, mask: Flat) {
        *lock(&self.0) = mask;
    }

    /// A weight of exactly zero may just have been pruned, so it must show a gradient again.
    pub fn forget_zeros(&self, weights: Flat) {
        for (mask, weights) in lock(&self.0).iter_mut().zip(weights) {
            if let Some((mask, weights)) = mask.as_mut().zip(weights) {
                *mask = mask.clone().mask_fill(weights.equal_scalar(0.0), 0.0);
            }
        }
    }

    /// Collective. Adds the places at which any rank has a value. Returns the bytes sent.
    pub(super) fn widen(
        &self,
        values: &Flat,
        (slots, device, ranks): (&[Slot], &Device, usize),
        bulk: &mut Bulk,
    ) -> Result<u64> {
        let mut mask = lock(&self.0);
        mask.resize(slots.len(), None);
        for (mask, slot) in mask
            .iter_mut()
            .zip(slots)
            .filter(|(_, slot)| slot.is_lossy())
        {
            mask.get_or_insert_with(|| {
                flat::zeros(slot.len(), slot.spec.precision.float(), device)
            });
        }
        let message =
            postcard::to_allocvec(&first_gradients(values, &mask)?).expect("it is plain data");
        let sent = message.len() * (ranks - 1);
        bulk.send(vec![Bytes::from(message); ranks])?;

        let mut added: Vec<Option<Vec<f32>>> = vec![None; slots.len()];
        for (rank, message) in bulk.receive()?.iter().enumerate() {
            let misfit = || Error::bytes_from(rank, "its first gradients do not fit the model");
            let all: Vec<FirstGradients> = postcard::from_bytes(message).map_err(|_| misfit())?;
            for (index, runs) in all {
                let len = slots.get(index).ok_or_else(misfit)?.len();
                let mut rest = &mut added[index].get_or_insert_with(|| vec![0.0; len])[..];
                for (run, is_new) in runs.into_iter().zip([false, true].into_iter().cycle()) {
                    let run = rest.split_off_mut(..run).ok_or_else(misfit)?;
                    if is_new {
                        run.fill(1.0);
                    }
                }
            }
        }
        for (mask, added) in mask.iter_mut().zip(added) {
            if let Some((mask, added)) = mask.as_mut().zip(added) {
                let added = flat::upload(bytemuck::cast_slice(&added).into(), DType::F32, device);
                *mask = flat::cast(added, mask.dtype()).max_pair(mask.clone());
            }
        }
        Ok(sent as u64)
    }

    pub(super) fn apply(&self, means: &mut Flat) {
        for (mean, mask) in means.iter_mut().zip(lock(&self.0).iter()) {
            if let Some(mask) = mask {
                *mean = mean.take().map(|mean| mean * mask.clone());
            }
        }
    }
}

/// The values that are not zero, and not yet in the mask. Only a parameter that has any is read.
fn first_gradients(values: &Flat, mask: &Flat) -> Result<Vec<FirstGradients>> {
    let new = |index: usize| -> Option<Tensor<1>> {
        let (values, mask) = values.get(index)?.clone().zip(mask[index].clone())?;
        Some(values.mask_fill(mask.greater_scalar(0.0), 0.0))
    };
    let sizes: Flat = (0..mask.len())
        .map(|index| Some(new(index)?.abs().sum()))
        .collect();
    let mut all = Vec::new();
    for (index, size) in largest(&sizes)?.into_iter().enumerate() {
        if let Some(new) = size.filter(|&size| size != 0.0).and_then(|_| new(index)) {
            let is_new: Vec<bool> = download(new)?
                .iter::<f64>()
                .map(|value| value != 0.0)
                .collect();
            let runs = is_new.chunk_by(bool::eq).map(<[_]>::len);
            all.push((
                index,
                is_new[0].then_some(0).into_iter().chain(runs).collect(),
            ));
        }
    }
    Ok(all)
}
