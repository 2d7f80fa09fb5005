//! Queues that work only while they are lightly loaded.

use nicless_host::finding;
use nicless_host::report::code::Code;

use super::Checker;
use crate::ids::{CqId, QpId};
use crate::qp::Qp;
use crate::worker::verbs::Verbs;

pub(super) fn check_signalling(qp: &Qp) {
    if qp.sends.is_full() && !qp.sends.awaits_signal() && qp.sends.head() < qp.sends.tail() {
        finding!(
            Error,
            Code::NothingSignalled,
            "{qp}: the send queue is full, and none of its {} requests is signalled, so no slot will ever be freed; \
             set IBV_SEND_SIGNALED on one in every few",
            qp.options.capacity.max_send_wr
        );
    }
}

impl Checker {
    /// `change` is 1 for a new queue pair, and -1 for one that goes.
    pub(crate) fn count_demand(&mut self, verbs: &Verbs, id: QpId, change: i64) {
        let options = verbs.qp(id).options;
        let queues =
            [(options.send_cq, options.capacity.max_send_wr), (options.receive_cq, options.capacity.max_recv_wr)];
        for (cq, depth) in queues.into_iter().filter(|&(cq, _)| verbs.cqs.get(cq).is_some()) {
            let before = self.demand.get(cq).copied().unwrap_or_default();
            self.demand.insert(cq, before.saturating_add_signed(change * i64::from(depth)));
        }
        if change > 0 {
            self.check_room(verbs, options.send_cq, verbs.qp(id));
            if options.receive_cq != options.send_cq {
                self.check_room(verbs, options.receive_cq, verbs.qp(id));
            }
        }
    }

    fn check_room(&self, verbs: &Verbs, id: CqId, newest: &Qp) {
        let Some(cq) = verbs.cqs.get(id) else { return };
        let shared =
            newest.options.srq.filter(|_| newest.options.receive_cq == id).map(|srq| verbs.srqs[srq].queue.max_wr);
        let demand = self.demand.get(id).copied().unwrap_or_default() + u64::from(shared.unwrap_or_default());
        if demand > cq.capacity.into() {
            finding!(
                Warn,
                Code::CqTooSmall,
                "a completion queue (CQ) of {} entries is smaller than the {demand} that its work queues can fill, now \
                 that {newest} uses it; an overrun is fatal, so make it that large",
                cq.capacity
            );
        }
    }

    /// It is destroyed, or left behind.
    pub(crate) fn qp_ends(&mut self, verbs: &Verbs, id: QpId) {
        let qp = verbs.qp(id);
        let posted = qp.sends.tail();
        if posted > 0 && qp.sends.oldest_held() == 0 && !qp.sends.awaits_signal() {
            finding!(
                Warn,
                Code::NothingSignalled,
                "{qp}: none of its {posted} send requests was signalled. Only a signalled completion frees slots, so \
                 the queue would be full for good after {}; set IBV_SEND_SIGNALED on one in every few",
                qp.options.capacity.max_send_wr
            );
        }
        super::memory::audit_receives(verbs, qp);
    }
}
