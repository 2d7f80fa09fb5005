//! Open connections: each runs the stream of a queue pair that this instance carries.
//!
//! The CM id of a connection may live in another worker, so it is only told of things, and never looked at.

mod acks;
mod batching;
mod closing;

use std::collections::BTreeSet;
use std::time::Duration;

use nicless_core::{Caller, CmId, CmIndication, Code, QpId, Refusal, SideTable, Verbs};
use nicless_host::explain;
use nicless_host::report::timeouts;

use self::acks::Acks;
use self::batching::{DirectRead, DoorbellBatch};
use super::connections::Phase;
use super::{
    ConnectionId, Errno, HANDSHAKE_TIMEOUT, Iwarp, Network, Poller, Socket, SocketOf, failure, handshake_timeout,
};
use crate::engine::negotiate::Path;
use crate::engine::{ByteStream, End, HOST_TIMEOUT, Scratch, Sending, Stream, Terms};
use crate::wire::Role;

/// A longer request is worth a system call of its own.
const SMALL: u32 = 16 * 1024;
/// How long a responder may be kept from sending before the user is told why.
const HELD_TOO_LONG: Duration = Duration::from_secs(3);
/// How often we look whether another host still answers, while it has bytes to acknowledge.
const HOST_CHECK: Duration = HOST_TIMEOUT.checked_div(6).unwrap();

pub(super) struct Streams<N: Network> {
    by_qp: SideTable<nicless_core::kind::Qp, ConnectionId<N>>,
    scratch: Option<Scratch>,
    direct: DirectRead<ConnectionId<N>>,
    batch: DoorbellBatch<ConnectionId<N>>,
    acks: Acks<ConnectionId<N>>,
    /// The latest request was a READ or an atomic, whose program will go on polling.
    pub(super) fetched_last: bool,
    /// Nobody may be polling, and the progress thread comes only if it is woken.
    pub(super) thread_sleeps: bool,
}

impl<N: Network> Streams<N> {
    pub(super) fn new() -> Self {
        Self {
            by_qp: SideTable::default(),
            scratch: None,
            direct: DirectRead::new(),
            batch: DoorbellBatch::new(),
            acks: Acks::new(),
            fetched_last: false,
            thread_sleeps: true,
        }
    }

    /// Comes before any stream opens.
    pub(super) fn allocate_scratch(&mut self) -> Result<(), Refusal> {
        self.scratch = self.scratch.take().or_else(Scratch::new);
        self.scratch.as_ref().map(drop).ok_or_else(|| Refusal::system("allocate room for frames", Errno::NOMEM))
    }

    #[inline]
    fn scratch(&mut self) -> &mut Scratch {
        self.scratch.as_mut().expect("it was allocated with the first queue pair")
    }
}

impl<N: Network> Iwarp<N> {
    pub(super) fn open_stream(
        &mut self,
        verbs: &mut Verbs,
        qp: QpId,
        cm_id: CmId,
        mut socket: SocketOf<N>,
        path: Path,
        terms: Terms,
    ) {
        if !verbs.find_qp(qp).is_some_and(|qp| qp.state().sends()) || self.streams.by_qp.get(qp).is_some() {
            if terms.role == Role::Initiator {
                socket.reset_on_close();
            }
            let reason = "the queue pair was destroyed meanwhile, or has a connection already";
            return verbs.indicate(cm_id, failure(Errno::INVAL, reason));
        }
        let awaits_ready = terms.role == Role::Responder && terms.ready.is_some();
        let phase = Phase::Open { stream: Box::new(Stream::new(qp, terms)), established: !awaits_ready };
        let id = match self.connections.add(socket, path, phase) {
            Ok(id) => id,
            Err(error) => {
                verbs.close_qp(qp);
                return verbs.indicate(cm_id, failure(Errno::NOMEM, format_args!("cannot watch a socket: {error}")));
            }
        };
        self.connections[id].cm_id = Some(cm_id);
        self.streams.by_qp.insert(qp, id);
        if awaits_ready {
            self.connections.set_deadline(verbs, id, timeouts::effective(HANDSHAKE_TIMEOUT));
        } else {
            verbs.indicate(cm_id, CmIndication::Ready);
        }
        self.send(verbs, id);
    }

    /// Reads a connection if it is open, and says whether anything came.
    #[inline]
    pub(super) fn receive(&mut self, verbs: &mut Verbs, id: ConnectionId<N>) -> bool {
        let Some(connection) = self.connections.get_mut(id) else { return false };
        let Phase::Open { stream, established } = &mut connection.phase else { return false };
        let result = stream.receive(verbs, &mut connection.socket, self.streams.scratch());
        if result == Ok(false) {
            return false;
        }
        if !*established && stream.may_send() {
            *established = true;
            connection.cm_id.into_iter().for_each(|cm_id| verbs.indicate(cm_id, CmIndication::Ready));
            self.connections.clear_deadline(id);
        }
        self.streams.direct.note_input(id);
        self.streams.batch.end_burst();
        match result {
            Ok(_) => self.streams.acks.follow_receive(verbs, id, &mut self.connections[id]),
            Err(end) => self.end_stream(verbs, id, end),
        }
        true
    }

    /// Sends what a connection has, if it is open.
    #[inline]
    pub(super) fn send(&mut self, verbs: &mut Verbs, id: ConnectionId<N>) {
        let Some(connection) = self.connections.get_mut(id) else { return };
        let Phase::Open { stream, .. } = &mut connection.phase else { return };
        match stream.transmit(verbs, &mut connection.socket, self.streams.scratch()) {
            Ok(sending) => {
                let watches_host = connection.path.needs_crc && stream.may_send();
                self.streams.acks.follow_send(verbs, id, connection);
                // Keepalive watches only a connection that has nothing in flight.
                if watches_host && !self.connections.has_deadline(id) {
                    self.connections.set_deadline(verbs, id, timeouts::effective(HOST_CHECK));
                }
                self.connections.await_room(id, sending == Sending::Blocked);
            }
            Err(end) => self.end_stream(verbs, id, end),
        }
    }

    #[inline]
    pub(super) fn ring_doorbell(&mut self, verbs: &mut Verbs, qp: QpId) {
        let Some(&id) = self.streams.by_qp.get(qp) else { return };
        let (connection, sends) = (&self.connections[id], verbs.qp(qp).sends());
        if sends.started() == sends.tail() || connection.awaits_room() || verbs.is_cut_off() {
            return;
        }
        if matches!(&connection.phase, Phase::Open { stream, established: true } if !stream.may_send()) {
            return self.connections.set_deadline(verbs, id, HELD_TOO_LONG);
        }
        let (latest, streams) = (sends.wqe(sends.tail() - 1), &mut self.streams);
        streams.fetched_last = latest.operation.fetches();
        if latest.length > SMALL || !streams.batch.admits(verbs, sends.tail() - sends.started()) {
            self.send(verbs, id);
            self.follow_post(verbs, id);
            self.streams.batch.resume(verbs);
        } else if let Some(alarm) = streams.batch.add(verbs, id, streams.thread_sleeps) {
            self.connections.poller.wake_by(alarm);
        }
    }

    /// Sends the posts that have waited for each other, and says whether there were any.
    #[inline]
    pub(super) fn send_batched(&mut self, verbs: &mut Verbs, caller: Caller) -> bool {
        if self.streams.batch.waiting.is_empty() {
            return false;
        }
        self.streams.batch.end_wait(verbs, caller);
        while let Some(id) = self.streams.batch.waiting.pop() {
            self.send(verbs, id);
        }
        self.streams.batch.resume(verbs);
        true
    }

    /// Reads the only connection that has had traffic lately, if there is one, and says whether anything came.
    #[inline]
    pub(super) fn serve_directly(&mut self, verbs: &mut Verbs) -> Option<bool> {
        let id = self.streams.direct.pick()?;
        self.connections.get_mut(id).filter(|it| matches!(it.phase, Phase::Open { .. }) && !it.awaits_room())?;
        let any = self.receive(verbs, id);
        if any {
            self.send(verbs, id);
        }
        Some(any)
    }

    /// Reads what has come on open connections, so that a new request does not overtake the
    /// ready-to-receive or the close that its sender sent before.
    pub(super) fn read_streams(&mut self, verbs: &mut Verbs) {
        let (mut seen, mut ready) = (BTreeSet::new(), Vec::new());
        loop {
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

    pub(super) fn stream_timed_out(&mut self, verbs: &mut Verbs, id: ConnectionId<N>) {
        let connection = &mut self.connections[id];
        let Phase::Open { stream, established } = &connection.phase else { return self.closing_timed_out(verbs, id) };
        let is_acknowledged = connection.socket.unacknowledged() == 0;
        if !established {
            // The initiator may be stopped. Keepalive tells if its host goes.
            if !is_acknowledged {
                self.report_end(verbs, id, handshake_timeout("its host did not acknowledge our reply"));
                self.close_stream(verbs, id, End(None));
            }
        } else if !stream.may_send() {
            explain!(
                Warn,
                Code::InitiatorSilent,
                "queue pair {} is holding its requests: on iWARP the end that connected sends first, unless it \
                 offers MPA's peer-to-peer model, and this peer did not",
                verbs.qp(stream.qp()).number()
            );
        } else if connection.socket.host_is_silent() {
            let end = stream.lose(verbs, Errno::TIMEDOUT);
            self.end_stream(verbs, id, end);
        } else if !is_acknowledged {
            self.connections.set_deadline(verbs, id, timeouts::effective(HOST_CHECK));
        }
    }
}
