//! Real ranks under `mpirun`: the same results as threads, and no way to hang.

#![cfg(all(unix, feature = "mpi", feature = "flex"))]

use std::time::Duration;

use burn::prelude::*;
use burn_compress::mpi::topology::Color;
use burn_compress::mpi::traits::{Communicator as _, Destination, Source};
use burn_compress::mpi::{self, Threading};
use burn_compress::{BoxError, Communicator, MpiCommunicator, Worker, run_mpi, run_threads};

use crate::backward::{Stack, in_waves};
use crate::job::{self, Net, STEPS};
use crate::mpirun::{launched_rank, mpi_is, mpirun, over_tcp};
use crate::process::{Cast, Role, cast, signal, wait_for};
use crate::recovery::train_stack;
use crate::support::{Bag, adam, assert_mentions, small_config};

const PATIENT: Duration = Duration::from_secs(200);
const IMPATIENT: Duration = Duration::from_secs(2);

fn every_mode(worker: &Worker, role: Option<&Role>) -> Result<String, BoxError> {
    let stop = role.map_or(STEPS, |role| role.name.parse().unwrap());
    let run = |(index, config)| {
        let folder = role.map(|role| role.folder.join(format!("mode {index}")));
        job::train(
            worker,
            (config, Net::fixed(&Device::flex())),
            folder.as_deref(),
            stop,
        )
    };
    let models: Result<Vec<_>, _> = job::every_mode().iter().enumerate().map(run).collect();
    Ok(format!("{:?}", models?))
}

#[test]
fn ranks_that_stop_and_resume_give_the_bits_of_unbroken_threads() {
    let cast = cast!(|role| {
        let result = run_mpi(PATIENT, |worker| {
            assert_eq!((worker.size(), worker.local_rank()), (3, worker.rank()));
            every_mode(&worker, Some(role))
        });
        role.report(&launched_rank().to_string(), result.unwrap());
    });
    cast.succeed(&mpirun("3"), "3");
    cast.succeed(&over_tcp("3"), &STEPS.to_string());
    let threads = run_threads(3, |worker| every_mode(&worker, None)).unwrap();
    for (rank, expected) in threads.into_iter().enumerate() {
        assert!(
            cast.take(&rank.to_string()) == Some(expected),
            "rank {rank}"
        );
    }
}

/// The weights after overlapped steps, and after steps in two levels.
fn overlapped_and_in_two_levels(worker: &Worker) -> Result<String, BoxError> {
    let overlapped = train_stack(worker, &Device::flex(), |_| {})?;
    let mut optim = adam(&in_waves("1bit").with_two_level(true), worker);
    let mut model = Stack::new(&Device::flex());
    for step in 0..3 {
        let loss = model.loss(&[0, 1, 2, 3], 10 * step + worker.rank(), false);
        let gradients = optim.backward(loss, &model)?;
        model = optim.step(0.01, model, gradients)?;
    }
    Ok(format!("{overlapped:?} {:?}", job::bits(&model)))
}

#[test]
fn overlap_and_two_levels_give_the_bits_of_threads() {
    let cast = cast!(|role| {
        let result = run_mpi(PATIENT, |worker| overlapped_and_in_two_levels(&worker));
        role.report(&launched_rank().to_string(), result.unwrap());
    });
    cast.succeed(&mpirun("3"), "any");
    let threads = run_threads(3, |worker| overlapped_and_in_two_levels(&worker)).unwrap();
    let ranks = ["0", "1", "2"].map(|rank| cast.take(rank).unwrap());
    assert!(ranks == *threads);
}

#[test]
fn with_no_launcher_it_is_one_rank_and_runs_once() {
    let cast = cast!(|role| {
        assert_eq!(run_mpi(PATIENT, |worker| Ok(worker.size())).unwrap(), 1);
        role.report("again", run_mpi(PATIENT, |_| Ok(())).unwrap_err());
    });
    cast.succeed(&[], "alone");
    assert_mentions(cast.take("again").unwrap(), &["only once"]);
}

#[test]
fn a_second_try_ends_the_mpi_that_the_first_left_running() {
    let cast = cast!(|_| {
        assert!(run_mpi::<(), _>(PATIENT, |_| Err("diverged".into())).is_err());
        run_mpi(PATIENT, |worker| Ok(worker.barrier()?)).unwrap();
        assert!(mpi::is_finalized());
    });
    cast.succeed(&mpirun("2"), "retry");
}

#[test]
fn a_users_communicator_works_beside_the_users_messages() {
    let cast = cast!(|role| {
        let (universe, _) = mpi::initialize_with_threading(Threading::Multiple).unwrap();
        let world = universe.world();
        let pair = world
            .split_by_color(Color::with_value(world.rank() % 2))
            .unwrap();
        let worker = Worker::new(MpiCommunicator::new(&pair, PATIENT).unwrap()).unwrap();
        assert_eq!(
            (worker.rank(), worker.size()),
            (world.rank() as usize / 2, 2)
        );
        assert_eq!(worker.pick_device(&[0, 1, 2, 3]).unwrap(), world.rank());

        let partner = pair.process_at_rank(1 - pair.rank());
        partner.send(&world.rank());
        let [mean] = worker.mean([world.rank().into()], 1).unwrap();
        assert_eq!(partner.receive::<i32>().0, (world.rank() + 2) % 4);
        // It leaves running the MPI that it did not start.
        let size = run_mpi(PATIENT, |worker| Ok(worker.size())).unwrap();
        worker.barrier().unwrap();
        let again = MpiCommunicator::new(&pair, PATIENT).unwrap();
        assert_eq!(again.run(|worker| Ok(worker.size())).unwrap(), 2);
        role.report(&world.rank().to_string(), format!("{mean} of {size}"));
    });
    cast.succeed(&mpirun("4"), "pairs");
    let reports = ["0", "1", "2", "3"].map(|rank| cast.take(rank).unwrap());
    assert_eq!(reports, ["1 of 4", "2 of 4", "1 of 4", "2 of 4"]);
}

#[test]
fn mpi_that_has_no_threads_or_has_ended_is_refused() {
    let cast = cast!(|role| {
        let threading = if role.name == "single" {
            Threading::Single
        } else {
            Threading::Serialized
        };
        let (universe, _) = mpi::initialize_with_threading(threading).unwrap();
        let communicator = MpiCommunicator::new(&universe.world(), PATIENT);
        drop(universe);
        let used = communicator
            .and_then(Worker::new)
            .and_then(|worker| worker.barrier());
        role.report("error", used.unwrap_err());
    });
    for (role, cause) in [
        ("single", "Threading::Serialized"),
        ("ended", "MPI is not running"),
    ] {
        cast.succeed(&mpirun("2"), role);
        assert_mentions(cast.take("error").unwrap(), &[cause]);
    }
}

#[test]
fn ending_mpi_fails_an_exchange_that_is_under_way() {
    let cast = cast!(|role| {
        let (universe, _) = mpi::initialize_with_threading(Threading::Multiple).unwrap();
        let mut communicator = MpiCommunicator::new(&universe.world(), PATIENT).unwrap();
        if communicator.rank() > 0 {
            return drop(universe);
        }
        let waiting = std::thread::spawn(move || {
            communicator.exchange(&[&[], &[]], &mut [vec![], vec![]], PATIENT)
        });
        std::thread::sleep(Duration::from_millis(100));
        drop(universe);
        role.report("error", waiting.join().unwrap().unwrap_err());
    });
    cast.succeed(&mpirun("2"), "any");
    assert_mentions(cast.take("error").unwrap(), &["MPI is not running"]);
}

/// It takes about 6 GB of memory.
#[test]
fn messages_of_any_length_arrive_whole() {
    const PIECE: usize = 60 << 10;
    let cast = cast!(|role| {
        let (universe, _) = mpi::initialize_with_threading(Threading::Multiple).unwrap();
        let mut communicator = MpiCommunicator::new(&universe.world(), PATIENT).unwrap();
        let (rank, mut incoming) = (communicator.rank(), vec![Vec::new(); 2]);
        for lens in [
            [0, 1],
            [PIECE, PIECE - 1],
            [3, PIECE + 1],
            [20 * PIECE, 20 * PIECE + 1],
            [(1 << 31) + 5, 0],
            [7, 7],
        ] {
            // Mostly pages that are never written, and so take no memory.
            let message = |sender: usize| {
                let mut bytes = vec![0; lens[sender]];
                for index in (0..bytes.len()).rev().step_by(1_000_003) {
                    bytes[index] = (index % 251 + sender) as u8 | 1;
                }
                bytes
            };
            communicator
                .exchange(&[message(rank).as_slice(); 2], &mut incoming, PATIENT)
                .unwrap();
            assert!(incoming[1 - rank] == message(1 - rank), "{lens:?}");
        }
        role.report(&rank.to_string(), "whole");
    });
    cast.succeed(&mpirun("2"), "large");
    assert!(cast.take("0").is_some() && cast.take("1").is_some());
}

#[test]
#[cfg(target_os = "linux")]
fn a_waiting_rank_leaves_its_core_free() {
    let cast = cast!(|role| {
        // User and system time of the process, in hundredths of a second.
        let ticks = || {
            let stat = std::fs::read_to_string("/proc/self/stat").unwrap();
            let fields = stat.rsplit_once(')').unwrap().1.split_whitespace();
            fields
                .skip(11)
                .take(2)
                .map(|field| field.parse::<u64>().unwrap())
                .sum::<u64>()
        };
        let wait = |worker: Worker| {
            worker.barrier()?;
            let before = ticks();
            std::thread::sleep(Duration::from_secs(3 * worker.rank() as u64));
            worker.barrier()?;
            role.report(&worker.rank().to_string(), ticks() - before);
            Ok(())
        };
        run_mpi(PATIENT, wait).unwrap();
    });
    cast.succeed(&over_tcp("2"), "wait");
    let ticks: u64 = cast.take("0").unwrap().parse().unwrap();
    assert!(
        ticks < 60,
        "it used {ticks} of the 300 ticks that it waited"
    );
}

/// Rank 1 of 3 commits the fault that the role names. The others report their errors.
fn train_with_a_fault(role: &Role) {
    let (fault, is_faulty) = (role.name.as_str(), launched_rank() == 1);
    let strikes = |name| is_faulty && fault == name;
    let raise = |name| {
        signal(name, std::process::id());
        // The signal may reach this thread a moment later.
        std::thread::sleep(PATIENT);
    };
    if strikes("stop before the start") {
        raise("STOP");
    }
    let to_start = if fault == "stop before the start" {
        IMPATIENT
    } else {
        PATIENT
    };
    let result = run_mpi(to_start, |worker| {
        let codec = if strikes("other settings") {
            "2bit"
        } else {
            "1bit"
        };
        let config = small_config(codec).with_delay(fault == "stop in a delayed step");
        let mut optim = config.init(burn::optim::SgdConfig::new().init(), &worker)?;
        let mut model = Bag::new(&[5, 20_000], &Device::flex());
        for step in 0..4 {
            if step == 2 && (fault.starts_with("stop") || fault == "kill") {
                // Not earlier: a busy machine may be slow to start.
                worker.set_timeout(IMPATIENT);
            }
            match fault {
                _ if !is_faulty || step != 2 => {}
                "stop" | "stop in a delayed step" => raise("STOP"),
                "kill" => raise("KILL"),
                "panic" => panic!("out of cheese"),
                "error" => return Err("no such file".into()),
                "finish early" => return Ok(()),
                _ => {}
            }
            let gradients = model.random_gradients(worker.rank(), step);
            model = optim.step(0.1, model, gradients)?;
        }
        if strikes("stop before the end") {
            raise("STOP");
        }
        if strikes("error at the end") {
            return Err("no such file".into());
        }
        Ok(())
    });
    let error = result.unwrap_err();
    role.report(&launched_rank().to_string(), &error);
    // The launcher ends the job at the first exit, so that waits for both bystanders.
    wait_for(|| {
        ["0", "2"]
            .iter()
            .all(|rank| role.folder.join(rank).exists())
            .then_some(())
    });
    std::process::exit(1);
}

/// What ranks 0 and 2 reported and what the job printed. It must have ended, and as a failure.
fn outcome(cast: &Cast, launcher: &[&str], fault: &str) -> ([String; 2], String) {
    let (status, output) = cast.start(launcher, fault).finish();
    assert!(!status.success(), "{fault}: {output}");
    (
        ["0", "2"].map(|rank| cast.take(rank).unwrap_or_default()),
        output,
    )
}

#[test]
fn a_rank_that_fails_or_differs_is_named() {
    let cast = cast!(train_with_a_fault);
    for (fault, parts) in [
        ("panic", ["rank 1 is gone", "out of cheese"]),
        ("error", ["rank 1 is gone", "no such file"]),
        ("error at the end", ["rank 1 is gone", "no such file"]),
        ("finish early", ["rank 1 is gone", "finished"]),
        ("other settings", ["rank 1 differs", "2bit"]),
    ] {
        for error in outcome(&cast, &over_tcp("3"), fault).0 {
            assert_mentions(&error, &parts);
            assert_mentions(error, &["rank 1 failed"]);
        }
    }
}

#[test]
fn a_stopped_rank_is_named_at_the_deadline() {
    let cast = cast!(train_with_a_fault);
    for (launcher, fault, cause) in [
        (
            mpirun("3"),
            "stop",
            "rank 1 failed: no message from ranks [1] within 2s",
        ),
        (over_tcp("3"), "stop before the end", "ranks [1] within 2s"),
        (
            over_tcp("3"),
            "stop before the start",
            "MPI did not start within 2s",
        ),
    ] {
        for error in outcome(&cast, &launcher, fault).0 {
            assert_mentions(error, &[cause]);
        }
    }
    // Stopped in mid-exchange, it may hold up one bystander, which is then silent to the other.
    for error in outcome(&cast, &over_tcp("3"), "stop in a delayed step").0 {
        let names = |ranks| error.contains(&format!("no message from ranks {ranks}"));
        assert!(
            ["[1]", "[0, 1]", "[1, 2]"].into_iter().any(names),
            "{error}"
        );
    }
}

#[test]
fn a_killed_rank_is_named() {
    let cast = cast!(train_with_a_fault);
    // Without ULFM it ends a rank whose socket has closed, whatever the error handler.
    let has_ended_a_peer = |output: &str| mpi_is("Open MPI v5") && output.contains("Socket closed");
    // By the launcher, which sees it first.
    let (_, output) = outcome(&cast, &over_tcp("3"), "kill");
    let is_named = output.contains("signal 9") && (output.contains("rank 1") || mpi_is("MPICH"));
    assert!(is_named || has_ended_a_peer(&output), "{output}");

    // And by its peers if the launcher does not see it, as when a whole machine dies.
    let hidden = [
        over_tcp("3"),
        vec!["sh", "-c", "\"$@\"; [ $? = 1 ] || sleep 200; exit 1", "sh"],
    ]
    .concat();
    let (errors, output) = outcome(&cast, &hidden, "kill");
    for error in errors.iter().filter(|_| !has_ended_a_peer(&output)) {
        assert_mentions(error, &["rank 1 failed"]);
    }
}

#[test]
fn threads_under_mpirun_are_refused() {
    let cast = cast!(|role| role.report("error", run_threads(2, |_| Ok(())).unwrap_err()));
    cast.succeed(&mpirun("2"), "threads");
    assert_mentions(cast.take("error").unwrap(), &["2 processes", "run_mpi"]);
}
