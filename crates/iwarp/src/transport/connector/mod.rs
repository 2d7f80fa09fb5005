//! The connection manager's messages as a TCP connection and MPA's request and reply.

mod initiator;
mod responder;

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use nicless_core::{
    CmId, CmIdEntry, CmIndication, CmMessage, Connector, PortSpace, PrivateDataRoom, QpId, Refusal, Route, SideTable,
    Timers, Verbs, refuse,
};

use super::connections::{Attempt, Connection, Phase, take_due};
use super::{ConnectionId, Errno, Event, Forwarded, Iwarp, Network, Poller, Socket, SocketOf, device, failure};
use crate::engine::Terms;
use crate::wire::{BadSetup, MAX_PRIVATE_DATA, Parsed, Role, Setup};

/// How far each CM id has come.
enum Progress<N: Network> {
    AwaitsPortMapper(Box<Attempt>),
    /// The port mapper named this port between two tries of the plain one.
    Mapped(u16),
    Handshake(ConnectionId<N>),
    /// The instance that carries this queue pair has the connection.
    HandedOver(QpId),
}

pub(super) struct Handshakes<N: Network> {
    progress: SideTable<CmIdEntry, Progress<N>>,
    /// Those in [`Phase::Pending`], oldest first.
    pending: VecDeque<ConnectionId<N>>,
    /// When listeners that could not accept try again.
    backoffs: Timers<CmId>,
}

impl<N: Network> Handshakes<N> {
    pub(super) fn new() -> Self {
        Self { progress: SideTable::default(), pending: VecDeque::new(), backoffs: Timers::default() }
    }
}

#[derive(Debug, thiserror::Error)]
enum SetupError {
    #[error(transparent)]
    Socket(#[from] Errno),
    #[error(transparent)]
    Frame(#[from] BadSetup),
}

/// Reads no further than the end of the frame, behind which FPDUs may follow at once.
fn read_setup(socket: &mut impl Socket, sender: Role, received: &mut Vec<u8>) -> Result<Option<Setup>, SetupError> {
    let mut buffer = [0; 128];
    loop {
        let needed = match Setup::parse(sender, received)? {
            Parsed::Whole(setup) => return Ok(Some(setup)),
            Parsed::Needs(bytes) => bytes.min(buffer.len()),
        };
        match socket.receive(&[(&mut buffer[..needed]).into()])? {
            0 => return Ok(None),
            count => received.extend(&buffer[..count]),
        }
    }
}

impl<N: Network> Connector for Iwarp<N> {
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
        if !address.ip().to_canonical().is_unspecified() {
            device::check_local(verbs.profile(), &self.interface, address.ip())?;
        }
        self.network.bind(verbs, id, address, implicit)
    }

    fn listen(&mut self, verbs: &Verbs, id: CmId) -> Result<(), Refusal> {
        self.connections.poller.open().map_err(|error| Refusal::system("watch the listening socket", error))?;
        self.network.listen(verbs, id)
    }

    fn resume_listening(&mut self, id: CmId) {
        self.network.set_accepting(id, true);
    }

    fn wake_by(&mut self, due: Instant) {
        self.connections.poller.wake_by(due);
    }

    fn send_cm(&mut self, verbs: &mut Verbs, cm_id: CmId, message: CmMessage) {
        match (message, self.handshakes.progress.get(cm_id)) {
            (CmMessage::Request(ours), _) => self.request(verbs, cm_id, ours),
            (CmMessage::Reply(ours), Some(&Progress::Handshake(id))) => self.reply(verbs, id, ours),
            (CmMessage::Ready, Some(&Progress::Handshake(id))) => {
                if let Phase::Replied(terms) = self.connections[id].phase {
                    self.hand_over(verbs, id, terms);
                }
            }
            (CmMessage::Reject(private_data), Some(&Progress::Handshake(id))) => self.reject(id, private_data),
            (CmMessage::Reject(_) | CmMessage::Disconnect, Some(&Progress::HandedOver(qp))) => {
                verbs.forward(cm_id, qp, Box::new(Forwarded::<SocketOf<N>>::Disconnect));
            }
            _ => verbs.indicate(cm_id, CmIndication::Disconnected),
        }
    }

    /// A stream needs no word of it: the core ignores an indication for an id that is gone.
    fn release(&mut self, _: &mut Verbs, cm_id: CmId) {
        if let Some(Progress::Handshake(id)) = self.handshakes.progress.remove(cm_id) {
            self.discard(id);
        }
        self.close_listener(cm_id);
        self.network.end_query(cm_id);
        self.network.release(cm_id);
    }
}

impl<N: Network> Iwarp<N> {
    /// Says whether there was any.
    pub(super) fn take_events(&mut self, verbs: &mut Verbs) -> bool {
        let mut any = false;
        while let Some(event) = self.network.next_event() {
            match event {
                Event::Incoming(listener) => self.accept_connections(verbs, listener),
                Event::Mapped(cm_id, port) => self.follow_port_mapper(verbs, cm_id, port),
            }
            any = true;
        }
        any
    }

    pub(super) fn run_connector_timers(&mut self, verbs: &mut Verbs) -> bool {
        let wake_by = |due| self.connections.poller.wake_by(due);
        while let Some(listener) = take_due(&mut self.handshakes.backoffs, verbs, wake_by) {
            self.network.set_accepting(listener, true);
        }
        self.network.run_timers(verbs);
        self.take_events(verbs)
    }

    /// The socket of a connection that is not yet open is ready.
    pub(super) fn go_on_with_handshake(&mut self, verbs: &mut Verbs, id: ConnectionId<N>) {
        match self.connections[id].phase {
            Phase::Connecting { .. } => self.exchange_request(verbs, id),
            Phase::Pending { .. } => self.read_request(verbs, id),
            // The peer has nothing to say until we have.
            _ => self.abandon(verbs, id, failure(Errno::CONNRESET, "it gave up, or did not wait for our reply")),
        }
    }

    pub(super) fn handshake_timed_out(&mut self, verbs: &mut Verbs, id: ConnectionId<N>) {
        // If this process was stopped, the peer's step may have come long ago.
        if matches!(self.connections[id].phase, Phase::Pending { .. } | Phase::Connecting { .. }) {
            self.go_on_with_handshake(verbs, id);
        }
        if self.connections.has_deadline(id) {
            return;
        }
        match self.connections.get_mut(id).map(|connection| &connection.phase) {
            Some(Phase::Pending { .. }) => self.drop_pending(verbs, id, "it sent no whole request in time"),
            Some(Phase::Connecting { .. }) => self.request_timed_out(verbs, id),
            Some(Phase::Settling(..)) => self.pass_on_reply(verbs, id),
            _ => {}
        }
    }

    fn attach(&mut self, id: ConnectionId<N>, cm_id: CmId) {
        self.connections[id].cm_id = Some(cm_id);
        self.handshakes.progress.insert(cm_id, Progress::Handshake(id));
    }

    /// Gives a connection whose handshake is over to the instance that carries its queue pair.
    fn hand_over(&mut self, verbs: &mut Verbs, id: ConnectionId<N>, terms: Terms) {
        let Some(cm_id) = self.connections[id].cm_id else { return };
        let Some(qp) = verbs.cm_id(cm_id).qp() else {
            return self.abandon(verbs, id, failure(Errno::INVAL, "the queue pair was destroyed meanwhile"));
        };
        let Some(Connection { socket, path, .. }) = self.connections.remove(id) else { return };
        self.handshakes.progress.insert(cm_id, Progress::HandedOver(qp));
        verbs.forward(cm_id, qp, Box::new(Forwarded::Open { socket, path, terms }));
    }

    /// Closes a connection at once, and tells its CM id nothing.
    fn discard(&mut self, id: ConnectionId<N>) {
        let Some(mut connection) = self.connections.remove(id) else { return };
        connection.cm_id.inspect(|&cm_id| _ = self.handshakes.progress.remove(cm_id));
        match connection.phase {
            Phase::Pending { .. } => self.handshakes.pending.retain(|&pending| pending != id),
            Phase::Requested(_) => {}
            _ => connection.socket.reset_on_close(),
        }
    }

    fn abandon(&mut self, verbs: &mut Verbs, id: ConnectionId<N>, indication: CmIndication) {
        if let Some(cm_id) = self.connections[id].cm_id {
            verbs.indicate(cm_id, indication);
        }
        self.discard(id);
    }
}
