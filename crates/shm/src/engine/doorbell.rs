//! The flag by which one end of a link asks for its doorbell to be rung.
//!
//! An end that is about to sleep sets its flag, fences, and looks at the rings once more. An end that has
//! published something fences, and rings if it sees the flag. So one of the two sees the other.

use super::atomic::{AtomicU64, Ordering, fence};

/// Returns whether that was a change. Storing the same value again would still take the line from the peer's cache.
pub(crate) fn set_asleep(flag: &AtomicU64, asleep: bool) -> bool {
    let differs = flag.load(Ordering::Relaxed) != u64::from(asleep);
    if differs {
        flag.store(asleep.into(), Ordering::Relaxed);
    }
    differs
}

/// Comes once, after all of a port's flags have been set.
pub(crate) fn before_last_look() {
    fence(Ordering::SeqCst);
}

/// After publishing something: whether the peer must be rung. It asks for one ring, so its flag is cleared.
#[inline(always)]
pub(crate) fn is_wanted(flag: &AtomicU64) -> bool {
    fence(Ordering::SeqCst);
    is_wanted_unfenced(flag)
}

/// The same, but may miss a peer that falls asleep at this very moment.
#[inline(always)]
pub(crate) fn is_wanted_unfenced(flag: &AtomicU64) -> bool {
    flag.load(Ordering::Relaxed) != 0 && flag.swap(0, Ordering::Relaxed) != 0
}
