//! The connection to one other process on the port, and what is said over it.

use std::io::IoSlice;
use std::os::fd::{AsFd, BorrowedFd};

use nicless_core::Gid;
use nicless_host::process::fork::PrivateFd;
use rustix::io::{Errno, Result};
use rustix::net::{self, RecvFlags, SendAncillaryBuffer, SendFlags};
use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::steering::Service;
use crate::wire::{Envelope, LONGEST_PACKET, Path, gid_of, ip_of};

/// Of these messages, the names, the probes and the steering program. Every message begins with it.
pub(super) const VERSION: u8 = 2;
pub(super) const LONGEST_MESSAGE: usize = 2 + size_of::<Forwarded>() + LONGEST_PACKET;

const POSITION: u8 = 1;
const PACKET: u8 = 2;
const PING: u8 = 3;
const PONG: u8 = 4;
const UNKNOWN_INDEX: u8 = u8::MAX;

/// The envelope of a packet that reached the wrong process.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Forwarded {
    addresses: [[u8; 16]; 2],
    ports: [U16; 2],
    id: U16,
    traffic_class: u8,
    hop_limit: u8,
}

/// Which packets are a process's, and where its socket stands in the kernel's group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Position {
    pub(super) slot: u8,
    /// Unknown while it joins or leaves.
    pub(super) index: Option<u8>,
    pub(super) services: Vec<Service>,
}

/// What is still to be said to a member. It waits while the member's queue is full.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Owed {
    pub(super) position: bool,
    pub(super) ping: bool,
    pub(super) pong: bool,
}

pub(super) enum Message<'a> {
    Position(Position),
    /// Is answered once the port's socket has been read to its end.
    Ping,
    Pong,
    Packet(Envelope, &'a [u8]),
    OtherVersion(u8),
    /// It has gone, or has said something senseless.
    Closed,
}

pub(super) struct Member {
    socket: PrivateFd,
    /// `None` until one who has called us speaks.
    pub(super) position: Option<Position>,
    /// It has run since we met, and so is likelier than others to be running now.
    pub(super) has_spoken: bool,
    pub(super) has_pinged: bool,
    pub(super) owed: Owed,
    /// The reactor is to tell when its queue has room.
    pub(super) awaits_room: bool,
}

impl Member {
    pub(super) fn new(socket: PrivateFd, position: Option<Position>) -> Self {
        let owed = Owed { position: true, ..Owed::default() };
        Self { socket, position, has_spoken: false, has_pinged: false, owed, awaits_room: false }
    }

    pub(super) fn slot(&self) -> Option<u8> {
        self.position.as_ref().map(|position| position.slot)
    }

    /// Says what is owed, and returns whether some of it has found no room.
    pub(super) fn flush(&mut self, ours: &Position) -> bool {
        let stays =
            |is_owed: bool, kind, head: &[u8], rest| is_owed && self.send(kind, head, rest) == Err(Errno::AGAIN);
        let head = [ours.slot, ours.index.unwrap_or(UNKNOWN_INDEX)];
        self.owed = Owed {
            position: stays(self.owed.position, POSITION, &head, ours.services.as_bytes()),
            ping: stays(self.owed.ping, PING, &[], &[]),
            pong: stays(self.owed.pong, PONG, &[], &[]),
        };
        self.owed != Owed::default()
    }

    pub(super) fn forward(&self, envelope: &Envelope, packet: &[u8]) -> Result<()> {
        let forwarded = Forwarded {
            addresses: [gid_of(envelope.path.source).0, gid_of(envelope.path.destination).0],
            ports: [envelope.source_port.into(), envelope.destination_port.into()],
            id: envelope.id.into(),
            traffic_class: envelope.path.traffic_class,
            hop_limit: envelope.hop_limit,
        };
        self.send(PACKET, forwarded.as_bytes(), packet)
    }

    fn send(&self, kind: u8, head: &[u8], rest: &[u8]) -> Result<()> {
        let start = [VERSION, kind];
        let parts = [IoSlice::new(&start), IoSlice::new(head), IoSlice::new(rest)];
        net::sendmsg(self, &parts, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL).map(drop)
    }

    /// The next message, if one waits.
    pub(super) fn receive<'a>(&self, buffer: &'a mut [u8]) -> Option<Message<'a>> {
        let length = match net::recv(self, &mut buffer[..], RecvFlags::empty()) {
            Ok((length, _)) => length,
            // A reset is reported ahead of what the member said before it left.
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNRESET) => return None,
            Err(_) => 0,
        };
        Some(match &buffer[..length] {
            &[VERSION, POSITION, slot, index, ref services @ ..] => {
                <[Service]>::ref_from_bytes(services).map_or(Message::Closed, |services| {
                    let index = Some(index).filter(|&index| index != UNKNOWN_INDEX);
                    Message::Position(Position { slot, index, services: services.into() })
                })
            }
            [VERSION, PING] => Message::Ping,
            [VERSION, PONG] => Message::Pong,
            [VERSION, PACKET, rest @ ..] => Forwarded::read_from_prefix(rest)
                .map_or(Message::Closed, |(forwarded, packet)| Message::Packet(forwarded.envelope(), packet)),
            &[version, ..] if version != VERSION => Message::OtherVersion(version),
            _ => Message::Closed,
        })
    }
}

impl AsFd for Member {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Forwarded {
    fn envelope(&self) -> Envelope {
        let [source, destination] = self.addresses.map(|address| ip_of(Gid(address)));
        let [source_port, destination_port] = self.ports.map(U16::get);
        let path = Path { source, destination, traffic_class: self.traffic_class };
        Envelope {
            path,
            source_port,
            destination_port,
            hop_limit: self.hop_limit,
            id: self.id.get(),
            is_followed: false,
        }
    }
}
