//! One of the four rings that an AF_XDP socket shares with the kernel.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::os::fd::AsFd;
use std::ptr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use nicless_host::process::fork::Process;
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::net::xdp::{XdpDesc, XdpRingFlags, XdpRingOffset};

/// What a ring holds. Both kinds are plain numbers, so any bits are valid.
pub(super) trait Entry: Copy {}
impl Entry for u64 {}
impl Entry for XdpDesc {}

/// We are either its producer or its consumer. It has an entry for every frame, so it is never full.
pub(super) struct Ring<T> {
    start: *mut u8,
    layout: XdpRingOffset,
    entries: u32,
    /// Our cursor, which the kernel sees once it is published.
    cursor: u32,
    owner: Process,
    entry: PhantomData<T>,
}

// SAFETY: the mapping belongs to no thread, and `&self` only loads atomics.
unsafe impl<T> Send for Ring<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Ring<T> {}

impl<T> Ring<T> {
    fn size(layout: XdpRingOffset, entries: u32) -> usize {
        layout.desc as usize + entries as usize * size_of::<T>()
    }
}

impl<T: Entry> Ring<T> {
    /// `layout` is the kernel's for the ring at `offset`, whose size was set to `entries`.
    pub fn map(socket: impl AsFd, offset: u64, layout: XdpRingOffset, entries: u32) -> Result<Self, Errno> {
        let (protection, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::POPULATE);
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let start =
            unsafe { mm::mmap(ptr::null_mut(), Self::size(layout, entries), protection, flags, socket, offset) }?;
        let ring =
            Self { start: start.cast(), layout, entries, cursor: 0, owner: Process::current(), entry: PhantomData };
        // SAFETY: the range is ours, and a queue refuses a forked child before it touches a ring.
        // A child that kept the mapping would keep the socket bound.
        unsafe { mm::madvise(start, Self::size(layout, entries), Advice::LinuxDontFork) }.map(|()| ring)
    }

    fn word(&self, offset: u64) -> &AtomicU32 {
        // SAFETY: the kernel's layout has aligned words at these offsets, in front of the entries.
        unsafe { AtomicU32::from_ptr(self.start.add(offset as usize).cast()) }
    }

    /// The entry at our cursor, which moves on. It is aligned, and within the mapping.
    fn advance(&mut self) -> *mut T {
        let index = self.cursor & (self.entries - 1);
        self.cursor = self.cursor.wrapping_add(1);
        self.start.wrapping_add(self.layout.desc as usize).cast::<T>().wrapping_add(index as usize)
    }

    pub fn produce(&mut self, entries: impl Iterator<Item = T>) {
        for entry in entries {
            // SAFETY: see `advance`; the kernel reads the entry only once the cursor is published.
            unsafe { self.advance().write(entry) };
        }
        self.word(self.layout.producer).store(self.cursor, Release);
    }

    /// The entries that we have produced and the kernel has not yet taken.
    pub fn backlog(&self) -> u32 {
        self.cursor.wrapping_sub(self.word(self.layout.consumer).load(Acquire))
    }

    pub fn consume(&mut self, most: u32, mut take: impl FnMut(T)) {
        let ready = self.word(self.layout.producer).load(Acquire).wrapping_sub(self.cursor);
        if ready > 0 {
            // SAFETY: see `advance`; the kernel has published these entries, and leaves them alone.
            (0..ready.min(most)).for_each(|_| take(unsafe { self.advance().read() }));
            self.word(self.layout.consumer).store(self.cursor, Release);
        }
    }

    /// Whether the kernel looks at this ring only in a system call.
    pub fn needs_wakeup(&self) -> bool {
        self.layout
            .flags
            .is_none_or(|flags| self.word(flags).load(Relaxed) & XdpRingFlags::XDP_RING_NEED_WAKEUP.bits() != 0)
    }
}

impl<T> Drop for Ring<T> {
    fn drop(&mut self) {
        if self.owner.is_current() {
            // SAFETY: this process mapped the range, and nothing borrows it any longer.
            let _ = unsafe { mm::munmap(self.start.cast(), Self::size(self.layout, self.entries)) };
        }
    }
}
