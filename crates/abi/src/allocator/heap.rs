//! The library's own heap.

use std::alloc::Layout;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Mutex, MutexGuard, PoisonError};

use dlmalloc::Dlmalloc;
use nicless_host::memory::address_space::out_of_the_way;
use rustix::mm::{self, MapFlags, MremapFlags, ProtFlags};

use crate::deferral::without_handlers;

/// From here on a block has a mapping to itself.
const LARGE: usize = 128 << 10;
const SMALLEST_PAGE: usize = 4096;
/// A forked child that finds its heap locked leaves it for the next: the holder may be its parent's thread.
const HEAPS: usize = 16;

static HEAP: [Mutex<Dlmalloc<Kernel>>; HEAPS] = [const { Mutex::new(Dlmalloc::new_with_allocator(Kernel)) }; HEAPS];
/// The number of the heap in use, above the id of the process that began to use it.
static CURRENT: AtomicU64 = AtomicU64::new(0);
/// The thread that is within each heap, or 0.
static HOLDER: [AtomicUsize; HEAPS] = [const { AtomicUsize::new(0) }; HEAPS];
static IN_USE: AtomicUsize = AtomicUsize::new(0);

/// By direct system calls, which no hook of the program's sees.
struct Kernel;

/// Its pages cost nothing until they are touched, but count against every limit.
pub(super) fn map(size: usize) -> Option<*mut u8> {
    // SAFETY: the address is only a hint, so nothing is replaced.
    let pages = unsafe {
        mm::mmap_anonymous(out_of_the_way(size), size, ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE)
    };
    pages.ok().map(<*mut _>::cast)
}

// SAFETY: it hands out new, zeroed mappings, and unmaps only what it is given back.
unsafe impl dlmalloc::Allocator for Kernel {
    fn alloc(&self, size: usize) -> (*mut u8, usize, u32) {
        map(size).map_or((ptr::null_mut(), 0, 0), |pages| (pages, size, 0))
    }

    fn remap(&self, _: *mut u8, _: usize, _: usize, _: bool) -> *mut u8 {
        ptr::null_mut()
    }

    fn free_part(&self, pages: *mut u8, size: usize, kept: usize) -> bool {
        self.free(pages.wrapping_add(kept), size - kept)
    }

    fn free(&self, pages: *mut u8, size: usize) -> bool {
        // SAFETY: they are from `map`, and their user is done with them.
        unsafe { mm::munmap(pages.cast(), size) }.is_ok()
    }

    fn can_release_part(&self, _: u32) -> bool {
        true
    }

    fn allocates_zeros(&self) -> bool {
        true
    }

    fn page_size(&self) -> usize {
        rustix::param::page_size()
    }
}

fn process() -> u32 {
    rustix::process::getpid().as_raw_pid().cast_unsigned()
}

fn this_thread() -> usize {
    // SAFETY: it has no preconditions.
    unsafe { libc::pthread_self() as usize }
}

/// Runs `work` on the heap in use, and tells it the heap's number.
fn with_heap<T>(work: impl FnOnce(&mut Dlmalloc<Kernel>, u8) -> T) -> T {
    without_handlers(|| {
        let (mut heap, number) = lock();
        HOLDER[usize::from(number)].store(this_thread(), Relaxed);
        let result = work(&mut heap, number);
        HOLDER[usize::from(number)].store(0, Relaxed);
        result
    })
}

/// dlmalloc panics if it finds its heap damaged, and a panic allocates. The thread would wait for itself.
#[cold]
fn abort_within_heap() -> ! {
    const WORDS: &[u8] = b"nicless: the library's heap is damaged, or a signal handler has entered it again; \
        run the program under valgrind to find a stray write or an object that is destroyed twice\n";
    let _ = rustix::io::write(rustix::stdio::stderr(), WORDS);
    std::process::abort()
}

fn lock() -> (MutexGuard<'static, Dlmalloc<Kernel>>, u8) {
    loop {
        let current = CURRENT.load(Acquire);
        let (number, owner) = ((current >> 32) as usize, current as u32);
        let successor = if owner == 0 {
            number
        } else if let Ok(heap) = HEAP[number].try_lock() {
            return (heap, number as u8);
        } else if owner == process() && HOLDER[number].load(Relaxed) == this_thread() {
            abort_within_heap();
        } else if owner == process() || number == HEAPS - 1 {
            return (HEAP[number].lock().unwrap_or_else(PoisonError::into_inner), number as u8);
        } else {
            number + 1
        };
        let _ = CURRENT.compare_exchange(current, (successor as u64) << 32 | u64::from(process()), Relaxed, Relaxed);
    }
}

fn is_large(layout: Layout) -> bool {
    layout.size() >= LARGE && layout.align() <= SMALLEST_PAGE
}

/// NULL if there is no memory. A small block is followed by the number of its heap.
pub(super) fn allocate(layout: Layout, zeroed: bool) -> *mut u8 {
    let size = layout.size();
    let small = |heap: &mut Dlmalloc<Kernel>, number| {
        // SAFETY: the layout is valid, and the block is one byte longer.
        unsafe {
            let block =
                if zeroed { heap.calloc(size + 1, layout.align()) } else { heap.malloc(size + 1, layout.align()) };
            if !block.is_null() {
                block.add(size).write(number);
            }
            block
        }
    };
    let block = if is_large(layout) { map(size).unwrap_or_default() } else { with_heap(small) };
    IN_USE.fetch_add(if block.is_null() { 0 } else { size }, Relaxed);
    block
}

/// # Safety
/// The block is from [`allocate`], with this layout, and is not used again.
pub(super) unsafe fn free(block: *mut u8, layout: Layout) {
    IN_USE.fetch_sub(layout.size(), Relaxed);
    if is_large(layout) {
        dlmalloc::Allocator::free(&Kernel, block, layout.size());
        return;
    }
    with_heap(|heap, number| {
        // SAFETY: as the caller promises. A block of a heap that was left stays where it is.
        unsafe {
            if block.add(layout.size()).read() == number {
                heap.free(block, layout.size() + 1, layout.align());
            }
        }
    });
}

/// Resizes a large block without copying it. `None` if it is not large before and after, or there is no memory.
///
/// # Safety
/// As for [`free`], unless the result is `None`.
pub(super) unsafe fn resize(block: *mut u8, layout: Layout, size: usize) -> Option<*mut u8> {
    // SAFETY: the mapping is the block's own.
    let remap = || unsafe { mm::mremap(block.cast(), layout.size(), size, MremapFlags::MAYMOVE) }.ok();
    let moved = (is_large(layout) && size >= LARGE).then(remap)??;
    IN_USE.fetch_add(size.wrapping_sub(layout.size()), Relaxed);
    Some(moved.cast())
}

pub fn bytes_in_use() -> usize {
    IN_USE.load(Relaxed)
}
