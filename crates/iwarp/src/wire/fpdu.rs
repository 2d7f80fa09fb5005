//! An FPDU (RFC 5044, 4): a length, a DDP header (RFC 5041, 4) with RDMAP's control byte in it,
//! the payload, padding to four bytes, and a CRC32c.

use crc_fast::crc32_iscsi;
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Cause;

const TAGGED: u8 = 0x80;
const LAST: u8 = 0x40;
const VERSION: u8 = 1;
const LENGTH_FIELD: usize = 2;
const CRC_FIELD: usize = 4;

pub const MAX_FRAME: usize = frame_length([0xff; 2]);
/// The most that we put in a segment: whole cache lines, within a loopback TCP segment.
pub const MAX_PAYLOAD: u16 = 65_408;
/// Untagged messages are numbered apart in each of this many queues.
pub const QUEUES: usize = 4;

/// RFC 5040, 4.1; from `Immediate` on, RFC 7306, 4.1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opcode {
    Write,
    ReadRequest,
    ReadResponse,
    Send,
    SendInvalidate,
    SendSolicited,
    SendSolicitedInvalidate,
    Terminate,
    Immediate,
    ImmediateSolicited,
    AtomicRequest,
    AtomicResponse,
}

impl Opcode {
    const ALL: [Self; 12] = [
        Self::Write,
        Self::ReadRequest,
        Self::ReadResponse,
        Self::Send,
        Self::SendInvalidate,
        Self::SendSolicited,
        Self::SendSolicitedInvalidate,
        Self::Terminate,
        Self::Immediate,
        Self::ImmediateSolicited,
        Self::AtomicRequest,
        Self::AtomicResponse,
    ];

    /// The queue of an untagged message; `None` for a tagged one.
    #[inline]
    pub fn queue(self) -> Option<usize> {
        match self {
            Self::Write | Self::ReadResponse => None,
            Self::ReadRequest | Self::AtomicRequest => Some(1),
            Self::Terminate => Some(2),
            Self::AtomicResponse => Some(3),
            _ => Some(0),
        }
    }

    #[inline]
    pub fn is_send(self) -> bool {
        matches!(self, Self::Send | Self::SendInvalidate | Self::SendSolicited | Self::SendSolicitedInvalidate)
    }

    #[inline]
    pub fn solicits(self) -> bool {
        matches!(self, Self::SendSolicited | Self::SendSolicitedInvalidate | Self::ImmediateSolicited)
    }

    #[inline]
    pub fn invalidates(self) -> bool {
        matches!(self, Self::SendInvalidate | Self::SendSolicitedInvalidate)
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Common {
    length: U16,
    ddp: u8,
    rdmap: u8,
    stag: U32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Untagged {
    queue: U32,
    msn: U32,
    offset: U32,
}

/// All that precedes a segment's payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub opcode: Opcode,
    pub last: bool,
    /// A tagged segment's buffer, or the one that a SEND invalidates.
    pub stag: u32,
    /// In the tagged buffer, or in the untagged message.
    pub offset: u64,
    /// An untagged message's number in its queue, from 1.
    pub msn: u32,
    pub payload: u16,
}

impl Header {
    pub const MAX: usize = size_of::<Common>() + size_of::<Untagged>();

    /// Of a message that is one empty segment.
    #[inline]
    pub fn of(opcode: Opcode) -> Self {
        Self { opcode, last: true, stag: 0, offset: 0, msn: 0, payload: 0 }
    }

    #[inline]
    pub fn size(&self) -> usize {
        if self.opcode.queue().is_some() { Self::MAX } else { size_of::<Common>() + size_of::<U64>() }
    }

    /// The padding and the CRC field, which is there even if no CRC is in use.
    #[inline]
    pub fn trailer(&self) -> usize {
        usize::from(self.payload.wrapping_neg() % 4) + CRC_FIELD
    }

    #[inline]
    pub fn frame_size(&self) -> usize {
        self.size() + usize::from(self.payload) + self.trailer()
    }

    /// Reads the start of an FPDU; `None` if more of it is needed.
    #[inline]
    pub fn parse(bytes: &[u8]) -> Result<Option<Self>, Cause> {
        let Ok((common, rest)) = Common::read_from_prefix(bytes) else { return Ok(None) };
        let tagged = common.ddp & TAGGED != 0;
        if common.ddp & 3 != VERSION {
            return Err(if tagged { Cause::TAGGED_VERSION } else { Cause::UNTAGGED_VERSION });
        }
        if common.rdmap >> 6 != VERSION {
            return Err(Cause::RDMAP_VERSION);
        }
        let opcode = Opcode::ALL.get(usize::from(common.rdmap & 0xf));
        let opcode = *opcode.filter(|opcode| opcode.queue().is_none() == tagged).ok_or(Cause::OPCODE)?;
        let mut header = Self { last: common.ddp & LAST != 0, stag: common.stag.get(), ..Self::of(opcode) };
        header.payload = common.length.get().checked_sub((header.size() - LENGTH_FIELD) as u16).ok_or(Cause::STREAM)?;
        let Some(queue) = opcode.queue() else {
            return Ok(U64::read_from_prefix(rest).ok().map(|(offset, _)| Self { offset: offset.get(), ..header }));
        };
        let Ok((untagged, _)) = Untagged::read_from_prefix(rest) else { return Ok(None) };
        if untagged.queue.get() as usize != queue {
            return Err(Cause::QUEUE);
        }
        Ok(Some(Self { msn: untagged.msn.get(), offset: untagged.offset.get().into(), ..header }))
    }

    /// The header is the first [`Self::size`] of these bytes.
    #[inline]
    pub fn encode(&self) -> [u8; Self::MAX] {
        let queue = self.opcode.queue();
        let common = Common {
            length: ((self.size() - LENGTH_FIELD) as u16 + self.payload).into(),
            ddp: if queue.is_none() { TAGGED } else { 0 } | if self.last { LAST } else { 0 } | VERSION,
            rdmap: VERSION << 6 | self.opcode as u8,
            stag: self.stag.into(),
        };
        let mut bytes = [0; Self::MAX];
        let (front, rest) = bytes.split_at_mut(size_of::<Common>());
        front.copy_from_slice(common.as_bytes());
        match queue {
            None => rest[..8].copy_from_slice(&self.offset.to_be_bytes()),
            Some(queue) => rest.copy_from_slice(
                Untagged { queue: (queue as u32).into(), msn: self.msn.into(), offset: (self.offset as u32).into() }
                    .as_bytes(),
            ),
        }
        bytes
    }

    /// A whole FPDU around `payload`, whose length replaces this header's.
    pub fn frame(self, payload: &[u8], crc: bool) -> Vec<u8> {
        let header = Self { payload: payload.len() as u16, ..self };
        let mut frame = [&header.encode()[..header.size()], payload].concat();
        frame.resize(header.frame_size(), 0);
        if crc {
            seal(&mut frame);
        }
        frame
    }
}

/// The size of the FPDU that begins with these two bytes.
#[inline]
pub const fn frame_length(field: [u8; 2]) -> usize {
    (LENGTH_FIELD + u16::from_be_bytes(field) as usize).next_multiple_of(4) + CRC_FIELD
}

/// The payload with which an FPDU still fits a TCP segment of `segment` bytes (RFC 5044, 4.5).
pub fn payload_within(segment: usize) -> u16 {
    (segment.saturating_sub(Header::MAX + CRC_FIELD) & !3).clamp(128, MAX_PAYLOAD.into()) as u16
}

/// Fills in a whole FPDU's CRC field.
pub fn seal(frame: &mut [u8]) {
    if let Some((covered, field)) = frame.split_last_chunk_mut() {
        *field = crc32_iscsi(covered).to_le_bytes();
    }
}

pub fn crc_holds(frame: &[u8]) -> bool {
    frame.split_last_chunk().is_some_and(|(covered, field)| *field == crc32_iscsi(covered).to_le_bytes())
}
