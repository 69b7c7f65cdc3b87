//! Tensors that share their kernel launches and their messages.

use std::ops::Range;

use burn::tensor::{DType, Device, Tensor};

use super::stage::Stage;
use super::{Residual, Slot};
use crate::layout::Columns;

pub(super) struct Bucket {
    members: Vec<Member>,
    /// Stripes go to their owners, and then their sums to everyone.
    pub to_owners: Stage,
    pub to_all: Stage,
    pub dtype: DType,
    pub columns: Columns,

    /// The members' residuals, joined.
    pub residual: Residual,
    /// Last step's sum of this rank's stripe, to be overwritten.
    pub sum: Option<Tensor<1>>,
    /// Last step's joined gradients, to be overwritten. A lone member needs none.
    staging: Option<Tensor<1>>,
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
        (rank, ranks): (usize, usize),
        device: &Device,
    ) -> Self {
        let Slot {
            compression,
            precision,
            ..
        } = slots[indices[0]];
        let [to_owners, to_all] = compression.map(|compression| {
            let members = indices.iter().map(|&index| &slots[index]);
            Stage::new(compression.codec(precision), members, ranks)
        });
        let mut bucket = Self {
            members: Vec::new(),
            to_owners,
            to_all,
            dtype: precision.float(),
            columns: Columns::default(),

            residual: Residual::default(),
            sum: None,
            staging: None,
        };
        let (mut values, mut owned) = (0, 0);
        for &index in indices {
            let slot = &slots[index];
            let member = Member {
                slot: index,
                values: values..values + slot.len,
                owned: owned..owned + slot.stripe(rank).len(),
            };
            (values, owned) = (member.values.end, member.owned.end);
            bucket.members.push(member);
            bucket.columns.push_blocks(slot.len, slot.block);
        }

        let members = || bucket.members.iter();
        let senders =
            members().map(|member| (residuals[member.slot].sender.take(), member.values.len()));
        let sender = join(senders.collect(), bucket.dtype, device);
        let owners =
            members().map(|member| (residuals[member.slot].owner.take(), member.owned.len()));
        let owner = join(owners.collect(), bucket.dtype, device);
        let velocities =
            members().map(|member| (residuals[member.slot].velocity.take(), member.values.len()));
        let velocity = join(velocities.collect(), bucket.dtype, device);
        bucket.residual = Residual {
            sender,
            owner,
            velocity,
        };
        bucket
    }

    /// Takes the members' tensors as one, with zeros for those that are missing.
    pub fn gather(&mut self, tensors: &mut [Option<Tensor<1>>], device: &Device) -> Tensor<1> {
        let zeros = |len| Tensor::zeros([len], (device, self.dtype));
        let mut take = |member: &Member| {
            tensors[member.slot]
                .take()
                .unwrap_or_else(|| zeros(member.values.len()))
        };
        if let [only] = self.members.as_slice() {
            return take(only);
        }
        let staging = self
            .staging
            .take()
            .unwrap_or_else(|| zeros(self.columns.values()));
        let place = |staging: Tensor<1>, member: &Member| {
            staging.slice_assign([member.values.clone()], take(member))
        };
        self.members.iter().fold(staging, place)
    }

    /// Adds `scale * gradients` to the decayed velocity, and returns that.
    pub fn accelerate(&mut self, (gradients, scale): (Tensor<1>, f64), momentum: f64) -> Tensor<1> {
        let velocity = match self.residual.velocity.take() {
            Some(velocity) => velocity * momentum + gradients * scale,
            None => gradients * scale,
        };
        self.residual.velocity.insert(velocity).clone()
    }

    /// The reverse of `gather`.
    pub fn scatter(&mut self, joined: Tensor<1>, tensors: &mut [Option<Tensor<1>>]) {
        for member in &self.members {
            tensors[member.slot] = part(&joined, &member.values);
        }
        self.staging = (self.members.len() > 1).then_some(joined);
    }

    /// Gives each member's slot its part of the bucket's residuals.
    pub fn split_residuals(&self, residuals: &mut [Residual]) {
        let Residual {
            sender,
            owner,
            velocity,
        } = &self.residual;
        for member in &self.members {
            residuals[member.slot] = Residual {
                sender: sender.as_ref().and_then(|all| part(all, &member.values)),
                owner: owner.as_ref().and_then(|all| part(all, &member.owned)),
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
        .map(|(tensor, len)| tensor.unwrap_or_else(|| Tensor::zeros([len], (device, dtype))))
        .collect();
    match parts.len() {
        1 => parts.pop(),
        _ => Some(Tensor::cat(parts, 0)),
    }
}
