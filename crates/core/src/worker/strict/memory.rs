//! Registered memory that goes away too soon, or of which there is too much.

use nicless_host::finding;
use nicless_host::report::code::Code;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::Checker;
use crate::access::Access;
use crate::ids::{PdId, QpId};
use crate::qp::Qp;
use crate::receive_queue::ReceiveQueue;
use crate::send_queue::{Stored, Wqe};
use crate::work::Sge;
use crate::worker::verbs::Verbs;

/// What a card would have pinned.
#[derive(Default)]
pub(crate) struct LockedMemory {
    bytes: u64,
    reported: bool,
}

/// The receives that a message could still fill.
fn open_receives<'a>(verbs: &'a Verbs, qp: &'a Qp) -> Option<&'a ReceiveQueue> {
    qp.state().receives().then(|| qp.options.srq.map_or(&qp.receives, |srq| &verbs.srqs[srq].queue))
}

/// Looking a buffer up reports it if it is unmapped.
pub(super) fn audit_receives(verbs: &Verbs, qp: &Qp) {
    for sge in qp.receives.buffers().filter(|_| qp.state().receives()) {
        let _ = verbs.memory.visit(qp.receive_pd, std::slice::from_ref(sge), (0, 1), Access::empty(), |_| Ok(()));
    }
}

impl LockedMemory {
    pub(crate) fn add(&mut self, bytes: u64) {
        self.bytes += bytes;
        let Some(limit) = getrlimit(Resource::Memlock).current.filter(|&limit| self.bytes > limit) else {
            return;
        };
        if std::mem::replace(&mut self.reported, true) {
            return;
        }
        let (locked, limit) = (self.bytes / 1024, limit / 1024);
        let over = format_args!(
            "{locked} KiB are registered, but the locked memory limit (ulimit -l, RLIMIT_MEMLOCK) is {limit} KiB"
        );
        if capabilities(None).is_ok_and(|held| held.effective.contains(CapabilitySet::IPC_LOCK)) {
            finding!(Warn, Code::LockedMemory, "{over}; a card allows that only because this process has CAP_IPC_LOCK");
        } else {
            finding!(Error, Code::LockedMemory, "{over}, so on a card ibv_reg_mr fails with ENOMEM; raise the limit");
        }
    }

    pub(crate) fn remove(&mut self, bytes: u64) {
        self.bytes = self.bytes.saturating_sub(bytes);
    }
}

impl Checker {
    /// The region with this key is about to go. Returns whether a request still uses it.
    pub(crate) fn deregistering(&self, verbs: &Verbs, key: u32, pd: PdId) -> bool {
        let in_domain = verbs.qps.ids_where(|qp| qp.pd == pd || qp.receive_pd == pd);
        let user = in_domain.into_iter().find_map(|id| Some((verbs.qp(id), self.request_using(verbs, id, key)?)));
        if let Some((qp, request)) = &user {
            finding!(
                Error,
                Code::DeregisteredInUse,
                "the memory region with key {key:#x} is deregistered while still in use, by {request} of {qp}; first \
                 wait for the completion, or destroy the queue pair or move it to ERR"
            );
        }
        user.is_some()
    }

    fn request_using(&self, verbs: &Verbs, id: QpId, key: u32) -> Option<String> {
        let (qp, is_in) = (verbs.qp(id), |sge: &Sge| sge.key == key && sge.length > 0);
        let uses =
            |&number: &u64| matches!(qp.sends.payload(number), Stored::Registered(list) if list.iter().any(is_in));
        // An unsignalled request may have arrived long ago, and only its acknowledgement be late.
        let is_owed = |&number: &u64| number >= qp.sends.started() || qp.sends.wqe(number).is_signalled();
        let send = (qp.sends.head()..qp.sends.tail()).filter(is_owed).find(uses).map(|number| qp.sends.wqe(number));
        let unpolled = || self.buffers.signalled_from(id, is_in).filter(|_| qp.state().sends());
        let receive = || open_receives(verbs, qp).filter(|queue| queue.buffers().any(is_in));
        send.or_else(unpolled).map(Wqe::to_string).or_else(|| receive().map(|_| "a posted receive".into()))
    }
}
