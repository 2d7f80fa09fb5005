//! The writing end.

use std::sync::atomic::Ordering;

use nicless_host::bytes::Sink;

use crate::ring::{HEAD, LENGTH, LINE, Ring, WRAP, stride};

/// Call [`Self::reserve`], fill the record, [`Self::push`] it, and after any number of records,
/// [`Self::publish`] them as one block.
#[derive(Debug)]
pub struct Producer {
    /// The position of the open block's head, which is zero in the ring.
    start: u64,
    /// Where its next record goes.
    end: u64,
    /// Nothing may be written from here on, as last seen from the consumer's cursor.
    limit: u64,
    /// The position of a later head that is zero already.
    cleared: Option<u64>,
    note: u32,
}

impl Default for Producer {
    fn default() -> Self {
        Self { start: 0, end: HEAD, limit: 0, cleared: None, note: 0 }
    }
}

impl Producer {
    /// Sets the word that rides, for free, in the head of each block from now on.
    #[inline]
    pub fn set_note(&mut self, note: u32) {
        self.note = note;
    }

    /// The bytes pushed and not yet published.
    #[inline]
    pub fn unpublished(&self) -> usize {
        (self.end - self.start - HEAD) as usize
    }

    /// Whether a block may end at `end`. Two more lines are needed: the heads that may follow.
    #[inline(always)]
    fn may_reach(&mut self, ring: Ring<'_>, end: u64) -> bool {
        let needed = end.next_multiple_of(LINE) + 2 * LINE;
        if needed > self.limit {
            // A cursor from the future can only hurt the consumer that wrote it.
            self.limit = ring.consumed().load(Ordering::Acquire).min(self.start) + ring.capacity();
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
        if length > ring.max_record()
            || self.end + stride(length) > ring.next_lap(self.start) && !self.wrap(ring, length)
        {
            return None;
        }
        let end = self.end + stride(length);
        if !self.may_reach(ring, end) {
            return None;
        }
        self.cleared = self.cleared.filter(|&cleared| cleared >= end);
        let record = ring.bytes(self.end, LENGTH as usize + length)?;
        Some(record.copy_from((length as u32).to_ne_bytes()[..].into()))
    }

    #[cold]
    fn wrap(&mut self, ring: Ring<'_>, length: usize) -> bool {
        let next_lap = ring.next_lap(self.start);
        self.publish(ring);
        if self.start < next_lap {
            if !self.may_reach(ring, next_lap + HEAD + stride(length)) {
                return false;
            }
            self.advance(ring, WRAP, next_lap);
        }
        true
    }

    /// Adds the record that was last reserved, with the same `length`, to the open block.
    #[inline]
    pub fn push(&mut self, length: usize) {
        self.end += stride(length);
    }

    /// Shows the open block to the consumer, and returns whether it had any record.
    #[inline(always)]
    pub fn publish(&mut self, ring: Ring<'_>) -> bool {
        let size = self.unpublished() as u64;
        if size > 0 {
            self.advance(ring, u64::from(self.note) << 32 | size, self.end.next_multiple_of(LINE));
        }
        size > 0
    }

    #[inline(always)]
    fn advance(&mut self, ring: Ring<'_>, head: u64, next: u64) {
        if self.cleared != Some(next) {
            ring.head(next).store(0, Ordering::Relaxed);
        }
        ring.head(self.start).store(head, Ordering::Release);

        // Clearing ahead takes that cache miss out of the way of a one-line block.
        ring.head(next + LINE).store(0, Ordering::Relaxed);
        (self.start, self.end, self.cleared) = (next, next + HEAD, Some(next + LINE));
    }
}
