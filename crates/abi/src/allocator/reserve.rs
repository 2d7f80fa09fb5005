//! Memory that is set aside, so that running out means ENOMEM and never an abort.
//!
//! Small blocks that the kernel refuses come from an arena. For a large table that must double, address
//! space is held as ballast, and given up at that moment. [`admit`] refuses new objects while
//! either is low, so the rest stays for the connections that exist, and for explaining.

use std::alloc::Layout;
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::sync::{Mutex, MutexGuard, PoisonError};

use nicless_core::{Refusal, RefusalKind};
use rustix::mm;

use super::heap::map;
use crate::error::Result;

const ARENA_SIZE: usize = 4 << 20;
const GRANULE: usize = 256;
const GRANULES: usize = ARENA_SIZE / GRANULE;
/// Blocks of this size or more leave half of the arena to the smaller ones.
const LARGE: usize = 64 << 10;
/// New objects may take this much of the arena.
const FOR_OBJECTS: usize = ARENA_SIZE / 8;
/// The ballast, in sizes of the largest table: that one doubles, and so do those that index it.
const BALLAST_FACTOR: usize = 3;

static ARENA: AtomicPtr<u8> = AtomicPtr::new(ptr::null_mut());
static TAKEN: Mutex<Bitmap> = Mutex::new(Bitmap([0; _]));
static BYTES_TAKEN: AtomicUsize = AtomicUsize::new(0);
/// NULL, or a mapping whose first word is its size. Whoever swaps it out owns it.
static BALLAST: AtomicPtr<usize> = AtomicPtr::new(ptr::null_mut());
/// What the ballast's size is, and what it should be.
static BALLAST_SIZE: AtomicUsize = AtomicUsize::new(0);
static BALLAST_WANTED: AtomicUsize = AtomicUsize::new(0);

struct Bitmap([u64; GRANULES / 64]);

impl Bitmap {
    fn is_set(&self, granule: usize) -> bool {
        self.0[granule / 64] >> (granule % 64) & 1 != 0
    }

    fn flip(&mut self, first: usize, count: usize) {
        (first..first + count).for_each(|granule| self.0[granule / 64] ^= 1 << (granule % 64));
    }

    /// The first run of `count` clear bits that starts at a multiple of `step`.
    fn find(&self, count: usize, step: usize) -> Option<usize> {
        let mut first = 0;
        while first + count <= GRANULES {
            match (first..first + count).rfind(|&granule| self.is_set(granule)) {
                Some(taken) => first = (taken + 1).next_multiple_of(step),
                None => return Some(first),
            }
        }
        None
    }
}

fn taken() -> MutexGuard<'static, Bitmap> {
    TAKEN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Sets the arena aside, unless that has been done. No verb may allocate before this has succeeded.
pub fn is_ready() -> bool {
    !ARENA.load(Acquire).is_null()
        || map(ARENA_SIZE).is_some_and(|arena| {
            if ARENA.compare_exchange(ptr::null_mut(), arena, AcqRel, Acquire).is_err() {
                // SAFETY: another thread came first, so nobody has seen this mapping.
                let _ = unsafe { mm::munmap(arena.cast(), ARENA_SIZE) };
            }
            true
        })
}

#[inline]
pub(super) fn contains(block: *mut u8) -> bool {
    let arena = ARENA.load(Relaxed);
    block.addr().wrapping_sub(arena.addr()) < ARENA_SIZE && !arena.is_null()
}

/// For a block that `attempt` has just failed to get.
#[cold]
pub(super) fn allocate(layout: Layout, attempt: impl FnOnce() -> *mut u8) -> *mut u8 {
    // A table lasts, and would take its room in the arena for good.
    let suits_ballast = (LARGE..=BALLAST_SIZE.load(Relaxed)).contains(&layout.size());
    let block = if suits_ballast && replace_ballast(ptr::null_mut(), 0) { attempt() } else { ptr::null_mut() };
    if block.is_null() { from_arena(layout).unwrap_or(block) } else { block }
}

fn from_arena(layout: Layout) -> Option<*mut u8> {
    let (arena, count) = (ARENA.load(Acquire), layout.size().div_ceil(GRANULE));
    let is_too_large = layout.size() >= LARGE && BYTES_TAKEN.load(Relaxed) + layout.size() > ARENA_SIZE / 2;
    if arena.is_null() || is_too_large || layout.align() > rustix::param::page_size() {
        return None;
    }
    let mut taken = taken();
    let first = taken.find(count, layout.align().div_ceil(GRANULE))?;
    taken.flip(first, count);
    BYTES_TAKEN.fetch_add(count * GRANULE, Relaxed);
    Some(arena.wrapping_add(first * GRANULE))
}

#[cold]
pub(super) fn free(block: *mut u8, size: usize) {
    let count = size.div_ceil(GRANULE);
    taken().flip((block.addr() - ARENA.load(Relaxed).addr()) / GRANULE, count);
    BYTES_TAKEN.fetch_sub(count * GRANULE, Relaxed);
}

/// A block is growing to `size`, as tables do. A queue never does: it is made whole, or refused.
#[inline]
pub(super) fn note_growth(size: usize) {
    if size >= LARGE / 2 {
        BALLAST_WANTED.fetch_max(size.saturating_mul(BALLAST_FACTOR), Relaxed);
    }
}

/// Returns whether there was one before.
fn replace_ballast(new: *mut usize, size: usize) -> bool {
    BALLAST_SIZE.store(size, Relaxed);
    let old = BALLAST.swap(new, AcqRel);
    // SAFETY: see `BALLAST`.
    !old.is_null() && unsafe { mm::munmap(old.cast(), *old) }.is_ok()
}

fn has_ballast() -> bool {
    let wanted = BALLAST_WANTED.load(Relaxed);
    BALLAST_SIZE.load(Relaxed) >= wanted || {
        replace_ballast(ptr::null_mut(), 0);
        map(wanted).is_some_and(|ballast| {
            // SAFETY: the mapping is new, and longer than a word.
            unsafe { ballast.cast::<usize>().write(wanted) };
            replace_ballast(ballast.cast(), wanted);
            true
        })
    }
}

/// Objects that live on in the arena must not bar new ones once there is plenty again.
fn has_memory() -> bool {
    // SAFETY: the mapping is new.
    map(ARENA_SIZE).is_some_and(|pages| unsafe { mm::munmap(pages.cast(), ARENA_SIZE) }.is_ok())
}

/// Refuses one more object if memory is short. `may_grow_tables` is false for an object that takes the place of a destroyed one.
pub fn admit(may_grow_tables: bool) -> Result<()> {
    if BYTES_TAKEN.load(Relaxed) > FOR_OBJECTS && !has_memory() || !has_ballast() && may_grow_tables {
        return Err(out_of_memory());
    }
    Ok(())
}

pub fn out_of_memory() -> Refusal {
    let reason = "the process is out of memory; destroy objects, or raise `ulimit -v` and `ulimit -d`";
    Refusal::new(RefusalKind::Exhausted, reason)
}
