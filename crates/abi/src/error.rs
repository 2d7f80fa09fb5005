//! How a call fails: with a refusal in Rust, and with `errno` in C.

use nicless_core::Refusal;

pub type Result<T> = std::result::Result<T, Refusal>;

pub fn errno() -> i32 {
    std::io::Error::last_os_error().raw_os_error().unwrap_or(0)
}

pub fn set_errno(errno: i32) {
    // SAFETY: libc returns this thread's own variable.
    unsafe { *libc::__errno_location() = errno };
}
