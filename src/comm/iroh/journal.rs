//! What a rank notes outside itself as the job changes: its paths in the log, and its peers in the ticket's file.

use std::collections::HashMap;
use std::path::PathBuf;

use iroh::{EndpointAddr, TransportAddr};

use super::node::{Node, State};
use super::status::{Id, Phase};
use super::ticket::Ticket;

/// A path counts once it has lasted for so many heartbeats, since a direct one often follows a relayed one.
const SETTLED: u32 = 3;

#[derive(Default)]
pub(super) struct Journal {
    ticket_file: Option<PathBuf>,
    /// The view that the file is of.
    filed: u64,
    /// The path to each other member, and for how many heartbeats it has lasted.
    paths: HashMap<Id, (Path, u32)>,
}

#[derive(Clone, PartialEq)]
enum Path {
    Own(TransportAddr),
    Through(Id),
}

fn path_to(id: Id, state: &State) -> Option<Path> {
    let line = &state.routes.lines[&state.routes.to(id, &state.members.peers)?];
    match line.peer == id {
        true => line.path().map(Path::Own),
        false => Some(Path::Through(line.peer)),
    }
}

impl Journal {
    pub fn new(ticket_file: Option<PathBuf>) -> Self {
        Self {
            ticket_file,
            ..Self::default()
        }
    }

    /// A job that has ended leaves no ranks in the file, or the next would look for them.
    pub fn close(self, node: &Node, ticket: &Ticket) {
        if let Some(file) = self.ticket_file.filter(|_| node.state().members.is_last()) {
            drop(
                ticket
                    .refresh(&file, Vec::new())
                    .inspect_err(|error| log::debug!("{error}")),
            );
        }
    }

    /// It is called at each heartbeat.
    pub fn note(&mut self, node: &Node, ticket: &Ticket) {
        let state = node.state();
        let Some(view) = state
            .members
            .view
            .clone()
            .filter(|_| state.members.own.phase == Phase::Training)
        else {
            return;
        };
        let own = view.rank_of(state.members.id).unwrap_or_default();
        let paths = Vec::from_iter(
            view.members
                .iter()
                .map(|&id| path_to(id, &state).filter(|_| id != state.members.id)),
        );
        let mut addresses: HashMap<Id, EndpointAddr> = state
            .addresses()
            .map(|(id, address)| (id, address.clone()))
            .collect();
        drop(state);

        self.paths.retain(|id, _| view.members.contains(id));
        for (rank, path) in paths
            .into_iter()
            .enumerate()
            .filter_map(|(rank, path)| Some((rank, path?)))
        {
            let (last, age) = self
                .paths
                .entry(view.members[rank])
                .or_insert((path.clone(), 0));
            *age = if std::mem::replace(last, path.clone()) == path {
                age.saturating_add(1)
            } else {
                1
            };
            let start = format!("the path from rank {own} to rank {rank} is");
            match path {
                _ if *age != SETTLED => {}
                Path::Own(TransportAddr::Ip(address)) => log::info!("{start} direct, to {address}"),
                Path::Own(_) => {
                    log::warn!("{start} not direct: it goes through the relay, which may be slow")
                }
                Path::Through(id) => {
                    let through = view
                        .rank_of(id)
                        .map_or("a rank that waits to join".into(), |rank| {
                            format!("rank {rank}")
                        });
                    log::warn!(
                        "{start} not direct: it goes through {through}; an open UDP port on either would mend that"
                    );
                }
            }
        }
        if let Some(file) = self.ticket_file.clone()
            && std::mem::replace(&mut self.filed, view.number) != view.number
        {
            let (ticket, others) = (
                ticket.clone(),
                view.members
                    .iter()
                    .filter_map(|id| addresses.remove(id))
                    .collect(),
            );
            // A slow disk must not hold up the heartbeats, and a file that is read-only still works.
            tokio::task::spawn_blocking(move || {
                ticket
                    .refresh(&file, others)
                    .inspect_err(|error| log::debug!("{error}"))
            });
        }
    }
}
