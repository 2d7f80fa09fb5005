//! What is known of the threads that use one worker, where others can read it without the worker's lock.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};

#[derive(Default)]
pub(crate) struct Activity {
    pub(crate) detector: PollDetector,
    pub(crate) idling: Idling,
    pub(crate) owner: Owner,
}

/// Tells whether the program is polling, and so needs no help from the progress thread.
/// It is written under the worker's lock.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct PollDetector {
    score: AtomicU32,
    /// The score when traffic was last set to wake the progress thread.
    score_when_left: AtomicU32,
    /// The program has armed a completion queue, and may go to sleep.
    leaving: AtomicBool,
}

impl PollDetector {
    /// What one poll that found work scores, or as many that found none.
    const ENOUGH: u32 = 16;

    #[inline(always)]
    pub(crate) fn polled(&self, found_work: bool) {
        let points = if found_work { Self::ENOUGH } else { 1 };
        self.score.store(self.score.load(Relaxed).wrapping_add(points), Relaxed);
    }

    pub(crate) fn may_sleep(&self) {
        self.score_when_left.store(self.score.load(Relaxed), Relaxed);
        self.leaving.store(true, Release);
    }

    /// Whether there has been a poll since [`Self::may_sleep`].
    pub(crate) fn has_returned(&self) -> bool {
        self.score.load(Relaxed) != self.score_when_left.load(Relaxed)
    }

    /// Whether the program has been polling since the look that left `last_score`.
    pub(crate) fn look(&self, last_score: &mut u32) -> bool {
        // In this order, so that polls from before the arming do not count at the next look.
        let (is_leaving, score) = (self.leaving.swap(false, Acquire), self.score.load(Relaxed));
        let points = score.wrapping_sub(std::mem::replace(last_score, score));
        !is_leaving && points >= Self::ENOUGH
    }

    /// Whether [`Self::may_sleep`] was called since the last look.
    pub(crate) fn is_leaving(&self) -> bool {
        self.leaving.load(Relaxed)
    }
}

/// What a poll that finds nothing leaves for the next one. These are only hints, so races do no harm.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Idling {
    /// Polls in a row that have found neither a completion nor any work.
    pub(crate) in_vain: AtomicU32,
    pub(crate) empty_polls: AtomicU32,
    /// The next poll has something to do before it looks.
    pub(crate) is_due: AtomicBool,
    pub(crate) owes_yield: AtomicBool,
    /// How many more polls in vain are each followed by a yield, because other waiting threads share the processor.
    pub(crate) prompt_yields: AtomicU32,
    /// The other workers that have lately had work when they were helped.
    pub(crate) busy_siblings: AtomicU64,
}

/// The thread that last polled or armed one of the worker's CQs; or until one has, the one that made its queue pairs.
/// It seldom changes, so other threads can keep it in their caches.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Owner(AtomicUsize);

impl Owner {
    /// Marks a thread that has not polled. Threads' ids are even.
    const PRESUMED: usize = 1;

    #[inline(always)]
    pub(crate) fn claim(&self, thread: usize) {
        if self.0.load(Relaxed) != thread {
            self.0.store(thread, Relaxed);
        }
    }

    pub(crate) fn presume(&self, thread: usize) {
        self.0.store(thread | Self::PRESUMED, Relaxed);
    }

    pub(crate) fn is(&self, thread: usize) -> bool {
        self.0.load(Relaxed) & !Self::PRESUMED == thread
    }

    /// Claims a worker that nobody polls, and says whether `thread` now has it.
    pub(crate) fn adopt(&self, thread: usize) -> bool {
        if self.0.load(Relaxed) & Self::PRESUMED != 0 {
            self.claim(thread);
        }
        self.is(thread)
    }
}
