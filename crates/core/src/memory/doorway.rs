//! [`Memory::try_local`] for many buffers in a row, which mostly lie in one region.

use nicless_host::memory::bytes::Sink;

use super::{Access, Memory};
use crate::verbs::PdId;
use crate::work::Sge;

pub(crate) struct Doorway<'a> {
    memory: &'a Memory,
    pd: PdId,
    needed: Access,
    /// The last key that opened, or more than any key; the region's first address, and its bytes.
    key: u64,
    start: u64,
    bytes: Sink<'a>,
}

impl<'a> Doorway<'a> {
    #[inline(always)]
    pub(crate) fn new(memory: &'a Memory, pd: PdId, needed: Access) -> Self {
        Self { memory, pd, needed, key: u64::MAX, start: 0, bytes: (&mut [][..]).into() }
    }

    /// The caller may write to the result only if it has asked for a right to.
    #[inline(always)]
    pub(crate) fn open(&mut self, sge: &Sge) -> Option<Sink<'a>> {
        if u64::from(sge.key) != self.key {
            std::hint::cold_path();
            let region = self.memory.ready_region(sge.key, self.needed).filter(|region| region.pd() == self.pd)?;
            (self.key, self.start, self.bytes) = (sge.key.into(), region.extent.start, region.all());
        }
        self.bytes.get(usize::try_from(sge.address.checked_sub(self.start)?).ok()?, sge.length as usize)
    }
}
