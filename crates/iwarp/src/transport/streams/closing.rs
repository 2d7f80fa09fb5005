//! How streams end, so that what was sent still arrives and each CM id is told once.

use std::time::Duration;

use nicless_core::{CmId, CmIndication, QpId, Verbs};

use crate::engine::End;
use crate::transport::connections::{Connection, Phase, Stage};
use crate::transport::network::{discard_input, send_some};
use crate::transport::{ConnectionId, Errno, Iwarp, Network, Poller, Socket, failure};
use crate::wire::Cause;

/// How long a disconnect's event waits for a peer that does not read.
const DISCONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// How long the socket then stays, for the peer to read the rest and close.
const LINGER: Duration = Duration::from_secs(30);
/// How long another adapter gets to close first. siw fails a SEND that has left in full if the
/// peer's FIN overtakes its completion, and a program that answers and disconnects is that quick.
const PAUSE: Duration = Duration::from_millis(250);

impl<S: Socket> Connection<S> {
    /// Goes on with [`Phase::Closing`], and says whether bytes are left to send. Fails once the peer has closed too.
    fn wind_down(&mut self, buffer: &mut [u8]) -> Result<bool, Errno> {
        let Phase::Closing { unsent, stage, with_nicless } = &mut self.phase else { return Ok(false) };
        // A FIN in answer would leave the peer's port in TIME_WAIT for a minute. nicless reads no more once
        // it has sent its own, so a reset loses nothing; another adapter would report it as an error.
        discard_input(&mut self.socket, buffer).inspect_err(|_| {
            if *with_nicless {
                self.socket.reset_on_close();
            }
        })?;
        if !unsent.is_empty() {
            send_some(&mut self.socket, unsent)?;
        }
        if unsent.is_empty() && *stage != Stage::Pausing {
            self.socket.finish_sending();
        }
        Ok(!unsent.is_empty())
    }
}

impl<N: Network> Iwarp<N> {
    pub(super) fn report_end(&mut self, verbs: &mut Verbs, id: ConnectionId<N>, indication: CmIndication) {
        if let Some(cm_id) = self.connections[id].cm_id.take() {
            verbs.indicate(cm_id, indication);
        }
    }

    /// In order: the CM id is told when the peer has read everything, and closed too.
    pub(in crate::transport) fn disconnect(&mut self, verbs: &mut Verbs, qp: QpId, cm_id: CmId) {
        let Some(&id) = self.streams.by_qp.get(qp).filter(|&&id| self.connections[id].cm_id == Some(cm_id)) else {
            return verbs.indicate(cm_id, CmIndication::Disconnected);
        };
        // What our TCP has acknowledged has completed at the peer, and so is still delivered.
        if !verbs.is_cut_off() {
            self.receive(verbs, id);
        }
        self.send(verbs, id);
        self.complete_acknowledged(verbs, id);
        self.close_stream(verbs, id, End(None));
    }

    /// The queue pair has failed, or the program has stopped or destroyed it.
    pub(in crate::transport) fn end_stream_of(&mut self, verbs: &mut Verbs, qp: QpId) {
        if let Some(&id) = self.streams.by_qp.get(qp) {
            let has_failed = verbs.find_qp(qp).is_some_and(|qp| qp.cause().is_some());
            self.end_stream(verbs, id, End(has_failed.then(|| Cause::LOCAL.into())));
        }
    }

    /// The stream has ended otherwise than by our program's disconnect.
    pub(super) fn end_stream(&mut self, verbs: &mut Verbs, id: ConnectionId<N>, end: End) {
        let indication = match self.connections[id].phase {
            Phase::Open { established: false, .. } => {
                failure(Errno::CONNRESET, "the connection ended before it was ready")
            }
            _ => CmIndication::Disconnected,
        };
        self.report_end(verbs, id, indication);
        self.close_stream(verbs, id, end);
    }

    pub(super) fn close_stream(&mut self, verbs: &mut Verbs, id: ConnectionId<N>, end: End) {
        if let Some(Connection { phase: Phase::Open { stream, .. }, .. }) = self.connections.get_mut(id) {
            self.streams.by_qp.remove(stream.qp());
            verbs.close_qp(stream.qp());
            let (stage, span) =
                if stream.has_foreign_peer() { (Stage::Pausing, PAUSE) } else { (Stage::Awaited, DISCONNECT_TIMEOUT) };
            let (unsent, with_nicless) = (stream.last_bytes(end), stream.has_nicless_peer());
            self.connections[id].phase = Phase::Closing { unsent, stage, with_nicless };
            self.connections.set_deadline(verbs, id, span);
            self.streams.acks.forget(id);
            self.go_on_closing(verbs, id);
        }
    }

    pub(in crate::transport) fn go_on_closing(&mut self, verbs: &mut Verbs, id: ConnectionId<N>) {
        match self.connections[id].wind_down(self.streams.scratch().bytes()) {
            Ok(has_unsent) => self.connections.await_room(id, has_unsent),
            Err(_) => {
                self.report_end(verbs, id, CmIndication::Disconnected);
                self.connections.remove(id);
            }
        }
    }

    pub(super) fn closing_timed_out(&mut self, verbs: &mut Verbs, id: ConnectionId<N>) {
        match &mut self.connections[id].phase {
            Phase::Closing { stage: stage @ Stage::Pausing, .. } => {
                *stage = Stage::Awaited;
                self.connections.set_deadline(verbs, id, DISCONNECT_TIMEOUT);
                self.go_on_closing(verbs, id);
            }
            Phase::Closing { stage: stage @ Stage::Awaited, .. } => {
                *stage = Stage::Lingering;
                self.report_end(verbs, id, CmIndication::Disconnected);
                self.connections.set_deadline(verbs, id, LINGER);
            }
            _ => _ = self.connections.remove(id),
        }
    }

    /// The sockets are about to close, which must not cut another adapter's [`PAUSE`] short.
    pub(in crate::transport) fn let_foreign_peers_close(&self) {
        let owing = self.connections.ids_where(|phase| match phase {
            Phase::Open { stream, .. } => stream.has_foreign_peer(),
            phase => matches!(phase, Phase::Closing { stage: Stage::Pausing, .. }),
        });
        self.connections.poller.await_closes(owing.into_iter().map(|id| &self.connections[id].socket), PAUSE);
    }

    /// The kernel goes on sending what a closed socket holds, unless a byte is unread.
    pub(in crate::transport) fn discard_all_input(&mut self) {
        for id in self.connections.ids_where(|phase| matches!(phase, Phase::Open { .. } | Phase::Closing { .. })) {
            let _ = discard_input(&mut self.connections[id].socket, self.streams.scratch().bytes());
        }
    }
}
