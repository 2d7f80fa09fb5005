//! Where things are in the shared memory.

use std::sync::atomic::AtomicU64;

use nicless_host::bytes::Sink;

pub(crate) const LINE: u64 = 64;
pub(crate) const HEAD: u64 = 8;
pub(crate) const LENGTH: u64 = 4;
/// A head that sends the consumer to the start of the ring.
pub(crate) const WRAP: u64 = u64::MAX;
/// Two lines, because processors fetch lines in pairs.
const CURSOR_SPACE: usize = 128;

/// The other end wrote a length that cannot be right.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the length {length} at position {position} does not fit the ring")]
pub struct Corrupt {
    pub position: u64,
    pub length: u32,
}

/// A view of one queue's memory. Positions count bytes from the first use, and never wrap.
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
        let fits = bytes.len().is_power_of_two() && (1 << 10..=1 << 30).contains(&bytes.len());
        Some(Self { consumed: cursor.atomic_u64(0).filter(|_| fits)?, bytes })
    }

    /// The longest record. One this long always fits once the consumer has caught up.
    #[inline]
    pub fn max_record(self) -> usize {
        self.bytes.len() / 4
    }

    #[inline]
    pub(crate) fn capacity(self) -> u64 {
        self.bytes.len() as u64
    }

    /// The position up to which the consumer is done.
    #[inline]
    pub(crate) fn consumed(self) -> &'a AtomicU64 {
        self.consumed
    }

    #[inline]
    fn offset(self, position: u64) -> usize {
        (position & (self.capacity() - 1)) as usize
    }

    /// The first position of the lap after that of `position`.
    #[inline]
    pub(crate) fn next_lap(self, position: u64) -> u64 {
        (position | (self.capacity() - 1)) + 1
    }

    /// The head of the block that starts on the line at `position`.
    #[inline]
    pub(crate) fn head(self, position: u64) -> &'a AtomicU64 {
        self.bytes.atomic_u64(self.offset(position & !(LINE - 1))).expect("every line is aligned and in the ring")
    }

    /// The bytes at `position`, unless they cross the end of the ring.
    #[inline]
    pub(crate) fn bytes(self, position: u64, length: usize) -> Option<Sink<'a>> {
        self.bytes.get(self.offset(position), length)
    }
}

/// The room that a record of `length` bytes takes in a block.
#[inline]
pub(crate) fn stride(length: usize) -> u64 {
    LENGTH + (length as u64).next_multiple_of(4)
}
