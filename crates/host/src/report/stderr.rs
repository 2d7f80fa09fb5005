//! Writing to standard error, which may be a pipe that is full or that nobody reads.
//!
//! Most lines are written under a device's lock, where waiting for a reader would stop all traffic.
//! So what a full pipe cannot take is kept for later.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};

use crate::process::fork::{self, Process};
use crate::process::signals::{Blocked, Mask};

/// Later lines are lost.
const LONGEST_BACKLOG: usize = 1 << 20;

static HAS_BACKLOG: AtomicBool = AtomicBool::new(false);

fn with_backlog<T>(visit: impl FnOnce(&mut Vec<u8>) -> T) -> T {
    static BACKLOG: Mutex<Option<(Process, Vec<u8>)>> = Mutex::new(None);
    fork::without_fork(|| {
        let mut backlog = BACKLOG.lock().unwrap_or_else(PoisonError::into_inner);
        backlog.take_if(|(owner, _)| !owner.is_current());
        let (_, bytes) = backlog.get_or_insert_with(|| (Process::current(), Vec::new()));
        let result = visit(bytes);
        HAS_BACKLOG.store(!bytes.is_empty(), Ordering::Relaxed);
        result
    })
}

/// An error counts as room, since a write then returns at once.
fn has_room() -> bool {
    let stderr = io::stderr();
    retry_on_intr(|| poll(&mut [PollFd::new(&stderr, PollFlags::OUT)], Some(&Timespec::default()))) != Ok(0)
}

/// Returns how many bytes are dealt with. Raises no signal, for a closed pipe or a file at its limit.
fn write_some(bytes: &[u8]) -> usize {
    let _blocked = Blocked::new(Mask::of(libc::SIGPIPE) | Mask::of(libc::SIGXFSZ));
    let written = retry_on_intr(|| rustix::io::write(io::stderr(), bytes));
    match written {
        Err(Errno::PIPE) => Mask::of(libc::SIGPIPE).discard_pending(),
        Err(Errno::FBIG) => Mask::of(libc::SIGXFSZ).discard_pending(),
        _ => {}
    }
    written.ok().filter(|&written| written > 0).unwrap_or(bytes.len())
}

/// Never waits.
pub(crate) fn write(line: &[u8]) {
    with_backlog(|backlog| {
        if backlog.len() < LONGEST_BACKLOG {
            backlog.extend_from_slice(line);
        }
        // A pipe that has any room takes this much whole.
        while !backlog.is_empty() && has_room() {
            let written = write_some(&backlog[..backlog.len().min(libc::PIPE_BUF)]);
            backlog.drain(..written);
        }
    });
}

/// Writes what there is room for by now, and returns whether any is left.
pub fn retry() -> bool {
    if HAS_BACKLOG.load(Ordering::Relaxed) {
        write(&[]);
    }
    HAS_BACKLOG.load(Ordering::Relaxed)
}

/// Writes the backlog and then `line`, however long the reader takes.
pub(crate) fn write_waiting(line: &[u8]) {
    let backlog = if HAS_BACKLOG.load(Ordering::Relaxed) { with_backlog(std::mem::take) } else { Vec::new() };
    for mut bytes in [&backlog, line] {
        while !bytes.is_empty() {
            bytes = &bytes[write_some(bytes)..];
        }
    }
}
