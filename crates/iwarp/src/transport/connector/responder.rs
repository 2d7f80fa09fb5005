//! The responder's half of the handshake: accepting a TCP connection, reading its request, and replying.

use std::fmt::Display;
use std::time::Duration;

use nicless_core::{CmId, CmParams, Code, Counter, Verbs};
use nicless_host::interface::as_ipv6;
use nicless_host::report::timeouts;
use nicless_host::{explain, log};

use super::read_setup;
use crate::engine::negotiate;
use crate::transport::connections::{Connection, Phase};
use crate::transport::network::{discard_input, send_some};
use crate::transport::{
    Accepted, ConnectionId, Errno, Iwarp, Network, Poller, Socket, SocketOf, device, failure, socket_refusal,
};
use crate::wire::Role;

/// How long a pending connection has to send its whole request.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a listener waits when it cannot accept, so that it does not spin.
const BACKOFF: Duration = Duration::from_millis(100);
const ACCEPTS_PER_TURN: usize = 64;
const MOST_PENDING: u64 = 1024;

impl<N: Network> Iwarp<N> {
    pub(super) fn accept_connections(&mut self, verbs: &mut Verbs, listener: CmId) {
        for socket in 0.. {
            for _ in 0..ACCEPTS_PER_TURN {
                // The kernel holds further connections, at no cost in descriptors.
                if verbs.cm_id(listener).is_backlogged() {
                    return self.network.set_accepting(listener, false);
                }
                match (self.network.accept(listener, socket), self.handshakes.pending.front()) {
                    (None, _) => return,
                    (Some(Ok(accepted)), _) => self.admit(verbs, listener, accepted),
                    (Some(Err(Errno::AGAIN)), _) => break,
                    (Some(Err(Errno::CONNABORTED)), _) => {}
                    (Some(Err(Errno::MFILE | Errno::NFILE)), Some(&oldest)) => self.evict(verbs, oldest),
                    (Some(Err(error)), _) => return self.back_off(verbs, listener, error),
                }
            }
        }
    }

    fn back_off(&mut self, verbs: &mut Verbs, listener: CmId, error: Errno) {
        verbs.count(Counter::AcceptStalls);
        let local = verbs.cm_id(listener).local().expect("a listener is bound");
        explain!(Warn, Code::SystemError, "{}", socket_refusal(format_args!("accept on {local}"), error));
        self.network.set_accepting(listener, false);
        let due = verbs.now() + BACKOFF;
        self.handshakes.backoffs.set(listener, Some(due));
        self.connections.poller.wake_by(due);
    }

    /// Closes the connections that are pending at `id`, if it is a listener.
    pub(super) fn close_listener(&mut self, id: CmId) {
        self.handshakes.backoffs.set(id, None);
        for pending in self.handshakes.pending.clone() {
            if matches!(self.connections[pending].phase, Phase::Pending { listener, .. } if listener == id) {
                self.discard(pending);
            }
        }
    }

    fn admit(&mut self, verbs: &mut Verbs, listener: CmId, accepted: Accepted<SocketOf<N>>) {
        let Accepted { mut socket, local, peer } = accepted;
        // What this host sends to its other addresses passes through loopback too.
        if !device::has(verbs.profile(), local.ip()) {
            return verbs.count(Counter::DroppedStranger);
        }
        let (path, phase) = (socket.path(local, peer), Phase::Pending { listener, local, peer, received: Vec::new() });
        let Ok(id) = self.connections.add(socket, path, phase) else { return verbs.count(Counter::DroppedStranger) };
        self.connections.set_deadline(verbs, id, timeouts::effective(REQUEST_TIMEOUT));
        self.handshakes.pending.push_back(id);
        self.read_request(verbs, id);
        // Pending connections must leave the program its descriptors.
        if let Some(&oldest) = self.handshakes.pending.front()
            && self.handshakes.pending.len() as u64 > MOST_PENDING.min(self.network.descriptor_limit() / 4)
        {
            self.evict(verbs, oldest);
        }
    }

    /// Reads the request of the oldest pending connection if that has come, and otherwise closes it.
    fn evict(&mut self, verbs: &mut Verbs, oldest: ConnectionId<N>) {
        self.read_request(verbs, oldest);
        if self.handshakes.pending.front() == Some(&oldest) {
            self.drop_pending(verbs, oldest, "it sent no request, and its descriptor is needed");
        }
    }

    pub(super) fn drop_pending(&mut self, verbs: &mut Verbs, id: ConnectionId<N>, why: impl Display) {
        if let Phase::Pending { local, peer, .. } = self.connections[id].phase {
            log!(Info, "closed the connection from {peer} to {local}: {why}");
        }
        verbs.count(Counter::DroppedStranger);
        self.discard(id);
    }

    /// Goes on with [`Phase::Pending`].
    pub(super) fn read_request(&mut self, verbs: &mut Verbs, id: ConnectionId<N>) {
        let connection = &mut self.connections[id];
        let Phase::Pending { listener, local, peer, ref mut received } = connection.phase else { return };
        let request = match read_setup(&mut connection.socket, Role::Initiator, received) {
            Ok(Some(request)) => request,
            Ok(None) => return,
            Err(error) => return self.drop_pending(verbs, id, error),
        };
        let (params, needs_markers) = (negotiate::params(&request, None), request.markers);
        connection.phase = Phase::Requested(request);
        self.connections.clear_deadline(id);
        self.handshakes.pending.retain(|&pending| pending != id);
        if needs_markers {
            explain!(
                Warn,
                Code::PeerLacks,
                "rejected {peer}: it needs MPA markers, which nicless does not send; turn them off on its adapter"
            );
            return self.reject(id, Vec::new());
        }
        self.read_streams(verbs);
        // An IPv6 listener sees IPv4 peers as mapped addresses.
        let maps = verbs.cm_id(listener).local().is_some_and(|bound| bound.is_ipv6());
        let [local, peer] =
            [local, peer].map(|at| if maps && at.is_ipv4() { (as_ipv6(at.ip()), at.port()).into() } else { at });
        let route = device::route(verbs.profile(), local.ip(), peer.ip());
        match verbs.connection_requested(listener, local, peer, route, params) {
            Some(cm_id) => self.attach(id, cm_id),
            None => self.reject(id, Vec::new()),
        }
    }

    pub(super) fn reply(&mut self, verbs: &mut Verbs, id: ConnectionId<N>, ours: CmParams) {
        let Connection { socket, path, phase: Phase::Requested(request), .. } = &mut self.connections[id] else {
            return;
        };
        let (reply, terms) = negotiate::accept(request, ours, *path);
        // The send buffer is empty, and has room for many of these.
        let mut unsent = reply.encode(Role::Responder);
        if send_some(socket, &mut unsent).is_ok() && unsent.is_empty() {
            self.hand_over(verbs, id, terms);
        } else {
            self.abandon(verbs, id, failure(Errno::CONNRESET, "it left before our reply"));
        }
    }

    /// Ends a handshake at any step. Only a request can be answered with private data.
    pub(super) fn reject(&mut self, id: ConnectionId<N>, private_data: Vec<u8>) {
        if let Connection { socket, phase: Phase::Requested(request), .. } = &mut self.connections[id] {
            // The kernel delivers it, so a peer that never closes holds no descriptor of ours.
            let mut reply = negotiate::reject(request, private_data).encode(Role::Responder);
            let _ = send_some(socket, &mut reply).and_then(|()| discard_input(socket, &mut vec![0; 4096]));
        }
        self.discard(id);
    }
}
