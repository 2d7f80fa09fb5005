//! Giving a forked child its own copy of the allocations that peers can map.
//!
//! Those are shared mappings, so parent and child would otherwise write to each other's buffers.
//! They are copied before the fork, as Linux copies the pages that an adapter has pinned.

use std::cell::Cell;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Arc, Mutex, Once, Weak};

use nicless_core::Allocation;
use nicless_host::memory::mapping::Mapping;
use rustix::fs::{SeekFrom, seek};
use rustix::mm::{self, MprotectFlags, MremapFlags};

use crate::watch::lock;

type Registry = Mutex<Vec<Weak<Allocation>>>;

/// A child starts a new one, since another thread may have held the lock at the fork.
static REGISTRY: AtomicPtr<Registry> = AtomicPtr::new(ptr::null_mut());

thread_local! {
    /// From before a fork until after it. No lock is held meanwhile, so other handlers may use buffers.
    static COPIES: Cell<Vec<(Arc<Allocation>, Option<Mapping>)>> = const { Cell::new(Vec::new()) };
}

pub(super) fn copy_at_fork(allocation: &Arc<Allocation>) {
    static HANDLERS: Once = Once::new();
    if allocation.file().is_none() {
        return;
    }
    // SAFETY: the handlers are plain functions, and glibc drops them if we are unloaded.
    HANDLERS.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) });
    let mut shared = lock(registry());
    shared.retain(|allocation| allocation.strong_count() > 0);
    shared.push(Arc::downgrade(allocation));
}

fn registry() -> &'static Registry {
    if REGISTRY.load(Ordering::Acquire).is_null() {
        let new = Box::into_raw(Box::default());
        // The loser of a race leaks an empty list.
        let _ = REGISTRY.compare_exchange(ptr::null_mut(), new, Ordering::AcqRel, Ordering::Acquire);
    }
    // SAFETY: it points to a box that is never freed. Only a child, which has one thread, resets it.
    unsafe { &*REGISTRY.load(Ordering::Acquire) }
}

extern "C" fn before() {
    let shared: Vec<_> = lock(registry()).iter().filter_map(Weak::upgrade).collect();
    let copies = shared.iter().map(|allocation| (Arc::clone(allocation), copy_of(allocation))).collect();
    let _ = COPIES.try_with(|slot| slot.set(copies));
}

/// Skips the pages that were never touched.
fn copy_of(allocation: &Allocation) -> Option<Mapping> {
    let (file, original) = (allocation.file()?, allocation.bytes().as_source());
    let (copy, mut end) = (Mapping::private(original.len()).ok()?, 0);
    while let Ok(start) = seek(file, SeekFrom::Data(end)) {
        end = seek(file, SeekFrom::Hole(start)).ok()?;
        let (offset, len) = (start as usize, (end - start) as usize);
        copy.bytes().get(offset, len)?.copy_from(original.get(offset, len)?);
    }
    Some(copy)
}

extern "C" fn in_parent() {
    let _ = COPIES.try_with(Cell::take);
}

extern "C" fn in_child() {
    REGISTRY.store(ptr::null_mut(), Ordering::Release);
    for (allocation, copy) in COPIES.try_with(Cell::take).unwrap_or_default() {
        let (start, len) = (allocation.bytes().as_ptr().cast(), allocation.bytes().len());
        // SAFETY: both ranges are mappings of ours, of `len` bytes. The copy takes the place of the
        // original, whose bytes it has, and is then forgotten so that only the allocation unmaps it.
        let replace = |copy: &Mapping| unsafe {
            mm::mremap_fixed(copy.bytes().as_ptr().cast(), len, len, MremapFlags::MAYMOVE, start).is_ok()
        };
        match copy.filter(replace) {
            Some(moved) => std::mem::forget(moved),
            // SAFETY: the range is ours. Without memory for a copy, a child that touches it must
            // fault rather than reach its parent.
            None => _ = unsafe { mm::mprotect(start, len, MprotectFlags::empty()) },
        }
    }
}
