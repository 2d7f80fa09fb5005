//! The sanitizers' allocator, which unmaps large blocks by system calls of its own.

use std::ffi::{CStr, c_int, c_void};
use std::sync::OnceLock;

use nicless_host::memory::pages::{self, Epoch, Release};

use super::devices::{concern, with_devices};
use crate::allocator::visible;

/// A larger block has a mapping to itself, which goes when the block leaves the quarantine.
const LARGEST_POOLED: usize = 128 << 10;

type Question<T> = unsafe extern "C" fn(*const c_void) -> T;
type Install = unsafe extern "C" fn(extern "C" fn(*const c_void, usize), extern "C" fn(*const c_void)) -> c_int;

/// Whether it owns a block, and the block's size.
static QUESTIONS: OnceLock<(Question<c_int>, Question<usize>)> = OnceLock::new();

/// # Safety
/// `F` is the type of the function of this name.
unsafe fn find<F>(name: &CStr) -> Option<F> {
    // SAFETY: the name ends with a zero, and the caller knows the type. `dlerror` only discards a failure.
    unsafe {
        let address = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        libc::dlerror();
        (!address.is_null()).then(|| std::mem::transmute_copy(&address))
    }
}

pub(super) fn follow_its_allocator() {
    extern "C" fn allocated(_: *const c_void, _: usize) {}
    // SAFETY: the types are those of <sanitizer/allocator_interface.h>.
    unsafe {
        if let Some(install) = find::<Install>(c"__sanitizer_install_malloc_and_free_hooks")
            && let Some(questions) = find(c"__sanitizer_get_ownership").zip(find(c"__sanitizer_get_allocated_size"))
        {
            QUESTIONS.get_or_init(|| questions);
            visible::show_to_sanitizer();
            install(allocated, freeing);
        }
    }
}

extern "C" fn freeing(block: *const c_void) {
    let Some(&(owns, size_of)) = QUESTIONS.get().filter(|_| Epoch::now().has_pins()) else { return };
    // SAFETY: the size is asked only of a block that the allocator owns.
    let size = unsafe { if owns(block) == 0 { 0 } else { size_of(block) } };
    let block = block.addr()..block.addr() + size;
    if size > LARGEST_POOLED && concern(&block) {
        // SAFETY: a copy takes nothing away. It must not, since `realloc` reads the block after this call.
        with_devices(|devices| unsafe { devices.keep(&pages::around(block), Release::UnmapAfterReading) });
    }
}
