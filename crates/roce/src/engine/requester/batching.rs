//! Making short requests cheap: posts that wait for each other, and messages that share a packet.
//!
//! A message in a coalesced packet has its own PSN, so after a loss it is sent again as an ordinary packet.

use nicless_core::{Operation, Qp, SendFlags, Tag, Wqe};

use super::{Kind, Requester, Started};
use crate::engine::budget::Budget;
use crate::engine::segment::Connection;
use crate::engine::{Context, PacketIo};
use crate::wire::coalesced::{self, Entry};
use crate::wire::{Body, Marks};

/// With this many packets in flight, the peer has work and its answer will wake us.
const BUSY: u64 = 8;
/// So many packets are worth a system call.
const WORTH_SENDING: u64 = 60;

impl Requester {
    /// Whether what has just been posted may wait for more, until the next answer or empty poll.
    #[inline]
    pub(in crate::engine) fn may_batch(&self, qp: &Qp, at: &Connection) -> bool {
        let sends = qp.sends();
        let unsent = sends.tail() - sends.started();
        // Those before the latest are taken to be as long.
        self.next - self.acked >= BUSY
            && unsent > 0
            && unsent * u64::from(at.mtu.packets(sends.wqe(sends.tail() - 1).length)) < WORTH_SENDING
    }

    /// Whether at least two new requests are next, and the peer would take them in one packet.
    #[inline]
    pub(super) fn may_coalesce(&self, qp: &Qp, at: &Connection) -> bool {
        at.sends_coalesced
            && qp.sends().tail() - qp.sends().started() >= 2
            && self.cursor == self.started.len()
            && self.held.is_none()
            && !self.cautious
            && self.fits(2)
            && self.started.back().is_none_or(|request| request.kind == Kind::Plain)
            && qp.sends().wqe(qp.sends().started()).length <= coalesced::LONGEST_MESSAGE
    }

    /// Starts as many short requests as one packet holds, and sends that. Returns false if they
    /// are fewer than two, and so left to go as usual.
    pub(super) fn send_coalesced(
        &mut self,
        cx: &mut Context<'_, impl PacketIo>,
        at: &Connection,
        budget: &mut Budget,
    ) -> bool {
        let room = &mut budget.buffer[..at.mtu.bytes() as usize];
        let (mut filled, mut end, limit) = (0, self.next, self.acked + u64::from(self.window.packets()));
        let qp = cx.verbs.qp(at.id);
        while end < limit
            && let Some(next) = cx.verbs.next_send(qp)
            && let Some((payload, entry)) = next.payload.zip(entry_for(next.wqe))
            && let Some(length) = entry.write(payload, &mut room[filled..])
        {
            let number = next.number;
            next.start();
            self.started.push_back(Started { number, first: end, packets: 1, fetches: false, kind: Kind::Plain });
            (filled, end) = (filled + length, end + 1);
        }
        if end - self.next < 2 {
            return false;
        }
        let header = at.header(self.psn(self.next), Marks { wants_ack: true, ..Marks::PLAIN }, Body::Coalesced);
        cx.io.send_contiguous(&at.path, &header, room[..filled].into());
        let cost = Budget::cost(1, filled as u32);
        budget.spend(cost);
        self.spent += cost;
        (self.next, self.frontier, self.cursor, self.unasked) = (end, end, self.started.len(), 0);
        self.window.time(end - 1, cx.now);
        self.timer.begin(cx.now);
        true
    }
}

#[inline]
fn entry_for(wqe: &Wqe) -> Option<Entry> {
    let (target, immediate) = match wqe.operation {
        _ if wqe.length > coalesced::LONGEST_MESSAGE || wqe.flags.contains(SendFlags::FENCE) => return None,
        Operation::Send { tag: Tag::None } => (None, None),
        Operation::Send { tag: Tag::Immediate(value) } => (None, Some(value)),
        Operation::Write { to, immediate } => (Some(to), immediate),
        _ => return None,
    };
    let uses_receive = target.is_none() || immediate.is_some();
    Some(Entry { target, immediate, solicited: uses_receive && wqe.flags.contains(SendFlags::SOLICITED) })
}
