//! The connection manager's messages as a TCP connection and MPA's request and reply.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use nicless_core::{
    CmId, CmIndication, CmMessage, CmParams, Code, Connector, Counter, PortSpace, PrivateDataRoom, Refusal, Route,
    Verbs, refuse,
};
use nicless_host::interface::as_ipv6;
use nicless_host::report::timeouts;
use nicless_host::wait::reactor::Interest;
use nicless_host::{explain, log};
use rustix::io::Errno;

use super::connections::{ConnectionId, Phase};
use super::dialling::Call;
use super::socket::Socket;
use super::{Iwarp, device};
use crate::engine::{Stream, Terms, negotiate};
use crate::wire::{BadSetup, MAX_PRIVATE_DATA, Parsed, Role, Setup};

/// How long the peer's host has to acknowledge our request or reply. Its program has for ever.
pub(super) const ANSWER: Duration = Duration::from_secs(20);

#[derive(Debug, thiserror::Error)]
pub(super) enum Mishap {
    #[error(transparent)]
    Socket(#[from] Errno),
    #[error(transparent)]
    Frame(#[from] BadSetup),
}

/// Reads no further than the end of the frame, behind which FPDUs may follow at once.
pub(super) fn read_setup(socket: &Socket, sender: Role, received: &mut Vec<u8>) -> Result<Option<Setup>, Mishap> {
    let mut buffer = [0; 128];
    loop {
        let needed = match Setup::parse(sender, received)? {
            Parsed::Whole(setup) => return Ok(Some(setup)),
            Parsed::Needs(bytes) => bytes.min(buffer.len()),
        };
        match socket.receive_some(&[(&mut buffer[..needed]).into()])? {
            0 => return Ok(None),
            count => received.extend(&buffer[..count]),
        }
    }
}

/// With the event and status that Linux's iWARP connection manager gives for `error`.
pub(super) fn failure(error: Errno, reason: impl Display) -> CmIndication {
    let (status, reason) = (-error.raw_os_error(), reason.to_string());
    match error {
        Errno::CONNREFUSED | Errno::CONNRESET => {
            CmIndication::Rejected { status, private_data: Vec::new(), reason: Some(reason) }
        }
        _ => CmIndication::Unreachable { status, reason },
    }
}

impl Connector for Iwarp {
    fn private_data_room(&self, space: PortSpace) -> Result<PrivateDataRoom, Refusal> {
        if space != PortSpace::Tcp {
            refuse!(Unsupported, "iWARP has no datagrams, and so no RDMA_PS_UDP; use --transport shm or roce");
        }
        Ok(PrivateDataRoom { request: MAX_PRIVATE_DATA, reply: MAX_PRIVATE_DATA, reject: MAX_PRIVATE_DATA })
    }

    fn route(&mut self, verbs: &Verbs, local: Option<IpAddr>, peer: IpAddr) -> Result<Route, Refusal> {
        device::find_route(verbs.profile(), &self.interface, local, peer)
    }

    fn bind(&mut self, verbs: &Verbs, id: CmId, address: SocketAddr, implicit: bool) -> Result<u16, Refusal> {
        self.bind_port(verbs, id, address, implicit)
    }

    fn listen(&mut self, verbs: &Verbs, id: CmId) -> Result<(), Refusal> {
        self.start_listening(verbs, id)
    }

    fn resume_listening(&mut self, id: CmId) {
        self.watch_listener(id, Interest::IN);
    }

    fn wake_by(&mut self, due: Instant) {
        self.connections.reactor().wake_by(due);
    }

    fn send_cm(&mut self, verbs: &mut Verbs, cm_id: CmId, message: CmMessage) {
        match (message, self.by_cm_id.get(cm_id).copied()) {
            (CmMessage::Request(ours), _) => self.look_up_and_dial(verbs, Call::new(cm_id, ours)),
            (_, None) => verbs.indicate(cm_id, CmIndication::Disconnected),
            (CmMessage::Reply(ours), Some(id)) => self.reply(verbs, id, ours),
            (CmMessage::Ready, Some(id)) => {
                if let Phase::Replied(terms) = self.connections[id].phase {
                    self.open_stream(verbs, id, terms);
                }
            }
            (CmMessage::Reject(private_data), Some(id)) => {
                self.detach(id);
                self.reject(verbs, id, private_data);
            }
            (CmMessage::Disconnect, Some(id)) => self.disconnect(verbs, id),
        }
        self.wake_for_acks();
    }

    fn release(&mut self, _: &mut Verbs, cm_id: CmId) {
        self.end_query(cm_id);
        self.stop_listening(cm_id);
        self.ports.remove(cm_id);
        if let Some(&id) = self.by_cm_id.get(cm_id) {
            self.detach(id);
        }
    }
}

impl Iwarp {
    pub(super) fn attach(&mut self, id: ConnectionId, cm_id: CmId) {
        self.connections[id].cm_id = Some(cm_id);
        self.by_cm_id.insert(cm_id, id);
    }

    /// Goes on with [`Phase::Stranger`].
    pub(super) fn hear_stranger(&mut self, verbs: &mut Verbs, id: ConnectionId) {
        let connection = &mut self.connections[id];
        let Phase::Stranger { listener, local, peer, ref mut received } = connection.phase else { return };
        let request = match read_setup(&connection.socket, Role::Initiator, received) {
            Ok(Some(request)) => request,
            Ok(None) => return,
            Err(mishap) => return self.turn_away(verbs, id, mishap),
        };
        let (params, needs_markers) = (negotiate::params(&request, None), request.markers);
        connection.phase = Phase::Requested(request);
        self.connections.set_deadline(id, None);
        self.strangers.retain(|&stranger| stranger != id);
        if needs_markers {
            explain!(
                Warn,
                Code::PeerLacks,
                "rejected {peer}: it needs MPA markers, which nicless does not send; turn them off on its adapter"
            );
            return self.reject(verbs, id, Vec::new());
        }
        self.catch_up(verbs);
        // An IPv6 listener sees IPv4 peers as mapped addresses.
        let maps = verbs.cm_id(listener).local().is_some_and(|bound| bound.is_ipv6());
        let [local, peer] =
            [local, peer].map(|at| if maps && at.is_ipv4() { (as_ipv6(at.ip()), at.port()).into() } else { at });
        let route = device::route(verbs.profile(), local.ip(), peer.ip());
        match verbs.connection_requested(listener, local, peer, route, params) {
            Some(cm_id) => self.attach(id, cm_id),
            None => self.reject(verbs, id, Vec::new()),
        }
    }

    /// Reads what has come on open connections, so that a request does not overtake the
    /// ready-to-receive or the close that its sender sent before.
    fn catch_up(&mut self, verbs: &mut Verbs) {
        let (mut seen, mut ready) = (BTreeSet::new(), Vec::new());
        loop {
            // Each call lists a few, and goes on where the last left off.
            self.connections.find_ready(&mut ready);
            ready.retain(|(id, _)| seen.insert(id.index()));
            if ready.is_empty() || verbs.is_cut_off() {
                return;
            }
            for (id, _) in ready.drain(..) {
                if self.connections.get_mut(id).is_some_and(|it| matches!(it.phase, Phase::Closing { .. })) {
                    self.go_on_closing(verbs, id);
                } else if self.receive(verbs, id) {
                    // A short read ends a turn, and the end of the stream may lie behind it.
                    self.receive(verbs, id);
                    self.send(verbs, id);
                }
            }
        }
    }

    pub(super) fn turn_away(&mut self, verbs: &mut Verbs, id: ConnectionId, why: impl Display) {
        if let Phase::Stranger { local, peer, .. } = self.connections[id].phase {
            log!(Info, "closed the connection from {peer} to {local}: {why}");
        }
        verbs.count(Counter::DroppedStranger);
        self.discard(id);
    }

    fn reply(&mut self, verbs: &mut Verbs, id: ConnectionId, ours: CmParams) {
        let connection = &self.connections[id];
        let Phase::Requested(request) = &connection.phase else { return };
        let (reply, terms) = negotiate::accept(request, ours, connection.path);
        // The send buffer is empty, and has room for many of these.
        let mut unsent = reply.encode(Role::Responder);
        if connection.socket.send_some(&mut unsent).is_ok() && unsent.is_empty() {
            self.open_stream(verbs, id, terms);
        } else {
            self.abandon(verbs, id, failure(Errno::CONNRESET, "it left before our reply"));
        }
    }

    fn reject(&mut self, verbs: &mut Verbs, id: ConnectionId, private_data: Vec<u8>) {
        match &self.connections[id].phase {
            Phase::Requested(request) => {
                // The kernel delivers it, so a peer that never closes holds no descriptor of ours.
                let mut reply = negotiate::reject(request, private_data).encode(Role::Responder);
                let socket = &self.connections[id].socket;
                let nowhere = self.scratch.get_or_insert_default().bytes();
                let _ = socket.send_some(&mut reply).and_then(|()| socket.discard_input(nowhere));
                self.discard(id);
            }
            Phase::Open { .. } => self.disconnect(verbs, id),
            Phase::Closing { .. } => {}
            _ => self.discard(id),
        }
    }

    fn open_stream(&mut self, verbs: &mut Verbs, id: ConnectionId, terms: Terms) {
        let Some(cm_id) = self.connections[id].cm_id else { return };
        let is_free = |&qp: &_| verbs.find_qp(qp).is_some_and(|qp| qp.state().sends()) && self.by_qp.get(qp).is_none();
        let Some(qp) = verbs.cm_id(cm_id).qp().filter(is_free) else {
            let reason = "the queue pair was destroyed meanwhile, or has a connection already";
            return self.abandon(verbs, id, failure(Errno::INVAL, reason));
        };
        let awaits_ready = terms.role == Role::Responder && terms.ready.is_some();
        self.connections[id].phase =
            Phase::Open { stream: Box::new(Stream::new(qp, terms)), established: !awaits_ready };
        self.by_qp.insert(qp, id);
        self.connections.set_deadline(id, awaits_ready.then(|| timeouts::effective(ANSWER)));
        if !awaits_ready {
            verbs.indicate(cm_id, CmIndication::Ready);
        }
        self.send(verbs, id);
    }
}
