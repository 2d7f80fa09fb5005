//! The block queue: records back to back in one byte ring, published a block at a time.
//!
//! ```text
//! | consumer's cursor, 128 bytes | block | block | ... | wrap mark |      (a power of two bytes)
//! block  = | size: u32 | flags: u32 | record | record | ... |             (starts on a cache line)
//! record = | length: u32 | bytes | padding to 4 |
//! ```
//!
//! There are no descriptors. The producer fills a block in place and then stores its 8-byte head,
//! which is both the doorbell and the block's size. The consumer polls the place where the next
//! head will be, so a short record and its doorbell cross between cores as one cache line. The
//! producer zeroes that place before it publishes the block in front of it.
//!
//! [`Producer`] and [`Consumer`] hold only cursors, and each call is given the [`Ring`]. Neither
//! trusts the other: bad bytes give [`Corrupt`] or wrong records, never an access outside the ring.
//! The calls that move whole blocks take any [`Memory`]. The packet queue has its own, and through
//! that seam loom checks these cursors (`crates/packet/src/lane/model.rs`).
//!
//! This crate is internal to nicless; its interface may change in any release.

mod consumer;
mod producer;
mod ring;
#[cfg(test)]
mod tests;

pub use consumer::{Consumer, Records};
pub use producer::Producer;
pub use ring::{Corrupt, LENGTH, Memory, Ring, is_capacity, stride};
