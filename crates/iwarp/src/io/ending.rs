//! How connections end, so that what was sent still arrives and each CM id hears of it once.

use std::time::{Duration, Instant};

use nicless_core::{CmId, CmIndication, Code, Verbs};
use nicless_host::explain;
use nicless_host::report::timeouts;
use rustix::io::Errno;

use super::connections::{Connection, ConnectionId, Phase};
use super::handshake::{ANSWER, failure};
use super::socket::broken;
use super::{HOST_CHECK, Iwarp};
use crate::engine::{End, Pipe};

/// How long a disconnect's event waits for a peer that does not read.
const FAREWELL: Duration = Duration::from_secs(2);
/// How long the socket then stays, for the peer to read the rest and close.
const LINGER: Duration = Duration::from_secs(30);

/// How long another adapter gets to close first. siw fails a SEND that has left in full if the
/// peer's FIN overtakes its completion, and a program that answers and disconnects is that quick.
const PAUSE: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    /// Our FIN is held back.
    Pausing,
    Awaited,
    /// Nobody waits for the end any longer.
    Lingering,
}

impl Connection {
    /// Goes on with [`Phase::Closing`]. Fails once the peer has closed too.
    fn wind_down(&mut self, nowhere: &mut [u8]) -> Result<(), Errno> {
        let Phase::Closing { unsent, stage, with_nicless } = &mut self.phase else { return Ok(()) };
        // A FIN in answer would leave the peer's port in TIME_WAIT for a minute. nicless reads no more once
        // it has sent its own, so a reset loses nothing; another adapter would report it as an error.
        self.socket.discard_input(nowhere).inspect_err(|_| {
            if *with_nicless {
                self.socket.reset_on_close();
            }
        })?;
        if !unsent.is_empty() {
            self.socket.send_some(unsent)?;
        }
        if unsent.is_empty() && *stage != Stage::Pausing {
            self.socket.finish_sending();
        }
        Ok(())
    }

    fn owes_pause(&self) -> bool {
        match &self.phase {
            Phase::Open { stream, .. } => stream.has_foreign_peer(),
            phase => matches!(phase, Phase::Closing { stage: Stage::Pausing, .. }),
        }
    }

    fn has_last_bytes(&self) -> bool {
        matches!(&self.phase, Phase::Closing { unsent, .. } if !unsent.is_empty())
    }
}

impl Iwarp {
    /// Parts a connection from its CM id, which hears no more of it.
    pub(super) fn detach(&mut self, id: ConnectionId) -> Option<CmId> {
        self.connections.get_mut(id)?.cm_id.take().inspect(|&cm_id| _ = self.by_cm_id.remove(cm_id))
    }

    /// Closes at once a connection that has no stream.
    pub(super) fn discard(&mut self, id: ConnectionId) {
        self.detach(id);
        match self.connections.remove(id) {
            Some(Connection { phase: Phase::Stranger { .. }, .. }) => self.strangers.retain(|&stranger| stranger != id),
            Some(Connection {
                phase: Phase::Asking { .. } | Phase::Settling(..) | Phase::Replied(_), socket, ..
            }) => socket.reset_on_close(),
            _ => {}
        }
    }

    fn report(&mut self, verbs: &mut Verbs, id: ConnectionId, indication: CmIndication) {
        if let Some(cm_id) = self.detach(id) {
            verbs.indicate(cm_id, indication);
        }
    }

    pub(super) fn abandon(&mut self, verbs: &mut Verbs, id: ConnectionId, indication: CmIndication) {
        self.report(verbs, id, indication);
        self.discard(id);
    }

    /// In order: the CM id hears of it when the peer has read everything, and closed too.
    pub(super) fn disconnect(&mut self, verbs: &mut Verbs, id: ConnectionId) {
        // What our TCP has acknowledged has completed at the peer, and so is still delivered.
        if !verbs.is_cut_off() {
            self.receive(verbs, id);
        }
        self.send(verbs, id);
        self.complete_acknowledged(verbs, id);
        self.close_stream(verbs, id, End(None));
    }

    /// The stream has ended otherwise than by our program's disconnect.
    pub(super) fn end_stream(&mut self, verbs: &mut Verbs, id: ConnectionId, end: End) {
        let indication = match self.connections[id].phase {
            Phase::Open { established: false, .. } => {
                failure(Errno::CONNRESET, "the connection ended before it was ready")
            }
            _ => CmIndication::Disconnected,
        };
        self.report(verbs, id, indication);
        self.close_stream(verbs, id, end);
    }

    fn close_stream(&mut self, verbs: &mut Verbs, id: ConnectionId, end: End) {
        if let Some(Connection { phase: Phase::Open { stream, .. }, .. }) = self.connections.get_mut(id) {
            self.by_qp.remove(stream.qp());
            verbs.close_qp(stream.qp());
            let (stage, span) =
                if stream.has_foreign_peer() { (Stage::Pausing, PAUSE) } else { (Stage::Awaited, FAREWELL) };
            let (unsent, with_nicless) = (stream.last_bytes(end), stream.has_nicless_peer());
            self.connections[id].phase = Phase::Closing { unsent, stage, with_nicless };
            self.connections.set_deadline(id, Some(span));
            self.go_on_closing(verbs, id);
        }
    }

    pub(super) fn go_on_closing(&mut self, verbs: &mut Verbs, id: ConnectionId) {
        match self.connections[id].wind_down(self.scratch.get_or_insert_default().bytes()) {
            Ok(()) => self.connections.await_room(id, self.connections[id].has_last_bytes()),
            Err(_) => self.abandon(verbs, id, CmIndication::Disconnected),
        }
    }

    pub(super) fn time_is_up(&mut self, verbs: &mut Verbs, id: ConnectionId) {
        // If this process was stopped, the peer's step may have come long ago.
        if matches!(self.connections[id].phase, Phase::Stranger { .. } | Phase::Asking { .. }) {
            self.serve(verbs, id);
        }
        let Some(connection) = self.connections.get_mut(id).filter(|it| !it.has_deadline()) else { return };
        let silence = |what| failure(Errno::TIMEDOUT, format_args!("{what} within {} s", ANSWER.as_secs()));
        let is_acknowledged = connection.socket.unacknowledged() == 0;
        match &mut connection.phase {
            Phase::Stranger { .. } => self.turn_away(verbs, id, "it sent no whole request in time"),
            Phase::Asking { call, unsent, .. } if unsent.is_empty() && is_acknowledged => explain!(
                Warn,
                Code::NoAnswer,
                "{} has had our request for {} s, and we go on waiting: its program is stopped, does not call \
                 rdma_accept, or is no iWARP peer",
                call.target(verbs),
                ANSWER.as_secs()
            ),
            Phase::Asking { .. } => {
                self.abandon(verbs, id, silence("its host is down, or a firewall drops the packets: nothing came"))
            }
            Phase::Settling(..) => self.pass_on_reply(verbs, id),
            Phase::Requested(_) | Phase::Replied(_) => {}
            // The initiator may be stopped. Keepalive tells if its host goes.
            Phase::Open { established: false, .. } if is_acknowledged => {}
            Phase::Open { established: false, .. } => {
                self.report(verbs, id, silence("its host did not acknowledge our reply"));
                self.close_stream(verbs, id, End(None));
            }
            Phase::Open { stream, .. } if stream.may_send() => {
                if connection.socket.host_is_silent() {
                    let end = stream.lose(verbs, broken(Errno::TIMEDOUT));
                    self.end_stream(verbs, id, end);
                } else if !is_acknowledged {
                    self.connections.set_deadline(id, Some(timeouts::effective(HOST_CHECK)));
                }
            }
            Phase::Open { stream, .. } => explain!(
                Warn,
                Code::InitiatorSilent,
                "queue pair {} is holding its requests: on iWARP the end that connected sends first, unless it \
                 offers MPA's peer-to-peer model, and this peer did not",
                verbs.qp(stream.qp()).number()
            ),
            Phase::Closing { stage: stage @ Stage::Pausing, .. } => {
                *stage = Stage::Awaited;
                self.connections.set_deadline(id, Some(FAREWELL));
                self.go_on_closing(verbs, id);
            }
            Phase::Closing { stage: stage @ Stage::Awaited, .. } => {
                *stage = Stage::Lingering;
                self.report(verbs, id, CmIndication::Disconnected);
                self.connections.set_deadline(id, Some(LINGER));
            }
            Phase::Closing { .. } => self.discard(id),
        }
    }

    /// The sockets are about to close, which must not cut another adapter's [`PAUSE`] short.
    pub(super) fn let_foreign_peers_close(&mut self) {
        let until = Instant::now() + PAUSE;
        for id in self.connections.ids_where(|_| true) {
            if self.connections[id].owes_pause() {
                self.connections[id].socket.peer_has_closed(until.saturating_duration_since(Instant::now()));
            }
        }
    }

    /// The kernel goes on sending what a closed socket holds, unless a byte is unread.
    pub(super) fn discard_all_input(&mut self) {
        let Some(scratch) = &mut self.scratch else { return };
        for id in self.connections.ids_where(|phase| matches!(phase, Phase::Open { .. } | Phase::Closing { .. })) {
            let _ = self.connections[id].socket.discard_input(scratch.bytes());
        }
    }
}
