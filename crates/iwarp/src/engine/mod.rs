//! One queue pair's RDMAP stream. It has no socket, clock or thread: bytes pass through a [`ByteStream`].
//!
//! [`negotiate`] turns MPA's two frames into [`Terms`], from which a [`Stream`] starts. Call
//! [`Stream::receive`] when bytes may have come, and [`Stream::transmit`] after that, after a post
//! and when a full send buffer has room again. While [`Stream::awaits_ack`], call
//! [`Stream::complete_acknowledged`] now and then, and transmit after that too. Once a call returns
//! an [`End`], only [`Stream::last_bytes`] is left.

mod batch;
mod deframe;
mod deliver;
mod failure;
pub mod negotiate;
mod requests;
mod tx;

use std::collections::VecDeque;
use std::time::Duration;

use nicless_core::{QpId, Remote};
use nicless_host::memory::bytes::{Sink, Source};
use rustix::io::Errno;

use self::deframe::Deframer;
use self::deliver::Sequence;
pub use self::negotiate::Terms;
use self::requests::Outstanding;
pub use self::tx::Sending;
use self::tx::TxQueue;
use crate::wire::{MAX_FRAME, ReadyKinds, Role, Terminate};

/// The most parts that one call of a [`ByteStream`] is given.
pub const MAX_PARTS: usize = 2 * batch::MAX_ZERO_COPY + 1;

/// What nicless puts in the fields that an empty WRITE or READ leaves unused, and that no peer
/// checks (RFC 5041, 7.1). MPA cannot negotiate RFC 7306, so this is how two ends learn that both
/// have it: "nicless", then the version of this greeting.
const GREETING: Remote = Remote { key: u32::from_be_bytes(*b"nicl"), address: u64::from_be_bytes(*b"ess\0\0\0\0\x01") };

/// Another host that answers nothing for this long is given up.
pub const HOST_TIMEOUT: Duration = Duration::from_secs(30);

/// A reliable byte stream that never blocks: `Ok(0)` means "not now", and the stream's end is `ECONNRESET`.
/// `EFAULT` means that the memory of a part could not be accessed: nothing was moved, and the stream still works.
pub trait ByteStream {
    fn send(&mut self, parts: &[Source<'_>]) -> Result<usize, Errno>;
    fn receive(&mut self, parts: &[Sink<'_>]) -> Result<usize, Errno>;
    /// How many of the last bytes sent could still be lost if this end vanished.
    fn unacknowledged(&mut self) -> usize;
}

/// The stream is over, and its queue pair is in the error state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct End(pub Option<Terminate>);

/// Working space that all streams share, so that an idle one holds no buffer.
pub struct Scratch(Box<[u8]>);

impl Scratch {
    const SIZE: usize = 3 * MAX_FRAME;

    /// `None` if there is no memory for it.
    pub fn new() -> Option<Self> {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(Self::SIZE).ok()?;
        bytes.resize(Self::SIZE, 0);
        Some(Self(bytes.into()))
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl Default for Scratch {
    fn default() -> Self {
        Self(vec![0; Self::SIZE].into())
    }
}

pub struct Stream {
    qp: QpId,
    terms: Terms,
    /// Whether the peer greeted us, and so has RFC 7306; `None` until its first frame.
    greeted: Option<bool>,
    deframer: Deframer,
    sequence: Sequence,
    tx: TxQueue,
    /// A started request that cannot be queued yet, and holds back those behind it.
    held: Option<u64>,
    /// Our READs and atomics, in the order in which they are answered.
    outstanding: VecDeque<Outstanding>,
}

impl Stream {
    pub fn new(qp: QpId, terms: Terms) -> Self {
        let mut stream = Self {
            qp,
            terms,
            greeted: None,
            deframer: Deframer::default(),
            sequence: Sequence::default(),
            tx: TxQueue::default(),
            held: None,
            outstanding: VecDeque::new(),
        };
        match (terms.role, terms.ready) {
            (Role::Initiator, Some(ReadyKinds::READ)) => stream.probe(),
            (Role::Initiator, Some(_)) => stream.greet(),
            _ => {}
        }
        stream
    }

    pub fn qp(&self) -> QpId {
        self.qp
    }

    /// The responder must hear a frame first (RFC 5044, 7.1.2).
    #[inline]
    pub fn may_send(&self) -> bool {
        self.terms.role == Role::Initiator || self.greeted.is_some()
    }

    /// Whether the peer has sent frames, and is not nicless.
    pub fn has_foreign_peer(&self) -> bool {
        self.greeted == Some(false)
    }

    pub fn has_nicless_peer(&self) -> bool {
        self.greeted == Some(true)
    }

    /// What has yet to be sent before TCP closes: the rest of a frame, and a Terminate.
    pub fn last_bytes(&mut self, End(terminate): End) -> Vec<u8> {
        let mut bytes = self.tx.take_unsent();
        bytes.extend(terminate.iter().flat_map(|terminate| terminate.frame(self.terms.crc)));
        bytes
    }
}
