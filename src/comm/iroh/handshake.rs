//! Lets in only those who hold the ticket, and bounds what anyone else can make a rank keep.
//!
//! TLS shows that the other end holds the key which it names. Each end then shows that the ticket's
//! key has signed that one, so a recorded greeting is of no use to anyone else.

use std::sync::Arc;
use std::time::Duration;

use iroh::endpoint::{Connection, ConnectionError, QuicTransportConfig, VarInt};
use iroh::{PublicKey, SecretKey, Signature};

use super::congestion::Tolerant;
use super::frame::STREAMS;
use super::members::SILENCE;
use super::status::Id;
use crate::BoxError;

/// The last number counts the changes to any message between ranks.
const RELEASE: &str = concat!(env!("CARGO_PKG_VERSION"), " with protocol 2");
const MOST_GREETING_BYTES: u32 = 256;
const PROBE_BYTES: usize = 32 << 10;
/// A gigabit link with a round trip of half a second has as many bytes under way.
const WINDOW: u32 = 64 << 20;
/// The code with which a connection is closed when its reason is for the user.
const REFUSED: VarInt = VarInt::from_u32(1);

/// TLS itself turns away a stranger, who cannot name this protocol.
pub(super) fn protocol_of(ticket: &SecretKey) -> Vec<u8> {
    blake3::derive_key("burn-compress protocol name", &ticket.to_bytes())[..16].to_vec()
}

/// Until it is let in, the other end can open one stream and send one greeting.
pub(super) fn transport() -> QuicTransportConfig {
    QuicTransportConfig::builder()
        .max_concurrent_bidi_streams(1u8.into())
        .max_concurrent_uni_streams(0u8.into())
        .receive_window(MOST_GREETING_BYTES.into())
        .datagram_receive_buffer_size(None)
        .stream_receive_window(WINDOW.into())
        .send_window(WINDOW.into())
        .max_idle_timeout((SILENCE + Duration::from_secs(3)).try_into().ok())
        .congestion_controller_factory(Arc::new(Tolerant))
        .build()
}

/// The ticket's key signs for TLS too, so its signatures say what they are for.
fn claim_of(rank: PublicKey) -> Vec<u8> {
    [b"burn-compress rank ", &rank.as_bytes()[..]].concat()
}

pub(super) struct Greeter {
    ticket: PublicKey,
    pub greeting: Vec<u8>,
}

/// A failed greeting that no new try will mend.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Refusal(pub String);

impl Greeter {
    pub fn new(ticket: &SecretKey, own: PublicKey, id: Id) -> Self {
        Self::of_release(ticket, own, id, RELEASE)
    }

    pub fn of_release(ticket: &SecretKey, own: PublicKey, id: Id, release: &str) -> Self {
        let signature = ticket.sign(&claim_of(own)).to_bytes();
        Self {
            ticket: ticket.public(),
            // Every release must keep this layout, or it could not name the difference.
            greeting: [&signature[..], &id.to_le_bytes(), release.as_bytes()].concat(),
        }
    }

    /// Returns the other rank's id.
    pub fn check(&self, greeting: &[u8], other: PublicKey) -> Result<Id, Refusal> {
        let open = || {
            let (signature, rest) = greeting.split_first_chunk()?;
            self.ticket
                .verify(&claim_of(other), &Signature::from_bytes(signature))
                .ok()?;
            rest.split_first_chunk()
        };
        match open() {
            Some((id, release)) if release == RELEASE.as_bytes() => Ok(Id::from_le_bytes(*id)),
            Some((_, release)) => Err(Refusal(format!(
                "one side has burn-compress {RELEASE}, and the other {}; build all ranks from one release",
                release.escape_ascii()
            ))),
            None => Err(Refusal(
                "the greeting does not show the job's ticket".into(),
            )),
        }
    }

    /// The side that has dialled speaks first, so a stranger who dials hears nothing.
    pub async fn greet(&self, connection: &Connection) -> Result<Id, BoxError> {
        let greeted = async {
            let has_dialled = connection.side().is_client();
            let (mut send, mut receive) = match has_dialled {
                true => connection.open_bi().await?,
                false => connection.accept_bi().await?,
            };
            let mut speak = async || {
                send.write_all(&self.greeting).await?;
                Ok::<_, BoxError>(send.finish()?)
            };
            if has_dialled {
                speak().await?;
            }
            let greeting = receive
                .read_to_end(MOST_GREETING_BYTES as usize - 1)
                .await?;
            let id = self
                .check(&greeting, connection.remote_id())
                .inspect_err(|refusal| {
                    connection.close(REFUSED, refusal.0.as_bytes());
                })?;
            connection.set_receive_window((STREAMS as u32 * WINDOW).into());
            connection.set_max_concurrent_uni_streams((STREAMS as u32 + 1).into());
            if !has_dialled {
                speak().await?;
            }
            probe(connection).await.map(|()| id)
        };
        greeted
            .await
            .map_err(|error| match connection.close_reason() {
                Some(ConnectionError::ApplicationClosed(close)) if close.error_code == REFUSED => {
                    Refusal(close.reason.escape_ascii().to_string().replace("\\'", "'")).into()
                }
                _ => error,
            })
    }
}

/// Sends a burst each way, so that a connection which cannot carry one is never used.
///
/// Some network cards refuse the batches of packets that halve the cost of sending. iroh then stops making them, but
/// only on new connections (n0-computer/iroh#4555). So this one runs out of time, and the next dial works.
async fn probe(connection: &Connection) -> Result<(), BoxError> {
    let send = async {
        let mut stream = connection.open_uni().await?;
        stream.write_all(&vec![0; PROBE_BYTES]).await?;
        stream.finish()?;
        Ok::<_, BoxError>(stream.stopped().await?)
    };
    let receive = async {
        Ok(connection
            .accept_uni()
            .await?
            .read_to_end(PROBE_BYTES)
            .await?)
    };
    tokio::try_join!(send, receive).map(drop)
}
