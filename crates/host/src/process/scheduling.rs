//! Keeping our threads running whatever the program's threads do with their processors.
//!
//! A real-time thread that polls or spins lets no lesser thread run. So ours may use every processor,
//! and stay one priority above the program's, as the thread of a card's interrupt would.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::os::unix::thread::JoinHandleExt;
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Mutex, PoisonError};
use std::thread::JoinHandle;

use libc::{SCHED_FIFO, SCHED_OTHER, pthread_t};
use rustix::thread::sched_getaffinity;

use crate::process::fork::{self, Process};
use crate::process::glibc;

/// The highest real-time priority that the program is known to use, or 0.
static HIGHEST: AtomicI32 = AtomicI32::new(0);

/// Our threads that are running. None can end while `visit` runs.
fn with_threads(visit: impl FnOnce(&mut Vec<(Process, usize)>)) {
    static THREADS: Mutex<Vec<(Process, usize)>> = Mutex::new(Vec::new());
    fork::without_fork(|| {
        let mut threads = THREADS.lock().unwrap_or_else(PoisonError::into_inner);
        threads.retain(|(owner, _)| owner.is_current());
        visit(&mut threads);
        // A leak checker finds nothing once the last has ended.
        threads.shrink_to_fit();
    });
}

fn this_thread() -> usize {
    // SAFETY: it has no preconditions.
    unsafe { libc::pthread_self() as usize }
}

fn policy() -> c_int {
    // SAFETY: it only asks about the calling thread.
    unsafe { libc::syscall(libc::SYS_sched_getscheduler, 0) as c_int & !libc::SCHED_RESET_ON_FORK }
}

/// Whether the calling thread keeps its processor until it sleeps, whoever else wants it.
pub fn is_real_time() -> bool {
    [SCHED_FIFO, libc::SCHED_RR].contains(&policy())
}

/// Does nothing, and returns false, where that is not allowed.
fn schedule(thread: pthread_t, policy: c_int, priority: c_int) -> bool {
    type Function = unsafe extern "C" fn(pthread_t, c_int, *const libc::sched_param) -> c_int;
    // SAFETY: that is the function's type, all zeros is a valid parameter, and no caller's thread has been joined.
    unsafe {
        let mut parameter: libc::sched_param = std::mem::zeroed();
        parameter.sched_priority = priority;
        std::mem::transmute::<*const (), Function>(set_parameters())(thread, policy, &raw const parameter) == 0
    }
}

/// glibc's own, since the drop-in library would take a call of the exported one for the program's.
/// A library asks for it in a constructor.
pub fn set_parameters() -> *const () {
    static FUNCTION: glibc::Function = glibc::Function::new(c"pthread_setschedparam");
    FUNCTION.address(libc::pthread_setschedparam as _)
}

fn outrank_program(thread: pthread_t) -> bool {
    let highest = HIGHEST.load(Ordering::SeqCst);
    highest > 0 && schedule(thread, SCHED_FIFO, highest + 1)
}

/// The program gives one of its threads this real-time priority.
pub fn note_priority(priority: c_int) {
    const TOP: c_int = 99;
    if (1..TOP).contains(&priority) && HIGHEST.fetch_max(priority, Ordering::SeqCst) < priority {
        with_threads(|threads| threads.iter().for_each(|&(_, thread)| _ = outrank_program(thread as pthread_t)));
    }
}

/// For the creator of a thread of ours, since behind a real-time creator the thread would never get to it.
pub(crate) fn set_free(thread: &JoinHandle<()>) {
    let thread = thread.as_pthread_t() as pthread_t;
    unpin(thread);
    let mut is_ours = false;
    with_threads(|threads| is_ours = threads.iter().any(|&(_, thread)| thread == this_thread()));
    let mut priority: c_int = 0;
    // SAFETY: the kernel's parameter is one `int`.
    if !is_ours && is_real_time() && unsafe { libc::syscall(libc::SYS_sched_getparam, 0, &raw mut priority) } == 0 {
        note_priority(priority);
    }
    // Where it cannot be above the program, an ordinary thread at least gets another processor.
    let is_behind_creator = priority > HIGHEST.load(Ordering::SeqCst);
    if (is_behind_creator || !outrank_program(thread)) && policy() != SCHED_OTHER {
        schedule(thread, SCHED_OTHER, 0);
    }
}

/// A pinned thread may become real-time at any moment, so its processors are never enough.
fn unpin(thread: pthread_t) {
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

/// Keeps the calling thread above the program's, until it is dropped.
pub(crate) struct Outranking(());

impl Outranking {
    pub(crate) fn begin() -> Self {
        with_threads(|threads| {
            threads.push((Process::current(), this_thread()));
            outrank_program(this_thread() as pthread_t);
        });
        Self(())
    }
}

impl Drop for Outranking {
    fn drop(&mut self) {
        with_threads(|threads| threads.retain(|&(_, thread)| thread != this_thread()));
    }
}
