//! Keeping forks and short pieces of our work apart, without a lock that could deadlock.
//!
//! A `pthread_atfork` handler of the program may run after ours, and wait for a thread that is in a
//! verb. So work waits only for a fork that is getting on, and a fork waits only for so long.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicU32};
use std::time::{Duration, Instant};

use rustix::thread::gettid;

use crate::process::thread::sleep;

/// One fork in [`STATE`]. The bits below count the threads that work or wait to.
const FORK: u32 = 1 << 20;
const BETWEEN_LOOKS: Duration = Duration::from_micros(100);
const LONGEST_WAIT: Duration = Duration::from_secs(2);

static STATE: AtomicU32 = AtomicU32::new(0);
/// The thread that last began to fork.
static FORKER: AtomicI32 = AtomicI32::new(0);

fn wait_until(mut is_done: impl FnMut() -> bool) -> bool {
    let began = Instant::now();
    while !is_done() {
        if began.elapsed() > LONGEST_WAIT {
            return false;
        }
        sleep(BETWEEN_LOOKS);
    }
    true
}

pub(super) fn begin_fork() {
    if !wait_until(|| {
        STATE.fetch_update(SeqCst, SeqCst, |state| state.is_multiple_of(FORK).then_some(state + FORK)).is_ok()
    }) {
        STATE.fetch_add(FORK, SeqCst);
    }
    FORKER.store(gettid().as_raw_pid(), SeqCst);
}

pub(super) fn end_fork() {
    STATE.fetch_sub(FORK, SeqCst);
}

pub(super) fn is_forking() -> bool {
    STATE.load(SeqCst) >= FORK
}

/// For a child, which has none of the other threads.
pub(super) fn reset() {
    STATE.store(0, SeqCst);
}

/// Whether `thread` waits for a lock. Within the system call, a thread that forks never has this state.
fn is_asleep(thread: i32) -> bool {
    let stat = std::fs::read(format!("/proc/self/task/{thread}/stat")).unwrap_or_default();
    stat.rsplit(|&byte| byte == b')').next().is_some_and(|fields| fields.starts_with(b" S"))
}

/// Holds forks back until it is dropped.
pub(super) struct Work(());

impl Work {
    pub(super) fn begin() -> Self {
        if STATE.fetch_add(1, SeqCst) >= FORK {
            let mut was_asleep = false;
            wait_until(|| {
                let forker = FORKER.load(SeqCst);
                !is_forking() || forker == gettid().as_raw_pid() || {
                    let is_asleep = is_asleep(forker);
                    std::mem::replace(&mut was_asleep, is_asleep) && is_asleep
                }
            });
        }
        Self(())
    }
}

impl Drop for Work {
    fn drop(&mut self) {
        // A child may have been reset in between.
        let _ = STATE.fetch_update(SeqCst, SeqCst, |state| (!state.is_multiple_of(FORK)).then(|| state - 1));
    }
}
