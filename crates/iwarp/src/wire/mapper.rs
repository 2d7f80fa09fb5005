//! The datagrams of the iWARP port mapper, as rdma-core's iwpmd sends them.
//!
//! An adapter with a TCP stack of its own moves each listener to another port. The connecting peer sends
//! a request, the accepting peer's mapper accepts it with that port or rejects it, and an accept is acknowledged.

use std::net::{IpAddr, SocketAddr};

use zerocopy::big_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const PORT: u16 = 3935;
/// A request, which goes on with the address from which the connection will really come.
pub const LONGEST: usize = size_of::<Layout>() + 16;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Layout {
    /// Two bits of version, two of kind and four of IP version.
    first: u8,
    lifetime: u8,
    /// In a request, the port from which the connection will really come.
    mapped_connecting_port: U16,
    accepting_port: U16,
    connecting_port: U16,
    handle: U64,
    connecting_address: [u8; 16],
    accepting_address: [u8; 16],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Request = 0,
    Accept = 1,
    Ack = 2,
    Reject = 3,
}

/// Both addresses are of one IP version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message {
    pub kind: Kind,
    /// The connecting peer chooses it, and each answer repeats it.
    pub handle: u64,
    pub connecting: SocketAddr,
    /// In an accept and its ack, where to connect.
    pub accepting: SocketAddr,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadMessage {
    #[error("no port mapper's message has {0} bytes")]
    Length(usize),
    #[error("it is in version {0} of the port mapper's protocol, and nicless has 0")]
    Version(u8),
    #[error("it names IP version {0}")]
    IpVersion(u8),
}

fn field(address: SocketAddr) -> [u8; 16] {
    match address.ip() {
        IpAddr::V4(ip) => (u128::from(ip.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(ip) => ip.octets(),
    }
}

impl Message {
    pub fn parse(datagram: &[u8]) -> Result<Self, BadMessage> {
        let layout = match Layout::read_from_prefix(datagram) {
            Ok((layout, rest)) if matches!(rest.len(), 0 | 16) => layout,
            _ => return Err(BadMessage::Length(datagram.len())),
        };
        if layout.first >> 6 != 0 {
            return Err(BadMessage::Version(layout.first >> 6));
        }
        // iwpmd leaves whatever was on its stack behind an IPv4 address.
        let address = |field @ [a, b, c, d, ..]: [u8; 16], port: U16| match layout.first & 0xf {
            4 => Ok(SocketAddr::from(([a, b, c, d], port.get()))),
            6 => Ok(SocketAddr::from((field, port.get()))),
            other => Err(BadMessage::IpVersion(other)),
        };
        Ok(Self {
            kind: [Kind::Request, Kind::Accept, Kind::Ack, Kind::Reject][usize::from(layout.first >> 4)],
            handle: layout.handle.get(),
            connecting: address(layout.connecting_address, layout.connecting_port)?,
            accepting: address(layout.accepting_address, layout.accepting_port)?,
        })
    }

    /// A request says that the connection comes from `connecting` itself, since we move no port.
    pub fn encode(&self) -> Vec<u8> {
        let is_request = self.kind == Kind::Request;
        let layout = Layout {
            first: (self.kind as u8) << 4 | if self.accepting.is_ipv4() { 4 } else { 6 },
            lifetime: 0,
            mapped_connecting_port: if is_request { self.connecting.port() } else { 0 }.into(),
            accepting_port: self.accepting.port().into(),
            connecting_port: self.connecting.port().into(),
            handle: self.handle.into(),
            connecting_address: field(self.connecting),
            accepting_address: field(self.accepting),
        };
        [layout.as_bytes(), if is_request { &layout.connecting_address } else { &[] }].concat()
    }
}
