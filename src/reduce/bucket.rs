//! Tensors that a rank encodes together, and whose sums it decodes together.

use burn::tensor::{Device, Tensor};

use super::joined::{join, split};
use super::stored::{Packed, Stored};
use super::stripes::Stripes;
use super::{Residual, Slot};
use crate::layout::{Columns, Precision};

#[derive(Clone)]
pub(super) struct Bucket {
    /// The indices of its slots. Only a lone member can have several parts.
    pub members: Vec<usize>,
    lens: Vec<usize>,
    pub precision: Precision,
    pub columns: Columns,
    /// Stripes go to their owners, and then their sums to everyone.
    pub to_owners: Stripes,
    pub to_all: Stripes,
    /// The members' sender residuals, joined.
    pub stored: Option<Stored>,
    pub velocity: Option<Tensor<1>>,
}

impl Bucket {
    /// A bucket of slots that have the same codecs. It takes over their part of `residuals`.
    pub fn new(
        members: Vec<usize>,
        slots: &[Slot],
        residuals: &mut [Residual],
        device: &Device,
    ) -> Self {
        let slots: Vec<&Slot> = members.iter().map(|&index| &slots[index]).collect();
        let [to_owners, to_all] = slots[0]
            .spec
            .codecs
            .map(|choice| Stripes::new(choice.codec(), &slots));
        let mut columns = Columns::default();
        for slot in &slots {
            columns.push_blocks(slot.len(), slot.block);
        }
        let lens: Vec<usize> = slots.iter().map(|slot| slot.len()).collect();
        let take = |&index: &usize| {
            (
                residuals[index].sender.take(),
                residuals[index].velocity.take(),
            )
        };
        let (senders, velocities) = members.iter().map(take).unzip();
        Self {
            stored: join(senders, &lens, device).map(Stored::Floats),
            velocity: join(velocities, &lens, device),
            precision: slots[0].spec.precision,
            members,
            lens,
            columns,
            to_owners,
            to_all,
        }
    }

    pub fn residual(&self) -> Option<Tensor<1>> {
        self.stored.clone().map(Stored::into_floats)
    }

    /// A new residual in 8 bits, if the codec allows that.
    pub fn pack(&self, residual: Tensor<1>) -> Stored {
        match self.to_owners.codec.band_format() {
            Some(format) => Stored::Packed(Packed::new(residual, &self.lens, format)),
            None => Stored::Floats(residual),
        }
    }

    pub fn packed(&self) -> Option<&Packed> {
        match &self.stored {
            Some(Stored::Packed(packed)) => Some(packed),
            _ => None,
        }
    }

    /// Takes the members' tensors as one, with zeros for those that are missing.
    pub fn gather(&self, tensors: &mut [Option<Tensor<1>>], device: &Device) -> Option<Tensor<1>> {
        let taken = self.members.iter().map(|&index| tensors[index].take());
        join(taken.collect(), &self.lens, device)
    }

    /// The reverse of `gather`.
    pub fn scatter(&self, joined: Tensor<1>, tensors: &mut [Option<Tensor<1>>]) {
        for (&index, tensor) in self.members.iter().zip(split(Some(joined), &self.lens)) {
            tensors[index] = tensor;
        }
    }

    /// Gives each member's slot its share of the bucket's residual and velocity.
    pub fn share_out(&self, residuals: &mut [Residual]) {
        let senders = split(self.residual(), &self.lens);
        let shares = senders.zip(split(self.velocity.clone(), &self.lens));
        for (&index, share) in self.members.iter().zip(shares) {
            (residuals[index].sender, residuals[index].velocity) = share;
        }
    }
}

/// Groups the active slots by their codecs and rails, in buckets of up to `limit(slot)` values.
///
/// A tensor of a quarter of that stays alone, and is then encoded where it lies with no copy.
pub(super) fn group(
    slots: &[Slot],
    active: &[bool],
    limit: impl Fn(&Slot) -> usize,
) -> Vec<Vec<usize>> {
    struct Group {
        members: Vec<usize>,
        /// How many more values it takes.
        room: usize,
    }
    let mut groups: Vec<Group> = Vec::new();
    for (index, slot) in slots.iter().enumerate().filter(|&(index, _)| active[index]) {
        let (len, limit) = (slot.len(), limit(slot));
        let is_small = len < limit / 4 && slot.parts == 1;
        let fits = |group: &&mut Group| {
            is_small && len <= group.room && slots[group.members[0]].goes_with(slot)
        };
        match groups.iter_mut().rev().find(fits) {
            Some(group) => {
                group.members.push(index);
                group.room -= len;
            }
            None => groups.push(Group {
                members: vec![index],
                room: if is_small { limit - len } else { 0 },
            }),
        }
    }
    groups.into_iter().map(|group| group.members).collect()
}
