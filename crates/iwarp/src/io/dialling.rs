//! The initiator's half of the handshake: connecting, sending the request and reading the reply.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use nicless_core::{CmId, CmIndication, CmParams, Verbs};
use nicless_host::log;
use nicless_host::report::timeouts;
use rustix::io::Errno;

use super::connections::{ConnectionId, Phase};
use super::handshake::{ANSWER, Mishap, failure, read_setup};
use super::{Iwarp, device};
use crate::engine::negotiate;
use crate::wire::{Role, Setup};

/// siw sends its reply before it is ready to read. A frame that arrives in between stays unread,
/// and when that connection closes, Linux 6.12 hits a BUG that stops its connection manager.
const SETTLING: Duration = Duration::from_millis(100);
/// A request that leaves this long after the connection began may find that the peer has given up on it.
const LATE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(super) struct Call {
    pub(super) cm_id: CmId,
    pub(super) ours: CmParams,
    /// The TCP port to which the peer's port mapper has moved its listener.
    pub(super) mapped_port: Option<u16>,
    /// The peer has closed on a request in revision 2.
    in_revision_1: bool,
    dialled: Instant,
    was_late: bool,
}

impl Call {
    pub(super) fn new(cm_id: CmId, ours: CmParams) -> Self {
        Self { cm_id, ours, mapped_port: None, in_revision_1: false, dialled: Instant::now(), was_late: false }
    }

    pub(super) fn target(&self, verbs: &Verbs) -> SocketAddr {
        let [_, mut peer] = ends(verbs, self.cm_id);
        peer.set_port(self.mapped_port.unwrap_or(peer.port()));
        peer
    }
}

/// The local address and the peer's, for a socket.
pub(super) fn ends(verbs: &Verbs, id: CmId) -> [SocketAddr; 2] {
    let cm_id = verbs.cm_id(id);
    [cm_id.local(), cm_id.peer()]
        .map(|address| device::socket_address(verbs.profile(), address.expect("only a resolved id connects")))
}

impl Iwarp {
    pub(super) fn dial(&mut self, verbs: &mut Verbs, mut call: Call) {
        let (cm_id, [local, _], peer) = (call.cm_id, ends(verbs, call.cm_id), call.target(verbs));
        (call.dialled, call.was_late) = (Instant::now(), false);
        let socket = self.take_socket(cm_id, local).and_then(|socket| {
            socket.prepare(local, verbs.cm_id(cm_id).options().type_of_service);
            socket.connect(peer).map(|()| socket)
        });
        let mut socket = match socket {
            Ok(socket) => socket,
            Err(error) => return self.call_failed(verbs, call, error),
        };
        let path = socket.path(local, peer);
        let request = if call.in_revision_1 { negotiate::request_in_revision_1 } else { negotiate::request };
        let unsent = request(&call.ours, path).encode(Role::Initiator);
        match self.connections.add(socket, path, Phase::Asking { call, unsent, received: Vec::new() }) {
            Ok(id) => {
                self.connections.set_deadline(id, Some(timeouts::effective(ANSWER)));
                self.attach(id, cm_id);
                self.ask(verbs, id);
            }
            Err(error) => verbs.indicate(cm_id, failure(Errno::NOMEM, format_args!("cannot watch a socket: {error}"))),
        }
    }

    /// The call's socket is closed by now.
    fn call_failed(&mut self, verbs: &mut Verbs, call: Call, error: Errno) {
        let ([local, _], peer) = (ends(verbs, call.cm_id), call.target(verbs));
        // A listener that was there a moment ago is not late, but gone.
        let error = if call.in_revision_1 && error == Errno::CONNREFUSED { Errno::CONNRESET } else { error };
        let indication = match error {
            Errno::CONNREFUSED if self.bind_again(call.cm_id, local) => {
                CmIndication::NoListener { status: -error.raw_os_error(), reason: device::explain_no_listener(peer) }
            }
            Errno::CONNREFUSED => failure(error, device::explain_no_listener(peer)),
            Errno::CONNRESET | Errno::PIPE => failure(
                Errno::CONNRESET,
                "it closed the connection without a reply: it has exited, or is no iWARP peer",
            ),
            other => failure(other, other),
        };
        verbs.indicate(call.cm_id, indication);
    }

    /// Ends [`Phase::Settling`].
    pub(super) fn pass_on_reply(&mut self, verbs: &mut Verbs, id: ConnectionId) {
        self.connections.set_deadline(id, None);
        let connection = &mut self.connections[id];
        if let (Phase::Settling(terms, theirs), Some(cm_id)) = (&mut connection.phase, connection.cm_id) {
            verbs.indicate(cm_id, CmIndication::Reply(std::mem::take(theirs)));
            connection.phase = Phase::Replied(*terms);
        }
    }

    /// Goes on with [`Phase::Asking`].
    pub(super) fn ask(&mut self, verbs: &mut Verbs, id: ConnectionId) {
        let connection = &mut self.connections[id];
        let Phase::Asking { call, unsent, received } = &mut connection.phase else { return };
        let (cm_id, had_unsent) = (call.cm_id, !unsent.is_empty());
        let sent = if had_unsent { connection.socket.send_some(unsent) } else { Ok(()) };
        call.was_late |= had_unsent && call.dialled.elapsed() > LATE;
        let reply = sent.map_err(Mishap::from).and_then(|()| read_setup(&connection.socket, Role::Responder, received));
        let indication = match reply.or_else(|mishap| Setup::parse_short_rejection(received).map(Some).ok_or(mishap)) {
            Ok(None) => {
                let has_more = !unsent.is_empty();
                if had_unsent && !has_more {
                    self.connections.set_deadline(id, Some(timeouts::effective(ANSWER)));
                }
                return self.connections.await_room(id, has_more);
            }
            Ok(Some(Setup { rejected: true, private_data, .. })) => {
                CmIndication::Rejected { status: -Errno::CONNREFUSED.raw_os_error(), private_data, reason: None }
            }
            Ok(Some(reply)) => {
                // Only now is the segment size known.
                let [local, peer] = ends(verbs, call.cm_id);
                match negotiate::conclude(&reply, &call.ours, connection.socket.path(local, peer)) {
                    Ok(terms) => {
                        connection.phase = Phase::Settling(terms, negotiate::params(&reply, Some(&call.ours)));
                        self.end_query(cm_id);
                        return if negotiate::grants_one_kind(&reply) {
                            self.connections.set_deadline(id, Some(SETTLING))
                        } else {
                            self.pass_on_reply(verbs, id)
                        };
                    }
                    Err(reason) => failure(Errno::CONNRESET, reason),
                }
            }
            Err(Mishap::Socket(error)) => {
                let (call, [local, peer]) = (call.clone(), ends(verbs, call.cm_id));
                let was_dropped = matches!(error, Errno::CONNRESET | Errno::PIPE) && received.is_empty();
                self.discard(id);
                if was_dropped && call.was_late {
                    log!(Info, "{peer} closed before our request, which was late; connecting again");
                    return self.dial(verbs, call);
                }
                if was_dropped && !call.in_revision_1 && self.bind_again(cm_id, local) {
                    log!(Info, "{peer} closed without a reply to MPA revision 2; asking in revision 1");
                    return self.dial(verbs, Call { in_revision_1: true, ..call });
                }
                return self.call_failed(verbs, call, error);
            }
            Err(Mishap::Frame(bad)) => failure(Errno::CONNRESET, bad),
        };
        self.end_query(cm_id);
        self.abandon(verbs, id, indication);
    }
}
