//! The initiator's half of the handshake: connecting, sending the request and reading the reply.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use nicless_core::{CmId, Heard, Offer, Verbs};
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
    pub(super) endpoint: CmId,
    pub(super) ours: Offer,
    /// The TCP port to which the peer's port mapper has moved its listener.
    pub(super) mapped_port: Option<u16>,
    /// The peer has closed on a request in revision 2.
    in_revision_1: bool,
    dialled: Instant,
    was_late: bool,
}

impl Call {
    pub(super) fn new(endpoint: CmId, ours: Offer) -> Self {
        Self { endpoint, ours, mapped_port: None, in_revision_1: false, dialled: Instant::now(), was_late: false }
    }

    pub(super) fn target(&self, verbs: &Verbs) -> SocketAddr {
        let [_, mut peer] = ends(verbs, self.endpoint);
        peer.set_port(self.mapped_port.unwrap_or(peer.port()));
        peer
    }
}

/// The local address and the peer's, for a socket.
pub(super) fn ends(verbs: &Verbs, id: CmId) -> [SocketAddr; 2] {
    let endpoint = verbs.endpoint(id);
    [endpoint.local(), endpoint.peer()]
        .map(|address| device::socket_address(verbs.profile(), address.expect("only a resolved endpoint connects")))
}

impl Iwarp {
    pub(super) fn dial(&mut self, verbs: &mut Verbs, mut call: Call) {
        let (endpoint, [local, _], peer) = (call.endpoint, ends(verbs, call.endpoint), call.target(verbs));
        (call.dialled, call.was_late) = (Instant::now(), false);
        let socket = self.take_socket(endpoint, local).and_then(|socket| {
            socket.prepare(local, verbs.endpoint(endpoint).options().type_of_service);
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
                self.connections.set_deadline(id, Some(timeouts::patience(ANSWER)));
                self.attach(id, endpoint);
                self.ask(verbs, id);
            }
            Err(error) => verbs.heard(endpoint, failure(Errno::NOMEM, format_args!("cannot watch a socket: {error}"))),
        }
    }

    /// The call's socket is closed by now.
    fn call_failed(&mut self, verbs: &mut Verbs, call: Call, error: Errno) {
        let ([local, _], peer) = (ends(verbs, call.endpoint), call.target(verbs));
        // A listener that was there a moment ago is not late, but gone.
        let error = if call.in_revision_1 && error == Errno::CONNREFUSED { Errno::CONNRESET } else { error };
        let news = match error {
            Errno::CONNREFUSED if self.bind_again(call.endpoint, local) => {
                Heard::NoListener { status: -error.raw_os_error(), reason: device::explain_no_listener(peer) }
            }
            Errno::CONNREFUSED => failure(error, device::explain_no_listener(peer)),
            Errno::CONNRESET | Errno::PIPE => failure(
                Errno::CONNRESET,
                "it closed the connection without a reply: it has exited, or is no iWARP peer",
            ),
            other => failure(other, other),
        };
        verbs.heard(call.endpoint, news);
    }

    /// Ends [`Phase::Settling`].
    pub(super) fn pass_on_reply(&mut self, verbs: &mut Verbs, id: ConnectionId) {
        self.connections.set_deadline(id, None);
        let connection = &mut self.connections[id];
        if let (Phase::Settling(terms, theirs), Some(endpoint)) = (&mut connection.phase, connection.endpoint) {
            verbs.heard(endpoint, Heard::Reply(std::mem::take(theirs)));
            connection.phase = Phase::Replied(*terms);
        }
    }

    /// Goes on with [`Phase::Asking`].
    pub(super) fn ask(&mut self, verbs: &mut Verbs, id: ConnectionId) {
        let connection = &mut self.connections[id];
        let Phase::Asking { call, unsent, received } = &mut connection.phase else { return };
        let (endpoint, had_unsent) = (call.endpoint, !unsent.is_empty());
        let sent = if had_unsent { connection.socket.send_some(unsent) } else { Ok(()) };
        call.was_late |= had_unsent && call.dialled.elapsed() > LATE;
        let reply = sent.map_err(Mishap::from).and_then(|()| read_setup(&connection.socket, Role::Responder, received));
        let news = match reply.or_else(|mishap| Setup::parse_short_rejection(received).map(Some).ok_or(mishap)) {
            Ok(None) => {
                let has_more = !unsent.is_empty();
                if had_unsent && !has_more {
                    self.connections.set_deadline(id, Some(timeouts::patience(ANSWER)));
                }
                return self.connections.await_room(id, has_more);
            }
            Ok(Some(Setup { rejected: true, private_data, .. })) => {
                Heard::Rejected { status: -Errno::CONNREFUSED.raw_os_error(), private_data, reason: None }
            }
            Ok(Some(reply)) => {
                // Only now is the segment size known.
                let [local, peer] = ends(verbs, call.endpoint);
                match negotiate::conclude(&reply, &call.ours, connection.socket.path(local, peer)) {
                    Ok(terms) => {
                        connection.phase = Phase::Settling(terms, negotiate::offer(&reply, Some(&call.ours)));
                        self.end_query(endpoint);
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
                let (call, [local, peer]) = (call.clone(), ends(verbs, call.endpoint));
                let was_dropped = matches!(error, Errno::CONNRESET | Errno::PIPE) && received.is_empty();
                self.discard(id);
                if was_dropped && call.was_late {
                    log!(Info, "{peer} closed before our request, which was late; connecting again");
                    return self.dial(verbs, call);
                }
                if was_dropped && !call.in_revision_1 && self.bind_again(endpoint, local) {
                    log!(Info, "{peer} closed without a reply to MPA revision 2; asking in revision 1");
                    return self.dial(verbs, Call { in_revision_1: true, ..call });
                }
                return self.call_failed(verbs, call, error);
            }
            Err(Mishap::Frame(bad)) => failure(Errno::CONNRESET, bad),
        };
        self.end_query(endpoint);
        self.abandon(verbs, id, news);
    }
}
