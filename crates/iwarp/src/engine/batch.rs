//! The FPDUs of one send: headers and small payloads side by side in scratch space, and large
//! payloads lent from where they lie.

use nicless_host::memory::bytes::{Sink, Source};

use crate::wire::{self, Header};

pub(super) const MAX_LENT: usize = 20;
/// Below this, copying costs less than one more part for the kernel to walk.
const LEND_FROM: usize = 2048;

pub(super) struct Batch<'a> {
    scratch: &'a mut [u8],
    used: usize,
    /// Each with the place in `scratch` at which it belongs.
    lent: [(usize, Source<'a>); MAX_LENT],
    loans: usize,
    size: usize,
    crc: bool,
    may_lend: bool,
}

impl<'a> Batch<'a> {
    /// A CRC is only ever taken over a copy: the owner of a region may write while it is read.
    #[inline]
    pub(super) fn new(scratch: &'a mut [u8], crc: bool, may_lend: bool) -> Self {
        let lent = [(0, Source::from(&[][..])); MAX_LENT];
        Self { scratch, used: 0, lent, loans: 0, size: 0, crc, may_lend: may_lend && !crc }
    }

    /// In bytes on the wire.
    #[inline]
    pub(super) fn size(&self) -> usize {
        self.size
    }

    #[inline]
    pub(super) fn has_room_for(&self, header: &Header) -> bool {
        self.loans < MAX_LENT && self.used + Header::MAX + header.frame_size() <= self.scratch.len()
    }

    /// Adds a frame, to which `fill` adds the payload; if that fails, nothing is added.
    #[inline]
    pub(super) fn frame<E>(&mut self, header: &Header, fill: impl FnOnce(&mut Self) -> Result<(), E>) -> Result<(), E> {
        let (start, loans) = (self.used, self.loans);
        self.scratch[start..][..Header::MAX].copy_from_slice(&header.encode());
        self.used += header.size();
        fill(self).inspect_err(|_| (self.used, self.loans) = (start, loans))?;
        self.scratch[self.used..][..8].fill(0);
        self.used += header.trailer();
        if self.crc {
            wire::seal(&mut self.scratch[start..self.used]);
        }
        self.size += header.frame_size();
        Ok(())
    }

    #[inline]
    pub(super) fn payload(&mut self, bytes: Source<'a>) {
        if bytes.len() >= LEND_FROM && self.may_lend && self.loans < MAX_LENT {
            self.lent[self.loans] = (self.used, bytes);
            self.loans += 1;
        } else {
            self.copy(bytes);
        }
    }

    #[inline]
    pub(super) fn copy(&mut self, bytes: Source<'_>) {
        Sink::from(&mut self.scratch[self.used..]).copy_from(bytes);
        self.used += bytes.len();
    }

    /// Shows `work` the whole batch, in order.
    #[inline]
    pub(super) fn with_parts<T>(&self, work: impl FnOnce(&[Source<'_>]) -> T) -> T {
        let copied = |from: usize, to: usize| Source::from(&self.scratch[from..to]);
        if self.loans == 0 {
            return work(&[copied(0, self.used)]);
        }
        let mut parts = [copied(0, 0); super::MAX_PARTS];
        let mut from = 0;
        for (index, &(to, loan)) in self.lent[..self.loans].iter().enumerate() {
            (parts[2 * index], parts[2 * index + 1], from) = (copied(from, to), loan, to);
        }
        parts[2 * self.loans] = copied(from, self.used);
        work(&parts[..=2 * self.loans])
    }

    /// The whole batch, unless some of it is lent.
    pub(super) fn as_copied(&self) -> Option<&[u8]> {
        (self.loans == 0).then(|| &self.scratch[..self.used])
    }
}
