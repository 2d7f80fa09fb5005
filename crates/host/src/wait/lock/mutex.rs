//! A mutex that knows its holder, so that a thread which comes back for it is told, and not hung.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Instant;

use super::system::{self, AtomicU32, AtomicUsize, SPINS};

#[derive(Default)]
pub(super) struct Mutex {
    /// The thread that has it, or 0.
    holder: AtomicUsize,
    /// 1 if a thread may be asleep on this word.
    has_sleepers: AtomicU32,
}

impl Mutex {
    pub(super) fn is_held(&self) -> bool {
        !self.is_held_by(0)
    }

    pub(super) fn is_held_by(&self, thread: usize) -> bool {
        self.holder.load(Relaxed) == thread
    }

    pub(super) fn try_lock(&self, thread: usize) -> bool {
        self.holder.compare_exchange(0, thread, SeqCst, SeqCst).is_ok()
    }

    /// Returns false at `deadline`.
    pub(super) fn lock(&self, thread: usize, deadline: Option<Instant>) -> bool {
        for _ in 0..SPINS {
            if !self.is_held() && self.try_lock(thread) {
                return true;
            }
            std::hint::spin_loop();
        }
        loop {
            // It stays set when we succeed, since we may have been woken in place of others.
            self.has_sleepers.store(1, SeqCst);
            if self.try_lock(thread) {
                return true;
            }
            let left = match deadline.map(|deadline| deadline.checked_duration_since(Instant::now())) {
                Some(None) => return false,
                left => left.flatten(),
            };
            system::futex_wait(&self.has_sleepers, 1, left);
        }
    }

    pub(super) fn unlock(&self) {
        self.holder.store(0, SeqCst);
        if self.has_sleepers.load(SeqCst) == 1 && self.has_sleepers.swap(0, SeqCst) == 1 {
            system::futex_wake_one(&self.has_sleepers);
        }
    }
}
