//! The classic BPF programs that send each datagram to the right process's socket.

use std::os::fd::AsFd;

use libc::{BPF_ABS, BPF_B, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_K, BPF_LD, BPF_LEN, BPF_RET, BPF_W, sock_filter};
use rustix::io::Result;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::io::sys;
use crate::wire::{DESTINATION_OFFSET, mad};

const BPF_A: u32 = 0x10;
/// Two instructions for each slot, and a few around them.
const LONGEST_PROGRAM: usize = 2 * 256 + 16;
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

/// Replaces the program of the whole group. `table` has the index of each slot's socket.
pub(super) fn steer(socket: impl AsFd, table: impl Iterator<Item = (u8, u8)> + Clone, otherwise: u8) -> Result<()> {
    let start = [
        load_byte(0),
        skip_unless(BPF_JEQ, Probe::OPCODE.into(), 2),
        load_byte(std::mem::offset_of!(Probe, index)),
        statement(BPF_RET | BPF_A, 0),
        load_byte(DESTINATION_OFFSET),
        // The connection manager's datagrams have the slot in the receiver's communication id.
        skip_unless(BPF_JEQ, 0, 1),
        load_byte(mad::IDS_OFFSET + 4),
    ];
    let cases = table.clone().flat_map(|(slot, index)| [skip_unless(BPF_JEQ, slot.into(), 1), give(index.into())]);
    // The rest of them go to anybody, so that a repeat gets past a stopped process.
    let end = [
        load_byte(DESTINATION_OFFSET),
        skip_unless(BPF_JEQ, 0, 3),
        statement(BPF_LD | BPF_W | BPF_ABS, (libc::SKF_AD_OFF + libc::SKF_AD_RANDOM).cast_unsigned()),
        statement(libc::BPF_ALU | libc::BPF_MOD | BPF_K, table.count().max(1) as u32),
        statement(BPF_RET | BPF_A, 0),
    ];
    let (mut program, mut length) = ([give(otherwise.into()); LONGEST_PROGRAM], 0);
    for step in start.into_iter().chain(cases).chain(end) {
        program[length] = step;
        length += 1;
    }
    sys::attach(socket, libc::SO_ATTACH_REUSEPORT_CBPF, &program[..=length])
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
