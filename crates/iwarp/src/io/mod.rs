//! The transport: each queue pair's stream on a TCP connection of its own.

mod acks;
mod connections;
mod device;
mod dialling;
mod ending;
mod handshake;
mod listening;
mod mapper;
mod pace;
mod ports;
mod socket;
mod sys;
mod tap;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use device::{describe, describe_link};
use nicless_core::{
    Address, Caller, CmId, CmIdEntry, CmIndication, Connector, Notice, Qp, QpId, Qpn, Refusal, SideTable, Transport,
    Verbs,
};
use nicless_host::interface::Interface;
use nicless_host::report::timeouts;
use nicless_host::wait::reactor::Reactor;
use nicless_pcap::Capture;
use rustix::io::Errno;

use self::acks::Acks;
use self::connections::{ConnectionId, Connections, Phase};
use self::mapper::{Queries, Service};
use self::pace::{Burst, Favourite};
use self::ports::Port;
use self::socket::SILENCE;
use crate::engine::{End, Scratch, Sending};
use crate::wire::Cause;

/// A longer request is worth a system call of its own.
const SMALL: u32 = 16 * 1024;
/// How long a responder may be kept from sending before the user is told why.
const HELD_TOO_LONG: Duration = Duration::from_secs(3);
/// How often we look whether another host still answers, while it has bytes to acknowledge.
const HOST_CHECK: Duration = SILENCE.checked_div(6).unwrap();

/// A queue pair's number never goes on the wire; 0 and 1 are special to programs that know InfiniBand.
const FIRST_NUMBER: u32 = 2;

pub struct Iwarp {
    interface: Interface,
    ports: SideTable<CmIdEntry, Port>,
    /// By the token of their sockets in the reactor.
    listeners: BTreeMap<u32, CmId>,
    resting_until: Option<Instant>,
    /// Our part in the host's port mapper, while we have a listener.
    mapper: Option<Service>,
    queries: Queries,
    /// Oldest first.
    strangers: VecDeque<ConnectionId>,
    /// The latest queue pair to have each number, less [`FIRST_NUMBER`].
    numbered: Vec<QpId>,
    connections: Connections,
    by_cm_id: SideTable<CmIdEntry, ConnectionId>,
    by_qp: SideTable<Qp, ConnectionId>,
    scratch: Option<Scratch>,
    ready: Vec<(ConnectionId, bool)>,
    favourite: Favourite,
    burst: Burst,
    acks: Acks,
    /// The latest request was a READ or an atomic, whose program will go on polling.
    fetched_last: bool,
}

impl Iwarp {
    /// For the device that [`describe`] gave for `interface`. Nothing opens yet.
    pub fn new(interface: Interface, reactor: Arc<Reactor>) -> Self {
        Self {
            interface,
            ports: SideTable::default(),
            listeners: BTreeMap::new(),
            resting_until: None,
            mapper: None,
            queries: Queries::default(),
            strangers: VecDeque::new(),
            numbered: Vec::new(),
            connections: Connections::new(reactor),
            by_cm_id: SideTable::default(),
            by_qp: SideTable::default(),
            scratch: None,
            ready: Vec::new(),
            favourite: Favourite::default(),
            burst: Burst::default(),
            acks: Acks::default(),
            fetched_last: false,
        }
    }

    /// With `--pcap`.
    pub fn tapped(mut self, capture: Option<Arc<Capture>>) -> Self {
        self.connections.capture = capture;
        self
    }

    /// Comes before any connection is made.
    fn allocate_scratch(&mut self) -> Result<(), Refusal> {
        self.scratch = self.scratch.take().or_else(Scratch::new);
        self.scratch.as_ref().map(drop).ok_or_else(|| Refusal::system("allocate room for frames", Errno::NOMEM))
    }

    /// Does what a connection's socket is ready for, whatever its phase.
    fn serve(&mut self, verbs: &mut Verbs, id: ConnectionId) {
        let Some(connection) = self.connections.get_mut(id) else { return };
        match connection.phase {
            Phase::Open { .. } => {
                self.receive(verbs, id);
                self.send(verbs, id);
            }
            Phase::Asking { .. } => self.ask(verbs, id),
            Phase::Stranger { .. } => self.hear_stranger(verbs, id),
            Phase::Closing { .. } => self.go_on_closing(verbs, id),
            // The peer has nothing to say until we have.
            Phase::Requested(_) | Phase::Settling(..) | Phase::Replied(_) => self.abandon(
                verbs,
                id,
                handshake::failure(Errno::CONNRESET, "it gave up, or did not wait for our reply"),
            ),
        }
    }

    /// Reads a connection if it is open, and says whether anything came.
    #[inline]
    fn receive(&mut self, verbs: &mut Verbs, id: ConnectionId) -> bool {
        let Some(connection) = self.connections.get_mut(id) else { return false };
        let Phase::Open { stream, established } = &mut connection.phase else { return false };
        let result = stream.receive(verbs, &mut connection.socket, self.scratch.get_or_insert_default());
        if result == Ok(false) {
            return false;
        }
        if !*established && stream.may_send() {
            *established = true;
            connection.cm_id.into_iter().for_each(|cm_id| verbs.indicate(cm_id, CmIndication::Ready));
            self.connections.set_deadline(id, None);
        }
        self.favourite.heard_from(id);
        self.burst.end();
        match result {
            Ok(_) => self.acks.follow_receive(id, &mut self.connections[id]),
            Err(end) => self.end_stream(verbs, id, end),
        }
        true
    }

    /// Sends what a connection has, if it is open.
    #[inline]
    fn send(&mut self, verbs: &mut Verbs, id: ConnectionId) {
        let Some(connection) = self.connections.get_mut(id) else { return };
        let Phase::Open { stream, .. } = &mut connection.phase else { return };
        match stream.transmit(verbs, &mut connection.socket, self.scratch.get_or_insert_default()) {
            Ok(sending) => {
                let watches_host = connection.path.needs_crc && stream.may_send();
                self.acks.follow_send(id, connection);
                // Keepalive watches only a connection that has nothing in flight.
                if watches_host && !connection.has_deadline() {
                    self.connections.set_deadline(id, Some(timeouts::effective(HOST_CHECK)));
                }
                self.connections.await_room(id, sending == Sending::Backlog);
            }
            Err(end) => self.end_stream(verbs, id, end),
        }
    }

    #[inline]
    fn send_delayed(&mut self, verbs: &mut Verbs, caller: Caller) -> bool {
        if self.burst.delayed.is_empty() {
            return false;
        }
        self.burst.end_delay(caller);
        while let Some(id) = self.burst.delayed.pop() {
            self.send(verbs, id);
        }
        self.burst.resume();
        true
    }

    /// Serves every connection that is ready.
    fn survey(&mut self, verbs: &mut Verbs) -> bool {
        self.connections.find_ready(&mut self.ready);
        let any = !self.ready.is_empty();
        while let Some((id, is_readable)) = self.ready.pop() {
            match self.connections.get_mut(id).map(|connection| &connection.phase) {
                Some(Phase::Open { .. }) if !is_readable => self.send(verbs, id),
                _ => self.serve(verbs, id),
            }
        }
        any
    }

    #[inline]
    fn serve_traffic(&mut self, verbs: &mut Verbs, caller: Caller) -> bool {
        if caller == Caller::Poller {
            self.connections.interrupts.polled();
            self.connections.apply_interrupt_mask();
        }
        if let Some(id) = self.favourite.pick()
            && self
                .connections
                .get_mut(id)
                .is_some_and(|it| matches!(it.phase, Phase::Open { .. }) && !it.awaits_room())
        {
            if self.receive(verbs, id) {
                self.send(verbs, id);
                return true;
            }
            // The thread may sleep after this call, and must miss nothing.
            if caller == Caller::Poller {
                return false;
            }
        }
        self.survey(verbs)
    }

    #[inline(never)]
    fn run_timers(&mut self, verbs: &mut Verbs) -> bool {
        self.end_rest();
        self.mapper.iter_mut().for_each(|mapper| mapper.run_timer(verbs));
        let mut worked = self.run_query_timers(verbs);
        while let Some(id) = self.connections.take_overdue() {
            self.time_is_up(verbs, id);
            worked = true;
        }
        worked
    }
}

impl Transport for Iwarp {
    fn add_qp(&mut self, _: &Verbs, qp: QpId) -> Result<Qpn, Refusal> {
        self.allocate_scratch()?;
        let index = qp.index() as usize;
        self.numbered.resize(self.numbered.len().max(index + 1), qp);
        self.numbered[index] = qp;
        Ok(Qpn::new(qp.index() + FIRST_NUMBER))
    }

    fn check_address(&self, _: &Verbs, address: &Address) -> Result<(), Refusal> {
        device::check_address(address)
    }

    #[inline]
    fn notice(&mut self, verbs: &mut Verbs, notice: Notice) {
        match notice {
            Notice::PollerMayLeave if !self.fetched_last => {
                self.connections.interrupts.poller_may_leave();
                self.connections.apply_interrupt_mask();
            }
            // As over a pulled cable, TCP stalls and then goes on.
            Notice::Port { active } => {
                self.connections.interrupts.set_masked(!active);
                self.connections.apply_interrupt_mask();
                for id in self.connections.ids_where(|_| active) {
                    self.send(verbs, id);
                }
                self.wake_for_acks();
            }
            Notice::Moved { qp, to, .. } if !to.sends() => {
                if let Some(&id) = self.by_qp.get(qp) {
                    let has_failed = verbs.find_qp(qp).is_some_and(|qp| qp.cause().is_some());
                    self.end_stream(verbs, id, End(has_failed.then(|| Cause::LOCAL.into())));
                }
            }
            _ => {}
        }
    }

    fn addresses_changed(&mut self, verbs: &mut Verbs) {
        self.follow_addresses(verbs);
    }

    fn transmit(&mut self, verbs: &mut Verbs, qp: QpId) {
        let (Some(&id), sends) = (self.by_qp.get(qp), verbs.qp(qp).sends()) else { return };
        let connection = &self.connections[id];
        if sends.started() == sends.tail() || connection.awaits_room() || verbs.is_cut_off() {
            return;
        }
        if matches!(&connection.phase, Phase::Open { stream, established: true } if !stream.may_send()) {
            return self.connections.set_deadline(id, Some(HELD_TOO_LONG));
        }
        let latest = sends.wqe(sends.tail() - 1);
        self.fetched_last = latest.operation.fetches();
        if latest.length > SMALL || !self.burst.continues(sends.tail() - sends.started()) {
            self.send(verbs, id);
            self.follow_post(verbs, id);
            self.burst.resume();
        } else if self.burst.delayed.last() != Some(&id) {
            if self.burst.delayed.is_empty() {
                match self.burst.begin_delay() {
                    (due, true) => self.connections.reactor().wake_by(due),
                    (due, false) => self.connections.interrupts.wake_by(due),
                }
            }
            self.burst.delayed.push(id);
        }
    }

    fn progress(&mut self, verbs: &mut Verbs, caller: Caller) -> bool {
        let mut worked = self.send_delayed(verbs, caller);
        if caller == Caller::Thread {
            worked |= self.run_timers(verbs);
        }
        if self.connections.len() == 0 || verbs.is_cut_off() {
            return worked;
        }
        worked |= self.exchange_acks(verbs, caller);
        worked |= self.serve_traffic(verbs, caller);
        // A thread that has worked is back at once.
        if caller == Caller::Poller || !worked {
            self.wake_for_acks();
        }
        worked
    }

    fn descriptor_ready(&mut self, verbs: &mut Verbs, token: u64) {
        match token {
            mapper::ANSWERS => self.hear_mappers(verbs),
            mapper::REQUESTS => self.mapper.iter().for_each(|mapper| mapper.answer_requests(verbs)),
            mapper::MEMBERS => self.mapper.iter_mut().for_each(|mapper| mapper.hear_members(verbs)),
            _ => {
                if let Some(&listener) = u32::try_from(token).ok().and_then(|token| self.listeners.get(&token)) {
                    self.accept_strangers(verbs, listener);
                }
            }
        }
        self.wake_for_acks();
    }

    fn watch(&mut self, on: bool) {
        self.connections.interrupts.set_thread_sleeps(on);
        self.acks.thread_sleeps = on;
        // Otherwise the next poll does it: a thread that is only busy would put them back at once.
        if on {
            self.connections.apply_interrupt_mask();
        }
    }

    fn flush(&mut self, _: &mut Verbs) {
        self.let_foreign_peers_close();
    }

    fn connector(&mut self) -> Option<&mut dyn Connector> {
        Some(self)
    }
}

impl Drop for Iwarp {
    fn drop(&mut self) {
        self.let_foreign_peers_close();
        self.discard_all_input();
    }
}
