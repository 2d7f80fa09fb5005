//! The reading end.

use std::sync::atomic::Ordering;

use nicless_host::bytes::Source;

use crate::ring::{Corrupt, HEAD, LENGTH, LINE, Ring, WRAP, stride};

/// How much of a block is fetched as soon as its size is known.
const PREFETCH: usize = 2048;

/// Call [`Self::open`] for a block, then [`Self::peek`] and [`Self::pop`] for each of its records.
#[derive(Debug, Default)]
pub struct Consumer {
    /// The next record of the open block, or else the next block's head.
    at: u64,
    /// The end of the open block; no block is open unless it lies beyond `at`.
    end: u64,
    note: u32,
}

impl Consumer {
    /// Whether the open block has another record.
    #[inline]
    pub fn is_open(&self) -> bool {
        self.at < self.end
    }

    /// The note of the block that was opened last.
    #[inline]
    pub fn note(&self) -> u32 {
        self.note
    }

    /// A cheap look at whether [`Self::open`] may find anything.
    #[inline(always)]
    pub fn has_news(&self, ring: Ring<'_>) -> bool {
        self.is_open() || ring.head(self.at).load(Ordering::Relaxed) != 0
    }

    /// Opens the next block unless one is open, and returns whether there is a record to read.
    #[inline(always)]
    pub fn open(&mut self, ring: Ring<'_>) -> Result<bool, Corrupt> {
        if self.is_open() {
            return Ok(true);
        }
        let mut head = ring.head(self.at).load(Ordering::Acquire);
        if head == WRAP {
            self.at = ring.next_lap(self.at);
            head = ring.head(self.at).load(Ordering::Acquire);
        }
        if head == 0 {
            return Ok(false);
        }
        let size = head as u32;
        let block = ring.bytes(self.at, HEAD as usize + size as usize).filter(|_| size > 0);
        let block = block.ok_or(Corrupt { position: self.at, length: size })?;
        block.as_source().split_at(PREFETCH).0.split_at(LINE as usize).1.prefetch();
        (self.at, self.end, self.note) = (self.at + HEAD, self.at + HEAD + u64::from(size), (head >> 32) as u32);
        Ok(true)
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

    /// Is done with the `record` that was peeked. After a block's last, its room is given back.
    #[inline(always)]
    pub fn pop(&mut self, ring: Ring<'_>, record: Source<'_>) {
        self.at += stride(record.len());
        if !self.is_open() {
            self.at = self.end.next_multiple_of(LINE);
            ring.consumed().store(self.at, Ordering::Release);
        }
    }
}
