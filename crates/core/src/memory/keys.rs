//! Keys: a random 24-bit index that names a region or window, and an 8-bit tag.

use std::sync::Arc;

use nicless_host::environment::Environment;

use super::{MrId, MwId};
use crate::places::{Places, random_24};

#[derive(Clone, Copy)]
pub(super) enum Holder {
    Region(MrId),
    Window(MwId),
}

pub(super) struct Keys(pub(super) Places<Holder>, pub(super) Arc<dyn Environment>);

impl Keys {
    pub(super) fn issue(&mut self, holder: Holder) -> u32 {
        self.0.insert(holder, || random_24(&*self.1)) << 8 | self.1.random() as u32 & 0xff
    }

    /// Who has the key's place. The holder checks that the key is its own.
    #[inline]
    pub(super) fn holder(&self, key: u32) -> Option<Holder> {
        self.0.at_place_of(key >> 8).copied()
    }

    pub(super) fn retire(&mut self, key: u32) {
        self.0.remove(key >> 8);
    }
}
