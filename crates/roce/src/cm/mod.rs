//! InfiniBand's communication manager (IBTA vol. 1, chapter 12), without socket or clock.
//!
//! After any input, and at [`Manager::deadline`], call [`Manager::advance`] and act on what it returns.
//!
//! A dead process has no kernel to say its last words. So once a second each peer process is sent
//! a probe that a live connection ignores. Another process on its host rejects that, and if there
//! is none, ICMP does. Silence proves nothing: the peer may only be stopped.
#![forbid(unsafe_code)]

mod call;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use nicless_core::{CmIndication, CmMessage, CmParams, Counter};
use rustix::io::Errno;

use crate::wire::Path;
use crate::wire::mad::{About, Mad, Message, Request, reason, status};
pub use call::PATIENCE;
use call::{Call, Step, rejection};

const BETWEEN_PROBES: Duration = Duration::from_secs(1);
/// Once a peer has lost one connection, its others are probed in rounds this far apart.
const BETWEEN_SUSPICIONS: Duration = Duration::from_millis(10);
const PROBES_PER_ROUND: usize = 64;
/// Past this many, the oldest of the calls that are closed and released is forgotten.
const MOST_LINGERING: usize = 8192;

#[derive(Debug, PartialEq, Eq)]
pub enum Output<T> {
    Send(Path, Mad),
    Indication(T, CmIndication),
    Count(Counter),
}

/// What the network says of an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Absence {
    /// Its UDP port is closed.
    NoProcess,
    NoRoute(Errno),
}

/// A peer's address, and the top byte of its ids.
type Process = (IpAddr, u8);

/// What tells a request from all others: its sender's address, communication id, transaction and
/// queue pair. The first two would not, since an id comes again while its last call is remembered.
type Origin = (IpAddr, u32, u64, u32);

/// The calls of one process, each owned by a `T`. The tables are trees, which shrink again.
pub struct Manager<T> {
    prefix: u8,
    guid: u64,
    /// Counts our requests, and is the top half of their transactions.
    serial: u32,
    calls: BTreeMap<u32, Call<T>>,
    /// The calls that peers began.
    requests: BTreeMap<Origin, u32>,
    timers: BTreeSet<(Instant, u32)>,
    lingering: BTreeSet<(Instant, u32)>,
    next_probes: Option<Instant>,
    suspects: BTreeSet<Process>,
    outputs: Vec<Output<T>>,
}

/// The top byte of a communication id names its process among those that share a port.
pub fn prefix_of(id: u32) -> u8 {
    (id >> 24) as u8
}

impl<T: Copy> Manager<T> {
    /// Its ids will begin with the byte `prefix`, which is not 0. `serial` is random, so that its
    /// requests differ from those of a process that had the prefix before.
    pub fn new(prefix: u8, guid: u64, serial: u32) -> Self {
        let (calls, requests, timers, lingering, suspects, outputs) = Default::default();
        Self { prefix, guid, serial, calls, requests, timers, lingering, next_probes: None, suspects, outputs }
    }

    /// Whether it remembers no call at all.
    pub fn is_empty(&self) -> bool {
        self.calls.is_empty() && self.requests.is_empty() && self.timers.is_empty() && self.lingering.is_empty()
    }

    /// An id for [`Self::request`] or [`Self::admit`]. It is random, so that no stranger ends the call.
    pub fn free_id(&self, mut random: impl FnMut() -> u32) -> u32 {
        loop {
            let id = u32::from(self.prefix) << 24 | random() >> 8;
            if !self.calls.contains_key(&id) {
                return id;
            }
        }
    }

    pub fn request(&mut self, now: Instant, id: u32, owner: T, path: Path, request: Request) {
        let step = &mut Step { now, guid: self.guid, outputs: &mut self.outputs };
        self.serial = self.serial.wrapping_add(1);
        self.calls.insert(id, Call::active(step, owner, path, id, self.serial, request));
        self.step(now, id, |_, _| ());
    }

    /// Begins a call for a request that [`Self::handle`] did not know. `back` leads to its sender.
    pub fn admit(&mut self, now: Instant, id: u32, owner: T, back: Path, mad: &Mad) {
        let Message::Request(request) = &mad.message else { return };
        let step = &mut Step { now, guid: self.guid, outputs: &mut self.outputs };
        self.calls.insert(id, Call::passive(step, owner, back, id, mad, request));
        self.requests.insert((back.destination, mad.sender, mad.transaction, request.params.qp.get()), id);
        self.step(now, id, |_, _| ());
    }

    /// Answers a message that belongs to no call on this host; a request with `reason`.
    pub fn refuse(&mut self, back: Path, mad: &Mad, reason: u16) {
        let unknown = |about| rejection(about, reason::UNKNOWN_CONNECTION, Vec::new());
        let message = match &mad.message {
            Message::Request(request) if request.terms.is_some() => rejection(About::Request, reason, Vec::new()),
            Message::Request(request) => {
                let status = if reason == reason::NO_LISTENER { status::NO_LISTENER } else { status::REJECTED };
                Message::LookedUp { status, service: request.service, params: CmParams::default() }
            }
            Message::Reply { .. } => unknown(About::Reply),
            Message::Ready | Message::Wait { .. } => unknown(About::Other),
            Message::Disconnect { .. } => Message::Disconnected,
            Message::Reject { .. } | Message::Disconnected | Message::LookedUp { .. } => {
                return self.outputs.push(Output::Count(Counter::DroppedStaleCmMessage));
            }
        };
        let answer = Mad { transaction: mad.transaction, sender: mad.receiver, receiver: mad.sender, message };
        self.outputs.push(Output::Send(back, answer));
    }

    /// Takes a message from `source`, and returns false if it is for none of our calls.
    pub fn handle(&mut self, now: Instant, source: IpAddr, mad: &Mad) -> bool {
        let origin = |qp| (source, mad.sender, mad.transaction, qp);
        let id = match (mad.receiver, &mad.message) {
            (0, Message::Request(request)) => self.requests.get(&origin(request.params.qp.get())).copied(),
            (0, Message::Reject { .. }) => self.requests.range(origin(0)..=origin(u32::MAX)).next().map(|(_, &id)| id),
            (id, _) => Some(id),
        };
        let fits = |call: &Call<T>| call.path.destination == source && call.is_from_peer(mad);
        let Some(id) = id.filter(|id| self.calls.get(id).is_some_and(fits)) else { return false };
        if matches!(mad.message, Message::Reject { reason: reason::UNKNOWN_CONNECTION, .. }) {
            self.suspects.insert((source, prefix_of(mad.sender)));
            self.next_probes = self.next_probes.map(|due| due.min(now + BETWEEN_SUSPICIONS));
        }
        self.step(now, id, |call, step| call.hear(step, mad));
        true
    }

    /// What the call `id` last sent could not be delivered. As ICMP is rationed, that counts for
    /// every call to the same address that has heard nothing since.
    pub fn handle_absence(&mut self, now: Instant, id: u32, absence: Absence) {
        let Some(call) = self.calls.get(&id).filter(|call| !call.is_closed()) else { return };
        let (address, sent) = (call.path.destination, call.last_sent);
        let concerned = self.ids_where(|call| call.path.destination == address && call.last_heard <= sent);
        concerned.into_iter().for_each(|id| self.step(now, id, |call, step| call.miss(step, absence)));
    }

    /// Anything but a request. What does not fit the call's state is ignored.
    pub fn send_cm(&mut self, now: Instant, id: u32, message: CmMessage) {
        self.step(now, id, |call, step| call.send_cm(step, message));
    }

    /// The owner hears no more. What it said last is still repeated.
    pub fn release(&mut self, now: Instant, id: u32) {
        self.step(now, id, |call, step| {
            call.owner = None;
            call.send_cm(step, CmMessage::Reject(Vec::new()));
        });
    }

    /// Ends every call, as the process is about to.
    pub fn hang_up(&mut self, now: Instant) {
        self.ids_where(|call| !call.is_closed())
            .into_iter()
            .for_each(|id| self.send_cm(now, id, CmMessage::Reject(Vec::new())));
    }

    /// Whether [`Self::advance`] has anything to do.
    #[inline]
    pub fn is_due(&self, now: Instant) -> bool {
        self.has_outputs() || self.deadline().is_some_and(|deadline| deadline <= now)
    }

    #[inline]
    pub fn has_outputs(&self) -> bool {
        !self.outputs.is_empty()
    }

    /// What [`Self::advance`] would return, without running any timer.
    pub fn take_outputs(&mut self) -> Vec<Output<T>> {
        std::mem::take(&mut self.outputs)
    }

    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        self.timers.first().map(|&(due, _)| due).into_iter().chain(self.next_probes).min()
    }

    /// The calls whose answer is late: the id of each, its owner, and its peer's address and id (0 if unknown).
    pub fn overdue(&self, now: Instant) -> Vec<(u32, Option<T>, IpAddr, u32)> {
        let due = self.timers.range(..=(now, u32::MAX)).filter_map(|(_, id)| self.calls.get_key_value(id));
        let late = due.filter(|(_, call)| call.awaits_answer());
        late.map(|(&id, call)| (id, call.owner, call.path.destination, call.peer)).collect()
    }

    /// The call does not give up before `until`.
    pub fn wait_until(&mut self, id: u32, until: Instant) {
        if let Some(call) = self.calls.get_mut(&id) {
            call.give_up = call.give_up.max(until);
        }
    }

    /// Runs the timers that are due. `is_in_use` says whether data has come on an owner's
    /// connection, which stands in for a lost RTU.
    pub fn advance(&mut self, now: Instant, is_in_use: impl Fn(T) -> bool) -> Vec<Output<T>> {
        while let Some(&(_, id)) = self.timers.first().filter(|(due, _)| *due <= now) {
            self.step(now, id, |call, step| {
                if call.owner.is_some_and(&is_in_use) {
                    call.establish(step);
                }
                call.expire(step);
            });
        }
        if self.next_probes.take_if(|due| *due <= now).is_some() {
            self.probe(now);
        }
        self.take_outputs()
    }

    /// Probes the call of each peer process that has been quiet longest, and all those of a suspect.
    fn probe(&mut self, now: Instant) {
        let suspects = std::mem::take(&mut self.suspects);
        let mut quietest = BTreeMap::new();
        for (&id, call) in self.calls.iter().filter(|(_, call)| call.needs_probes()) {
            let process = (call.path.destination, prefix_of(call.peer));
            let entry = quietest.entry((process, suspects.contains(&process).then_some(id)));
            let so_far = entry.or_insert((call.last_sent, id));
            *so_far = (call.last_sent, id).min(*so_far);
        }
        let mut chosen: Vec<_> = quietest.into_values().collect();
        chosen.sort_unstable();
        chosen.into_iter().take(PROBES_PER_ROUND).for_each(|(_, id)| self.step(now, id, Call::probe));
    }

    fn ids_where(&self, wanted: impl Fn(&Call<T>) -> bool) -> Vec<u32> {
        self.calls.iter().filter(|(_, call)| wanted(call)).map(|(&id, _)| id).collect()
    }

    /// Lets a call act, and brings the tables up to date.
    fn step(&mut self, now: Instant, id: u32, act: impl FnOnce(&mut Call<T>, &mut Step<'_, T>)) {
        let Some(call) = self.calls.get_mut(&id) else { return };
        call.timer.inspect(|&due| _ = self.timers.remove(&(due, id)));
        act(call, &mut Step { now, guid: self.guid, outputs: &mut self.outputs });
        if call.needs_probes() {
            self.next_probes.get_or_insert(now + BETWEEN_PROBES);
        }
        self.timers.extend(call.timer.map(|due| (due, id)));
        if call.is_closed() && call.owner.is_none() {
            self.lingering.insert((*call.lingers_since.get_or_insert(now), id));
            if call.timer.is_none() {
                self.forget(id);
            } else if let Some(&(_, oldest)) = self.lingering.first().filter(|_| self.lingering.len() > MOST_LINGERING)
            {
                self.forget(oldest);
            }
        }
    }

    fn forget(&mut self, id: u32) {
        let Some(call) = self.calls.remove(&id) else { return };
        call.timer.inspect(|&due| _ = self.timers.remove(&(due, id)));
        call.lingers_since.inspect(|&since| _ = self.lingering.remove(&(since, id)));
        if call.is_passive {
            self.requests.remove(&(call.path.destination, call.peer, call.transaction, call.peer_qp.get()));
        }
    }
}
