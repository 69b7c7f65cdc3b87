//! Tensors that share their kernel launches and their messages.

use std::ops::Range;

use burn::tensor::{DType, Device, Tensor};

use super::stage::Stage;
use super::{Residual, Slot, Weighting};
use crate::layout::Columns;
use crate::ops::flat;

pub(super) struct Bucket {
    members: Vec<Member>,
    /// Stripes go to their owners, and then their sums to everyone.
    pub to_owners: Stage,
    pub to_all: Stage,
    pub dtype: DType,
    pub columns: Columns,

    /// The members' residuals, joined.
    pub residual: Residual,
}

struct Member {
    slot: usize,
    /// Where it lies in the bucket.
    values: Range<usize>,
    /// Where this rank's part of it lies in this rank's stripe.
    owned: Range<usize>,
}

impl Bucket {
    /// A bucket of the slots at `indices`, which share a codec. It takes over their residuals.
    pub fn new(
        indices: &[usize],
        slots: &[Slot],
        residuals: &mut [Residual],
        rank: usize,
        device: &Device,
    ) -> Self {
        let slots: Vec<Slot> = indices.iter().map(|&index| slots[index]).collect();
        let Slot {
            compression,
            precision,
            parts,
            ..
        } = slots[0];
        let [to_owners, to_all] =
            compression.map(|compression| Stage::new(compression.codec(precision), &slots));
        let (mut members, mut columns) = (Vec::new(), Columns::default());
        let (mut values, mut owned) = (0, 0);
        for (&index, slot) in indices.iter().zip(&slots) {
            let member = Member {
                slot: index,
                values: values..values + slot.len,
                owned: owned..owned + slot.stripe(rank).len(),
            };
            (values, owned) = (member.values.end, member.owned.end);
            members.push(member);
            columns.push_blocks(slot.len, slot.block);
        }

        let dtype = precision.float();
        let mut joined = |take: fn(&mut Residual, &Member) -> (Option<Tensor<1>>, usize)| {
            let taken = members
                .iter()
                .map(|member| take(&mut residuals[member.slot], member));
            join(taken.collect(), dtype, device)
        };
        let sender = joined(|residual, member| (residual.sender.take(), member.values.len()));
        let velocity = joined(|residual, member| (residual.velocity.take(), member.values.len()));
        // Only a lone member has several parts.
        let mut owner = match indices {
            &[only] => std::mem::take(&mut residuals[only].owner),
            _ => vec![joined(|residual, member| {
                (residual.owner.pop().flatten(), member.owned.len())
            })],
        };
        owner.resize(parts, None);
        let residual = Residual {
            sender,
            owner,
            velocity,
        };
        Self {
            members,
            to_owners,
            to_all,
            dtype,
            columns,
            residual,
        }
    }

    pub fn parts(&self) -> usize {
        self.to_owners.parts.len()
    }

    pub fn holds(&self, indices: &[usize]) -> bool {
        self.members.iter().map(|member| &member.slot).eq(indices)
    }

    /// Takes the members' tensors as one, with zeros for those that are missing.
    pub fn gather(&self, tensors: &mut [Option<Tensor<1>>], device: &Device) -> Tensor<1> {
        let take = |member: &Member| (tensors[member.slot].take(), member.values.len());
        join(self.members.iter().map(take).collect(), self.dtype, device)
            .unwrap_or_else(|| flat::zeros(self.columns.values(), self.dtype, device))
    }

    /// What to encode, and the factor to encode it with.
    pub fn weigh(&mut self, values: Tensor<1>, weighting: Weighting) -> (Tensor<1>, f64) {
        let Weighting {
            scale,
            momentum,
            decay,
        } = weighting;
        if decay > 0.0 {
            for residual in self
                .residual
                .owner
                .iter_mut()
                .chain([&mut self.residual.sender])
            {
                *residual = residual.take().map(|residual| residual * (1.0 - decay));
            }
        }
        if momentum == 0.0 {
            return (values, scale);
        }
        let velocity = match self.residual.velocity.take() {
            Some(velocity) => velocity * momentum + values * scale,
            None => values * scale,
        };
        (self.residual.velocity.insert(velocity).clone(), 1.0)
    }

    /// The reverse of `gather`.
    pub fn scatter(&self, joined: Tensor<1>, tensors: &mut [Option<Tensor<1>>]) {
        for member in &self.members {
            tensors[member.slot] = part(&joined, &member.values);
        }
    }

    /// Gives each member's slot its part of the bucket's residuals.
    pub fn split_residuals(&self, residuals: &mut [Residual]) {
        let Residual {
            sender,
            owner,
            velocity,
        } = &self.residual;
        if let [only] = self.members.as_slice() {
            residuals[only.slot] = self.residual.clone();
            return;
        }
        for member in &self.members {
            residuals[member.slot] = Residual {
                sender: sender.as_ref().and_then(|all| part(all, &member.values)),
                owner: vec![owner[0].as_ref().and_then(|all| part(all, &member.owned))],
                velocity: velocity.as_ref().and_then(|all| part(all, &member.values)),
            };
        }
    }
}

fn part(tensor: &Tensor<1>, range: &Range<usize>) -> Option<Tensor<1>> {
    match range.len() {
        0 => None,
        len if len == tensor.dims()[0] => Some(tensor.clone()),
        len => Some(tensor.clone().narrow(0, range.start, len)),
    }
}

/// Joins tensors of the given lengths, where `None` is zero.
fn join(
    parts: Vec<(Option<Tensor<1>>, usize)>,
    dtype: DType,
    device: &Device,
) -> Option<Tensor<1>> {
    if parts.iter().all(|(tensor, _)| tensor.is_none()) {
        return None;
    }
    let parts = parts.into_iter().filter(|&(_, len)| len > 0);
    let mut parts: Vec<_> = parts
        .map(|(tensor, len)| tensor.unwrap_or_else(|| flat::zeros(len, dtype, device)))
        .collect();
    match parts.len() {
        1 => parts.pop(),
        _ => Some(Tensor::cat(parts, 0)),
    }
}
