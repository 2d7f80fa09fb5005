//! Memory regions: the one place where a checked key becomes a pointer.
#![allow(unsafe_code)]

use std::sync::Arc;

use nicless_host::address_space;
use nicless_host::bytes::{Sink, Source};

use super::{Access, Allocation, Extent, Holder, Memory};
use crate::refusal::{Refusal, RefusalKind, existing, room_for};
use crate::table::Id;
use crate::verbs::PdId;
use crate::{limits, refuse};

/// A checked range of memory, ready for [`crate::Nic::register`]. Checking asks the kernel, so it
/// is done apart from the device's lock.
#[derive(Debug)]
pub struct Registration {
    host_address: usize,
    length: usize,
    iova: u64,
    access: Access,
    allocation: Option<Arc<Allocation>>,
}

impl Registration {
    /// Describes `length` bytes at `start`, which requests will address from `iova`.
    ///
    /// # Safety
    /// Until the region is deregistered the memory stays mapped, and no Rust reference covers a
    /// part of it while a request or a peer may write that part.
    pub unsafe fn new(start: *mut u8, length: usize, iova: u64, access: Access) -> Result<Self, Refusal> {
        let registration = Self::described(start.expose_provenance(), length, iova, access)?;
        let written = access.intersects(Access::LOCAL_WRITE | Access::MW_BIND);
        address_space::check(start.addr()..start.addr() + length, written)
            .map_err(|unusable| Refusal::new(RefusalKind::BadMemory, unusable))?;
        Ok(registration)
    }

    /// Describes all of `allocation`, addressed by its pointer, and keeps it alive.
    ///
    /// # Safety
    /// No Rust reference covers a part of it while a request or a peer may write that part.
    pub unsafe fn of_allocation(allocation: Arc<Allocation>, access: Access) -> Result<Self, Refusal> {
        let (start, length) = (allocation.bytes().as_ptr().expose_provenance(), allocation.bytes().len());
        Ok(Self { allocation: Some(allocation), ..Self::described(start, length, start as u64, access)? })
    }

    fn described(host_address: usize, length: usize, iova: u64, access: Access) -> Result<Self, Refusal> {
        if access.intersects(Access::REMOTE_CHANGE) && !access.contains(Access::LOCAL_WRITE) {
            refuse!(Invalid, "{} needs IBV_ACCESS_LOCAL_WRITE too", access & Access::REMOTE_CHANGE);
        }
        if length == 0 {
            refuse!(Invalid, "a region cannot be empty");
        }
        if host_address.checked_add(length).is_none() || iova.checked_add(length as u64 - 1).is_none() {
            refuse!(Invalid, "{length} bytes at {host_address:#x} (iova {iova:#x}) wrap around the address space");
        }
        if !(iova ^ host_address as u64).is_multiple_of(rustix::param::page_size() as u64) {
            refuse!(Invalid, "iova {iova:#x} and address {host_address:#x} must have the same offset in their pages");
        }
        let iova = if access.contains(Access::ZERO_BASED) { 0 } else { iova };
        Ok(Self { host_address, length, iova, access, allocation: None })
    }
}

pub type MrId = Id<Region>;

pub struct Region {
    pub(super) extent: Extent,
    host_address: usize,
    allocation: Option<Arc<Allocation>>,
    pub(super) bound_windows: u32,
}

impl Region {
    pub(crate) fn pd(&self) -> PdId {
        self.extent.pd
    }

    pub(crate) fn key(&self) -> u32 {
        self.extent.key
    }

    pub(crate) fn allocation_id(&self) -> Option<u64> {
        self.allocation.as_deref().map(Allocation::id)
    }

    /// The `length` bytes at `offset`, which the caller has admitted under `key`.
    #[inline(always)]
    pub(super) fn piece(&self, key: u32, offset: u64, length: u32) -> Piece<'_> {
        let start = std::ptr::with_exposed_provenance_mut(self.host_address);
        // SAFETY: the maker of the `Registration` vouched for this memory until deregistration,
        // which needs `&mut` to the table that `self` borrows. Read-only memory is registered
        // without any write right, and `Piece::sink` is reached only after one was checked.
        let all = unsafe { Sink::from_raw(start, self.extent.size as usize) };
        let bytes = all.get(offset as usize, length as usize).expect("the range was admitted");
        Piece { bytes, key, allocation: self.allocation.as_deref() }
    }
}

/// Contiguous registered memory that has passed every check.
#[derive(Clone, Copy, Debug)]
pub struct Piece<'a> {
    bytes: Sink<'a>,
    key: u32,
    allocation: Option<&'a Allocation>,
}

impl<'a> Piece<'a> {
    #[inline]
    pub fn source(&self) -> Source<'a> {
        self.bytes.as_source()
    }

    #[inline]
    pub(crate) fn sink(&self) -> Sink<'a> {
        self.bytes
    }

    /// The key whose revocation ends the right to these bytes.
    #[inline]
    pub fn key(&self) -> u32 {
        self.key
    }

    #[inline]
    pub fn allocation(&self) -> Option<&'a Allocation> {
        self.allocation
    }

    /// At most `length` bytes from `offset` on.
    #[inline]
    pub fn part(self, offset: u32, length: u32) -> Self {
        Self { bytes: self.bytes.split_at(offset as usize).1.split_at(length as usize).0, ..self }
    }
}

impl Memory {
    pub(crate) fn register(&mut self, pd: PdId, registration: Registration) -> Result<MrId, Refusal> {
        room_for("memory regions", self.regions.len(), limits::MAX_MR)?;
        let Registration { host_address, length, iova, access, allocation } = registration;
        let extent = Extent { key: 0, pd, start: iova, size: length as u64, access };
        let id = self.regions.insert(Region { extent, host_address, allocation, bound_windows: 0 });
        self.regions[id].extent.key = self.keys.issue(Holder::Region(id));
        Ok(id)
    }

    pub(crate) fn deregister(&mut self, id: MrId) -> Result<Region, Refusal> {
        let region = existing("memory region", self.regions.get(id))?;
        if region.bound_windows > 0 {
            refuse!(Busy, "{} memory windows are still bound to the region", region.bound_windows);
        }
        self.keys.retire(region.key());
        existing("memory region", self.regions.remove(id))
    }
}
