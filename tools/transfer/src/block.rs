//! Memory for one block.

use std::ops::{Deref, DerefMut};

use crate::wire::message::BLOCK;

/// TID READ wants whole pages, and Apple's devices count in frames of this size.
pub const PAGE: usize = 4096;

/// It starts on a page. The allocator would start it 16 bytes into one, and with that offset the
/// kernel's copies from the page cache took over twice as long on an AMD EPYC.
pub struct Block {
    memory: Vec<u8>,
    start: usize,
}

impl Default for Block {
    fn default() -> Self {
        let memory = vec![0; BLOCK + PAGE];
        Self { start: memory.as_ptr().addr().wrapping_neg() % PAGE, memory }
    }
}

impl Deref for Block {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.memory[self.start..][..BLOCK]
    }
}

impl DerefMut for Block {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.memory[self.start..][..BLOCK]
    }
}
