//! Device memory: a small store that the program reaches only by copying, and through regions.

use std::sync::Arc;

use nicless_host::memory::bytes::Sink;

use super::{Allocation, Registration};
use crate::access::Access;
use crate::ids::ContextId;
use crate::refusal::Refusal;
use crate::refuse;
use crate::table::Id;

/// As on adapters, the store is handed out in blocks, and copied in words.
const BLOCK: usize = 64;
const WORD: u64 = 4;

pub struct DeviceMemory {
    pub(crate) context: ContextId,
    allocation: Arc<Allocation>,
}

pub type DmId = Id<DeviceMemory>;

impl DeviceMemory {
    pub(crate) fn new(context: ContextId, length: usize) -> Result<Self, Refusal> {
        Ok(Self { context, allocation: Allocation::new(length)? })
    }

    /// What it takes of the store.
    pub(crate) fn footprint(&self) -> usize {
        self.allocation.bytes().len().next_multiple_of(BLOCK)
    }

    pub(crate) fn allocation_id(&self) -> u64 {
        self.allocation.id()
    }

    /// The bytes that a copy to or from device memory reaches.
    pub(crate) fn part(&self, offset: u64, length: usize) -> Result<Sink<'_>, Refusal> {
        let all = self.allocation.bytes();
        let Some(part) = all.get(offset as usize, length) else {
            refuse!(BadMemory, "{length} bytes at offset {offset} exceed the device memory's {}", all.len());
        };
        if !(offset | length as u64).is_multiple_of(WORD) {
            refuse!(Invalid, "the offset ({offset}) and the length ({length}) must be multiples of {WORD}");
        }
        Ok(part)
    }

    /// Requests address the region from 0, and it may be empty.
    pub(crate) fn describe(&self, offset: u64, length: usize, access: Access) -> Result<Registration, Refusal> {
        if !access.contains(Access::ZERO_BASED) || access.contains(Access::ON_DEMAND) {
            refuse!(Invalid, "a region of device memory needs IBV_ACCESS_ZERO_BASED, and is not paged on demand");
        }
        Registration::of_device_memory(&self.allocation, offset as usize, length, access)
    }
}
