//! Memory regions: the one place where a checked key becomes a pointer.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;

use nicless_host::memory::address_space;
use nicless_host::memory::bytes::Sink;
use nicless_host::memory::pages::{self, Change, Pages, Reach};
use nicless_host::report::code::Code;
use nicless_host::report::log;
use rustix::io::Errno;

use super::audit::Audit;
use super::{Access, Allocation, Extent, Holder, Memory, Piece};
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
    backing: Backing,
    /// For [`crate::Nic::reregister`]: the region keeps the pages that it has, whatever is now at their address.
    pub keeps_pages: bool,
}

#[derive(Debug)]
enum Backing {
    Ours(Arc<Allocation>),
    /// The program's, which a card would pin.
    Pinned(Pages),
    /// Whatever the program has at the address at the time of an access.
    OnDemand,
}

impl Registration {
    /// Describes `length` bytes at `start`, which requests will address from `iova`.
    ///
    /// # Safety
    /// No Rust reference covers a part of it while a request or a peer may write that part. Until the
    /// region is deregistered the memory stays mapped, or the device is told of each change
    /// ([`crate::Nic::follow_pages`]) and [`nicless_host::memory::guard::install`] has been called.
    pub unsafe fn new(start: *mut u8, length: usize, iova: u64, access: Access) -> Result<Self, Refusal> {
        let registration = Self::described(start.expose_provenance(), length, iova, access)?;
        if access.contains(Access::ON_DEMAND) {
            return Ok(registration);
        }
        let written = access.intersects(Access::LOCAL_WRITE | Access::MW_BIND);
        let parts = address_space::check(pages::around(start.addr()..start.addr() + length), written)
            .map_err(|unusable| Refusal::new(RefusalKind::BadMemory, unusable.not_before(start.addr())))?;
        Ok(Self { backing: Backing::Pinned(Pages::pin(parts, written)), ..registration })
    }

    /// Describes all of `allocation`, addressed by its pointer, and keeps it alive.
    ///
    /// # Safety
    /// No Rust reference covers a part of it while a request or a peer may write that part.
    pub unsafe fn of_allocation(allocation: Arc<Allocation>, access: Access) -> Result<Self, Refusal> {
        let (start, length) = (allocation.bytes().as_ptr().expose_provenance(), allocation.bytes().len());
        Ok(Self { backing: Backing::Ours(allocation), ..Self::described(start, length, start as u64, access)? })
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
        Ok(Self { host_address, length, iova: 0, access, backing: Backing::Ours(Arc::clone(all)), keeps_pages: false })
    }

    fn described(host_address: usize, length: usize, iova: u64, access: Access) -> Result<Self, Refusal> {
        check_rights(access)?;
        if length == 0 && host_address.is_multiple_of(rustix::param::page_size()) {
            refuse!(Invalid, "a region must cover a page, and an empty one at the start of a page covers none");
        }
        if host_address.checked_add(length).is_none() || iova.checked_add(length.saturating_sub(1) as u64).is_none() {
            refuse!(Invalid, "{length} bytes at {host_address:#x} (iova {iova:#x}) wrap around the address space");
        }
        if !(iova ^ host_address as u64).is_multiple_of(rustix::param::page_size() as u64) {
            refuse!(Invalid, "iova {iova:#x} and address {host_address:#x} must have the same offset in their pages");
        }
        let iova = if access.contains(Access::ZERO_BASED) { 0 } else { iova };
        Ok(Self { host_address, length, iova, access, backing: Backing::OnDemand, keeps_pages: false })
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
    backing: Backing,
    pub(super) bound_windows: u32,
    /// A request has used pages that the program no longer has.
    is_known_stale: Cell<bool>,
    audit: Option<Box<Audit>>,
}

impl Region {
    fn new(key: u32, pd: PdId, registration: Registration) -> Self {
        let Registration { host_address, length, iova, access, backing, .. } = registration;
        let is_pinned = matches!(backing, Backing::Pinned(_));
        let audit = is_pinned.then(|| Audit::begin(host_address..host_address + length)).flatten();
        let access = if audit.is_some() { access | Access::AUDITED } else { access };
        Self {
            extent: Extent { key, pd, start: iova, size: length as u64, access },
            host_address,
            backing,
            bound_windows: 0,
            is_known_stale: Cell::new(false),
            audit,
        }
    }

    pub(crate) fn terms(&self) -> (u64, Access) {
        (self.extent.start, self.extent.access - Access::AUDITED - Access::DISTURBED)
    }

    fn addresses(&self) -> Range<usize> {
        self.host_address..self.host_address + self.extent.size as usize
    }

    #[inline]
    pub(super) fn pages(&self) -> Option<&Pages> {
        if let Backing::Pinned(pages) = &self.backing { Some(pages) } else { None }
    }

    #[inline]
    pub(super) fn allocation(&self) -> Option<&Allocation> {
        if let Backing::Ours(allocation) = &self.backing { Some(allocation) } else { None }
    }

    pub(super) fn is_disturbed(&self) -> bool {
        self.extent.access.contains(Access::DISTURBED)
    }

    /// See [`Pages::undergo`].
    pub(super) fn undergo(&mut self, range: &Range<usize>, change: &Change) -> bool {
        let Backing::Pinned(pages) = &mut self.backing else { return false };
        let is_changed = pages.undergo(range, change);
        self.extent.access.set(Access::DISTURBED, !pages.are_undisturbed());
        is_changed
    }

    /// The whole pages that a card would lock for it.
    pub(crate) fn pinned_bytes(&self) -> u64 {
        let page = rustix::param::page_size() as u64;
        let span = (self.host_address as u64 % page).saturating_add(self.extent.size);
        if self.extent.access.contains(Access::ON_DEMAND) { 0 } else { span.next_multiple_of(page) }
    }

    pub(crate) fn audit_at_the_end(&self) {
        let has_left = self.pages().is_some_and(|pages| pages.have_left(self.addresses()));
        self.audit.iter().for_each(|audit| audit.end(self.key(), has_left));
    }

    pub(crate) fn pd(&self) -> PdId {
        self.extent.pd
    }

    pub(crate) fn key(&self) -> u32 {
        self.extent.key
    }

    pub(crate) fn allocation_id(&self) -> Option<u64> {
        self.allocation().map(Allocation::id)
    }

    /// The `length` bytes at `offset`, which the caller has admitted under `key`. If the region is
    /// checked in use, only [`Self::open`] may hand them on.
    #[inline(always)]
    pub(super) fn piece(&self, key: u32, offset: u64, length: u32) -> Piece<'_> {
        assert!(self.extent.size.checked_sub(offset).is_some_and(|left| u64::from(length) <= left));
        let start = std::ptr::with_exposed_provenance_mut(self.host_address + offset as usize);
        // SAFETY: the bytes lie in the region, for which the maker of the `Registration` vouched until
        // deregistration, which needs `&mut` to the table that `self` borrows. Read-only memory is
        // registered without any write right, and a piece is written only after one was checked.
        let bytes = unsafe { Sink::from_raw(start, length as usize) };
        Piece { bytes, key, region: Some(self), is_staged: false }
    }

    /// All its bytes, on the same terms.
    #[inline(always)]
    pub(super) fn all(&self) -> Sink<'_> {
        // SAFETY: as in `piece`.
        unsafe { Sink::from_raw(std::ptr::with_exposed_provenance_mut(self.host_address), self.extent.size as usize) }
    }

    /// A part of `whole`, which the caller has admitted at `offset`, wherever its pages now are.
    pub(super) fn open(
        &self,
        whole: &Sge,
        offset: u64,
        part: (u32, u32),
        needed: Access,
    ) -> Result<Piece<'_>, KeyFault> {
        let (piece, key) = (self.piece(whole.key, offset, whole.length).part(part.0, part.1), whole.key);
        let (start, written) =
            (piece.bytes.as_ptr().addr(), needed.intersects(Access::LOCAL_WRITE | Access::REMOTE_CHANGE));
        let addresses = start..start + piece.bytes.len();
        let pages = self.pages().filter(|_| self.is_disturbed());
        let has_left = pages.is_some_and(|pages| pages.have_left(addresses.clone()));
        if self.audit.as_ref().is_some_and(|audit| !audit.allows_use(self.key(), has_left)) {
            return Err(KeyFault::Unmapped { key });
        }
        if let Backing::OnDemand = self.backing {
            address_space::page_in(addresses, written).map_err(|cause| KeyFault::Unpageable { key, cause })?;
            return Ok(piece);
        }
        let Some(pages) = pages else { return Ok(piece) };
        let reach = pages.reach(addresses, written).map_err(|lost| KeyFault::Lost { key, lost })?;
        if has_left && !self.is_known_stale.replace(true) {
            log::suspect(
                Code::MemoryUnmapped,
                format_args!(
                    "a request has used the memory registered at {start:#x} (key {key:#x}) after it was unmapped, \
                     freed or moved. As on a card it reached the old pages, and not what is at that address now"
                ),
            );
        }
        let (Reach::At(address) | Reach::Staged(address)) = reach;
        // SAFETY: as in `piece`. Kept pages and the stage last until the region changes, which needs `&mut`.
        let bytes = unsafe { Sink::from_raw(std::ptr::with_exposed_provenance_mut(address), piece.bytes.len()) };
        Ok(Piece { bytes, is_staged: reach == Reach::Staged(address), ..piece })
    }
}

impl Memory {
    pub(crate) fn register(&mut self, pd: PdId, registration: Registration) -> Result<MrId, Refusal> {
        room_for("memory regions", self.regions.len(), limits::MAX_MR)?;
        let id = self.regions.insert(Region::new(0, pd, registration));
        self.regions[id].extent.key = self.keys.issue(Holder::Region(id));
        self.pins.insert(id, self.regions[id].pages());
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
        self.pins.remove(id, self.regions[id].pages());
        let (region, keeps_pages) = (&mut self.regions[id], registration.keeps_pages);
        let mut old = std::mem::replace(region, Region::new(key, pd, registration));
        if keeps_pages && old.is_disturbed() && region.pages().is_some() {
            std::mem::swap(&mut old.backing, &mut region.backing);
            region.extent.access |= Access::DISTURBED;
        }
        self.pins.insert(id, self.regions[id].pages());
        Ok(old)
    }

    pub(crate) fn deregister(&mut self, id: MrId) -> Result<Region, Refusal> {
        self.keys.retire(self.without_windows(id)?.key());
        self.pins.remove(id, self.regions[id].pages());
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
