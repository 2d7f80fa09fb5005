//! TCP's ACKs, which complete SENDs and WRITEs: looking for the peer's, and hurrying our own.
//!
//! No descriptor becomes ready when an ACK arrives, so the socket is asked, ever less often. And Linux
//! delays an ACK by 40 ms in the hope of an answer to carry it, which a sender cannot wait for.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::time::{Duration, Instant};

use nicless_core::{Caller, Verbs};

use super::Iwarp;
use super::connections::{Connection, ConnectionId, Phase};

/// How long the program has to send an answer that carries our ACK.
const ACK_DELAY: Duration = Duration::from_micros(10);
/// The pause between looks is this fraction of the wait so far, which bounds how late a completion is.
const PAUSE_DIVISOR: u32 = 4;
const LONGEST_PAUSE: Duration = Duration::from_millis(50);
/// Waking the progress thread costs about this much.
const SHORTEST_SLEEP: Duration = Duration::from_micros(25);
/// Another adapter's ACK that takes this much longer than two round trips is being delayed, as siw's are.
const OVERDUE: Duration = Duration::from_micros(100);
const LOOKS_PER_TURN: usize = 64;

/// One connection's part in [`Acks`].
#[derive(Default)]
pub(super) struct AckTimes {
    /// While requests await an ACK: since when none has come, and when to look next.
    awaited: Option<(Instant, Instant)>,
    /// Whether the peer has been pressed for it.
    is_solicited: bool,
    /// When to send the ACK that we owe.
    owed: Option<Instant>,
}

/// An entry counts only if its connection's [`AckTimes`] still has its time.
pub(super) struct Acks {
    looks: BinaryHeap<Reverse<(Instant, u32)>>,
    owed: VecDeque<(Instant, ConnectionId)>,
    /// Nobody may be polling, and the progress thread comes only if it is woken.
    pub(super) thread_sleeps: bool,
}

impl Default for Acks {
    fn default() -> Self {
        Self { looks: BinaryHeap::new(), owed: VecDeque::new(), thread_sleeps: true }
    }
}

impl Connection {
    #[inline]
    fn awaits_ack(&self) -> bool {
        matches!(&self.phase, Phase::Open { stream, .. } if stream.awaits_ack())
    }
}

impl Acks {
    #[inline]
    pub(super) fn follow_receive(&mut self, id: ConnectionId, connection: &mut Connection) {
        if !connection.awaits_ack() {
            connection.acks.awaited = None;
        }
        if connection.socket.owes_ack() && connection.acks.owed.is_none() {
            self.owed.push_back((*connection.acks.owed.insert(Instant::now() + ACK_DELAY), id));
        }
    }

    #[inline]
    pub(super) fn follow_send(&mut self, id: ConnectionId, connection: &mut Connection) {
        if !connection.socket.owes_ack() {
            connection.acks.owed = None;
        }
        if connection.acks.awaited.is_none() && connection.awaits_ack() {
            let now = Instant::now();
            connection.acks.is_solicited = false;
            self.look_again(id, connection, now, now);
        }
    }

    #[inline]
    fn look_again(&mut self, id: ConnectionId, connection: &mut Connection, since: Instant, now: Instant) {
        let due = now + ((now - since) / PAUSE_DIVISOR).clamp(Duration::from_nanos(1), LONGEST_PAUSE);
        connection.acks.awaited = Some((since, due));
        self.looks.push(Reverse((due, id.index())));
    }
}

impl Iwarp {
    /// Completes what the peer has acknowledged, sends what waited for that, and says whether there was any.
    #[inline]
    pub(super) fn complete_acknowledged(&mut self, verbs: &mut Verbs, id: ConnectionId) -> bool {
        let Some(Connection { phase: Phase::Open { stream, .. }, socket, acks, .. }) = self.connections.get_mut(id)
        else {
            return false;
        };
        let any = stream.complete_acknowledged(verbs, socket);
        if any {
            acks.awaited = None;
            self.send(verbs, id);
        }
        any
    }

    /// A program that does not poll is spared the alarm if the ACK came at once, as it may within a host.
    #[inline]
    pub(super) fn follow_post(&mut self, verbs: &mut Verbs, id: ConnectionId) {
        if self.acks.thread_sleeps {
            self.complete_acknowledged(verbs, id);
        }
        self.wake_for_acks();
    }

    /// Sends and looks for the ACKs that are due, and says whether a request completed.
    #[inline]
    pub(super) fn exchange_acks(&mut self, verbs: &mut Verbs, caller: Caller) -> bool {
        if self.acks.looks.is_empty() && self.acks.owed.is_empty() {
            return false;
        }
        let (now, is_last_call) = (Instant::now(), caller == Caller::Thread && self.acks.thread_sleeps);
        while let Some((due, id)) = self.acks.owed.pop_front_if(|(due, _)| *due <= now || is_last_call) {
            if let Some(connection) = self.connections.get_mut(id)
                && connection.acks.owed.take_if(|owed| *owed == due).is_some()
            {
                connection.socket.acknowledge();
            }
        }
        let mut worked = false;
        for _ in 0..LOOKS_PER_TURN {
            let Some(&Reverse((due, index))) = self.acks.looks.peek().filter(|look| look.0.0 <= now) else { break };
            self.acks.looks.pop();
            let Some((id, since)) = self.looked_for(due, index) else { continue };
            if self.complete_acknowledged(verbs, id) {
                worked = true;
            } else if self.connections[id].awaits_ack() {
                self.acks.look_again(id, &mut self.connections[id], since, now);
                self.solicit_overdue_ack(verbs, id, now - since);
            } else {
                self.connections[id].acks.awaited = None;
            }
        }
        worked
    }

    /// perftest's server, for one, listens again only once its last SEND has completed, and its client
    /// does not wait 40 ms for that. Within a host a segment is too large to fill.
    #[inline]
    fn solicit_overdue_ack(&mut self, verbs: &mut Verbs, id: ConnectionId, waited: Duration) {
        if let Connection { phase: Phase::Open { stream, .. }, socket, path, acks, .. } = &mut self.connections[id]
            && path.needs_crc
            && stream.has_foreign_peer()
            && !acks.is_solicited
            && waited.checked_sub(OVERDUE).is_some_and(|rest| rest > 2 * socket.least_round_trip())
        {
            acks.is_solicited = true;
            stream.solicit_ack();
            self.send(verbs, id);
        }
    }

    /// The connection of a look that still counts, and since when it has waited.
    #[inline]
    fn looked_for(&self, due: Instant, index: u32) -> Option<(ConnectionId, Instant)> {
        let id = self.connections.id_at(index)?;
        self.connections[id].acks.awaited.filter(|&(_, next)| next == due).map(|(since, _)| (id, since))
    }

    /// Makes sure that [`Self::exchange_acks`] is called when it is next due.
    #[inline]
    pub(super) fn wake_for_acks(&mut self) {
        while let Some(&Reverse((due, index))) = self.acks.looks.peek()
            && self.looked_for(due, index).is_none()
        {
            self.acks.looks.pop();
        }
        let (look, owed) = (self.acks.looks.peek().map(|look| look.0.0), self.acks.owed.front().map(|owed| owed.0));
        if self.acks.thread_sleeps
            && let Some(due) = look.into_iter().chain(owed).min()
        {
            self.connections.reactor().wake_by(due.max(Instant::now() + SHORTEST_SLEEP));
        }
    }
}
