//! The requester's end of a link: turning work requests into records.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use nicless_blockq::{Consumer, Producer};
use nicless_core::{Atomic, Fault, Grh, Operation, Psn, Qp, QpId, Remote, SendFlags, Service, Tag, Verbs, Wqe};
use nicless_host::bytes::{Sink, Source};
use zerocopy::{Immutable, IntoBytes};

use super::flow::{Flow, Flows};
use super::pace::Pace;
use crate::Site;
use crate::fabric::{self, Slot, index_of};
use crate::link::Link;
use crate::loans::{LOAN_SLOTS, SMALLEST_LOAN};
use crate::records::{BORROWS_MAPPED, BORROWS_PULLED, COPIED_FRAGMENT, Fetch, LARGEST_FRAGMENT, Request, Target, put};

const MOST_IN_FLIGHT: usize = 1024;
/// Bytes lent or asked for at once: enough to keep the copier busy, and no long wait for others.
const MOST_ON_LOAN: u32 = 8 * LARGEST_FRAGMENT;
/// A block is published at this size, so that the reader can start on it.
const BLOCK: usize = 4096;
/// The longest message that takes the short way.
const SHORT_MESSAGE: u32 = 8 << 10;
/// Requests that a queue pair may send in its turn while others wait.
const TURN: usize = 32;
/// How long datagrams wait for a stopped process before they count as lost.
pub(super) const DATAGRAM_PATIENCE: Duration = Duration::from_millis(250);
/// The GRH's next header: InfiniBand transport.
const NEXT_HEADER: u8 = 0x1b;

/// A fragment that has not been answered yet.
#[derive(Clone, Copy)]
pub(super) struct Sent {
    pub(super) qp: QpId,
    pub(super) number: u64,
    pub(super) epoch: u32,
    pub(super) psn: Psn,
    pub(super) offset: u32,
    pub(super) length: u32,
    pub(super) kind: u8,
    pub(super) reliable: bool,
    pub(super) last: bool,
    /// It holds a loan slot.
    pub(super) on_loan: bool,
}

/// Why a queue pair has stopped sending.
#[derive(PartialEq, Eq)]
pub(super) enum Stop {
    /// It has nothing more, or waits for its own earlier requests.
    Idle,
    Full,
    /// Its next datagram is for another process.
    OtherLink,
}

/// What all of a connected queue pair's requests have in common.
#[inline(always)]
fn addressed(qp: &Qp) -> Request {
    let attributes = qp.attributes();
    Request {
        kind: Request::SEND,
        path: (qp.service() as u8) << 4 | attributes.path_mtu as u8,
        service_level: attributes.address.service_level,
        to: index_of(attributes.peer_qp),
        from: index_of(qp.number()),
        ..Request::default()
    }
}

/// The head of the flow's next fragment of `wqe`.
#[inline(always)]
fn describe(addressed: Request, wqe: &Wqe, flow: &Flow) -> Request {
    let mut request = Request { psn: flow.psn.get(), length: wqe.length, offset: flow.offset, ..addressed };
    request.flags |= if wqe.flags.contains(SendFlags::SOLICITED) { Request::SOLICITED } else { 0 };
    request.flags |= if flow.under_way { 0 } else { Request::FRESH_START };
    match wqe.operation {
        Operation::Send { tag } => request.set_tag(tag),
        Operation::Write { immediate, .. } => {
            request.kind = Request::WRITE;
            request.set_tag(immediate.map_or(Tag::None, Tag::Immediate));
        }
        _ => {}
    }
    request
}

#[inline(always)]
fn target(remote: Remote) -> Target {
    Target { address: remote.address, key: remote.key }
}

#[inline(always)]
fn fill(mut room: Sink<'_>, request: &Request, to: Option<Target>, payload: Source<'_>) {
    put(&mut room, request);
    to.iter().for_each(|to| put(&mut room, to));
    room.copy_from(payload);
}

pub(crate) struct Outbound {
    pub(super) link: Link,
    requests: Producer,
    pub(super) responses: Consumer,
    pub(super) in_flight: VecDeque<Sent>,
    /// The number of the oldest request in flight.
    pub(super) answered: u32,
    /// How much of that request's result has arrived.
    pub(super) result_bytes: u32,
    /// The responder's count, as last seen in a note on the opposite link.
    pub(super) noted: Option<u32>,
    pub(super) waiting: VecDeque<QpId>,
    pub(super) pace: Pace,
    /// The loans that the responder is thought to be able to use.
    pub(super) peer_borrows: u8,
    next_loan_slot: u8,
    pub(super) loans_out: usize,
    pub(super) bytes_on_loan: u32,
    /// When to check that the responder is running, and `answered` as it was before.
    pub(super) datagram_check: Option<(Instant, u32)>,
    /// The responder is not running, so datagrams do not wait for it.
    pub(super) stalled: bool,
    reports_on: Option<u64>,
}

impl Outbound {
    pub(super) fn new(link: Link) -> Self {
        Self {
            link,
            requests: Producer::default(),
            responses: Consumer::default(),
            in_flight: VecDeque::with_capacity(MOST_IN_FLIGHT),
            answered: 0,
            result_bytes: 0,
            noted: None,
            waiting: VecDeque::new(),
            pace: Pace::default(),
            peer_borrows: BORROWS_MAPPED | BORROWS_PULLED,
            next_loan_slot: 0,
            loans_out: 0,
            bytes_on_loan: 0,
            datagram_check: None,
            stalled: false,
            reports_on: None,
        }
    }

    #[inline]
    pub(super) fn is_busy(&self) -> bool {
        !self.in_flight.is_empty()
    }

    /// Trades acknowledgements with the opposite link, whose requests have just been handled. Each
    /// pair is a link's identity and its count: `heard` came in a note, and `ours` goes in our next.
    #[inline]
    pub(crate) fn trade_notes(&mut self, heard: (u64, u32), ours: (u64, u32)) {
        self.pace.spoken_to = true;
        if self.reports_on != Some(ours.0) && (self.reports_on.is_none() || !self.is_busy()) {
            self.reports_on = Some(ours.0);
            self.link.memory.layout().reports_on().store(ours.0, Ordering::Relaxed);
        }
        if self.reports_on == Some(ours.0) {
            self.requests.set_note(ours.1);
        }
        // Blocks that have no news carry 0.
        let newly_handled = heard.1.wrapping_sub(self.answered) as usize;
        if heard.0 == self.link.identity && heard.1 != 0 && (1..=self.in_flight.len()).contains(&newly_handled) {
            self.noted = Some(heard.1);
        }
    }

    /// Takes the first queue pair out of the line for this link.
    pub(super) fn next_in_line(&mut self, flows: &mut Flows) -> Option<QpId> {
        let moves = self.stalled || self.has_room_for_any();
        let qp = self.waiting.pop_front_if(|_| moves)?;
        if let Some(flow) = flows.table.get_mut(qp) {
            flow.in_line = false;
        }
        Some(qp)
    }

    /// The line moves only when whoever is first can send, so small requests cannot starve large;
    /// and can send several, so that one bell serves them all.
    fn has_room_for_any(&mut self) -> bool {
        self.in_flight.len() < MOST_IN_FLIGHT
            && self.loans_out <= LOAN_SLOTS / 2
            && self.bytes_on_loan <= MOST_ON_LOAN / 2
            && self.requests.has_room(self.link.memory.layout().requests(), COPIED_FRAGMENT as usize + 128)
    }

    fn may_lend(&self) -> bool {
        self.loans_out < LOAN_SLOTS && self.bytes_on_loan < MOST_ON_LOAN
    }

    /// Sends a connected queue pair's short SENDs and WRITEs, if nothing is ahead of them.
    /// Returns whether that was all that it had.
    #[inline(always)]
    pub(super) fn send_short(&mut self, verbs: &mut Verbs, id: QpId, flow: &mut Flow) -> bool {
        let qp = verbs.qp(id);
        if !(flow.next == qp.sends().started()
            && flow.offset == 0
            && flow.borrowing == 0
            && flow.under_way
            && self.waiting.is_empty())
        {
            return false;
        }
        let (addressed, mtu, reliable, tail) =
            (addressed(qp), qp.attributes().path_mtu, qp.service() == Service::Rc, qp.sends().tail());
        let layout = self.link.memory.layout();
        let (ring, first) = (layout.requests(), flow.next);
        verbs.start_short_sends(
            id,
            SHORT_MESSAGE,
            #[inline(always)]
            |number, wqe, payload| {
                let request = describe(addressed, wqe, flow);
                let to = if let Operation::Write { to, .. } = wqe.operation { Some(target(to)) } else { None };
                let size = size_of::<Request>() + to.map_or(0, |_| size_of::<Target>()) + payload.len();
                if self.in_flight.len() == MOST_IN_FLIGHT {
                    return false;
                }
                let lone = first + 1 == tail && size <= Producer::LINE_RECORD && {
                    let mut line = [0; Producer::LINE_RECORD];
                    fill(Sink::from(&mut line[..]), &request, to, payload);
                    self.requests.publish_line(ring, &line, size)
                };
                if !lone {
                    let Some(room) = self.requests.reserve(ring, size) else { return false };
                    fill(room, &request, to, payload);
                    self.requests.push(size);
                    if number + 1 == tail || self.requests.unpublished() >= BLOCK {
                        self.requests.publish(ring);
                    }
                }
                let (Flow { epoch, psn, .. }, Request { kind, length, .. }) = (&*flow, request);
                self.in_flight.push_back(Sent {
                    qp: id,
                    number,
                    epoch: *epoch,
                    psn: *psn,
                    offset: 0,
                    length,
                    kind,
                    reliable,
                    last: true,
                    on_loan: false,
                });
                (flow.next, flow.psn) = (number + 1, flow.psn + mtu.packets(length));
                true
            },
        );
        if flow.next != first {
            self.finish_sending();
        }
        flow.next == tail
    }

    #[inline(always)]
    fn finish_sending(&mut self) {
        let rang = self.publish();
        // A note that rode on for ever would look new again when the count wraps.
        self.requests.set_note(0);
        self.pace.sent(self.in_flight.len() == 1 && self.in_flight[0].kind == Request::WRITE, rang);
    }

    /// Sends the flow's current request, and those after it that take this link.
    #[inline]
    pub(super) fn send(&mut self, site: &Site, verbs: &mut Verbs, id: QpId, flow: &mut Flow, its_turn: bool) -> Stop {
        let before = self.in_flight.len();
        let datagrams = verbs.qp(id).service() == Service::Ud;
        let allowance = match (self.waiting.is_empty() || datagrams && self.stalled, its_turn) {
            (true, _) => MOST_IN_FLIGHT,
            (false, true) => MOST_IN_FLIGHT.min(before + TURN),
            (false, false) => 0,
        };
        let stop = loop {
            let outcome = if self.in_flight.len() < allowance {
                self.send_fragment(verbs, id, flow)
            } else {
                Ok(Some(Stop::Full))
            };
            match outcome {
                Ok(None) if datagrams && self.stalled => verbs.finish_send(id, flow.next - 1),
                Ok(None) => {}
                Ok(Some(Stop::Full)) if datagrams && self.stalled => {
                    verbs.count("dropped_peer_stalled");
                    flow.skip(verbs, id);
                }
                Ok(Some(stop)) => break stop,
                // Its region was deregistered on the way. Earlier requests complete first.
                Err(_) if flow.next != verbs.qp(id).sends().head() => break Stop::Idle,
                Err(fault) => verbs.fail_send(id, flow.next, fault),
            }
            if self.requests.unpublished() >= BLOCK {
                self.publish();
            }
            match flow.current(verbs, id) {
                None => break Stop::Idle,
                Some(number) if datagrams && !self.carries_datagram(verbs.qp(id), number) => break Stop::OtherLink,
                Some(_) => {}
            }
        };
        if self.in_flight.len() > before {
            self.finish_sending();
        }
        if stop == Stop::Full {
            flow.in_line = true;
            self.waiting.push_back(id);
        }
        if datagrams && (before == 0 || self.datagram_check.is_none()) {
            self.check_on_responder_later(site);
        }
        stop
    }

    fn check_on_responder_later(&mut self, site: &Site) {
        let due = Instant::now() + DATAGRAM_PATIENCE;
        self.datagram_check = Some((due, self.answered));
        site.reactor.wake_by(due);
    }

    /// Whether a multicast must wait for this member. If so, its queue pair is put in line here.
    pub(super) fn holds_up_multicast(&mut self, site: &Site, id: QpId) -> bool {
        let holds_up = !self.stalled && !self.has_room_for_any();
        if holds_up {
            self.waiting.push_back(id);
            self.check_on_responder_later(site);
        }
        holds_up
    }

    /// Sends a member its copy of a multicast, whose completion does not wait for it.
    pub(super) fn send_to_member(&mut self, verbs: &mut Verbs, id: QpId, number: u64) -> Result<(), Fault> {
        if self.in_flight.len() == MOST_IN_FLIGHT || self.send_fragment(verbs, id, &mut Flow::apart(number))?.is_some()
        {
            verbs.count("dropped_peer_stalled");
        }
        self.publish();
        Ok(())
    }

    /// Returns whether the responder's bell was rung.
    #[inline]
    fn publish(&mut self) -> bool {
        let layout = self.link.memory.layout();
        self.requests.publish(layout.requests());
        self.link.line.wake_peer(layout)
    }

    fn carries_datagram(&self, qp: &Qp, number: u64) -> bool {
        let datagram = qp.sends().datagram(number);
        Slot::of(datagram.qp) == self.link.peer && fabric::leads_here(&datagram.address)
    }

    /// Writes the next fragment of the flow's current request, or says what stops it.
    #[inline]
    fn send_fragment(&mut self, verbs: &Verbs, id: QpId, flow: &mut Flow) -> Result<Option<Stop>, Fault> {
        let qp = verbs.qp(id);
        let (wqe, attributes) = (qp.sends().wqe(flow.next), qp.attributes());
        // A lent READ is read later than it is served, so nothing that writes may pass it.
        if flow.borrowing > 0 && !matches!(wqe.operation, Operation::Read { .. }) {
            return Ok(Some(Stop::Idle));
        }
        let mut request = describe(addressed(qp), wqe, flow);
        let written = match wqe.operation {
            Operation::Send { .. } if qp.service() == Service::Ud => {
                self.write_datagram(verbs, id, flow.next, &mut request)?
            }
            Operation::Send { .. } => self.write_payload(verbs, id, flow, &mut request, &())?,
            Operation::Write { to, .. } => self.write_payload(verbs, id, flow, &mut request, &target(to))?,
            Operation::Read { from } => self.write_read(flow, &mut request, target(from)),
            Operation::Atomic { at, atomic } => self.write_atomic(&mut request, target(at), atomic),
            Operation::Bind(_) | Operation::Invalidate { .. } => unreachable!("the core ends local requests itself"),
        };
        let Some((length, on_loan)) = written else { return Ok(Some(Stop::Full)) };
        let Flow { next: number, offset, psn, epoch, .. } = *flow;
        let (last, reliable) = (offset + length == wqe.length, qp.service() == Service::Rc);
        self.in_flight.push_back(Sent {
            qp: id,
            number,
            epoch,
            psn,
            offset,
            length,
            kind: request.kind,
            reliable,
            last,
            on_loan,
        });
        flow.under_way = true;
        if on_loan {
            self.next_loan_slot = (self.next_loan_slot + 1) % LOAN_SLOTS as u8;
            self.loans_out += 1;
            self.bytes_on_loan += length;
        }
        if last {
            (flow.next, flow.offset, flow.psn) = (number + 1, 0, psn + attributes.path_mtu.packets(wqe.length));
        } else {
            flow.offset += length;
        }
        Ok(None)
    }

    /// Writes a record of `request`, `more`, and `length` bytes from `fill`, if there is room.
    #[inline]
    fn write<T: IntoBytes + Immutable, E>(
        &mut self,
        request: &Request,
        more: &T,
        length: usize,
        fill: impl FnOnce(&mut Sink<'_>) -> Result<(), E>,
    ) -> Result<bool, E> {
        let size = size_of::<Request>() + size_of::<T>() + length;
        let Some(mut room) = self.requests.reserve(self.link.memory.layout().requests(), size) else {
            return Ok(false);
        };
        put(&mut room, request);
        put(&mut room, more);
        fill(&mut room)?;
        self.requests.push(size);
        Ok(true)
    }

    fn write_fixed<T: IntoBytes + Immutable, U: IntoBytes + Immutable>(
        &mut self,
        request: &Request,
        more: &T,
        last: &U,
    ) -> bool {
        let fill = |room: &mut Sink<'_>| {
            put(room, last);
            Ok::<_, ()>(())
        };
        self.write(request, more, size_of::<U>(), fill) == Ok(true)
    }

    // Each of these returns the fragment's length and whether it holds a loan slot, or `None` if
    // the link is full.

    #[inline]
    fn write_payload<T: IntoBytes + Immutable>(
        &mut self,
        verbs: &Verbs,
        id: QpId,
        flow: &Flow,
        request: &mut Request,
        target: &T,
    ) -> Result<Option<(u32, bool)>, Fault> {
        let left = request.length - flow.offset;
        if left >= SMALLEST_LOAN
            && flow.next >= flow.copy_before
            && let Some(piece) =
                verbs.contiguous_payload(id, flow.next, flow.offset).map(|piece| piece.part(0, LARGEST_FRAGMENT))
            && piece.source().len() >= SMALLEST_LOAN as usize
        {
            if !self.may_lend() {
                return Ok(None);
            }
            if let Some(loan) =
                self.link.line.lend(self.link.memory.layout(), self.next_loan_slot, id, piece, self.peer_borrows)
            {
                request.flags |= Request::LENT;
                return Ok(self.write_fixed(request, target, &loan).then_some((loan.length, true)));
            }
        }
        let length = left.min(COPIED_FRAGMENT);
        let fill =
            |room: &mut Sink<'_>| verbs.gather(id, flow.next, flow.offset, length, |part| *room = room.copy_from(part));
        Ok(self.write(request, target, length as usize, fill)?.then_some((length, false)))
    }

    fn write_datagram(
        &mut self,
        verbs: &Verbs,
        id: QpId,
        number: u64,
        request: &mut Request,
    ) -> Result<Option<(u32, bool)>, Fault> {
        /// The transport headers and the ICRC, which the GRH's payload length counts.
        const OVERHEAD: u32 = 24;
        let datagram = verbs.qp(id).sends().datagram(number);
        let length = request.length;
        let counted = OVERHEAD + length.next_multiple_of(4) + if request.tag() == Tag::None { 0 } else { 4 };
        let grh = datagram.address.route.map(|route| route.header(fabric::GID, counted as u16, NEXT_HEADER));
        (request.kind, request.to, request.service_level) =
            (Request::DATAGRAM, index_of(datagram.qp), datagram.address.service_level);
        request.flags |= grh.map_or(0, |_| Request::HAS_GRH);
        let fill = |room: &mut Sink<'_>| {
            grh.iter().for_each(|grh| put(room, grh));
            verbs.gather(id, number, 0, length, |part| *room = room.copy_from(part))
        };
        let size = grh.map_or(0, |_| size_of::<Grh>()) + length as usize;
        Ok(self.write(request, &datagram.qkey, size, fill)?.then_some((length, false)))
    }

    fn write_read(&mut self, flow: &mut Flow, request: &mut Request, source: Target) -> Option<(u32, bool)> {
        let length = (request.length - flow.offset).min(LARGEST_FRAGMENT);
        let (large, repeated) = (length >= SMALLEST_LOAN, flow.next < flow.copy_before);
        request.kind = Request::READ;
        request.flags |= if repeated { Request::REPEATED } else { 0 };
        let borrows = if large && !repeated { self.link.line.loans.borrows() } else { 0 };
        let fetch = Fetch { length, borrows, slot: self.next_loan_slot, unused: 0 };
        let written = (!large || self.may_lend()) && self.write_fixed(request, &source, &fetch);
        flow.borrowing += u32::from(written && large);
        written.then_some((length, large))
    }

    fn write_atomic(&mut self, request: &mut Request, at: Target, atomic: Atomic) -> Option<(u32, bool)> {
        let operands;
        (request.kind, operands) = match atomic {
            Atomic::FetchAdd { add } => (Request::FETCH_ADD, [add, 0]),
            Atomic::CompareSwap { compare, swap } => (Request::COMPARE_SWAP, [compare, swap]),
        };
        self.write_fixed(request, &at, &operands).then_some((8, false))
    }
}
