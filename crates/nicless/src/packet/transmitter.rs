//! The transmitting end.

use std::fmt;
use std::time::Duration;

use super::Driver;
use super::error::public;
use crate::Result;

/// Writes packets in place, back to back, and sends them a block at a time.
///
/// A block leaves when it is full, at [`flush`](Self::flush), and when the transmitter is dropped.
/// Once the far end is gone, that fails with [`Unreachable`](crate::ErrorKind::Unreachable).
pub struct Transmitter {
    pub(super) inner: nicless_packet::Transmitter,
    pub(super) driver: Option<Driver>,
}

impl Transmitter {
    /// Adds a packet of `len` bytes, and returns them for you to fill. They hold whatever this
    /// queue carried there before.
    ///
    /// While the queue is full it waits, and then fails with [`TimedOut`](crate::ErrorKind::TimedOut),
    /// which adds nothing. Beyond [`max_packet`](Self::max_packet) it fails with
    /// [`TooLong`](crate::ErrorKind::TooLong). On an interface a packet has at least 14 bytes.
    #[inline(always)]
    pub fn push(&mut self, len: usize, timeout: Duration) -> Result<&mut [u8]> {
        self.inner.push(len, timeout).map_err(public)
    }

    /// Like [`push`](Self::push), but a full queue gives `None` at once, and counts a drop.
    #[inline(always)]
    pub fn push_or_drop(&mut self, len: usize) -> Result<Option<&mut [u8]>> {
        self.inner.push_or_drop(len).map_err(public)
    }

    /// Sends the packets that were pushed, with one doorbell.
    ///
    /// It never waits for a process. It waits up to a second for an interface to take them; after
    /// [`TimedOut`](crate::ErrorKind::TimedOut) the rest are still queued, for the next flush.
    #[inline]
    pub fn flush(&mut self) -> Result<()> {
        self.inner.flush().map_err(public)
    }

    /// Pushes a copy of `packet`, and flushes; each waits up to `timeout`.
    ///
    /// After [`TimedOut`](crate::ErrorKind::TimedOut) the packet was not added. One that an interface
    /// is too slow to take stays queued for the next flush.
    #[inline]
    pub fn send(&mut self, packet: &[u8], timeout: Duration) -> Result<()> {
        self.inner.send(packet, timeout).map_err(public)
    }

    /// The longest packet: 65,536 bytes at most, and on an interface its MTU and 18 bytes of header.
    pub fn max_packet(&self) -> usize {
        self.inner.max_packet()
    }

    /// The packets that [`push_or_drop`](Self::push_or_drop) or the interface has dropped.
    pub fn dropped(&self) -> u64 {
        self.inner.dropped()
    }

    /// What this end uses, if the far end is an interface.
    pub fn driver(&self) -> Option<Driver> {
        self.driver
    }
}

impl fmt::Debug for Transmitter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transmitter").field("driver", &self.driver).finish_non_exhaustive()
    }
}
