//! What the two ends say, in postcard's encoding. The order of fields and variants is the format.

use std::fmt;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::listing::Index;

/// Of the ticket, the handshake, the messages and the listing.
pub const VERSION: u32 = 1;

/// The most bytes that one question is about. A READ of this size qualifies for TID.
pub const BLOCK: usize = 512 << 10;
pub const MAX_PIECES: usize = 256;

/// A path for the payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Via {
    System,
    Shm,
    Roce,
    Iwarp,
    Tcp,
}

impl Via {
    pub const ALL: [Self; 5] = [Self::System, Self::Shm, Self::Roce, Self::Iwarp, Self::Tcp];

    pub fn name(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::Shm => "shm",
            Self::Roce => "roce",
            Self::Iwarp => "iwarp",
            Self::Tcp => "tcp",
        }
    }
}

impl fmt::Display for Via {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The sender's first message.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Welcome {
    pub version: u32,
    pub plain: bool,
    pub listing_len: u64,
    pub host: Option<[u8; 32]>,
    pub user: u32,
}

/// The receiver's first message.
#[derive(Debug, Serialize, Deserialize)]
pub struct Hello {
    /// The same on all connections of one run.
    pub receiver: [u8; 8],
}

/// The receiver's later messages. The sender answers them in order.
#[derive(Debug, Serialize, Deserialize)]
pub enum Question {
    Listing { offset: u64 },
    Block(Vec<Piece>),
    Attach(Proposal),
    Finish(Verdict),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Answer<'a> {
    /// A block's worth of the listing, or the rest of it.
    Listing(&'a [u8]),
    /// The payload, which `tag` seals, follows on the connection or goes by RDMA.
    Block {
        outcomes: Vec<Outcome>,
        tag: [u8; 16],
    },
    Offer(Offer),
    Attached,
    PathFailed(String),
    Finished,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Piece {
    pub file: Index,
    pub offset: u64,
    pub len: u32,
    /// The receiver has bytes of its own to compare, so the piece is left out of the payload.
    pub hash_only: bool,
}

impl Piece {
    pub fn payload_len(&self) -> usize {
        if self.hash_only { 0 } else { self.len as usize }
    }
}

/// A piece that could not be read is zeros in the payload.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Hash([u8; 32]),
    Changed,
    Unreadable(String),
}

/// What the receiver's RDMA device can do.
#[derive(Debug, Serialize, Deserialize)]
pub struct Proposal {
    pub via: Via,
    /// Names the fabric on `shm`.
    pub fabric: [u8; 8],
    pub is_reliable: bool,
    pub can_read: bool,
    pub can_call: bool,
    pub endpoint: Option<Vec<u8>>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Offer {
    pub meeting: Meeting,
    /// The receiver's private data and first message.
    pub token: [u8; 16],
    /// Where to READ from; without it, the sender SENDs.
    pub region: Option<Vec<u8>>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Meeting {
    Endpoint(Vec<u8>),
    Listener(SocketAddr),
}

/// How a receiver has fared, once it has dealt with every entry.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Verdict {
    /// Entries that could not be read or written.
    pub failed: u64,
    /// Entries in whose place something different was left.
    pub kept: u64,
}

pub fn encode(value: &impl Serialize, onto: &mut Vec<u8>) {
    *onto = postcard::to_extend(value, std::mem::take(onto)).expect("every message has an encoding");
}

pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> postcard::Result<T> {
    match postcard::take_from_bytes(bytes)? {
        (value, []) => Ok(value),
        _ => Err(postcard::Error::DeserializeBadEncoding),
    }
}
