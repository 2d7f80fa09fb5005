//! Telling whether the program is polling, and so needs no help from the progress thread.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

/// Written under the adapter's lock, and read without it so that looking disturbs nobody.
#[derive(Debug, Default)]
pub(crate) struct Attendance {
    score: AtomicU32,
    /// The program has armed a completion queue, and may go to sleep.
    leaving: AtomicBool,
}

impl Attendance {
    /// What one poll that found work scores, or as many that found none.
    const ENOUGH: u32 = 16;

    #[inline]
    pub(crate) fn polled(&self, found_work: bool) {
        let points = if found_work { Self::ENOUGH } else { 1 };
        self.score.store(self.score.load(Ordering::Relaxed).wrapping_add(points), Ordering::Relaxed);
    }

    pub(crate) fn may_sleep(&self) {
        self.leaving.store(true, Ordering::Relaxed);
    }

    /// Whether the program has attended since the look that left `last_score`.
    pub(crate) fn look(&self, last_score: &mut u32) -> bool {
        let score = self.score.load(Ordering::Relaxed);
        let points = score.wrapping_sub(std::mem::replace(last_score, score));
        !self.leaving.swap(false, Ordering::Relaxed) && points >= Self::ENOUGH
    }

    /// Whether [`Self::may_sleep`] was called since the last look.
    pub(crate) fn is_leaving(&self) -> bool {
        self.leaving.load(Ordering::Relaxed)
    }
}
