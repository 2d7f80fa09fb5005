//! What is on offer: every name, with what is known about it. It is kept as it travels, in about
//! 30 bytes and the name for each entry.
//!
//! There are no paths. An entry has one name and the index of an earlier folder, and no two
//! entries have both alike. So nothing can lie outside the tree, or behind one of its links.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::error::{Context, fail, quoted};
use crate::wire::message::{BLOCK, encode};

pub const MAX_BYTES: usize = 1 << 30;
const MAX_DEPTH: u16 = 4096;
/// macOS allows 255 characters, and not bytes.
const MAX_NAME: usize = 1024;

pub type Index = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Time {
    pub seconds: i64,
    pub nanoseconds: u32,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Entry<'a> {
    /// `None` for a path that the sender was given.
    pub parent: Option<Index>,
    pub name: &'a [u8],
    pub mode: u16,
    pub modified: Time,
    #[serde(borrow)]
    pub kind: Kind<'a>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Kind<'a> {
    Folder,
    File(#[serde(borrow)] Content<'a>),
    Link {
        target: &'a [u8],
    },
    /// A device, pipe or socket, which is not sent.
    Special,
    Unreadable {
        reason: &'a str,
    },
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Content<'a> {
    pub size: u64,
    /// Differs once the sender's file has been changed or replaced.
    pub stamp: [u8; 8],
    /// If the file has holes, what lies between them: a start and an end, of 8 bytes each.
    pub extents: Option<&'a [u8]>,
}

impl Entry<'_> {
    /// The mode, less what would lend the receiver's identity to others.
    pub fn safe_mode(&self) -> u16 {
        self.mode & self.mode_mask()
    }

    /// The bits of a mode that are transferred.
    pub fn mode_mask(&self) -> u16 {
        if matches!(self.kind, Kind::Folder) { 0o1777 } else { 0o777 }
    }
}

impl Content<'_> {
    pub fn pack_extents(extents: &[Range<u64>]) -> Vec<u8> {
        extents.iter().flat_map(|extent| [extent.start, extent.end]).flat_map(u64::to_le_bytes).collect()
    }

    /// The `number`th run of data, which is never empty.
    pub fn extent(&self, number: usize) -> Option<Range<u64>> {
        let Some(packed) = self.extents else { return (number == 0 && self.size > 0).then_some(0..self.size) };
        let [start, end] = packed.as_chunks::<8>().0.as_chunks::<2>().0.get(number)?.map(u64::from_le_bytes);
        Some(start..end)
    }

    pub fn data(&self) -> impl Iterator<Item = Range<u64>> {
        (0..).map_while(|number| self.extent(number))
    }

    pub fn data_len(&self) -> u64 {
        self.data().map(|extent| extent.end - extent.start).sum()
    }

    /// Where the last run of data ends.
    pub fn data_end(&self) -> u64 {
        self.extents.map_or(self.size, |packed| packed.last_chunk().map_or(0, |end| u64::from_le_bytes(*end)))
    }

    /// Whether a single piece holds all of it.
    pub fn is_one_piece(&self) -> bool {
        self.extents.is_none() && self.size <= BLOCK as u64
    }

    pub fn holes(&self) -> impl Iterator<Item = Range<u64>> {
        let starts = [0].into_iter().chain(self.data().map(|extent| extent.end));
        let ends = self.data().map(|extent| extent.start).chain([self.size]);
        starts.zip(ends).map(|(start, end)| start..end).filter(|hole| !hole.is_empty())
    }

    fn is_possible(&self) -> bool {
        let end = self.data().try_fold(0, |end, next| (end <= next.start && !next.is_empty()).then_some(next.end));
        i64::try_from(self.size).is_ok()
            && end.is_some_and(|end| end <= self.size)
            && self.extents.is_none_or(|packed| packed.len() % 16 == 0)
    }
}

/// Entries in the order of their parents, and of their names within one.
#[derive(Default)]
pub struct Listing {
    bytes: Vec<u8>,
    starts: Vec<u32>,
    depths: Vec<u16>,
}

impl Listing {
    /// Checks all that a receiver relies on.
    pub fn parse(bytes: Vec<u8>) -> Result<Self, Error> {
        let mut listing = Self { bytes, ..Self::default() };
        let mut start = 0;
        while start < listing.bytes.len() {
            let (entry, rest) = postcard::take_from_bytes(&listing.bytes[start..]).context("an entry is malformed")?;
            let (depth, next) = (listing.admit(&entry, start)?, listing.bytes.len() - rest.len());
            listing.starts.push(start as u32);
            listing.depths.push(depth);
            start = next;
        }
        Ok(listing)
    }

    pub fn push(&mut self, entry: &Entry<'_>) -> Result<(), Error> {
        self.depths.push(self.admit(entry, self.bytes.len())?);
        self.starts.push(self.bytes.len() as u32);
        encode(entry, &mut self.bytes);
        Ok(())
    }

    /// Returns the depth of an entry that may come next.
    fn admit(&self, entry: &Entry<'_>, start: usize) -> Result<u16, Error> {
        let refuse = |why: &str| fail!("{} {why}", quoted(&entry.name[..entry.name.len().min(MAX_NAME)]));
        if start >= MAX_BYTES {
            fail!("the list of files exceeds {} MiB; send the tree in parts", MAX_BYTES >> 20);
        }
        if matches!(entry.name, b"" | b"." | b"..")
            || entry.name.len() > MAX_NAME
            || entry.name.iter().any(|byte| matches!(byte, b'/' | 0))
        {
            return refuse("is not a file's name");
        }
        let depth = match entry.parent {
            None => 1,
            Some(parent) if parent < self.len() && matches!(self.get(parent).kind, Kind::Folder) => {
                self.depths[parent as usize] + 1
            }
            Some(_) => return refuse("is not in a folder"),
        };
        let previous = self.len().checked_sub(1).map(|last| self.get(last));
        if previous.is_some_and(|previous| (previous.parent, previous.name) >= (entry.parent, entry.name)) {
            return refuse("is listed twice, or out of order");
        }
        match entry.kind {
            _ if depth > MAX_DEPTH => refuse(&format!("lies more than {MAX_DEPTH} folders deep")),
            _ if entry.modified.nanoseconds >= 1_000_000_000 => refuse("has an impossible time"),
            Kind::File(content) if !content.is_possible() => refuse("has an impossible size"),
            _ => Ok(depth),
        }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn len(&self) -> Index {
        self.starts.len() as Index
    }

    /// Panics if there is no such entry.
    pub fn get(&self, index: Index) -> Entry<'_> {
        postcard::from_bytes(&self.bytes[self.starts[index as usize] as usize..]).expect("it was read once before")
    }

    /// `None` unless there is such an entry, and it is a file.
    pub fn content(&self, index: Index) -> Option<Content<'_>> {
        match (index < self.len()).then(|| self.get(index).kind) {
            Some(Kind::File(content)) => Some(content),
            _ => None,
        }
    }

    pub fn entries(&self) -> impl DoubleEndedIterator<Item = (Index, Entry<'_>)> {
        (0..self.len()).map(|index| (index, self.get(index)))
    }

    /// The entry itself, then its folder, and so on.
    pub fn ancestry(&self, index: Index) -> impl Iterator<Item = Index> {
        std::iter::successors(Some(index), |&index| self.get(index).parent)
    }

    pub fn path(&self, index: Index) -> Vec<u8> {
        let mut names: Vec<_> = self.ancestry(index).map(|index| self.get(index).name).collect();
        names.reverse();
        names.join(&b'/')
    }

    /// The path, for a message.
    pub fn shown(&self, index: Index) -> String {
        quoted(&self.path(index))
    }

    /// How many files there are, and how many bytes of data they hold.
    pub fn totals(&self) -> (u64, u64) {
        let contents = (0..self.len()).filter_map(|index| self.content(index));
        contents.fold((0, 0), |(files, bytes), content| (files + 1, bytes.saturating_add(content.data_len())))
    }
}
