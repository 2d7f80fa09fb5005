//! Registered memory that goes away too soon, or of which there is too much.

use nicless_host::finding;
use nicless_host::report::code::Code;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::Checker;
use crate::memory::{Access, MrId};
use crate::qp::Qp;
use crate::receive_queue::ReceiveQueue;
use crate::send_queue::{Stored, Wqe};
use crate::verbs::Verbs;
use crate::work::Sge;

/// What a card would have pinned.
#[derive(Default)]
pub(super) struct Locked {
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

impl Checker {
    pub(crate) fn registered(&mut self, verbs: &Verbs, id: MrId) {
        self.locked.bytes += verbs.memory.regions[id].pinned_bytes();
        let Some(limit) = getrlimit(Resource::Memlock).current.filter(|&limit| self.locked.bytes > limit) else {
            return;
        };
        if std::mem::replace(&mut self.locked.reported, true) {
            return;
        }
        let (locked, limit) = (self.locked.bytes / 1024, limit / 1024);
        let over = format_args!(
            "{locked} KiB are registered, but the locked memory limit (ulimit -l, RLIMIT_MEMLOCK) is {limit} KiB"
        );
        if capabilities(None).is_ok_and(|held| held.effective.contains(CapabilitySet::IPC_LOCK)) {
            finding!(Warn, Code::LockedMemory, "{over}; a card allows that only because this process has CAP_IPC_LOCK");
        } else {
            finding!(Error, Code::LockedMemory, "{over}, so on a card ibv_reg_mr fails with ENOMEM; raise the limit");
        }
    }

    pub(crate) fn unpinned(&mut self, bytes: u64) {
        self.locked.bytes = self.locked.bytes.saturating_sub(bytes);
    }

    /// The region is about to go.
    pub(crate) fn deregistering(&mut self, verbs: &Verbs, id: MrId) {
        let Some(region) = verbs.memory.regions.get(id) else { return };
        self.unpinned(region.pinned_bytes());
        let key = region.key();
        let is_in = |sge: &Sge| sge.key == key && sge.length > 0;
        let user = verbs.qps.ids_where(|qp| qp.pd == region.pd() || qp.receive_pd == region.pd()).into_iter().find_map(|id| {
let qp = verbs.qp(id);
            let uses = |&number: &u64| matches!(qp.sends.payload(number), Stored::Registered(list) if list.iter().any(is_in));
            // An unsignalled request may have arrived long ago, and only its acknowledgement be late.
            let is_owed = |&number: &u64| number >= qp.sends.started() || qp.sends.wqe(number).is_signalled();
            let send = (qp.sends.head()..qp.sends.tail()).filter(is_owed).find(uses);
            let receive = || open_receives(verbs, qp).filter(|queue| queue.buffers().any(is_in));
            let unpolled = || self.buffers.signalled_from(id, is_in).filter(|_| qp.state().sends());
send.map(|number| qp.sends.wqe(number)).or_else(unpolled).map(Wqe::to_string)
                .or_else(|| receive().map(|_| "a posted receive".into()))
                .map(|request| (qp, request))
        });
        match user {
            Some((qp, request)) => finding!(
                Error,
                Code::DeregisteredInUse,
                "the memory region with key {key:#x} is deregistered while still in use, by {request} of {qp}; first \
                 wait for the completion, or destroy the queue pair or move it to ERR"
            ),
            None => region.audit_at_the_end(),
        }
    }
}
