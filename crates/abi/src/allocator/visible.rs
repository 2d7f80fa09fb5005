//! Blocks for the structures that the program reads and writes.
//!
//! A sanitizer knows only its own allocator. It must see when an object is freed, and the pointers that
//! the program has stored in one. Nothing here may be called under the device's lock.

use std::alloc::{GlobalAlloc, Layout, System};
use std::arch::global_asm;
use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::error::Result;

// Stable Rust cannot refer to a weak symbol.
global_asm!(
    ".pushsection .data.rel.ro.nicless_ignore_leak, \"aw\"",
    ".balign 8",
    ".weak __lsan_ignore_object",
    ".globl nicless_ignore_leak",
    ".hidden nicless_ignore_leak",
    "nicless_ignore_leak:",
    ".quad __lsan_ignore_object",
    ".popsection",
);

unsafe extern "C" {
    safe static nicless_ignore_leak: Option<unsafe extern "C" fn(*const c_void)>;
}

static HAS_SANITIZER: AtomicBool = AtomicBool::new(false);

/// From now on blocks come from `malloc`, which is the sanitizer's.
pub fn show_to_sanitizer() {
    HAS_SANITIZER.store(true, Ordering::Relaxed);
}

/// Room for a value that is not of size zero.
pub struct Block {
    start: NonNull<u8>,
    layout: Layout,
    allocator: &'static dyn GlobalAlloc,
}

impl Block {
    pub fn new<T>() -> Option<Self> {
        const { assert!(size_of::<T>() > 0) };
        let layout = Layout::new::<T>();
        let is_watched = HAS_SANITIZER.load(Ordering::Relaxed);
        let allocator: &dyn GlobalAlloc = if is_watched { &System } else { &super::ALLOCATOR };
        // SAFETY: the size is not zero.
        let start = NonNull::new(unsafe { allocator.alloc(layout) })?;
        if let Some(ignore_leak) = nicless_ignore_leak.filter(|_| is_watched) {
            // SAFETY: it takes any address. LeakSanitizer cannot see the table that keeps the block.
            unsafe { ignore_leak(start.as_ptr().cast()) };
        }
        Some(Self { start, layout, allocator })
    }

    pub fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: `new` allocated it with this layout.
        unsafe { self.allocator.dealloc(self.start(), self.layout) };
    }
}

/// For what rdma-core takes from `malloc`, and some programs therefore `free`: lists of devices, and addresses.
pub fn in_malloc<T>(value: T) -> Result<*mut T> {
    // SAFETY: `malloc` aligns a block for any of C's types.
    unsafe {
        let block = NonNull::new(libc::malloc(size_of::<T>()).cast::<T>()).ok_or_else(super::reserve::out_of_memory)?;
        block.write(value);
        Ok(block.as_ptr())
    }
}

/// # Safety
/// It is NULL or from [`in_malloc`].
pub unsafe extern "C" fn free_list(list: *mut c_void) {
    // SAFETY: as the caller promises.
    unsafe { libc::free(list) };
}
