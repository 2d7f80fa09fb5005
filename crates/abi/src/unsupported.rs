//! The ways in which a function that we lack says so. `symbols.txt` gives each function its own.

use libc::{ENOSYS, EOPNOTSUPP};
use nicless_host::log;

use crate::boundary::set_errno;

/// Programs probe for optional verbs, so their absence is no mistake to warn of. One that needs
/// the connection manager cannot go on, and deserves the reason.
fn refuse(name: &str, errno: i32, result: i32) -> isize {
    if name.starts_with('r') {
        log!(
            Warn,
            "{name} is not supported: nicless has no connection manager or rsocket; connect queue pairs with ibv_modify_qp"
        );
    } else {
        log!(Info, "{name} is not supported");
    }
    set_errno(errno);
    result as isize
}

pub fn errno(name: &str) -> isize {
    refuse(name, EOPNOTSUPP, EOPNOTSUPP)
}

pub fn negated_errno(name: &str) -> isize {
    refuse(name, EOPNOTSUPP, -EOPNOTSUPP)
}

pub fn minus_one(name: &str) -> isize {
    refuse(name, EOPNOTSUPP, -1)
}

/// The rsocket calls stand in for system calls, and fail as a missing one does.
pub fn no_syscall(name: &str) -> isize {
    refuse(name, ENOSYS, -1)
}

/// For a result that is a pointer, or a number for which zero means none.
pub fn null(name: &str) -> isize {
    refuse(name, EOPNOTSUPP, 0)
}

/// For a function without a result. Most release an object that we never handed out.
pub fn void(name: &str) -> isize {
    log!(Debug, "{name} does nothing");
    0
}
