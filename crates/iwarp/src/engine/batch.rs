//! The FPDUs of one send: headers and small payloads side by side in scratch space, and large
//! payloads sent from where they lie (zero-copy).

use nicless_host::memory::bytes::{Sink, Source};

use crate::wire::{self, Header};

pub(super) const MAX_ZERO_COPY: usize = 20;
/// Below this, copying costs less than one more part for the kernel to walk.
const ZERO_COPY_FROM: usize = 2048;

pub(super) struct Batch<'a> {
    scratch: &'a mut [u8],
    used: usize,
    /// Each with the place in `scratch` at which it belongs.
    uncopied: [(usize, Source<'a>); MAX_ZERO_COPY],
    uncopied_count: usize,
    size: usize,
    crc: bool,
    allows_zero_copy: bool,
}

impl<'a> Batch<'a> {
    /// A CRC is only ever taken over a copy: the owner of a region may write while it is read.
    #[inline]
    pub(super) fn new(scratch: &'a mut [u8], crc: bool, allows_zero_copy: bool) -> Self {
        let uncopied = [(0, Source::from(&[][..])); MAX_ZERO_COPY];
        Self { scratch, used: 0, uncopied, uncopied_count: 0, size: 0, crc, allows_zero_copy: allows_zero_copy && !crc }
    }

    /// In bytes on the wire.
    #[inline]
    pub(super) fn size(&self) -> usize {
        self.size
    }

    #[inline]
    pub(super) fn has_room_for(&self, header: &Header) -> bool {
        self.uncopied_count < MAX_ZERO_COPY && self.used + Header::MAX + header.frame_size() <= self.scratch.len()
    }

    /// Adds a frame, to which `fill` adds the payload; if that fails, nothing is added.
    #[inline]
    pub(super) fn frame<E>(&mut self, header: &Header, fill: impl FnOnce(&mut Self) -> Result<(), E>) -> Result<(), E> {
        let (start, uncopied_count) = (self.used, self.uncopied_count);
        self.scratch[start..][..Header::MAX].copy_from_slice(&header.encode());
        self.used += header.size();
        fill(self).inspect_err(|_| (self.used, self.uncopied_count) = (start, uncopied_count))?;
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
        if bytes.len() >= ZERO_COPY_FROM && self.allows_zero_copy && self.uncopied_count < MAX_ZERO_COPY {
            self.uncopied[self.uncopied_count] = (self.used, bytes);
            self.uncopied_count += 1;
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
        if self.uncopied_count == 0 {
            return work(&[copied(0, self.used)]);
        }
        let mut parts = [copied(0, 0); super::MAX_PARTS];
        let mut from = 0;
        for (index, &(to, payload)) in self.uncopied[..self.uncopied_count].iter().enumerate() {
            (parts[2 * index], parts[2 * index + 1], from) = (copied(from, to), payload, to);
        }
        parts[2 * self.uncopied_count] = copied(from, self.used);
        work(&parts[..=2 * self.uncopied_count])
    }

    /// The whole batch, unless some of it is zero-copy.
    pub(super) fn as_copied(&self) -> Option<&[u8]> {
        (self.uncopied_count == 0).then(|| &self.scratch[..self.used])
    }
}
