//! Pages that the program is about to give up, kept alive at an address of our own.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::io::Errno;
use rustix::mm::{self, MapFlags, MprotectFlags, MremapFlags, MsyncFlags, ProtFlags};

use super::Protection;
use crate::memory::address_space::{self, out_of_the_way};
use crate::memory::bytes::{Sink, Source};

/// Up to here a copy costs less than a move, and adds no mapping of its own: the kernel merges it
/// with its neighbours, and a process has only about 65,000.
const WORTH_MOVING: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Method {
    /// A second mapping of the same shared pages.
    Alias,
    /// The pages themselves, from a mapping that has this protection. That is left empty.
    Move(Protection),
    Copy(Protection),
}

#[derive(Debug)]
pub struct Kept {
    start: usize,
    /// Where the program has, or had, them.
    origin: Range<usize>,
    method: Method,
    is_written: AtomicBool,
}

/// Whether the page at `address` is mapped shared. It needs no procfs.
pub(super) fn is_shared(address: usize) -> bool {
    Kept::alias(address..address + rustix::param::page_size()).is_ok()
}

impl Kept {
    fn at(start: *mut c_void, origin: Range<usize>, method: Method) -> Self {
        Self { start: start.expose_provenance(), origin, method, is_written: AtomicBool::new(false) }
    }

    /// A card has its rights from the time of registration, whatever the mapping's are now.
    fn opened(self) -> Self {
        // SAFETY: the mapping is ours.
        let protect = |rights| unsafe { mm::mprotect(self.pointer(), self.origin.len(), rights) };
        let _ = protect(MprotectFlags::READ | MprotectFlags::WRITE).or_else(|_| protect(MprotectFlags::READ));
        self
    }

    fn pointer(&self) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.start)
    }

    /// Maps shared pages once more. They lie in what was one mapping.
    pub(super) fn alias(origin: Range<usize>) -> Result<Self, Errno> {
        let (from, len) = (ptr::with_exposed_provenance_mut(origin.start), origin.len());
        let kept = Self::at(anonymous(len)?, origin, Method::Alias);
        // SAFETY: with an old size of 0 nothing is unmapped, and the mapping that is replaced is ours.
        unsafe { mm::mremap_fixed(from, 0, len, MremapFlags::MAYMOVE, kept.pointer()) }?;
        Ok(kept.opened())
    }

    /// Zeroed pages that stand for no others.
    pub(super) fn blank(len: usize) -> Result<Self, Errno> {
        Ok(Self::at(anonymous(len)?, 0..len, Method::Alias))
    }

    /// Takes private pages out of their mapping, or copies them where that is cheaper or refused.
    ///
    /// # Safety
    /// The program has no more use for their contents, unless [`Self::put_back`] follows.
    pub(super) unsafe fn take(origin: Range<usize>, protection: Protection) -> Result<Self, Errno> {
        let (from, len) = (ptr::with_exposed_provenance_mut::<c_void>(origin.start), origin.len());
        // SAFETY: without MS_SYNC this only looks the range up.
        let is_locked = || unsafe { mm::msync(from, len, MsyncFlags::INVALIDATE) } == Err(Errno::BUSY);
        // A move would unlock the program's whole mapping.
        if len > WORTH_MOVING && !is_locked() {
            let flags = (MremapFlags::MAYMOVE | MremapFlags::DONTUNMAP).bits() as usize;
            // SAFETY: the kernel picks the new address, and the caller gives up the contents. With
            // this flag it takes a hint as its fifth argument, which the wrappers leave unset.
            let moved = unsafe { libc::syscall(libc::SYS_mremap, from, len, len, flags, out_of_the_way(len)) };
            if moved != -1 {
                return Ok(Self::at(
                    ptr::with_exposed_provenance_mut(moved as usize),
                    origin,
                    Method::Move(protection),
                )
                .opened());
            }
        }
        Self::copy(origin, protection)
    }

    pub(super) fn copy(origin: Range<usize>, protection: Protection) -> Result<Self, Errno> {
        let kept = Self::at(anonymous(origin.len())?, origin, Method::Copy(protection));
        // SAFETY: the new mapping is ours and as long.
        protection.read(kept.origin.start, unsafe { Sink::from_raw(kept.pointer().cast(), kept.origin.len()) })?;
        Ok(kept)
    }

    /// Undoes the keeping, after a call that has failed and left the program's mapping in place.
    ///
    /// # Safety
    /// The mapping at the origin, if there is one, is the one that the pages came from.
    pub unsafe fn put_back(&self) -> Result<(), Errno> {
        if !address_space::is_mapped(self.origin()) {
            return Err(Errno::NOMEM);
        }
        let protection = match self.method {
            Method::Move(protection) => protection,
            Method::Copy(protection) if self.is_written.load(Ordering::Relaxed) => protection,
            _ => return Ok(()),
        };
        // SAFETY: the source is our mapping, and the program's gets back its own bytes.
        unsafe { protection.write(self.origin.start, Source::from_raw(self.pointer().cast(), self.origin.len())) }
    }

    pub(super) fn note_write(&self) {
        self.is_written.store(true, Ordering::Relaxed);
    }

    pub fn range(&self) -> Range<usize> {
        self.start..self.start + self.origin.len()
    }

    pub fn origin(&self) -> Range<usize> {
        self.origin.clone()
    }
}

fn anonymous(len: usize) -> Result<*mut c_void, Errno> {
    let (rights, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
    // SAFETY: the address is only a hint, so nothing is replaced.
    unsafe { mm::mmap_anonymous(out_of_the_way(len), len, rights, flags) }
}

impl Drop for Kept {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and each run that lies in it holds a reference.
        let _ = unsafe { mm::munmap(self.pointer(), self.origin.len()) };
    }
}
