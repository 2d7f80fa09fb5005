//! Regions, windows and the keys that open them. Every access to a program's memory starts here.

mod allocation;
mod keys;
mod region;
mod window;

use std::fmt;

pub use allocation::Allocation;
use keys::{Holder, Keys};
use region::Region;
pub use region::{MrId, Piece, Registration};
use window::Window;
pub use window::{Binding, MwId, WindowKind};

use crate::fault::KeyFault;
use crate::qp::QpId;
use crate::table::Table;
use crate::verbs::PdId;
use crate::work::{Remote, Sge};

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
    }
}

impl Access {
    pub const REMOTE: Self = Self::REMOTE_WRITE.union(Self::REMOTE_READ).union(Self::REMOTE_ATOMIC);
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
    /// Checks a request against this extent, and returns its offset in it.
    #[inline]
    fn admit(&self, pd: PdId, address: u64, length: u64, needed: Access) -> Result<u64, KeyFault> {
        let Self { key, start, size, .. } = *self;
        let offset = address.wrapping_sub(start);
        if self.pd != pd {
            Err(KeyFault::OtherDomain { key })
        } else if !self.access.contains(needed) {
            Err(KeyFault::MissingRight { key, missing: needed - self.access })
        } else if address < start || offset > size || length > size - offset {
            Err(KeyFault::OutOfRange { key, address, length, start, size })
        } else {
            Ok(offset)
        }
    }
}

#[derive(Default)]
pub(crate) struct Memory {
    pub(crate) regions: Table<Region>,
    pub(crate) windows: Table<Window>,
    keys: Keys,
}

impl Memory {
    #[inline]
    fn region_with(&self, key: u32) -> Option<&Region> {
        match self.keys.holder(key)? {
            Holder::Region(id) => Some(&self.regions[id]).filter(|region| region.extent.key == key),
            Holder::Window(_) => None,
        }
    }

    #[inline]
    pub(crate) fn local(&self, pd: PdId, sge: &Sge, needed: Access) -> Result<Piece<'_>, KeyFault> {
        let region = self.region_with(sge.key).ok_or(KeyFault::Unknown { key: sge.key })?;
        let offset = region.extent.admit(pd, sge.address, sge.length.into(), needed)?;
        Ok(region.piece(sge.key, offset, sge.length))
    }

    /// Checks the `length` bytes at `at` for a request that arrived on `qp`.
    #[inline]
    pub(crate) fn remote(
        &self,
        pd: PdId,
        qp: QpId,
        at: Remote,
        length: u32,
        needed: Access,
    ) -> Result<Piece<'_>, KeyFault> {
        match self.keys.holder(at.key) {
            Some(Holder::Window(window)) => self.through_window(window, pd, qp, at, length, needed),
            _ => self.local(pd, &Sge { address: at.address, length, key: at.key }, needed),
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
        mut visit: impl FnMut(Piece<'a>),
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
            visit(self.local(pd, sge, needed)?.part(offset, taken));
            (offset, length) = (0, length - taken);
        }
        Ok(())
    }
}
