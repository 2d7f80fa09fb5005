//! Leaving the host's signals to the host, while seeing them first.
#![allow(unsafe_code)]

mod action;
mod dispatch;
mod mask;

pub use action::Action;
pub use dispatch::{Gate, Sigaction, catch_faults, exchange, handled, set_gate};
pub use mask::{Blocked, Mask};

pub use crate::thread::spawn_deaf;

/// Writes to standard error without raising SIGPIPE if nobody reads it.
pub(crate) fn write_to_stderr(bytes: &[u8]) {
    let pipe = Mask::of(libc::SIGPIPE);
    let _blocked = Blocked::new(pipe);
    if rustix::io::retry_on_intr(|| rustix::io::write(std::io::stderr(), bytes)) == Err(rustix::io::Errno::PIPE) {
        pipe.discard_pending();
    }
}
