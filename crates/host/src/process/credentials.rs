//! Who is at the other end of a Unix socket.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

/// The kernel's word on a socket's other end.
#[derive(Clone, Copy, Debug)]
pub struct Credentials {
    pub user: u32,
    /// As our PID namespace knows it; `None` if it is not in there.
    pub process: Option<i32>,
}

impl Credentials {
    /// By way of libc, because rustix has no value for the PID 0 of another namespace.
    pub fn of_peer(socket: BorrowedFd<'_>) -> io::Result<Self> {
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
