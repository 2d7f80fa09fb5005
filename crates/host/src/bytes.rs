//! Views of memory that another thread or process may write at any moment.
//!
//! A slice would promise the compiler that its bytes hold still. These views only copy in and
//! out, so a racing writer can spoil the bytes but never a bounds check.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering, compiler_fence};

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
    /// `len` bytes at `start` stay readable for `'a`. With `len` 0, any pointer will do.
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

    /// Fills `to` from the start of this view, or returns `None` if the view is shorter.
    #[inline]
    pub fn read_prefix(self, to: &mut [u8]) -> Option<Self> {
        let rest = self.get(to.len(), self.len.wrapping_sub(to.len()))?;
        let prefix = Self { len: to.len(), ..self };
        Sink::from(to).copy_from(prefix);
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
    /// `len` bytes at `start` stay readable and writable for `'a`, and no Rust reference covers
    /// them while they are written. With `len` 0, any pointer will do.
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
    #[inline]
    pub fn copy_from(self, from: Source<'_>) -> Self {
        let (head, rest) = self.split_at(from.len);
        // SAFETY: `head` is no longer than either view, and their constructors vouch that they
        // are writable and readable. They may overlap, which `copy` allows.
        unsafe { ptr::copy(from.start, head.start, head.len) };
        rest
    }

    /// Like [`Self::copy_from`], but the last byte lands last, and an aligned last word lands
    /// whole: programs spin on the end of a buffer to learn that a message has arrived.
    #[inline]
    pub fn copy_in_order_from(self, from: Source<'_>) -> Self {
        let (target, rest) = self.split_at(from.len);
        if target.is_empty() {
            return rest;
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
        if !body.is_empty() {
            body.copy_from(from);
        }
        let word = from.start.wrapping_add(body.len);
        // SAFETY: `last` is `width` writable bytes aligned to `width`, and `from` is at least as
        // long as `target`, so `word` is as many readable ones.
        unsafe {
            match width {
                8 => {
                    AtomicU64::from_ptr(last.start.cast()).store(word.cast::<u64>().read_unaligned(), Ordering::Release)
                }
                4 => {
                    AtomicU32::from_ptr(last.start.cast()).store(word.cast::<u32>().read_unaligned(), Ordering::Release)
                }
                _ => AtomicU8::from_ptr(last.start).store(word.read(), Ordering::Release),
            }
        }
        rest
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
    fn parts_outside_a_view_are_refused() {
        let view = Source::from(&[0u8; 8][..]);
        assert!(view.get(8, 0).is_some());
        assert!(view.get(8, 1).is_none());
        assert!(view.get(1, usize::MAX).is_none());
        assert!(view.read_prefix(&mut [0; 9]).is_none());
        assert_eq!(view.read_prefix(&mut [0; 5]).map(Source::len), Some(3));
    }
}
