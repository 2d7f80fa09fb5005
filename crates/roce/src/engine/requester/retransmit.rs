//! What a requester does when no answer comes (9.7.6.1.3).
//!
//! The queue pair's `timeout` and `retry_cnt` alone decide when it fails. But sockets lose packets
//! far more often than a fabric does, so a peer that has answered before is probed much sooner,
//! with a packet or two that use up no retry.
//!
//! A card answers for a process that is stopped. So a timeout counts against a peer on this host
//! only once that has shown that it is running.

use std::time::{Duration, Instant};

use nicless_core::{Code, Counter, Fault, Psn, TimeoutCause, ack_timeout};

use super::Requester;
use crate::engine::budget::Budget;
use crate::engine::segment::Connection;
use crate::engine::{Context, PacketIo, Presence};
use crate::wire::{Body, Header, Syndrome};

/// A peer in software may wait this long for a processor. Cards have such a floor too.
const SHORTEST_TIMEOUT: Duration = Duration::from_millis(32);
/// A queue pair without a timeout says after this long that it waits.
const SUSPICIOUS: Duration = Duration::from_secs(1);
const MOST_DOUBLINGS: u32 = 9;
/// A probe for a READ costs a whole response, so it waits this many times longer.
const READ_PROBE_FACTOR: u32 = 4;
/// A neighbour that answers this long after a timeout was paused, and its socket may have overflowed meanwhile.
const PAUSE: Duration = Duration::from_millis(100);
/// The least and the most time between two looks at a neighbour that has yet to answer.
const LOOKS_AT_NEIGHBOUR: [Duration; 2] = [Duration::from_micros(500), Duration::from_millis(100)];

#[derive(Default)]
pub(super) struct RetransmitTimer {
    /// When the queue pair first sent.
    first: Option<Instant>,
    /// When the packets in flight were sent, or last made progress.
    since: Option<Instant>,
    /// When the timer next looks, once it has looked at all.
    next_look: Option<Instant>,
    looks: u32,
    probed: bool,
    timeouts: u8,
    ever_answered: bool,
    /// The PSN that the peer seems to expect, if it has answered out of range.
    peer_expects: Option<Psn>,
}

impl RetransmitTimer {
    #[inline]
    pub(super) fn begin(&mut self, now: Instant) {
        self.since.get_or_insert(now);
        self.first.get_or_insert(now);
    }

    #[inline]
    pub(super) fn end(&mut self) {
        *self = Self { ever_answered: true, first: self.first, ..Self::default() };
    }

    /// The packets in flight are given up, and those that follow get their full time.
    pub(super) fn begin_anew(&mut self) {
        (self.since, self.next_look, self.looks) = (None, None, 0);
    }

    pub(super) fn take_probe(&mut self) -> bool {
        std::mem::take(&mut self.probed)
    }

    pub(super) fn heard_stray(&mut self, header: &Header) {
        if let Body::Acknowledge(aeth) = header.body {
            self.peer_expects = Some(header.psn + u32::from(matches!(aeth.syndrome, Syndrome::Ack { .. })));
        }
    }
}

fn is_local(cx: &Context<'_, impl PacketIo>, at: &Connection) -> bool {
    at.path.destination.is_loopback() || cx.verbs.profile().addresses().any(|ours| ours == at.path.destination)
}

fn slot(at: &Connection) -> u8 {
    (at.peer.get() >> 16) as u8
}

/// Whether the peer is another process on this host, and has run since `moment`.
fn presence(cx: &mut Context<'_, impl PacketIo>, at: &Connection, moment: Instant) -> Presence {
    let is_local = is_local(cx, at);
    let neighbours = cx.io.neighbours().filter(|_| is_local);
    neighbours.map_or(Presence::Absent, |neighbours| neighbours.presence(slot(at), moment, cx.now))
}

impl Requester {
    #[inline]
    pub(in crate::engine) fn deadline(&self) -> Option<Instant> {
        let first_look = || Some(self.timer.since? + self.probe_delay().min(SHORTEST_TIMEOUT));
        self.resumes.or(self.timer.next_look).or_else(first_look)
    }

    #[inline]
    fn probe_delay(&self) -> Duration {
        self.window.probe_delay() * if self.fetching > 0 { READ_PROBE_FACTOR } else { 1 }
    }

    pub(in crate::engine) fn expire(
        &mut self,
        cx: &mut Context<'_, impl PacketIo>,
        at: &Connection,
        budget: &mut Budget,
    ) {
        let qp = cx.verbs.qp(at.id);
        let (None, Some(since), true) = (self.resumes.take(), self.timer.since, qp.state().sends()) else {
            return (self.timer.since, self.timer.next_look) = (None, None);
        };
        let timeout = ack_timeout(qp.attributes().timeout).map(|timeout| since + timeout.max(SHORTEST_TIMEOUT));
        let (retry_count, passed) = (qp.attributes().retry_count, timeout.filter(|&timeout| timeout <= cx.now));
        let (is_over, counts) = match passed.map(|passed| (passed, presence(cx, at, passed))) {
            None | Some((_, Presence::Unresponsive(_))) => (false, false),
            Some((passed, Presence::Running(answered))) => (true, answered - passed < PAUSE),
            Some((_, Presence::Absent)) => (true, true),
        };
        let is_final = counts && self.timer.timeouts >= retry_count;
        let earlier = timeout.map_or(Duration::ZERO, |timeout| (timeout - since) * self.timer.timeouts.into());
        if self.tid.has_flow() && self.review_flow(cx, at, budget, earlier + (cx.now - since), is_final) {
            return;
        }
        if is_over {
            return self.time_out(cx, at, budget, counts);
        }
        if timeout.is_none() && since + SUSPICIOUS <= cx.now {
            let why = self.why_unheard(cx, at);
            cx.verbs.explain_endless_wait(at.id, "its timeout is 0", &why);
        }
        let written_off = since + budget.grace();
        if written_off <= cx.now {
            budget.write_off(std::mem::take(&mut self.spent));
        }
        if let Some(passed) = passed {
            let [least, most] = LOOKS_AT_NEIGHBOUR;
            return self.timer.next_look = Some(cx.now + (cx.now - passed).clamp(least, most));
        }
        // Flows are few, and the slowest probes are all that a queue pair without a timeout has.
        let is_exempt = self.tid.has_flow() || self.timer.looks >= MOST_DOUBLINGS;
        if self.timer.ever_answered && self.acked < self.next && (is_exempt || budget.allows_probe()) {
            self.probe(cx, at);
        }
        self.timer.looks += 1;
        let mut pause = self.probe_delay() * (1 << self.timer.looks.min(MOST_DOUBLINGS));
        if self.tid.has_flow() {
            // Others may be waiting for it.
            pause = pause.min(SHORTEST_TIMEOUT.max(self.probe_delay()));
        }
        let next_probe = cx.now + pause;
        let others = [timeout, Some(written_off).filter(|&moment| moment > cx.now)];
        self.timer.next_look = Some(others.into_iter().flatten().fold(next_probe, Instant::min));
    }

    /// The newest packet draws an ACK, or the NAK that shows a gap. But a responder NAKs each gap
    /// only once, so if that may have happened, the oldest packet goes first.
    fn probe(&mut self, cx: &mut Context<'_, impl PacketIo>, at: &Connection) {
        self.window.stop_timing();
        self.timer.probed = true;
        if self.tid.has_flow() {
            return self.probe_flow(cx, at);
        }
        let request = self.request_with(self.next - 1);
        let into_part = if request.fetches { (self.next - 1 - request.first) % u64::from(self.read_part) } else { 0 };
        let newest = (self.next - 1 - into_part).max(self.acked);
        let oldest = (self.acked < newest && (self.recovering || self.timer.looks > 0)).then_some(self.acked);
        for packet in oldest.into_iter().chain([newest]) {
            cx.verbs.count(Counter::Probes);
            cx.verbs.note_retransmit(at.id);
            let request = self.request_with(packet);
            if let Err(fault) = self.send_packet(cx, at, &request, packet, true) {
                return cx.verbs.fail_send(at.id, request.number, fault);
            }
        }
    }

    fn time_out(&mut self, cx: &mut Context<'_, impl PacketIo>, at: &Connection, budget: &mut Budget, counts: bool) {
        cx.verbs.count(if counts { Counter::Timeouts } else { Counter::WaitsForPausedPeer });
        self.timer.begin_anew();
        self.timer.timeouts = self.timer.timeouts.saturating_add(counts.into());
        let why = self.why_unheard(cx, at);
        if cx.verbs.gives_up(at.id, self.timer.timeouts, &why) {
            return cx.verbs.fail_send(at.id, self.started[0].number, Fault::RetriesExceeded(why));
        }
        if self.tid.has_flow() {
            // Its probes show any loss, so the peer is only slow, and what it sends will still be good.
            return self.timer.begin(cx.now);
        }
        self.window.collapse();
        budget.write_off(std::mem::take(&mut self.spent));
        self.go_back(budget);
    }

    /// Whether the peer was a process on this host that has ended. Another may have its slot by now.
    fn has_peer_ended(&self, cx: &mut Context<'_, impl PacketIo>, at: &Connection) -> bool {
        let is_local = is_local(cx, at);
        let neighbours = cx.io.neighbours().filter(|_| is_local);
        neighbours.is_some_and(|neighbours| neighbours.has_ended(slot(at), self.timer.first.unwrap_or(cx.now)))
    }

    fn why_unheard(&self, cx: &mut Context<'_, impl PacketIo>, at: &Connection) -> TimeoutCause {
        let (has_ended, is_local) = (self.has_peer_ended(cx, at), is_local(cx, at));
        let verbs = &*cx.verbs;
        let (psn, peer) = (self.psn(self.acked), at.peer);
        let unanswered = format_args!("nothing came back from queue pair {peer} at {}", at.path.destination);
        if verbs.is_cut_off() {
            TimeoutCause::port_down()
        } else if has_ended {
            TimeoutCause::new(
                Code::PeerGone,
                format_args!("the process that had queue pair {peer} has exited or was killed"),
            )
        } else if !verbs.profile().port_active && !is_local {
            TimeoutCause::new(Code::PortDown, "the port is down, since its interface is down or has no carrier")
        } else if !verbs.profile().addresses().any(|ours| ours == at.path.source) {
            TimeoutCause::new(
                Code::InterfaceChanged,
                format_args!("the interface has lost our address, {}", at.path.source),
            )
        } else if let Some(seen) = verbs.why_dropped(peer, psn).filter(|_| is_local) {
            seen.clone()
        } else if self.timer.ever_answered {
            TimeoutCause::new(
                Code::NoAnswer,
                format_args!(
                    "{unanswered}. It answered before, so it may have exited or been stopped, its queue pair may have \
                     failed or been destroyed, or the network may be down or drop packets of this size"
                ),
            )
        } else if let Some(expected) = self.timer.peer_expects {
            TimeoutCause::wrong_psn(peer, expected, psn)
        } else {
            TimeoutCause::new(
                Code::NoAnswer,
                format_args!(
                    "{unanswered}. It never answered. Its queue pair may not be in RTR or may be connected to another \
                     one, dest_qp_num or a GID may be wrong, its --interface or --udp-port may differ, or a firewall, \
                     NAT or a smaller io MTU may be in the way; a peer under nicless says which, if packets reach it"
                ),
            )
        }
    }
}
