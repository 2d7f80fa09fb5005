//! What a requester does when no answer comes (9.7.6.1.3).
//!
//! The queue pair's `timeout` and `retry_cnt` alone decide when it fails. But sockets lose packets
//! far more often than a fabric does, so a peer that has answered before is probed much sooner,
//! with a packet or two that use up no retry.
//!
//! A card answers for a process that is stopped. So a timeout counts against a peer on this host
//! only once that has shown that it is running.

use std::time::{Duration, Instant};

use nicless_core::{Code, Counter, Fault, Psn, Unheard, ack_timeout};

use super::Requester;
use crate::engine::budget::Budget;
use crate::engine::segment::Connection;
use crate::engine::{Link, Presence, World};
use crate::wire::{Body, Header, Syndrome};

/// A peer in software may wait this long for a processor. Cards have such a floor too.
const SHORTEST_TIMEOUT: Duration = Duration::from_millis(32);
/// A queue pair without a timeout says after this long that it waits.
const SUSPICIOUS: Duration = Duration::from_secs(1);
const MOST_DOUBLINGS: u32 = 9;
/// A probe for a READ costs a whole response, so it waits this many times longer.
const READ_PATIENCE: u32 = 4;
/// A neighbour that answers this long after a timeout was paused, and its socket may have overflowed meanwhile.
const PAUSE: Duration = Duration::from_millis(100);
/// The least and the most time between two looks at a neighbour that has yet to answer.
const LOOKS_AT_NEIGHBOUR: [Duration; 2] = [Duration::from_micros(500), Duration::from_millis(100)];

#[derive(Default)]
pub(super) struct Silence {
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

impl Silence {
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

fn is_local(world: &World<'_, impl Link>, at: &Connection) -> bool {
    at.path.destination.is_loopback() || world.verbs.profile().addresses().any(|ours| ours == at.path.destination)
}

fn slot(at: &Connection) -> u8 {
    (at.peer.get() >> 16) as u8
}

/// Whether the peer is another process on this host, and has run since `moment`.
fn presence(world: &mut World<'_, impl Link>, at: &Connection, moment: Instant) -> Presence {
    let is_local = is_local(world, at);
    let neighbours = world.link.neighbours().filter(|_| is_local);
    neighbours.map_or(Presence::Absent, |neighbours| neighbours.presence(slot(at), moment, world.now))
}

impl Requester {
    #[inline]
    pub(in crate::engine) fn deadline(&self) -> Option<Instant> {
        let first_look = || Some(self.silence.since? + self.patience().min(SHORTEST_TIMEOUT));
        self.resumes.or(self.silence.next_look).or_else(first_look)
    }

    #[inline]
    fn patience(&self) -> Duration {
        self.window.patience() * if self.fetching > 0 { READ_PATIENCE } else { 1 }
    }

    pub(in crate::engine) fn expire(&mut self, world: &mut World<'_, impl Link>, at: &Connection, budget: &mut Budget) {
        let qp = world.verbs.qp(at.id);
        let (None, Some(since), true) = (self.resumes.take(), self.silence.since, qp.state().sends()) else {
            return (self.silence.since, self.silence.next_look) = (None, None);
        };
        let timeout = ack_timeout(qp.attributes().timeout).map(|timeout| since + timeout.max(SHORTEST_TIMEOUT));
        let (retry_count, passed) = (qp.attributes().retry_count, timeout.filter(|&timeout| timeout <= world.now));
        let (is_over, counts) = match passed.map(|passed| (passed, presence(world, at, passed))) {
            None | Some((_, Presence::Unresponsive(_))) => (false, false),
            Some((passed, Presence::Running(answered))) => (true, answered - passed < PAUSE),
            Some((_, Presence::Absent)) => (true, true),
        };
        let is_final = counts && self.silence.timeouts >= retry_count;
        let earlier = timeout.map_or(Duration::ZERO, |timeout| (timeout - since) * self.silence.timeouts.into());
        if self.tid.has_flow() && self.review_flow(world, at, budget, earlier + (world.now - since), is_final) {
            return;
        }
        if is_over {
            return self.time_out(world, at, budget, counts);
        }
        if timeout.is_none() && since + SUSPICIOUS <= world.now {
            let why = self.why_unheard(world, at);
            world.verbs.explain_endless_wait(at.id, "its timeout is 0", &why);
        }
        let written_off = since + budget.grace();
        if written_off <= world.now {
            budget.write_off(std::mem::take(&mut self.spent));
        }
        if let Some(passed) = passed {
            let [least, most] = LOOKS_AT_NEIGHBOUR;
            return self.silence.next_look = Some(world.now + (world.now - passed).clamp(least, most));
        }
        // Flows are few, and the slowest probes are all that a queue pair without a timeout has.
        let is_exempt = self.tid.has_flow() || self.silence.looks >= MOST_DOUBLINGS;
        if self.silence.ever_answered && self.acked < self.next && (is_exempt || budget.allows_probe()) {
            self.probe(world, at);
        }
        self.silence.looks += 1;
        let mut pause = self.patience() * (1 << self.silence.looks.min(MOST_DOUBLINGS));
        if self.tid.has_flow() {
            // Others may be waiting for it.
            pause = pause.min(SHORTEST_TIMEOUT.max(self.patience()));
        }
        let next_probe = world.now + pause;
        let others = [timeout, Some(written_off).filter(|&moment| moment > world.now)];
        self.silence.next_look = Some(others.into_iter().flatten().fold(next_probe, Instant::min));
    }

    /// The newest packet draws an ACK, or the NAK that shows a gap. But a responder NAKs each gap
    /// only once, so if that may have happened, the oldest packet goes first.
    fn probe(&mut self, world: &mut World<'_, impl Link>, at: &Connection) {
        self.window.stop_timing();
        self.silence.probed = true;
        if self.tid.has_flow() {
            return self.probe_flow(world, at);
        }
        let request = self.request_with(self.next - 1);
        let into_part = if request.fetches { (self.next - 1 - request.first) % u64::from(self.read_part) } else { 0 };
        let newest = (self.next - 1 - into_part).max(self.acked);
        let oldest = (self.acked < newest && (self.recovering || self.silence.looks > 0)).then_some(self.acked);
        for packet in oldest.into_iter().chain([newest]) {
            world.verbs.count(Counter::Probes);
            world.verbs.note_retransmit(at.id);
            let request = self.request_with(packet);
            if let Err(fault) = self.send_packet(world, at, &request, packet, true) {
                return world.verbs.fail_send(at.id, request.number, fault);
            }
        }
    }

    fn time_out(&mut self, world: &mut World<'_, impl Link>, at: &Connection, budget: &mut Budget, counts: bool) {
        world.verbs.count(if counts { Counter::Timeouts } else { Counter::WaitsForPausedPeer });
        self.silence.begin_anew();
        self.silence.timeouts = self.silence.timeouts.saturating_add(counts.into());
        let why = self.why_unheard(world, at);
        if world.verbs.gives_up(at.id, self.silence.timeouts, &why) {
            return world.verbs.fail_send(at.id, self.started[0].number, Fault::RetriesExceeded(why));
        }
        if self.tid.has_flow() {
            // Its probes show any loss, so the peer is only slow, and what it sends will still be good.
            return self.silence.begin(world.now);
        }
        self.window.collapse();
        budget.write_off(std::mem::take(&mut self.spent));
        self.go_back(budget);
    }

    /// Whether the peer was a process on this host that has ended. Another may have its slot by now.
    fn has_peer_ended(&self, world: &mut World<'_, impl Link>, at: &Connection) -> bool {
        let is_local = is_local(world, at);
        let neighbours = world.link.neighbours().filter(|_| is_local);
        neighbours.is_some_and(|neighbours| neighbours.has_ended(slot(at), self.silence.first.unwrap_or(world.now)))
    }

    fn why_unheard(&self, world: &mut World<'_, impl Link>, at: &Connection) -> Unheard {
        let (has_ended, is_local) = (self.has_peer_ended(world, at), is_local(world, at));
        let verbs = &*world.verbs;
        let (psn, peer) = (self.psn(self.acked), at.peer);
        let unanswered = format_args!("nothing came back from queue pair {peer} at {}", at.path.destination);
        if verbs.is_cut_off() {
            Unheard::port_down()
        } else if has_ended {
            Unheard::new(
                Code::PeerGone,
                format_args!("the process that had queue pair {peer} has exited or was killed"),
            )
        } else if !verbs.profile().port_active && !is_local {
            Unheard::new(Code::PortDown, "the port is down, since its interface is down or has no carrier")
        } else if !verbs.profile().addresses().any(|ours| ours == at.path.source) {
            Unheard::new(Code::InterfaceChanged, format_args!("the interface has lost our address, {}", at.path.source))
        } else if let Some(seen) = verbs.why_dropped(peer, psn).filter(|_| is_local) {
            seen.clone()
        } else if self.silence.ever_answered {
            Unheard::new(
                Code::NoAnswer,
                format_args!(
                    "{unanswered}. It answered before, so it may have exited or been stopped, its queue pair may have \
                     failed or been destroyed, or the network may be down or drop packets of this size"
                ),
            )
        } else if let Some(expected) = self.silence.peer_expects {
            Unheard::wrong_psn(peer, expected, psn)
        } else {
            Unheard::new(
                Code::NoAnswer,
                format_args!(
                    "{unanswered}. It never answered. Its queue pair may not be in RTR or may be connected to another \
                     one, dest_qp_num or a GID may be wrong, its --interface or --udp-port may differ, or a firewall, \
                     NAT or a smaller link MTU may be in the way; a peer under nicless says which, if packets reach it"
                ),
            )
        }
    }
}
