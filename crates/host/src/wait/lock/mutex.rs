//! A mutex that knows its holder, so that a thread which comes back for it is told, and not hung.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::time::Instant;

use rustix::thread::futex;

/// Most holders are done sooner than a sleeper could be woken.
const SPINS: usize = 100;

#[derive(Default)]
pub(super) struct Mutex {
    /// The thread that has it, or 0.
    holder: AtomicUsize,
    /// 1 if a thread may be asleep on this word.
    has_sleepers: AtomicU32,
}

impl Mutex {
    pub(super) fn is_held_by(&self, thread: usize) -> bool {
        self.holder.load(Relaxed) == thread
    }

    pub(super) fn try_lock(&self, thread: usize) -> bool {
        self.holder.compare_exchange(0, thread, SeqCst, SeqCst).is_ok()
    }

    /// Returns false at `deadline`.
    pub(super) fn lock(&self, thread: usize, deadline: Option<Instant>) -> bool {
        for _ in 0..SPINS {
            if self.is_held_by(0) && self.try_lock(thread) {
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
                left => left.flatten().and_then(|left| left.try_into().ok()),
            };
            let _ = futex::wait(&self.has_sleepers, futex::Flags::PRIVATE, 1, left.as_ref());
        }
    }

    pub(super) fn unlock(&self) {
        self.holder.store(0, SeqCst);
        if self.has_sleepers.load(SeqCst) == 1 && self.has_sleepers.swap(0, SeqCst) == 1 {
            let _ = futex::wake(&self.has_sleepers, futex::Flags::PRIVATE, 1);
        }
    }
}
