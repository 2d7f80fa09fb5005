//! Several alarms on one timer, so that a worker sets its own without writing what other workers read.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, PoisonError};

use super::system::{AtomicU64, Mutex, Timer};

const UNSET: u64 = u64::MAX;

#[derive(Debug)]
struct Shared {
    timer: Timer,
    /// What the timer is set to: the earliest of the alarms.
    expiry: Mutex<u64>,
}

#[derive(Debug)]
pub(super) struct Alarm {
    shared: Arc<Shared>,
    due: AtomicU64,
}

impl Alarm {
    pub(super) fn new(timer: Timer) -> Self {
        Self { shared: Arc::new(Shared { timer, expiry: Mutex::new(UNSET) }), due: AtomicU64::new(UNSET) }
    }

    /// One more on the same timer.
    pub(super) fn another(&self) -> Self {
        Self { shared: Arc::clone(&self.shared), due: AtomicU64::new(UNSET) }
    }

    pub(super) fn timer(&self) -> &Timer {
        &self.shared.timer
    }

    /// The caller holds a lock that the woken thread takes before it looks for what is due.
    pub(super) fn ring_by(&self, due: u64) {
        if due < self.due.load(Relaxed) {
            self.due.fetch_min(due, Relaxed);
            self.expire_by(due);
        }
    }

    /// Needs no lock: it always writes, so [`Self::has_rung`] acquires what the caller has stored.
    pub(super) fn ring_now(&self) {
        self.due.swap(0, Release);
        self.expire_by(0);
    }

    pub(super) fn silence(&self) {
        let mut expiry = self.shared.expiry.lock().unwrap_or_else(PoisonError::into_inner);
        self.timer().drain();
        *expiry = UNSET;
    }

    pub(super) fn has_rung(&self, now: u64) -> bool {
        let due = self.due.load(Relaxed);
        if due <= now {
            self.due.swap(UNSET, Acquire);
        } else if due != UNSET {
            self.expire_by(due);
        }
        due <= now
    }

    #[inline(never)]
    fn expire_by(&self, due: u64) {
        let mut expiry = self.shared.expiry.lock().unwrap_or_else(PoisonError::into_inner);
        if due < *expiry {
            *expiry = due;
            self.timer().set(due);
        }
    }
}
