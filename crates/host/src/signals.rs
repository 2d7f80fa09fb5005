//! Leaving the host's signals to the host.
#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::ptr;
use std::thread::{Builder, JoinHandle};

use crate::last_thread::Ours;

/// Blocks signals in this thread until it is dropped.
struct Blocked {
    before: libc::sigset_t,
}

impl Blocked {
    fn new(signals: &libc::sigset_t) -> Self {
        let mut before = set_of(&[]);
        // SAFETY: both sets are initialised.
        unsafe { libc::pthread_sigmask(libc::SIG_BLOCK, signals, &raw mut before) };
        Self { before }
    }
}

impl Drop for Blocked {
    fn drop(&mut self) {
        // SAFETY: the set is initialised, and the old mask is not asked for.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &raw const self.before, ptr::null_mut()) };
    }
}

fn set_of(signals: &[libc::c_int]) -> libc::sigset_t {
    // SAFETY: all zeros is the empty set, and `sigaddset` checks each number.
    unsafe {
        let mut set = MaybeUninit::zeroed().assume_init();
        for &signal in signals {
            libc::sigaddset(&raw mut set, signal);
        }
        set
    }
}

/// Starts a thread that takes no signal but those that its own faults raise.
pub fn spawn_deaf(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    const FAULTS: [libc::c_int; 6] =
        [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGTRAP, libc::SIGSYS];
    let others: Vec<_> =
        (1..32).chain(libc::SIGRTMIN()..=libc::SIGRTMAX()).filter(|signal| !FAULTS.contains(signal)).collect();
    // The thread inherits the mask, so there is no moment at which it could take a signal.
    let _blocked = Blocked::new(&set_of(&others));
    Builder::new().name(name.to_owned()).spawn(|| {
        let _counted = Ours::enlist();
        body();
    })
}

/// Writes to standard error without raising SIGPIPE if nobody reads it.
pub(crate) fn write_to_stderr(bytes: &[u8]) {
    const KERNEL_SET_SIZE: usize = 8;
    let pipe = set_of(&[libc::SIGPIPE]);
    let _blocked = Blocked::new(&pipe);
    if rustix::io::retry_on_intr(|| rustix::io::write(io::stderr(), bytes)) == Err(rustix::io::Errno::PIPE) {
        let now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: the set and the timeout are initialised, and no siginfo is asked for. The raw
        // call is used because libc's is a cancellation point.
        unsafe { libc::syscall(libc::SYS_rt_sigtimedwait, &raw const pipe, 0usize, &raw const now, KERNEL_SET_SIZE) };
    }
}
