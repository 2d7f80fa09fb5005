//! Blocks from the program's own allocator, for the structures that the program reads and writes.
//!
//! A sanitizer knows only that allocator. It must see when an object is freed, and the pointers that
//! the program has stored in one. Neither function may be called under the device's lock.

use std::alloc::{GlobalAlloc, Layout, System};
use std::arch::global_asm;
use std::ffi::c_void;
use std::ptr::NonNull;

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

/// Room for a value that is not of size zero.
pub struct Block {
    start: NonNull<u8>,
    layout: Layout,
}

impl Block {
    pub fn new<T>() -> Option<Self> {
        const { assert!(size_of::<T>() > 0) };
        let layout = Layout::new::<T>();
        // SAFETY: the size is not zero.
        let start = NonNull::new(unsafe { System.alloc(layout) })?;
        if let Some(ignore_leak) = nicless_ignore_leak {
            // SAFETY: it takes any address. LeakSanitizer cannot see the table that keeps the block.
            unsafe { ignore_leak(start.as_ptr().cast()) };
        }
        Some(Self { start, layout })
    }

    pub fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: `new` allocated it with this layout.
        unsafe { System.dealloc(self.start(), self.layout) };
    }
}
