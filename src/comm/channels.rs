//! What our own transports share. Each has two channels of one kind, and a communicator's blocking
//! exchange is a send and a receive on the first.

use std::time::Duration;

use bytes::Bytes;

use crate::{BulkChannel, CommError};

pub(super) const SMALL: usize = 0;
pub(super) const BULK: usize = 1;
pub(super) const CHANNELS: usize = 2;

pub(super) fn check_buffers(count: usize, ranks: usize) -> Result<(), CommError> {
    if count != ranks {
        return Err(CommError::transport(
            "an exchange takes one buffer per rank",
        ));
    }
    Ok(())
}

/// [`Communicator::exchange`](crate::Communicator::exchange) for `rank`.
pub(super) fn exchange_on(
    channel: &mut impl BulkChannel,
    rank: usize,
    outgoing: &[&[u8]],
    incoming: &mut [Vec<u8>],
    timeout: Duration,
) -> Result<(), CommError> {
    check_buffers(incoming.len(), outgoing.len())?;
    // The channel may keep the bytes past a deadline, so it gets a copy. One serves a broadcast.
    let mut messages = vec![Bytes::new(); outgoing.len()];
    let mut last: Option<usize> = None;
    for receiver in (0..outgoing.len()).filter(|&receiver| receiver != rank) {
        messages[receiver] = match last.replace(receiver) {
            Some(last) if std::ptr::eq(outgoing[last], outgoing[receiver]) => {
                messages[last].clone()
            }
            _ => Bytes::copy_from_slice(outgoing[receiver]),
        };
    }
    channel.send(messages)?;
    for (sender, message) in channel.receive(timeout)?.into_iter().enumerate() {
        if sender != rank {
            incoming[sender] = message.into();
        }
    }
    Ok(())
}
