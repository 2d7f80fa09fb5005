//! Receiving on a flow: a datagram goes into a buffer, and its packets are checked and then copied.
//!
//! The kernel could scatter it straight into the READ's pages, but only before anyone has checked it,
//! and a program may look at its sink at any moment.

use nicless_core::Counter;
use nicless_core::Fault;

use super::{Claim, Flow};
use crate::engine::budget::Budget;
use crate::engine::requester::Requester;
use crate::engine::segment::Connection;
use crate::engine::{Context, PacketIo};
use crate::wire::tid::Label;
use crate::wire::{BLOCK_PACKETS, Envelope, decode, icrc};

/// Why a packet is of no use.
enum Miss {
    Foreign,
    Stale,
    /// The answer to a probe that found nothing amiss.
    Needless,
    Gap,
    Damaged,
    Unplaced(Fault),
}

impl Requester {
    /// Whether responses are due on a flow.
    pub(in crate::engine) fn awaits_flow(&self) -> bool {
        !self.tid.asks.is_empty()
    }

    /// Takes one datagram from the flow that we await, and returns false if there was none.
    pub(in crate::engine) fn receive_on_flow(
        &mut self,
        cx: &mut Context<'_, impl PacketIo>,
        at: &Connection,
        budget: &mut Budget,
    ) -> bool {
        let Claim::Held(flow) = self.tid.claim else { return false };
        let Some(datagram) = cx.io.receive_on_flow(flow.index, &mut budget.buffer) else { return false };
        // A READ whose sink has been deregistered can only fail, so it need not hold the flow until its data comes.
        let (read, mtu) = (self.started[0], at.mtu.bytes());
        let offset = (self.acked - read.first) as u32 * mtu;
        if let Err(fault) = cx.verbs.scatter_result(at.id, read.number, offset, mtu, |_| ()) {
            cx.verbs.fail_send(at.id, read.number, fault);
            return false;
        }
        if datagram.envelope.path.source != at.path.destination || datagram.length == 0 {
            cx.verbs.count(Counter::TidDroppedForeign);
            return true;
        }
        let envelope = Envelope { path: at.path.reversed(), destination_port: flow.socket.port, ..datagram.envelope };
        let (mut to, mut miss) = (self.acked, None);
        for (id, packet) in (0..).zip(budget.buffer[..datagram.length].chunks(datagram.segment.max(1))) {
            let placed = self
                .check(at, &flow, to, Envelope { id, ..envelope }, packet)
                .and_then(|payload| self.place_payload(cx, at, to, payload).map_err(Miss::Unplaced));
            match placed {
                Ok(end) => to = end,
                Err(Miss::Needless) => {}
                Err(Miss::Foreign) => cx.verbs.count(Counter::TidDroppedForeign),
                Err(Miss::Stale) => cx.verbs.count(Counter::TidDroppedStale),
                Err(last) => {
                    miss = Some(last);
                    break;
                }
            }
        }
        if datagram.envelope.path.is_congested() {
            self.slow_down(cx);
        }
        if to > self.acked {
            let placed = (to - self.acked) * u64::from(at.mtu.bytes());
            cx.verbs.count_by(Counter::TidBytesPlaced, placed);
            self.tid.merging.note(placed as usize, flow.payload, cx.now);
            self.progress(cx, at, budget, &flow, to);
        }
        match miss {
            Some(Miss::Unplaced(fault)) => cx.verbs.fail_send(at.id, self.started[0].number, fault),
            Some(Miss::Gap) => self.ask_again(cx, at, budget, Counter::SequenceErrors),
            Some(Miss::Damaged) => self.ask_again(cx, at, budget, Counter::DroppedBadIcrc),
            _ => {}
        }
        true
    }

    /// The payload of `packet`, if it is whole and is the response that begins at packet `next`.
    fn check<'p>(
        &self,
        at: &Connection,
        flow: &Flow,
        next: u64,
        mut envelope: Envelope,
        packet: &'p [u8],
    ) -> Result<&'p [u8], Miss> {
        let (label, psn) = (Label::parse(packet).ok_or(Miss::Foreign)?, self.psn(next));
        if label.generation != flow.generation || label.psn.ahead_of(psn) < 0 {
            return Err(Miss::Stale);
        } else if label.destination != at.number {
            return Err(Miss::Foreign);
        }
        let end = self.tid.asks.iter().find(|&&end| end > next).ok_or(Miss::Needless)?;
        if label.psn != psn {
            return Err(Miss::Gap);
        }
        // Only nicless sends to a flow, and it numbers the packets of each block from 0.
        let is_whole = icrc::verify(&mut envelope, packet) && envelope.id < BLOCK_PACKETS;
        let due = ((end - next) * u64::from(at.mtu.bytes())).min(flow.payload.into());
        match decode(packet).ok().filter(|_| is_whole) {
            Some((_, [])) => Err(Miss::Needless),
            Some((_, payload)) if payload.len() as u64 == due => Ok(payload),
            _ => Err(Miss::Damaged),
        }
    }

    /// Copies the data that begins at packet `next` into its READ, and returns the packet after it.
    fn place_payload(
        &self,
        cx: &mut Context<'_, impl PacketIo>,
        at: &Connection,
        next: u64,
        payload: &[u8],
    ) -> Result<u64, Fault> {
        let (read, mtu) = (self.request_with(next), at.mtu.bytes());
        cx.verbs.place_result(at.id, read.number, (next - read.first) as u32 * mtu, payload.into())?;
        Ok(next + payload.len() as u64 / u64::from(mtu))
    }

    /// All before packet `to` is in its place.
    fn progress(
        &mut self,
        cx: &mut Context<'_, impl PacketIo>,
        at: &Connection,
        budget: &mut Budget,
        flow: &Flow,
        to: u64,
    ) {
        while self.tid.asks.pop_front_if(|end| *end <= to).is_some() {}
        (self.tid.is_proven, self.tid.is_echoed, self.tid.strikes, self.tid.fallbacks) = (true, false, 0, 0);
        self.advance(cx, at, budget, to);
        let oldest = self.started.front().map(|read| read.number);
        if self.tid.rejected.as_ref().is_some_and(|rejected| Some(rejected.0) == oldest) {
            self.fail_if_rejected(cx, at);
        } else if oldest.is_none() || self.acked == self.next && self.is_turn_over(flow, at, budget) {
            self.release_flow(at, budget);
        }
    }
}
