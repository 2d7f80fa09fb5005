//! The connection manager joined to the port: its datagrams, and which process each is for.

mod connector;
mod gsi;
mod ports;
mod routes;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nicless_core::{CmId, CmIdEntry, CmIndication, CmState, Counter, SideTable, Verbs};
use nicless_host::random;
use nicless_host::wait::reactor::Reactor;

use super::LocalPort;
use super::group::{Group, Sorted};
use crate::cm::{Manager, Output, HANDSHAKE_TIMEOUT, prefix_of};
use crate::engine::{Neighbours, Presence};
use crate::wire::mad::{Mad, Message, Request, reason};
use crate::wire::{Envelope, Path};
pub(super) use gsi::ICMP_ERRORS;
use gsi::Gsi;
use ports::Ports;

/// A process on this host that has left a ping unanswered for this long is taken to be paused.
const PAUSED_AFTER: Duration = Duration::from_millis(100);

pub(super) struct Agent {
    local: LocalPort,
    slot: u8,
    manager: Manager<CmId>,
    /// Each CM id's communication id.
    calls: SideTable<CmIdEntry, u32>,
    ports: Ports,
    gsi: Gsi,
}

/// A datagram as it arrived, and the processes to pass it to; none if it was passed to us.
pub(super) struct Delivery<'a> {
    pub(super) envelope: Envelope,
    pub(super) packet: &'a [u8],
    pub(super) group: Option<&'a mut Group>,
}

impl Delivery<'_> {
    /// Returns whether there is another process in `slot`, even one too busy to take it.
    fn pass_to(&mut self, verbs: &mut Verbs, slot: u8) -> bool {
        let Some(group) = self.group.as_deref_mut() else { return false };
        let sorted = group.forward(slot, &self.envelope, self.packet);
        if sorted == Sorted::Forwarded {
            verbs.count(Counter::ForwardedPackets);
        }
        sorted != Sorted::Vacant(slot)
    }
}

impl Agent {
    pub(super) fn new(local: &LocalPort, slot: u8, guid: u64, reactor: &Arc<Reactor>) -> Self {
        Self {
            local: local.clone(),
            slot,
            manager: Manager::new(slot, guid, random::u32()),
            calls: SideTable::default(),
            ports: Ports::new(local.clone(), slot),
            gsi: Gsi::new(local.clone(), Arc::clone(reactor)),
        }
    }

    /// Takes the payload of a datagram for QP 1.
    pub(super) fn receive(&mut self, verbs: &mut Verbs, now: Instant, payload: &[u8], mut delivery: Delivery<'_>) {
        let Some(mad) = Mad::decode(payload) else { return verbs.count(Counter::DroppedBadMad) };
        let back = delivery.envelope.path.reversed();
        if routes::own_address(verbs.profile(), back.source) != Some(back.source) {
            return verbs.count(Counter::DroppedWrongAddress);
        }
        if self.manager.handle(now, back.destination, &mad) {
            return;
        }
        let refusal = match &mad.message {
            Message::Request(request) => self.take_request(verbs, now, &mad, request, delivery).err(),
            // Its sender gave up before it learnt an id, so nothing says whose it is.
            Message::Reject { .. } if mad.receiver == 0 => {
                let others = delivery.group.as_deref().map(Group::other_slots).unwrap_or_default();
                others.into_iter().for_each(|slot| _ = delivery.pass_to(verbs, slot));
                Some(reason::UNKNOWN_CONNECTION)
            }
            _ => (!delivery.pass_to(verbs, prefix_of(mad.receiver))).then_some(reason::UNKNOWN_CONNECTION),
        };
        refusal.into_iter().for_each(|reason| self.manager.refuse(back, &mad, reason));
    }

    /// Hands a new request to its listener, here or in another process, or says why not.
    fn take_request(
        &mut self,
        verbs: &mut Verbs,
        now: Instant,
        mad: &Mad,
        request: &Request,
        mut delivery: Delivery<'_>,
    ) -> Result<(), u16> {
        let traffic_class = request.terms.map_or(0, |terms| terms.traffic_class);
        let back = Path { traffic_class, ..delivery.envelope.path.reversed() };
        let (space, device) = (request.space(), verbs.profile());
        let addresses = request.addresses.filter(|&(_, to)| routes::own_address(device, to) == Some(back.source));
        let ((from, to), port) = addresses.zip(request.service.port_in(space)).ok_or(reason::NO_LISTENER)?;
        let to = SocketAddr::new(to, port);
        let Some(listener) = self.ports.listener(space, to) else {
            return match self.ports.find_listener(space, to) {
                Ok(Some(slot)) if slot != self.slot && delivery.pass_to(verbs, slot) => Ok(()),
                Ok(_) => Err(reason::NO_LISTENER),
                // Out of descriptors, we cannot tell. The request will come again.
                Err(_) => Ok(()),
            };
        };
        if !verbs.cm_id(listener).listens_at(to.ip()) {
            return Err(reason::NO_LISTENER);
        } else if request.terms.is_some_and(|terms| !terms.is_reliable) {
            return Err(reason::WRONG_SERVICE_TYPE);
        } else if request.params.mtu > device.active_mtu {
            return Err(reason::WRONG_MTU);
        } else if verbs.cm_id(listener).is_backlogged() {
            // As on Linux, it gets no answer, and so comes again.
            verbs.count(Counter::DeferredBacklogFull);
            return Ok(());
        }
        let route = routes::along(device, to.ip(), back);
        // What earlier datagrams of the batch have caused is reported first.
        self.act(verbs, now, true);
        let owner = verbs.connection_requested(listener, to, from, route, request.params.clone());
        let (owner, id) = (owner.ok_or(reason::NO_RESOURCES)?, self.manager.free_id(random::u32));
        self.calls.insert(owner, id);
        self.manager.admit(now, id, owner, back, mad);
        Ok(())
    }

    /// Reads what ICMP has said of our datagrams.
    pub(super) fn take_icmp_errors(&mut self, now: Instant) {
        self.gsi.take_icmp_errors(|id, error| self.manager.handle_icmp_error(now, id, error));
    }

    /// The process is exiting.
    pub(super) fn close_all(&mut self, now: Instant) {
        self.manager.close_all(now);
    }

    #[inline]
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.manager.deadline()
    }

    /// Sends and reports whatever is due. While the port `is_behind` with its reading, nothing is
    /// repeated or given up: the answer may be there.
    #[inline]
    pub(super) fn advance(&mut self, verbs: &mut Verbs, now: Instant, is_behind: bool, neighbours: &mut Neighbours) {
        while self.manager.has_outputs() || !is_behind && self.manager.is_due(now) {
            if !is_behind {
                self.wait_for_the_paused(verbs, now, neighbours);
            }
            self.act(verbs, now, is_behind);
        }
    }

    /// A request or a reply does not time out while the process on this host that must answer it is paused.
    #[cold]
    fn wait_for_the_paused(&mut self, verbs: &Verbs, now: Instant, neighbours: &mut Neighbours) {
        for (id, owner, address, peer) in self.manager.overdue(now) {
            let cm_id = owner.map(|owner| verbs.cm_id(owner)).filter(|cm_id| {
                matches!(cm_id.state(), CmState::Connecting | CmState::Accepted)
                    && routes::own_address(verbs.profile(), address).is_some()
            });
            let slot = cm_id.and_then(|cm_id| match peer {
                0 => self.ports.find_listener(cm_id.space(), cm_id.peer()?).ok()?,
                peer => Some(prefix_of(peer)),
            });
            if let Some(Presence::Unresponsive(since)) = slot.map(|slot| neighbours.presence(slot, now, now))
                && now - since >= PAUSED_AFTER
            {
                self.manager.wait_until(id, now + HANDSHAKE_TIMEOUT);
            }
        }
    }

    #[cold]
    fn act(&mut self, verbs: &mut Verbs, now: Instant, is_behind: bool) {
        let is_in_use = |owner| verbs.cm_id(owner).state() == CmState::Established || verbs.has_received_on(owner);
        let outputs = if is_behind { self.manager.take_outputs() } else { self.manager.advance(now, is_in_use) };
        for output in outputs {
            match output {
                Output::Send(path, mad) => {
                    if let Err(error) = self.gsi.send(path, &mad) {
                        verbs.count(Counter::SendErrors);
                        error.inspect(|&error| self.manager.handle_icmp_error(now, mad.sender, error));
                    }
                }
                Output::Indication(owner, indication) => {
                    verbs.indicate(owner, self.with_cure(verbs.cm_id(owner), indication))
                }
                Output::Count(counter) => verbs.count(counter),
            }
        }
    }

    /// Adds what to do when a request has found nobody.
    fn with_cure(&self, cm_id: &CmIdEntry, mut indication: CmIndication) -> CmIndication {
        if let (
            CmIndication::Rejected { status: CmIndication::NO_LISTENER, reason: Some(reason), .. }
            | CmIndication::NoListener { reason, .. }
            | CmIndication::Unreachable { reason, .. },
            CmState::Connecting,
            Some(peer),
        ) = (&mut indication, cm_id.state(), cm_id.peer())
        {
            *reason = format!("{reason}. {}", routes::cure_for_absence(&self.local, peer.ip()));
        }
        indication
    }
}
