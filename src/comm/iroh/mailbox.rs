//! The messages of one rank's exchanges, which may come by any route and in any order.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;

use super::frame::{Frame, Header};
use super::status::{Id, View};
use crate::comm::channels::CHANNELS;

#[derive(Default)]
pub(super) struct Mailbox {
    /// The number of the view that the counts are of.
    view: u64,
    members: Vec<Id>,
    /// By rank and channel.
    pub sent: Vec<[u64; CHANNELS]>,
    taken: Vec<[u64; CHANNELS]>,
    /// By channel, the partners in each exchange under way.
    partners: [VecDeque<Vec<usize>>; CHANNELS],
    /// By view, sender, channel and serial. Another rank can begin a view before this one does.
    messages: BTreeMap<(u64, Id, usize, u64), Bytes>,
}

impl Mailbox {
    pub fn begin(&mut self, view: &View) {
        *self = Self {
            view: view.number,
            members: view.members.clone(),
            sent: vec![[0; CHANNELS]; view.members.len()],
            taken: vec![[0; CHANNELS]; view.members.len()],
            partners: Default::default(),
            messages: self.messages.split_off(&(view.number, 0, 0, 0)),
        };
    }

    pub fn is_of(&self, view: &View) -> bool {
        self.view == view.number
    }

    pub fn deliver(&mut self, Frame { header, body }: Frame) {
        if header.view >= self.view {
            self.messages.insert(
                (header.view, header.from, header.stream, header.serial),
                body,
            );
        }
    }

    /// Starts an exchange of the messages in `outgoing`, which is by rank, and returns their frames.
    pub fn post(&mut self, from: Id, channel: usize, outgoing: Vec<Option<Bytes>>) -> Vec<Frame> {
        let (mut frames, mut partners) = (Vec::new(), Vec::new());
        for (rank, (&to, body)) in self.members.iter().zip(outgoing).enumerate() {
            if let Some(body) = body.filter(|_| to != from) {
                let serial = self.sent[rank][channel];
                let header = Header {
                    from,
                    to,
                    stream: channel,
                    view: self.view,
                    serial,
                };
                frames.push(Frame { header, body });
                partners.push(rank);
                self.sent[rank][channel] += 1;
            }
        }
        self.partners[channel].push_back(partners);
        frames
    }

    fn next_from(&self, rank: usize, channel: usize) -> (u64, Id, usize, u64) {
        (
            self.view,
            self.members[rank],
            channel,
            self.taken[rank][channel],
        )
    }

    /// The ranks that hold up the oldest exchange, each with the number of its messages so far.
    pub fn awaited(&self, channel: usize) -> impl Iterator<Item = (usize, u64)> {
        let partners = self.partners[channel]
            .front()
            .into_iter()
            .flatten()
            .copied();
        let awaited = partners
            .filter(move |&rank| !self.messages.contains_key(&self.next_from(rank, channel)));
        awaited.map(move |rank| (rank, self.taken[rank][channel]))
    }

    /// The oldest exchange's messages by rank, if all have come.
    pub fn take(&mut self, channel: usize) -> Option<Vec<Bytes>> {
        if self.awaited(channel).next().is_some() {
            return None;
        }
        let mut inbox = vec![Bytes::new(); self.members.len()];
        for rank in self.partners[channel].pop_front().unwrap_or_default() {
            inbox[rank] = self.messages.remove(&self.next_from(rank, channel))?;
            self.taken[rank][channel] += 1;
        }
        Some(inbox)
    }
}
