//! The writing end.

use std::sync::atomic::Ordering;

use nicless_host::memory::bytes::Sink;

use crate::ring::{HEAD, LENGTH, LINE, MORE, Memory, Ring, WRAP, line, next_lap, offset, stride};

/// Call [`Self::reserve`], fill the record, [`Self::push`] it, and after any number of records,
/// [`Self::publish`] them as one block. Or lay out the records yourself, between [`Self::claim`]
/// and [`Self::fill`].
#[derive(Debug)]
pub struct Producer {
    /// The position of the open block's head, which is zero in the ring.
    start: u64,
    /// Where its next record goes.
    end: u64,
    /// Nothing may be written from here on, as last seen from the consumer's cursor.
    limit: u64,
    /// The open block may reach this far, by `limit` and by the end of the ring.
    reach: u64,
    /// The position of a later head that is zero already, or else 0.
    cleared: u64,
    /// For the open block's head.
    flags: u64,
    bad_cursor: Option<u64>,
}

impl Default for Producer {
    fn default() -> Self {
        Self { start: 0, end: HEAD, limit: 0, reach: 0, cleared: 0, flags: 0, bad_cursor: None }
    }
}

impl Producer {
    /// The bytes pushed and not yet published.
    #[inline]
    pub fn unpublished(&self) -> usize {
        (self.end - self.start - HEAD) as usize
    }

    /// A cursor that no consumer can have reached, if one was ever seen.
    #[inline]
    pub fn bad_cursor(&self) -> Option<u64> {
        self.bad_cursor
    }

    /// Whether a block may end at `end`. Two more lines are needed: the heads that may follow.
    #[inline(always)]
    fn may_reach(&mut self, memory: impl Memory, end: u64) -> bool {
        let needed = end.next_multiple_of(LINE) + 2 * LINE;
        if needed > self.limit {
            let cursor = memory.load_cursor(Ordering::Acquire);
            // A cursor from the future can only hurt the consumer that wrote it.
            let limit = cursor.min(self.start) + memory.capacity();
            if cursor > self.start || limit < self.limit || !cursor.is_multiple_of(LINE) {
                self.bad_cursor = Some(cursor);
            }
            self.limit = limit;
        }
        needed <= self.limit
    }

    /// Whether [`Self::reserve`] is sure to succeed for any record of up to `length` bytes.
    #[inline]
    pub fn has_room(&mut self, ring: Ring<'_>, length: usize) -> bool {
        // At worst, as much again is skipped at the end of the ring.
        length <= ring.max_record() && self.may_reach(ring, self.end + 2 * (stride(length) + LINE))
    }

    /// The place for a record of `length` bytes, or `None` if the ring is too full for it.
    /// At the end of the ring this publishes the open block.
    #[inline(always)]
    pub fn reserve<'a>(&mut self, ring: Ring<'a>, length: usize) -> Option<Sink<'a>> {
        if length > ring.max_record() {
            return None;
        }
        self.claim(ring, stride(length))?;
        let record = ring.bytes(self.end, LENGTH as usize + length)?;
        Some(record.copy_unguarded_from((length as u32).to_ne_bytes()[..].into()))
    }

    /// Takes the lines for `size` more bytes from the consumer's cache, all at once. Stores would
    /// take them one after the other. The first two stay, since the consumer is polling there.
    #[inline]
    pub fn prepare(&self, ring: Ring<'_>, size: usize) {
        let from = self.start + 2 * LINE;
        let to = (from + size as u64).min(self.limit).min(next_lap(ring, from));
        ring.bytes(from, to.saturating_sub(from) as usize).into_iter().for_each(Sink::prefetch_for_writing);
    }

    /// Tells the consumer, in the open block's head, that more blocks like it are about to follow. It also takes
    /// the lines of one that is some way ahead.
    #[inline(always)]
    pub fn announce_more(&mut self, ring: Ring<'_>) {
        /// Enough for the lines to arrive before they are written.
        const AHEAD: u64 = 1024;
        let size = self.end - self.start;
        let from = self.start + size + AHEAD.max(size);
        if from + size <= self.limit {
            ring.bytes(from, size as usize).into_iter().for_each(Sink::prefetch_for_writing);
        }
        self.flags = MORE;
    }

    /// Where in the ring `size` more bytes of records may go, or `None` if it is too full. `size`
    /// is at most the stride of the longest record. At the end of the ring this publishes the open block.
    #[inline(always)]
    pub fn claim(&mut self, memory: impl Memory, size: u64) -> Option<usize> {
        if self.end + size > self.reach && !self.extend_reach(memory, size) {
            return None;
        }
        if self.end + size > self.cleared {
            self.cleared = 0;
        }
        Some(offset(memory, self.end))
    }

    #[cold]
    #[inline(never)]
    fn extend_reach(&mut self, memory: impl Memory, size: u64) -> bool {
        let is_in_lap = self.end + size <= next_lap(memory, self.start) || self.wrap(memory, size);
        let fits = is_in_lap && self.may_reach(memory, self.end + size);
        self.reach = next_lap(memory, self.start).min(self.limit.saturating_sub(2 * LINE) & !(LINE - 1));
        fits
    }

    fn wrap(&mut self, memory: impl Memory, size: u64) -> bool {
        let next_lap = next_lap(memory, self.start);
        self.publish(memory);
        if self.start < next_lap {
            if !self.may_reach(memory, next_lap + HEAD + size) {
                return false;
            }
            self.advance(memory, WRAP, next_lap);
        }
        true
    }

    /// Adds the record that was last reserved, with the same `length`, to the open block.
    #[inline]
    pub fn push(&mut self, length: usize) {
        self.fill(stride(length));
    }

    /// Adds the first `size` of the bytes that were last claimed to the open block.
    #[inline]
    pub fn fill(&mut self, size: u64) {
        self.end += size;
    }

    /// Shows the open block to the consumer, and returns whether it had any record.
    #[inline(always)]
    pub fn publish(&mut self, memory: impl Memory) -> bool {
        let size = self.unpublished() as u64;
        if size > 0 {
            let head = std::mem::take(&mut self.flags) | size;
            self.advance(memory, head, self.end.next_multiple_of(LINE));
        }
        size > 0
    }

    #[inline(always)]
    fn advance(&mut self, memory: impl Memory, head: u64, next: u64) {
        if self.cleared != next {
            memory.store_head(line(memory, next), 0, Ordering::Relaxed);
        }
        memory.store_head(line(memory, self.start), head, Ordering::Release);

        // Clearing ahead takes that cache miss out of the way of a one-line block.
        memory.store_head(line(memory, next + LINE), 0, Ordering::Relaxed);
        (self.start, self.end, self.cleared) = (next, next + HEAD, next + LINE);
    }
}
