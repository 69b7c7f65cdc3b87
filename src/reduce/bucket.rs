//! Tensors that share their kernel launches and their messages.

use std::ops::Range;

use burn::tensor::{DType, Device, Tensor};

use super::{Residual, Slot};
use crate::codec::Codec;
use crate::layout::Columns;

pub(super) struct Bucket {
    members: Vec<Member>,
    pub codec: Box<dyn Codec>,
    pub dtype: DType,
    pub columns: Columns,
    /// One per rank.
    pub stripes: Vec<Stripe>,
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

/// What one rank owns of a bucket: a piece of each member.
#[derive(Clone, Default)]
pub(super) struct Stripe {
    pub columns: Columns,
    /// Where the pieces lie in the bucket's payload.
    pub pieces: Vec<Range<usize>>,
}

impl Stripe {
    pub fn bytes(&self) -> usize {
        self.pieces.iter().map(Range::len).sum()
    }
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
        let mut bucket = Self {
            members: Vec::new(),
            codec: compression.codec(precision),
            dtype: precision.float(),
            columns: Columns::default(),
            stripes: vec![Stripe::default(); ranks],
            residual: Residual::default(),
            sum: None,
            staging: None,
        };
        let (mut values, mut owned, mut payload) = (0, 0, 0);
        for &index in indices {
            let slot = &slots[index];
            let member = Member {
                slot: index,
                values: values..values + slot.len,
                owned: owned..owned + slot.stripe(rank).len(),
            };
            (values, owned) = (member.values.end, member.owned.end);
            bucket.members.push(member);
            payload += bucket.add_columns(slot, payload);
        }

        let members = || bucket.members.iter();
        let senders =
            members().map(|member| (residuals[member.slot].sender.take(), member.values.len()));
        let sender = join(senders.collect(), bucket.dtype, device);
        let owners =
            members().map(|member| (residuals[member.slot].owner.take(), member.owned.len()));
        let owner = join(owners.collect(), bucket.dtype, device);
        bucket.residual = Residual { sender, owner };
        bucket
    }

    /// Adds a member whose payload starts at byte `start`, and returns that payload's size.
    fn add_columns(&mut self, slot: &Slot, start: usize) -> usize {
        let bytes_before = |value: usize| {
            let mut columns = Columns::default();
            columns.push_blocks(value, slot.block);
            columns.sum(|len| self.codec.column_bytes(len))
        };
        self.columns.push_blocks(slot.len, slot.block);
        for (rank, stripe) in self.stripes.iter_mut().enumerate() {
            let values = slot.stripe(rank);
            if !values.is_empty() {
                stripe.columns.push_blocks(values.len(), slot.block);
                stripe
                    .pieces
                    .push(start + bytes_before(values.start)..start + bytes_before(values.end));
            }
        }
        bytes_before(slot.len)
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

    /// The reverse of `gather`.
    pub fn scatter(&mut self, joined: Tensor<1>, tensors: &mut [Option<Tensor<1>>]) {
        for member in &self.members {
            tensors[member.slot] = part(&joined, &member.values);
        }
        self.staging = (self.members.len() > 1).then_some(joined);
    }

    /// Gives each member's slot its part of the bucket's residuals.
    pub fn split_residuals(&self, residuals: &mut [Residual]) {
        let Residual { sender, owner } = &self.residual;
        for member in &self.members {
            residuals[member.slot] = Residual {
                sender: sender.as_ref().and_then(|all| part(all, &member.values)),
                owner: owner.as_ref().and_then(|all| part(all, &member.owned)),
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
