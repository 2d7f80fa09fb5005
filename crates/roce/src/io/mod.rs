//! The engine joined to sockets and the clock.

mod adapters;
mod cm;
mod ping_pong;
mod flows;
mod group;
mod rx;
mod interface;
mod multicast;
mod tx;
mod capture_tap;
mod sys;
mod tap;

use std::net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nicless_core::{
    Address, Caller, Connector, Counter, Gid, Notice, QpId, QpState, Qpn, Refusal, Service, Transport, Verbs,
};
use nicless_host::interface::Interface;
use nicless_host::random;
use nicless_host::wait::interrupt_mask::{self, InterruptMask};
use nicless_host::wait::reactor::Reactor;

use nicless_inject::Injector;
use nicless_pcap::Capture;

use crate::engine::{Engine, PacketIo, TidOptions, DropReason, Context};
use crate::wire::tid::Generation;
use crate::wire::{self, Body, Envelope, ip_of, mad};
use cm::{Delivery, Agent};
use ping_pong::PingPong;
use group::{Group, OtherVersion, Sorted};
use rx::Rx;
pub use interface::{TidFlows, UdpPort, check_link, describe_link};
use multicast::Memberships;
use tx::Tx;
pub use capture_tap::CaptureTap;
use tap::Tap;

/// How soon a receipt that waits for the program to poll is looked at again.
const LONGEST_HOLD: Duration = Duration::from_millis(1);
/// How soon a full socket is tried again.
const SOCKET_FULL: Duration = Duration::from_micros(50);
/// The most datagrams that a flow gives before more is asked for, and others are heard.
const FLOW_BATCH: usize = 5;
/// Bytes that are read before more is sent. A call must be able to read more small packets than it
/// sends, or the answers overflow the socket.
const RECEIVED_PER_CALL: usize = 64 << 10;

/// The addresses for which a UD queue pair opens a socket before it knows which it will use.
const UD_SOURCES: usize = 4;

/// Where on the network a device is.
#[derive(Clone)]
struct LocalPort {
    interface: Interface,
    index: u32,
    /// The first of its addresses, or unspecified.
    address: IpAddr,
    port: u16,
    tap: Option<Arc<Tap>>,
}

impl LocalPort {
    #[inline]
    fn socket_address(&self, address: IpAddr, port: u16) -> SocketAddr {
        match address {
            IpAddr::V6(local) if local.is_unicast_link_local() => SocketAddrV6::new(local, port, 0, self.index).into(),
            _ => SocketAddr::new(address, port),
        }
    }
}

/// The top byte of a queue pair number names its process among those that share a port.
#[inline]
fn slot_of(number: Qpn) -> u8 {
    (number.get() >> 16) as u8
}

/// All that exists from the first queue pair or bound id on.
struct Port {
    engine: Box<Engine>,
    cm: Box<Agent>,
    // Dropped before `group`, so that members who see us go find the socket gone.
    rx: Rx,
    tx: Box<Tx>,
    group: Box<Group>,
}

impl Drop for Port {
    fn drop(&mut self) {
        self.group.leave();
    }
}

/// What is found out when the device opens, because finding it may wait, which a verb must not.
#[derive(Default)]
struct Surroundings {
    link_mtu: u32,
    other_version: Option<OtherVersion>,
    /// The hardware adapter that takes our port's packets.
    card: Option<String>,
}

impl Surroundings {
    fn of(interface: &Interface, UdpPort(port): UdpPort) -> Self {
        interface.look_up().map_or_else(
            |_| Self::default(),
            |link| Self {
                link_mtu: link.mtu,
                other_version: OtherVersion::find(link.index, port),
                card: (port == wire::UDP_PORT).then(|| adapters::find(&link)).flatten(),
            },
        )
    }
}

/// Keeps a large value out of its caller's frame, since verbs run on small stacks.
#[inline(never)]
fn boxed<T>(make: impl FnOnce() -> T) -> Box<T> {
    Box::new(make())
}

fn first_address(verbs: &Verbs) -> IpAddr {
    verbs.profile().addresses().next().unwrap_or(Ipv6Addr::UNSPECIFIED.into())
}

/// The RoCEv2 transport.
pub struct Roce {
    interface: Interface,
    udp_port: UdpPort,
    tid: Option<TidFlows>,
    surroundings: Surroundings,
    interrupts: InterruptMask,
    ping_pong: PingPong,
    /// Otherwise the progress thread is working, or looks in every tick.
    thread_sleeps: bool,
    port: Option<Port>,
    memberships: Memberships,
    tap: Option<Arc<Tap>>,
}

impl Roce {
    fn stay_for_answer(&mut self, verbs: &mut Verbs) {
        if !self.ping_pong.awaits_answer(verbs) || !self.ping_pong.backoff.should_try() {
            return;
        }
        let began = Instant::now();
        while self.ping_pong.awaits_answer(verbs) {
            if began.elapsed() > ping_pong::LONGEST_STAY {
                return self.ping_pong.backoff.failed();
            }
            self.drive(verbs, |port, verbs, now| port.progress(verbs, now));
        }
        self.ping_pong.backoff.succeeded();
    }

    /// For the device that [`describe_link`] gave for `interface`, with TID READ if `tid` is given. Nothing stays open yet.
    pub fn new(interface: Interface, udp_port: UdpPort, tid: Option<TidFlows>, reactor: Arc<Reactor>) -> Self {
        Self {
            surroundings: Surroundings::of(&interface, udp_port),
            interface,
            udp_port,
            tid,
            interrupts: InterruptMask::new(reactor),
            ping_pong: PingPong::default(),
            thread_sleeps: true,
            port: None,
            memberships: Memberships::default(),
            tap: None,
        }
    }

    /// With `--pcap`, `--fault` or both.
    pub fn tapped(self, capture: Option<Arc<Capture>>, injector: Option<Arc<Injector>>) -> Self {
        Self { tap: Tap::new(capture, injector, self.udp_port.0), ..self }
    }

    #[inline(never)]
    fn open(&self, verbs: &Verbs) -> Result<Port, Refusal> {
        let (interface, index, reactor) =
            (self.interface.clone(), verbs.profile().gids[0].interface_index, self.interrupts.reactor());
        let local =
            LocalPort { interface, index, address: first_address(verbs), port: self.udp_port.0, tap: self.tap.clone() };
        let mut tx = boxed(|| Tx::new(local.clone()));
        let (rx, group) = Group::join(&local, self.surroundings.other_version, reactor, &mut tx)?;
        self.surroundings.card.iter().for_each(|card| adapters::explain(card, &local));
        let cm = boxed(|| Agent::new(&local, group.slot(), verbs.profile().guid, reactor));
        let engine = boxed(|| self.engine(group.slot(), rx.capacity()));
        Ok(Port { engine, cm, rx, tx, group })
    }

    fn engine(&self, slot: u8, capacity: usize) -> Engine {
        let mut engine = Engine::new(slot, capacity);
        if let Some(TidFlows(flows)) = self.tid {
            let (link_mtu, first_generation) = (self.surroundings.link_mtu, Generation::new(random::u32()));
            engine = engine.with_tid(TidOptions { flows, link_mtu, first_generation });
        }
        // A dissector could not show the messages in a coalesced packet.
        if self.tap.as_ref().is_some_and(|tap| tap.captures()) { engine.without_coalescing() } else { engine }
    }

    fn opened(&mut self, verbs: &Verbs) -> Result<&mut Port, Refusal> {
        let port = match self.port.take() {
            Some(port) => port,
            None => self.open(verbs)?,
        };
        let port = self.port.insert(port);
        self.interrupts.apply(&port.rx);
        port.group.deadline().inspect(|&deadline| self.interrupts.wake_by(deadline));
        Ok(port)
    }

    /// Runs `work` on the open port, then sends what it has made and sees to the next wake-up.
    #[inline]
    fn drive<T: Default>(&mut self, verbs: &mut Verbs, work: impl FnOnce(&mut Port, &mut Verbs, Instant) -> T) -> T {
        let Some(port) = &mut self.port else { return T::default() };
        let now = Instant::now();
        let result = work(port, verbs, now);
        port.tx.flush(verbs);
        // Timers run only in a call that has just emptied the socket.
        let is_behind = std::mem::replace(&mut port.tx.behind, true);
        port.cm.advance(verbs, now, is_behind, &mut port.tx.neighbours);
        port.group.follow_up(&mut port.tx.neighbours, now, !is_behind);
        port.watch(&mut self.interrupts, self.thread_sleeps);
        if let Some(deadline) = port.deadline(now) {
            self.interrupts.wake_by(deadline);
        }
        result
    }
}

impl Port {
    #[inline]
    fn watch(&mut self, interrupts: &mut InterruptMask, thread_sleeps: bool) {
        interrupts.apply(&self.rx);
        self.tx.flows.watch(interrupts.reactor(), if thread_sleeps { self.engine.busy_flows() } else { 0 });
    }

    #[inline]
    fn deadline(&self, now: Instant) -> Option<Instant> {
        let soon = if self.tx.is_backed_up() {
            Some(now + SOCKET_FULL)
        } else if self.engine.has_work() {
            Some(now)
        } else {
            self.engine.holds_receipts().then(|| now + LONGEST_HOLD)
        };
        [soon, self.tx.deadline(), self.engine.next_deadline(), self.group.deadline(), self.cm.deadline()]
            .into_iter()
            .flatten()
            .min()
    }

    #[inline]
    fn progress(&mut self, verbs: &mut Verbs, now: Instant) -> bool {
        if self.group.deadline().is_some_and(|due| due <= now) {
            self.hear_members(verbs, now, Group::catch_up);
            self.group.repair(&self.rx, &mut self.tx, now);
        }
        let Self { engine, cm, rx, tx, group } = self;
        let mut cx = Context { verbs, io: &mut **tx, now };
        let (mut received, mut bytes) = (false, 0);
        loop {
            received |= rx.fill();
            (cx.io.overrun, cx.io.behind) = (rx.is_overrun(), rx.is_behind());
            rx.for_each_packet(|envelope, packet| {
                bytes += packet.len().max(wire::BTH);
                match group.sort(&envelope, packet) {
                    Sorted::Ours => {
                        deliver(&mut cx, engine, cm, Delivery { envelope, packet, group: Some(group) })
                    }
                    Sorted::Forwarded => cx.verbs.count(Counter::ForwardedPackets),
                    Sorted::Overflowed => cx.verbs.count(Counter::DroppedNeighbourFull),
                    Sorted::Vacant(_) if !cx.io.takes(&envelope, packet) => {}
                    Sorted::Vacant(slot) if cx.io.neighbours.departure(slot).is_some() => {
                        cx.verbs.count(Counter::DroppedProcessGone)
                    }
                    Sorted::Vacant(_) => DropReason::UnknownQp.discard(&mut cx, &envelope.path, packet),
                    Sorted::Probe => {}
                }
            });
            if bytes >= RECEIVED_PER_CALL || !(rx.was_full() && rx.is_behind()) {
                break;
            }
        }
        if engine.busy_flows() != 0 {
            for flow in flows::members(cx.io.flows.ready(engine.busy_flows())) {
                received |= (0..FLOW_BATCH).take_while(|_| engine.handle_flow(&mut cx, flow)).count() > 0;
            }
        }
        engine.advance(&mut cx) || received
    }

    /// Runs `hear` on the group, and takes the packets that other processes have forwarded.
    #[cold]
    fn hear_members(
        &mut self,
        verbs: &mut Verbs,
        now: Instant,
        hear: impl FnOnce(&mut Group, &mut dyn FnMut(Envelope, &[u8])),
    ) {
        let Self { engine, cm, tx, group, .. } = self;
        let mut cx = Context { verbs, io: &mut **tx, now };
        hear(group, &mut |envelope, packet| {
            deliver(&mut cx, engine, cm, Delivery { envelope, packet, group: None })
        });
        engine.advance(&mut cx);
    }

    /// Opens the sockets that a queue pair will send from. Later the process may have no descriptor
    /// left, or be in a sandbox. A failure is met again, and explained, by the first packet.
    fn open_sources(&mut self, verbs: &Verbs, qp: QpId) {
        let (Some(qp), device) = (verbs.find_qp(qp), verbs.profile()) else { return };
        let (first, count) = match qp.attributes().address.route {
            Some(route) if qp.service() != Service::Ud => (route.source_gid_index.into(), 1),
            _ => (0, UD_SOURCES),
        };
        for (_, entry) in device.valid_gids().filter(|&(index, _)| index >= first).take(count) {
            let _ = self.tx.source_at(ip_of(entry.gid));
        }
    }
}

/// Gives a packet to the engine, unless its queue pair is in no process's slot.
#[inline]
fn deliver(cx: &mut Context<'_, Tx>, engine: &mut Engine, board: &mut Agent, delivery: Delivery<'_>) {
    match delivery.packet.get(wire::DESTINATION_OFFSET) {
        _ if !cx.io.takes(&delivery.envelope, delivery.packet) => cx.verbs.count(Counter::DroppedPortDown),
        Some(slot) if !group::SLOTS.contains(slot) => {
            deliver_to_well_known_qp(cx, engine, board, delivery)
                .unwrap_or_else(|counter| cx.verbs.count(counter));
        }
        _ => engine.handle_packet(cx, delivery.envelope, delivery.packet),
    }
}

/// An error names the counter of the drop.
fn deliver_to_well_known_qp(
    cx: &mut Context<'_, Tx>,
    engine: &mut Engine,
    board: &mut Agent,
    mut delivery: Delivery<'_>,
) -> Result<(), Counter> {
    let packet = delivery.packet;
    engine.check_integrity(cx.now, &mut delivery.envelope, packet)?;
    let (header, payload) = wire::decode(packet).map_err(wire::Malformed::counter)?;
    match (header.destination, header.body) {
        (mad::QP, Body::Datagram { qkey: mad::QKEY, .. }) => board.receive(cx.verbs, cx.now, payload, delivery),
        (mad::QP, _) => return Err(Counter::DroppedBadMad),
        (Qpn::MULTICAST, _) => multicast::deliver(cx.verbs, &delivery.envelope, &header, payload, packet.len()),
        _ => DropReason::UnknownQp.discard(cx, &delivery.envelope.path, packet),
    }
    Ok(())
}

impl Transport for Roce {
    fn add_qp(&mut self, verbs: &Verbs, qp: QpId) -> Result<Qpn, Refusal> {
        let port = self.opened(verbs)?;
        let service = verbs.qp(qp).service();
        if service == Service::Ud {
            port.rx.report_whole_headers();
        }
        Ok(port.engine.add_qp(qp, service, || random::u32() as u16))
    }

    fn check_address(&self, verbs: &Verbs, address: &Address) -> Result<(), Refusal> {
        interface::check_address(verbs.profile(), &self.interface, address)
    }

    fn notice(&mut self, verbs: &mut Verbs, notice: Notice) {
        if let (Notice::Port { active }, Some(tap)) = (notice, &self.tap) {
            tap.set_port_down(!active);
        }
        if notice == Notice::PollerMayLeave {
            self.stay_for_answer(verbs);
            self.interrupts.poller_may_leave();
        }
        self.drive(verbs, |port, verbs, now| {
            if let Notice::Moved { qp, to: QpState::Rtr, .. } = notice {
                port.open_sources(verbs, qp);
            }
            port.engine.handle_notice(&mut Context { verbs, io: &mut *port.tx, now }, notice);
        });
        if matches!(notice, Notice::Destroyed { .. })
            && let Some(port) = self.port.as_mut().filter(|port| port.engine.is_empty())
        {
            port.tx.flows.close_all(self.interrupts.reactor());
        }
    }

    fn transmit(&mut self, verbs: &mut Verbs, qp: QpId) {
        self.ping_pong.note_post(verbs, qp);
        self.drive(verbs, |port, verbs, now| {
            port.engine.handle_doorbell(&mut Context { verbs, io: &mut *port.tx, now }, qp);
        });
    }

    fn progress(&mut self, verbs: &mut Verbs, caller: Caller) -> bool {
        if caller == Caller::Poller {
            self.interrupts.polled();
        }
        self.drive(verbs, |port, verbs, now| port.progress(verbs, now))
    }

    fn descriptor_ready(&mut self, verbs: &mut Verbs, token: u64) {
        if token == cm::ICMP_ERRORS {
            self.drive(verbs, |port, _, now| port.cm.take_icmp_errors(now));
        } else if token != interrupt_mask::PACKETS {
            self.drive(verbs, |port, verbs, now| {
                port.hear_members(verbs, now, |group, deliver| group.serve(token, deliver))
            });
        }
    }

    fn addresses_changed(&mut self, verbs: &mut Verbs) {
        self.drive(verbs, |port, verbs, _| port.group.set_address(first_address(verbs)));
    }

    fn watch(&mut self, on: bool) {
        self.interrupts.set_thread_sleeps(on);
        self.thread_sleeps = on;
        if let Some(port) = &mut self.port {
            port.watch(&mut self.interrupts, on);
        }
    }

    fn flush(&mut self, verbs: &mut Verbs) {
        self.drive(verbs, |port, verbs, now| {
            port.engine.release(&mut Context { verbs, io: &mut *port.tx, now });
            port.tx.release_held();
            port.cm.close_all(now);
        });
    }

    fn connector(&mut self) -> Option<&mut dyn Connector> {
        Some(self)
    }

    fn join_group(&mut self, verbs: &Verbs, group: Gid) -> Result<(), Refusal> {
        self.opened(verbs)?.rx.take_multicast();
        self.memberships.join(verbs, group)
    }

    fn leave_group(&mut self, _: &mut Verbs, group: Gid) {
        self.memberships.leave(group);
    }
}
