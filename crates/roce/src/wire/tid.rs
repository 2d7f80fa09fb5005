//! The values that only TID READ puts on the wire. docs/tid-read.md has the layouts.

use nicless_core::{Atomic, Mtu, Psn, Qpn, Remote};

use super::BTH;
use super::header::{Body, Reth, opcode};

/// The most that one request asks for.
pub const SEGMENT: u32 = 256 << 10;
/// The most whole pages that fit a UDP datagram.
pub const LONGEST_PAYLOAD: u32 = 60 << 10;
/// The BTH and the generation, which begin every response.
pub const LABEL: usize = BTH + 4;
/// All but the last response to a request have this many zeros after the label. Linux merges
/// datagrams only up to a shorter one, so nothing that it hands us spans two READs.
pub const SPACER: usize = 4;

/// Names one use of a flow, in 31 bits, so that what is left of earlier ones can be told apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Generation(u32);

impl Generation {
    /// The other bit of its word, in a response: this is the last to its request.
    pub(super) const LAST: u32 = 1 << 31;

    pub fn new(value: u32) -> Self {
        Self(value & !Self::LAST)
    }

    pub fn get(self) -> u32 {
        self.0
    }

    pub fn next(self) -> Self {
        Self::new(self.0 + 1)
    }

    pub fn is_before(self, other: Self) -> bool {
        (self.0.wrapping_sub(other.0) << 1).cast_signed() < 0
    }
}

/// Asks for `source` to be sent to a flow. With no bytes, it asks how far the responder has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Request {
    pub source: Reth,
    pub generation: Generation,
    /// The flow's UDP port, at the requester's address.
    pub port: u16,
    /// The bytes in each response but the last.
    pub payload: u16,
}

/// What the start of a response says, which is read before the rest can be trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    pub destination: Qpn,
    pub psn: Psn,
    pub generation: Generation,
}

impl Label {
    #[inline]
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let words = bytes.first_chunk::<LABEL>()?.as_chunks().0;
        let [start, destination, psn, generation] = [0, 1, 2, 3].map(|index| u32::from_be_bytes(words[index]));
        ((start >> 24) as u8 == opcode::TID_RESPONSE).then(|| Self {
            destination: Qpn::new(destination & 0x00ff_ffff),
            psn: Psn::new(psn & 0x00ff_ffff),
            generation: Generation::new(generation),
        })
    }
}

/// What one end can do. The requester's are the compare value of an atomic, and the responder's its result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    pub path_mtu: Mtu,
    /// A multiple of 256, up to [`LONGEST_PAYLOAD`].
    pub longest_payload: u32,
}

impl Terms {
    const NOWHERE: Remote = Remote { address: u64::MAX, key: 0 };
    /// The swap value, which tells the offer from a program's own atomic at that address.
    const MAGIC: u64 = u64::from_be_bytes(*b"nicless\0");
    const VERSION: u64 = 1;
    const TID_READ: u64 = 1;

    pub fn word(self) -> u64 {
        u64::from(self.longest_payload >> 8) << 56 | (self.path_mtu as u64) << 48 | Self::VERSION << 22 | Self::TID_READ
    }

    /// `None` if the word declines, or is of another version.
    pub fn from_word(word: u64) -> Option<Self> {
        let (path_mtu, longest_payload) = (Mtu::from_code((word >> 48 & 7) as u32)?, ((word >> 56) as u32) << 8);
        let is_ours = word >> 22 & 7 == Self::VERSION && word & 0xf == Self::TID_READ;
        (is_ours && longest_payload >= path_mtu.bytes()).then_some(Self { path_mtu, longest_payload })
    }

    pub fn offer(self) -> Body {
        Body::Atomic { at: Self::NOWHERE, atomic: Atomic::CompareSwap { compare: self.word(), swap: Self::MAGIC } }
    }

    pub fn is_offer(at: Remote, atomic: Atomic) -> bool {
        at == Self::NOWHERE && matches!(atomic, Atomic::CompareSwap { swap: Self::MAGIC, .. })
    }
}
