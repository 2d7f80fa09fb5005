//! Reaching the entries of a listing on disk, one name at a time. So no link is followed, no path
//! is too long, and a thread needs one descriptor however deep the tree is.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use rustix::fs::{CWD, Mode, OFlags, openat};
use rustix::io::Result;

use crate::listing::{Index, Listing};
use crate::platform::{PASS_THROUGH, Status};

/// Where the entries without a parent are.
#[derive(Clone, Copy)]
pub enum Roots<'a> {
    /// Each at a path of its own, as on the sender.
    At(&'a [PathBuf]),
    /// All in one folder, as on the receiver.
    In(BorrowedFd<'a>),
}

/// A name in an open folder.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub folder: BorrowedFd<'a>,
    pub name: &'a [u8],
}

impl Place<'_> {
    /// Fails on a link, and does not wait on a pipe.
    pub fn open(self, flags: OFlags) -> Result<OwnedFd> {
        let always = OFlags::NOFOLLOW | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
        openat(self.folder, self.name, flags | always, Mode::RUSR | Mode::WUSR)
    }

    pub fn status(self) -> Result<Status> {
        rustix::fs::statat(self.folder, self.name, rustix::fs::AtFlags::SYMLINK_NOFOLLOW).map(Status::from)
    }
}

/// Keeps the last folder open, since neighbours in a listing share theirs.
pub struct Folders<'a> {
    roots: Roots<'a>,
    last: Option<(Index, OwnedFd)>,
}

impl<'a> Folders<'a> {
    pub fn new(roots: Roots<'a>) -> Self {
        Self { roots, last: None }
    }

    pub fn locate<'b>(&'b mut self, listing: &'b Listing, index: Index) -> Result<Place<'b>> {
        if let Some(parent) = listing.get(index).parent {
            self.enter(listing, parent)?;
        }
        Ok(self.place(listing, index))
    }

    fn enter(&mut self, listing: &Listing, folder: Index) -> Result<()> {
        let last = self.last.as_ref().map(|last| last.0);
        let way_up: Vec<_> = listing.ancestry(folder).take_while(|&step| Some(step) != last).collect();
        for step in way_up.into_iter().rev() {
            self.last = Some((step, self.place(listing, step).open(PASS_THROUGH | OFlags::DIRECTORY)?));
        }
        Ok(())
    }

    /// The entry's parent, if it has one, is the last folder.
    fn place<'b>(&'b self, listing: &'b Listing, index: Index) -> Place<'b> {
        let entry = listing.get(index);
        match (entry.parent.and(self.last.as_ref()), self.roots) {
            (Some((_, folder)), _) => Place { folder: folder.as_fd(), name: entry.name },
            (None, Roots::In(folder)) => Place { folder, name: entry.name },
            (None, Roots::At(paths)) => Place { folder: CWD, name: paths[index as usize].as_os_str().as_bytes() },
        }
    }
}
