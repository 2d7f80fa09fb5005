//! The payloads that RDMAP itself reads.

use nicless_core::{Atomic, Remote};
use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// RFC 5040, 4.4.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ReadRequest {
    pub sink_stag: U32,
    pub sink_offset: U64,
    pub length: U32,
    pub source_stag: U32,
    pub source_offset: U64,
}

impl ReadRequest {
    pub fn source(&self) -> Remote {
        Remote { address: self.source_offset.get(), key: self.source_stag.get() }
    }
}

/// RFC 7306, 5.2.1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct AtomicRequest {
    opcode: U32,
    pub id: U32,
    stag: U32,
    offset: U64,
    data: U64,
    mask: U64,
    compare: U64,
    compare_mask: U64,
}

impl AtomicRequest {
    const FETCH_ADD: u32 = 0;
    const COMPARE_SWAP: u32 = 2;

    /// With the masks that make it act on the whole word, as the verbs do.
    pub fn new(id: u32, at: Remote, atomic: Atomic) -> Self {
        let (opcode, data, mask, compare) = match atomic {
            Atomic::FetchAdd { add } => (Self::FETCH_ADD, add, 0, 0),
            Atomic::CompareSwap { compare, swap } => (Self::COMPARE_SWAP, swap, u64::MAX, compare),
        };
        Self {
            opcode: opcode.into(),
            id: id.into(),
            stag: at.key.into(),
            offset: at.address.into(),
            data: data.into(),
            mask: mask.into(),
            compare: compare.into(),
            compare_mask: u64::MAX.into(),
        }
    }

    pub fn target(&self) -> Remote {
        Remote { address: self.offset.get(), key: self.stag.get() }
    }

    /// What it makes of a word that holds `old`; `None` for an unknown operation.
    pub fn applied_to(&self, old: u64) -> Option<u64> {
        let (data, mask) = (self.data.get(), self.mask.get());
        match self.opcode.get() & 0xf {
            // A set bit ends a field: no carry leaves it (5.1.1).
            Self::FETCH_ADD => Some((old & !mask).wrapping_add(data & !mask) ^ (old ^ data) & mask),
            Self::COMPARE_SWAP if (old ^ self.compare.get()) & self.compare_mask.get() != 0 => Some(old),
            Self::COMPARE_SWAP => Some(old & !mask | data & mask),
            _ => None,
        }
    }
}

/// RFC 7306, 5.2.2.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct AtomicResponse {
    pub id: U32,
    pub original: U64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn masks_split_an_add_into_fields_and_narrow_a_swap() {
        let add = AtomicRequest::new(0, Remote::default(), Atomic::FetchAdd { add: 0x1_0000_0001 });
        assert_eq!(add.applied_to(0x1_ffff_ffff), Some(0x3_0000_0000));
        assert_eq!(AtomicRequest { mask: (1 << 31).into(), ..add }.applied_to(0x1_ffff_ffff), Some(0x2_0000_0000));
        let swap = AtomicRequest::new(0, Remote::default(), Atomic::CompareSwap { compare: 0x34, swap: 0xaaaa });
        assert_eq!(swap.applied_to(0x1234), Some(0x1234));
        let narrow = AtomicRequest { mask: 0xff00.into(), compare_mask: 0xff.into(), ..swap };
        assert_eq!(narrow.applied_to(0x1234), Some(0xaa34));
    }
}
