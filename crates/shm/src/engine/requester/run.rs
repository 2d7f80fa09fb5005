//! Runs: SENDs and WRITEs in a row that each fit in one record, and are in flight as one entry.

use std::hint::cold_path;

use nicless_blockq::Producer;
use nicless_core::{NextSend, Operation, Psn, Qp, QpId, SendFlags, Tag, Verbs};
use nicless_host::memory::bytes::{Sink, Source};

use super::encode::{describe, target, write_record};
use super::flight::{MOST_IN_FLIGHT, Sent};
use super::flow::Flow;
use super::outbound::{BLOCK, Outbound};
use crate::engine::Port;
use crate::wire::layout::{End, Layout};
use crate::wire::records::{EAGER_FRAGMENT, Request, Route};

/// A program that posts singly with so many in flight is streaming, and waits for none of them.
const STREAM: usize = 16;

impl Outbound {
    /// Sends new requests of a flow that has a `route` for as long as they make a run. Returns whether
    /// that was all of them.
    #[inline(always)]
    pub(super) fn send_run(&mut self, port: &Port, verbs: &Verbs, id: QpId, flow: &mut Flow, route: Route) -> bool {
        let (qp, first) = (verbs.qp(id), flow.next);
        if qp.sends().tail() != first + 1 || self.in_flight.len() == MOST_IN_FLIGHT {
            cold_path();
            return self.send_list(port, verbs, id, flow, route);
        }
        let Some(kind) = add_next(&mut self.requests, self.link.memory.layout(), verbs, qp, flow, route) else {
            return false;
        };
        let size = self.requests.unpublished() as u32;
        if !self.in_flight.extend_run(id, first, flow.epoch) {
            let whole = Sent::whole(id, first, flow.epoch, kind, size, route.is_reliable());
            self.in_flight.push(Sent { is_run: true, ..whole });
        }
        if self.in_flight.len() >= STREAM {
            self.requests.announce_more(self.link.memory.layout().requests());
        }
        self.finish_sending(port);
        true
    }

    #[inline(never)]
    fn send_list(&mut self, port: &Port, verbs: &Verbs, id: QpId, flow: &mut Flow, route: Route) -> bool {
        let (qp, layout, first) = (verbs.qp(id), self.link.memory.layout(), flow.next);
        let end = qp.sends().tail().min(first + (MOST_IN_FLIGHT - self.in_flight.len()) as u64);
        let (mut kind, mut longest_block) = (Request::SEND, 0);
        while flow.next < end
            && let Some(added) = add_next(&mut self.requests, layout, verbs, qp, flow, route)
        {
            kind = added;
            if self.requests.unpublished() >= BLOCK {
                cold_path();
                longest_block = self.requests.unpublished();
                self.requests.publish(layout.requests());
                self.link.control.wake_unfenced(layout, End::Responder);
            }
        }
        if flow.next > first {
            let (count, size) = ((flow.next - first) as u32, longest_block.max(self.requests.unpublished()));
            self.in_flight
                .push(Sent { count, ..Sent::whole(id, first, flow.epoch, kind, size as u32, route.is_reliable()) });
            self.finish_sending(port);
            // The next list is likely to be as long.
            self.requests.prepare(self.link.memory.layout().requests(), size);
        }
        flow.next == qp.sends().tail()
    }
}

/// Starts the next request if it can be part of a run, adds it to the open block, and returns its kind.
#[inline(always)]
fn add_next(
    requests: &mut Producer,
    layout: Layout<'_>,
    verbs: &Verbs,
    qp: &Qp,
    flow: &mut Flow,
    route: Route,
) -> Option<u8> {
    let next @ NextSend { wqe, payload: Some(payload), .. } = verbs.next_send(qp)? else { return None };
    if payload.len() > EAGER_FRAGMENT as usize {
        return None;
    }
    let whole = Whole { route, psn: flow.psn, flags: wqe.flags, payload };
    // The compiler makes `write` anew for the first two, without the tag.
    let kind = match wqe.operation {
        Operation::Send { tag: Tag::None } => whole.write(requests, layout, &Operation::Send { tag: Tag::None }),
        Operation::Write { to, immediate: None } => {
            whole.write(requests, layout, &Operation::Write { to, immediate: None })
        }
        _ => {
            cold_path();
            whole.write(requests, layout, &wqe.operation)
        }
    }?;
    next.start();
    (flow.next, flow.psn) = (next.number + 1, flow.psn + qp.attributes().path_mtu.packets(payload.len() as u32));
    Some(kind)
}

/// A message for one record.
#[derive(Clone, Copy)]
struct Whole<'a> {
    route: Route,
    psn: Psn,
    flags: SendFlags,
    payload: Source<'a>,
}

impl Whole<'_> {
    /// Returns its kind, or `None` if the ring is full or the payload cannot be read.
    #[inline(always)]
    fn write(self, requests: &mut Producer, layout: Layout<'_>, operation: &Operation) -> Option<u8> {
        let length = self.payload.len();
        let head =
            describe(Request { psn: self.psn.get(), ..Request::default() }, operation, self.flags, length as u32);
        let fill = |room: Sink<'_>| room.try_copy_from(self.payload).then_some(()).ok_or(());
        let written = match *operation {
            Operation::Write { to, .. } => {
                write_record(requests, layout, &head.along(self.route), None, &target(to), length, fill)
            }
            _ => write_record(requests, layout, &head.along(self.route), None, &(), length, fill),
        };
        matches!(written, Ok(Some(_))).then_some(head.kind)
    }
}
