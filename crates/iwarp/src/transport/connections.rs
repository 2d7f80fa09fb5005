//! A worker's TCP connections, whatever their phase: which are ready, and whose time is up.

use std::io;
use std::net::SocketAddr;
use std::ops::{Index, IndexMut};
use std::time::{Duration, Instant};

use nicless_core::{CmId, CmParams, Id, Table, Timers, Verbs};

use super::network::Poller;
use crate::engine::negotiate::Path;
use crate::engine::{Stream, Terms};
use crate::wire::Setup;

/// The connector has a connection until it is `Open`.
pub(super) enum Phase {
    /// We are connecting, and sending our request or reading the reply.
    Connecting { attempt: Attempt, unsent: Vec<u8>, received: Vec<u8> },
    /// The reply has come, and the responder gets a moment before our first frame.
    Settling(Terms, CmParams),
    /// The core is readying the queue pair.
    Replied(Terms),
    /// We have accepted a TCP connection, and are reading its request.
    Pending { listener: CmId, local: SocketAddr, peer: SocketAddr, received: Vec<u8> },
    /// The program is deciding.
    Requested(Setup),
    /// `established` once the core has been told.
    Open { stream: Box<Stream>, established: bool },
    /// We send our last bytes and read to the peer's end: a close with bytes unread would reset the
    /// connection, and lose what is still in the send buffer.
    Closing { unsent: Vec<u8>, stage: Stage, with_nicless: bool },
}

/// What an initiator remembers from one TCP connection to the next, for one request.
#[derive(Clone)]
pub(super) struct Attempt {
    pub(super) cm_id: CmId,
    pub(super) ours: CmParams,
    /// The TCP port to which the peer's port mapper has moved its listener.
    pub(super) mapped_port: Option<u16>,
    /// The peer has closed on a request in revision 2.
    pub(super) in_revision_1: bool,
    pub(super) began: Instant,
    pub(super) was_late: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    /// Our FIN is held back.
    Pausing,
    /// The CM id waits for the peer's FIN.
    Awaited,
    /// Nobody waits for the end any longer.
    Lingering,
}

/// Where an open connection stands with TCP's ACKs.
#[derive(Default)]
pub(super) struct AckState {
    /// While requests await an ACK: since when none has come.
    pub(super) awaited_since: Option<Instant>,
    /// Whether the peer has been pressed for it.
    pub(super) is_solicited: bool,
    /// Whether the timer for our own delayed ACK runs.
    pub(super) is_delayed: bool,
}

pub(super) struct Connection<S> {
    pub(super) socket: S,
    pub(super) path: Path,
    pub(super) phase: Phase,
    /// Until it has been told of the end.
    pub(super) cm_id: Option<CmId>,
    pub(super) acks: AckState,
    awaits_room: bool,
}

impl<S> Connection<S> {
    #[inline]
    pub(super) fn awaits_room(&self) -> bool {
        self.awaits_room
    }
}

pub(super) type ConnectionId<S> = Id<Connection<S>>;

pub(super) struct Connections<P: Poller> {
    all: Table<Connection<P::Socket>>,
    deadlines: Timers<ConnectionId<P::Socket>>,
    pub(super) poller: P,
}

impl<P: Poller> Connections<P> {
    pub(super) fn new(poller: P) -> Self {
        Self { all: Table::default(), deadlines: Timers::default(), poller }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub(super) fn add(&mut self, socket: P::Socket, path: Path, phase: Phase) -> io::Result<ConnectionId<P::Socket>> {
        let acks = AckState::default();
        let id = self.all.insert(Connection { socket, path, phase, cm_id: None, acks, awaits_room: false });
        self.poller.add(&self.all[id].socket, id.index()).inspect_err(|_| _ = self.all.remove(id))?;
        Ok(id)
    }

    pub(super) fn remove(&mut self, id: ConnectionId<P::Socket>) -> Option<Connection<P::Socket>> {
        self.poller.remove(&self.all.get(id)?.socket);
        self.deadlines.set(id, None);
        self.all.remove(id)
    }

    #[inline]
    pub(super) fn get_mut(&mut self, id: ConnectionId<P::Socket>) -> Option<&mut Connection<P::Socket>> {
        self.all.get_mut(id)
    }

    pub(super) fn ids_where(&self, wanted: impl Fn(&Phase) -> bool) -> Vec<ConnectionId<P::Socket>> {
        self.all.ids_where(|connection| wanted(&connection.phase))
    }

    /// Whether room in its send buffer makes it ready too.
    #[inline]
    pub(super) fn await_room(&mut self, id: ConnectionId<P::Socket>, wanted: bool) {
        let connection = &mut self.all[id];
        if std::mem::replace(&mut connection.awaits_room, wanted) != wanted {
            self.poller.await_room(&connection.socket, id.index(), wanted);
        }
    }

    /// Lists those that are ready, and whether each has anything to read.
    #[inline]
    pub(super) fn find_ready(&mut self, ready: &mut Vec<(ConnectionId<P::Socket>, bool)>) {
        self.poller.find_ready(|token, is_readable| ready.extend(self.all.id_at(token).map(|id| (id, is_readable))));
    }

    pub(super) fn has_deadline(&self, id: ConnectionId<P::Socket>) -> bool {
        self.deadlines.get(id).is_some()
    }

    pub(super) fn set_deadline(&mut self, verbs: &Verbs, id: ConnectionId<P::Socket>, within: Duration) {
        let due = verbs.now() + within;
        self.deadlines.set(id, Some(due));
        self.poller.wake_by(due);
    }

    pub(super) fn clear_deadline(&mut self, id: ConnectionId<P::Socket>) {
        self.deadlines.set(id, None);
    }

    /// Takes one whose time is up, or else sets the alarm for the next.
    pub(super) fn take_overdue(&mut self, verbs: &Verbs) -> Option<ConnectionId<P::Socket>> {
        take_due(&mut self.deadlines, verbs, |due| self.poller.wake_by(due))
    }
}

/// Takes a key that is due, or else has `wake_by` set the alarm for the next.
pub(crate) fn take_due<K: Copy + Ord>(timers: &mut Timers<K>, verbs: &Verbs, wake_by: impl Fn(Instant)) -> Option<K> {
    let next = timers.next()?;
    let key = timers.pop_due(verbs.now());
    if key.is_none() {
        wake_by(next);
    }
    key
}

impl<P: Poller> Index<ConnectionId<P::Socket>> for Connections<P> {
    type Output = Connection<P::Socket>;

    #[inline]
    fn index(&self, id: ConnectionId<P::Socket>) -> &Self::Output {
        &self.all[id]
    }
}

impl<P: Poller> IndexMut<ConnectionId<P::Socket>> for Connections<P> {
    #[inline]
    fn index_mut(&mut self, id: ConnectionId<P::Socket>) -> &mut Self::Output {
        &mut self.all[id]
    }
}
