//! The transport over the internet: QUIC connections from iroh, among ranks that come and go.

mod communicator;
mod congestion;
mod frame;
mod fuzzing;
mod handshake;
mod journal;
mod mailbox;
mod members;
mod network;
mod node;
mod rendezvous;
mod routes;
mod seat;
mod station;
mod status;
#[cfg(test)]
mod tests;
mod ticket;

use std::collections::BTreeSet;
use std::sync::Mutex;

use iroh::TransportAddr;

pub use self::rendezvous::Rendezvous;
use self::station::Station;
use self::ticket::Ticket;
use super::launch::on_threads;
use super::lock;
use crate::error::culprit;
use crate::{BoxError, Error, Result, Worker};

/// Runs `work` as this machine's ranks of a job over any network, and returns their results in their local order.
///
/// `work` is the closure that [`run_threads`](crate::run_threads) takes, and gives the same bits. Only holders of the
/// job's ticket get in, and all traffic is encrypted.
///
/// A rank that comes after the start [is joining](Worker::is_joining): it runs `work` alone, until a
/// [`TrainingLoop`](crate::TrainingLoop) or a Learner gets it let in between two steps.
///
/// # Errors
///
/// [`Error::InvalidSetting`] for a damaged ticket, and [`Error::Launch`] if the job turns it away or does not start in
/// time. Otherwise [`Error::RankFailed`] with the cause and the rank at fault. A rank here that the others have gone on
/// without is left out of the results.
///
/// # Example
///
/// ```
/// use burn_compress::{Rendezvous, Worker, run_iroh};
///
/// let ticket = tempfile::NamedTempFile::new()?;
/// let work = |worker: Worker| Ok(worker.mean([worker.rank() as f64], 1)?);
/// // Another machine would take `Rendezvous::join()`, with a copy of the file.
/// let rendezvous = Rendezvous::lead(2).with_ticket_file(ticket.path()).with_local_ranks(2);
/// let means = run_iroh(&rendezvous.with_interface([127, 0, 0, 1].into()), work)?;
/// assert_eq!(means, [[0.5]; 2]);
/// # Ok::<(), burn_compress::BoxError>(())
/// ```
pub fn run_iroh<T, F>(rendezvous: &Rendezvous, work: F) -> Result<Vec<T>>
where
    T: Send,
    F: Fn(Worker) -> Result<T, BoxError> + Sync,
{
    let mut start = rendezvous.start()?;
    let known = start.ticket.first.addrs.clone();
    let open = |index| Station::open(rendezvous, &mut start, index);
    let stations = Result::<Vec<_>>::from_iter((0..rendezvous.local_ranks).map(open))?;
    if start.founds.is_some() && start.rank.is_none() {
        publish(&start.ticket, rendezvous, &known)?;
    }

    let seen = Mutex::new(vec![(0, Vec::new()); stations.len()]);
    let run = |index: usize, station: Station| {
        let worker = station.worker(rendezvous.timeout)?;
        let result = worker.run_caught(&work);
        // Its results would be those of one rank, and pass for those of the job.
        let result = result.and_then(|value| Ok(worker.refuse_outsider().map(|()| value)?));
        match &result {
            Ok(_) => station.finish(worker.timeout()),
            Err(error) => station.leave(&error.to_string()),
        }
        lock(&seen)[index] = station.last_place();
        result.map_err(|cause| match worker.is_joining() || worker.is_newcomer() {
            true => Error::launch(format!("cannot join the job: {cause}")),
            false => Error::blame(worker.rank(), cause),
        })
    };
    let results = on_threads("local rank", stations, run, Error::launch);

    let seen = lock(&seen);
    let last = results
        .iter()
        .position(Result::is_ok)
        .map(|index| &seen[index].1);
    let counts = |(index, result): &(usize, Result<T>)| {
        result.is_ok() || last.is_none_or(|last| last.contains(&seen[*index].0))
    };
    let mut results = Vec::from_iter(
        results
            .into_iter()
            .enumerate()
            .filter(counts)
            .map(|(_, result)| result),
    );
    // A rank that only passes on another's failure is not the cause.
    let is_cause = |result: &Result<T>| matches!(result, Err(Error::RankFailed { cause, .. }) if culprit(cause).is_none());
    if let Some(index) = results.iter().position(is_cause) {
        results.swap(0, index);
    }
    results.into_iter().collect()
}

/// Gives out the first machine's ticket. `known` are its addresses in the ticket that it was given, if any.
fn publish(
    ticket: &Ticket,
    rendezvous: &Rendezvous,
    known: &BTreeSet<TransportAddr>,
) -> Result<()> {
    let written = rendezvous
        .ticket_file
        .as_ref()
        .map(|file| ticket.write(file));
    if known.is_empty() {
        return written.unwrap_or_else(|| {
            print!("{}", ticket.to_text());
            Ok(())
        });
    }
    // The ticket that the others have still works, also from a file that cannot be written, unless it leads elsewhere.
    if !known.is_subset(&ticket.first.addrs) {
        let remedy = match written {
            Some(Ok(())) => "copy its file to them again".into(),
            Some(Err(error)) => format!("they need a new one, which could not be written: {error}"),
            None => "start this machine without a ticket, and give them the new one".into(),
        };
        log::warn!(
            "this machine no longer has every address that its ticket had; if the others cannot reach it, {remedy}"
        );
    }
    Ok(())
}
