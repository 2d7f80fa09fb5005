//! `--strict`: bugs that a card lets pass until production.

mod buffers;
mod memory;
mod queues;

use self::buffers::Buffers;
pub(crate) use self::memory::LockedMemory;
use crate::ids::kind;
use crate::table::SideTable;
use crate::worker::verbs::Verbs;

#[derive(Default)]
pub(crate) struct Checker {
    buffers: Buffers,
    /// How many completions the work queues of each CQ can make at once.
    demand: SideTable<kind::Cq, u64>,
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
