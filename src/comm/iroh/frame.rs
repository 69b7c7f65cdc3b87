//! The units in which ranks write to each other.

use bytes::Bytes;
use iroh::endpoint::RecvStream;

use super::status::Id;
use crate::BoxError;
use crate::comm::channels::CHANNELS;

/// A connection has a stream each way for each channel, and this one for heartbeats and statuses.
pub(super) const CONTROL: usize = CHANNELS;
pub(super) const STREAMS: usize = CHANNELS + 1;

const HEADER_BYTES: usize = 48;
const MOST_STATUS_BYTES: u64 = 1 << 22;
/// A longer message gets its room as it comes, so that a damaged length cannot take all memory.
const MOST_ROOM: u64 = 1 << 26;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Header {
    pub from: Id,
    /// A rank passes on what is for another.
    pub to: Id,
    pub stream: usize,
    /// The number of a message's view.
    pub view: u64,
    /// A message's place among those of its view, channel and ranks, or the version of a status.
    pub serial: u64,
}

/// On the control stream, an empty body is a heartbeat and any other a status.
pub(super) struct Frame {
    pub header: Header,
    pub body: Bytes,
}

impl Frame {
    pub fn into_chunks(self) -> [Bytes; 2] {
        let Header {
            from,
            to,
            stream,
            view,
            serial,
        } = self.header;
        let words = [
            from,
            to,
            stream as u64,
            view,
            serial,
            self.body.len() as u64,
        ];
        [words.map(u64::to_le_bytes).concat().into(), self.body]
    }

    /// `has_progress` hears of each piece, since a long message can take longer than a rank may be silent.
    pub async fn read(
        stream: &mut RecvStream,
        mut has_progress: impl FnMut(&Header),
    ) -> Result<Self, BoxError> {
        let mut bytes = [0; HEADER_BYTES];
        stream.read_exact(&mut bytes).await?;
        let (header, len) = Header::parse(bytes)?;
        let mut body = Vec::with_capacity(len.min(MOST_ROOM) as usize);
        has_progress(&header);
        while let left @ 1.. = len - body.len() as u64 {
            let piece = stream
                .read_chunk(usize::try_from(left).unwrap_or(usize::MAX))
                .await?;
            body.extend_from_slice(&piece.ok_or("a message is cut short")?);
            has_progress(&header);
        }
        Ok(Self {
            header,
            body: body.into(),
        })
    }
}

impl Header {
    /// Also returns the length of the body.
    pub fn parse(bytes: [u8; HEADER_BYTES]) -> Result<(Self, u64), &'static str> {
        let words: [[u8; 8]; 6] = bytemuck::cast(bytes);
        let [from, to, stream, view, serial, len] = words.map(u64::from_le_bytes);
        if stream >= STREAMS as u64 || stream == CONTROL as u64 && len > MOST_STATUS_BYTES {
            return Err("a message has a damaged header");
        }
        Ok((
            Self {
                from,
                to,
                stream: stream as usize,
                view,
                serial,
            },
            len,
        ))
    }
}
