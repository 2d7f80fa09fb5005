//! Posting and polling. Nothing here allocates, unless it refuses.

use super::Nic;
use crate::completion::Completion;
use crate::cq::{CqId, Entry, Frees, Notify};
use crate::memory::Access;
use crate::profile::Capabilities;
use crate::qp::{Qp, QpId, QpState, Service};
use crate::receive_queue::SrqId;
use crate::refusal::{Refusal, existing};
use crate::refuse;
use crate::send_queue::Datagram;
use crate::transport::Notice;
use crate::verbs::Verbs;
use crate::work::{Operation, Payload, SendFlags, SendRequest, Sge, Tag};
use crate::xrc::XrcRole;

/// Send requests that reach the transport together, when this is dropped.
pub struct SendBatch<'a> {
    nic: &'a mut Nic,
    qp: QpId,
    first: u64,
}

impl SendBatch<'_> {
    /// Adds a request. A refusal leaves the earlier ones in the batch.
    #[inline(always)]
    pub fn push(&mut self, request: &SendRequest<'_>) -> Result<(), Refusal> {
        let verbs = &mut self.nic.verbs;
        let qp = &verbs.qps[self.qp];
        check_operation(qp.service(), verbs.profile.capabilities, request)?;
        let datagram = if qp.service() == Service::Ud { Some(datagram(qp, request)?) } else { None };
        let flags = if qp.options.signal_all { request.flags | SendFlags::SIGNALED } else { request.flags };
        verbs.qps[self.qp].sends.post(request, flags, datagram)
    }

    /// The same on an XRC queue pair, where each request names a shared receive queue of the peer's.
    #[inline(never)]
    pub fn push_xrc(&mut self, request: &SendRequest<'_>, remote_srq: u32) -> Result<(), Refusal> {
        if self.nic.verbs.qps[self.qp].xrc != Some(XrcRole::Initiator) {
            refuse!(Invalid, "only an IBV_QPT_XRC_SEND queue pair sends to an XRC shared receive queue");
        }
        self.push(request)?;
        self.nic.verbs.qps[self.qp].sends.set_remote_srq(remote_srq & 0x00ff_ffff);
        Ok(())
    }

    /// Takes back every request of the batch.
    pub fn discard(self) {
        self.nic.verbs.qps[self.qp].sends.unpost_from(self.first);
    }
}

impl Drop for SendBatch<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.nic.ring_doorbell(self.qp);
    }
}

#[inline(always)]
fn check_operation(service: Service, capabilities: Capabilities, request: &SendRequest<'_>) -> Result<(), Refusal> {
    let operation = &request.operation;
    let (in_service, needed) = match operation {
        Operation::Send { tag: Tag::None } => return Ok(()),
        Operation::Send { tag: Tag::Immediate(_) } => (true, Capabilities::SEND_WITH_IMMEDIATE),
        Operation::Write { immediate: Some(_), .. } => (service != Service::Ud, Capabilities::WRITE_WITH_IMMEDIATE),
        Operation::Write { .. } | Operation::Bind(_) | Operation::Invalidate { .. } => {
            (service != Service::Ud, Capabilities::empty())
        }
        Operation::Send { tag: Tag::Invalidate(_) } => (service != Service::Ud, Capabilities::empty()),
        Operation::Read { .. } => (service == Service::Rc, Capabilities::empty()),
        Operation::Atomic { .. } => (service == Service::Rc, Capabilities::ATOMICS),
        Operation::AtomicWrite { .. } => (service == Service::Rc, Capabilities::ATOMIC_WRITE),
    };
    if !in_service {
        refuse!(
            Invalid,
            "a {service} queue pair cannot carry this {:?}; see the table in ibv_post_send(3)",
            operation.opcode()
        );
    }
    if !capabilities.contains(needed) {
        refuse!(Unsupported, "the device lacks {needed:?}");
    }
    if let (Operation::Read { .. }, Payload::Registered(list @ [_, _, ..])) = (operation, request.payload)
        && !capabilities.contains(Capabilities::SCATTERED_READ)
    {
        refuse!(Invalid, "the READ has {} SGEs, but max_sge_rd is 1; post one READ for each", list.len());
    }
    Ok(())
}

#[inline(never)]
fn datagram(qp: &Qp, request: &SendRequest<'_>) -> Result<Datagram, Refusal> {
    let Some(destination) = request.destination else {
        refuse!(Invalid, "a request on a UD queue pair needs an address handle");
    };
    // A Q_Key with its top bit set stands for the queue pair's own.
    let qkey = if destination.qkey >> 31 == 1 { qp.attributes.qkey } else { destination.qkey };
    Ok(Datagram { address: destination.address, qp: destination.qp, qkey })
}

impl Nic {
    /// Begins to post. In SQE and ERR requests are taken, and flushed at once.
    #[inline(always)]
    pub fn send_batch(&mut self, id: QpId) -> Result<SendBatch<'_>, Refusal> {
        let qp = self.query_qp(id)?;
        if matches!(qp.state(), QpState::Reset | QpState::Init | QpState::Rtr) {
            refuse!(Invalid as QpState, "queue pair {} is in {}; move it to RTS before sending", qp.number, qp.state());
        }
        Ok(SendBatch { first: qp.sends.tail(), qp: id, nic: self })
    }

    #[inline(always)]
    pub(super) fn ring_doorbell(&mut self, id: QpId) {
        self.verbs.strictly(|checker, verbs| checker.sends_posted(verbs, id));
        match self.verbs.qps[id].state() {
            QpState::Rts => self.ports.transmit(&mut self.verbs, id),
            QpState::Sqe | QpState::Error => {
                self.verbs.explain_late_post(id);
                self.verbs.flush_sends(id);
            }
            _ => {}
        }
        self.settle();
    }

    #[inline(always)]
    pub fn post_receive(&mut self, id: QpId, wr_id: u64, list: &[Sge]) -> Result<(), Refusal> {
        let qp = existing("queue pair", self.verbs.qps.get_mut(id))?;
        if qp.options.srq.is_some() || qp.xrc.is_some() {
            refuse!(Invalid, "queue pair {} has no receive queue of its own; post to a shared queue", qp.number);
        }
        if qp.state() == QpState::Reset {
            refuse!(
                Invalid as QpState,
                "queue pair {} is in RESET; move it to INIT before posting receives",
                qp.number
            );
        }
        qp.receives.post(wr_id, list)?;
        if qp.state() == QpState::Error {
            self.verbs.explain_late_post(id);
            self.verbs.flush_receives(id);
            self.settle();
        }
        self.verbs.strictly(|checker, _| checker.receive_posted(list));
        Ok(())
    }

    /// The short way for a receive of one buffer. If it returns false, nothing has changed.
    #[inline(always)]
    pub fn try_post_receive(&mut self, id: QpId, wr_id: u64, buffer: Sge) -> bool {
        self.verbs.post_simple_receive(id, wr_id, buffer)
    }

    #[inline]
    pub fn post_shared_receive(&mut self, id: SrqId, wr_id: u64, list: &[Sge]) -> Result<(), Refusal> {
        self.verbs.strictly(|checker, _| checker.receive_posted(list));
        self.verbs.sweep();
        existing("shared receive queue", self.verbs.srqs.get_mut(id))?.queue.post(wr_id, list)
    }

    #[inline]
    pub fn has_completions(&mut self, id: CqId) -> Result<bool, Refusal> {
        self.verbs.sweep();
        Ok(!existing("completion queue", self.verbs.cqs.get(id))?.entries.is_empty())
    }

    /// Hands over up to `most` completions that are already there, and returns how many.
    #[inline(always)]
    pub fn take_completions(&mut self, id: CqId, most: usize, mut take: impl FnMut(Completion)) -> usize {
        self.verbs.sweep();
        self.verbs.strictly(|checker, verbs| checker.polling(verbs, id, most));
        let Verbs { cqs, qps, srqs, .. } = &mut self.verbs;
        let Some(cq) = cqs.get_mut(id) else { return 0 };
        let mut last_sender = None;
        let mut taken = 0;
        while taken < most
            && let [first, later @ ..] = cq.entries.front_run()
        {
            let Entry { qp, frees, .. } = *first;
            take(first.completion);
            let mut count = 1;
            while let Some(next) = later.get(count - 1)
                && taken + count < most
                && (next.qp, next.frees) == (qp, frees)
            {
                take(next.completion);
                count += 1;
            }
            frees.free(count as u32, qp, qps, srqs);
            last_sender = matches!(frees, Frees::Sends(_)).then_some(qp);
            cq.drop_polled(count);
            taken += count;
        }
        if last_sender.is_some_and(|qp| awaits_only_one_sided(&self.verbs.qps[qp])) {
            self.ports.notice(&mut self.verbs, Notice::PollerMayLeave);
            self.settle();
        }
        taken
    }

    /// Asks for one event on the queue's channel, as soon as it holds such a completion.
    pub fn arm_cq(&mut self, id: CqId, notify: Notify) -> Result<(), Refusal> {
        self.verbs.sweep();
        existing("completion queue", self.verbs.cqs.get_mut(id))?.arm(id, notify);
        Ok(())
    }
}

#[inline]
fn awaits_only_one_sided(qp: &Qp) -> bool {
    qp.attributes.access.intersects(Access::REMOTE)
        && qp.sends.head() == qp.sends.tail()
        && qp.receives.posted() == 0
        && qp.options.srq.is_none()
}
