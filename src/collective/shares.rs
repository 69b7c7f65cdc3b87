//! Says which rank owns which values under sharding. Unlike stripes, that must outlast any change of codec.

use std::cmp::Reverse;

use crate::Compression;
use crate::codec::{Stage, Subject};
use crate::model::Parameter;
use crate::reduce::{Cut, Sizes, Slot, TensorSpec};

/// For each parameter, its cut, and its *grain*: a number of values that every codec's blocks divide.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Shares(Vec<(Cut, usize)>);

impl Shares {
    /// `rails` has the rail of each parameter. A parameter has one owner unless it `may_be_cut`.
    pub(super) fn new(
        parameters: &[Parameter],
        rails: &[usize],
        (sizes, owners): (Sizes, usize),
        mut may_be_cut: impl FnMut(&Parameter) -> bool,
    ) -> Self {
        let uncut = |one: &Parameter| {
            let grain = grain_of(one, sizes.block, owners);
            let unit = if one.len() > grain && !may_be_cut(one) {
                one.len().next_multiple_of(grain)
            } else {
                grain
            };
            (
                Cut {
                    unit,
                    first_owner: 0,
                },
                grain,
            )
        };
        let mut shares = Vec::from_iter(parameters.iter().map(uncut));
        // The largest pieces are placed first, and a frozen base must not make the trained ones uneven.
        let mut order = Vec::from_iter(0..parameters.len());
        order.sort_by_key(|&index| {
            (
                !parameters[index].is_trained,
                Reverse(shares[index].0.unit.min(parameters[index].len())),
            )
        });
        let mut loads = vec![vec![0; owners]; rails.iter().max().map_or(0, |last| last + 1)];
        for index in order {
            let (cut, loads, len) = (
                &mut shares[index].0,
                &mut loads[rails[index]],
                parameters[index].len(),
            );
            let spread = |&first_owner: &usize| -> u128 {
                let load = |owner: usize| {
                    loads[owner]
                        + Cut {
                            first_owner,
                            ..*cut
                        }
                        .stripe(len, owner, owners)
                        .len()
                };
                (0..owners).map(|owner| (load(owner) as u128).pow(2)).sum()
            };
            cut.first_owner = (0..owners).min_by_key(spread).unwrap_or(0);
            for (owner, load) in loads.iter_mut().enumerate() {
                *load += cut.stripe(len, owner, owners).len();
            }
        }
        Self(shares)
    }

    /// `None` if these are the shares of another number of parameters.
    pub(super) fn slots(
        &self,
        specs: &[TensorSpec],
        sizes: Sizes,
        owners: usize,
    ) -> Option<Vec<Slot>> {
        let slot = |(spec, &(cut, grain)): (&TensorSpec, &(Cut, usize))| {
            let own_block = spec.codecs[0]
                .codec()
                .own_block(spec.shape.num_elements(), owners);
            let block = own_block.unwrap_or(gcd(sizes.block, grain));
            Slot::new(spec.clone(), block, cut, (sizes.bucket, owners))
        };
        (specs.len() == self.0.len()).then(|| specs.iter().zip(&self.0).map(slot).collect())
    }

    pub(super) fn checksum(&self) -> u32 {
        let numbers = self
            .0
            .iter()
            .flat_map(|(cut, _)| [cut.unit, cut.first_owner]);
        crc32fast::hash(&Vec::from_iter(
            numbers.flat_map(|number| (number as u64).to_le_bytes()),
        ))
    }
}

/// Blocks that follow no rows give way by powers of two, or a wide matrix could not be cut at all.
fn grain_of(parameter: &Parameter, block: usize, owners: usize) -> usize {
    const LEAST_BLOCK: usize = 128;
    let subject = Subject {
        shape: &parameter.shape,
        block,
        stage: Stage::PLAIN,
    };
    let own_block = |compression: Compression| {
        let codec = compression.fitted(parameter.precision(), subject).codec();
        codec.own_block(parameter.len(), owners)
    };
    let scaled = (2..=4).filter_map(|bits| Compression::scaled(bits).ok());
    let blocks = scaled.chain([Compression::signs()]).filter_map(own_block);
    let lcm = |a: usize, b: usize| a / gcd(a, b) * b;
    blocks.fold(
        lcm(block >> block.trailing_zeros(), gcd(block, LEAST_BLOCK)),
        lcm,
    )
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
