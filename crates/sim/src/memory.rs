//! A host's registered memory, handed out in buffers that have guard bytes between them.
#![allow(unsafe_code)]

use std::cell::Cell;

use nicless_core::{Access, MrId, PdId, Registration, Remote, Sge};
use nicless_host::memory::bytes::Sink;
use nicless_host::memory::mapping::Mapping;

use crate::device::Device;

/// Only the pages that are used cost time.
const SIZE: usize = 64 << 20;
/// The address that requests use for the first byte. The real one would differ from run to run.
const IOVA: u64 = 1 << 40;
const GUARD: [u8; 8] = [0; 8];

pub struct Memory {
    /// The region over all of it.
    pub region: MrId,
    key: u32,
    used: Cell<u64>,
    mapping: Mapping,
}

impl Memory {
    /// # Safety
    /// `device` is dropped before the result.
    pub(crate) unsafe fn new(device: &Device, pd: PdId) -> Self {
        let mapping = Mapping::private(SIZE).expect("address space for a host");
        // SAFETY: the caller keeps the mapping for as long as the device.
        let (region, key) = unsafe { register(device, pd, mapping.bytes(), IOVA) };
        Self { region, key, used: Cell::new(0), mapping }
    }

    /// # Safety
    /// `device` is dropped before `self`.
    pub(crate) unsafe fn register_again(&self, device: &Device, pd: PdId, buffer: Sge) -> (MrId, Sge) {
        // SAFETY: the caller keeps the mapping for as long as the device.
        let (region, key) = unsafe { register(device, pd, self.bytes(buffer), buffer.address) };
        (region, Sge { key, ..buffer })
    }

    /// Where a buffer really is.
    pub fn bytes(&self, buffer: Sge) -> Sink<'_> {
        let offset = (buffer.address - IOVA) as usize;
        self.mapping.bytes().get(offset, buffer.length as usize).expect("a buffer within the host's memory")
    }

    /// A new buffer of zeros.
    pub fn blank(&self, length: u32) -> Sge {
        self.allocate(self.used.get() + GUARD.len() as u64, length)
    }

    /// A new buffer with these contents.
    pub fn store(&self, contents: &[u8]) -> Sge {
        let buffer = self.blank(contents.len() as u32);
        self.fill(buffer, contents)
    }

    /// A new buffer of zeros that begins `skew` bytes into a page.
    pub fn blank_in_pages(&self, skew: u64, length: u32) -> Sge {
        self.allocate((self.used.get() + GUARD.len() as u64).next_multiple_of(4096) + skew, length)
    }

    fn allocate(&self, offset: u64, length: u32) -> Sge {
        self.used.set((offset + u64::from(length)).next_multiple_of(8) + GUARD.len() as u64);
        Sge { address: IOVA + offset, length, key: self.key }
    }

    pub fn fill(&self, buffer: Sge, contents: &[u8]) -> Sge {
        self.bytes(buffer).copy_from(contents.into());
        buffer
    }

    /// The contents of a whole buffer.
    ///
    /// # Panics
    /// If the bytes on either side have been written.
    #[track_caller]
    pub fn load(&self, buffer: Sge) -> Vec<u8> {
        let length = GUARD.len() as u32;
        for address in [buffer.address - u64::from(length), buffer.address + u64::from(buffer.length)] {
            assert_eq!(self.bytes(Sge { address, length, ..buffer }).as_source().to_vec(), GUARD, "a stray write");
        }
        self.bytes(buffer).as_source().to_vec()
    }
}

/// # Safety
/// `bytes` stay mapped for as long as `device` exists.
unsafe fn register(device: &Device, pd: PdId, bytes: Sink<'_>, iova: u64) -> (MrId, u32) {
    // SAFETY: the caller keeps the bytes mapped, and `Memory` forms no reference over them.
    let registration =
        unsafe { Registration::new(bytes.as_ptr(), bytes.len(), iova, Access::LOCAL_WRITE | Access::REMOTE) };
    device.control().register(pd, registration.expect("mapped memory")).expect("room for a region")
}

/// A buffer as the peer names it.
pub fn remote(buffer: Sge) -> Remote {
    Remote { address: buffer.address, key: buffer.key }
}

/// A buffer in two uneven pieces, so that packets straddle them.
pub fn split(buffer: Sge) -> [Sge; 2] {
    let head = Sge { length: buffer.length / 3, ..buffer };
    [head, Sge { address: head.address + u64::from(head.length), length: buffer.length - head.length, ..buffer }]
}
