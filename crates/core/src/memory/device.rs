//! Device memory: a small store that the program reaches only by copying, and through regions.

use std::sync::Arc;

use nicless_host::memory::bytes::Sink;

use super::{Access, Allocation, MrId, Registration};
use crate::nic::Nic;
use crate::refusal::{Refusal, existing};
use crate::table::Id;
use crate::verbs::{ContextId, PdId};
use crate::{limits, refuse};

/// As on adapters, the store is handed out in blocks, and copied in words.
const BLOCK: usize = 64;
const WORD: u64 = 4;

pub struct DeviceMemory {
    pub(crate) context: ContextId,
    /// Its regions hold the other references.
    allocation: Arc<Allocation>,
}

pub type DmId = Id<DeviceMemory>;

impl DeviceMemory {
    fn part(&self, offset: u64, length: usize) -> Result<Sink<'_>, Refusal> {
        let all = self.allocation.bytes();
        match all.get(offset as usize, length) {
            Some(part) => Ok(part),
            None => refuse!(BadMemory, "{length} bytes at offset {offset} exceed the device memory's {}", all.len()),
        }
    }
}

impl Nic {
    pub fn allocate_device_memory(&mut self, context: ContextId, length: usize) -> Result<DmId, Refusal> {
        existing("context", self.verbs.contexts.get(context))?;
        let store = &mut self.verbs.memory.device;
        let used: usize = store.values_mut().map(|dm| dm.allocation.bytes().len().next_multiple_of(BLOCK)).sum();
        let most = limits::DEVICE_MEMORY;
        match length {
            0 => refuse!(Invalid, "device memory cannot be empty"),
            _ if length > most => refuse!(BeyondLimit, "length is {length}, but max_dm_size is {most}"),
            _ if length > most - used => refuse!(Exhausted, "{used} of the {most} bytes of device memory are in use"),
            _ => Ok(store.insert(DeviceMemory { context, allocation: Allocation::new(length)? })),
        }
    }

    pub fn free_device_memory(&mut self, id: DmId) -> Result<(), Refusal> {
        let regions = Arc::strong_count(&self.device_memory(id)?.allocation) - 1;
        if regions > 0 {
            refuse!(Busy, "{regions} regions still lie in the device memory");
        }
        self.verbs.memory.device.remove(id);
        Ok(())
    }

    fn device_memory(&self, id: DmId) -> Result<&DeviceMemory, Refusal> {
        existing("device memory", self.verbs.memory.device.get(id))
    }

    /// The bytes that a copy to or from device memory reaches.
    pub fn device_bytes(&self, id: DmId, offset: u64, length: usize) -> Result<Sink<'_>, Refusal> {
        let part = self.device_memory(id)?.part(offset, length)?;
        if !(offset | length as u64).is_multiple_of(WORD) {
            refuse!(Invalid, "the offset ({offset}) and the length ({length}) must be multiples of {WORD}");
        }
        Ok(part)
    }

    /// As [`Self::register`]. Requests address the region from 0, and it may be empty.
    pub fn register_device_memory(
        &mut self,
        pd: PdId,
        id: DmId,
        (offset, length): (u64, usize),
        access: Access,
    ) -> Result<(MrId, u32), Refusal> {
        if !access.contains(Access::ZERO_BASED) || access.contains(Access::ON_DEMAND) {
            refuse!(Invalid, "a region of device memory needs IBV_ACCESS_ZERO_BASED, and is not paged on demand");
        }
        let memory = self.device_memory(id)?;
        let registration = Registration::of_device_memory(&memory.allocation, offset as usize, length, access)?;
        self.register(pd, registration)
    }
}
