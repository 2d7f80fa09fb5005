//! Keeping a forked child out of its parent's business.
//!
//! A child that held our sockets would hide its parent's death from every peer, so they are
//! closed in the child, and whatever it inherited can tell that it is stale.
#![allow(unsafe_code)]

mod gate;

use std::collections::BTreeSet;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use gate::Work;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

/// What belongs to one process of a family. It is never freed, and a child makes its own.
struct Generation {
    process: Process,
    descriptors: Mutex<BTreeSet<RawFd>>,
    /// Keeps a leak checker content.
    _parent: *const Generation,
}

/// NULL, or a leaked box.
static LATEST: AtomicPtr<Generation> = AtomicPtr::new(ptr::null_mut());

impl Generation {
    fn latest() -> Option<&'static Self> {
        // SAFETY: see `LATEST`.
        unsafe { LATEST.load(Ordering::Acquire).as_ref() }
    }

    fn current() -> &'static Self {
        loop {
            match Self::latest() {
                Some(latest) if latest.process.is_current() => return latest,
                parent => Self::succeed(parent),
            }
        }
    }

    #[cold]
    fn succeed(parent: Option<&'static Self>) {
        watch();
        // A handler of the program has come before ours in the child, and calls a verb.
        if gate::is_forking() {
            in_child();
        }
        let parent = parent.map_or(ptr::null(), ptr::from_ref);
        let new =
            Box::into_raw(Box::new(Self { process: Process::new(), descriptors: Mutex::default(), _parent: parent }));
        if LATEST.compare_exchange(parent.cast_mut(), new, Ordering::AcqRel, Ordering::Acquire).is_err() {
            // SAFETY: another thread came first, so nobody else has seen this box.
            drop(unsafe { Box::from_raw(new) });
        }
    }

    fn descriptors(&self) -> MutexGuard<'_, BTreeSet<RawFd>> {
        self.descriptors.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Registers our handlers. The earlier that is, the fewer of the program's run inside them.
pub fn watch() {
    static IS_WATCHING: AtomicBool = AtomicBool::new(false);
    if !IS_WATCHING.swap(true, Ordering::Relaxed) {
        // SAFETY: the handlers are plain functions, and glibc drops them if we are unloaded.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    }
}

/// The process whose fork is in progress.
static FORKING: AtomicU32 = AtomicU32::new(0);

extern "C" fn before_fork() {
    FORKING.store(std::process::id(), Ordering::SeqCst);
    gate::begin_fork();
}

extern "C" fn in_parent() {
    gate::end_fork();
}

/// Does nothing the second time, or in the parent.
extern "C" fn in_child() {
    let latest = Generation::latest();
    let is_wiped = latest.is_some_and(|latest| !latest.process.is_current());
    if !gate::is_forking() || !is_wiped && FORKING.load(Ordering::SeqCst) == std::process::id() {
        return;
    }
    gate::reset();
    let Some(parent) = latest else { return };
    parent.process.0.store(false, Ordering::Relaxed);
    for fd in parent.descriptors.try_lock().map(|mut held| std::mem::take(&mut *held)).unwrap_or_default() {
        // SAFETY: the descriptor is a `PrivateFd`'s, which from now on is stale and leaves it alone.
        unsafe { rustix::io::close(fd) };
    }
}

/// Names the process in which something was made, by a flag that is true only there.
#[derive(Clone, Copy, Debug)]
pub struct Process(&'static AtomicBool);

impl PartialEq for Process {
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self.0, other.0)
    }
}

impl Eq for Process {}

impl Process {
    /// The kernel clears the flag in a child, before any handler runs and also where none does.
    /// Where it cannot, our handler does.
    fn new() -> Self {
        let (size, rights) = (rustix::param::page_size(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the page is new and is never unmapped, and zero is a valid flag.
        let flag: &AtomicBool = unsafe {
            match mm::mmap_anonymous(ptr::null_mut(), size, rights, MapFlags::PRIVATE) {
                Ok(page) => {
                    let _ = mm::madvise(page, size, Advice::LinuxWipeOnFork);
                    &*page.cast()
                }
                Err(_) => Box::leak(Box::default()),
            }
        };
        flag.store(true, Ordering::Relaxed);
        Self(flag)
    }

    pub fn current() -> Self {
        Generation::current().process
    }

    /// False in a forked child, for what its parent made.
    #[inline]
    pub fn is_current(self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

/// Runs `work`, which is short, while no thread forks, so that a child does not inherit a lock that it takes.
pub fn without_fork<T>(work: impl FnOnce() -> T) -> T {
    Process::current();
    let _work = Work::begin();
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
        without_fork(|| {
            let (fd, generation) = (above_standard_streams(open()?).into_raw_fd(), Generation::current());
            generation.descriptors().insert(fd);
            Ok(Self { fd, owner: generation.process })
        })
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
            let _work = Work::begin();
            Generation::current().descriptors().remove(&self.fd);
            // SAFETY: we own the descriptor, and nothing borrows it any longer.
            unsafe { rustix::io::close(self.fd) };
        }
    }
}
