//! Seeing the program change its mappings, so that registered pages stay what a card would have pinned.
//!
//! Most calls concern no registered page. They take no lock, allocate nothing and leave `errno` to
//! libc, since they may come from a signal handler or from within an allocator.

mod devices;
pub mod heap;
pub mod mappings;
mod sanitizer;
pub mod system_call;

use nicless_host::memory::guard;
use nicless_host::process::glibc;

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = {
    extern "C" fn prepare() {
        static MEMMOVE: glibc::Function = glibc::Function::new(c"memmove");
        // SAFETY: both are `memmove`.
        unsafe { guard::copy_with(MEMMOVE.address(libc::memmove as *const ()).cast_mut().cast()) };
        heap::recognise_allocator();
        sanitizer::follow_its_allocator();
    }
    prepare
};
