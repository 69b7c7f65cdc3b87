//! Gives each process random numbers of its own, which follow from the program's seed.
//!
//! Burn has one generator in each process, whose state cannot be read. So a rank draws a key from it
//! once, and seeds it from that key after every step. The key is all that a checkpoint needs.

use burn::tensor::{Distribution, Tensor};

use crate::Result;
use crate::collective::Reducer;
use crate::compat::device::download;
use crate::model::{Devices, Parameter};

pub(crate) struct Seeds {
    pub is_on: bool,
    pub key: Option<u64>,
}

impl Seeds {
    pub fn new(is_on: bool, key: Option<u64>) -> Self {
        Self {
            is_on,
            key: key.filter(|_| is_on),
        }
    }

    /// The process of rank 0 is left alone, so it draws what one device would.
    pub fn after_broadcast(&self, parameters: &[Parameter], reducer: &Reducer) -> Result<()> {
        let rank = reducer.policy().rank;
        let leads_process = rank > 0 && reducer.membership().processes[rank] == rank;
        if self.is_on && self.key.is_none() && leads_process && !parameters.is_empty() {
            Devices::of(parameters).seed(mixed(draw(parameters)?, rank as u64));
        }
        Ok(())
    }

    /// Draws the key in the first step, by when the program has set its seed.
    pub fn before_step(&mut self, parameters: &[Parameter], reducer: &Reducer) -> Result<()> {
        if self.is_on && self.key.is_none() && owns_generator(reducer) {
            self.key = Some(draw(parameters)?);
        }
        Ok(())
    }

    pub fn after_step(&mut self, parameters: &[Parameter], reducer: &Reducer) {
        self.key = self.key.map(|key| mixed(key, u64::MAX));
        self.apply(parameters, reducer);
    }

    /// Seeds the generator. The rank counts too, since after a resume several ranks can have one key.
    pub fn apply(&self, parameters: &[Parameter], reducer: &Reducer) {
        if let Some(key) = self.key.filter(|_| owns_generator(reducer)) {
            Devices::of(parameters).seed(mixed(key, reducer.policy().rank as u64));
        }
    }
}

/// A rank owns the generator if it has peers and is alone in its process. Threads share one generator,
/// and so get different numbers anyway.
fn owns_generator(reducer: &Reducer) -> bool {
    let processes = &reducer.membership().processes;
    let own = processes[reducer.policy().rank];
    processes.len() > 1 && processes.iter().filter(|&&process| process == own).count() == 1
}

fn draw(parameters: &[Parameter]) -> Result<u64> {
    let drawn = Tensor::<1>::random([16], Distribution::Default, &parameters[0].device);
    Ok(download(drawn)?
        .iter::<f64>()
        .map(f64::to_bits)
        .fold(0, mixed))
}

/// SplitMix64. It must stay as it is, since checkpoints hold keys.
fn mixed(key: u64, salt: u64) -> u64 {
    let mut bits = key.wrapping_add(salt.wrapping_mul(0x9e37_79b9_7f4a_7c15));
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}
