//! TCP's ACKs, which complete SENDs and WRITEs: checking for the peer's, and hurrying our own.
//!
//! No descriptor becomes ready when an ACK arrives, so the socket is asked, ever less often. And Linux
//! delays an ACK by 40 ms in the hope of an answer to carry it, which a sender cannot wait for.

use std::time::{Duration, Instant};

use nicless_core::{Caller, Timers, Verbs};

use crate::transport::connections::{Connection, Phase};
use crate::transport::{ConnectionId, Iwarp, Network, Poller, Socket};

/// How long the program has to send an answer that carries our ACK.
const ACK_DELAY: Duration = Duration::from_micros(10);
/// The pause between checks is this fraction of the wait so far, which bounds how late a completion is.
const PAUSE_DIVISOR: u32 = 4;
const LONGEST_PAUSE: Duration = Duration::from_millis(50);
/// Waking the progress thread costs about this much.
const SHORTEST_SLEEP: Duration = Duration::from_micros(25);
/// Another adapter's ACK that takes this much longer than two round trips is being delayed, as siw's are.
const OVERDUE: Duration = Duration::from_micros(100);
const CHECKS_PER_TURN: usize = 64;

/// The timers of open connections.
pub(super) struct Acks<K> {
    /// When to check for the peer's ACK.
    checks: Timers<K>,
    /// When to send ours.
    delayed: Timers<K>,
}

impl<S> Connection<S> {
    #[inline]
    fn awaits_ack(&self) -> bool {
        matches!(&self.phase, Phase::Open { stream, .. } if stream.awaits_ack())
    }
}

impl<K: Copy + Ord> Acks<K> {
    pub(super) fn new() -> Self {
        Self { checks: Timers::default(), delayed: Timers::default() }
    }

    #[inline]
    pub(super) fn follow_receive(&mut self, verbs: &Verbs, id: K, connection: &mut Connection<impl Socket>) {
        if !connection.awaits_ack() && connection.acks.awaited_since.take().is_some() {
            self.checks.set(id, None);
        }
        if connection.socket.owes_ack() && !std::mem::replace(&mut connection.acks.is_delayed, true) {
            self.delayed.set(id, Some(verbs.now() + ACK_DELAY));
        }
    }

    #[inline]
    pub(super) fn follow_send(&mut self, verbs: &Verbs, id: K, connection: &mut Connection<impl Socket>) {
        if !connection.socket.owes_ack() && std::mem::take(&mut connection.acks.is_delayed) {
            self.delayed.set(id, None);
        }
        if connection.acks.awaited_since.is_none() && connection.awaits_ack() {
            let now = verbs.now();
            (connection.acks.awaited_since, connection.acks.is_solicited) = (Some(now), false);
            self.check_again(id, now, Duration::ZERO);
        }
    }

    #[inline]
    fn check_again(&mut self, id: K, now: Instant, waited: Duration) {
        self.checks.set(id, Some(now + (waited / PAUSE_DIVISOR).clamp(Duration::from_nanos(1), LONGEST_PAUSE)));
    }

    /// The stream has closed. An ACK that we still owe goes out as planned.
    pub(super) fn forget(&mut self, id: K) {
        self.checks.set(id, None);
    }

    #[inline]
    fn next(&self) -> Option<Instant> {
        self.checks.next().into_iter().chain(self.delayed.next()).min()
    }
}

impl<N: Network> Iwarp<N> {
    /// Completes what the peer has acknowledged, sends what waited for that, and says whether there was any.
    #[inline]
    pub(super) fn complete_acknowledged(&mut self, verbs: &mut Verbs, id: ConnectionId<N>) -> bool {
        let Some(Connection { phase: Phase::Open { stream, .. }, socket, acks, .. }) = self.connections.get_mut(id)
        else {
            return false;
        };
        let any = stream.complete_acknowledged(verbs, socket);
        if any {
            acks.awaited_since = None;
            self.streams.acks.checks.set(id, None);
            self.send(verbs, id);
        }
        any
    }

    /// A program that does not poll is spared the alarm if the ACK came at once, as it may within a host.
    #[inline]
    pub(super) fn follow_post(&mut self, verbs: &mut Verbs, id: ConnectionId<N>) {
        if self.streams.thread_sleeps {
            self.complete_acknowledged(verbs, id);
        }
        self.wake_for_acks(verbs);
    }

    /// Sends and checks for the ACKs that are due, and says whether a request completed.
    #[inline]
    pub(in crate::transport) fn exchange_acks(&mut self, verbs: &mut Verbs, caller: Caller) -> bool {
        if self.streams.acks.next().is_none() {
            return false;
        }
        // Before the thread sleeps, all delayed ACKs go.
        let (now, is_last_call) = (verbs.now(), caller == Caller::Thread && self.streams.thread_sleeps);
        while let Some(id) = self.streams.acks.delayed.pop_due(if is_last_call { now + ACK_DELAY } else { now }) {
            if let Some(connection) = self.connections.get_mut(id) {
                connection.acks.is_delayed = false;
                connection.socket.acknowledge();
            }
        }
        let mut worked = false;
        for _ in 0..CHECKS_PER_TURN {
            let Some(id) = self.streams.acks.checks.pop_due(now) else { break };
            if self.complete_acknowledged(verbs, id) {
                worked = true;
            } else if let Some(since) = self.connections[id].acks.awaited_since
                && self.connections[id].awaits_ack()
            {
                self.streams.acks.check_again(id, now, now - since);
                self.solicit_overdue_ack(verbs, id, now - since);
            } else {
                self.connections[id].acks.awaited_since = None;
            }
        }
        worked
    }

    /// perftest's server, for one, listens again only once its last SEND has completed, and its client
    /// does not wait 40 ms for that. Within a host a segment is too large to fill.
    #[inline]
    fn solicit_overdue_ack(&mut self, verbs: &mut Verbs, id: ConnectionId<N>, waited: Duration) {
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

    /// Makes sure that [`Self::exchange_acks`] is called when it is next due.
    #[inline]
    pub(in crate::transport) fn wake_for_acks(&self, verbs: &Verbs) {
        if self.streams.thread_sleeps
            && let Some(due) = self.streams.acks.next()
        {
            self.connections.poller.wake_by(due.max(verbs.now() + SHORTEST_SLEEP));
        }
    }
}
