//! Keeping a forked child out of its parent's business.
//!
//! A child that held our sockets would hide its parent's death from every peer, so they are
//! closed in the child, and whatever it inherited can tell that it is stale.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

type Descriptors = MutexGuard<'static, BTreeSet<RawFd>>;

static FORKS: AtomicU64 = AtomicU64::new(0);
static PRIVATE: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

thread_local! {
    static HELD_OVER_FORK: RefCell<Option<Descriptors>> = const { RefCell::new(None) };
}

fn descriptors() -> Descriptors {
    PRIVATE.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    let _ = HELD_OVER_FORK.try_with(|held| held.replace(Some(descriptors())));
}

extern "C" fn in_parent() {
    let _ = HELD_OVER_FORK.try_with(RefCell::take);
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    let held = HELD_OVER_FORK.try_with(RefCell::take).ok().flatten();
    for fd in held.map(|mut held| std::mem::take(&mut *held)).unwrap_or_default() {
        // SAFETY: the descriptor is a `PrivateFd`'s, which from now on is stale and leaves it alone.
        unsafe { rustix::io::close(fd) };
    }
}

/// Names the process in which something was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process(u64);

impl Process {
    pub fn current() -> Self {
        static WATCH: Once = Once::new();
        WATCH.call_once(|| {
            // SAFETY: the handlers are plain functions, and glibc drops them if we are unloaded.
            unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        });
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// False in a forked child, for what its parent made.
    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Ordering::Relaxed)
    }
}

/// Runs `work` while no thread can fork, so that a child never inherits a lock that it takes.
/// `work` must not open or drop a [`PrivateFd`].
pub fn without_fork<T>(work: impl FnOnce() -> T) -> T {
    Process::current();
    let _held = descriptors();
    work()
}

/// A descriptor that is closed in a forked child. Its owner must not use it there.
#[derive(Debug)]
pub struct PrivateFd {
    fd: RawFd,
    owner: Process,
}

impl PrivateFd {
    /// Takes the descriptor that `open` returns, with no fork in between.
    pub fn open<E>(open: impl FnOnce() -> Result<OwnedFd, E>) -> Result<Self, E> {
        let owner = Process::current();
        let mut private = descriptors();
        let fd = above_standard_streams(open()?).into_raw_fd();
        private.insert(fd);
        Ok(Self { fd, owner })
    }
}

/// A daemon that closed its standard streams may reopen them, or print to them, later.
fn above_standard_streams(fd: OwnedFd) -> OwnedFd {
    if fd.as_raw_fd() > 2 { fd } else { rustix::io::fcntl_dupfd_cloexec(&fd, 3).unwrap_or(fd) }
}

impl AsFd for PrivateFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        assert!(self.owner.is_current(), "a descriptor of the parent was used after fork");
        // SAFETY: in the process that opened it, the descriptor stays open until `self` drops.
        unsafe { BorrowedFd::borrow_raw(self.fd) }
    }
}

impl Drop for PrivateFd {
    fn drop(&mut self) {
        if self.owner.is_current() {
            let mut private = descriptors();
            private.remove(&self.fd);
            // SAFETY: we own the descriptor, and nothing borrows it any longer.
            unsafe { rustix::io::close(self.fd) };
        }
    }
}
