//! One open port without its sockets: the engine, the connection manager, and which of them a packet is for.
//!
//! Whoever has the sockets gives each packet to [`Port::deliver`] and then calls [`Port::advance`]. After
//! that, and after any other input, it sends what is queued, calls [`Agent::advance`], and sets its alarm
//! for [`Port::deadline`].
#![forbid(unsafe_code)]

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use nicless_core::{CmId, CmMessage, Counter, Qpn};

use crate::cm::{Agent, CmIo, Delivery};
use crate::engine::{Context, DropReason, Engine, Packet, PacketIo, flows_in};
use crate::wire::{self, Body, gid_of, mad};

/// The top bytes of queue pair numbers that ports can have. 0 has the management queue pairs, and 255 the multicast one.
pub(crate) const SLOTS: RangeInclusive<u8> = 1..=254;
/// How soon a receipt that waits for the program to poll is looked at again.
const LONGEST_HOLD: Duration = Duration::from_millis(1);
/// How soon a full socket is tried again.
const SOCKET_FULL: Duration = Duration::from_micros(50);
/// The most datagrams that a flow gives before more is asked for, and others are heard.
const FLOW_BATCH: usize = 5;

pub struct Port<I> {
    pub engine: Box<Engine>,
    pub cm: Box<Agent<I>>,
    /// Every socket on the UDP port gets a copy of a multicast datagram, and one worker may drive several.
    pub takes_multicast: bool,
}

impl<I: CmIo> Port<I> {
    /// Gives a packet to the engine, unless its queue pair is in no slot.
    #[inline]
    pub fn deliver(&mut self, cx: &mut Context<'_, impl PacketIo>, delivery: Delivery<'_>) {
        match delivery.packet.get(wire::DESTINATION_OFFSET) {
            Some(slot) if !SLOTS.contains(slot) => {
                self.deliver_to_well_known_qp(cx, delivery).unwrap_or_else(|counter| cx.verbs.count(counter));
            }
            _ => self.engine.handle_packet(cx, delivery.envelope, delivery.packet),
        }
    }

    /// An error names the counter of the drop.
    fn deliver_to_well_known_qp(
        &mut self,
        cx: &mut Context<'_, impl PacketIo>,
        mut delivery: Delivery<'_>,
    ) -> Result<(), Counter> {
        let (packet, group) = (delivery.packet, gid_of(delivery.envelope.path.destination));
        self.engine.check_integrity(cx.now, &mut delivery.envelope, packet)?;
        let (header, payload) = wire::decode(packet).map_err(wire::Malformed::counter)?;
        match (header.destination, header.body) {
            (mad::QP, Body::Datagram { qkey: mad::QKEY, .. }) => self.cm.receive(cx.verbs, cx.now, payload, delivery),
            (mad::QP, _) => return Err(Counter::DroppedBadMad),
            (Qpn::MULTICAST, Body::Datagram { .. }) if self.takes_multicast && !cx.verbs.members(group).is_empty() => {
                let packet = Packet { header, payload, envelope: delivery.envelope, length: packet.len() };
                packet.with_datagram(cx.verbs, |verbs, datagram| verbs.serve_multicast(group, datagram));
            }
            (Qpn::MULTICAST, _) => return Err(Counter::DroppedUnknownQp),
            _ => DropReason::UnknownQp.discard(cx, &delivery.envelope.path, packet),
        }
        Ok(())
    }

    /// Reads the flows in the set `readable`, runs the engine's timers, and sends. Returns whether there was work.
    #[inline]
    pub fn advance(&mut self, cx: &mut Context<'_, impl PacketIo>, readable: u32) -> bool {
        let mut received = false;
        for flow in flows_in(readable) {
            received |= (0..FLOW_BATCH).take_while(|_| self.engine.handle_flow(cx, flow)).count() > 0;
        }
        self.engine.advance(cx) || received
    }

    pub fn send_cm(&mut self, cx: &mut Context<'_, impl PacketIo>, owner: CmId, message: CmMessage) {
        // A DREQ must not overtake the requests that were posted before it.
        self.engine.release(cx);
        self.cm.send(cx.verbs, cx.now, owner, message);
    }

    /// The process is exiting.
    pub fn close(&mut self, cx: &mut Context<'_, impl PacketIo>) {
        self.engine.release(cx);
        self.cm.close_all(cx.now);
    }

    #[inline]
    pub fn deadline(&self, io: &impl PacketIo, now: Instant) -> Option<Instant> {
        let soon = if io.is_backed_up() {
            Some(now + SOCKET_FULL)
        } else if self.engine.has_work() {
            Some(now)
        } else {
            self.engine.holds_receipts().then(|| now + LONGEST_HOLD)
        };
        [soon, self.engine.next_deadline(), self.cm.deadline()].into_iter().flatten().min()
    }
}
