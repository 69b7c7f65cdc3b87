//! A rank's network thread: it dials, answers, moves frames and sends heartbeats.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use iroh::endpoint::{Connection, ConnectionError, Incoming};
use iroh::{Endpoint, EndpointAddr, EndpointId};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::sync::{Semaphore, oneshot};
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};

use super::frame::{CONTROL, Frame, STREAMS};
use super::handshake::{Greeter, Refusal, protocol_of};
use super::journal::Journal;
use super::node::Node;
use super::routes::{Line, Route};
use super::status::Id;
use super::ticket::Ticket;
use crate::BoxError;

const HEARTBEAT: Duration = Duration::from_millis(500);
/// A dial or an answer gets so long, with its greetings.
const HANDSHAKE: Duration = Duration::from_secs(5);
/// At most so many callers are being answered at a time.
const MOST_CALLERS: usize = 64;
/// A rank that nobody has named for so long is no longer dialled.
const FORGOTTEN: Duration = Duration::from_secs(600);
/// The time for a last report to get out.
const FAREWELL: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(super) struct Network {
    pub endpoint: Endpoint,
    pub node: Arc<Node>,
    pub greeter: Arc<Greeter>,
    pub ticket: Ticket,
}

/// An endpoint to dial whenever this rank has no line to it.
struct Contact {
    address: EndpointAddr,
    named: Instant,
    is_being_dialled: bool,
    /// How the last dial has failed: with a refusal, or for want of an answer.
    failure: Option<Option<String>>,
}

impl Contact {
    fn new(address: EndpointAddr) -> Self {
        Self {
            address,
            named: Instant::now(),
            is_being_dialled: false,
            failure: None,
        }
    }
}

impl Network {
    pub async fn run(self, mut journal: Journal, mut stop: oneshot::Receiver<()>) {
        let known = self.ticket.others.iter().chain([&self.ticket.first]);
        let mut contacts = HashMap::from_iter(known.map(|one| (one.id, Contact::new(one.clone()))));
        contacts.remove(&self.endpoint.id());
        let (mut dials, callers) = (JoinSet::new(), Arc::new(Semaphore::new(MOST_CALLERS)));
        let mut beats = interval(HEARTBEAT);
        beats.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                _ = &mut stop => break,
                Some(incoming) = self.endpoint.accept() => self.answer(incoming, &callers),
                Some(Ok((id, failure))) = dials.join_next() => self.note_dial(&mut contacts, id, failure),
                _ = beats.tick() => {
                    let address = self.endpoint.addr();
                    self.node.update(|state| {
                        state.address = address;
                        state.beat();
                    });
                    journal.note(&self.node, &self.ticket);
                    for address in self.due(&mut contacts) {
                        dials.spawn(self.clone().dial(address));
                    }
                }
            }
        }
        journal.close(&self.node, &self.ticket);
        // The others close their lines once they have read that this rank has left.
        let lines = Vec::from_iter(
            self.node
                .state()
                .routes
                .lines
                .values()
                .map(|line| line.connection.clone()),
        );
        let farewell = async {
            for connection in lines {
                connection.closed().await;
            }
        };
        drop(timeout(FAREWELL, farewell).await);
        drop(timeout(FAREWELL / 4, self.endpoint.close()).await);
    }

    /// Notes the ranks that others have named, and returns those to dial now.
    fn due(&self, contacts: &mut HashMap<EndpointId, Contact>) -> Vec<EndpointAddr> {
        let (state, now) = (self.node.state(), Instant::now());
        for (id, address) in state
            .addresses()
            .filter(|(_, address)| address.id != self.endpoint.id())
        {
            let contact = contacts
                .entry(address.id)
                .or_insert_with(|| Contact::new(address.clone()));
            contact.address.addrs.extend(address.addrs.iter().cloned());
            contact.named = now;
            if state.members.departure_of(id).is_some() && address.id != self.ticket.first.id {
                contacts.remove(&address.id);
            }
        }
        let is_cut_off = state.members.own.fault.is_some() || state.members.view.is_none();
        contacts.retain(|&id, contact| {
            is_cut_off || id == self.ticket.first.id || now < contact.named + FORGOTTEN
        });
        let has_line = |id| {
            state
                .routes
                .lines
                .values()
                .any(|line| line.connection.remote_id() == id)
        };
        let due = contacts
            .values_mut()
            .filter(|contact| !contact.is_being_dialled && !has_line(contact.address.id));
        due.map(|contact| {
            contact.is_being_dialled = true;
            contact.address.clone()
        })
        .collect()
    }

    /// Returns how it has failed, if it has.
    async fn dial(self, address: EndpointAddr) -> (EndpointId, Option<Option<String>>) {
        let id = address.id;
        let call = async {
            let connection = self
                .endpoint
                .connect(address, &protocol_of(&self.ticket.key))
                .await?;
            Ok::<_, BoxError>((self.greeter.greet(&connection).await?, connection))
        };
        match timeout(HANDSHAKE, call).await {
            Ok(Ok((peer, connection))) => {
                self.open(peer, connection);
                (id, None)
            }
            Ok(Err(error)) => {
                sleep(HEARTBEAT).await;
                (id, Some(refusal_in(&*error)))
            }
            Err(_) => (id, Some(None)),
        }
    }

    /// A ticket is refused if one machine has turned it away, and no other has taken it.
    fn note_dial(
        &self,
        contacts: &mut HashMap<EndpointId, Contact>,
        id: EndpointId,
        failure: Option<Option<String>>,
    ) {
        if let Some(contact) = contacts.get_mut(&id) {
            (contact.is_being_dialled, contact.failure) = (false, failure);
        }
        let failures =
            Option::<Vec<_>>::from_iter(contacts.values().map(|contact| contact.failure.clone()));
        let refusal = failures.and_then(|all| all.into_iter().flatten().next());
        self.node
            .update(|state| state.refusal = refusal.filter(|_| state.routes.lines.is_empty()));
    }

    fn answer(&self, incoming: Incoming, callers: &Arc<Semaphore>) {
        // A forged address never answers a retry, so it cannot take a place from a true caller.
        if callers.available_permits() < MOST_CALLERS / 2 && !incoming.remote_addr_validated() {
            return drop(incoming.retry());
        }
        let Ok(place) = Arc::clone(callers).try_acquire_owned() else {
            return incoming.ignore();
        };
        let this = self.clone();
        tokio::spawn(async move {
            let call = async {
                let connection = incoming.await?;
                Ok::<_, BoxError>((this.greeter.greet(&connection).await?, connection))
            };
            match timeout(HANDSHAKE, call).await {
                Ok(Ok((peer, connection))) => this.open(peer, connection),
                Ok(Err(error)) => log::debug!("turned a caller away: {error}"),
                Err(_) => log::debug!("turned away a caller that did not greet"),
            }
            drop(place);
        });
    }

    /// Starts the tasks of a connection whose other end has been let in.
    fn open(&self, peer: Id, connection: Connection) {
        let mut tasks = JoinSet::new();
        let queues = std::array::from_fn(|stream| {
            let (queue, frames) = unbounded_channel();
            tasks.spawn(write(connection.clone(), stream, frames));
            queue
        });
        let line = Line {
            peer,
            connection: connection.clone(),
            queues,
            heard: Instant::now(),
        };
        let (route, node) = (
            self.node.update(|state| state.routes.add(line)),
            Arc::clone(&self.node),
        );
        for _ in 0..STREAMS {
            tasks.spawn(read(connection.clone(), route, Arc::clone(&node)));
        }
        tokio::spawn(async move {
            if let Some(Ok(Err(error))) = tasks.join_next().await {
                log::debug!("a connection has ended: {error}");
            }
            node.update(|state| state.routes.close_where(|other, _| other == route));
        });
    }
}

/// The reason, if the other end has answered and turned this rank away.
fn refusal_in(error: &(dyn std::error::Error + 'static)) -> Option<String> {
    use iroh::endpoint::{ConnectError, ConnectingError};

    if let Some(Refusal(reason)) = error.downcast_ref() {
        return Some(reason.clone());
    }
    let cause = match error.downcast_ref()? {
        ConnectError::Connecting {
            source: ConnectingError::ConnectionError { source, .. },
            ..
        }
        | ConnectError::Connection { source, .. } => source,
        _ => return None,
    };
    let code = match cause {
        ConnectionError::TransportError(error) => error.code,
        ConnectionError::ConnectionClosed(close) => close.error_code,
        _ => return None,
    };
    // QUIC gives these codes to the alerts of TLS.
    (0x100..0x200)
        .contains(&u64::from(code))
        .then(|| "the machine at its address runs a job with another ticket or secret".into())
}

async fn write(
    connection: Connection,
    stream: usize,
    mut frames: UnboundedReceiver<Frame>,
) -> Result<(), BoxError> {
    let mut sink = connection.open_uni().await?;
    // Heartbeats go before agreements, and those before gradients.
    sink.set_priority(if stream == CONTROL {
        1
    } else {
        -(stream as i32)
    })?;
    while let Some(frame) = frames.recv().await {
        sink.write_all_chunks(&mut frame.into_chunks()).await?;
    }
    Ok(())
}

async fn read(connection: Connection, route: Route, node: Arc<Node>) -> Result<(), BoxError> {
    let (mut source, mut noted) = (connection.accept_uni().await?, None);
    loop {
        let note = |header: &super::frame::Header| {
            let now = Instant::now();
            if noted.is_none_or(|(from, time)| from != header.from || now > time + HEARTBEAT / 2) {
                noted = Some((header.from, now));
                node.state().note_heard(route, header, now);
            }
        };
        node.receive(Frame::read(&mut source, note).await?)?;
    }
}
