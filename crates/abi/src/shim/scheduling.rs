//! The functions that give a thread a real-time priority, which our threads must then outrank.

use std::ffi::c_int;

use nicless_host::process::scheduling;

use super::next::{Arguments, Next};
use crate::boundary::control;

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = {
    extern "C" fn resolve() {
        scheduling::set_parameters();
    }
    resolve
};

/// # Safety
/// `next` takes these arguments, returns 0 for success, and has a `sched_param` at `place`.
unsafe fn call(next: &Next, arguments: Arguments, place: usize) -> isize {
    // SAFETY: as the caller promises. The parameter has just been read with success.
    unsafe {
        let result = next.call(arguments);
        if result as c_int == 0
            && let priority @ 1.. = (*(arguments[place] as *const libc::sched_param)).sched_priority
        {
            let _ = control("setting a priority", || {
                scheduling::note_priority(priority);
                Ok(())
            });
        }
        result
    }
}

/// # Safety
/// As for [`call`], with the parameter in second place.
pub unsafe fn second(next: &Next, arguments: Arguments) -> isize {
    // SAFETY: as the caller promises.
    unsafe { call(next, arguments, 1) }
}

/// # Safety
/// As for [`call`], with the parameter in third place.
pub unsafe fn third(next: &Next, arguments: Arguments) -> isize {
    // SAFETY: as the caller promises.
    unsafe { call(next, arguments, 2) }
}
