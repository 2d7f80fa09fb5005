//! A last word when the process exits.
#![allow(unsafe_code)]

/// Has `exit` call `handler`, and so does unloading this library.
pub fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the handler is a plain function, and glibc runs it before its code is unmapped.
    unsafe { libc::atexit(handler) };
}
