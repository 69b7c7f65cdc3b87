//! The parsers of this transport with no network behind them, for the crate's fuzzer.

use std::time::Instant;

use bytes::Bytes;
use iroh::SecretKey;

use super::Rendezvous;
use super::frame::{Frame, Header};
use super::handshake::Greeter;
use super::members::Members;
use super::node::Report;
use super::seat::departures;
use super::status::{Phase, Status, View};
use super::ticket::Ticket;

fn greeter() -> (Greeter, SecretKey) {
    let key = SecretKey::from([1; 32]);
    (Greeter::new(&key, key.public(), 1), key)
}

/// The first byte of an input says what the rest is.
#[doc(hidden)]
impl Rendezvous {
    /// No part of the API. Good inputs for [`parses`](Self::parses).
    pub fn samples() -> Vec<Vec<u8>> {
        let (greeter, key) = greeter();
        let ticket = Ticket::new(key);
        let header = Header {
            from: 1,
            to: 2,
            stream: 0,
            view: 1,
            serial: 0,
        };
        let view = View {
            job: 1,
            number: 1,
            proposer: 1,
            members: vec![1, 2],
            first_newcomer: 2,
        };
        let status = Status {
            votes: vec![view],
            hears: vec![2],
            ..Status::default()
        };
        let bodies = [
            ticket.to_text().into_bytes(),
            greeter.greeting,
            Frame {
                header,
                body: Bytes::new(),
            }
            .into_chunks()[0]
                .to_vec(),
            [1u64, 1].map(u64::to_le_bytes).concat(),
            postcard::to_allocvec(&Report {
                status,
                address: ticket.first,
            })
            .expect("plain data serializes"),
        ];
        (0..)
            .zip(bodies)
            .map(|(kind, body)| [vec![kind], body].concat())
            .collect()
    }

    /// No part of the API. Whether a ticket, a greeting, a header, a seat's file or a report is taken.
    pub fn parses(input: &[u8]) -> bool {
        let (greeter, key) = greeter();
        match input {
            [0, text @ ..] => Ticket::parse(text).is_ok(),
            [1, greeting @ ..] => greeter.check(greeting, key.public()).is_ok(),
            [2, header @ ..] => header
                .try_into()
                .is_ok_and(|header| Header::parse(header).is_ok()),
            [3, votes @ ..] => !departures(votes).is_empty(),
            [4, report @ ..] => postcard::from_bytes(report).map(hear).is_ok(),
            _ => false,
        }
    }
}

fn hear(report: Report) {
    let mut members = Members::new(2, Status::default());
    for _ in 0..3 {
        members.peers.insert(1, report.status.clone());
        members.advance(Instant::now());
        drop((members.has_callers(), members.refusal(), members.wanting()));
        if members.own.phase == Phase::Broken {
            members.ask_for_view(Instant::now());
        }
    }
}
