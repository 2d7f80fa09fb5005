//! Reaching private pages whatever `mprotect` has made of them, as a card does.
#![allow(unsafe_code)]

use std::ptr;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use crate::memory::bytes::{Sink, Source};
use crate::process::fork::PrivateFd;

/// What the program's mapping allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Protection {
    NoAccess,
    ReadOnly,
    Open,
}

impl Protection {
    pub(super) fn allows(self, write: bool) -> bool {
        self >= if write { Self::Open } else { Self::ReadOnly }
    }

    /// Fills `to` from `address`.
    pub(super) fn read(self, address: usize, to: Sink<'_>) -> Result<(), Errno> {
        // SAFETY: the view is only read, and by a guarded copy.
        let from = unsafe { Source::from_raw(ptr::with_exposed_provenance(address), to.len()) };
        if self.allows(false) && to.try_copy_from(from) {
            return Ok(());
        }
        // SAFETY: a sink may be written.
        unsafe { force(libc::SYS_pread64, &open_memory()?, to.as_source(), address) }
    }

    /// Copies `from` to `address`, and the last word last.
    ///
    /// # Safety
    /// Those bytes are the device's to write.
    pub(super) unsafe fn write(self, address: usize, from: Source<'_>) -> Result<(), Errno> {
        // SAFETY: as the caller promises.
        let to = unsafe { Sink::from_raw(ptr::with_exposed_provenance_mut(address), from.len()) };
        if self.allows(true) && to.try_copy_in_order_from(from) {
            return Ok(());
        }
        let (memory, (body, last)) = (open_memory()?, from.split_at(from.len().saturating_sub(8)));
        // SAFETY: as the caller promises.
        unsafe {
            force(libc::SYS_pwrite64, &memory, body, address)?;
            force(libc::SYS_pwrite64, &memory, last, address + body.len())
        }
    }
}

/// Accesses through this file ignore the protection of private pages.
fn open_memory() -> Result<PrivateFd, Errno> {
    PrivateFd::open(|| rustix::fs::open("/proc/thread-self/mem", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty()))
}

/// # Safety
/// `call` is `pread` or `pwrite`, and what it overwrites may be overwritten.
unsafe fn force(
    call: libc::c_long,
    memory: &PrivateFd,
    mut buffer: Source<'_>,
    mut address: usize,
) -> Result<(), Errno> {
    use std::os::fd::{AsFd, AsRawFd};
    while !buffer.is_empty() {
        // SAFETY: as the caller promises. The raw call is no cancellation point, and needs no slice.
        match unsafe { libc::syscall(call, memory.as_fd().as_raw_fd(), buffer.as_ptr(), buffer.len(), address) } {
            done @ 1.. => (buffer, address) = (buffer.split_at(done as usize).1, address + done as usize),
            _ => return Err(Errno::FAULT),
        }
    }
    Ok(())
}
