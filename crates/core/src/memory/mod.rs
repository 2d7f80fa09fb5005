//! Regions, windows and the keys that open them. Every access to a program's memory starts here.

mod allocation;
mod audit;
mod device;
mod doorway;
mod keys;
mod piece;
mod pinning;
mod region;
mod window;

use std::fmt;

pub use allocation::Allocation;
use device::DeviceMemory;
pub use device::DmId;
pub(crate) use doorway::Doorway;
use keys::{Holder, Keys};
pub use piece::Piece;
use pinning::PinIndex;
use region::Region;
pub use region::{MrId, Registration};
use window::Window;
pub use window::{Binding, MwId, WindowKind};

use crate::fault::KeyFault;
use crate::qp::QpId;
use crate::table::Table;
use crate::verbs::PdId;
use crate::work::Sge;

bitflags::bitflags! {
    /// The bits are those of `enum ibv_access_flags`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Access: u32 {
        const LOCAL_WRITE = 1;
        const REMOTE_WRITE = 1 << 1;
        const REMOTE_READ = 1 << 2;
        const REMOTE_ATOMIC = 1 << 3;
        const MW_BIND = 1 << 4;
        const ZERO_BASED = 1 << 5;
        const ON_DEMAND = 1 << 6;
    }
}

impl Access {
    pub const REMOTE: Self = Self::REMOTE_WRITE.union(Self::REMOTE_READ).union(Self::REMOTE_ATOMIC);
    /// No right, but a mark of ours: `--strict` looks at each access.
    const AUDITED: Self = Self::from_bits_retain(1 << 31);
    /// Another: some of the pages are not at their address, or are protected.
    const DISTURBED: Self = Self::from_bits_retain(1 << 30);
    /// Such a region has no fast path.
    const CHECKED_IN_USE: Self = Self::ON_DEMAND.union(Self::AUDITED).union(Self::DISTURBED);
    const REMOTE_CHANGE: Self = Self::REMOTE_WRITE.union(Self::REMOTE_ATOMIC);
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.iter_names().map(|(name, _)| format!("IBV_ACCESS_{name}")).collect();
        f.write_str(&names.join(" | "))
    }
}

/// What a key opens: `size` bytes that requests address from `start`.
#[derive(Clone, Copy, Debug)]
struct Extent {
    key: u32,
    pd: PdId,
    start: u64,
    size: u64,
    access: Access,
}

impl Extent {
    /// A request's offset in this extent, if it is allowed.
    #[inline(always)]
    fn offset_of(&self, pd: PdId, address: u64, length: u64, needed: Access) -> Option<u64> {
        let offset = address.checked_sub(self.start)?;
        (self.pd == pd && self.access.contains(needed) && length <= self.size.checked_sub(offset)?).then_some(offset)
    }

    /// The same, or else which check failed.
    fn admit(&self, pd: PdId, address: u64, length: u64, needed: Access) -> Result<u64, KeyFault> {
        let Self { key, start, size, .. } = *self;
        match self.offset_of(pd, address, length, needed) {
            Some(offset) => Ok(offset),
            None if self.pd != pd => Err(KeyFault::OtherDomain { key }),
            None if !self.access.contains(needed) => Err(KeyFault::MissingRight { key, missing: needed - self.access }),
            None => Err(KeyFault::OutOfRange { key, address, length, start, size }),
        }
    }
}

pub(crate) struct Memory {
    pub(crate) regions: Table<Region>,
    pub(crate) windows: Table<Window>,
    pub(crate) device: Table<DeviceMemory>,
    keys: Keys,
    pins: PinIndex,
}

impl Memory {
    pub(crate) fn new(environment: std::sync::Arc<dyn crate::Environment>) -> Self {
        let (regions, windows, device, pins) = Default::default();
        Self { regions, windows, device, pins, keys: Keys(Default::default(), environment) }
    }

    #[inline(always)]
    fn region_with(&self, key: u32) -> Option<&Region> {
        match self.keys.holder(key)? {
            Holder::Region(id) => Some(&self.regions[id]).filter(|region| region.extent.key == key),
            Holder::Window(_) => None,
        }
    }

    /// The same, if it has the rights and needs no look at its pages.
    #[inline(always)]
    fn ready_region(&self, key: u32, needed: Access) -> Option<&Region> {
        self.region_with(key).filter(|region| region.extent.access & (needed | Access::CHECKED_IN_USE) == needed)
    }

    /// The memory that a region's own key opens, unless its pages need a look first.
    #[inline(always)]
    pub(crate) fn try_local(&self, pd: PdId, sge: &Sge, needed: Access) -> Option<Piece<'_>> {
        let region = self.ready_region(sge.key, needed)?;
        Some(region.piece(sge.key, region.extent.offset_of(pd, sge.address, sge.length.into(), needed)?, sge.length))
    }

    /// Checks all of `sge`, and opens a part of it, given by its offset and length.
    #[inline]
    fn local(&self, pd: PdId, sge: &Sge, part: (u32, u32), needed: Access) -> Result<Piece<'_>, KeyFault> {
        match self.try_local(pd, sge, needed) {
            Some(all) => Ok(all.part(part.0, part.1)),
            None => self.page_in_or_explain(pd, sge, part, needed),
        }
    }

    #[cold]
    fn page_in_or_explain(&self, pd: PdId, sge: &Sge, part: (u32, u32), needed: Access) -> Result<Piece<'_>, KeyFault> {
        let region = self.region_with(sge.key).ok_or(KeyFault::Unknown { key: sge.key })?;
        let offset = region.extent.admit(pd, sge.address, sge.length.into(), needed)?;
        region.open(sge, offset, part, needed)
    }

    /// The same for a request that arrived on `qp`, whose key may be a window's.
    #[inline]
    pub(crate) fn remote(
        &self,
        pd: PdId,
        qp: QpId,
        whole: &Sge,
        part: (u32, u32),
        needed: Access,
    ) -> Result<Piece<'_>, KeyFault> {
        match self.keys.holder(whole.key) {
            Some(Holder::Window(window)) => self.through_window(window, pd, qp, whole, part, needed),
            _ => self.local(pd, whole, part, needed),
        }
    }

    /// Visits the pieces that make up `length` bytes at `offset` in `list`, which is long enough.
    /// An empty SGE is skipped unchecked.
    #[inline]
    pub(crate) fn visit<'a>(
        &'a self,
        pd: PdId,
        list: &[Sge],
        (mut offset, mut length): (u32, u32),
        needed: Access,
        mut visit: impl FnMut(Piece<'a>) -> Result<(), KeyFault>,
    ) -> Result<(), KeyFault> {
        for sge in list {
            if length == 0 {
                break;
            }
            if offset >= sge.length {
                offset -= sge.length;
                continue;
            }
            let taken = length.min(sge.length - offset);
            visit(self.local(pd, sge, (offset, taken), needed)?)?;
            (offset, length) = (0, length - taken);
        }
        Ok(())
    }
}
