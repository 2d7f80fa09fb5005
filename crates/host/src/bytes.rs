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

    /// As [`Self::copy_from`], without a call for up to 128 bytes, which would cost more than the copy.
    #[inline(always)]
    pub fn copy_short_from(self, from: Source<'_>) {
        /// Copies the first and the last `N` words of `len` bytes, which are all if they are `N` to `2 * N`
        /// words long. Whole arrays would take a detour over the stack.
        #[inline(always)]
        unsafe fn ends<Word: Copy, const N: usize>(from: *const u8, to: *mut u8, len: usize) {
            let places = |index: usize| [index * size_of::<Word>(), len - (index + 1) * size_of::<Word>()];
            // SAFETY: the caller vouches for `len` bytes at each place, and that `N` words are no longer.
            unsafe {
                let read = |place: usize| from.add(place).cast::<Word>().read_unaligned();
                let words: [(Word, Word); N] =
                    std::array::from_fn(|index| (read(places(index)[0]), read(places(index)[1])));
                for (index, (early, late)) in words.into_iter().enumerate() {
                    to.add(places(index)[0]).cast::<Word>().write_unaligned(early);
                    to.add(places(index)[1]).cast::<Word>().write_unaligned(late);
                }
            }
        }
        type Vector = std::cfg_select! { target_arch = "x86_64" => std::arch::x86_64::__m128i, _ => u128 };
        let len = self.len.min(from.len);
        // SAFETY: both views hold `len` bytes, and each arm's lengths begin at the size of its `N` words.
        unsafe {
            match len {
                32..=64 => ends::<Vector, 2>(from.start, self.start, len),
                8..=16 => ends::<u64, 1>(from.start, self.start, len),
                17..32 => ends::<Vector, 1>(from.start, self.start, len),
                65..=128 => ends::<Vector, 4>(from.start, self.start, len),
                _ => {
                    std::hint::cold_path();
                    ptr::copy(from.start, self.start, len);
                }
            }
        }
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
    fn short_copy_is_exact_at_every_length() {
        let pattern: Vec<u8> = (1..=200).collect();
        for (room, len) in (0..=pattern.len()).flat_map(|len| [(len, len), (len, 200), (200, len)]) {
            let (mut memory, mut expected) = ([0u8; 203], [0u8; 203]);
            Sink::from(&mut memory[1..][..room]).copy_short_from(pattern[..len].into());
            expected[1..][..room.min(len)].copy_from_slice(&pattern[..room.min(len)]);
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
