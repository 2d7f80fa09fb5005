//! Putting the packets of a SEND or WRITE in their place, for RC and UC.

use nicless_core::{Data, Declined, Fault, MessageEnd, Mtu, Tag, Verbs};

use super::Packet;
use super::segment::Connection;
use crate::wire::{Body, Part, Reth};

/// The message whose first packet has arrived and whose last has not.
#[derive(Clone, Copy, Default)]
pub(super) enum Assembly {
    #[default]
    Idle,
    Send {
        placed: u32,
    },
    Write {
        target: Reth,
        placed: u32,
    },
}

pub(super) enum Placed {
    Part,
    /// The last packet of a message.
    Message,
    /// Nothing has changed, because no receive is posted.
    NoReceive,
}

impl Assembly {
    pub(super) fn is_idle(self) -> bool {
        matches!(self, Self::Idle)
    }

    /// Takes the next packet in sequence.
    #[inline]
    pub(super) fn place(&mut self, verbs: &mut Verbs, at: &Connection, packet: &Packet<'_>) -> Result<Placed, Fault> {
        let length = packet.payload.len() as u32;
        let tag_of = |immediate: Option<u32>| immediate.map_or(Tag::None, Tag::Immediate);
        let (target, placed, part, tag) = match (packet.header.body, *self) {
            (Body::Send { part, tag }, Self::Idle) if part.first => (None, 0, part, tag),
            (Body::Send { part, tag }, Self::Send { placed }) if !part.first => (None, placed, part, tag),
            (Body::Write { part, target, immediate }, Self::Idle) if part.first => {
                (Some(target), 0, part, tag_of(immediate))
            }
            (Body::Write { part, immediate, .. }, Self::Write { target, placed }) if !part.first => {
                (Some(target), placed, part, tag_of(immediate))
            }
            _ => return Err(out_of_order()),
        };
        check_length(part, length, at.mtu)?;
        let total = placed + length;
        check_total(target, part, total, verbs.profile().limits.max_message)?;
        let end = part.last.then(|| at.message_end(total, tag, packet.header.marks.solicited));
        match serve_segment(verbs, at, target, placed, packet.payload, end) {
            Ok(()) => {}
            Err(Declined::Failed(fault)) => return Err(*fault),
            Err(_) => return Ok(Placed::NoReceive),
        }
        *self = match target {
            _ if part.last => Self::Idle,
            Some(target) => Self::Write { target, placed: total },
            None => Self::Send { placed: total },
        };
        Ok(if part.last { Placed::Message } else { Placed::Part })
    }
}

/// Gives the core the segment at `offset` of a WRITE to `target`, or else of a SEND.
#[inline(always)]
pub(super) fn serve_segment(
    verbs: &mut Verbs,
    at: &Connection,
    target: Option<Reth>,
    offset: u32,
    payload: &[u8],
    end: Option<MessageEnd>,
) -> Result<(), Declined> {
    let data = Data::Bytes(payload.into());
    match target {
        Some(target) => verbs.serve_write(at.id, (target.at, target.length), offset, data, end),
        None => verbs.serve_send(at.id, offset, data, end),
    }
}

/// With this packet, the message has carried `total` bytes.
#[inline]
fn check_total(target: Option<Reth>, part: Part, total: u32, longest: u32) -> Result<(), Fault> {
    match target.map(|target| target.length) {
        Some(announced) if announced > longest || total > announced || part.last != (total == announced) => {
            Err(Fault::InvalidRequest(format!("a WRITE of {announced} bytes has carried {total}")))
        }
        None if total > longest => Err(Fault::InvalidRequest("a SEND is longer than the largest message".into())),
        _ => Ok(()),
    }
}

#[cold]
pub(super) fn out_of_order() -> Fault {
    Fault::InvalidRequest("its opcode cannot follow that of the packet before".into())
}

/// Every packet but the last is full, and the last is not empty unless it is the only one (9.7.3.1).
#[inline]
fn check_length(part: Part, length: u32, mtu: Mtu) -> Result<(), Fault> {
    let shortest = if part.last { u32::from(!part.first) } else { mtu.bytes() };
    if (shortest..=mtu.bytes()).contains(&length) {
        return Ok(());
    }
    Err(match Mtu::ALL.into_iter().find(|theirs| !part.last && theirs.bytes() == length) {
        Some(requester) => Fault::MtuMismatch { requester, responder: mtu },
        None => Fault::InvalidRequest(format!(
            "a packet carries {length} bytes, and the responder's path MTU is {mtu}; both ends need the same path MTU"
        )),
    })
}
