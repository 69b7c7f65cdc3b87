//! One rank's endpoint and its network thread, from their start to the rank's leaving.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, UNIX_EPOCH};

use iroh::endpoint::{BindOpts, presets};
use iroh::{Endpoint, RelayMode, SecretKey, TransportAddr, Watcher};
use tokio::sync::oneshot;

use super::communicator::IrohCommunicator;
use super::handshake::{Greeter, protocol_of, transport};
use super::journal::Journal;
use super::members::Members;
use super::network::Network;
use super::node::{Node, State};
use super::rendezvous::{Rendezvous, Start};
use super::seat::Seat;
use super::status::{Id, Origin, Phase, Status};
use crate::comm::{LEFT_EARLY, reason_for_drop};
use crate::{BoxError, Error, Result, Worker};

/// Within this time, the ranks of a job that still runs have found a first rank that has returned.
const FOR_OLD_RANKS: Duration = Duration::from_secs(10);

pub(super) struct Station {
    node: Arc<Node>,
    local_rank: usize,
    /// How many ranks it starts a new job with, and whether the ticket's last job may still be running.
    founds: Option<(usize, bool)>,
    network: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

async fn bind(
    key: SecretKey,
    port: u16,
    is_first: bool,
    (rendezvous, start): (&Rendezvous, &Start),
) -> Result<Endpoint, BoxError> {
    let relay = start.ticket.relay.clone();
    let mut builder = Endpoint::builder(presets::Minimal)
        .secret_key(key)
        .alpns(vec![protocol_of(&start.ticket.key)])
        .transport_config(transport())
        .relay_mode(relay.map_or(RelayMode::Disabled, |url| RelayMode::custom([url])))
        .clear_ip_transports();
    builder = match rendezvous.interface {
        Some(address) => builder.bind_addr(SocketAddr::from((address, port)))?,
        None => builder
            .bind_addr(SocketAddr::from((Ipv4Addr::UNSPECIFIED, port)))?
            .bind_addr_with_opts(
                SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)),
                BindOpts::default().set_is_required(false),
            )?,
    };
    if let Some(address) = rendezvous.public_address.filter(|_| is_first) {
        builder = builder.external_addr(address);
    }
    let endpoint = builder.bind().await?;
    let mut address = endpoint.watch_addr();
    let found = async { while address.get().is_empty() && address.updated().await.is_ok() {} };
    tokio::time::timeout(Duration::from_secs(5), found)
        .await
        .map_err(|_| "this machine has no address")?;
    Ok(endpoint)
}

impl Station {
    /// Starts the rank with this `index` in its process. The first of the first machine puts its address into the ticket.
    pub fn open(rendezvous: &Rendezvous, start: &mut Start, index: usize) -> Result<Self> {
        let (is_first, founds) = (index == 0, start.founds.filter(|_| index == 0));
        let seat = Seat::take(start.ticket.key.to_bytes().as_slice()).map_err(|error| {
            Error::launch(format!(
                "cannot write to the folder for temporary files: {error}"
            ))
        })?;
        let ports = [
            Some(rendezvous.port),
            rendezvous.public_address.map(|public| public.port()),
            founds.map(|_| start.ticket.port),
        ];
        let port = ports
            .into_iter()
            .flatten()
            .find(|&port| is_first && port != 0)
            .unwrap_or(0);
        let key = founds.map_or_else(SecretKey::generate, |_| start.ticket.key.clone());

        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build();
        let runtime =
            runtime.map_err(|error| Error::launch(format!("cannot start the network: {error}")))?;
        // The caller's thread may be in a runtime of its own.
        let bound = thread::scope(|scope| {
            scope
                .spawn(|| runtime.block_on(bind(key, port, is_first, (rendezvous, start))))
                .join()
        });
        let endpoint = bound.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        let endpoint = endpoint.map_err(|error| {
            Error::launch(format!(
                "cannot listen on UDP port {port}: {}",
                with_causes(&*error)
            ))
        })?;
        if founds.is_some() {
            let ticket = &mut start.ticket;
            ticket.port = endpoint
                .bound_sockets()
                .first()
                .map_or(port, SocketAddr::port);
            let named = rendezvous.public_address.map(TransportAddr::Ip).into_iter();
            ticket.first = endpoint
                .addr()
                .with_addrs(named.chain(ticket.relay.clone().map(TransportAddr::Relay)));
        }

        let id = Id::from_le_bytes(
            *SecretKey::generate()
                .to_bytes()
                .first_chunk()
                .expect("a key has 32 bytes"),
        );
        let origin = Origin {
            rank: start.rank,
            host: seat.host,
            seat: seat.index,
        };
        let mut members = Members::new(
            id,
            Status {
                origin,
                ..Status::default()
            },
        );
        members.job = UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        members.vouched = seat.before.clone();
        let local_rank = start.local_rank.unwrap_or(seat.index);
        let node = Arc::new(Node::new(members, seat, endpoint.addr()));
        let network = Network {
            greeter: Arc::new(Greeter::new(&start.ticket.key, endpoint.id(), id)),
            endpoint,
            node: Arc::clone(&node),
            ticket: start.ticket.clone(),
        };
        let ((stop, stopped), journal) = (
            oneshot::channel(),
            Journal::new(rendezvous.ticket_file.clone().filter(|_| is_first)),
        );
        let thread = thread::Builder::new().name("network".into());
        let thread = thread.spawn(move || runtime.block_on(network.run(journal, stopped)));
        let thread =
            thread.map_err(|error| Error::launch(format!("cannot start the network: {error}")))?;
        let founds = founds.map(|ranks| (ranks, !start.ticket.others.is_empty()));
        Ok(Self {
            node,
            local_rank,
            founds,
            network: Some((stop, thread)),
        })
    }

    /// Waits for the job to start. If it has started without this rank, the worker is alone until it is let in.
    pub fn worker(&self, timeout: Duration) -> Result<Worker> {
        let is_running = |state: &State| state.members.own.formed.is_some();
        if let Some((ranks, may_have_old_ranks)) = self.founds {
            if may_have_old_ranks {
                log::info!("looking for the ranks of this ticket's last job");
                self.node
                    .wait(FOR_OLD_RANKS, |state| is_running(state).then_some(()));
            }
            self.node.update(|state| state.members.founds = Some(ranks));
        }
        let is_over = |state: &State| {
            // An old address in the first machine's own ticket is no refusal of it.
            let refusal = state.refusal.as_ref().filter(|_| self.founds.is_none());
            is_running(state)
                .then(String::new)
                .or(refusal.map(|reason| format!("the ticket is refused: {reason}")))
        };
        let waited = self.node.wait_for_view(timeout, is_over);
        self.node.update(|state| match waited {
            Err(reason) if !is_running(state) => {
                Err(Error::launch(format!("the job did not start: {reason}")))
            }
            _ if state.members.view.is_none() => {
                (state.members.own.phase, state.came_late) = (Phase::Outside, true);
                Ok(())
            }
            _ => Ok(()),
        })?;
        let communicator = IrohCommunicator::new(Arc::clone(&self.node), self.local_rank);
        let worker = Worker::with_door(communicator, Some(Arc::clone(&self.node) as _))?;
        worker.set_timeout(timeout);
        Ok(worker)
    }

    /// Stays while others train, since they may still need its last messages, or need it to pass theirs on.
    pub fn finish(&self, timeout: Duration) {
        self.node.update(|state| {
            let has_left = state.members.own.has_ended(state.members.id);
            if state.members.own.phase == Phase::Training && !has_left {
                state.members.own.phase = Phase::Finished(state.mailbox.sent.clone());
            }
        });
        self.node.wait(timeout, |state| {
            let (members, view) = (&state.members, state.members.view.as_ref());
            let trains = |(id, peer): (&Id, &Status)| {
                let is_member =
                    view.is_some_and(|view| view.members.contains(id) && !peer.has_left(view));
                is_member && !matches!(peer.phase, Phase::Finished(_)) && !peer.has_ended(*id)
            };
            let is_needed =
                matches!(members.own.phase, Phase::Finished(_)) && members.peers.iter().any(trains);
            (!is_needed).then_some(())
        });
        self.leave(LEFT_EARLY);
    }

    /// This rank's id, and the members of its last view.
    pub fn last_place(&self) -> (Id, Vec<Id>) {
        let members = &self.node.state().members;
        (
            members.id,
            members.view.clone().map_or(Vec::new(), |view| view.members),
        )
    }

    pub fn leave(&self, reason: &str) {
        self.node.update(|state| state.members.depart(reason));
    }
}

impl Drop for Station {
    fn drop(&mut self) {
        self.leave(reason_for_drop());
        if let Some((stop, thread)) = self.network.take() {
            drop(stop);
            drop(thread.join());
        }
    }
}

fn with_causes(error: &(dyn std::error::Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    Vec::from_iter(causes.map(ToString::to_string)).join(": ")
}
