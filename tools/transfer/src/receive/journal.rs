//! The record of folders that are in a passing state, so that a run which follows a killed one can
//! tell them from the folders that were always there.

use std::collections::HashMap;
use std::fmt::Write as _;
use std::fs::File;
use std::io::{self, Read, Write};

use rustix::fs::OFlags;

use super::state::{Alias, remove_entry};
use crate::folders::Place;

pub const NAME: &[u8] = b"journal";
const HEADER: &str = "nicless state 2\n";
/// Enough for 25 million folders.
const MOST_BYTES: u64 = 1 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unfinished {
    /// We made it, and it is to get the sender's mode and time.
    Made,
    /// We made it writable, and it is to get this mode back.
    Unlocked(u16),
}

pub type Journal = HashMap<Alias, Unfinished>;

/// `None` if there is none, or it is damaged or of another version.
pub fn read(place: Place<'_>) -> Option<Journal> {
    let mut bytes = Vec::new();
    File::from(place.open(OFlags::RDONLY).ok()?).take(MOST_BYTES).read_to_end(&mut bytes).ok()?;
    parse(&bytes)
}

/// Skips a line that a crash has cut short.
pub fn parse(bytes: &[u8]) -> Option<Journal> {
    let record = |line: &str| {
        let (alias, state) = line.split_once(' ')?;
        let mode = || u16::from_str_radix(state, 8).ok().filter(|_| state.len() == 4).map(Unfinished::Unlocked);
        Some((Alias::parse(alias)?, if state == "made" { Unfinished::Made } else { mode()? }))
    };
    Some(String::from_utf8_lossy(bytes).strip_prefix(HEADER)?.lines().filter_map(record).collect())
}

/// Replaces whatever is at `place` with an empty journal.
pub fn begin(place: Place<'_>) -> io::Result<()> {
    let _ = remove_entry(place);
    File::from(place.open(OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?).write_all(HEADER.as_bytes())
}

/// Returns when the records are on the disk.
pub fn append(place: Place<'_>, records: &[(Alias, Unfinished)]) -> io::Result<()> {
    if records.is_empty() {
        return Ok(());
    }
    let mut text = String::new();
    for (alias, state) in records {
        let _ = match state {
            Unfinished::Made => write!(text, "\n{alias} made"),
            Unfinished::Unlocked(mode) => write!(text, "\n{alias} {mode:04o}"),
        };
    }
    let mut file = File::from(place.open(OFlags::WRONLY | OFlags::APPEND)?);
    file.write_all(text.as_bytes())?;
    file.sync_all()
}
