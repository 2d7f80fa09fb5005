//! The short way for whole, small messages in one buffer, which is most of them.
//!
//! Nothing here can fail. Each call either does all that the requester's or responder's rules
//! would, or changes nothing and leaves the message to those rules, which then name the fault.

use nicless_host::memory::bytes::{Sink, Source};

use crate::completion::{Completion, Opcode, Origin, Status};
use crate::cq::Entry;
use crate::memory::{Access, Doorway};
use crate::qp::{Qp, QpId, QpState};
use crate::responder::Arrival;
use crate::send_queue::{Stored, Wqe};
use crate::verbs::Verbs;
use crate::work::{Operation, Remote, SendFlags, Sge, Tag};

impl Verbs {
    /// Offers up to `most` of a connected queue pair's next SENDs and WRITEs, of up to `longest` bytes, to
    /// `take`, each with its number and payload. It starts each that is accepted, and returns how many.
    #[inline(always)]
    pub fn start_short_sends(
        &mut self,
        id: QpId,
        longest: u32,
        most: usize,
        mut take: impl FnMut(u64, &Wqe, Source<'_>) -> bool,
    ) -> u32 {
        let qp = &mut self.qps[id];
        let (first, mut doorway) = (qp.sends.started(), Doorway::new(&self.memory, qp.pd, Access::empty()));
        let (mut number, end) = (first, if qp.state() == QpState::Rts { qp.sends.tail() } else { first });
        for _ in 0..most.min((end - first) as usize) {
            let wqe = qp.sends.wqe(number);
            let plain = matches!(wqe.operation, Operation::Send { .. } | Operation::Write { .. });
            if !plain || wqe.length > longest || wqe.flags.contains(SendFlags::FENCE) {
                break;
            }
            let payload = match qp.sends.payload_of(number, wqe) {
                Stored::Inline(bytes) => Some(bytes.into()),
                Stored::Registered([sge]) => doorway.open(sge).map(Sink::as_source),
                Stored::Registered(_) => None,
            };
            let Some(payload) = payload else { break };
            if !take(number, wqe, payload) {
                break;
            }
            number += 1;
        }
        let count = (number - first) as u32;
        qp.sends.mark_plain_started(count);
        count
    }

    /// Every started request before `end` has succeeded.
    #[inline]
    pub fn finish_sends_before(&mut self, id: QpId, end: u64) {
        while let qp = &mut self.qps[id]
            && qp.sends.pop_unsignaled_before(end, &mut qp.traffic)
        {
            self.complete_oldest_send(id, Status::Success);
        }
        self.report_if_drained(id);
    }

    /// Delivers a whole SEND to a connected queue pair, or returns false.
    #[inline(always)]
    pub fn receive_short_send(&mut self, id: QpId, data: Source<'_>, arrival: Arrival) -> bool {
        let qp = &mut self.qps[id];
        if !awaits_a_message(qp) || matches!(arrival.tag, Tag::Invalidate(_)) {
            return false;
        }
        let queue = match qp.options.srq.map(|srq| &mut self.srqs[srq]) {
            None => &mut qp.receives,
            Some(srq) if srq.queue.posted() > srq.limit => &mut srq.queue,
            Some(_) => return false,
        };
        let Some((wr_id, buffer)) = queue.peek_simple().filter(|(_, buffer)| data.len() <= buffer.length as usize)
        else {
            return false;
        };
        let Some(piece) = self.memory.try_local(qp.receive_pd, buffer, Access::LOCAL_WRITE) else { return false };
        if !piece.direct_sink().try_copy_from(data) {
            return false;
        }
        queue.pop_simple(1);
        qp.traffic.note_received(arrival.length);
        let Arrival { length, tag, origin, solicited, .. } = arrival;
        let completion = Completion {
            wr_id,
            status: Status::Success,
            opcode: Opcode::Receive,
            length,
            tag,
            qp: qp.number,
            origin,
            timestamp: 0,
        };
        let (cq, frees) = (qp.options.receive_cq, qp.receive_slot());
        self.push_completion(cq, Entry { completion, qp: id, frees }, solicited);
        true
    }

    /// The same for up to `most` unsolicited SENDs in a row, and returns how many it took. `fill` copies
    /// the next into a buffer and gives its length and immediate data, if there is one and it fits.
    #[inline(always)]
    pub fn receive_short_sends(
        &mut self,
        id: QpId,
        origin: Origin,
        most: u32,
        mut fill: impl FnMut(Sink<'_>) -> Option<(u32, Option<u32>)>,
    ) -> u32 {
        let qp = &mut self.qps[id];
        if !awaits_a_message(qp) {
            return 0;
        }
        let (number, frees, cq) = (qp.number, qp.receive_slot(), &mut self.cqs[qp.options.receive_cq]);
        let (limit, queue) = match qp.options.srq.map(|srq| &mut self.srqs[srq]) {
            None => (0, &mut qp.receives),
            Some(srq) => (srq.limit, &mut srq.queue),
        };
        let room = cq.quiet_room(most.min(queue.posted().saturating_sub(limit)) as usize);
        let mut doorway = Doorway::new(&self.memory, qp.receive_pd, Access::LOCAL_WRITE);
        let (mut count, mut bytes) = (0, 0);
        for (entry, (wr_id, buffer)) in room.iter_mut().zip(queue.simple_run()) {
            let Some(buffer) = doorway.open(buffer) else { break };
            let Some((length, immediate)) = fill(buffer) else { break };
            let (status, opcode, tag) = (Status::Success, Opcode::Receive, immediate.map_or(Tag::None, Tag::Immediate));
            let completion = Completion { wr_id, status, opcode, length, tag, qp: number, origin, timestamp: 0 };
            *entry = Entry { completion, qp: id, frees };
            (count, bytes) = (count + 1, bytes + u64::from(length));
        }
        queue.pop_simple(count);
        cq.entries.extend_back(count);
        qp.traffic.received_messages += count as u64;
        qp.traffic.received_bytes += bytes;
        self.completions += count as u64;
        count as u32
    }

    /// Posts a receive of one buffer to a queue pair's own queue, or returns false.
    #[inline(always)]
    pub(crate) fn post_simple_receive(&mut self, id: QpId, wr_id: u64, buffer: Sge) -> bool {
        self.checker.is_none()
            && self.qps.get_mut(id).is_some_and(|qp| {
                qp.options.srq.is_none()
                    && qp.xrc.is_none()
                    && qp.state().receives()
                    && qp.receives.post_simple(wr_id, buffer)
            })
    }

    /// Places a whole WRITE without immediate data, or returns false.
    #[inline(always)]
    pub fn place_short_write(&mut self, id: QpId, to: Remote, data: Source<'_>) -> bool {
        let qp = &mut self.qps[id];
        let open = qp.established && qp.state().receives() && qp.attributes.access.contains(Access::REMOTE_WRITE);
        let target = Sge { address: to.address, length: data.len() as u32, key: to.key };
        open && self
            .memory
            .try_local(qp.pd, &target, Access::REMOTE_WRITE)
            .filter(|piece| piece.direct_sink().try_copy_in_order_from(data))
            .map(|_| qp.note_served(target.length))
            .is_some()
    }
}

#[inline(always)]
fn awaits_a_message(qp: &Qp) -> bool {
    qp.established && qp.state().receives() && qp.receiving.is_none()
}
