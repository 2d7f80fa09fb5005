//! The folder that receives, and the account of how each entry has fared there.

use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::Errno;

use super::Progress;
use super::state::State;
use crate::error::fail;
use crate::folders::{Folders, Roots};
use crate::listing::{Content, Entry, Index, Listing};
use crate::platform::{self, Medium, Status};
use crate::{Error, Notify};

/// The setuid and setgid bits.
pub const SET_ID: u16 = 0o6000;

pub struct Target<'a> {
    pub root: BorrowedFd<'a>,
    pub listing: &'a Listing,
    pub state: State<'a>,
    pub medium: Medium,
    pub overwrite: bool,
    pub progress: &'a Progress,
    pub notify: Notify<'a>,
    pub attribute_warning: Once,
}

impl<'a> Target<'a> {
    pub fn folders(&self) -> Folders<'a> {
        Folders::new(Roots::In(self.root))
    }

    /// Panics unless the entry is a file.
    pub fn content(&self, index: Index) -> Content<'a> {
        self.listing.content(index).expect("only files have pieces")
    }

    /// FAT has no modes, and another user's folder keeps its own; the data matters more.
    pub fn set_attributes(&self, index: Index, file: &File) -> rustix::io::Result<()> {
        let entry = self.listing.get(index);
        let mode_set = rustix::fs::fchmod(file, platform::mode(entry.safe_mode()));
        match rustix::fs::futimens(file, &platform::timestamps(entry.modified)).and(mode_set) {
            Err(error @ (Errno::PERM | Errno::NOTSUP | Errno::NOSYS)) => {
                let warning = || format!("cannot set the mode or time of {}: {error}", self.listing.shown(index));
                self.attribute_warning.call_once(|| (self.notify)(&(warning() + "; further cases are not shown")));
                Ok(())
            }
            outcome => outcome,
        }
    }

    pub fn keep(&self, index: Index) {
        self.progress.kept.fetch_add(1, Relaxed);
        (self.notify)(&format!("kept the existing {}, which differs", self.listing.shown(index)));
    }

    pub fn skip(&self, index: Index) {
        self.progress.skipped.fetch_add(1, Relaxed);
        (self.notify)(&format!("skipping {}: it is a device, pipe or socket", self.listing.shown(index)));
    }

    pub fn miss(&self, index: Index, why: impl std::fmt::Display) {
        self.progress.failed.fetch_add(1, Relaxed);
        (self.notify)(&format!("cannot receive {}: {why}", self.listing.shown(index)));
    }

    /// Counts a failure against one entry, unless it would hit all others too.
    pub fn excuse(&self, index: Index, error: impl Into<io::Error>) -> Result<(), Error> {
        let error = error.into();
        self.check_is_local(index, &error).map(|()| self.miss(index, error))
    }

    pub fn check_is_local(&self, index: Index, error: &io::Error) -> Result<(), Error> {
        let general = [Errno::NOSPC, Errno::DQUOT, Errno::IO, Errno::ROFS, Errno::MFILE, Errno::NFILE, Errno::NOMEM];
        if Errno::from_io_error(error).is_some_and(|errno| general.contains(&errno)) {
            fail!("cannot write {}: {error}", self.listing.shown(index));
        }
        Ok(())
    }
}

pub fn has_permissions(status: &Status, entry: &Entry<'_>) -> bool {
    status.mode & entry.mode_mask() == entry.safe_mode()
}

pub fn has_attributes(status: &Status, entry: &Entry<'_>) -> bool {
    has_permissions(status, entry) && status.modified == entry.modified
}
