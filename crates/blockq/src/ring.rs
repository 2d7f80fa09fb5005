//! Where things are in the shared memory.

use std::sync::atomic::{AtomicU64, Ordering};

use nicless_host::memory::bytes::Sink;

pub(crate) const LINE: u64 = 64;
pub(crate) const HEAD: u64 = 8;
/// The size of the length in front of a record.
pub const LENGTH: u64 = 4;
/// A head that sends the consumer to the start of the ring.
pub(crate) const WRAP: u64 = u64::MAX;
/// In a head: the producer is about to publish more blocks.
pub(crate) const MORE: u64 = 1 << 32;
/// Two lines, because processors fetch lines in pairs.
const CURSOR_SPACE: usize = 128;

/// The other end wrote a length that cannot be right.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the length {length} at position {position} does not fit the ring")]
pub struct Corrupt {
    pub position: u64,
    pub length: u32,
}

/// The words through which the two ends agree. Only the producer stores heads, and only the
/// consumer its cursor. Positions count bytes from the first use, and never wrap.
pub trait Memory: Copy {
    /// The size of the ring: a power of two from 1 KiB to 1 GiB.
    fn capacity(self) -> u64;
    /// The head at `offset`, which is the start of a line in the ring.
    fn load_head(self, offset: usize, order: Ordering) -> u64;
    fn store_head(self, offset: usize, head: u64, order: Ordering);
    /// The position up to which the consumer is done.
    fn load_cursor(self, order: Ordering) -> u64;
    fn store_cursor(self, position: u64, order: Ordering);
}

/// Whether a ring can have this size.
#[inline]
pub fn is_capacity(bytes: usize) -> bool {
    bytes.is_power_of_two() && (1 << 10..=1 << 30).contains(&bytes)
}

#[inline]
pub(crate) fn offset(memory: impl Memory, position: u64) -> usize {
    (position & (memory.capacity() - 1)) as usize
}

/// The offset of the line that holds `position`.
#[inline]
pub(crate) fn line(memory: impl Memory, position: u64) -> usize {
    offset(memory, position & !(LINE - 1))
}

/// The first position of the lap after that of `position`.
#[inline]
pub(crate) fn next_lap(memory: impl Memory, position: u64) -> u64 {
    (position | (memory.capacity() - 1)) + 1
}

/// A view of a queue that lies in one piece of memory, which both ends can write.
#[derive(Clone, Copy)]
pub struct Ring<'a> {
    consumed: &'a AtomicU64,
    bytes: Sink<'a>,
}

impl<'a> Ring<'a> {
    /// The memory that a ring of `capacity` bytes takes.
    pub const fn footprint(capacity: usize) -> usize {
        CURSOR_SPACE + capacity
    }

    /// Views aligned memory, zeroed before its first use, whose length is the [`Self::footprint`]
    /// of a power of two from 1 KiB to 1 GiB.
    #[inline]
    pub fn new(memory: Sink<'a>) -> Option<Self> {
        let (cursor, bytes) = memory.split_at(CURSOR_SPACE);
        Some(Self { consumed: cursor.atomic_u64(0).filter(|_| is_capacity(bytes.len()))?, bytes })
    }

    /// The longest record. One this long always fits once the consumer has caught up.
    #[inline]
    pub fn max_record(self) -> usize {
        self.bytes.len() / 4
    }

    #[inline]
    fn head(self, offset: usize) -> &'a AtomicU64 {
        self.bytes.atomic_u64(offset).expect("every line is aligned and in the ring")
    }

    /// The bytes at `position`, unless they cross the end of the ring.
    #[inline]
    pub(crate) fn bytes(self, position: u64, length: usize) -> Option<Sink<'a>> {
        self.bytes.get(offset(self, position), length)
    }
}

impl Memory for Ring<'_> {
    #[inline(always)]
    fn capacity(self) -> u64 {
        self.bytes.len() as u64
    }

    #[inline(always)]
    fn load_head(self, offset: usize, order: Ordering) -> u64 {
        self.head(offset).load(order)
    }

    #[inline(always)]
    fn store_head(self, offset: usize, head: u64, order: Ordering) {
        self.head(offset).store(head, order);
    }

    #[inline(always)]
    fn load_cursor(self, order: Ordering) -> u64 {
        self.consumed.load(order)
    }

    #[inline(always)]
    fn store_cursor(self, position: u64, order: Ordering) {
        self.consumed.store(position, order);
    }
}

/// The room that a record of `length` bytes takes in a block.
#[inline]
pub fn stride(length: usize) -> u64 {
    (length as u64 + LENGTH + 3) & !3
}
