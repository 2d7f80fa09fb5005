//! Socket calls that rustix lacks, and waiting on descriptors.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Duration;

use nicless_host::process::fork::PrivateFd;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use crate::Result;
use crate::error::Doing;

pub(crate) const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

pub(crate) fn open(family: AddressFamily, kind: SocketType) -> Result<PrivateFd, Errno> {
    PrivateFd::open(|| net::socket_with(family, kind, FLAGS, None))
}

/// The count that a libc call returned, or its error.
pub(crate) fn checked(outcome: impl TryInto<usize>) -> Result<usize, Errno> {
    outcome.try_into().map_err(|_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO))
}

/// An option that consists of `N` 32-bit words.
pub(crate) fn option<const N: usize>(socket: impl AsFd, level: c_int, name: c_int) -> Result<[u32; N], Errno> {
    let (socket, mut words) = (socket.as_fd().as_raw_fd(), [0; N]);
    let mut size = size_of_val(&words) as libc::socklen_t;
    // SAFETY: the kernel writes at most `size` bytes to `words`.
    checked(unsafe { libc::getsockopt(socket, level, name, words.as_mut_ptr().cast(), &raw mut size) })?;
    Ok(words)
}

pub(crate) fn switch_on(socket: impl AsFd, level: c_int, name: c_int) -> Result<(), Errno> {
    let (socket, on): (_, c_int) = (socket.as_fd().as_raw_fd(), 1);
    // SAFETY: the kernel reads as many bytes as `on` has.
    checked(unsafe { libc::setsockopt(socket, level, name, (&raw const on).cast(), size_of_val(&on) as _) }).map(drop)
}

/// Sleeps until one of `sockets` has news or `timeout` has passed. A signal ends it early.
pub(crate) fn sleep<'a>(sockets: impl IntoIterator<Item = BorrowedFd<'a>>, timeout: Duration) -> Result<()> {
    let mut sockets: Vec<_> = sockets.into_iter().map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
    match poll(&mut sockets, Timespec::try_from(timeout).ok().as_ref()) {
        Ok(_) | Err(Errno::INTR) => Ok(()),
        Err(error) => Err(error).doing("wait for the far end"),
    }
}
