//! One rank's connections, and the way to each other rank.
//!
//! Two ranks that cannot connect write through a third that both reach. So one open port is enough.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use iroh::endpoint::Connection;
use iroh::{EndpointAddr, TransportAddr};
use tokio::sync::mpsc::UnboundedSender;

use super::frame::{Frame, STREAMS};
use super::status::{Id, Status};

pub(super) struct Line {
    pub peer: Id,
    pub connection: Connection,
    /// The queue of each outgoing stream.
    pub queues: [UnboundedSender<Frame>; STREAMS],
    pub heard: Instant,
}

impl Line {
    pub fn send(&self, frame: Frame) {
        // A line that has closed is dropped soon, which fails any view that has used it.
        drop(self.queues[frame.header.stream].send(frame));
    }

    /// Where this rank's packets go now.
    pub fn path(&self) -> Option<TransportAddr> {
        let paths = self.connection.paths();
        let selected = paths
            .iter()
            .find(|path| path.is_selected())
            .or(paths.iter().next());
        selected.map(|path| path.remote_addr().clone())
    }
}

/// The number of a line.
pub(super) type Route = u64;

#[derive(Default)]
pub(super) struct Routes {
    /// Two ranks that have dialled each other at once have two lines, and use the older.
    pub lines: BTreeMap<Route, Line>,
    opened: Route,
    /// The ranks that this view's messages went to, and by which line.
    used: BTreeSet<(Id, Route)>,
}

impl Routes {
    pub fn add(&mut self, line: Line) -> Route {
        self.opened += 1;
        self.lines.insert(self.opened, line);
        self.opened
    }

    pub fn close_where(&mut self, mut is_over: impl FnMut(Route, &Line) -> bool) {
        for (_, line) in self
            .lines
            .extract_if(.., |&route, line| is_over(route, line))
        {
            line.connection.close(0u8.into(), b"");
        }
    }

    pub fn direct(&self, to: Id) -> Option<Route> {
        self.lines
            .iter()
            .find(|(_, line)| line.peer == to)
            .map(|(&route, _)| route)
    }

    fn leads_to(line: &Line, to: Id, peers: &BTreeMap<Id, Status>) -> bool {
        let mut beyond = peers
            .get(&line.peer)
            .into_iter()
            .flat_map(|peer| &peer.neighbours);
        line.peer == to || beyond.any(|&(id, _)| id == to)
    }

    pub fn to(&self, to: Id, peers: &BTreeMap<Id, Status>) -> Option<Route> {
        let through = || {
            self.lines
                .iter()
                .find(|(_, line)| Self::leads_to(line, to, peers))
        };
        self.direct(to).or_else(|| Some(*through()?.0))
    }

    /// Sends a message of the view, which fails if its route does. Without a route it fails at once.
    pub fn send(&mut self, frame: Frame, peers: &BTreeMap<Id, Status>) {
        let to = frame.header.to;
        let route = self.to(to, peers).unwrap_or(0);
        self.used.insert((to, route));
        if let Some(line) = self.lines.get(&route) {
            line.send(frame);
        }
    }

    pub fn begin_view(&mut self) {
        self.used.clear();
    }

    /// A rank to which messages of this view may have been lost.
    pub fn broken(&self, peers: &BTreeMap<Id, Status>) -> Option<Id> {
        let holds = |(to, route): (Id, Route)| {
            self.lines
                .get(&route)
                .is_some_and(|line| Self::leads_to(line, to, peers))
        };
        self.used
            .iter()
            .find(|&&used| !holds(used))
            .map(|&(to, _)| to)
    }

    /// Each neighbour's address as it names it in `told`, and as it is seen from here.
    pub fn neighbours(&self, told: impl Fn(Id) -> Option<EndpointAddr>) -> Vec<(Id, EndpointAddr)> {
        let mut all = BTreeMap::new();
        for line in self.lines.values() {
            let own = || told(line.peer).unwrap_or(EndpointAddr::new(line.connection.remote_id()));
            let is_shared = |path: &TransportAddr| !matches!(path, TransportAddr::Ip(seen) if seen.ip().is_loopback());
            all.entry(line.peer)
                .or_insert_with(own)
                .addrs
                .extend(line.path().filter(is_shared));
        }
        all.into_iter().collect()
    }
}
