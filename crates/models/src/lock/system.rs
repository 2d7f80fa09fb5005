//! Stands in for the lock's processor and kernel.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use loom::thread::Thread;

use crate::atomic::fence;
pub(super) use crate::atomic::{AtomicPtr, AtomicU32, AtomicUsize};
use crate::{Flaw, has_flaw};

/// Each holder of the mutex gets the bias, so that it changes hands as often as it can.
pub(super) const STREAK: u32 = 1;
pub(super) const SPINS: usize = 1;

pub(super) fn admit_thread() {}

pub(super) fn this_thread() -> usize {
    static NEXT: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(2);
    loom::thread_local!(static ADDRESS: usize = NEXT.fetch_add(1, Relaxed));
    ADDRESS.with(|&address| address)
}

pub(super) fn register_barrier() -> bool {
    true
}

pub(super) fn light_barrier() {
    if !has_flaw(Flaw::NoLightBarrier) {
        fence(SeqCst);
    }
}

pub(super) fn heavy_barrier() -> bool {
    if !has_flaw(Flaw::NoHeavyBarrier) {
        fence(SeqCst);
    }
    true
}

pub(super) fn pause(_tries: u64) {
    loom::thread::yield_now();
}

loom::lazy_static! {
    /// One queue serves all words, since no model has sleepers on two. loom switches threads only at its own
    /// operations, so each use is one step with the access to the word before it, as in the kernel.
    static ref SLEEPERS: Mutex<VecDeque<Thread>> = Mutex::default();
}

pub(super) fn futex_wait(word: &AtomicU32, expected: u32, _timeout: Option<Duration>) {
    if word.fetch_add(0, Relaxed) == expected {
        SLEEPERS.lock().unwrap().push_back(loom::thread::current());
        loom::thread::park();
    }
}

pub(super) fn futex_wake_one(word: &AtomicU32) {
    word.fetch_add(0, Relaxed);
    let sleeper = SLEEPERS.lock().unwrap().pop_front();
    sleeper.filter(|_| !has_flaw(Flaw::NoFutexWake)).inspect(Thread::unpark);
}
