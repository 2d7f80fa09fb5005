//! `free` and `realloc`, where they are glibc's.
//!
//! Other allocators give memory back through `munmap` and `madvise`, and are seen there. glibc's
//! inner calls cannot be, so we read from a block's header what they will do. Nothing happens to a
//! block whose pages stay in the heap: a card would go on using those too, and registration caches
//! rely on it.
//!
//! # Safety
//! In every function here, the arguments are those of a call of `next` that the program is making.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use nicless_host::memory::address_space;
use nicless_host::memory::bytes::{Sink, Source};
use nicless_host::memory::pages::{self, Change, Epoch, Loss, Release};
use nicless_host::process::glibc;

use super::devices::{self, Devices, around_call, concern, with_devices};
use super::mappings::{cut_off, follow_move, program_break};
use crate::deferral::within_allocator;
use crate::shim::next::{Arguments, Next};

const WORD: usize = size_of::<usize>();
/// Each arena but the first lies in heaps of at most this size, and aligned to it.
const HEAP_SIZE: usize = 64 << 20;

static IS_GLIBC: AtomicBool = AtomicBool::new(false);
/// The most free memory that has been seen to stay at the top of a heap. By default glibc trims from 128 KiB.
static UNTRIMMED: AtomicUsize = AtomicUsize::new(64 << 10);

pub(super) fn recognise_allocator() {
    static OWN: glibc::Function = glibc::Function::new(c"free");
    let next = Next::new(c"free", None).resolve();
    IS_GLIBC
        .store(next.cast_const().cast() == OWN.address(ptr::null()) && !crate::allocator::is_under_valgrind(), Relaxed);
}

/// A block of glibc's with its header, which is the size of the chunk before and its own.
#[derive(Clone, Copy)]
struct Chunk {
    start: usize,
    size_and_flags: usize,
}

impl Chunk {
    const IS_MAPPED: usize = 2;
    const IN_OTHER_ARENA: usize = 4;

    /// # Safety
    /// A chunk begins there.
    #[inline]
    unsafe fn at(start: usize) -> Self {
        // SAFETY: as the caller promises. Another thread may be changing a flag.
        Self { start, size_and_flags: unsafe { ptr::with_exposed_provenance::<usize>(start + WORD).read_volatile() } }
    }

    /// `None` unless it could matter.
    ///
    /// # Safety
    /// `block` is NULL, or allocated.
    #[inline]
    unsafe fn of(block: usize) -> Option<Self> {
        // SAFETY: as the caller promises, and the allocator is glibc's.
        (block != 0 && Epoch::now().has_pins() && IS_GLIBC.load(Relaxed)).then(|| unsafe { Self::at(block - 2 * WORD) })
    }

    fn range(self) -> Range<usize> {
        self.start..self.start.wrapping_add(self.size_and_flags & !7)
    }

    /// The pages of a chunk that has a mapping to itself. `memalign` may have skipped some.
    fn mapping(self) -> Option<Range<usize>> {
        // SAFETY: the header's first word is then the chunk's offset in its mapping.
        let offset = || unsafe { ptr::with_exposed_provenance::<usize>(self.start).read() };
        (self.size_and_flags & Self::IS_MAPPED != 0).then(|| self.start.wrapping_sub(offset())..self.range().end)
    }

    /// The heap of another arena than the first. It begins with its arena, the heap before it, and its size.
    fn heap(self) -> Option<usize> {
        (self.size_and_flags & Self::IN_OTHER_ARENA != 0).then_some(self.start & !(HEAP_SIZE - 1))
    }

    /// Where its heap ends, while the chunk is in use.
    #[inline]
    fn heap_end(self) -> usize {
        self.heap().map_or_else(program_break, |heap| heap + word_at(heap + 2 * WORD).min(HEAP_SIZE))
    }

    /// Returns what tells the same after the chunk has been freed. A heap that has gone ends at its start.
    #[inline]
    fn later_heap_end(self) -> impl Fn() -> usize {
        let deletable = self.heap().filter(|heap| word_at(heap + WORD) != 0);
        move || match deletable {
            Some(heap) if !pages::is_pinned(heap..heap + HEAP_SIZE) => heap + HEAP_SIZE,
            Some(heap) if !address_space::is_mapped(heap..heap + 1) => heap,
            _ => self.heap_end(),
        }
    }
}

/// 0 if it is not there, as where a tunable has changed the size of heaps.
#[inline]
fn word_at(address: usize) -> usize {
    let mut bytes = [0; WORD];
    // SAFETY: the view is only read, and by a guarded copy.
    let word = unsafe { Source::from_raw(ptr::with_exposed_provenance(address), WORD) };
    if Sink::from(&mut bytes[..]).try_copy_from(word) { usize::from_ne_bytes(bytes) } else { 0 }
}

/// Makes a call in which glibc may trim the heap that `chunk` lies in.
#[inline]
fn noticing_trim(chunk: Chunk, call: impl FnOnce() -> isize) -> isize {
    let (before, end, later_end) = (Epoch::now(), chunk.heap_end(), chunk.later_heap_end());
    // Another hook may pass glibc's inner calls on to `syscall`. Ours must then stand aside, since
    // the arena is locked, and a thread that frees a pinned block waits for it with the devices locked.
    let result = within_allocator(call);
    let later_end = later_end();
    if later_end < end && chunk.range().end <= end {
        devices::lose(cut_off(later_end, end), before, Loss::Trimmed);
    }
    result
}

/// Makes a call that may free `chunk`, which lies in a heap.
#[inline]
fn freeing_within_heap(chunk: Chunk, call: impl Fn() -> isize) -> isize {
    const SMALLEST_PAGE: usize = 4096;
    if chunk.range().len() >= SMALLEST_PAGE && concern(&chunk.range()) {
        freeing_pinned(chunk, call)
    } else {
        noticing_trim(chunk, call)
    }
}

/// Whether glibc trims is known only afterwards, so the pages are copied if it is likely to.
#[cold]
fn freeing_pinned(chunk: Chunk, call: impl Fn() -> isize) -> isize {
    let (before, end, later_end) = (Epoch::now(), chunk.heap_end(), chunk.later_heap_end());
    if end < chunk.range().end {
        // The heap is not laid out as we know it.
        return noticing_trim(chunk, call);
    }
    // SAFETY: in a heap, a chunk in use is always followed by another.
    let is_last = unsafe { Chunk::at(chunk.range().end) }.range().end == end;
    if !is_last || end - chunk.start <= UNTRIMMED.load(Relaxed) {
        return noticing_trim(chunk, call);
    }
    around_call(call, |devices, call| {
        let top = pages::around(chunk.start..end);
        devices.withdraw(&top);
        let copies: Vec<_> = devices.spans(&top).iter().filter_map(|span| span.copy().ok()).collect();
        let has_stayed = call() as usize == chunk.start + 2 * WORD;
        let gone = cut_off(later_end(), end);
        for kept in copies {
            let lost = kept.origin().start.max(gone.start)..kept.origin().end.min(gone.end);
            if !lost.is_empty() {
                devices.follow(&lost, &Change::Kept { kept: Arc::new(kept), shares: false });
            }
        }
        devices.lose(&gone, before, Loss::Trimmed);
        // A block that `realloc` has left in place says nothing of trimming.
        if gone.is_empty() && !has_stayed {
            UNTRIMMED.fetch_max(end - chunk.start, Relaxed);
        }
    })
}

#[inline]
pub unsafe fn free(next: &Next, arguments @ [block, ..]: Arguments) -> isize {
    // SAFETY: see the module's note. A chunk's mapping is released when it is freed.
    unsafe {
        let Some(chunk) = Chunk::of(block) else { return free_unwatched(next, arguments) };
        let Some(mapping) = chunk.mapping() else { return freeing_within_heap(chunk, || next.call(arguments)) };
        if concern(&mapping) {
            let body = pages::around(block..block).end;
            with_devices(|devices| {
                devices.keep(&(mapping.start..body), Release::UnmapAfterReading);
                devices.keep(&(body..mapping.end), Release::Unmap);
            });
        }
        next.call(arguments)
    }
}

/// `dlsym` frees its last error, so the search for the next `free` may lead here. That block is left.
#[inline]
unsafe fn free_unwatched(next: &Next, arguments: Arguments) -> isize {
    static IS_SEARCHING: AtomicBool = AtomicBool::new(false);
    if !next.is_resolved() {
        if arguments[0] == 0 || IS_SEARCHING.swap(true, Relaxed) {
            return 0;
        }
        next.resolve();
    }
    // SAFETY: see the module's note.
    unsafe { next.call(arguments) }
}

pub unsafe fn reallocate(next: &Next, arguments @ [block, size, ..]: Arguments) -> isize {
    // SAFETY: see the module's note. Shrinking a mapped chunk cannot fail, and releases its tail.
    unsafe {
        let call = || next.call(arguments);
        let Some(chunk) = Chunk::of(block) else { return call() };
        let Some(mapping) = chunk.mapping() else { return freeing_within_heap(chunk, call) };
        if !concern(&mapping) {
            return call();
        }
        if size == 0 {
            return free(next, arguments);
        }
        // glibc adds a word to the size, rounds that up to two words and to at least four, and adds another.
        let needed = (size.min(mapping.len()) + WORD).next_multiple_of(2 * WORD).max(4 * WORD) + WORD;
        let staying = mapping.start..pages::around(chunk.start..chunk.start + needed).end.min(mapping.end);
        around_call(call, |devices, call| {
            devices.keep(&(staying.end..mapping.end), Release::Unmap);
            devices.withdraw(&staying);
            let new = call() as usize;
            match Chunk::of(new).map(Chunk::mapping) {
                None => {}
                Some(Some(moved)) if new - moved.start == block - mapping.start => follow_move(devices, staying, moved),
                Some(_) => devices.lose(&staying, Epoch::now(), Loss::Unmapped),
            }
        })
    }
}

/// `malloc_trim` discards the pages of any free block, so the kernel is asked which have gone.
pub unsafe fn trim(next: &Next, arguments: Arguments) -> isize {
    // SAFETY: see the module's note.
    let call = || unsafe { next.call(arguments) };
    let all = 0..usize::MAX;
    if !IS_GLIBC.load(Relaxed) || !concern(&all) {
        return call();
    }
    let resident = |devices: &mut Devices<'_>| -> Vec<_> {
        let private = devices.spans(&all).into_iter().filter(|span| Release::Discard.affects(span));
        private.flat_map(|span| address_space::resident(span.range)).collect()
    };
    let (before, resident) = (Epoch::now(), with_devices(resident).unwrap_or_default());
    let result = within_allocator(call);
    with_devices(|devices| {
        for gone in resident.into_iter().flat_map(address_space::discarded) {
            devices.lose(&gone, before, Loss::Trimmed);
        }
    });
    result
}

/// A program that accounts for its heap would count a driver's blocks too, so ours are added.
pub extern "C" fn statistics() -> libc::mallinfo2 {
    static NEXT: Next = Next::new(c"mallinfo2", None);
    // SAFETY: that is the function's type. Only a program for a glibc that has it can call this one.
    let next = unsafe { std::mem::transmute::<*mut c_void, extern "C" fn() -> libc::mallinfo2>(NEXT.address()) };
    let (all, ours) = (next(), crate::allocator::heap::bytes_in_use());
    libc::mallinfo2 { arena: all.arena + ours, uordblks: all.uordblks + ours, ..all }
}
