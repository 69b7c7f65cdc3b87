//! The flags for a job whose machines find each other by a ticket, and its start.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use burn_compress::{BoxError, Worker};

#[derive(Debug, clap::Args)]
#[cfg_attr(not(feature = "iroh"), allow(dead_code))]
pub struct Internet {
    /// Be the first machine: make a ticket, and start once the job has so many ranks. Needs the Cargo feature `iroh`.
    #[arg(long, value_name = "RANKS", group = "role")]
    lead: Option<usize>,

    /// Join the ticket's job, before its start or after.
    #[arg(long, group = "role")]
    join: bool,

    /// Be one process of torchrun, Slurm or Kubernetes, with the secret in BURN_COMPRESS_SECRET.
    #[arg(long, group = "role", conflicts_with = "ticket")]
    launched: bool,

    /// The ticket's file. Without it, --lead prints the ticket, and --join reads BURN_COMPRESS_TICKET.
    #[arg(long, value_name = "FILE", requires = "role")]
    ticket: Option<PathBuf>,

    /// The UDP port to listen on. [default: any]
    #[arg(long, requires = "role")]
    port: Option<u16>,

    /// Where the others reach this machine, if that is none of its own addresses.
    #[arg(long, value_name = "IP:PORT", requires = "role")]
    address: Option<SocketAddr>,

    /// Use only the network interface with this address.
    #[arg(long, value_name = "IP", requires = "role")]
    interface: Option<std::net::IpAddr>,

    /// An iroh-relay of yours, for machines of which none has an open port.
    #[arg(long, value_name = "URL", requires = "role")]
    relay: Option<String>,
}

impl Internet {
    pub fn is_on(&self) -> bool {
        self.lead.is_some() || self.join || self.launched
    }

    /// Runs so many `workers` here, unless a launcher starts each in a process.
    #[cfg(feature = "iroh")]
    pub fn run<T: Send>(
        &self,
        (workers, timeout): (usize, Duration),
        work: impl Fn(Worker) -> Result<T, BoxError> + Sync,
    ) -> Result<Vec<T>> {
        use burn_compress::{Rendezvous, run_iroh};

        let mut rendezvous = match self.lead {
            Some(ranks) => Rendezvous::lead(ranks).with_local_ranks(workers),
            None if self.join => Rendezvous::join().with_local_ranks(workers),
            None => Rendezvous::from_launcher(),
        };
        rendezvous = self
            .ticket
            .iter()
            .fold(rendezvous, Rendezvous::with_ticket_file);
        rendezvous = self
            .port
            .into_iter()
            .fold(rendezvous, Rendezvous::with_port);
        rendezvous = self
            .address
            .into_iter()
            .fold(rendezvous, Rendezvous::with_public_address);
        rendezvous = self
            .interface
            .into_iter()
            .fold(rendezvous, Rendezvous::with_interface);
        rendezvous = self.relay.iter().fold(rendezvous, Rendezvous::with_relay);
        Ok(run_iroh(&rendezvous.with_timeout(timeout), work)?)
    }

    #[cfg(not(feature = "iroh"))]
    pub fn run<T>(
        &self,
        _: (usize, Duration),
        _: impl Fn(Worker) -> Result<T, BoxError>,
    ) -> Result<Vec<T>> {
        anyhow::bail!("--lead, --join and --launched need a build with `--features iroh`")
    }
}
