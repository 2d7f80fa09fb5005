//! The classic BPF programs that send each datagram to the right process's socket.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;

use libc::{BPF_ABS, BPF_B, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_K, BPF_LD, BPF_LEN, BPF_RET, BPF_W, sock_filter};
use nicless_core::PortSpace;
use rustix::io::Result;
use zerocopy::big_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::io::sys;
use crate::wire::{DESTINATION_OFFSET, mad};

const BPF_A: u32 = 0x10;
/// Listeners that the program can tell apart, within the kernel's 4,096 instructions.
pub(super) const MOST_SERVICES: usize = 256;
const UDP_HEADER: u32 = 8;

/// A datagram that is steered to the socket at `index`, whoever's that is. Only the process in
/// `slot` accepts it, and so learns where its socket stands. It has the shape of a RoCE packet
/// with a manufacturer's opcode.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Probe {
    start: [u8; 5],
    pub(super) slot: u8,
    pub(super) index: u8,
    unused: [u8; 5],
    pub(super) round: [u8; 8],
}

impl Probe {
    const OPCODE: u8 = 0xff;
    const START: [u8; 5] = [Self::OPCODE, 0, 0xff, 0xff, 0];

    pub(super) fn new(slot: u8, index: u8, round: [u8; 8]) -> Self {
        Self { start: Self::START, slot, index, unused: [0; 5], round }
    }

    #[inline]
    pub(super) fn parse(packet: &[u8]) -> Option<Self> {
        Self::read_from_bytes(packet).ok().filter(|probe| probe.start == Self::START)
    }
}

fn statement(code: u32, k: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k }
}

fn load_byte(offset: usize) -> sock_filter {
    statement(BPF_LD | BPF_B | BPF_ABS, offset as u32)
}

/// Goes on if `comparison` with `k` holds, and otherwise skips `count` instructions.
fn skip_unless(comparison: u32, k: u32, count: u8) -> sock_filter {
    sock_filter { jf: count, ..statement(BPF_JMP | comparison | BPF_K, k) }
}

fn give(value: u32) -> sock_filter {
    statement(BPF_RET | BPF_K, value)
}

fn load_word(offset: usize) -> sock_filter {
    statement(BPF_LD | BPF_W | BPF_ABS, offset as u32)
}

/// Loads something that the kernel knows of the packet.
fn load_ancillary(what: libc::c_int) -> sock_filter {
    statement(BPF_LD | BPF_W | BPF_ABS, (libc::SKF_AD_OFF + what).cast_unsigned())
}

/// Gives the second of the pair whose first has been loaded, if there is one.
fn cases(pairs: impl Iterator<Item = (u8, u8)>) -> impl Iterator<Item = sock_filter> {
    pairs.flat_map(|(loaded, index)| [skip_unless(BPF_JEQ, loaded.into(), 1), give(index.into())])
}

/// What the requests for one listener of the connection manager have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(in crate::io) struct Service {
    /// The low half of the service id: port space and port.
    id: U32,
    /// The last word of its address, or 0 for any.
    address: U32,
    ip_version: u8,
}

impl Service {
    const ID_OFFSET: usize = mad::IDS_OFFSET + 12;

    pub(in crate::io) fn new(space: PortSpace, at: SocketAddr) -> Self {
        let (address, ip_version) = match at.ip() {
            IpAddr::V4(address) => (address.to_bits(), 4),
            IpAddr::V6(address) => (address.to_bits() as u32, 6),
        };
        Self { id: ((space as u32) << 16 | u32::from(at.port())).into(), address: address.into(), ip_version }
    }

    /// Gives `index` for its requests. Before and after it, the service id is loaded.
    fn case(self, index: u8) -> impl Iterator<Item = sock_filter> {
        // The IP header of annex A11 begins the private data, which a REQ and a SIDR_REQ have in different places.
        let header = mad::IDS_OFFSET + if self.id.get() >> 16 == PortSpace::Tcp as u32 { 140 } else { 16 };
        let address = [load_word(header + 32), skip_unless(BPF_JEQ, self.address.get(), 1)];
        let checks = if self.address == 0 { 0 } else { address.len() as u8 };
        let start = [
            skip_unless(BPF_JEQ, self.id.get(), checks + 4),
            load_byte(header + 1),
            skip_unless(BPF_JEQ, u32::from(self.ip_version) << 4, checks + 1),
        ];
        let end = [give(index.into()), load_word(Self::ID_OFFSET)];
        start.into_iter().chain(address.into_iter().take(checks.into())).chain(end)
    }
}

/// Which socket of the kernel's group gets what.
pub(super) struct Table {
    /// Each slot, with its socket's index.
    pub(super) slots: Vec<(u8, u8)>,
    pub(super) services: Vec<(Service, u8)>,
    /// The sockets of processes that are likely to be running. The first is ours.
    pub(super) awake: Vec<u8>,
}

impl Table {
    fn program(&self, most_services: usize) -> Vec<sock_filter> {
        let mut program = vec![
            load_byte(0),
            skip_unless(BPF_JEQ, Probe::OPCODE.into(), 2),
            load_byte(std::mem::offset_of!(Probe, index)),
            statement(BPF_RET | BPF_A, 0),
            load_byte(DESTINATION_OFFSET),
            // The connection manager's datagrams have the slot in the receiver's communication id.
            skip_unless(BPF_JEQ, 0, 1),
            load_byte(mad::IDS_OFFSET + 4),
        ];
        program.extend(cases(self.slots.iter().copied()));
        program.extend([load_byte(DESTINATION_OFFSET), skip_unless(BPF_JGE, 1, 1), give(self.awake[0].into())]);

        // A request names no receiver. It goes to its listener, and one that has the very address comes first.
        program.push(load_word(Service::ID_OFFSET));
        for is_wildcard in [false, true] {
            let services = self.services.iter().take(most_services).filter(|it| (it.0.address == 0) == is_wildcard);
            program.extend(services.flat_map(|&(service, index)| service.case(index)));
        }

        // The rest must be refused or passed on by a process that runs. A sender on this host does.
        let senders: Vec<_> =
            std::iter::once(load_byte(mad::IDS_OFFSET)).chain(cases(self.slots.iter().copied())).collect();
        let is_local = sock_filter { jt: 1, ..skip_unless(BPF_JEQ, libc::ARPHRD_LOOPBACK.into(), 0) };
        program.extend([
            load_ancillary(libc::SKF_AD_HATYPE),
            is_local,
            statement(BPF_JMP | libc::BPF_JA, senders.len() as u32),
        ]);
        program.extend(senders);

        // Otherwise it is left to chance, so that a repeat gets past a process that has since been stopped.
        program.push(load_ancillary(libc::SKF_AD_RANDOM));
        program.push(statement(libc::BPF_ALU | libc::BPF_MOD | BPF_K, self.awake.len() as u32));
        program.extend(cases((0..=u8::MAX).zip(self.awake.iter().copied()).skip(1)));
        program.push(give(self.awake[0].into()));
        program
    }

    /// Replaces the program of the whole group. The listeners are left out if `net.core.optmem_max` has no room for them.
    pub(super) fn steer(&self, socket: impl AsFd) -> Result<()> {
        let attach = |services| sys::attach(&socket, libc::SO_ATTACH_REUSEPORT_CBPF, &self.program(services));
        attach(MOST_SERVICES).or_else(|_| attach(0))
    }
}

/// Keeps the probes of others out of a socket, so that they neither wake its owner nor fill it.
pub(super) fn refuse_foreign_probes(socket: impl AsFd, slot: u8) -> Result<()> {
    let program = [
        statement(BPF_LD | BPF_W | BPF_LEN, 0),
        skip_unless(BPF_JGE, UDP_HEADER + size_of::<Probe>() as u32, 4),
        statement(BPF_LD | BPF_W | BPF_ABS, UDP_HEADER),
        skip_unless(BPF_JEQ, u32::from_be_bytes([Probe::OPCODE, 0, 0xff, 0xff]), 2),
        load_byte(UDP_HEADER as usize + DESTINATION_OFFSET),
        skip_unless(BPF_JEQ, slot.into(), 1),
        give(u32::MAX),
        give(0),
    ];
    sys::attach(socket, libc::SO_ATTACH_FILTER, &program)
}
