//! The clock that stamps completions.

use rustix::time::{ClockId, clock_gettime};

/// One of the system's clocks, in nanoseconds.
pub fn read(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    time.tv_sec.unsigned_abs() * 1_000_000_000 + time.tv_nsec.unsigned_abs()
}

#[inline(never)]
pub fn now() -> u64 {
    read(ClockId::Monotonic)
}
