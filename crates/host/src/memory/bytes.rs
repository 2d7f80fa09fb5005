//! Views of memory that another thread or process may write at any moment.
//!
//! A slice would promise the compiler that its bytes hold still. These views only copy in and
//! out, so a racing writer can spoil the bytes but never a bounds check.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering, compiler_fence};

use crate::memory::guard;

/// An atomic operation, which returns the value that it found.
#[derive(Clone, Copy, Debug)]
pub enum WordOperation {
    Add(u64),
    CompareSwap { compare: u64, swap: u64 },
    Swap(u64),
}

/// Bytes to copy from.
#[derive(Clone, Copy, Debug)]
pub struct Source<'a> {
    start: *const u8,
    len: usize,
    memory: PhantomData<&'a [u8]>,
}

/// Bytes to copy into.
#[derive(Clone, Copy, Debug)]
pub struct Sink<'a> {
    start: *mut u8,
    len: usize,
    memory: PhantomData<&'a mut [u8]>,
}

impl<'a> Source<'a> {
    /// # Safety
    /// `len` bytes at `start` stay readable for `'a`, or fault. With `len` 0, any pointer will do.
    #[inline]
    pub unsafe fn from_raw(start: *const u8, len: usize) -> Self {
        Self { start, len, memory: PhantomData }
    }

    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    #[inline]
    pub fn as_ptr(self) -> *const u8 {
        self.start
    }

    /// The `len` bytes at `offset`, if they lie within this view.
    #[inline]
    pub fn get(self, offset: usize, len: usize) -> Option<Self> {
        (offset <= self.len && len <= self.len - offset).then(|| Self {
            start: self.start.wrapping_add(offset),
            len,
            ..self
        })
    }

    /// The first `mid` bytes and the rest; all and nothing if there are fewer.
    #[inline]
    pub fn split_at(self, mid: usize) -> (Self, Self) {
        let mid = mid.min(self.len);
        let rest = Self { start: self.start.wrapping_add(mid), len: self.len - mid, ..self };
        (Self { len: mid, ..self }, rest)
    }

    /// Fills `to` from the start of this view, or returns `None` if the view is shorter. It is not
    /// for registered memory.
    #[inline]
    pub fn read_prefix(self, to: &mut [u8]) -> Option<Self> {
        let rest = self.get(to.len(), self.len.wrapping_sub(to.len()))?;
        let prefix = Self { len: to.len(), ..self };
        Sink::from(to).copy_unguarded_from(prefix);
        // Or the compiler could drop the copy, and read the original again after it was checked.
        compiler_fence(Ordering::SeqCst);
        Some(rest)
    }

    /// Asks for all the view's cache lines at once, so that their misses overlap.
    #[inline]
    pub fn prefetch(self) {
        #[cfg(target_arch = "x86_64")]
        for offset in (0..self.len).step_by(64) {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            // SAFETY: a prefetch is a hint that cannot fault, and every x86-64 has it.
            unsafe { _mm_prefetch::<_MM_HINT_T0>(self.start.wrapping_add(offset).cast()) };
        }
    }

    pub fn to_vec(self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        Sink::from(&mut bytes[..]).copy_from(self);
        bytes
    }
}

impl<'a> Sink<'a> {
    /// # Safety
    /// `len` bytes at `start` stay readable and writable for `'a`, or fault, and no Rust reference
    /// covers them while they are written. With `len` 0, any pointer will do.
    #[inline]
    pub unsafe fn from_raw(start: *mut u8, len: usize) -> Self {
        Self { start, len, memory: PhantomData }
    }

    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    #[inline]
    pub fn as_ptr(self) -> *mut u8 {
        self.start
    }

    #[inline]
    pub fn as_source(self) -> Source<'a> {
        Source { start: self.start, len: self.len, memory: PhantomData }
    }

    #[inline]
    fn narrowed(part: Source<'a>) -> Self {
        Self { start: part.start.cast_mut(), len: part.len, memory: PhantomData }
    }

    /// The `len` bytes at `offset`, if they lie within this view.
    #[inline]
    pub fn get(self, offset: usize, len: usize) -> Option<Self> {
        self.as_source().get(offset, len).map(Self::narrowed)
    }

    /// The first `mid` bytes and the rest; all and nothing if there are fewer.
    #[inline]
    pub fn split_at(self, mid: usize) -> (Self, Self) {
        let (head, rest) = self.as_source().split_at(mid);
        (Self::narrowed(head), Self::narrowed(rest))
    }

    /// Copies as many bytes as both views hold, and returns the part of this one left unwritten.
    /// After a fault that is all of it, and [`guard::watch`] tells where it was.
    #[inline]
    pub fn copy_from(self, from: Source<'_>) -> Self {
        if self.try_copy_from(from) { self.split_at(from.len).1 } else { self }
    }

    /// The same, but it returns false after a fault.
    #[inline(always)]
    #[must_use]
    pub fn try_copy_from(self, from: Source<'_>) -> bool {
        // SAFETY: that is no more than either view holds, and their constructors vouch for them.
        unsafe { guard::copy(from.start, self.start, self.len.min(from.len)) }
    }

    /// As [`Self::copy_from`], where neither view is of registered memory. The compiler sees
    /// through it, and a fault is the process's.
    #[inline]
    pub fn copy_unguarded_from(self, from: Source<'_>) -> Self {
        let (head, rest) = self.split_at(from.len);
        // SAFETY: `head` is no longer than either view, and their constructors vouch that they
        // are writable and readable. They may overlap, which `copy` allows.
        unsafe { ptr::copy(from.start, head.start, head.len) };
        rest
    }

    /// Asks for all the view's cache lines, for writing, so that later stores need not wait in turn.
    #[inline]
    pub fn prefetch_for_writing(self) {
        #[cfg(target_arch = "x86_64")]
        for offset in (0..self.len).step_by(64) {
            let line = self.start.wrapping_add(offset);
            // SAFETY: it is a hint that cannot fault, and x86-64 processors that lack it ignore it.
            unsafe { std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, preserves_flags, readonly)) };
        }
    }

    /// Like [`Self::copy_from`], but the last byte lands last, and an aligned last word lands
    /// whole: programs spin on the end of a buffer to learn that a message has arrived.
    #[inline]
    pub fn copy_in_order_from(self, from: Source<'_>) -> Self {
        if self.try_copy_in_order_from(from) { self.split_at(from.len).1 } else { self }
    }

    /// The same, but it returns false after a fault.
    #[inline(always)]
    #[must_use]
    pub fn try_copy_in_order_from(self, from: Source<'_>) -> bool {
        let target = self.split_at(from.len).0;
        if target.is_empty() {
            return true;
        }
        let end = target.start.addr() + target.len;
        let fits = |width: usize| target.len >= width && end.is_multiple_of(width);
        let width = if fits(8) {
            8
        } else if fits(4) {
            4
        } else {
            1
        };
        let (body, last) = target.split_at(target.len - width);
        // SAFETY: `last` is `width` writable bytes aligned to `width`, and `from` is at least as
        // long as `target`, so as many follow its first `body.len`.
        (body.is_empty() || body.try_copy_from(from))
            && unsafe { guard::store_last(from.start.wrapping_add(body.len), last.start, width) }
    }

    /// Performs `operation` on the word that this view is. `None` if it is no aligned word, or faults.
    #[inline]
    pub fn update_word(self, operation: WordOperation) -> Option<u64> {
        let word = self.atomic_u64(0)?;
        let perform = || match operation {
            WordOperation::Add(addend) => word.fetch_add(addend, Ordering::SeqCst),
            WordOperation::CompareSwap { compare, swap } => {
                word.compare_exchange(compare, swap, Ordering::SeqCst, Ordering::SeqCst).unwrap_or_else(|found| found)
            }
            WordOperation::Swap(value) => word.swap(value, Ordering::SeqCst),
        };
        // SAFETY: it holds nothing.
        unsafe { guard::run(perform) }
    }

    /// The word at `offset`, if it is aligned and within this view.
    #[inline]
    pub fn atomic_u64(self, offset: usize) -> Option<&'a AtomicU64> {
        let word = self.get(offset, 8)?.start.cast::<u64>();
        // SAFETY: the word is aligned and stays writable for `'a`, and any bits are a valid value.
        word.is_aligned().then(|| unsafe { AtomicU64::from_ptr(word) })
    }
}

impl<'a> From<&'a [u8]> for Source<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Self { start: bytes.as_ptr(), len: bytes.len(), memory: PhantomData }
    }
}

impl<'a> From<&'a mut [u8]> for Sink<'a> {
    #[inline]
    fn from(bytes: &'a mut [u8]) -> Self {
        Self { start: bytes.as_mut_ptr(), len: bytes.len(), memory: PhantomData }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ordered_copy_is_exact_at_every_alignment_and_length() {
        let pattern: Vec<u8> = (1..=40).collect();
        for offset in 0..16 {
            for len in 0..=pattern.len() {
                let mut memory = [0u8; 64];
                let rest = Sink::from(&mut memory[offset..]).copy_in_order_from(pattern[..len].into());
                assert_eq!(rest.len(), 64 - offset - len);
                let mut expected = [0u8; 64];
                expected[offset..offset + len].copy_from_slice(&pattern[..len]);
                assert_eq!(memory, expected);
            }
        }
    }

    #[test]
    fn copy_is_exact_at_every_length() {
        let pattern: Vec<u8> = (1..=200).collect();
        for (room, len) in (0..=pattern.len()).flat_map(|len| [(len, len), (len, 200), (200, len)]) {
            let (mut memory, mut expected) = ([0u8; 203], [0u8; 203]);
            assert!(Sink::from(&mut memory[1..][..room]).try_copy_from(pattern[..len].into()));
            expected[1..][..room.min(len)].copy_from_slice(&pattern[..room.min(len)]);
            assert_eq!(memory, expected);
        }
    }

    #[test]
    fn overlapping_views_are_copied_as_if_through_a_buffer() {
        let pattern: Vec<u8> = (0..=255).collect();
        for (len, from, to) in (0..200).flat_map(|len| [(len, 0, 1), (len, 1, 0), (len, 3, 40), (len, 40, 3)]) {
            let (mut memory, mut expected) = (pattern.clone(), pattern.clone());
            let all = Sink::from(&mut memory[..]);
            all.get(to, len).unwrap().copy_from(all.get(from, len).unwrap().as_source());
            expected.copy_within(from..from + len, to);
            assert_eq!(memory, expected);
        }
    }

    #[test]
    fn parts_outside_a_view_are_refused() {
        let view = Source::from(&[0u8; 8][..]);
        assert!(view.get(8, 0).is_some());
        assert!(view.get(8, 1).is_none());
        assert!(view.get(1, usize::MAX).is_none());
        assert!(view.read_prefix(&mut [0; 9]).is_none());
        assert_eq!(view.read_prefix(&mut [0; 5]).map(Source::len), Some(3));
    }
}
