//! Numbers that a peer cannot guess.

use std::hash::{BuildHasher, RandomState};

use rustix::rand::{GetRandomFlags, getrandom};

/// Asks the kernel each time, so that a forked child does not repeat its parent.
pub fn u64() -> u64 {
    let mut bytes = [0; 8];
    match rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty())) {
        Ok(8) => u64::from_ne_bytes(bytes),
        // Where a filter refuses the call, the standard library reads /dev/urandom.
        _ => RandomState::new().hash_one(std::process::id()),
    }
}

pub fn u32() -> u32 {
    u64() as u32
}
