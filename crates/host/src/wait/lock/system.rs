//! What the lock needs from the processor and the kernel. Its loom model replaces this file alone.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::SeqCst;
pub(super) use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicUsize};
use std::time::Duration;

use rustix::thread::{MembarrierCommand, futex, membarrier, sched_yield};

pub(super) use crate::memory::guard::admit_thread;
use crate::process::thread::sleep;

/// Revoking a bias costs a few microseconds, which this many entries have saved.
pub(super) const STREAK: u32 = 512;
/// Most holders of the mutex are done sooner than a sleeper could be woken.
pub(super) const SPINS: usize = 100;

/// An address that no other living thread has.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn this_thread() -> usize {
    let block;
    // SAFETY: by the x86-64 TLS ABI, the first word at `fs` is the thread block's own address.
    unsafe { std::arch::asm!("mov {}, fs:0", out(reg) block, options(nostack, preserves_flags, readonly, pure)) };
    block
}

#[cfg(not(target_arch = "x86_64"))]
#[inline]
pub fn this_thread() -> usize {
    // SAFETY: it has no preconditions.
    unsafe { libc::pthread_self() as usize }
}

/// False where a seccomp filter or a sandbox's kernel refuses membarrier(2).
pub(super) fn register_barrier() -> bool {
    membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok()
}

/// Acts as a full fence towards any thread that calls [`heavy_barrier`].
#[inline(always)]
pub(super) fn light_barrier() {
    std::sync::atomic::compiler_fence(SeqCst);
}

/// Fences every thread. False if a filter has since forbidden the quick way, so that it took 20 ms.
pub(super) fn heavy_barrier() -> bool {
    let is_allowed = membarrier(MembarrierCommand::PrivateExpedited).is_ok();
    if !is_allowed {
        // Timer interrupts drain a processor's stores too.
        (0..20).for_each(|_| sleep(Duration::from_millis(1)));
    }
    is_allowed
}

/// Ever more polite: the awaited thread may need our processor, which a real-time thread gives up only by sleeping.
pub(super) fn pause(tries: u64) {
    match tries {
        0..64 => std::hint::spin_loop(),
        64..72 => sched_yield(),
        _ => sleep(Duration::from_micros(20)),
    }
}

pub(super) fn futex_wait(word: &AtomicU32, expected: u32, timeout: Option<Duration>) {
    let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
    let _ = futex::wait(word, futex::Flags::PRIVATE, expected, timeout.as_ref());
}

pub(super) fn futex_wake_one(word: &AtomicU32) {
    let _ = futex::wake(word, futex::Flags::PRIVATE, 1);
}
