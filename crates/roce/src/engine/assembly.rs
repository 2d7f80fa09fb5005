//! Putting the packets of a SEND or WRITE in their place, for RC and UC.

use nicless_core::{Arrival, Fault, Mtu, Origin, Tag, Verbs};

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
        let (next, part, tag) = match (packet.header.body, *self) {
            (Body::Send { part, tag }, Self::Idle) if part.first => (Self::Send { placed: 0 }, part, tag),
            (Body::Send { part, tag }, Self::Send { .. }) if !part.first => (*self, part, tag),
            (Body::Write { part, target, immediate }, Self::Idle) if part.first => {
                (Self::Write { target, placed: 0 }, part, immediate.map_or(Tag::None, Tag::Immediate))
            }
            (Body::Write { part, immediate, .. }, Self::Write { .. }) if !part.first => {
                (*self, part, immediate.map_or(Tag::None, Tag::Immediate))
            }
            _ => return Err(out_of_order()),
        };
        check_length(part, length, at.mtu)?;
        let (solicited, origin) = (packet.header.marks.solicited, Origin { qp: at.peer, ..Origin::default() });
        if part.first
            && part.last
            && matches!(next, Self::Send { .. })
            && verbs.receive_short_send(
                at.id,
                packet.payload.into(),
                Arrival { written: false, length, tag, solicited, origin },
            )
        {
            return Ok(Placed::Message);
        }
        let (next, total, written) = match next {
            Self::Write { target, placed } => {
                let end = placed + length;
                if target.length > verbs.profile().limits.max_message
                    || end > target.length
                    || part.last != (end == target.length)
                {
                    let announced = target.length;
                    return Err(Fault::InvalidRequest(format!("a WRITE of {announced} bytes has carried {end}")));
                }
                if tag != Tag::None && !verbs.claim_receive_for_write(at.id, target.at, target.length)? {
                    return Ok(Placed::NoReceive);
                }
                verbs.write_part(at.id, target.at, target.length, placed, length, |room| {
                    _ = room.copy_in_order_from(packet.payload.into())
                })?;
                (Self::Write { target, placed: end }, end, true)
            }
            Self::Send { placed } if placed + length <= verbs.profile().limits.max_message => {
                if !verbs.claim_receive(at.id) {
                    return Ok(Placed::NoReceive);
                }
                verbs.place_receive(at.id, placed, packet.payload.into())?;
                (Self::Send { placed: placed + length }, placed + length, false)
            }
            _ => return Err(Fault::InvalidRequest("a SEND is longer than the largest message".into())),
        };
        *self = if part.last { Self::Idle } else { next };
        if !part.last {
            return Ok(Placed::Part);
        }
        if written {
            verbs.note_served(at.id, total);
        }
        if written && tag == Tag::None {
            return Ok(Placed::Message);
        }
        verbs.finish_receive(at.id, Arrival { written, length: total, tag, solicited, origin })?;
        Ok(Placed::Message)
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
