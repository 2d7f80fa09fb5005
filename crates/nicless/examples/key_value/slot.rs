//! The table's format: a hash table of fixed slots, with linear probing and no removal.
//!
//! A READ that races with an update may get bytes of both, in any order. So each slot ends in a
//! checksum, and a reader that finds it wrong reads again.

pub const SLOTS: usize = 1024;
pub const SIZE: usize = 256;
/// For a key and its value together. Their two lengths come first, and the checksum last.
pub const ROOM: usize = SIZE - 2 - 8;

/// FNV-1a.
fn hash(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

/// The offsets at which to look for `key`, until it or a free slot is found.
pub fn places(key: &[u8]) -> impl Iterator<Item = usize> + use<> {
    let home = hash(key) as usize % SLOTS;
    (0..SLOTS).map(move |step| (home + step) % SLOTS * SIZE)
}

/// A free slot has an empty key. `None` if the two do not fit.
pub fn encode(key: &[u8], value: &[u8]) -> Option<Vec<u8>> {
    let padding = vec![0; ROOM.checked_sub(key.len() + value.len())?];
    let body = [&[key.len() as u8, value.len() as u8], key, value, &padding].concat();
    Some([&body[..], &hash(&body).to_le_bytes()].concat())
}

/// The key and the value, unless the slot is torn.
pub fn decode(slot: &[u8]) -> Option<(&[u8], &[u8])> {
    let (body, checksum) = slot.split_last_chunk().filter(|_| slot.len() == SIZE)?;
    let (&[key_len, value_len], rest) = body.split_first_chunk()?;
    let (key, rest) = rest.split_at_checked(key_len.into())?;
    Some((key, rest.get(..value_len.into())?)).filter(|_| hash(body).to_le_bytes() == *checksum)
}
