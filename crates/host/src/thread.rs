//! Threads of our own, which stand for a card: it takes no signals, and does its work however busy
//! the processor of the program's thread is.
#![allow(unsafe_code)]

use std::io;
use std::os::unix::thread::JoinHandleExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::{Builder, JoinHandle};
use std::time::Duration;

use rustix::thread::{nanosleep, sched_getaffinity};

use crate::diagnostics::Diagnostics;
use crate::fork::{self, Process};
use crate::last_thread::Ours;
use crate::signals::{Blocked, Mask};

/// Starts a thread that takes no signal but those that its own faults raise, and that the caller
/// cannot starve. This calls the program's allocator, so not under a device's lock.
pub fn spawn_deaf(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    // The thread inherits the mask, so there is no moment at which it could take a signal.
    let _blocked = Blocked::new(Mask::all() - Mask::FAULTS);
    let thread = Builder::new().name(name.to_owned()).spawn(|| {
        Mask::FAULTS.apply(libc::SIG_UNBLOCK);
        let _counted = Ours::enlist();
        body();
    })?;
    // The caller does this, since behind a real-time caller the thread would never get to it.
    unpin(thread.as_pthread_t() as _);
    outrank_caller(thread.as_pthread_t() as _);
    Ok(thread)
}

type Request = (Process, Box<dyn FnOnce() + Send>);

static REQUESTS: Mutex<Vec<Request>> = Mutex::new(Vec::new());
static HAS_REQUESTS: AtomicBool = AtomicBool::new(false);

fn with_requests<T>(visit: impl FnOnce(&mut Vec<Request>) -> T) -> T {
    fork::without_fork(|| {
        let mut requests = REQUESTS.lock().unwrap_or_else(PoisonError::into_inner);
        let result = visit(&mut requests);
        HAS_REQUESTS.store(!requests.is_empty(), Ordering::Relaxed);
        result
    })
}

/// [`spawn_deaf`] for the holder of a device's lock. The result is set by the next call of
/// [`start_requested`]: to `None` if the thread could not be started.
pub fn spawn_later(name: &'static str, body: impl FnOnce() + Send + 'static) -> Arc<OnceLock<Option<JoinHandle<()>>>> {
    let thread = Arc::new(OnceLock::new());
    let (wanted, diagnostics) = (Arc::downgrade(&thread), Diagnostics::current());
    let body = move || {
        let _scope = (diagnostics != Diagnostics::of_process()).then(|| diagnostics.enter());
        body();
    };
    let start = move || _ = wanted.upgrade().map(|thread| thread.set(spawn_deaf(name, body).ok()));
    with_requests(|requests| requests.push((Process::current(), Box::new(start))));
    thread
}

pub fn any_requested() -> bool {
    HAS_REQUESTS.load(Ordering::Relaxed)
}

/// A progress thread calls this whenever it is about to wait, and holds no lock.
pub fn start_requested() {
    if any_requested() {
        for (owner, start) in with_requests(std::mem::take) {
            if owner.is_current() { start() } else { std::mem::forget(start) }
        }
    }
}

/// Unlike libc's, it is no cancellation point. A signal may end it early.
pub fn sleep(span: Duration) {
    let _ = span.try_into().map(|span| nanosleep(&span));
}

/// A pinned thread may become real-time at any moment, so its processors are never enough.
fn unpin(thread: libc::pthread_t) {
    // SAFETY: any bits are a valid set, and the thread has not been joined.
    unsafe {
        let online = libc::sysconf(libc::_SC_NPROCESSORS_ONLN);
        if sched_getaffinity(None).is_ok_and(|allowed| libc::c_long::from(allowed.count()) < online) {
            // The kernel leaves out what the process's cpuset forbids.
            let all: libc::cpu_set_t = std::mem::transmute([u8::MAX; size_of::<libc::cpu_set_t>()]);
            libc::pthread_setaffinity_np(thread, size_of_val(&all), &raw const all);
        }
    }
}

fn policy() -> libc::c_int {
    // SAFETY: it only asks about the calling thread.
    unsafe { libc::syscall(libc::SYS_sched_getscheduler, 0) as libc::c_int & !libc::SCHED_RESET_ON_FORK }
}

/// Whether the calling thread keeps its processor until it sleeps, whoever else wants it.
pub fn is_real_time() -> bool {
    [libc::SCHED_FIFO, libc::SCHED_RR].contains(&policy())
}

/// One step above a real-time caller, as an interrupt's thread is. Where that is not allowed, an
/// ordinary thread at least gets another processor.
fn outrank_caller(thread: libc::pthread_t) {
    // SAFETY: all zeros is a valid parameter, and the thread has not been joined.
    unsafe {
        let ordinary: libc::sched_param = std::mem::zeroed();
        let mut above = ordinary;
        let has_outranked = is_real_time() && libc::syscall(libc::SYS_sched_getparam, 0, &raw mut above) == 0 && {
            above.sched_priority += 1;
            libc::pthread_setschedparam(thread, libc::SCHED_FIFO, &raw const above) == 0
        };
        if !has_outranked && policy() != libc::SCHED_OTHER {
            libc::pthread_setschedparam(thread, libc::SCHED_OTHER, &raw const ordinary);
        }
    }
}
