//! A count that a program can wait for on a descriptor.

use std::io::IoSliceMut;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::{self, ReadWriteFlags};

/// An eventfd that is readable while its count is above 0. Each read of 8 bytes lowers it by one.
/// Reading blocks, restarts after signals and obeys `O_NONBLOCK`, as the kernel's RDMA event files do.
#[derive(Debug)]
pub struct Semaphore(OwnedFd);

impl Semaphore {
    pub fn new() -> io::Result<Self> {
        eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::SEMAPHORE).map(Self)
    }

    /// Raises the count by one.
    pub fn post(&self) {
        let _ = io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Waits until the count is above 0, and lowers it by one.
    pub fn wait(&self) -> io::Result<()> {
        io::read(&self.0, &mut [0; 8]).map(drop)
    }

    /// Lowers the count by one, without blocking. It stays as it is if a reader was first, and
    /// before Linux 5.8, whose eventfd refuses `RWF_NOWAIT`.
    pub fn try_lower(&self) {
        let at_file_position = u64::MAX;
        let _ = io::preadv2(&self.0, &mut [IoSliceMut::new(&mut [0; 8])], at_file_position, ReadWriteFlags::NOWAIT);
    }
}

impl AsFd for Semaphore {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
