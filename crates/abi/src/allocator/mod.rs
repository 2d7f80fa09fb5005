//! Where the library's own memory comes from: a [`heap`] that the program's allocator has no part in.
//!
//! That allocator's lock may be held by the thread that a handler has interrupted, by one that a
//! collector has stopped, or by one that waits for the device's lock because it is unmapping
//! registered memory. So no verb may wait for it. Only valgrind is given our blocks, to check them.
//!
//! Rust aborts when an allocation fails. So what the kernel refuses comes from the [`reserve`].

pub mod heap;
pub mod reserve;
pub mod visible;

use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::CStr;
use std::sync::atomic::{AtomicU8, Ordering};

/// The answer never changes, and finding it allocates nothing.
pub fn is_under_valgrind() -> bool {
    const UNKNOWN: u8 = 2;
    static ANSWER: AtomicU8 = AtomicU8::new(UNKNOWN);
    if ANSWER.load(Ordering::Relaxed) == UNKNOWN {
        // SAFETY: the name ends with a zero, and so does any value.
        let preloaded = unsafe { libc::getenv(c"LD_PRELOAD".as_ptr()).as_ref().map(|value| CStr::from_ptr(value)) };
        let is_there = preloaded.is_some_and(|list| list.to_bytes().array_windows().any(|it| it == b"vgpreload_"));
        let _ = ANSWER.compare_exchange(UNKNOWN, is_there.into(), Ordering::Relaxed, Ordering::Relaxed);
    }
    ANSWER.load(Ordering::Relaxed) == 1
}

struct Allocator;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

/// `layout` is not empty.
fn attempt(layout: Layout, zeroed: bool) -> *mut u8 {
    match (is_under_valgrind(), zeroed) {
        // SAFETY: as the caller sees to.
        (true, true) => unsafe { System.alloc_zeroed(layout) },
        // SAFETY: as above.
        (true, false) => unsafe { System.alloc(layout) },
        (false, _) => heap::allocate(layout, zeroed),
    }
}

// SAFETY: each block is as large and as aligned as asked for, and its address tells whether it is the reserve's.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let block = attempt(layout, false);
        if block.is_null() { reserve::allocate(layout, || attempt(layout, false)) } else { block }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        let mut block = attempt(layout, true);
        if block.is_null() {
            block = reserve::allocate(layout, || attempt(layout, true));
            if reserve::contains(block) {
                // SAFETY: the block is that long.
                unsafe { block.write_bytes(0, layout.size()) };
            }
        }
        block
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller gives the block up, and it goes back to where it came from.
        unsafe {
            if reserve::contains(block) {
                reserve::free(block, layout.size());
            } else if is_under_valgrind() {
                System.dealloc(block, layout);
            } else {
                heap::free(block, layout);
            }
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        reserve::note_growth(size);
        // SAFETY: the caller vouches for the block and the new size. A failure leaves the block as it was.
        unsafe {
            let is_ours = !reserve::contains(block) && !is_under_valgrind();
            if is_ours && let Some(resized) = heap::resize(block, layout, size) {
                return resized;
            }
            let new = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            if !new.is_null() {
                new.copy_from_nonoverlapping(block, size.min(layout.size()));
                self.dealloc(block, layout);
            }
            new
        }
    }
}
