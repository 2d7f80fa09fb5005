//! Staying clear of the dynamic loader's lock.
//!
//! `dlopen` holds it while a plugin's constructor runs, and that may wait for a thread which is in
//! a verb, or for one of ours. The standard library would take it in two places, and `build.rs` has
//! the linker redirect both: thread-local destructors fall back to a pthread key, and the look-up
//! that precedes the first thread is answered from here.

use std::ffi::{CStr, c_char, c_void};
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

const FOR_NEW_THREADS: &CStr = c"__pthread_get_minstack";

static FOUND: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());

unsafe extern "C" {
    fn __real_dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void;
}

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = {
    extern "C" fn look_ahead() {
        // SAFETY: the name ends with a zero.
        FOUND.store(unsafe { __real_dlsym(libc::RTLD_DEFAULT, FOR_NEW_THREADS.as_ptr()) }, Ordering::Relaxed);
    }
    look_ahead
};

/// The library's own `dlsym`.
pub unsafe extern "C" fn look_up(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    let found = FOUND.load(Ordering::Relaxed);
    // SAFETY: the caller passes what `dlsym` takes.
    unsafe {
        if !found.is_null() && CStr::from_ptr(name) == FOR_NEW_THREADS { found } else { __real_dlsym(handle, name) }
    }
}
