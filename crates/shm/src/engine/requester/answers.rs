//! The requester's end of a link: taking in responses and the responder's count.

use std::sync::atomic::{Ordering, fence};

use nicless_core::{Caller, Code, Counter, Fault, Mtu, Psn, Qp, QpState, Qpn, Unheard, Verbs};
use nicless_host::memory::bytes::Source;
use nicless_host::report::log::printable;

use super::flight::Sent;
use super::flow::Flows;
use super::outbound::{DATAGRAM_PATIENCE, Outbound};
use super::pace::{NUDGE_LATE, NUDGE_SOON, Step};
use crate::engine::Port;
use crate::engine::link::LinkControl;
use crate::wire::layout::Layout;
use crate::wire::records::{
    Advertisement, DropReason, LARGEST_FRAGMENT, LONGEST_REASON, Malformed, REJECTIONS, Request, Response, take,
};

/// What became of the oldest request in flight.
enum Outcome {
    /// More of its result is to come.
    Pending,
    Succeeded,
    Failed(Fault),
    NoReceive {
        timer: u8,
    },
    Dropped(Unheard),
    /// A pull failed.
    UseEager,
}

impl Outbound {
    /// Takes in what has come back, and returns whether anything has.
    #[inline]
    pub(super) fn collect(&mut self, port: &Port, verbs: &mut Verbs, flows: &mut Flows, caller: Caller) -> bool {
        let step = match (self.noted, caller) {
            (Some(_), _) => Step::Wait,
            (None, Caller::Thread) => Step::Look,
            (None, Caller::Poller) => self.pace.idle(
                || verbs.now(),
                || match self.in_flight.front() {
                    Some(sent)
                        if sent.last
                            && sent.length <= 4096
                            && !matches!(sent.kind, Request::SEND | Request::DATAGRAM) =>
                    {
                        NUDGE_SOON
                    }
                    _ => NUDGE_LATE,
                },
            ),
        };
        // The count is read first: whatever was answered before it is then in the ring.
        let handled = match step {
            Step::Wait => self.noted.take(),
            Step::Look | Step::LookAndNudge => Some(self.link.memory.layout().handled().load(Ordering::Acquire) as u32),
        };
        let news = handled.is_some_and(|handled| handled != self.answered)
            || self.responses.has_news(self.link.memory.layout().responses());
        let worked = news
            && self.take_answers(port, verbs, flows, handled).unwrap_or_else(|malformed| {
                self.link.control.socket.close_as_corrupt(malformed);
                true
            });
        if worked {
            self.pace.answered();
            self.stalled = false;
        } else if let Step::LookAndNudge = step {
            self.pace.nudged();
            self.link.control.socket.ring_doorbell();
        }
        worked | (caller == Caller::Thread && self.release_datagrams_if_stalled(port, verbs, flows))
    }

    /// The peer is gone, but what it answered before still counts.
    pub(super) fn collect_last_answers(&mut self, port: &Port, verbs: &mut Verbs, flows: &mut Flows) {
        self.noted = None;
        while self.is_busy() {
            let handled = self.link.memory.layout().handled().load(Ordering::Acquire) as u32;
            if !self.take_answers(port, verbs, flows, Some(handled)).unwrap_or(false) {
                return;
            }
        }
    }

    #[inline(never)]
    fn take_answers(
        &mut self,
        port: &Port,
        verbs: &mut Verbs,
        flows: &mut Flows,
        handled: Option<u32>,
    ) -> Result<bool, Malformed> {
        let mut worked = false;
        if self.responses.open(self.link.memory.layout().responses())? {
            if !self.take_responses(port, verbs, flows)? {
                return Ok(true);
            }
            worked = true;
        }
        // A count from before the latest responses lies behind us.
        let newly_handled = handled.map_or(0, |handled| handled.wrapping_sub(self.answered).cast_signed());
        if newly_handled > 0 {
            self.acknowledge(verbs, flows, newly_handled.cast_unsigned())?;
            worked = true;
        }
        Ok(worked)
    }

    /// The oldest `count` requests have succeeded without a response.
    #[inline(always)]
    fn acknowledge(&mut self, verbs: &mut Verbs, flows: &mut Flows, mut count: u32) -> Result<(), Malformed> {
        let needs_no_response = |sent: &Sent| {
            matches!(sent.kind, Request::SEND | Request::WRITE | Request::ATOMIC_WRITE | Request::DATAGRAM)
        };
        while count > 0 {
            let fits = count as usize <= self.in_flight.len() && self.in_flight.front().is_some_and(needs_no_response);
            let Some((sent, retired)) = fits.then(|| self.retire(count)).flatten() else {
                return Err(Malformed("an acknowledgement fits no request"));
            };
            count -= retired;
            // A connected queue pair's request speaks for those before it.
            let speaks_for_it =
                |next: &Sent| next.qp == sent.qp && next.epoch == sent.epoch && sent.kind != Request::DATAGRAM;
            if count == 0 || !self.in_flight.front().is_some_and(speaks_for_it) {
                succeed(verbs, flows, &sent);
            }
        }
        self.tap.iter_mut().for_each(|tap| tap.handled_before(self.answered));
        Ok(())
    }

    /// See [`super::flight::Flight::pop_alike`].
    #[inline(always)]
    fn retire(&mut self, most: u32) -> Option<(Sent, u32)> {
        let (sent, count) = self.in_flight.pop_alike(most)?;
        self.answered = self.answered.wrapping_add(count);
        if sent.rendezvous {
            self.window.give_back(&sent);
        }
        Some((sent, count))
    }

    /// Takes a bounded share of the responses, and returns whether that was all of them.
    #[inline(never)]
    fn take_responses(&mut self, port: &Port, verbs: &mut Verbs, flows: &mut Flows) -> Result<bool, Malformed> {
        let mut budget = i64::from(LARGEST_FRAGMENT / 4);
        let mut more = true;
        while more && budget > 0 {
            let mut record = self.responses.peek(self.link.memory.layout().responses())?;
            let response: Response = take(&mut record)?;
            self.acknowledge(verbs, flows, response.request.wrapping_sub(self.answered))?;
            let sent = *self.in_flight.front().ok_or(Malformed("a response fits no request"))?;

            let layout = self.link.memory.layout();
            let record = self.responses.peek(layout.responses())?;
            let body = record.split_at(size_of::<Response>()).1;
            self.tap.iter_mut().for_each(|tap| tap.response(&response, body));
            let wanted = flows.awaiting(verbs, &sent).is_some();
            let outcome = match response.kind {
                Response::DATA => take_data(verbs, &sent, wanted, &mut self.result_bytes, body)?,
                Response::RENDEZVOUS if wanted => {
                    take_advertisement(verbs, &sent, &mut self.link.control, layout, body)?
                }
                Response::USE_EAGER => {
                    self.peer_pull_methods = response.code as u8;
                    Outcome::UseEager
                }
                _ if wanted => read_refusal(verbs.qp(sent.qp), &sent, &response, body)?,
                _ => Outcome::Succeeded,
            };
            budget -=
                if response.kind == Response::RENDEZVOUS { sent.length.into() } else { 1024.max(record.len() as i64) };
            self.responses.pop(layout.responses(), record);
            more = self.responses.open(layout.responses())?;
            self.conclude(port, verbs, flows, outcome);
        }
        let layout = self.link.memory.layout();
        fence(Ordering::SeqCst);
        if layout.starved().load(Ordering::Relaxed) != 0 {
            self.link.control.wake_peer(layout);
        }
        Ok(!more)
    }

    fn conclude(&mut self, port: &Port, verbs: &mut Verbs, flows: &mut Flows, outcome: Outcome) {
        if matches!(outcome, Outcome::Pending) {
            return;
        }
        self.result_bytes = 0;
        let Some((sent, _)) = self.retire(1) else { return };
        let Some(flow) = flows.awaiting(verbs, &sent) else { return };
        match outcome {
            Outcome::Pending | Outcome::Succeeded => succeed(verbs, flows, &sent),
            Outcome::Failed(fault) => verbs.fail_send(sent.qp, sent.number, fault),
            Outcome::NoReceive { timer } => flows.back_off(port, verbs, &sent, timer),
            Outcome::Dropped(reason) => flows.time_out(port, verbs, &sent, reason),
            Outcome::UseEager => {
                flow.rewind(&sent);
                flow.eager_before = verbs.qp(sent.qp).sends().started();
                flows.resumable.push(sent.qp);
                verbs.count(Counter::LoansFallenThrough);
            }
        }
    }

    /// A datagram's completion waits for the responder, which keeps a fast sender from flooding
    /// it. But a stopped process must not hold up datagrams to the others.
    #[inline(never)]
    fn release_datagrams_if_stalled(&mut self, port: &Port, verbs: &mut Verbs, flows: &mut Flows) -> bool {
        let Some((due, answered_before)) = self.datagram_check else { return false };
        let now = verbs.now();
        if now >= due && answered_before == self.answered {
            (self.stalled, self.datagram_check) = (true, None);
            for sent in self.in_flight.iter().filter(|sent| sent.kind == Request::DATAGRAM) {
                if verbs.find_qp(sent.qp).is_some() {
                    verbs.finish_send(sent.qp, sent.number);
                    flows.resumable.push(sent.qp);
                }
            }
            return true;
        }
        let check = if now >= due { (now + DATAGRAM_PATIENCE, self.answered) } else { (due, answered_before) };
        self.datagram_check = Some(check);
        port.wake_by(check.0);
        false
    }

    /// Ends whatever is left on a closed link.
    pub(super) fn give_up(self, port: &Port, verbs: &mut Verbs, flows: &mut Flows) {
        let reason = self.link.control.socket.close_reason.reason().unwrap_or_default();
        for sent in self.in_flight.iter() {
            if !sent.reliable {
                succeed(verbs, flows, &sent);
            } else if flows.awaiting(verbs, &sent).is_some() {
                flows.fail_later(port, verbs, sent.qp, link_closed(verbs.qp(sent.qp).attributes().peer_qp, reason));
            }
        }
        for qp in self.waiting {
            if let Some(flow) = flows.table.get_mut(qp) {
                flow.in_line = false;
                flows.resumable.push(qp);
            }
        }
    }
}

pub(super) fn link_closed(peer: Qpn, reason: &str) -> Unheard {
    Unheard::new(Code::PeerGone, format_args!("the link to queue pair {peer} is closed: {reason}"))
}

#[inline(always)]
fn succeed(verbs: &mut Verbs, flows: &mut Flows, sent: &Sent) {
    let Some(flow) = flows.awaiting(verbs, sent) else { return };
    flow.succeeded();
    flow.rendezvous_reads -= u32::from(sent.rendezvous && sent.kind == Request::READ);
    if sent.kind == Request::DATAGRAM {
        verbs.finish_send(sent.qp, sent.number);
    } else {
        verbs.finish_sends_before(sent.qp, sent.number + u64::from(sent.last));
    }
    if flow.is_free() && flow.next < verbs.qp(sent.qp).sends().tail() && flows.resumable.last() != Some(&sent.qp) {
        flows.resumable.push(sent.qp);
    }
}

fn take_data(
    verbs: &mut Verbs,
    sent: &Sent,
    wanted: bool,
    arrived: &mut u32,
    data: Source<'_>,
) -> Result<Outcome, Malformed> {
    let fetches = matches!(sent.kind, Request::READ | Request::FETCH_ADD | Request::COMPARE_SWAP);
    if !fetches || data.len() > (sent.length - *arrived) as usize || data.is_empty() && sent.length > 0 {
        return Err(Malformed("a response carries data that was not asked for"));
    }
    let offset = sent.offset + *arrived;
    *arrived += data.len() as u32;
    let placed = if wanted { verbs.place_result(sent.qp, sent.number, offset, data) } else { Ok(()) };
    if let Err(fault) = placed {
        // The rest of the result is still to come, and will find the request gone.
        verbs.fail_send(sent.qp, sent.number, fault);
    }
    Ok(if *arrived < sent.length { Outcome::Pending } else { Outcome::Succeeded })
}

fn take_advertisement(
    verbs: &Verbs,
    sent: &Sent,
    control: &mut LinkControl,
    layout: Layout<'_>,
    mut body: Source<'_>,
) -> Result<Outcome, Malformed> {
    let advertisement: Advertisement = take(&mut body)?;
    if sent.kind != Request::READ || advertisement.length != sent.length {
        return Err(Malformed("a response advertises what was not asked for"));
    }
    let mut puller = control.puller(layout, &advertisement);
    Ok(match verbs.scatter_result(sent.qp, sent.number, sent.offset, sent.length, |sink| puller.fill(sink)) {
        Err(fault) => Outcome::Failed(fault),
        Ok(()) if puller.has_failed() => Outcome::UseEager,
        Ok(()) => Outcome::Succeeded,
    })
}

fn read_refusal(qp: &Qp, sent: &Sent, response: &Response, text: Source<'_>) -> Result<Outcome, Malformed> {
    let unknown = Malformed("a response is of no known kind");
    let code = usize::from(response.code);
    Ok(match response.kind {
        _ if !sent.reliable => return Err(unknown),
        Response::NOT_READY => Outcome::NoReceive { timer: response.code as u8 },
        Response::DROPPED => {
            Outcome::Dropped(explain(qp, sent, *DropReason::ALL.get(code).ok_or(unknown)?, response.detail))
        }
        Response::REJECTED => {
            let reason = printable(&text.split_at(LONGEST_REASON).0.to_vec());
            Outcome::Failed(Fault::Rejected { rejection: *REJECTIONS.get(code).ok_or(unknown)?, reason })
        }
        Response::OTHER_MTU => {
            let responder = Mtu::from_code(response.code.into()).ok_or(unknown)?;
            Outcome::Failed(Fault::BadResponse(
                Fault::MtuMismatch { requester: qp.attributes().path_mtu, responder }.to_string(),
            ))
        }
        _ => return Err(unknown),
    })
}

fn explain(qp: &Qp, sent: &Sent, reason: DropReason, detail: u32) -> Unheard {
    let peer = qp.attributes().peer_qp;
    match reason {
        DropReason::NoSuchQp => Unheard::no_such_qp(peer),
        DropReason::OtherService => Unheard::other_service(peer),
        DropReason::NotReceiving => Unheard::not_receiving(peer, QpState::from_code(detail).unwrap_or_default()),
        DropReason::OtherPeer => Unheard::new(
            Code::WrongQpn,
            format_args!(
                "queue pair {peer} is connected to {}, and not to {}; one end's dest_qp_num is the wrong QP number",
                Qpn::new(detail),
                qp.number()
            ),
        ),
        DropReason::NoWayBack => Unheard::new(
            Code::WrongAddress,
            format_args!("queue pair {peer} has a wrong LID or GID in its address, so its acknowledgements go nowhere"),
        ),
        DropReason::PortDown => Unheard::port_down(),
        DropReason::OutOfSequence => Unheard::wrong_psn(peer, Psn::new(detail), sent.psn),
    }
}
