//! Jobs that meet by a ticket, on the loopback. `benches/internet.sh` has cuts, NATs and whole hosts.

#![cfg(all(feature = "iroh", feature = "flex"))]

mod elastic;
mod tickets;

use std::path::PathBuf;
use std::time::Duration;

use burn::prelude::*;
use burn_compress::{BoxError, Error, Rendezvous, Result, Worker, run_iroh, run_threads};
use tempfile::TempDir;

use crate::job::{self, Net, STEPS};
use crate::process::{Role, cast, wait_for};
use crate::support::assert_mentions;

/// The ticket's file of one job.
pub struct Ticket {
    pub file: PathBuf,
    _folder: Option<TempDir>,
}

pub fn on_loopback(rendezvous: Rendezvous) -> Rendezvous {
    rendezvous
        .with_interface([127, 0, 0, 1].into())
        .with_timeout(Duration::from_secs(120))
}

impl Ticket {
    pub fn new() -> Self {
        let folder = TempDir::new().unwrap();
        Self {
            file: folder.path().join("ticket"),
            _folder: Some(folder),
        }
    }

    pub fn at(file: PathBuf) -> Self {
        Self {
            file,
            _folder: None,
        }
    }

    pub fn lead(&self, ranks: usize) -> Rendezvous {
        on_loopback(Rendezvous::lead(ranks).with_ticket_file(&self.file))
    }

    /// It waits for the file.
    pub fn join(&self) -> Rendezvous {
        wait_for(|| self.file.exists().then_some(()));
        on_loopback(Rendezvous::join().with_ticket_file(&self.file))
    }

    /// Each rank's result, with a call of the launcher for each.
    pub fn run<T: Send>(
        &self,
        ranks: usize,
        work: impl Fn(Worker) -> Result<T, BoxError> + Sync,
    ) -> Vec<Result<T>> {
        std::thread::scope(|scope| {
            let rank = |index| {
                let work = &work;
                scope.spawn(move || {
                    run_iroh(
                        &if index == 0 {
                            self.lead(ranks)
                        } else {
                            self.join()
                        },
                        work,
                    )
                })
            };
            let threads = Vec::from_iter((0..ranks).map(rank));
            threads
                .into_iter()
                .map(|thread| Ok(thread.join().unwrap()?.remove(0)))
                .collect()
        })
    }
}

#[test]
fn every_mode_has_the_bits_that_it_has_on_threads() {
    let modes = job::every_mode();
    let work = |worker: Worker| {
        let train =
            |config| job::train(&worker, (config, Net::fixed(&Device::flex())), None, STEPS);
        Ok((
            worker.rank(),
            modes.iter().map(train).collect::<Result<Vec<_>, _>>()?,
        ))
    };
    let mut results = Vec::from_iter(Ticket::new().run(3, work).into_iter().map(Result::unwrap));
    results.sort();
    assert!(results == run_threads(3, work).unwrap());
}

#[test]
fn long_messages_arrive_whole_and_local_ranks_count_up() {
    let work = |worker: Worker| {
        let own =
            Tensor::<1, Int>::arange(0..3_000_000, &Device::flex()).float() * worker.rank() as f32;
        let all = worker.gather(own.unsqueeze::<2>())?.narrow(1, 2_999_999, 1);
        Ok((
            worker.rank(),
            worker.local_rank(),
            crate::support::values::<f32, 2>(all),
        ))
    };
    let ticket = Ticket::new();
    let expected = [0, 1].map(|rank| (rank, rank, vec![0.0, 2_999_999.0]));
    assert_eq!(
        run_iroh(&ticket.lead(2).with_local_ranks(2), work).unwrap(),
        expected
    );
}

#[test]
fn every_rank_hears_why_one_has_failed_or_left() {
    let results = Ticket::new().run(3, |worker| match worker.rank() {
        1 => Err("its disk is full".into()),
        _ => Ok(worker.barrier()?),
    });
    for result in results {
        let error = result.unwrap_err();
        assert!(
            matches!(error, Error::RankFailed { rank: 1, .. }),
            "{error}"
        );
        assert_mentions(error, &["its disk is full"]);
    }
    let results = Ticket::new().run(2, |worker| {
        Ok((0..=worker.rank()).try_for_each(|_| worker.barrier())?)
    });
    assert!(results[0].is_ok());
    assert_mentions(
        results[1].as_ref().unwrap_err(),
        &["rank 0", "finished while"],
    );
}

#[test]
fn a_job_that_does_not_fill_says_how_many_came() {
    let rendezvous = Ticket::new();
    let rendezvous = rendezvous
        .lead(3)
        .with_local_ranks(2)
        .with_timeout(Duration::from_secs(3));
    assert_mentions(
        run_iroh(&rendezvous, |_| Ok(())).unwrap_err(),
        &["2 of 3 ranks have come"],
    );
    assert_mentions(
        run_iroh(&rendezvous.clone().with_local_ranks(4), |_| Ok(())).unwrap_err(),
        &["local ranks"],
    );
    assert_mentions(
        run_iroh(&rendezvous.with_relay("relay"), |_| Ok(())).unwrap_err(),
        &["no URL"],
    );
}

#[test]
fn a_launcher_starts_the_ranks_in_its_order_and_another_secret_is_refused() {
    let cast = cast!(|role: &Role| {
        let work = |worker: Worker| {
            Ok((
                worker.rank(),
                worker.local_rank(),
                worker.mean([worker.rank() as f64], 1)?,
            ))
        };
        let result = run_iroh(&on_loopback(Rendezvous::from_launcher()), work);
        role.report(
            &role.name,
            format!("{:?}", result.map_err(|error| error.to_string())),
        );
    });
    let port = std::net::UdpSocket::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port();
    let start = |name: &str, secret: &str, own: &[&str]| {
        let shared = [
            format!("MASTER_PORT={port}"),
            format!("BURN_COMPRESS_SECRET={secret}"),
        ];
        let prefix = [
            &["env", "MASTER_ADDR=127.0.0.1", &shared[0], &shared[1]],
            own,
        ]
        .concat();
        cast.start(&prefix, name)
    };
    let (secret, result) = ("0123456789abcdef0123456789abcdef", |name| {
        wait_for(|| cast.take(name))
    });
    let _first = start(
        "torchrun",
        secret,
        &["RANK=0", "WORLD_SIZE=3", "LOCAL_RANK=0"],
    );
    let _last = start(
        "slurm",
        secret,
        &["SLURM_PROCID=2", "SLURM_NTASKS=3", "SLURM_LOCALID=5"],
    );
    let _stranger = start(
        "stranger",
        &secret.replace('0', "1"),
        &["RANK=1", "WORLD_SIZE=3"],
    );
    assert_mentions(result("stranger"), &["refused", "another ticket or secret"]);
    let _short = start("short", "password", &["RANK=1", "WORLD_SIZE=3"]);
    assert_mentions(result("short"), &["BURN_COMPRESS_SECRET", "20 characters"]);
    let _middle = start(
        "pod",
        secret,
        &["JOB_COMPLETION_INDEX=1", "WORLD_SIZE=3", "LOCAL_RANK=1"],
    );
    assert_eq!(
        ["torchrun", "pod", "slurm"].map(result),
        [
            "Ok([(0, 0, [1.0])])",
            "Ok([(1, 1, [1.0])])",
            "Ok([(2, 5, [1.0])])"
        ]
    );
}
