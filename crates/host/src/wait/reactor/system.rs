//! What the alarms need from the processor and the kernel. Their loom model replaces this file alone.

use std::io;
pub(super) use std::sync::Mutex;
pub(super) use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use crate::process::fork::PrivateFd;

/// A descriptor that becomes readable at a given time. Times are in nanoseconds from its making.
#[derive(Debug)]
pub(super) struct Timer {
    pub(super) fd: PrivateFd,
    origin: Instant,
}

impl Timer {
    pub(super) fn new() -> io::Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let fd = PrivateFd::open(|| time::timerfd_create(TimerfdClockId::Monotonic, flags))?;
        Ok(Self { fd, origin: Instant::now() })
    }

    pub(super) fn nanoseconds_to(&self, time: Instant) -> u64 {
        u64::try_from(time.saturating_duration_since(self.origin).as_nanos()).unwrap_or(u64::MAX)
    }

    pub(super) fn set(&self, due: u64) {
        // Zero would disarm it.
        let delay = Duration::from_nanos(due.saturating_sub(self.nanoseconds_to(Instant::now())).max(1));
        let it_value = Timespec { tv_sec: delay.as_secs().cast_signed(), tv_nsec: delay.subsec_nanos().into() };
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        let _ = time::timerfd_settime(&self.fd, TimerfdTimerFlags::empty(), &once);
    }

    /// Makes it unreadable again, if it has expired.
    pub(super) fn drain(&self) {
        let _ = rustix::io::read(&self.fd, &mut [0; 8]);
    }
}
