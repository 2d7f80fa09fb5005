//! The requester's short way: whole, small SENDs and WRITEs, laid straight into the ring.

use nicless_core::{Operation, QpId, Service, Verbs};

use super::encode::{addressed, describe, target};
use super::flight::{MOST_IN_FLIGHT, Sent};
use super::flow::Flow;
use super::outbound::{BLOCK, Outbound};
use crate::engine::Port;
use crate::wire::records::{Request, Target, put};

/// The longest message that takes the short way.
const SHORT_MESSAGE: u32 = 8 << 10;

impl Outbound {
    /// Sends a connected queue pair's short SENDs and WRITEs, if nothing is ahead of them.
    /// Returns whether that was all that it had.
    #[inline(always)]
    pub(super) fn send_short(&mut self, port: &Port, verbs: &mut Verbs, id: QpId, flow: &mut Flow) -> bool {
        let qp = verbs.qp(id);
        if !(flow.next == qp.sends().started()
            && flow.offset == 0
            && flow.rendezvous_reads == 0
            && flow.under_way
            && qp.xrc().is_none()
            && self.waiting.is_empty()
            && self.tap.is_none()
            && verbs.profile().port_active)
        {
            return false;
        }
        let (first, tail) = (flow.next, qp.sends().tail());
        if tail - first == 1 {
            if self.send_alike(verbs, id, flow, 1) {
                self.finish_sending(port);
            }
        } else {
            self.send_list(port, verbs, id, flow, tail);
        }
        flow.next == tail
    }

    #[inline(never)]
    fn send_list(&mut self, port: &Port, verbs: &mut Verbs, id: QpId, flow: &mut Flow, tail: u64) {
        let (first, mut size) = (flow.next, 0);
        while flow.next < tail && self.send_alike(verbs, id, flow, (tail - flow.next) as usize) {
            size = size.max(self.requests.unpublished());
            if self.requests.unpublished() >= BLOCK {
                self.requests.publish(self.link.memory.layout().requests());
            }
        }
        if flow.next != first {
            self.finish_sending(port);
            // The next list is likely to be as long.
            self.requests.prepare(self.link.memory.layout().requests(), size);
        }
    }

    /// Adds the flow's next request to the open block, with those after it that have its kind and
    /// length, up to `most` in all. Returns false if there was no room, or it is not short.
    #[inline(always)]
    fn send_alike(&mut self, verbs: &mut Verbs, id: QpId, flow: &mut Flow, most: usize) -> bool {
        let qp = verbs.qp(id);
        let wqe = qp.sends().wqe(flow.next);
        let (addressed, length, writes) = (addressed(qp), wqe.length, matches!(wqe.operation, Operation::Write { .. }));
        let (packets, reliable) = (qp.attributes().path_mtu.packets(length), qp.service() == Service::Rc);
        let size = size_of::<Request>() + if writes { size_of::<Target>() } else { 0 } + length as usize;
        if length > SHORT_MESSAGE || self.in_flight.len() == MOST_IN_FLIGHT {
            return false;
        }
        let most = if most == 1 { 1 } else { most.min(MOST_IN_FLIGHT - self.in_flight.len()) };
        let ring = self.link.memory.layout().requests();
        let Some(mut batch) = self.requests.batch(ring, size, most, BLOCK) else { return false };
        let mut psn = flow.psn;
        let count = verbs.start_short_sends(
            id,
            length,
            most,
            #[inline(always)]
            |_, wqe, payload| {
                let to = if let Operation::Write { to, .. } = wqe.operation { Some(target(to)) } else { None };
                if payload.len() != length as usize || to.is_some() != writes {
                    return false;
                }
                let Some(mut room) = batch.next() else { return false };
                put(&mut room, &describe(Request { psn: psn.get(), ..addressed }, wqe));
                to.iter().for_each(|to| put(&mut room, to));
                if !room.try_copy_from(payload) {
                    return false;
                }
                psn = psn + packets;
                true
            },
        );
        if count == 0 {
            return false;
        }
        self.requests.push_several(size, count as usize);
        let Flow { next: number, epoch, .. } = *flow;
        let kind = if writes { Request::WRITE } else { Request::SEND };
        let first = Sent {
            qp: id,
            number,
            epoch,
            psn: flow.psn,
            offset: 0,
            length,
            kind,
            reliable,
            last: true,
            rendezvous: false,
        };
        self.in_flight.push_run(first, count, packets);
        (flow.next, flow.psn) = (number + u64::from(count), psn);
        true
    }
}
