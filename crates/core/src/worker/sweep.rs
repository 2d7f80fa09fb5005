//! Removing the completions that a reset or destroyed queue pair has left unpolled.
//!
//! That takes a pass over the CQ. Thousands of queue pairs may share one and go in a row, so for a
//! long CQ the pass waits until it matters, and then serves them all.

use std::collections::HashMap;

use crate::cq::Frees;
use crate::ids::{CqId, QpId};
use crate::worker::verbs::Verbs;

const SWEPT_AT_ONCE: usize = 64;

/// For each CQ and queue pair, among how many of the oldest entries its own no longer count.
pub(crate) type Unswept = HashMap<CqId, HashMap<QpId, usize>>;

impl Verbs {
    pub(crate) fn forget_completions(&mut self, cq: CqId, qp: QpId) {
        let held = self.cqs[cq].entries.len();
        if held > SWEPT_AT_ONCE || self.unswept.contains_key(&cq) {
            self.unswept.entry(cq).or_default().insert(qp, held);
        } else {
            self.remove_completions(cq, |owner, _| owner == qp);
        }
    }

    /// Must come before entries are counted or taken from any CQ, or free slots in any SRQ.
    #[inline(always)]
    pub(crate) fn sweep(&mut self) {
        if !self.unswept.is_empty() {
            self.sweep_all();
        }
    }

    #[cold]
    fn sweep_all(&mut self) {
        for (cq, owners) in std::mem::take(&mut self.unswept) {
            self.remove_completions(cq, |owner, place| owners.get(&owner).is_some_and(|&end| place < end));
        }
    }

    fn remove_completions(&mut self, cq: CqId, is_void: impl Fn(QpId, usize) -> bool) {
        let mut places = 0..;
        self.cqs[cq].entries.retain(|entry| {
            let is_void = places.next().is_some_and(|place| is_void(entry.qp, place));
            // The queue pair's own slots were all freed when it was reset.
            if is_void && matches!(entry.frees, Frees::Shared { .. }) {
                entry.frees.free(entry.qp, &mut self.qps, &mut self.srqs);
            }
            !is_void
        });
    }
}
