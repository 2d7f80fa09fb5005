//! Keys: a random 24-bit index that names a region or window, and an 8-bit tag.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::hash::{BuildHasherDefault, Hasher};

use nicless_host::random;

use super::{MrId, MwId};

#[derive(Clone, Copy)]
pub(super) enum Holder {
    Region(MrId),
    Window(MwId),
}

/// The indices are random already; this only carries them to the bits that the map uses.
#[derive(Default)]
struct Spread(u64);

impl Hasher for Spread {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u32(byte.into()));
    }

    #[inline]
    fn write_u32(&mut self, value: u32) {
        self.0 = (self.0 ^ u64::from(value)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0
    }
}

#[derive(Default)]
pub(super) struct Keys(HashMap<u32, Holder, BuildHasherDefault<Spread>>);

impl Keys {
    /// The limits keep the indices at most one eighth full, so this ends soon.
    pub(super) fn issue(&mut self, holder: Holder) -> u32 {
        loop {
            let key = random::u32();
            // Programs use 0 and all ones for "no key".
            if let (1..0x00ff_ffff, Entry::Vacant(free)) = (key >> 8, self.0.entry(key >> 8)) {
                free.insert(holder);
                return key;
            }
        }
    }

    /// Who has the key's index. The holder checks the tag.
    #[inline]
    pub(super) fn holder(&self, key: u32) -> Option<Holder> {
        self.0.get(&(key >> 8)).copied()
    }

    pub(super) fn retire(&mut self, key: u32) {
        self.0.remove(&(key >> 8));
    }
}
