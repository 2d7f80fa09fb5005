//! The reading end.

use std::ops::Range;
use std::sync::atomic::Ordering;

use nicless_host::memory::bytes::{Sink, Source};

use crate::ring::{Corrupt, HEAD, LENGTH, LINE, MORE, Memory, Ring, WRAP, line, next_lap, offset, stride};

/// How much of a block is fetched as soon as its size is known.
const PREFETCH: usize = 4608;

/// Call [`Self::open`] for a block, then [`Self::peek`] and [`Self::pop`] for each of its records.
/// Or take whole blocks, with [`Self::open_block`] and [`Self::close_block`].
#[derive(Debug, Default)]
pub struct Consumer {
    /// The next record of the open block, or else the next block's head.
    at: u64,
    /// The end of the open block; no block is open unless it lies beyond `at`.
    end: u64,
    expects_more: bool,
}

impl Consumer {
    /// Whether the open block has another record.
    #[inline]
    pub fn is_open(&self) -> bool {
        self.at < self.end
    }

    /// Whether the block that was opened last came with [`crate::Producer::announce_more`].
    #[inline]
    pub fn expects_more(&self) -> bool {
        self.expects_more
    }

    /// A cheap look at whether [`Self::open`] may find anything.
    #[inline(always)]
    pub fn has_news(&self, ring: Ring<'_>) -> bool {
        self.is_open() || ring.load_head(line(ring, self.at), Ordering::Relaxed) != 0
    }

    /// Opens the next block unless one is open, and returns whether there is a record to read.
    #[inline(always)]
    pub fn open(&mut self, ring: Ring<'_>) -> Result<bool, Corrupt> {
        if self.is_open() {
            return Ok(true);
        }
        let Some(records) = self.open_block(ring)? else { return Ok(false) };
        if records.len() > (LINE - HEAD) as usize
            && let Some(block) = ring.bytes(self.at - HEAD, HEAD as usize + records.len())
        {
            block.as_source().split_at(PREFETCH).0.split_at(LINE as usize).1.prefetch();
        }
        Ok(true)
    }

    /// Opens the next block, while none is open, and returns where in the ring its records are.
    #[inline(always)]
    pub fn open_block(&mut self, memory: impl Memory) -> Result<Option<Range<usize>>, Corrupt> {
        let mut head = memory.load_head(line(memory, self.at), Ordering::Acquire);
        if head == WRAP {
            std::hint::cold_path();
            self.at = next_lap(memory, self.at);
            head = memory.load_head(0, Ordering::Acquire);
        }
        if head == 0 {
            return Ok(None);
        }
        let (start, size) = (offset(memory, self.at) + HEAD as usize, head as u32);
        if size == 0 || start as u64 + u64::from(size) > memory.capacity() {
            return Err(Corrupt { position: self.at, length: size });
        }
        (self.at, self.end) = (self.at + HEAD, self.at + HEAD + u64::from(size));
        self.expects_more = head & MORE != 0;
        Ok(Some(start..start + size as usize))
    }

    /// Gives back the room of the open block.
    #[inline(always)]
    pub fn close_block(&mut self, memory: impl Memory) {
        self.at = self.end.next_multiple_of(LINE);
        memory.store_cursor(self.at, Ordering::Release);
    }

    /// The next record of the open block. It stays there until it is popped.
    #[inline(always)]
    pub fn peek<'a>(&self, ring: Ring<'a>) -> Result<Source<'a>, Corrupt> {
        let mut length = [0; LENGTH as usize];
        let rest = ring.bytes(self.at, self.end.saturating_sub(self.at) as usize);
        let rest = rest.and_then(|rest| rest.as_source().read_prefix(&mut length));
        let length = u32::from_ne_bytes(length);
        rest.and_then(|rest| rest.get(0, length as usize)).ok_or(Corrupt { position: self.at, length })
    }

    /// Lends out the rest of the open block, and pops the records that were taken from it.
    #[inline(always)]
    pub fn with_records<'a, T>(&mut self, ring: Ring<'a>, take: impl FnOnce(&mut Records<'a>) -> T) -> T {
        let unread = ring.bytes(self.at, self.end.saturating_sub(self.at) as usize);
        let mut records = Records(unread.map_or((&[][..]).into(), Sink::as_source));
        let before = records.0.len();
        let result = take(&mut records);
        self.at += (before - records.0.len()) as u64;
        if before > 0 && !self.is_open() {
            self.close_block(ring);
        }
        result
    }

    /// Is done with the `record` that was peeked. After a block's last, its room is given back.
    #[inline(always)]
    pub fn pop(&mut self, ring: Ring<'_>, record: Source<'_>) {
        self.at += stride(record.len());
        if !self.is_open() {
            self.close_block(ring);
        }
    }
}

/// Records of an open block. One that is corrupt ends them, and is left for [`Consumer::peek`] to name.
pub struct Records<'a>(Source<'a>);

impl<'a> Records<'a> {
    /// Takes the next record, unless there is none or `take` returns `None`.
    #[inline(always)]
    pub fn take_if<T>(&mut self, take: impl FnOnce(Source<'a>) -> Option<T>) -> Option<T> {
        let mut length = [0; LENGTH as usize];
        let after_length = self.0.read_prefix(&mut length)?;
        let length = u32::from_ne_bytes(length) as usize;
        let (record, step) = (after_length.get(0, length)?, stride(length) as usize);
        let rest = self.0.get(step, self.0.len().wrapping_sub(step))?;
        take(record).inspect(|_| self.0 = rest)
    }
}
