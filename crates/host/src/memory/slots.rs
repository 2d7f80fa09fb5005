//! Storage of a fixed capacity that can move from the heap into memory that the program supplies.
#![allow(unsafe_code)]

use std::collections::TryReserveError;
use std::ops::{Deref, DerefMut};
use std::{ptr, slice};

/// Memory for several [`Slots`], one after another.
pub struct Block {
    /// NULL if the block only adds up what they need.
    start: *mut u8,
    size: usize,
    used: usize,
}

impl Block {
    /// A cache line, which is more than any element needs.
    pub const ALIGNMENT: usize = 64;

    /// # Safety
    /// The `size` bytes at `start` have [`Self::ALIGNMENT`], and belong to the slots that move there
    /// until those are dropped.
    pub unsafe fn new(start: *mut u8, size: usize) -> Self {
        Self { start, size, used: 0 }
    }

    /// The size of block that `fill` needs. Nothing moves.
    pub fn size_for(fill: impl FnOnce(&mut Self)) -> usize {
        let mut block = Self { start: ptr::null_mut(), size: 0, used: 0 };
        fill(&mut block);
        block.used
    }
}

/// Like a `Vec` that never grows past its first capacity. Room that was never used is never touched.
pub struct Slots<T> {
    start: *mut T,
    len: usize,
    capacity: usize,
    /// Owns the room, unless that is in a block. Its own length stays 0.
    heap: Vec<T>,
}

// SAFETY: nothing else reaches the room, as with a `Vec`.
unsafe impl<T: Send> Send for Slots<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for Slots<T> {}

impl<T: Copy> Slots<T> {
    pub fn new(capacity: usize) -> Result<Self, TryReserveError> {
        let mut heap = Vec::new();
        heap.try_reserve_exact(capacity)?;
        Ok(Self { start: heap.as_mut_ptr(), len: 0, capacity, heap })
    }

    /// Panics if it is full.
    #[inline]
    pub fn push(&mut self, element: T) {
        assert!(self.len < self.capacity);
        // SAFETY: the slot lies within the room.
        unsafe { self.start.add(self.len).write(element) };
        self.len += 1;
    }

    /// Adds `filler` until it has at least `len` elements.
    #[inline]
    pub fn fill_to(&mut self, len: usize, filler: T) {
        (self.len..len).for_each(|_| self.push(filler));
    }

    /// Moves into the next part of `block`, or stays where it is if that is too small.
    pub fn move_to(&mut self, block: &mut Block) {
        const { assert!(align_of::<T>() <= Block::ALIGNMENT) };
        let start = block.start.wrapping_add(block.used).cast::<T>();
        block.used += (self.capacity * size_of::<T>()).next_multiple_of(Block::ALIGNMENT);
        if !block.start.is_null() && block.used <= block.size {
            // SAFETY: this part of the block is aligned, large enough, and given to no other slots.
            unsafe { ptr::copy_nonoverlapping(self.start, start, self.len) };
            (self.start, self.heap) = (start, Vec::new());
        }
    }
}

impl<T> Deref for Slots<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        // SAFETY: the first `len` slots have been written.
        unsafe { slice::from_raw_parts(self.start, self.len) }
    }
}

impl<T> DerefMut for Slots<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: the first `len` slots have been written, and `self` is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.start, self.len) }
    }
}
