//! How much all the queue pairs of a device may have in flight together.
//!
//! A card sends into a lossless fabric; we send into socket buffers, which drop what does not fit.
//! READ responses receive_on_flow in our own, and requests in a peer's, which is taken to be as large.

use std::time::Duration;

use nicless_core::Mtu;

use super::flows::Flows;

/// More in flight only pushes the data out of the caches before it is read.
const MOST: u64 = 4 << 20;
/// After this long, a silent peer's packets stop counting against the budget of all the others.
const SHORTEST_GRACE: Duration = Duration::from_millis(32);
const MOST_DOUBLINGS: u64 = 5;
/// Probes spend nothing, so only this many queue pairs may probe between two packets that arrive.
const PROBES_UNHEARD: u32 = 64;

pub(super) struct Budget {
    limit: u64,
    spent: u64,
    /// What has been written off, and how often we have probed, since the device last heard anything.
    written_off: u64,
    probes: u32,
    /// TID READs receive_on_flow in sockets of their own, and spend nothing.
    pub(super) flows: Flows,
    /// Room for a flow's datagram or for a coalesced packet, which a program's stack may not have. Empty without TID READ.
    pub(super) buffer: Box<[u8]>,
}

impl Budget {
    pub(super) fn new(receive_buffer: usize) -> Self {
        // The last request may overdraw it by one part of a READ.
        let limit = (receive_buffer as u64 / 4 * 3).clamp(1, MOST);
        Self { limit, spent: 0, written_off: 0, probes: 0, flows: Flows::default(), buffer: Box::default() }
    }

    /// What the kernel may charge a socket for these: it rounds buffers up, and adds its own records.
    #[inline]
    pub(super) fn cost(packets: u32, payload: u32) -> u64 {
        1024 * u64::from(packets) + 2 * u64::from(payload)
    }

    /// How many bytes safely fit a socket of this `capacity`, in packets that carry `payload`.
    pub(super) fn payload_within(capacity: usize, payload: u32) -> u32 {
        // From 16 KiB on, the kernel keeps a datagram in pages, and rounds nothing up.
        let cost = if payload >= 16 << 10 { u64::from(payload) + 4096 } else { Self::cost(1, payload) };
        ((capacity as u64 / 4 * 3).min(MOST) * u64::from(payload) / cost) as u32
    }

    /// How many full packets make a third of the budget; at least one.
    pub(super) fn share(&self, mtu: Mtu) -> u32 {
        (self.limit / 3 / Self::cost(1, mtu.bytes())).max(1) as u32
    }

    #[inline]
    pub(super) fn has_room(&self) -> bool {
        self.spent < self.limit
    }

    #[inline]
    pub(super) fn spend(&mut self, cost: u64) {
        self.spent += cost;
    }

    #[inline]
    pub(super) fn refund(&mut self, cost: u64) {
        self.spent -= cost;
    }

    /// A packet has come for one of the queue pairs.
    #[inline]
    pub(super) fn heard(&mut self) {
        (self.written_off, self.probes) = (0, 0);
    }

    /// How long unanswered packets count. If nothing at all is heard, the peer more likely waits for
    /// a processor with a full socket, so each budget that is written off doubles this.
    pub(super) fn grace(&self) -> Duration {
        SHORTEST_GRACE * (1 << (self.written_off / self.limit).min(MOST_DOUBLINGS))
    }

    pub(super) fn write_off(&mut self, cost: u64) {
        self.refund(cost);
        self.written_off += cost;
    }

    pub(super) fn allows_probe(&mut self) -> bool {
        self.probes = self.probes.saturating_add(1);
        self.probes <= PROBES_UNHEARD
    }
}
