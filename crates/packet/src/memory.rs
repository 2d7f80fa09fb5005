//! Memory with one writer, which is what makes a slice of it sound.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use nicless_host::memory::bytes::Source;
use nicless_host::memory::mapping::{Mapping, ReadOnlyMapping};
use nicless_host::process::fork::PrivateFd;

/// Memory that only its owner writes.
pub(crate) struct Own(Mapping);

impl Own {
    pub fn private(len: usize) -> io::Result<Self> {
        Mapping::private(len).map(Self)
    }

    /// Whoever gets the descriptor can read it. Seals keep them from writing.
    pub fn published(name: &str, len: usize) -> io::Result<(Self, PrivateFd)> {
        Mapping::published(name, len).map(|(mapping, file)| (Self(mapping), file))
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.0.bytes().len()
    }

    #[inline]
    pub fn bytes(&mut self) -> &mut [u8] {
        let all = self.0.bytes();
        // SAFETY: the mapping is initialised, and lasts as long as `self`. It is the only writable
        // one of its pages, and `&mut self` rules out every other access through it.
        unsafe { std::slice::from_raw_parts_mut(all.as_ptr(), all.len()) }
    }

    /// Panics unless the word is aligned and within the memory.
    #[inline]
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        self.0.bytes().atomic_u64(offset).expect("the layout holds the word")
    }
}

/// An [`Own`] with a range that is handed out piece by piece, for one comparison each.
pub(crate) struct Room {
    /// Boxed, so that lending it does not give away the address of `left`.
    memory: Box<Own>,
    /// What is left of the range. It lies within `memory`, or is empty.
    left: Range<*mut u8>,
    size: usize,
}

// SAFETY: the pointers are into `memory`, which belongs to no thread, and only `&mut self` follows them.
unsafe impl Send for Room {}
// SAFETY: as above.
unsafe impl Sync for Room {}

impl Room {
    const NONE: Range<*mut u8> = std::ptr::null_mut()..std::ptr::null_mut();

    pub fn new(memory: Own) -> Self {
        Self { memory: Box::new(memory), left: Self::NONE, size: 0 }
    }

    /// Panics unless `range` is within the memory.
    #[inline(always)]
    pub fn open(&mut self, range: Range<usize>) {
        let bytes = &mut self.memory.bytes()[range];
        (self.size, self.left) = (bytes.len(), bytes.as_mut_ptr_range());
    }

    /// Returns how much of the range was taken, and the whole memory.
    #[inline(always)]
    pub fn close(&mut self) -> (usize, &mut Own) {
        let taken = self.size - self.left();
        (self.size, self.left) = (0, Self::NONE);
        (taken, &mut self.memory)
    }

    #[inline(always)]
    pub fn left(&self) -> usize {
        self.left.end.addr() - self.left.start.addr()
    }

    /// Panics unless `size` is from 1 to what is left.
    #[inline(always)]
    pub fn take(&mut self, size: usize) -> &mut [u8] {
        assert!(size > 0 && size <= self.left());
        let start = self.left.start;
        self.left.start = start.wrapping_add(size);
        prefetch_ahead(start);
        // SAFETY: the piece is part of the slice that `open` took, and `memory` has not been
        // reached since: that takes `close`. The piece borrows `self`, so it ends before then.
        unsafe { std::slice::from_raw_parts_mut(start, size) }
    }
}

/// Asks for the line that will be written 16 lines later. The reader's cache still has it from the last lap,
/// and stores would take such lines back only a few at a time.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
fn prefetch_ahead(place: *mut u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: it is a hint that cannot fault at any address, and x86-64 processors that lack it ignore it.
    unsafe {
        std::arch::asm!("prefetchw [{} + 1024]", in(reg) place, options(nostack, preserves_flags, readonly));
    }
}

/// The other end's [`Own`], which may change at any moment.
pub(crate) struct Foreign(ReadOnlyMapping);

impl Foreign {
    pub fn map(file: BorrowedFd<'_>) -> io::Result<Self> {
        ReadOnlyMapping::of_peer(file).map(Self)
    }

    #[inline]
    pub fn bytes(&self) -> Source<'_> {
        self.0.bytes()
    }

    /// Panics unless the word is aligned and within the memory.
    #[inline]
    pub fn load(&self, offset: usize, order: Ordering) -> u64 {
        let word = self.bytes().get(offset, 8).map(|word| word.as_ptr().cast::<AtomicU64>());
        let word = word.filter(|word| word.is_aligned()).expect("the layout holds the word");
        // SAFETY: the word is aligned and readable while `self` lasts, and a relaxed load is the
        // one atomic access that is allowed on read-only memory.
        let value = unsafe { &*word }.load(Ordering::Relaxed);
        if order != Ordering::Relaxed {
            fence(order);
        }
        value
    }
}
