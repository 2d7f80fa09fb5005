//! What RoCEv2 puts in a UDP datagram: transport headers, payload, padding and the invariant CRC.
#![forbid(unsafe_code)]

pub mod coalesced;
mod decode;
mod encode;
mod envelope;
mod header;
pub mod icrc;
pub mod mad;
pub mod tid;

pub use decode::{Malformed, decode};
pub use encode::Encoded;
pub use envelope::{Envelope, Path, gid_of, ip_of};
pub use header::{Aeth, Body, Header, Marks, Part, Reth, Syndrome, is_unreliable};

/// The port that IANA has assigned to RoCEv2.
pub const UDP_PORT: u16 = 4791;
/// The length of the Base Transport Header, which begins every packet.
pub const BTH: usize = 12;
/// Where in the BTH the top byte of the destination queue pair number is.
pub const DESTINATION_OFFSET: usize = 5;
/// The length of the invariant CRC, which ends every packet.
pub const ICRC: usize = 4;
/// What Linux sets aside for headers when it derives a RoCE port's MTU from its link's.
pub const MOST_OVERHEAD: u32 = 96;
/// No UDP datagram is longer, whether or not the kernel has merged several packets into it.
pub const LONGEST_DATAGRAM: usize = 1 << 16;
/// The most packets that we send as one block, which is what every kernel takes.
pub const BLOCK_PACKETS: u16 = 64;
/// No packet to the RoCE port is longer.
pub const LONGEST_PACKET: usize = 4096 + MOST_OVERHEAD as usize;
