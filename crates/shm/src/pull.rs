//! Who the peer is, and reading its memory through the kernel.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use nicless_host::bytes::Sink;

/// The kernel's word on a socket's other end.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Credentials {
    pub(crate) user: u32,
    /// As our PID namespace knows it; `None` if it is not in there.
    pub(crate) process: Option<i32>,
}

impl Credentials {
    /// By way of libc, because rustix has no value for the PID 0 of another namespace.
    pub(crate) fn of_peer(socket: BorrowedFd<'_>) -> io::Result<Self> {
        let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
        let mut size = size_of_val(&peer) as libc::socklen_t;
        // SAFETY: the kernel writes at most `size` bytes to `peer`.
        if unsafe {
            libc::getsockopt(
                socket.as_raw_fd(),
                libc::SOL_SOCKET,
                libc::SO_PEERCRED,
                (&raw mut peer).cast(),
                &raw mut size,
            )
        } != 0
        {
            return Err(io::Error::last_os_error());
        }
        Ok(Self { user: peer.uid, process: (peer.pid > 0).then_some(peer.pid) })
    }
}

/// Fills each sink from the address beside it in `process`, in one call.
pub(crate) fn read<const N: usize>(process: i32, parts: [(Sink<'_>, u64); N]) -> io::Result<()> {
    let local = parts.map(|(sink, _)| libc::iovec { iov_base: sink.as_ptr().cast(), iov_len: sink.len() });
    let remote = parts.map(|(sink, address)| libc::iovec { iov_base: address as *mut _, iov_len: sink.len() });
    // SAFETY: the kernel writes only to the sinks, and checks the remote addresses itself.
    let read = unsafe { libc::process_vm_readv(process, local.as_ptr(), N as _, remote.as_ptr(), N as _, 0) };
    match usize::try_from(read) {
        Ok(read) if read == local.iter().map(|part| part.iov_len).sum() => Ok(()),
        Ok(_) => Err(io::Error::from_raw_os_error(libc::EFAULT)),
        Err(_) => Err(io::Error::last_os_error()),
    }
}
