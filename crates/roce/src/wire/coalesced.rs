//! Coalesced packets: several short SENDs and WRITEs under one BTH and one ICRC. docs/roce.md has the layout.

use nicless_core::{Remote, Tag};
use nicless_host::memory::bytes::{Sink, Source};

use super::decode::{Fields, Malformed};
use super::header::{Body, Part, Reth};

/// The one word that follows a coalesced packet's BTH.
pub(super) const VERSION: u32 = 1;
/// Each message would fit one packet at any path MTU.
pub const LONGEST_MESSAGE: u32 = 256;

const WRITE: u8 = 0x01;
const IMMEDIATE: u8 = 0x02;
const SOLICITED: u8 = 0x04;

/// What a coalesced packet says of one message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    /// `None` for a SEND.
    pub target: Option<Remote>,
    pub immediate: Option<u32>,
    pub solicited: bool,
}

impl Entry {
    /// Writes itself and `payload` at the start of `room`, and returns how long that is, if it fits and can be read.
    #[inline]
    pub fn write(self, payload: Source<'_>, room: &mut [u8]) -> Option<usize> {
        let bit = |set: bool, bit: u8| if set { bit } else { 0 };
        let flags = bit(self.target.is_some(), WRITE)
            | bit(self.immediate.is_some(), IMMEDIATE)
            | bit(self.solicited, SOLICITED);
        let headers = 4 + self.target.map_or(0, |_| 12) + self.immediate.map_or(0, |_| 4);
        let all = room.get_mut(..headers + payload.len().next_multiple_of(4))?;
        *all.last_chunk_mut()? = [0; 4];
        all[..4].copy_from_slice(&(u32::from(flags) << 24 | payload.len() as u32).to_be_bytes());
        if let Some(target) = self.target {
            all[4..12].copy_from_slice(&target.address.to_be_bytes());
            all[12..16].copy_from_slice(&target.key.to_be_bytes());
        }
        if let Some(immediate) = self.immediate {
            all[headers - 4..headers].copy_from_slice(&immediate.to_be_bytes());
        }
        Sink::from(&mut all[headers..]).try_copy_from(payload).then_some(all.len())
    }

    #[inline]
    pub fn tag(self) -> Tag {
        self.immediate.map_or(Tag::None, Tag::Immediate)
    }

    /// The same message, of `length` bytes, as a packet of its own.
    pub fn body(self, length: u32) -> Body {
        match self.target {
            None => Body::Send { part: Part::ONLY, tag: self.tag() },
            Some(at) => Body::Write { part: Part::ONLY, target: Reth { at, length }, immediate: self.immediate },
        }
    }
}

/// The messages of a payload that [`super::decode`] has accepted.
#[inline]
pub fn entries(payload: &[u8]) -> impl Iterator<Item = (Entry, &[u8])> {
    let mut fields = Fields(payload);
    std::iter::from_fn(move || read(&mut fields).ok())
}

/// A coalesced packet is one or more whole entries, and nothing else.
#[inline]
pub(super) fn check(payload: &[u8]) -> Result<(), Malformed> {
    let mut fields = Fields(payload);
    loop {
        read(&mut fields)?;
        if fields.0.is_empty() {
            return Ok(());
        }
    }
}

#[inline(always)]
fn read<'a>(fields: &mut Fields<'a>) -> Result<(Entry, &'a [u8]), Malformed> {
    let (flags, length) = fields.byte_and_24()?;
    if flags & !(WRITE | IMMEDIATE | SOLICITED) != 0 {
        return Err(Malformed::Version);
    }
    let target = if flags & WRITE != 0 { Some(fields.remote()?) } else { None };
    let immediate = if flags & IMMEDIATE != 0 { Some(fields.u32()?) } else { None };
    let split = fields.0.split_at_checked(length.next_multiple_of(4) as usize);
    let (padded, rest) = split.filter(|_| length <= LONGEST_MESSAGE).ok_or(Malformed::Length)?;
    fields.0 = rest;
    Ok((Entry { target, immediate, solicited: flags & SOLICITED != 0 }, &padded[..length as usize]))
}
