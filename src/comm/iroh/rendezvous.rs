//! How this machine finds the others of its job.

use std::env;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use iroh::{RelayUrl, SecretKey, TransportAddr};

use super::members::MOST_RANKS;
use super::ticket::{Ticket, in_file};
use crate::comm::launcher::{number, refuse_separate_runs};
use crate::{Error, Result};

const TICKET: &str = "BURN_COMPRESS_TICKET";
const SECRET: &str = "BURN_COMPRESS_SECRET";
/// Anyone who sees a handshake can try secrets against it, as fast as they like.
const FEWEST_SECRET_BYTES: usize = 20;

/// Says how [`run_iroh`](crate::run_iroh) finds the other machines of its job.
///
/// By default a rank talks only to the addresses in the ticket and to the ranks that it meets there. It uses
/// no relay, no address lookup and no port mapping.
#[derive(Clone, Debug)]
#[must_use]
pub struct Rendezvous {
    role: Role,
    pub(super) ticket_file: Option<PathBuf>,
    pub(super) local_ranks: usize,
    pub(super) port: u16,
    pub(super) interface: Option<IpAddr>,
    pub(super) public_address: Option<SocketAddr>,
    relay: Option<String>,
    pub(super) timeout: Duration,
}

#[derive(Clone, Copy, Debug)]
enum Role {
    Lead(usize),
    Join,
    Launched,
}

/// What a process knows before its first packet.
pub(super) struct Start {
    pub ticket: Ticket,
    /// On the first machine, how many ranks a new job starts with.
    pub founds: Option<usize>,
    /// What a launcher has given this process.
    pub rank: Option<usize>,
    pub local_rank: Option<usize>,
}

impl Rendezvous {
    fn new(role: Role) -> Self {
        Self {
            role,
            ticket_file: None,
            local_ranks: 1,
            port: 0,
            interface: None,
            public_address: None,
            relay: None,
            timeout: Duration::from_secs(600),
        }
    }

    /// For the first machine. It makes the ticket, and the job starts once it has so many `ranks`, its own included.
    ///
    /// It writes the ticket to the [file](Self::with_ticket_file), or else prints it. If it is given a ticket as
    /// for [`join`](Self::join), it keeps that, and joins its job if that is still running.
    pub fn lead(ranks: usize) -> Self {
        Self::new(Role::Lead(ranks))
    }

    /// For any other machine, before the job starts or after. It reads the ticket from the
    /// [file](Self::with_ticket_file), or else from the variable `BURN_COMPRESS_TICKET`.
    pub fn join() -> Self {
        Self::new(Role::Join)
    }

    /// For one process of `torchrun --no-python`, Slurm's `srun` or an indexed job of Kubernetes. It takes no ticket.
    ///
    /// | Variable | Says |
    /// |---|---|
    /// | `BURN_COMPRESS_SECRET` | The same random text for all ranks, of at least 20 characters |
    /// | `MASTER_ADDR`, `MASTER_PORT` | The host of rank 0, and a UDP port for it. The default port is 29500 |
    /// | `RANK`, `SLURM_PROCID` or `JOB_COMPLETION_INDEX` | This rank |
    /// | `WORLD_SIZE` or `SLURM_NTASKS` | How many the job starts with |
    pub fn from_launcher() -> Self {
        Self::new(Role::Launched)
    }

    /// Where the ticket is. Each machine notes the other ranks in its file, so any copy outlives the first machine.
    pub fn with_ticket_file(mut self, file: impl Into<PathBuf>) -> Self {
        self.ticket_file = Some(file.into());
        self
    }

    /// How many ranks run in this process, each on a thread. Give one for each GPU. The default is 1.
    pub fn with_local_ranks(mut self, ranks: usize) -> Self {
        self.local_ranks = ranks;
        self
    }

    /// The UDP port of this process's first rank, for a firewall that opens only that. By default any free one does.
    pub fn with_port(mut self, port: u16) -> Self {
        self.port = port;
        self
    }

    /// Uses only the network interface with this address. By default all are used.
    pub fn with_interface(mut self, address: IpAddr) -> Self {
        self.interface = Some(address);
        self
    }

    /// Where others reach this machine, if none of its interfaces has that address, as in most clouds. Its port is
    /// also the default of [`with_port`](Self::with_port).
    pub fn with_public_address(mut self, address: SocketAddr) -> Self {
        self.public_address = Some(address);
        self
    }

    /// The URL of an `iroh-relay`, for machines of which none has an open port. The ticket passes it on. A relay
    /// sees who talks to whom, and only encrypted bytes.
    pub fn with_relay(mut self, url: impl Into<String>) -> Self {
        self.relay = Some(url.into());
        self
    }

    /// Bounds the wait for the start, and for each exchange. A rank that is cut off or comes late waits twice as
    /// long to be let in. The default is ten minutes. A lost rank is found within ten seconds whatever this is.
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    pub(super) fn start(&self) -> Result<Start> {
        let mut start = match self.role {
            Role::Lead(ranks) => {
                refuse_separate_runs("use `Rendezvous::from_launcher` in place of `lead`")?;
                let ticket = self
                    .given_ticket()?
                    .unwrap_or_else(|| Ticket::new(SecretKey::generate()));
                Start {
                    ticket,
                    founds: Some(ranks),
                    rank: None,
                    local_rank: None,
                }
            }
            Role::Join => Start {
                ticket: self
                    .given_ticket()?
                    .ok_or_else(|| match &self.ticket_file {
                        Some(file) => in_file(
                            file,
                            "there is none; copy the file that the first machine has written",
                        ),
                        None => Error::setting("ticket", format!("name its file, or set {TICKET}")),
                    })?,
                founds: None,
                rank: None,
                local_rank: None,
            },
            Role::Launched => self.launched()?,
        };
        let ranks = start.founds.unwrap_or(MOST_RANKS);
        if !(1..=MOST_RANKS).contains(&ranks) {
            return Err(Error::setting(
                "rank count",
                format!("it must be from 1 to {MOST_RANKS}"),
            ));
        }
        if !(1..=ranks).contains(&self.local_ranks) {
            return Err(Error::setting(
                "local ranks",
                format!("they must be from 1 to the job's {ranks}"),
            ));
        }
        if let Some(url) = &self.relay {
            let relay = url
                .parse::<RelayUrl>()
                .ok()
                .filter(|url| ["http", "https"].contains(&url.scheme()));
            let fault = || {
                Error::setting(
                    "relay",
                    format!("`{url}` is no URL such as https://relay.example.org"),
                )
            };
            start.ticket.relay = Some(relay.ok_or_else(fault)?);
        }
        Ok(start)
    }

    fn given_ticket(&self) -> Result<Option<Ticket>> {
        if let Some(file) = &self.ticket_file {
            return Ticket::read(file);
        }
        let ticket = env::var_os(TICKET).map(|text| Ticket::parse(text.as_encoded_bytes()));
        ticket
            .transpose()
            .map_err(|reason| Error::setting("ticket", format!("in {TICKET}, {reason}")))
    }

    fn launched(&self) -> Result<Start> {
        let first_of = |names: &[&str]| {
            let found = names.iter().find_map(|name| number(name));
            found.ok_or_else(|| {
                Error::launch(format!(
                    "the launcher has set no number in any of {names:?}"
                ))
            })
        };
        let rank = first_of(&["RANK", "SLURM_PROCID", "JOB_COMPLETION_INDEX"])?;
        let ranks = first_of(&["WORLD_SIZE", "SLURM_NTASKS"])?;
        let secret = env::var(SECRET).unwrap_or_default();
        if secret.trim().len() < FEWEST_SECRET_BYTES {
            return Err(Error::launch(format!(
                "set {SECRET} on all ranks to one random text of at least {FEWEST_SECRET_BYTES} characters, as from \
                 `openssl rand -hex 32`"
            )));
        }
        if self.local_ranks > 1 || self.ticket_file.is_some() {
            return Err(Error::setting(
                "rendezvous",
                "a launcher starts one rank in each process, and takes no ticket",
            ));
        }
        let key = blake3::derive_key(
            "burn-compress ticket from a secret",
            secret.trim().as_bytes(),
        );
        let mut ticket = Ticket::new(key.into());
        let port = env::var("MASTER_PORT").map_or(Ok(29500), |port| port.trim().parse());
        ticket.port =
            port.map_err(|error| Error::launch(format!("MASTER_PORT is no port: {error}")))?;
        if rank > 0 {
            let host = env::var("MASTER_ADDR")
                .map_err(|_| Error::launch("set MASTER_ADDR to the host of rank 0"))?;
            ticket.first.addrs.extend(
                self.resolve(host.trim(), ticket.port)?
                    .map(TransportAddr::Ip),
            );
        }
        Ok(Start {
            ticket,
            founds: (rank == 0).then_some(ranks),
            rank: Some(rank),
            local_rank: first_of(&["LOCAL_RANK", "SLURM_LOCALID"]).ok(),
        })
    }

    /// Kubernetes knows a pod's name only once that pod runs.
    fn resolve(&self, host: &str, port: u16) -> Result<impl Iterator<Item = SocketAddr>> {
        let (start, mut is_first) = (Instant::now(), true);
        loop {
            let fault = match (host, port).to_socket_addrs() {
                Ok(addresses) => return Ok(addresses),
                Err(error) => format!("MASTER_ADDR `{host}` cannot be looked up: {error}"),
            };
            if start.elapsed() >= self.timeout {
                return Err(Error::launch(fault));
            }
            if std::mem::take(&mut is_first) {
                log::warn!("waiting: {fault}");
            }
            std::thread::sleep(Duration::from_secs(1));
        }
    }
}
