//! Tickets as people copy them, and callers who have none.

use std::fs;
use std::net::UdpSocket;
use std::sync::Barrier;

use burn_compress::{Error, Worker, run_iroh};
use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};

use super::Ticket;
use crate::support::assert_mentions;

fn size(worker: Worker) -> Result<usize, burn_compress::BoxError> {
    Ok(worker.barrier().map(|()| worker.size())?)
}

fn free_port() -> u16 {
    UdpSocket::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port()
}

#[test]
fn a_ticket_works_however_it_was_saved_and_only_its_owner_can_read_it() {
    let copies: [fn(&str) -> Vec<u8>; 3] = [
        |text| format!("\u{feff} \"{}\"\r\n\r\n", text.trim().to_uppercase()).into(),
        |text| {
            text.as_bytes()
                .chunks(60)
                .collect::<Vec<_>>()
                .join(&b"\r\n> "[..])
        },
        |text| {
            format!("\u{feff}{text}")
                .encode_utf16()
                .flat_map(u16::to_le_bytes)
                .collect()
        },
    ];
    let ticket = Ticket::new();
    std::thread::scope(|scope| {
        let first = scope.spawn(|| run_iroh(&ticket.lead(4), size));
        drop(ticket.join());
        let text = fs::read_to_string(&ticket.file).unwrap();
        for copy in copies {
            let own = Ticket::new();
            fs::write(&own.file, copy(&text)).unwrap();
            scope.spawn(move || assert_eq!(run_iroh(&own.join(), size).unwrap(), [4]));
        }
        assert_eq!(first.join().unwrap().unwrap(), [4]);
    });
    #[cfg(unix)]
    assert_eq!(
        std::os::unix::fs::MetadataExt::mode(&fs::metadata(&ticket.file).unwrap()) & 0o777,
        0o600
    );
}

#[test]
fn a_damaged_ticket_is_refused_with_the_cause_and_never_shown_or_overwritten() {
    let ticket = Ticket::new();
    run_iroh(&ticket.lead(1), size).unwrap();
    let text = fs::read_to_string(&ticket.file).unwrap();
    let (middle, other) = (
        text.len() / 2,
        |letter| if letter == "a" { "b" } else { "a" },
    );
    let changed = [
        &text[..middle],
        other(&text[middle..=middle]),
        &text[middle + 1..],
    ]
    .concat();
    for (content, cause) in [
        (&text[..middle], "cut short"),
        (&changed, "has been changed"),
        (&text.replacen('1', "2", 1), "another release"),
        ("my notes", "does not start with"),
        (&"x".repeat(1 << 20), "does not start with"),
    ] {
        fs::write(&ticket.file, content).unwrap();
        for rendezvous in [ticket.join(), ticket.lead(2)] {
            let error = run_iroh(&rendezvous, size).unwrap_err();
            assert!(
                matches!(error, Error::InvalidSetting { .. })
                    && !format!("{error:?}").contains(&text[14..30])
            );
            assert_mentions(error, &["ticket", cause]);
        }
        assert_eq!(fs::read_to_string(&ticket.file).unwrap(), content);
    }
    let misplaced = run_iroh(&ticket.join().with_ticket_file(text.trim()), size).unwrap_err();
    assert!(
        misplaced.to_string().contains("in place of")
            && !format!("{misplaced:?}").contains(&text[14..30])
    );
    let missing = ticket
        .join()
        .with_ticket_file(ticket.file.with_extension("none"));
    assert_mentions(
        run_iroh(&missing, size).unwrap_err(),
        &["ticket.none", "there is none"],
    );
}

#[test]
fn garbage_and_the_ticket_of_an_earlier_job_do_not_disturb_a_job() {
    let (old, ticket, port, is_running) =
        (Ticket::new(), Ticket::new(), free_port(), Barrier::new(3));
    run_iroh(&old.lead(1).with_port(port), size).unwrap();
    let work = |worker: Worker| {
        is_running.wait();
        is_running.wait();
        size(worker)
    };
    std::thread::scope(|scope| {
        let job =
            scope.spawn(|| run_iroh(&ticket.lead(2).with_port(port).with_local_ranks(2), work));
        is_running.wait();
        let (socket, mut dice) = (
            UdpSocket::bind("127.0.0.1:0").unwrap(),
            ChaCha8Rng::seed_from_u64(1),
        );
        for len in (0..1400).step_by(7) {
            let mut bytes = Vec::from_iter((0..len).map(|_| dice.random::<u8>()));
            // Half of them start as the first packet of a QUIC connection does.
            bytes
                .iter_mut()
                .zip([0xc0, 0, 0, 0, 1, 8])
                .filter(|_| len % 2 == 0)
                .for_each(|(byte, start)| *byte = start);
            socket.send_to(&bytes, ("127.0.0.1", port)).unwrap();
        }
        let refusal = run_iroh(&old.join(), size);
        let taken = run_iroh(&Ticket::new().lead(1).with_port(port), size);
        is_running.wait();
        assert_mentions(
            refusal.unwrap_err(),
            &["the ticket is refused", "another ticket"],
        );
        assert_mentions(taken.unwrap_err(), &["cannot listen", &port.to_string()]);
        assert_eq!(job.join().unwrap().unwrap(), [2, 2]);
    });
}
