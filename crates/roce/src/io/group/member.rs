//! The connection to one other process on the port, and what is said over it.

use std::io::IoSlice;
use std::os::fd::{AsFd, BorrowedFd};

use nicless_core::Gid;
use nicless_host::fork::PrivateFd;
use rustix::io::{Errno, Result};
use rustix::net::{self, RecvFlags, SendAncillaryBuffer, SendFlags};
use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::io::sys;
use crate::wire::{Envelope, LONGEST_PACKET, Path, gid_of, ip_of};

/// Of these messages, the probes and the steering program. Every message begins with it.
pub(super) const VERSION: u8 = 1;
pub(super) const LONGEST_MESSAGE: usize = 2 + size_of::<Forwarded>() + LONGEST_PACKET;

const POSITION: u8 = 1;
const PACKET: u8 = 2;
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

pub(super) enum Message<'a> {
    /// The sender's slot, and where its socket stands in the kernel's group.
    Position {
        slot: u8,
        index: Option<u8>,
    },
    Packet(Envelope, &'a [u8]),
    OtherVersion(u8),
    /// It has gone, or has said something senseless.
    Closed,
}

pub(super) struct Member {
    socket: PrivateFd,
    pub(super) slot: Option<u8>,
    pub(super) index: Option<u8>,
    pub(super) has_spoken: bool,
    /// Our latest position did not fit into its queue.
    pub(super) is_behind: bool,
}

impl Member {
    /// `None` for another user's process: it cannot share the port, whatever it says.
    pub(super) fn new(socket: PrivateFd, slot: Option<u8>) -> Option<Self> {
        let same_user = sys::peer_user(&socket) == Ok(rustix::process::geteuid().as_raw());
        same_user.then_some(Self { socket, slot, index: None, has_spoken: false, is_behind: false })
    }

    pub(super) fn tell_position(&self, slot: u8, index: Option<u8>) -> Result<()> {
        self.send(POSITION, &[slot, index.unwrap_or(UNKNOWN_INDEX)], &[])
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
    pub(super) fn receive<'a>(&self, buffer: &'a mut [u8; LONGEST_MESSAGE]) -> Option<Message<'a>> {
        let length = match net::recv(self, &mut buffer[..], RecvFlags::empty()) {
            Ok((length, _)) => length,
            // A reset is reported ahead of what the member said before it left.
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNRESET) => return None,
            Err(_) => 0,
        };
        Some(match &buffer[..length] {
            &[VERSION, POSITION, slot, index] => {
                Message::Position { slot, index: Some(index).filter(|&index| index != UNKNOWN_INDEX) }
            }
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
