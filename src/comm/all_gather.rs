//! The small exchanges in which every rank hears from every other.

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;
use std::sync::atomic::Ordering;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Call, Hosts, seal};
use crate::{Error, Result, Worker};

/// Where the ranks of a job are, as they told each other in `introduce`.
pub(crate) struct Membership {
    pub hosts: Hosts,
    /// For each rank, the first one of its process.
    pub processes: Vec<usize>,
    /// A random number that is the same on all ranks.
    pub id: u64,
}

/// Returns bytes and not a number, so that a message has the same length in every run.
fn random_bytes() -> [u8; 8] {
    RandomState::new().hash_one(()).to_le_bytes()
}

/// Calls that some ranks make while others do not. Those others then make their own call again.
const UNANNOUNCED: [Call; 2] = [Call::Backward, Call::Gather];

impl Worker {
    /// Gives every rank every rank's value.
    ///
    /// A rank with an error takes part too. It gets that error back, the others hear of it, and
    /// all stay in step.
    pub(crate) fn all_gather<T: Serialize + DeserializeOwned>(
        &self,
        call: Call,
        value: Result<T>,
    ) -> Result<Vec<T>> {
        let message = seal(call, &value);
        let messages = self.swap(&vec![&message[..]; self.size()], &UNANNOUNCED);
        self.open(&value.and(messages)?)
    }

    /// Like [`all_gather`](Self::all_gather), with an `extra` that only rank 0 gets.
    #[cfg(feature = "train")]
    pub(crate) fn all_gather_with_extra<T, E>(
        &self,
        call: Call,
        value: Result<T>,
        extra: E,
    ) -> Result<(Vec<T>, Vec<Option<E>>)>
    where
        T: Serialize + DeserializeOwned,
        E: Serialize + DeserializeOwned,
    {
        let mut value = value.map(|value| (value, None));
        let short = seal(call, &value);
        value
            .iter_mut()
            .zip([extra])
            .for_each(|((_, place), extra)| *place = Some(extra));
        let (long, mut outgoing) = (seal(call, &value), vec![&short[..]; self.size()]);
        outgoing[0] = &long;
        let messages = self.swap(&outgoing, &UNANNOUNCED);
        Ok(self.open(&value.and(messages)?)?.into_iter().unzip())
    }

    /// Every rank's value if all make this call, and `None` if any makes another.
    pub(crate) fn gather_if_in_backward<T: Serialize + DeserializeOwned>(
        &self,
        value: T,
    ) -> Result<Option<Vec<T>>> {
        let message = seal(Call::Backward, &Ok(value));
        let messages = self.swap(&vec![&message[..]; self.size()], &[])?;
        let all_are = messages.iter().all(|message| Call::Backward.opens(message));
        all_are.then(|| self.open(&messages)).transpose()
    }

    /// Sends `values[rank]` to each rank, or a single value to all. Returns what came from each rank that
    /// makes this call too. One that has no batch is in its next call, and counts as absent.
    pub(crate) fn swap_among_present<T: Serialize + DeserializeOwned>(
        &self,
        values: &[T],
    ) -> Result<Vec<Option<T>>> {
        let sealed: Vec<_> = (values.iter().map(|value| seal(Call::Gather, &Ok(value)))).collect();
        let outgoing = sealed.iter().map(Vec::as_slice).cycle().take(self.size());
        let messages = self.swap(&Vec::from_iter(outgoing), &[Call::Backward])?;
        let open = |(rank, message): (usize, &Vec<u8>)| {
            let opened = Call::Gather.opens(message).then(|| self.open(&[message]));
            let value = opened
                .transpose()
                .map_err(|error| Error::bytes_from(rank, error))?;
            Ok(value.and_then(|mut only| only.pop()))
        };
        messages.iter().enumerate().map(open).collect()
    }

    /// Every rank's message, this one's included, once none makes a call that is `passed_over`.
    fn swap(&self, outgoing: &[&[u8]], passed_over: &[Call]) -> Result<Vec<Vec<u8>>> {
        loop {
            let mut messages = vec![Vec::new(); self.size()];
            self.exchange(outgoing, &mut messages)?;
            messages[self.rank()] = outgoing[self.rank()].into();
            let is_met = |call: &Call| messages.iter().any(|message| call.opens(message));
            if !passed_over.iter().any(is_met) {
                return Ok(messages);
            }
        }
    }

    /// Like [`all_gather`](Self::all_gather), and the ranks also learn of each other, and whether all
    /// have a bulk channel. It comes before their first bulk exchange.
    pub(crate) fn introduce<T: Serialize + DeserializeOwned>(
        &self,
        call: Call,
        value: Result<T>,
    ) -> Result<(Vec<T>, Membership)> {
        static PROCESS: LazyLock<[u8; 8]> = LazyLock::new(random_bytes);
        let has_channel = self.size() > 1 && self.link.has_channel();
        let info = (
            has_channel,
            self.link.place().host,
            *PROCESS,
            random_bytes(),
        );
        let all = self.all_gather(call, value.map(|value| (value, info)))?;
        let (values, infos): (Vec<T>, Vec<_>) = all.into_iter().unzip();
        let all_have = infos.iter().all(|&(has_channel, ..)| has_channel);
        self.link
            .all_have_channels
            .store(all_have, Ordering::Relaxed);
        let labels: Vec<usize> = infos.iter().map(|&(_, host, ..)| host).collect();
        let first_of = |process| infos.iter().position(|info| info.2 == process);
        let membership = Membership {
            hosts: Hosts::new(&labels),
            processes: infos.iter().filter_map(|info| first_of(info.2)).collect(),
            id: u64::from_le_bytes(infos[0].3),
        };
        Ok((values, membership))
    }

    /// Gives this rank its own `result` back, unless any rank's is an error.
    pub(crate) fn all_ok<T>(&self, call: Call, result: Result<T>) -> Result<T> {
        let mut value = None;
        self.all_gather(call, result.map(|own| value = Some(own)))?;
        Ok(value.expect("an error would have come back"))
    }
}
