//! Sharing one UDP port among processes, with no daemon and no lock.
//!
//! Each process claims a *slot* by binding an abstract Unix name, and begins its queue pair
//! numbers with it. Each has its own socket in the kernel's `SO_REUSEPORT` group, where a BPF
//! program maps a packet's slot to the *index* of a socket. When a socket closes, the kernel moves
//! the last one into its place. So the members stay connected to see each other go, find their own
//! index by probing, publish it, and any of them rewrites the program. A packet that reaches
//! the wrong member meanwhile is forwarded. No step waits for an answer, so a stopped member holds
//! up nobody, and what was queued for a dead one dies with its socket.
//!
//! Each worker of a device is a member of its own, so "process" here also means such a worker.

mod member;
mod members;
mod names;
mod steering;
mod version;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nicless_core::{Counter, Refusal, Verbs};
use nicless_host::wait::reactor::Reactor;
use nicless_host::{log, random};
use zerocopy::IntoBytes;

use super::rx::Rx;
use super::tx::Tx;
use super::{LocalPort, sys};
use crate::cm::Forwarder;
use crate::engine::Neighbours;
use crate::port::SLOTS;
use crate::wire::{DESTINATION_OFFSET, Envelope, LONGEST_PACKET};
use members::{Changes, Members};
use names::Names;
use steering::Probe;
pub(super) use steering::Service;
pub(super) use version::OtherVersion;

/// After a change the index is checked at once, and again after each of these: a dying process
/// closes its sockets one by one, and a probe can be lost.
const RECHECKS: [Duration; 3] = [Duration::from_millis(2), Duration::from_millis(20), Duration::from_millis(400)];
/// A member that moves rewrites the program itself. The others do so this much later, in case it
/// was stopped before it did, or knew too little.
const SECOND_OPINION: Duration = Duration::from_millis(20);
/// Sockets that may be in the kernel's group before their owners have connected to us.
const UNSEEN: usize = 16;
/// How many batches a newcomer reads in search of its probe, before it leaves that to its progress.
const BATCHES_AT_JOINING: usize = 16;

pub(super) struct Group {
    local: LocalPort,
    members: Members,
    /// Marks the latest probes, and whether one of them has come back.
    round: ([u8; 8], bool),
    /// When the index is next checked, and how often it has been since the change.
    check: Option<(Instant, usize)>,
    /// When the program is next rewritten, apart from the checks.
    rewrite: Option<Instant>,
    /// When the processes that could not be met are tried again.
    retry: Option<Instant>,
}

impl Group {
    /// Claims a slot and opens the port. Once this returns, packets for the slot arrive.
    #[inline(never)]
    pub(super) fn join(
        local: &LocalPort,
        other_version: Option<OtherVersion>,
        reactor: &Arc<Reactor>,
        tx: &mut Tx,
    ) -> Result<(Rx, Box<Self>), Refusal> {
        let names = Names::new(local.index, local.port);
        other_version.map_or(Ok(()), |other| other.check(&names, local.port))?;
        // The name comes first, so that whoever has a socket in the group can be found.
        let claim = names.claim_slot(local.port)?;
        let members = Members::new(names, local.port, claim, Arc::clone(reactor));
        let (round, check) = (([0; 8], true), Some((Instant::now(), 0)));
        let mut group = Box::new(Self { local: local.clone(), members, round, check, rewrite: None, retry: None });
        let mut rx = Rx::open(local)?;
        let _ = steering::refuse_foreign_probes(&rx, group.slot());
        let failed = |error| Refusal::system(format_args!("share UDP port {}", local.port), error);
        group.members.meet_all().map_err(failed)?;
        group.repair(&rx, tx, Instant::now());
        // A probe has normally arrived by the time that it has been sent.
        for _ in 0..BATCHES_AT_JOINING {
            if group.members.ours().index.is_some() || !rx.fill() {
                break;
            }
            rx.for_each_packet(|envelope, packet| _ = group.sort(&envelope, packet));
        }
        group.catch_up(&mut |_, _| ());
        group.repair(&rx, tx, Instant::now());
        Ok((rx, group))
    }

    /// Our socket is about to close. The member that it moves must not depend on our running after that.
    pub(super) fn leave(&mut self) {
        self.members.set_index(None);
    }

    #[inline]
    pub(super) fn slot(&self) -> u8 {
        self.members.ours().slot
    }

    /// Where probes go from now on.
    pub(super) fn set_address(&mut self, address: IpAddr, now: Instant) {
        if std::mem::replace(&mut self.local.address, address) != address {
            self.check = Some((now, 0));
        }
    }

    /// The listeners whose requests are to come straight to us.
    pub(super) fn set_services(&mut self, services: Vec<Service>) {
        if self.members.set_services(services) {
            self.rewrite = Some(Instant::now());
        }
    }

    /// Deals with a datagram unless it is for this process's engine.
    #[inline]
    pub(super) fn sort(&mut self, envelope: &Envelope, packet: &[u8]) -> Sorted {
        match packet.get(DESTINATION_OFFSET) {
            Some(&slot) if slot != self.slot() && SLOTS.contains(&slot) && packet.len() <= LONGEST_PACKET => {
                self.forward(slot, envelope, packet)
            }
            _ => match Probe::parse(packet) {
                Some(probe) => {
                    // Probes go out in rising order, and those past the last socket land anywhere.
                    if probe.round == self.round.0 && !std::mem::replace(&mut self.round.1, true) {
                        self.settle_at(probe.index);
                    }
                    Sorted::Probe
                }
                None => Sorted::Ours,
            },
        }
    }

    /// Hands a packet to the process in `slot`.
    fn forward(&mut self, slot: u8, envelope: &Envelope, packet: &[u8]) -> Sorted {
        if !self.members.has(slot) {
            Sorted::Vacant(slot)
        } else if self.members.forward(slot, envelope, packet) {
            Sorted::Forwarded
        } else {
            Sorted::Overflowed
        }
    }

    /// Serves the descriptor that has `token`, and passes on the packets that were forwarded to us.
    pub(super) fn serve(&mut self, token: u64, deliver: &mut dyn FnMut(Envelope, &[u8])) {
        self.members.serve(token, deliver);
    }

    /// Does so for all descriptors, so that [`Self::repair`] writes no program that is out of date.
    pub(super) fn catch_up(&mut self, deliver: &mut dyn FnMut(Envelope, &[u8])) {
        self.members.catch_up(deliver);
    }

    /// Ends each call of the transport. `has_read_all` says that it has emptied the socket.
    #[inline]
    pub(super) fn follow_up(&mut self, neighbours: &mut Neighbours, now: Instant, has_read_all: bool) {
        self.members.update(neighbours, now);
        if has_read_all {
            self.members.answer_pings();
        }
        if self.members.changes != Changes::default() || self.retry.is_none() && self.members.has_unmet() {
            self.plan(now);
        }
    }

    #[cold]
    fn plan(&mut self, now: Instant) {
        let Changes { has_moved, has_left, casts_doubt } = std::mem::take(&mut self.members.changes);
        // Only a socket that stood past the group's new end has been moved.
        let is_past_end = |index| usize::from(index) >= self.members.table().slots.len();
        if has_left && self.members.ours().index.is_none_or(is_past_end) || casts_doubt && self.check.is_none() {
            self.check = Some((now, 0));
        }
        // Without knowing all members, our program would take their packets from them.
        if (has_moved || has_left) && !self.members.is_blind() {
            let due = if has_left || self.check.is_some() { now } else { now + SECOND_OPINION };
            self.rewrite = Some(self.rewrite.map_or(due, |other| other.min(due)));
        }
        if self.members.has_unmet() {
            self.retry.get_or_insert(now + RECHECKS[2]);
        }
    }

    fn settle_at(&mut self, index: u8) {
        if self.members.set_index(Some(index)) {
            self.rewrite = Some(Instant::now());
        }
    }

    /// When [`Self::repair`] is next due.
    #[inline]
    pub(super) fn deadline(&self) -> Option<Instant> {
        [self.check.map(|(due, _)| due), self.rewrite, self.retry].into_iter().flatten().min()
    }

    /// Rewrites the program and probes, as far as either is due.
    #[cold]
    pub(super) fn repair(&mut self, rx: &Rx, tx: &mut Tx, now: Instant) {
        if self.retry.take_if(|due| *due <= now).is_some() {
            self.members.meet_again();
        }
        self.plan(now);
        self.members.update(&mut tx.neighbours, now);
        let (check, others) = (self.check.take_if(|(due, _)| *due <= now), self.members.count());
        if others == 0 {
            self.settle_at(0);
        }
        if (self.rewrite.take().is_some() || check.is_some())
            && let Err(error) = self.members.table().steer(rx)
        {
            log!(Info, "the kernel does not steer packets ({error}), so processes on one port forward them");
        }
        if let Some((_, done)) = check.filter(|_| others > 0 && !self.local.address.is_unspecified()) {
            // An IPv6 address cannot be used until it has proved to be unique.
            let pause = if self.probe(tx, others).is_ok() { RECHECKS.get(done) } else { RECHECKS.last() };
            self.check = pause.map(|&pause| (now + pause, done + 1));
        }
    }

    fn probe(&mut self, tx: &mut Tx, others: usize) -> rustix::io::Result<()> {
        if self.round.1 {
            self.round = (random::u64().to_ne_bytes(), false);
        }
        let (source, to) =
            (tx.source_at(self.local.address)?, self.local.socket_address(self.local.address, self.local.port));
        for index in 0..(others + UNSEEN).min(SLOTS.len()) {
            sys::send(&source.socket, to, 0, Probe::new(self.slot(), index as u8, self.round.0).as_bytes(), None)?;
        }
        Ok(())
    }
}

impl Forwarder for Group {
    fn forward_mad(&mut self, verbs: &mut Verbs, slot: u8, envelope: &Envelope, packet: &[u8]) -> bool {
        let sorted = self.forward(slot, envelope, packet);
        if sorted == Sorted::Forwarded {
            verbs.count(Counter::ForwardedPackets);
        }
        sorted != Sorted::Vacant(slot)
    }

    fn other_slots(&self) -> Vec<u8> {
        self.members.slots()
    }
}

/// Up to `most` of the slots that are taken on a port, without joining it.
pub(super) fn taken_slots(interface: u32, port: u16, most: usize) -> rustix::io::Result<Vec<u8>> {
    Names::new(interface, port).call(SLOTS).take(most).map(|called| Ok(called?.0)).collect()
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Sorted {
    Ours,
    Probe,
    Forwarded,
    /// Its process has no room for it.
    Overflowed,
    /// No process has this slot.
    Vacant(u8),
}
