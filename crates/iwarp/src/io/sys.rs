//! The system calls that rustix offers only for slices, or not at all. None goes through a libc
//! cancellation point.
#![allow(unsafe_code)]

use std::mem::{MaybeUninit, zeroed};
use std::os::fd::{AsRawFd, BorrowedFd};

use libc::{c_long, iovec};
use nicless_host::bytes::{Sink, Source};
use rustix::io::{Errno, Result};

use crate::engine::MAX_PARTS;

#[inline]
fn checked(result: c_long) -> Result<usize> {
    usize::try_from(result).map_err(|_| Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO))
}

/// Makes the call for one buffer if that will do, since it is cheaper, or else the one for many.
///
/// # Safety
/// The calls may do to each part what they do: read it, or write it.
#[inline]
unsafe fn transfer<'a>(
    socket: BorrowedFd<'_>,
    [for_one, for_many]: [c_long; 2],
    mut parts: impl ExactSizeIterator<Item = Source<'a>>,
) -> Result<usize> {
    let (fd, flags, count) = (socket.as_raw_fd(), libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT, parts.len().min(MAX_PARTS));
    if count == 1
        && let Some(only) = parts.next()
    {
        // SAFETY: the caller vouches for the buffer, and no address is given or asked for.
        return checked(unsafe { libc::syscall(for_one, fd, only.as_ptr(), only.len(), flags, 0usize, 0usize) });
    }
    let mut vector = [MaybeUninit::<iovec>::uninit(); MAX_PARTS];
    for (slot, part) in vector.iter_mut().zip(parts) {
        slot.write(iovec { iov_base: part.as_ptr().cast_mut().cast(), iov_len: part.len() });
    }
    // SAFETY: all zeros is a valid header.
    let mut message: libc::msghdr = unsafe { zeroed() };
    (message.msg_iov, message.msg_iovlen) = (vector.as_mut_ptr().cast(), count as _);
    // SAFETY: the first `count` entries are filled in, and the caller vouches for their buffers.
    checked(unsafe { libc::syscall(for_many, fd, &raw mut message, flags) })
}

#[inline]
pub(super) fn send(socket: BorrowedFd<'_>, parts: &[Source<'_>]) -> Result<usize> {
    // SAFETY: these calls only read, and a `Source` is readable.
    unsafe { transfer(socket, [libc::SYS_sendto, libc::SYS_sendmsg], parts.iter().copied()) }
}

#[inline]
pub(super) fn receive(socket: BorrowedFd<'_>, parts: &[Sink<'_>]) -> Result<usize> {
    // SAFETY: each part is a `Sink`, and so writable.
    unsafe { transfer(socket, [libc::SYS_recvfrom, libc::SYS_recvmsg], parts.iter().map(|part| part.as_source())) }
}

/// The bytes in the send buffer that have not left it, or with `or_unacknowledged`, not for good.
pub(super) fn unsent(socket: BorrowedFd<'_>, or_unacknowledged: bool) -> Result<u32> {
    const SIOCOUTQNSD: u32 = 0x894b;
    let question = if or_unacknowledged { libc::TIOCOUTQ as _ } else { SIOCOUTQNSD as _ };
    let mut bytes = 0u32;
    // SAFETY: both questions write one `int`.
    checked(unsafe { libc::ioctl(socket.as_raw_fd(), question, &raw mut bytes) }.into()).map(|_| bytes)
}

/// Needs no privilege from Linux 5.7 on.
pub(super) fn tie_to_interface(socket: BorrowedFd<'_>, index: u32) -> Result<()> {
    let (fd, value) = (socket.as_raw_fd(), (&raw const index).cast());
    // SAFETY: the kernel reads the four bytes of `index`.
    checked(unsafe { libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_BINDTOIFINDEX, value, 4) }.into()).map(drop)
}

/// The payload of one TCP segment, once the connection is up.
pub(super) fn segment_size(socket: BorrowedFd<'_>) -> Result<usize> {
    let (fd, mut size, mut length) = (socket.as_raw_fd(), 0u32, 4);
    // SAFETY: the kernel writes at most `length` bytes, which `size` has.
    let result =
        unsafe { libc::getsockopt(fd, libc::SOL_TCP, libc::TCP_MAXSEG, (&raw mut size).cast(), &raw mut length) };
    checked(result.into()).map(|_| size as usize)
}
