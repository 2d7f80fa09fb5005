//! The initiator's half of the handshake: connecting, sending the request and reading the reply.

use std::net::SocketAddr;
use std::time::Duration;

use nicless_core::{CmId, CmIndication, CmParams, Code, Verbs};
use nicless_host::report::timeouts;
use nicless_host::{explain, log};

use super::{Progress, SetupError, read_setup};
use crate::engine::{ByteStream, negotiate};
use crate::transport::connections::{Attempt, Connection, Phase};
use crate::transport::network::send_some;
use crate::transport::{
    ConnectionId, Errno, HANDSHAKE_TIMEOUT, Iwarp, Network, Socket, device, failure, handshake_timeout,
};
use crate::wire::{Role, Setup};

/// siw sends its reply before it is ready to read. A frame that arrives in between stays unread,
/// and when that connection closes, Linux 6.12 hits a BUG that stops its connection manager.
const SETTLING: Duration = Duration::from_millis(100);
/// A request that leaves this long after the connection began may find that the peer has given up on it.
const LATE: Duration = Duration::from_secs(1);

impl Attempt {
    fn new(verbs: &Verbs, cm_id: CmId, ours: CmParams, mapped_port: Option<u16>) -> Self {
        Self { cm_id, ours, mapped_port, in_revision_1: false, began: verbs.now(), was_late: false }
    }

    /// The local address and the peer's, for a socket.
    fn ends(&self, verbs: &Verbs) -> [SocketAddr; 2] {
        let entry = verbs.cm_id(self.cm_id);
        let [local, mut peer] = [entry.local(), entry.peer()]
            .map(|address| device::socket_address(verbs.profile(), address.expect("only a resolved id connects")));
        peer.set_port(self.mapped_port.unwrap_or(peer.port()));
        [local, peer]
    }
}

impl<N: Network> Iwarp<N> {
    pub(super) fn request(&mut self, verbs: &mut Verbs, cm_id: CmId, ours: CmParams) {
        let mut attempt = Attempt::new(verbs, cm_id, ours, None);
        let ends = attempt.ends(verbs);
        if let Some(Progress::Mapped(port)) = self.handshakes.progress.remove(cm_id) {
            attempt.mapped_port = Some(port);
        } else if self.network.ask_port_mapper(verbs, cm_id, ends) {
            self.handshakes.progress.insert(cm_id, Progress::AwaitsPortMapper(attempt.into()));
            // A nearby host that has no mapper has said so already.
            self.take_events(verbs);
            return;
        }
        self.connect(verbs, attempt);
    }

    /// An attempt that did not wait for the answer changes over, unless its reply has come.
    pub(super) fn follow_port_mapper(&mut self, verbs: &mut Verbs, cm_id: CmId, port: Option<u16>) {
        let ours = match (self.handshakes.progress.get(cm_id), port) {
            (Some(Progress::AwaitsPortMapper(attempt)), _) => attempt.ours.clone(),
            (Some(&Progress::Handshake(id)), Some(_)) => {
                let Phase::Connecting { attempt, .. } = &self.connections[id].phase else { return };
                let ours = attempt.ours.clone();
                self.discard(id);
                ours
            }
            (None, Some(port)) => return self.handshakes.progress.insert(cm_id, Progress::Mapped(port)),
            _ => return,
        };
        self.handshakes.progress.remove(cm_id);
        self.connect(verbs, Attempt::new(verbs, cm_id, ours, port));
    }

    fn connect(&mut self, verbs: &mut Verbs, mut attempt: Attempt) {
        let (cm_id, ends @ [local, peer]) = (attempt.cm_id, attempt.ends(verbs));
        (attempt.began, attempt.was_late) = (verbs.now(), false);
        let mut socket = match self.network.connect(verbs, cm_id, ends) {
            Ok(socket) => socket,
            Err(error) => return self.attempt_failed(verbs, &attempt, error),
        };
        let path = socket.path(local, peer);
        let request = if attempt.in_revision_1 { negotiate::request_in_revision_1 } else { negotiate::request };
        let unsent = request(&attempt.ours, path).encode(Role::Initiator);
        match self.connections.add(socket, path, Phase::Connecting { attempt, unsent, received: Vec::new() }) {
            Ok(id) => {
                self.connections.set_deadline(verbs, id, timeouts::effective(HANDSHAKE_TIMEOUT));
                self.attach(id, cm_id);
                self.exchange_request(verbs, id);
            }
            Err(error) => verbs.indicate(cm_id, failure(Errno::NOMEM, format_args!("cannot watch a socket: {error}"))),
        }
    }

    /// The attempt's socket is closed by now.
    fn attempt_failed(&mut self, verbs: &mut Verbs, attempt: &Attempt, error: Errno) {
        let [local, peer] = attempt.ends(verbs);
        // A listener that was there a moment ago is not late, but gone.
        let error = if attempt.in_revision_1 && error == Errno::CONNREFUSED { Errno::CONNRESET } else { error };
        let indication = match error {
            Errno::CONNREFUSED if self.network.bind_again(attempt.cm_id, local) => {
                CmIndication::NoListener { status: -error.raw_os_error(), reason: device::explain_no_listener(peer) }
            }
            Errno::CONNREFUSED => failure(error, device::explain_no_listener(peer)),
            Errno::CONNRESET | Errno::PIPE => failure(
                Errno::CONNRESET,
                "it closed the connection without a reply: it has exited, or is no iWARP peer",
            ),
            other => failure(other, other),
        };
        verbs.indicate(attempt.cm_id, indication);
    }

    /// Ends [`Phase::Settling`].
    pub(super) fn pass_on_reply(&mut self, verbs: &mut Verbs, id: ConnectionId<N>) {
        self.connections.clear_deadline(id);
        let connection = &mut self.connections[id];
        if let (Phase::Settling(terms, theirs), Some(cm_id)) = (&mut connection.phase, connection.cm_id) {
            verbs.indicate(cm_id, CmIndication::Reply(std::mem::take(theirs)));
            connection.phase = Phase::Replied(*terms);
        }
    }

    /// Goes on with [`Phase::Connecting`].
    pub(super) fn exchange_request(&mut self, verbs: &mut Verbs, id: ConnectionId<N>) {
        let Connection { socket, phase, .. } = &mut self.connections[id];
        let Phase::Connecting { attempt, unsent, received } = phase else { return };
        let (cm_id, [local, peer], had_unsent) = (attempt.cm_id, attempt.ends(verbs), !unsent.is_empty());
        let sent = if had_unsent { send_some(socket, unsent) } else { Ok(()) };
        attempt.was_late |= had_unsent && verbs.now() - attempt.began > LATE;
        let reply = sent.map_err(SetupError::from).and_then(|()| read_setup(socket, Role::Responder, received));
        let indication = match reply.or_else(|error| Setup::parse_short_rejection(received).map(Some).ok_or(error)) {
            Ok(None) => {
                let has_more = !unsent.is_empty();
                if had_unsent && !has_more {
                    self.connections.set_deadline(verbs, id, timeouts::effective(HANDSHAKE_TIMEOUT));
                }
                return self.connections.await_room(id, has_more);
            }
            Ok(Some(Setup { rejected: true, private_data, .. })) => {
                CmIndication::Rejected { status: -Errno::CONNREFUSED.raw_os_error(), private_data, reason: None }
            }
            // Only now is the segment size known.
            Ok(Some(reply)) => match negotiate::conclude(&reply, &attempt.ours, socket.path(local, peer)) {
                Ok(terms) => {
                    *phase = Phase::Settling(terms, negotiate::params(&reply, Some(&attempt.ours)));
                    // From here on, a socket that is ready means that the peer has given up.
                    self.connections.await_room(id, false);
                    self.network.end_query(cm_id);
                    return if negotiate::grants_one_kind(&reply) {
                        self.connections.set_deadline(verbs, id, SETTLING)
                    } else {
                        self.pass_on_reply(verbs, id)
                    };
                }
                Err(reason) => failure(Errno::CONNRESET, reason),
            },
            Err(SetupError::Socket(error)) => {
                let was_dropped = matches!(error, Errno::CONNRESET | Errno::PIPE) && received.is_empty();
                let attempt = attempt.clone();
                self.discard(id);
                if was_dropped && attempt.was_late {
                    log!(Info, "{peer} closed before our request, which was late; connecting again");
                    return self.connect(verbs, attempt);
                }
                if was_dropped && !attempt.in_revision_1 && self.network.bind_again(cm_id, local) {
                    log!(Info, "{peer} closed without a reply to MPA revision 2; asking in revision 1");
                    return self.connect(verbs, Attempt { in_revision_1: true, ..attempt });
                }
                return self.attempt_failed(verbs, &attempt, error);
            }
            Err(SetupError::Frame(bad)) => failure(Errno::CONNRESET, bad),
        };
        self.network.end_query(cm_id);
        self.abandon(verbs, id, indication);
    }

    pub(super) fn request_timed_out(&mut self, verbs: &mut Verbs, id: ConnectionId<N>) {
        let Connection { socket, phase, .. } = &mut self.connections[id];
        match phase {
            Phase::Connecting { attempt, unsent, .. } if unsent.is_empty() && socket.unacknowledged() == 0 => explain!(
                Warn,
                Code::NoAnswer,
                "{} has had our request for {} s, and we go on waiting: its program is stopped, does not call \
                 rdma_accept, or is no iWARP peer",
                attempt.ends(verbs)[1],
                HANDSHAKE_TIMEOUT.as_secs()
            ),
            _ => {
                let what = "its host is down, or a firewall drops the packets: nothing came";
                self.abandon(verbs, id, handshake_timeout(what));
            }
        }
    }
}
