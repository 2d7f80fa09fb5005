//! The transport: each queue pair's stream on a TCP connection of its own.
//!
//! It has two jobs. The `connector` has the ports and MPA's handshake, runs in the device's first worker,
//! and never looks at a queue pair. It forwards each finished connection to the `streams` of the instance
//! that carries the queue pair, which may be another worker's. Instances share nothing.

mod connections;
mod connector;
pub(crate) mod device;
mod network;
mod streams;

use std::any::Any;
use std::fmt::Display;
use std::time::Duration;

use nicless_core::{Address, Caller, CmId, CmIndication, Connector, Notice, QpId, Qpn, Refusal, Transport, Verbs};
use nicless_host::interface::Interface;

pub(crate) use self::connections::take_due;
use self::connections::{Connections, Phase};
use self::connector::Handshakes;
pub use self::network::{Accepted, Activity, Errno, Event, Network, Poller, Socket, SocketOf};
use self::streams::Streams;
use crate::engine::Terms;
use crate::engine::negotiate::Path;

/// A queue pair's number never goes on the wire; 0 and 1 are special to programs that know InfiniBand.
const FIRST_NUMBER: u32 = 2;
/// How long the peer's host has to acknowledge our request or reply. Its program has for ever.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(20);

type ConnectionId<N> = connections::ConnectionId<SocketOf<N>>;

/// From the connector, for the instance that carries a queue pair.
enum Forwarded<S> {
    Open { socket: S, path: Path, terms: Terms },
    Disconnect,
}

pub struct Iwarp<N: Network> {
    interface: Interface,
    pub(crate) network: N,
    connections: Connections<N::Poller>,
    handshakes: Handshakes<N>,
    streams: Streams<N>,
    /// Empty between calls.
    ready: Vec<(ConnectionId<N>, bool)>,
}

/// With the event and status that Linux's iWARP connection manager gives for `error`.
fn failure(error: Errno, reason: impl Display) -> CmIndication {
    let (status, reason) = (-error.raw_os_error(), reason.to_string());
    match error {
        Errno::CONNREFUSED | Errno::CONNRESET => {
            CmIndication::Rejected { status, private_data: Vec::new(), reason: Some(reason) }
        }
        _ => CmIndication::Unreachable { status, reason },
    }
}

fn handshake_timeout(what: &str) -> CmIndication {
    failure(Errno::TIMEDOUT, format_args!("{what} within {} s", HANDSHAKE_TIMEOUT.as_secs()))
}

/// Explains a failed call on a socket.
pub(crate) fn socket_refusal(attempt: impl Display, error: Errno) -> Refusal {
    let hint = match error {
        Errno::MFILE => " (each iWARP connection takes a descriptor; raise `ulimit -n`)",
        Errno::ADDRINUSE => " (iWARP shares its ports with all TCP programs)",
        _ => "",
    };
    Refusal::system(format_args!("{attempt}{hint}"), error)
}

impl<N: Network> Iwarp<N> {
    pub fn on(interface: Interface, network: N, poller: N::Poller) -> Self {
        Self {
            interface,
            network,
            connections: Connections::new(poller),
            handshakes: Handshakes::new(),
            streams: Streams::new(),
            ready: Vec::new(),
        }
    }

    /// Serves every connection that is ready, and says whether there was any.
    fn serve_ready(&mut self, verbs: &mut Verbs) -> bool {
        self.connections.find_ready(&mut self.ready);
        let any = !self.ready.is_empty();
        while let Some((id, is_readable)) = self.ready.pop() {
            match self.connections.get_mut(id).map(|connection| &connection.phase) {
                Some(Phase::Open { .. }) => {
                    if is_readable {
                        self.receive(verbs, id);
                    }
                    self.send(verbs, id);
                }
                Some(Phase::Closing { .. }) => self.go_on_closing(verbs, id),
                Some(_) => self.go_on_with_handshake(verbs, id),
                None => {}
            }
        }
        any
    }

    #[inline]
    fn serve_traffic(&mut self, verbs: &mut Verbs, caller: Caller) -> bool {
        if caller == Caller::Poller {
            self.connections.poller.note(Activity::Polled);
        }
        match self.serve_directly(verbs) {
            Some(true) => true,
            // The thread may sleep after this call, and must miss nothing.
            Some(false) if caller == Caller::Poller => false,
            _ => self.serve_ready(verbs),
        }
    }

    #[inline(never)]
    fn run_timers(&mut self, verbs: &mut Verbs) -> bool {
        let mut worked = self.run_connector_timers(verbs);
        while let Some(id) = self.connections.take_overdue(verbs) {
            match self.connections[id].phase {
                Phase::Open { .. } | Phase::Closing { .. } => self.stream_timed_out(verbs, id),
                _ => self.handshake_timed_out(verbs, id),
            }
            worked = true;
        }
        worked
    }
}

impl<N: Network> Transport for Iwarp<N> {
    fn add_qp(&mut self, _: &Verbs, qp: QpId) -> Result<Qpn, Refusal> {
        self.streams.allocate_scratch()?;
        Ok(Qpn::new(qp.index() + FIRST_NUMBER))
    }

    fn open_further_port(&mut self, verbs: &Verbs) -> bool {
        self.connections.poller.note(Activity::PortActive(!verbs.is_cut_off()));
        self.streams.allocate_scratch().is_ok() && self.connections.poller.open_spare()
    }

    fn check_address(&self, _: &Verbs, address: &Address) -> Result<(), Refusal> {
        device::check_address(address)
    }

    #[inline]
    fn notice(&mut self, verbs: &mut Verbs, notice: Notice) {
        match notice {
            Notice::PollerMayLeave if !self.streams.fetched_last => {
                self.connections.poller.note(Activity::PollerMayLeave)
            }
            // As over a pulled cable, TCP stalls and then goes on.
            Notice::Port { active } => {
                self.connections.poller.note(Activity::PortActive(active));
                for id in self.connections.ids_where(|_| active) {
                    self.send(verbs, id);
                }
                self.wake_for_acks(verbs);
            }
            Notice::Moved { qp, to, .. } if !to.sends() => self.end_stream_of(verbs, qp),
            _ => {}
        }
    }

    fn addresses_changed(&mut self, verbs: &mut Verbs) {
        self.network.addresses_changed(verbs);
    }

    fn transmit(&mut self, verbs: &mut Verbs, qp: QpId) {
        self.ring_doorbell(verbs, qp);
    }

    fn progress(&mut self, verbs: &mut Verbs, caller: Caller) -> bool {
        let mut worked = self.send_batched(verbs, caller);
        if caller == Caller::Thread {
            worked |= self.run_timers(verbs);
        }
        if self.connections.is_empty() || verbs.is_cut_off() {
            return worked;
        }
        worked |= self.exchange_acks(verbs, caller);
        worked |= self.serve_traffic(verbs, caller);
        // A thread that has worked is back at once.
        if caller == Caller::Poller || !worked {
            self.wake_for_acks(verbs);
        }
        worked
    }

    fn descriptor_ready(&mut self, verbs: &mut Verbs, token: u64) {
        self.network.descriptor_ready(verbs, token);
        self.take_events(verbs);
        self.wake_for_acks(verbs);
    }

    fn watch(&mut self, on: bool) {
        self.streams.thread_sleeps = on;
        self.connections.poller.note(Activity::ThreadSleeps(on));
    }

    fn flush(&mut self, _: &mut Verbs) {
        self.let_foreign_peers_close();
    }

    fn take_forwarded(&mut self, verbs: &mut Verbs, qp: QpId, cm_id: CmId, message: Box<dyn Any + Send>) {
        match *message.downcast().expect("all instances of a device are of one type") {
            Forwarded::Open { socket, path, terms } => self.open_stream(verbs, qp, cm_id, socket, path, terms),
            Forwarded::Disconnect => self.disconnect(verbs, qp, cm_id),
        }
        self.wake_for_acks(verbs);
    }

    fn catch_up(&mut self, verbs: &mut Verbs) {
        self.read_streams(verbs);
        self.wake_for_acks(verbs);
    }

    fn connector(&mut self) -> Option<&mut dyn Connector> {
        Some(self)
    }
}

impl<N: Network> Drop for Iwarp<N> {
    fn drop(&mut self) {
        self.let_foreign_peers_close();
        self.discard_all_input();
    }
}
