//! Keys: a random 24-bit index that names a region or window, and an 8-bit tag.

use nicless_host::random;

use super::{MrId, MwId};

#[derive(Clone, Copy)]
pub(super) enum Holder {
    Region(MrId),
    Window(MwId),
}

/// The low bits of an index are its place here. We choose the indices, so no two share a place,
/// and doubling the table cannot make them.
pub(super) struct Keys {
    places: Vec<Option<(u32, Holder)>>,
    issued: usize,
}

impl Default for Keys {
    fn default() -> Self {
        Self { places: vec![None; 16], issued: 0 }
    }
}

impl Keys {
    #[inline]
    fn place(&self, index: u32) -> usize {
        index as usize & (self.places.len() - 1)
    }

    pub(super) fn issue(&mut self, holder: Holder) -> u32 {
        self.issued += 1;
        if self.issued > self.places.len() / 2 {
            let larger = vec![None; 2 * self.places.len()];
            for (index, holder) in std::mem::replace(&mut self.places, larger).into_iter().flatten() {
                let place = self.place(index);
                self.places[place] = Some((index, holder));
            }
        }
        loop {
            let key = random::u32();
            let place = self.place(key >> 8);
            // Programs use 0 and all ones for "no key".
            if let (1..0x00ff_ffff, None) = (key >> 8, self.places[place]) {
                self.places[place] = Some((key >> 8, holder));
                return key;
            }
        }
    }

    /// Who has the key's place. The holder checks that the key is its own.
    #[inline]
    pub(super) fn holder(&self, key: u32) -> Option<Holder> {
        self.places.get(self.place(key >> 8))?.map(|(_, holder)| holder)
    }

    pub(super) fn retire(&mut self, key: u32) {
        let place = self.place(key >> 8);
        self.places[place] = None;
        self.issued -= 1;
    }
}
