//! `--strict`: bugs that a card lets pass until production.

mod buffers;
mod memory;
mod queues;

use nicless_host::finding;
use nicless_host::report::code::Code;

use self::buffers::Buffers;
use self::memory::Locked;
use crate::table::SideTable;
use crate::verbs::{ContextId, Verbs};

#[derive(Default)]
pub(crate) struct Checker {
    buffers: Buffers,
    locked: Locked,
    /// How many completions the work queues of each CQ can make at once.
    demand: SideTable<crate::cq::Cq, u64>,
}

impl Verbs {
    /// Runs a check, if checking is on.
    #[inline(always)]
    pub(crate) fn strictly(&mut self, check: impl FnOnce(&mut Checker, &Self)) {
        #[cold]
        #[inline(never)]
        fn run(verbs: &mut Verbs, check: impl FnOnce(&mut Checker, &Verbs)) {
            if let Some(mut checker) = verbs.checker.take() {
                check(&mut checker, verbs);
                verbs.checker = Some(checker);
            }
        }
        if self.checker.is_some() {
            run(self, check);
        }
    }
}

impl Checker {
    /// One context is being closed, or else the process exits. Other threads may still run then,
    /// so only what is certain is looked at, and not the contents of buffers.
    pub(crate) fn closing(&mut self, verbs: &Verbs, only: Option<ContextId>) {
        let closes = |context| only.is_none_or(|only| only == context);
        let owned = |pd| verbs.pds.get(pd).is_some_and(|pd| closes(pd.context));
        let left = [
            (verbs.qps.values().filter(|qp| owned(qp.pd)).count(), "queue pair"),
            (verbs.cqs.values().filter(|cq| closes(cq.context)).count(), "completion queue"),
            (verbs.srqs.values().filter(|srq| owned(srq.pd)).count(), "shared receive queue"),
            (verbs.memory.regions.values().filter(|region| owned(region.pd())).count(), "memory region"),
            (verbs.memory.windows.values().filter(|window| owned(window.pd)).count(), "memory window"),
            (verbs.memory.device.values().filter(|dm| closes(dm.context)).count(), "device memory allocation"),
            (verbs.xrc.domains.values().filter(|xrcd| closes(xrcd.context)).count(), "XRC domain"),
            (verbs.ahs.values().filter(|ah| owned(ah.pd)).count(), "address handle"),
            (verbs.pds.values().filter(|pd| closes(pd.context) && !pd.lasts).count(), "protection domain"),
        ];
        // Closing a context destroys its queue pairs, which are looked at then.
        for id in verbs.qps.ids_where(|_| only.is_none()) {
            self.qp_ends(verbs, id);
        }
        let named = |&(count, name): &(usize, &str)| format!("{count} {name}{}", if count == 1 { "" } else { "s" });
        let left: Vec<_> = left.iter().filter(|(count, _)| *count > 0).map(named).collect();
        if !left.is_empty() {
            let when = if only.is_some() { "by ibv_close_device" } else { "at exit" };
            finding!(Warn, Code::Leak, "leaked {when}, never destroyed: {}", left.join(", "));
        }
    }
}
