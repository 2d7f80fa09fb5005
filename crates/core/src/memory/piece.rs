//! Registered bytes that have passed every check, and the two ways to use them.
#![allow(unsafe_code)]

use nicless_host::memory::bytes::{Sink, Source};
use nicless_host::memory::guard;
use nicless_host::memory::pages::{Loss, Lost};

use super::region::Region;
use super::{Allocation, MrCache};
use crate::access::Access;
use crate::fault::KeyFault;
use crate::ids::PdId;
use crate::work::Sge;

impl MrCache {
    /// `length` bytes at `offset` in a buffer that passes every check and is in the MR cache. The caller's copy
    /// tells it of a fault, and it may write only if it has asked for a right to.
    #[inline(always)]
    pub(crate) fn cached_part(
        &self,
        pd: PdId,
        sge: &Sge,
        offset: u32,
        length: usize,
        needed: Access,
    ) -> Option<Sink<'_>> {
        let piece = self.try_local(pd, sge, needed)?;
        debug_assert!(!piece.is_staged);
        piece.bytes.get(offset as usize, length)
    }
}

/// Contiguous bytes of a region.
#[derive(Clone, Copy)]
pub struct Piece<'a> {
    pub(super) bytes: Sink<'a>,
    pub(super) key: u32,
    pub(super) region: Option<&'a Region>,
    /// The bytes stand in for pages that are apart or protected, and hold their contents only during a use.
    pub(super) is_staged: bool,
}

impl<'a> Piece<'a> {
    /// For a request of no bytes, which needs no key.
    pub(crate) fn empty() -> Self {
        Self { bytes: (&mut [][..]).into(), key: 0, region: None, is_staged: false }
    }

    /// Runs `read`, which takes the bytes from [`Self::source`], and fails if a copy in it has.
    #[inline(always)]
    pub(crate) fn read<T>(self, read: impl FnOnce(Self) -> T) -> Result<T, KeyFault> {
        if self.is_staged {
            self.stage(false)?;
        }
        guard::watch(|| read(self)).map_err(|address| self.faulted(address))
    }

    /// The same for a piece that was opened with a right to write.
    #[inline(always)]
    pub(crate) fn write<T>(self, write: impl FnOnce(Sink<'_>) -> T) -> Result<T, KeyFault> {
        let result = self.read(|piece| write(piece.bytes))?;
        if self.is_staged {
            self.stage(true)?;
        }
        Ok(result)
    }

    #[cold]
    fn stage(self, back: bool) -> Result<(), KeyFault> {
        let Some(pages) = self.region.and_then(Region::pages) else { return Ok(()) };
        // SAFETY: only `write` stores, and its caller has checked the right to.
        let staged = if back { unsafe { pages.store(self.bytes) } } else { pages.fetch(self.bytes) };
        staged.map_err(|lost| KeyFault::Lost { key: self.key, lost })
    }

    #[cold]
    fn faulted(self, address: usize) -> KeyFault {
        let address = self.region.and_then(Region::pages).map_or(address, |pages| pages.registered_address(address));
        KeyFault::Lost { key: self.key, lost: Lost(address, Loss::Faulted) }
    }

    #[inline]
    pub fn source(&self) -> Source<'a> {
        self.bytes.as_source()
    }

    /// The key whose revocation ends the right to these bytes.
    #[inline]
    pub fn key(&self) -> u32 {
        self.key
    }

    #[inline]
    pub fn allocation(&self) -> Option<&'a Allocation> {
        self.region?.allocation()
    }

    /// At most `length` bytes from `offset` on.
    #[inline]
    pub fn part(self, offset: u32, length: u32) -> Self {
        Self { bytes: self.bytes.split_at(offset as usize).1.split_at(length as usize).0, ..self }
    }
}
