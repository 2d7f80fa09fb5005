//! All TCP connections, whatever their phase: which are ready, and whose time is up.
//!
//! Their sockets are in one epoll set of their own. A poller asks it about all of them in one
//! call, and one call puts them all in the progress thread's way, or takes them out.

use std::collections::BTreeSet;
use std::io;
use std::net::SocketAddr;
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nicless_core::{CmId, CmParams, Id, Table};
use nicless_host::process::fork::PrivateFd;
use nicless_host::wait::interrupt_mask::InterruptMask;
use nicless_host::wait::reactor::{Interest, Reactor, visit_ready};
use nicless_pcap::Capture;
use rustix::event::epoll::{self, CreateFlags, EventData};

use super::acks::AckTimes;
use super::dialling::Call;
use super::ending::Stage;
use super::socket::Socket;
use crate::engine::negotiate::Path;
use crate::engine::{Stream, Terms};
use crate::wire::Setup;

pub(super) enum Phase {
    /// We are connecting, and sending our request or reading the reply.
    Asking { call: Call, unsent: Vec<u8>, received: Vec<u8> },
    /// The reply has come, and the responder gets a moment before our first frame.
    Settling(Terms, CmParams),
    /// The core is readying the queue pair.
    Replied(Terms),
    /// Somebody has connected, and we are reading the request.
    Stranger { listener: CmId, local: SocketAddr, peer: SocketAddr, received: Vec<u8> },
    /// The program is deciding.
    Requested(Setup),
    /// `established` once the core has been told.
    Open { stream: Box<Stream>, established: bool },
    /// We send our last bytes and read to the peer's end: a close with bytes unread would reset the
    /// connection, and lose what is still in the send buffer.
    Closing { unsent: Vec<u8>, stage: Stage, with_nicless: bool },
}

pub(super) struct Connection {
    pub(super) socket: Socket,
    pub(super) path: Path,
    pub(super) phase: Phase,
    /// While it has yet to hear the end.
    pub(super) cm_id: Option<CmId>,
    pub(super) acks: AckTimes,
    deadline: Option<Instant>,
    awaits_room: bool,
}

pub(super) type ConnectionId = Id<Connection>;

impl Connection {
    #[inline]
    pub(super) fn awaits_room(&self) -> bool {
        self.awaits_room
    }

    #[inline]
    pub(super) fn has_deadline(&self) -> bool {
        self.deadline.is_some()
    }
}

pub(super) struct Connections {
    all: Table<Connection>,
    set: Option<PrivateFd>,
    deadlines: BTreeSet<(Instant, u32)>,
    pub(super) interrupts: InterruptMask,
    pub(super) capture: Option<Arc<Capture>>,
}

impl Connections {
    pub(super) fn new(reactor: Arc<Reactor>) -> Self {
        Self {
            all: Table::default(),
            set: None,
            deadlines: BTreeSet::new(),
            interrupts: InterruptMask::new(reactor),
            capture: None,
        }
    }

    pub(super) fn reactor(&self) -> &Reactor {
        self.interrupts.reactor()
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.all.len()
    }

    /// Opens the set, if this is the first need of it.
    pub(super) fn open(&mut self) -> io::Result<&PrivateFd> {
        let set = match self.set.take() {
            Some(set) => set,
            None => PrivateFd::open(|| epoll::create(CreateFlags::CLOEXEC))?,
        };
        self.interrupts.apply(&set);
        Ok(self.set.insert(set))
    }

    /// Acts on what the interrupt mask has been told.
    #[inline]
    pub(super) fn apply_interrupt_mask(&mut self) {
        if let Some(set) = &self.set {
            self.interrupts.apply(set);
        }
    }

    pub(super) fn add(&mut self, mut socket: Socket, path: Path, phase: Phase) -> io::Result<ConnectionId> {
        self.open()?;
        socket.record_in(self.capture.clone());
        let acks = AckTimes::default();
        let id =
            self.all.insert(Connection { socket, path, phase, cm_id: None, acks, deadline: None, awaits_room: false });
        if let Some(set) = &self.set {
            let added = epoll::add(set, &self.all[id].socket, EventData::new_u64(id.index().into()), Interest::IN);
            added.inspect_err(|_| _ = self.all.remove(id))?;
        }
        Ok(id)
    }

    pub(super) fn remove(&mut self, id: ConnectionId) -> Option<Connection> {
        self.all.get(id)?;
        self.set_deadline(id, None);
        // Closing is not enough while a child between `vfork` and `exec` holds the socket too.
        let _ = epoll::delete(self.set.as_ref()?, &self.all[id].socket);
        self.all.remove(id)
    }

    #[inline]
    pub(super) fn get_mut(&mut self, id: ConnectionId) -> Option<&mut Connection> {
        self.all.get_mut(id)
    }

    #[inline]
    pub(super) fn id_at(&self, index: u32) -> Option<ConnectionId> {
        self.all.id_at(index)
    }

    pub(super) fn ids_where(&self, wanted: impl Fn(&Phase) -> bool) -> Vec<ConnectionId> {
        self.all.ids_where(|connection| wanted(&connection.phase))
    }

    /// Whether room in its send buffer makes it ready too.
    #[inline]
    pub(super) fn await_room(&mut self, id: ConnectionId, wanted: bool) {
        let connection = &mut self.all[id];
        if std::mem::replace(&mut connection.awaits_room, wanted) != wanted
            && let Some(set) = &self.set
        {
            let interest = if wanted { Interest::IN | Interest::OUT } else { Interest::IN };
            let _ = epoll::modify(set, &connection.socket, EventData::new_u64(id.index().into()), interest);
        }
    }

    /// Lists those that are ready, and whether each has anything to read.
    #[inline]
    pub(super) fn find_ready(&self, ready: &mut Vec<(ConnectionId, bool)>) {
        let Some(set) = &self.set else { return };
        let _ = visit_ready(set, Some(Duration::ZERO), |token, events| {
            ready.extend(self.all.id_at(token as u32).map(|id| (id, events != Interest::OUT)));
        });
    }

    pub(super) fn set_deadline(&mut self, id: ConnectionId, within: Option<Duration>) {
        let deadline = within.map(|span| Instant::now() + span);
        if let Some(old) = std::mem::replace(&mut self.all[id].deadline, deadline) {
            self.deadlines.remove(&(old, id.index()));
        }
        if let Some(deadline) = deadline {
            self.deadlines.insert((deadline, id.index()));
            self.reactor().wake_by(deadline);
        }
    }

    /// Takes one whose time is up, or else sets the alarm for the next.
    pub(super) fn take_overdue(&mut self) -> Option<ConnectionId> {
        let &(deadline, index) = self.deadlines.first()?;
        if deadline > Instant::now() {
            self.reactor().wake_by(deadline);
            return None;
        }
        self.all.id_at(index).inspect(|&id| self.set_deadline(id, None))
    }
}

impl Index<ConnectionId> for Connections {
    type Output = Connection;

    #[inline]
    fn index(&self, id: ConnectionId) -> &Connection {
        &self.all[id]
    }
}

impl IndexMut<ConnectionId> for Connections {
    #[inline]
    fn index_mut(&mut self, id: ConnectionId) -> &mut Connection {
        &mut self.all[id]
    }
}
