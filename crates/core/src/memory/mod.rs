//! Regions, windows and the keys that open them. Every access to a program's memory starts here.
//!
//! The device has one [`KeyTable`]. A worker takes a key from there into its cache on first use.

mod allocation;
mod audit;
mod cache;
mod device;
mod keys;
mod piece;
mod pinning;
mod region;
mod registration;
mod window;

use std::fmt;

pub use allocation::Allocation;
pub(crate) use cache::Memory;
pub(crate) use device::DeviceMemory;
pub use device::DmId;
pub use keys::MrId;
pub(crate) use keys::{KeyTable, Users};
pub use piece::Piece;
pub use registration::Registration;
pub use window::{Binding, MwId, WindowKind};

use crate::fault::KeyFault;
use crate::verbs::PdId;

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
    /// Another: the key is a window's.
    const WINDOW: Self = Self::from_bits_retain(1 << 29);
    /// Such a region has no fast path.
    const CHECKED_IN_USE: Self = Self::ON_DEMAND.union(Self::AUDITED).union(Self::DISTURBED).union(Self::WINDOW);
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
