//! Drives the encoding and summing of every sum, and carries its messages on one level or on two.
//!
//! A wave makes a few hops. Every rank starts the same exchanges in the same order, each for one
//! hop, and puts into each whatever it has ready for that hop. The receiver knows all lengths, so
//! it cuts the waves apart again. Timing changes which exchange a wave takes, and never a bit.

use std::collections::VecDeque;

use burn::tensor::Tensor;
use bytes::Bytes;

use crate::comm::{Bulk, Hosts};
use crate::reduce::{Halves, Reduction, SumPlan};
use crate::{Error, Result};

#[derive(Clone, Copy, PartialEq)]
enum Hop {
    /// Exact values, from each rank of a host to the leader.
    ToLeader,
    Stripes,
    Sums,
    /// All sums, from the leader to each rank of its host.
    FromLeader,
}

/// Where the tensors come from, if they are not all there at the start.
pub(super) trait Supply {
    /// Puts what has come into `tensors`, and says whether all `wanted` slots have theirs. With
    /// `is_busy`, it waits for more only as long as a link can be left alone.
    fn fill(&mut self, tensors: &mut [Option<Tensor<1>>], wanted: &[usize], is_busy: bool) -> bool;
}

/// One hop's traffic. The lists are by rank.
struct Leg {
    hop: Hop,
    /// The ranks that this one has anything to do with.
    partners: Vec<bool>,
    /// How many waves this rank has made ready.
    ready: usize,
    outbox: Vec<Vec<Bytes>>,
    /// The lengths of the waves that have yet to come.
    expected: Vec<VecDeque<usize>>,
    inbox: Vec<VecDeque<Bytes>>,
}

pub(super) struct Relay<'r, 'b> {
    plan: &'r SumPlan,
    reduction: &'r mut Reduction,
    bulk: &'r mut Bulk<'b>,
    hosts: &'r Hosts,
    rank: usize,
    host: usize,
    legs: Vec<Leg>,
    /// The leg of each exchange under way.
    under_way: VecDeque<usize>,
    accepted: usize,
    /// A few bytes for every rank, until the first messages have taken them along.
    note: Option<&'r [u8]>,
    /// Whether the next messages to arrive end in such notes.
    awaits_notes: bool,
    notes: Vec<Bytes>,
}

impl<'r, 'b> Relay<'r, 'b> {
    /// On one level, each rank is a host.
    pub fn new(
        plan: &'r SumPlan,
        reduction: &'r mut Reduction,
        bulk: &'r mut Bulk<'b>,
        hosts: &'r Hosts,
        (rank, size): (usize, usize),
    ) -> Self {
        let mut relay = Self {
            plan,
            reduction,
            bulk,
            hosts,
            rank,
            host: hosts.host_of(rank),
            legs: Vec::new(),
            under_way: VecDeque::new(),
            accepted: 0,
            note: None,
            awaits_notes: false,
            notes: Vec::new(),
        };
        let [scatter, gather]: [&[Hop]; 2] = match hosts.rails() {
            1 => [&[Hop::Stripes], &[Hop::Sums]],
            _ => [
                &[Hop::ToLeader, Hop::Stripes],
                &[Hop::Sums, Hop::FromLeader],
            ],
        };
        let hops = match plan.halves() {
            Halves::Both => [scatter, gather].concat(),
            Halves::Scatter => scatter.into(),
            Halves::Gather => gather.into(),
        };
        relay.legs = hops.iter().map(|&hop| relay.leg(hop, size)).collect();
        relay
    }

    fn leg(&self, hop: Hop, size: usize) -> Leg {
        let (mut partners, mut expected) = (vec![false; size], vec![VecDeque::new(); size]);
        for wave in 0..self.plan.waves() {
            let (senders, receivers) = (self.senders(hop, wave), self.receivers(hop, wave));
            let lens = match hop {
                Hop::ToLeader => vec![self.plan.host_bytes(wave); senders.len()],
                Hop::Stripes => vec![self.plan.stripe_bytes(wave); senders.len()],
                Hop::Sums => self.plan.sum_bytes(wave),
                Hop::FromLeader => vec![self.plan.sum_bytes(wave).iter().sum()],
            };
            for (&sender, len) in senders.iter().zip(lens) {
                expected[sender].push_back(len);
            }
            for partner in senders.into_iter().chain(receivers) {
                partners[partner] = true;
            }
        }
        Leg {
            hop,
            partners,
            ready: 0,
            outbox: vec![Vec::new(); size],
            expected,
            inbox: vec![VecDeque::new(); size],
        }
    }

    fn senders(&self, hop: Hop, wave: usize) -> Vec<usize> {
        let rail = self.plan.rail_of(wave);
        let leader_on = |host| self.hosts.leader(host, rail);
        match hop {
            Hop::FromLeader => vec![leader_on(self.host)],
            _ if leader_on(self.host) != self.rank => Vec::new(),
            Hop::ToLeader => self.hosts.ranks_of(self.host).to_vec(),
            Hop::Stripes | Hop::Sums => (0..self.hosts.count()).map(leader_on).collect(),
        }
    }

    /// The ranks that this rank sends `wave` to on `hop`.
    fn receivers(&self, hop: Hop, wave: usize) -> Vec<usize> {
        match hop {
            Hop::ToLeader => self.senders(Hop::FromLeader, wave),
            Hop::FromLeader => self.senders(Hop::ToLeader, wave),
            Hop::Stripes | Hop::Sums => self.senders(hop, wave),
        }
    }

    /// Like [`run`](Self::run), and returns every rank's `note`. All ranks have one, or none has.
    pub fn run_with_note(mut self, note: Option<&'r [u8]>) -> Result<Vec<Bytes>> {
        match note {
            // On two levels the stripes do not reach every rank, so the notes have their own exchange.
            Some(note) if self.hosts.rails() > 1 => {
                let ranks = self.legs[0].partners.len();
                self.bulk.send(vec![Bytes::copy_from_slice(note); ranks])?;
                self.notes = self.bulk.receive()?;
            }
            _ => (self.note, self.awaits_notes) = (note, note.is_some()),
        }
        self.run(None).map(|()| self.notes)
    }

    /// Ends with every wave accepted. All ranks have a `supply`, or none has. Every wave of a hop
    /// leaves before the first is awaited, so a hop pays the link's latency once.
    pub fn run(&mut self, mut supply: Option<&mut dyn Supply>) -> Result<()> {
        let (waves, later_legs) = (self.plan.waves(), 1..self.legs.len());
        for wave in 0..waves {
            // While it waits for this wave, a rank has one chance to send on each later hop.
            if let Some(supply) = &mut supply {
                for leg in later_legs.clone().filter(|_| wave > 0) {
                    while self.legs[leg].ready < wave && !self.is_supplied(*supply, wave) {
                        self.poll()?;
                    }
                    self.send(leg)?;
                }
                while !self.is_supplied(*supply, wave) {
                    self.poll()?;
                }
            }
            self.make_ready(0, Vec::new())?;
            self.send(0)?;
        }
        for leg in later_legs {
            for wave in 0..waves {
                while self.legs[leg].ready <= wave {
                    self.wait()?;
                }
                self.send(leg)?;
            }
        }
        while self.accepted < waves || !self.under_way.is_empty() {
            self.wait()?;
        }
        Ok(())
    }

    fn is_supplied(&mut self, supply: &mut dyn Supply, wave: usize) -> bool {
        let wanted: Vec<usize> = self.plan.members_of(wave).collect();
        supply.fill(
            &mut self.reduction.scatter.tensors,
            &wanted,
            !self.under_way.is_empty(),
        )
    }

    fn send(&mut self, leg: usize) -> Result<()> {
        let Leg {
            outbox, partners, ..
        } = &mut self.legs[leg];
        let join = |waves: &mut Vec<Bytes>| match std::mem::take(waves).as_slice() {
            [only] => only.clone(),
            several => several.concat().into(),
        };
        self.under_way.push_back(leg);
        self.bulk
            .send_among(outbox.iter_mut().map(join).collect(), partners)
    }

    fn poll(&mut self) -> Result<()> {
        while let Some(messages) = self.bulk.try_receive()? {
            self.take(messages)?;
        }
        Ok(())
    }

    fn wait(&mut self) -> Result<()> {
        if self.under_way.is_empty() {
            let is_short =
                |rank: &usize| self.legs.iter().any(|leg| !leg.expected[*rank].is_empty());
            let sender = (0..self.legs[0].partners.len())
                .filter(|&rank| rank != self.rank)
                .find(is_short);
            return Err(Error::bytes_from(
                sender.unwrap_or(0),
                "there are too few bytes",
            ));
        }
        let messages = self.bulk.receive()?;
        self.take(messages)
    }

    /// Takes the messages of the oldest exchange, and moves on every wave that it can.
    fn take(&mut self, mut messages: Vec<Bytes>) -> Result<()> {
        if std::mem::take(&mut self.awaits_notes) {
            // A note is copied, so that it does not keep the whole message in memory.
            let cut_off = |(message, lens): (&mut Bytes, &VecDeque<usize>)| {
                message
                    .split_off(lens[0].min(message.len()))
                    .to_vec()
                    .into()
            };
            self.notes = messages
                .iter_mut()
                .zip(&self.legs[0].expected)
                .map(cut_off)
                .collect();
        }
        let leg = &mut self.legs[self.under_way.pop_front().expect("it was sent")];
        for (sender, mut message) in messages.into_iter().enumerate() {
            while let Some(len) = leg.expected[sender].pop_front_if(|len| *len <= message.len()) {
                leg.inbox[sender].push_back(message.split_to(len));
            }
            if !message.is_empty() {
                return Err(Error::bytes_from(sender, "the bytes do not fit the waves"));
            }
        }
        let last = self.legs.len() - 1;
        for leg in 0..last {
            while let Some(arrived) = self.arrived(leg, self.legs[leg + 1].ready) {
                self.make_ready(leg + 1, arrived)?;
            }
        }
        while let Some(arrived) = self.arrived(last, self.accepted) {
            let mut sums: Vec<Bytes> = arrived.into_iter().map(|(_, bytes)| bytes).collect();
            if self.legs[last].hop == Hop::FromLeader {
                let (mut all, lens) = (sums.remove(0), self.plan.sum_bytes(self.accepted));
                sums.extend(lens.into_iter().map(|len| all.split_to(len)));
            }
            match self.legs[last].hop {
                Hop::Stripes if sums.is_empty() => {}
                Hop::Stripes => self.reduction.keep_sums(self.plan, self.accepted, sums)?,
                _ => self.reduction.accept(self.plan, self.accepted, sums)?,
            }
            self.accepted += 1;
        }
        Ok(())
    }

    /// Each sender and its bytes, if `wave` has come whole.
    fn arrived(&mut self, leg: usize, wave: usize) -> Option<Vec<(usize, Bytes)>> {
        let senders =
            (wave < self.legs[leg].ready).then(|| self.senders(self.legs[leg].hop, wave))?;
        let inbox = &mut self.legs[leg].inbox;
        if senders.iter().any(|&sender| inbox[sender].is_empty()) {
            return None;
        }
        let oldest = |sender: usize| Some((sender, inbox[sender].pop_front()?));
        senders.into_iter().map(oldest).collect()
    }

    /// Makes the next wave's messages for a hop, from what `arrived` on the hop before.
    fn make_ready(&mut self, leg: usize, arrived: Vec<(usize, Bytes)>) -> Result<()> {
        let Leg {
            hop, ready: wave, ..
        } = self.legs[leg];
        let receivers = self.receivers(hop, wave);
        let bytes_of = |arrived: Vec<_>| -> Vec<Bytes> {
            arrived.into_iter().map(|(_, bytes)| bytes).collect()
        };
        let to_all = |message: Vec<u8>| vec![Bytes::from(message); receivers.len()];
        let messages = match hop {
            _ if receivers.is_empty() => Vec::new(),
            Hop::ToLeader => to_all(self.reduction.scatter.values_for_leader(self.plan, wave)?),
            Hop::Stripes => {
                if leg > 0 {
                    self.reduction
                        .scatter
                        .sum_on_host(self.plan, wave, arrived)?;
                }
                let note = self.note.take().unwrap_or_default();
                let stripes = self.reduction.scatter.stripes(self.plan, wave, note)?;
                stripes.into_iter().map(Bytes::from).collect()
            }
            Hop::Sums if leg == 0 => {
                let mut message = self.reduction.own_stripes(self.plan, wave)?;
                message.extend_from_slice(self.note.take().unwrap_or_default());
                to_all(message)
            }
            Hop::Sums => to_all(self.reduction.sum(self.plan, wave, bytes_of(arrived))?),
            Hop::FromLeader => to_all(bytes_of(arrived).concat()),
        };
        for (receiver, message) in receivers.into_iter().zip(messages) {
            self.legs[leg].outbox[receiver].push(message);
        }
        self.legs[leg].ready += 1;
        Ok(())
    }
}
