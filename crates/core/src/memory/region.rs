//! Memory regions: the one place where a checked key becomes a pointer.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use nicless_host::address_space;
use nicless_host::bytes::{Sink, Source};
use rustix::io::Errno;

use super::audit::Audit;
use super::{Access, Allocation, Extent, Holder, Memory};
use crate::fault::KeyFault;
use crate::refusal::{Refusal, RefusalKind, existing, room_for};
use crate::table::Id;
use crate::verbs::PdId;
use crate::work::Sge;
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
    /// part of it while a request or a peer may write that part. With [`Access::ON_DEMAND`] it
    /// need only stay mapped during each access.
    pub unsafe fn new(start: *mut u8, length: usize, iova: u64, access: Access) -> Result<Self, Refusal> {
        let registration = Self::described(start.expose_provenance(), length, iova, access)?;
        if access.contains(Access::ON_DEMAND) {
            return Ok(registration);
        }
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

    /// Describes part of device memory, which no Rust reference ever covers.
    pub(super) fn of_device_memory(
        all: &Arc<Allocation>,
        offset: usize,
        length: usize,
        access: Access,
    ) -> Result<Self, Refusal> {
        check_rights(access)?;
        let Some(part) = all.bytes().get(offset, length) else {
            refuse!(Invalid, "{length} bytes at offset {offset} exceed the device memory's {}", all.bytes().len());
        };
        let host_address = part.as_ptr().expose_provenance();
        Ok(Self { host_address, length, iova: 0, access, allocation: Some(Arc::clone(all)) })
    }

    fn described(host_address: usize, length: usize, iova: u64, access: Access) -> Result<Self, Refusal> {
        check_rights(access)?;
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

fn check_rights(access: Access) -> Result<(), Refusal> {
    if access.intersects(Access::REMOTE_CHANGE) && !access.contains(Access::LOCAL_WRITE) {
        refuse!(Invalid, "{} needs IBV_ACCESS_LOCAL_WRITE too", access & Access::REMOTE_CHANGE);
    }
    Ok(())
}

pub type MrId = Id<Region>;

pub struct Region {
    pub(super) extent: Extent,
    host_address: usize,
    allocation: Option<Arc<Allocation>>,
    pub(super) bound_windows: u32,
    audit: Option<Box<Audit>>,
}

impl Region {
    fn new(key: u32, pd: PdId, registration: Registration) -> Self {
        let Registration { host_address, length, iova, access, allocation } = registration;
        let is_pinned = allocation.is_none() && !access.contains(Access::ON_DEMAND);
        let audit = is_pinned.then(|| Audit::begin(host_address..host_address + length)).flatten();
        let access = if audit.is_some() { access | Access::AUDITED } else { access };
        Self {
            extent: Extent { key, pd, start: iova, size: length as u64, access },
            host_address,
            allocation,
            bound_windows: 0,
            audit,
        }
    }

    pub(crate) fn terms(&self) -> (u64, Access) {
        (self.extent.start, self.extent.access - Access::AUDITED)
    }

    /// The whole pages that a card would lock for it.
    pub(crate) fn pinned_bytes(&self) -> u64 {
        let page = rustix::param::page_size() as u64;
        let span = (self.host_address as u64 % page).saturating_add(self.extent.size);
        if self.extent.access.contains(Access::ON_DEMAND) { 0 } else { span.next_multiple_of(page) }
    }

    pub(crate) fn audit_at_the_end(&self) {
        self.audit.iter().for_each(|audit| audit.end(self.key()));
    }

    pub(crate) fn pd(&self) -> PdId {
        self.extent.pd
    }

    pub(crate) fn key(&self) -> u32 {
        self.extent.key
    }

    pub(crate) fn allocation_id(&self) -> Option<u64> {
        self.allocation.as_deref().map(Allocation::id)
    }

    /// The `length` bytes at `offset`, which the caller has admitted under `key`. If the region is
    /// paged on demand, only [`Self::open`] may hand them on.
    #[inline(always)]
    pub(super) fn piece(&self, key: u32, offset: u64, length: u32) -> Piece<'_> {
        assert!(self.extent.size.checked_sub(offset).is_some_and(|left| u64::from(length) <= left));
        let start = std::ptr::with_exposed_provenance_mut(self.host_address + offset as usize);
        // SAFETY: the bytes lie in the region, for which the maker of the `Registration` vouched until
        // deregistration, which needs `&mut` to the table that `self` borrows. Read-only memory is
        // registered without any write right, and `Piece::sink` is reached only after one was checked.
        let bytes = unsafe { Sink::from_raw(start, length as usize) };
        Piece { bytes, key, allocation: self.allocation.as_deref() }
    }

    /// All its bytes, on the same terms.
    #[inline(always)]
    pub(super) fn all(&self) -> Sink<'_> {
        // SAFETY: as in `piece`.
        unsafe { Sink::from_raw(std::ptr::with_exposed_provenance_mut(self.host_address), self.extent.size as usize) }
    }

    /// A part of `whole`, which the caller has admitted at `offset`, with its pages there if they come on demand.
    pub(super) fn open(
        &self,
        whole: &Sge,
        offset: u64,
        part: (u32, u32),
        needed: Access,
    ) -> Result<Piece<'_>, KeyFault> {
        let piece = self.piece(whole.key, offset, whole.length).part(part.0, part.1);
        if self.audit.as_ref().is_some_and(|audit| !audit.allows_use(self.key())) {
            return Err(KeyFault::Unmapped { key: whole.key });
        }
        if self.extent.access.contains(Access::ON_DEMAND) {
            let (start, written) =
                (piece.bytes.as_ptr().addr(), needed.intersects(Access::LOCAL_WRITE | Access::REMOTE_CHANGE));
            address_space::page_in(start..start + piece.bytes.len(), written)
                .map_err(|cause| KeyFault::Unpageable { key: whole.key, cause })?;
        }
        Ok(piece)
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
        let id = self.regions.insert(Region::new(0, pd, registration));
        self.regions[id].extent.key = self.keys.issue(Holder::Region(id));
        Ok(id)
    }

    pub(crate) fn without_windows(&self, id: MrId) -> Result<&Region, Refusal> {
        let region = existing("memory region", self.regions.get(id))?;
        if region.bound_windows > 0 {
            refuse!(Busy, "{} memory windows are still bound to the region", region.bound_windows);
        }
        Ok(region)
    }

    /// Returns the region as it was.
    pub(crate) fn reregister(&mut self, id: MrId, pd: PdId, registration: Registration) -> Result<Region, Refusal> {
        let key = self.without_windows(id)?.key();
        Ok(std::mem::replace(&mut self.regions[id], Region::new(key, pd, registration)))
    }

    pub(crate) fn deregister(&mut self, id: MrId) -> Result<Region, Refusal> {
        self.keys.retire(self.without_windows(id)?.key());
        existing("memory region", self.regions.remove(id))
    }

    /// The errno values are those of ibv_advise_mr(3).
    pub(crate) fn pageable_range(&self, pd: PdId, sge: &Sge, needed: Access) -> Result<Range<usize>, Refusal> {
        let refusal = |errno: Errno, fault: KeyFault| Refusal::new(RefusalKind::System(errno.raw_os_error()), fault);
        let region =
            self.region_with(sge.key).ok_or_else(|| refusal(Errno::NOENT, KeyFault::Unknown { key: sge.key }))?;
        if !region.extent.access.contains(Access::ON_DEMAND) {
            return Err(refusal(Errno::INVAL, KeyFault::MissingRight { key: sge.key, missing: Access::ON_DEMAND }));
        }
        match region.extent.admit(pd, sge.address, sge.length.into(), needed) {
            Ok(offset) => {
                Ok(region.host_address + offset as usize..region.host_address + offset as usize + sge.length as usize)
            }
            Err(fault @ KeyFault::OutOfRange { .. }) => Err(refusal(Errno::FAULT, fault)),
            Err(fault) => Err(refusal(Errno::PERM, fault)),
        }
    }
}
