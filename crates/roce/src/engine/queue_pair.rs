//! One queue pair as the wire sees it: which state machines it has, and which packets reach them.

use std::time::Instant;

use nicless_core::{Counter, Psn, QpId, QpState, Service, Verbs, XrcRole};

use super::budget::Budget;
use super::congestion::{self, Notifier};
use super::requester::Requester;
use super::responder::Responder;
use super::segment::{Connection, Peer};
use super::unreliable::{Receiver, Sender};
use super::{Context, DropReason, Packet, PacketIo};
use crate::wire::{Body, Header, Path, gid_of};

/// Packets that a queue pair sends before the next one has its turn.
const PACKETS_PER_TURN: u32 = 128;

/// A bound on the packets sent in one go.
pub(super) struct Quota {
    allowed: u32,
    sent: u32,
}

impl Quota {
    pub(super) fn new(allowed: u32) -> Self {
        Self { allowed, sent: 0 }
    }

    #[inline]
    pub(super) fn may_send(&self, io: &impl PacketIo) -> bool {
        self.sent < self.allowed && !io.is_backed_up()
    }

    #[inline]
    pub(super) fn count(&mut self) {
        self.sent += 1;
    }

    pub(super) fn count_many(&mut self, packets: u32) {
        self.sent += packets;
    }

    pub(super) fn was_used(&self) -> bool {
        self.sent > 0
    }
}

/// Which of the engine's lists a queue pair is in.
#[derive(Default)]
pub(super) struct Listed {
    pub(super) sending: bool,
    pub(super) answering: bool,
    pub(super) batching: bool,
    pub(super) timer: Option<Instant>,
}

/// From RTS on.
enum Outbound {
    Reliable(Box<Requester>),
    Unreliable(Sender),
}

/// From RTR on.
enum Inbound {
    Reliable(Responder),
    Unreliable(Receiver),
}

pub(super) struct QueuePair {
    connection: Connection,
    outbound: Option<Outbound>,
    inbound: Option<Inbound>,
    notifier: Notifier,
    pub(super) listed: Listed,
}

impl QueuePair {
    pub(super) fn new(connection: Connection) -> Self {
        Self { connection, outbound: None, inbound: None, notifier: Notifier::default(), listed: Listed::default() }
    }

    #[inline]
    pub(super) fn id(&self) -> QpId {
        self.connection.id
    }

    pub(super) fn moved(
        &mut self,
        cx: &mut Context<'_, impl PacketIo>,
        budget: &mut Budget,
        from: QpState,
        to: QpState,
    ) {
        if !to.receives() {
            // What was delivered is acknowledged, as a card would have done at once.
            if let Some(Inbound::Reliable(mut responder)) = self.inbound.take() {
                responder.replies.finish(cx, &self.connection);
            }
            if let Some(Outbound::Reliable(mut requester)) = self.outbound.take() {
                requester.refund(budget);
                requester.release_flow(&self.connection, budget);
            }
            (self.connection.heard, self.connection.sends_coalesced) = (Peer::Unheard, false);
            return;
        }
        let attributes = cx.verbs.qp(self.id()).attributes();
        self.connection.take_role(cx.verbs.qp(self.id()).xrc());
        let reliable = self.connection.service == Service::Rc;
        self.connection = self.connection.towards(cx.verbs, &attributes.address, attributes.peer_qp);
        self.connection.mtu = match self.connection.service {
            Service::Ud => cx.verbs.profile().active_mtu,
            _ => attributes.path_mtu,
        };
        let share = budget.share(self.connection.mtu);
        match (from, to) {
            (_, QpState::Rtr) if reliable => {
                self.inbound = Some(Inbound::Reliable(Responder::new(attributes.receive_psn)));
            }
            (_, QpState::Rtr) => self.inbound = Some(Inbound::Unreliable(Receiver::default())),
            (QpState::Rtr, _) if reliable => {
                self.outbound = Some(Outbound::Reliable(Box::new(Requester::new(attributes.send_psn, share))));
                // Now, since a program may enter a sandbox once it is connected.
                if self.connection.tid_payload.is_some() && attributes.requester_depth > 0 {
                    cx.io.open_flow(0);
                }
            }
            (QpState::Rtr, _) => {
                let sender = Sender::new(self.connection.service, attributes.send_psn, share);
                self.outbound = Some(Outbound::Unreliable(sender));
            }
            _ => {}
        }
    }

    /// The checks of 9.6.1 that need the queue pair. An RC request that is not supported has no `header`.
    #[inline]
    pub(super) fn admit(&self, verbs: &Verbs, header: Option<&Header>, arrived: &Path) -> Result<(), DropReason> {
        let ours = &self.connection;
        // One opcode serves as the CNP of every service.
        let header = header.map(|header| (header, header.body == Body::Congestion));
        let service = header.map_or(Service::Rc, |(header, is_cnp)| if is_cnp { ours.service } else { header.service });
        let fits_role = header.is_none_or(|(header, is_cnp)| match (ours.xrc, header.marks.xrc) {
            (Some(role), Some(_)) => header.body.is_request() == (role == XrcRole::Target),
            (role, xrc) => role.is_none() && xrc.is_none() || is_cnp,
        });
        let is_for_us = || match service {
            // The socket takes more addresses than the device has, such as all of 127.0.0.0/8.
            Service::Ud => verbs.profile().gids.iter().any(|entry| entry.gid == gid_of(arrived.destination)),
            _ => arrived.source == ours.path.destination && arrived.destination == ours.path.source,
        };
        if service != ours.service || !fits_role {
            Err(DropReason::OtherService)
        } else if !verbs.qp(ours.id).state().receives() {
            Err(DropReason::NotReceiving(verbs.qp(ours.id).state()))
        } else if !is_for_us() {
            Err(DropReason::OtherPath(ours.path.reversed()))
        } else {
            Ok(())
        }
    }

    #[inline]
    pub(super) fn receive(&mut self, cx: &mut Context<'_, impl PacketIo>, budget: &mut Budget, packet: &Packet<'_>) {
        if packet.header.body == Body::Congestion {
            return self.slow_down(cx);
        }
        let shown = if packet.header.marks.negotiates { Peer::Negotiates } else { Peer::Standard };
        self.connection.heard = self.connection.heard.max(shown);
        let marks = packet.header.marks;
        self.connection.sends_coalesced |= self.connection.takes_coalesced && marks.negotiates && marks.takes_coalesced;
        let at = &self.connection;
        self.notifier.note(cx, at, packet);
        match (!packet.header.body.is_request(), &mut self.outbound, &mut self.inbound) {
            (true, Some(Outbound::Reliable(requester)), _) => requester.receive(cx, at, budget, packet),
            (true, Some(Outbound::Unreliable(sender)), _) => sender.receive_receipt(cx.now, packet.header.psn),
            (false, _, Some(Inbound::Reliable(responder))) => responder.receive(cx, at, packet),
            (false, _, Some(Inbound::Unreliable(receiver))) => receiver.receive(cx, at, packet),
            _ => cx.verbs.count(Counter::DroppedQpNotReady),
        }
    }

    #[cold]
    fn slow_down(&mut self, cx: &mut Context<'_, impl PacketIo>) {
        // A pause is not drawn out, so that no stream of CNPs stops a sender altogether.
        let end = Some(cx.now + congestion::PAUSE);
        if let Some(Inbound::Reliable(responder)) = &mut self.inbound {
            responder.replies.paused_until = responder.replies.paused_until.or(end);
        }
        match &mut self.outbound {
            Some(Outbound::Reliable(requester)) => return requester.slow_down(cx),
            Some(Outbound::Unreliable(sender)) => sender.slowed_until = sender.slowed_until.or(end),
            None => {}
        }
        cx.verbs.count(Counter::CongestionNotices);
    }

    /// Takes one datagram from the queue pair's flow, and returns false if there was none.
    pub(super) fn receive_on_flow(
        &mut self,
        cx: &mut Context<'_, impl PacketIo>,
        budget: &mut Budget,
        flow: u8,
    ) -> bool {
        let sends = cx.verbs.qp(self.connection.id).state().sends();
        match &mut self.outbound {
            Some(Outbound::Reliable(requester)) if sends && requester.awaits_flow() => {
                requester.receive_on_flow(cx, &self.connection, budget)
            }
            _ => cx
                .io
                .receive_on_flow(flow, &mut budget.buffer)
                .inspect(|_| cx.verbs.count(Counter::TidDroppedStale))
                .is_some(),
        }
    }

    pub(super) fn receive_unsupported(&mut self, cx: &mut Context<'_, impl PacketIo>, opcode: u8, psn: Psn) {
        if let Some(Inbound::Reliable(responder)) = &mut self.inbound {
            responder.receive_unsupported(cx, &self.connection, opcode, psn);
        }
    }

    #[inline]
    pub(super) fn look_again(&mut self) {
        if let Some(Outbound::Reliable(requester)) = &mut self.outbound {
            requester.look_again();
        }
    }

    #[inline]
    pub(super) fn may_batch(&self, verbs: &Verbs) -> bool {
        matches!(&self.outbound, Some(Outbound::Reliable(requester)) if requester.may_batch(verbs.qp(self.id()), &self.connection))
    }

    #[inline]
    pub(super) fn wants_to_send(&self, verbs: &Verbs) -> bool {
        let qp = verbs.qp(self.id());
        match &self.outbound {
            Some(Outbound::Reliable(requester)) => qp.state().sends() && requester.wants_to_send(qp),
            Some(Outbound::Unreliable(sender)) => qp.state().sends() && sender.wants_to_send(qp),
            None => false,
        }
    }

    pub(super) fn send_requests(&mut self, cx: &mut Context<'_, impl PacketIo>, budget: &mut Budget, all: &mut Quota) {
        let mut quota = Quota::new(PACKETS_PER_TURN);
        match &mut self.outbound {
            _ if !cx.verbs.qp(self.connection.id).state().sends() => {}
            Some(Outbound::Reliable(requester)) => requester.send(cx, &self.connection, budget, &mut quota),
            Some(Outbound::Unreliable(sender)) => sender.send(cx, &self.connection, &mut quota),
            None => {}
        }
        all.sent += quota.sent;
    }

    #[inline]
    pub(super) fn owes_answer(&self) -> bool {
        match &self.inbound {
            Some(Inbound::Reliable(responder)) => responder.replies.are_owed(),
            Some(Inbound::Unreliable(receiver)) => receiver.owes_receipt(),
            None => false,
        }
    }

    /// Returns whether responses are left that did not fit into `quota`.
    pub(super) fn answer(&mut self, cx: &mut Context<'_, impl PacketIo>, quota: &mut Quota) -> bool {
        match &mut self.inbound {
            Some(Inbound::Reliable(responder)) => {
                return responder.replies.send(cx, &self.connection, quota);
            }
            Some(Inbound::Unreliable(receiver)) => receiver.answer(cx, quota),
            None => {}
        }
        false
    }

    /// Those of the sending and of the receiving half.
    #[inline]
    fn deadlines(&self) -> [Option<Instant>; 2] {
        let outbound = self.outbound.as_ref().and_then(|outbound| match outbound {
            Outbound::Reliable(requester) => requester.deadline(),
            Outbound::Unreliable(sender) => sender.deadline(),
        });
        [outbound, if let Some(Inbound::Reliable(responder)) = &self.inbound { responder.deadline() } else { None }]
    }

    #[inline]
    pub(super) fn deadline(&self) -> Option<Instant> {
        match self.deadlines() {
            [Some(first), Some(second)] => Some(first.min(second)),
            [first, second] => first.or(second),
        }
    }

    /// Acts on the deadline, and returns false if it has moved back meanwhile.
    pub(super) fn expire(&mut self, cx: &mut Context<'_, impl PacketIo>, budget: &mut Budget) -> bool {
        let [sends, receives] = self.deadlines().map(|deadline| deadline.is_some_and(|due| due <= cx.now));
        match &mut self.outbound {
            Some(Outbound::Reliable(requester)) if sends => requester.expire(cx, &self.connection, budget),
            Some(Outbound::Unreliable(sender)) if sends => sender.expire(cx.now),
            _ => {}
        }
        if let (true, Some(Inbound::Reliable(responder))) = (receives, &mut self.inbound) {
            responder.expire(cx);
            responder.replies.send(cx, &self.connection, &mut Quota::new(0));
        }
        sends || receives
    }
}
