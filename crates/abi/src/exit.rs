//! Last words, when the program exits.

use std::ffi::c_void;

use nicless_host::{exit, findings, last_thread, log};

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = register;

/// Handlers run in reverse order, so this one comes after all of the program's own tidying up.
extern "C" fn register() {
    exit::with_status(conclude);
    last_thread::follow_main_thread();
}

/// There, as glibc does, we free what otherwise lasts to the end, so that any leak is the program's.
fn is_under_valgrind() -> bool {
    std::env::var("LD_PRELOAD").is_ok_and(|libraries| libraries.contains("vgpreload_"))
}

extern "C" fn conclude(status: i32, _: *mut c_void) {
    nicless_inject::report_unfired();
    nicless_devices::audit_at_exit();
    crate::events::report_unacknowledged();
    if is_under_valgrind() && last_thread::is_alone() {
        crate::cm::manager::release();
    }
    if status != 0 {
        log::name_suspect(status);
    } else if findings::must_fail_itself() {
        exit::change_status(findings::FAILED.into());
    }
}
