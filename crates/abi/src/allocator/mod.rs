//! Where the library's own memory comes from.
//!
//! From glibc's `malloc`, and never from one that the program has put in its place. The program's
//! allocator may hold its lock while it unmaps registered memory, and so wait for the device's
//! lock. Whoever holds the device's lock must therefore never wait for that allocator.
//!
//! Rust aborts when an allocation fails. So what glibc refuses comes from the [`reserve`].

pub mod reserve;
pub mod visible;

use std::alloc::{GlobalAlloc, Layout};
use std::ffi::c_void;
use std::ptr;

use nicless_host::glibc::Function;

/// What `malloc` guarantees.
const ALIGNMENT: usize = 16;

macro_rules! glibc_functions {
    ($($name:ident = $symbol:literal ($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        $(mod $name {
            pub static FUNCTION: super::Function = super::Function::new($symbol);
        }

        #[inline]
        unsafe fn $name($($argument: $type),*) -> $result {
            type Signature = unsafe extern "C" fn($($type),*) -> $result;
            // SAFETY: the function has this signature, and the caller keeps its contract.
            unsafe { std::mem::transmute::<*const (), Signature>($name::FUNCTION.address(libc::$name as _))($($argument),*) }
        })*

        #[used]
        #[unsafe(link_section = ".init_array")]
        static CONSTRUCTOR: extern "C" fn() = {
            extern "C" fn resolve() {
                $($name::FUNCTION.address(libc::$name as _);)*
            }
            resolve
        };
    };
}

glibc_functions! {
    malloc = c"malloc"(size: usize) -> *mut c_void;
    calloc = c"calloc"(count: usize, size: usize) -> *mut c_void;
    memalign = c"memalign"(alignment: usize, size: usize) -> *mut c_void;
    realloc = c"realloc"(block: *mut c_void, size: usize) -> *mut c_void;
    free = c"free"(block: *mut c_void) -> ();
}

struct Allocator;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

#[inline]
fn from_glibc(layout: Layout) -> *mut u8 {
    // SAFETY: a layout's alignment is a power of two.
    unsafe { if layout.align() <= ALIGNMENT { malloc(layout.size()) } else { memalign(layout.align(), layout.size()) } }
        .cast()
}

// SAFETY: each block comes from glibc or from the reserve, as large and as aligned as asked for,
// and its address tells where it must go back to.
unsafe impl GlobalAlloc for Allocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let block = from_glibc(layout);
        if block.is_null() { reserve::allocate(layout, || from_glibc(layout)) } else { block }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's contract is that of `alloc`, whose block has room for the zeros.
        unsafe {
            let mut block =
                if layout.align() <= ALIGNMENT { calloc(1, layout.size()).cast() } else { ptr::null_mut::<u8>() };
            if block.is_null() {
                block = self.alloc(layout);
                if !block.is_null() {
                    block.write_bytes(0, layout.size());
                }
            }
            block
        }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        if reserve::contains(block) {
            reserve::free(block, layout.size());
        } else {
            // SAFETY: the block is glibc's, and the caller gives it up.
            unsafe { free(block.cast()) };
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        reserve::note_growth(size);
        // SAFETY: the caller vouches for the block and the new size. A failed `realloc` leaves the block as it was.
        unsafe {
            let wanted = Layout::from_size_align_unchecked(size, layout.align());
            let can_resize = layout.align() <= ALIGNMENT && !reserve::contains(block);
            let attempt = || if can_resize { realloc(block.cast(), size).cast() } else { from_glibc(wanted) };
            let mut new = attempt();
            if new.is_null() {
                new = reserve::allocate(wanted, attempt);
            }
            if !new.is_null() && (!can_resize || reserve::contains(new)) {
                new.copy_from_nonoverlapping(block, size.min(layout.size()));
                self.dealloc(block, layout);
            }
            new
        }
    }
}
