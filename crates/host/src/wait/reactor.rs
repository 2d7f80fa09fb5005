//! What the progress thread sleeps on: a set of descriptors and one alarm.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use crate::process::fork::PrivateFd;

/// What a descriptor is watched for.
pub type Interest = EventFlags;

/// Shared by a transport, which says what to wait for, and the thread that waits.
#[derive(Debug)]
pub struct Reactor {
    epoll: PrivateFd,
    timer: PrivateFd,
    origin: Instant,
    /// Nanoseconds from `origin` to the alarm. The adapter's lock orders all changes.
    alarm: AtomicU64,
}

impl Reactor {
    /// The token that [`Self::wait`] reports for the alarm.
    pub const ALARM: u64 = u64::MAX;
    const UNSET: u64 = u64::MAX;

    pub fn new() -> io::Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let reactor = Self {
            epoll: PrivateFd::open(|| epoll::create(CreateFlags::CLOEXEC))?,
            timer: PrivateFd::open(|| time::timerfd_create(TimerfdClockId::Monotonic, flags))?,
            origin: Instant::now(),
            alarm: AtomicU64::new(Self::UNSET),
        };
        reactor.add(&reactor.timer, Self::ALARM, Interest::IN)?;
        Ok(reactor)
    }

    pub fn add(&self, fd: impl AsFd, token: u64, interest: Interest) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, fd, EventData::new_u64(token), interest)?)
    }

    pub fn modify(&self, fd: impl AsFd, token: u64, interest: Interest) -> io::Result<()> {
        Ok(epoll::modify(&self.epoll, fd, EventData::new_u64(token), interest)?)
    }

    /// Closing is not enough while a child between `vfork` and `exec` holds the descriptor too.
    pub fn remove(&self, fd: impl AsFd) {
        let _ = epoll::delete(&self.epoll, fd);
    }

    /// Wakes the thread at `deadline` or before. Free unless it moves the alarm forward.
    /// An alarm that has rung is forgotten, so ask again for what is still to come.
    pub fn wake_by(&self, deadline: Instant) {
        let due = u64::try_from(deadline.saturating_duration_since(self.origin).as_nanos()).unwrap_or(Self::UNSET);
        if due < self.alarm.load(Ordering::Relaxed) {
            self.alarm.store(due, Ordering::Relaxed);
            // Zero would disarm the timer.
            let delay = deadline.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1));
            let once = Itimerspec { it_interval: timespec(Duration::ZERO), it_value: timespec(delay) };
            let _ = time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once);
        }
    }

    /// Forgets an alarm that [`Self::wait`] has reported.
    pub fn silence_alarm(&self) {
        let _ = rustix::io::read(&self.timer, &mut [0; 8]);
        self.alarm.store(Self::UNSET, Ordering::Relaxed);
    }

    /// Sleeps until something is ready or `timeout` has passed, and lists the ready tokens.
    pub fn wait(&self, timeout: Option<Duration>, ready: &mut Vec<u64>) -> io::Result<()> {
        ready.clear();
        visit_ready(&self.epoll, timeout, |token, _| ready.push(token))
    }
}

/// Waits on any epoll set, and visits up to 32 of its ready tokens. A signal ends the wait early.
#[inline]
pub fn visit_ready(
    epoll: impl AsFd,
    timeout: Option<Duration>,
    mut visit: impl FnMut(u64, Interest),
) -> io::Result<()> {
    let mut events = [libc::epoll_event { events: 0, u64: 0 }; 32];
    let milliseconds = timeout.map_or(-1, |timeout| timeout.as_millis().min(i32::MAX as u128) as libc::c_long);
    let epoll = libc::c_long::from(epoll.as_fd().as_raw_fd());
    // SAFETY: the kernel fills at most `events.len()` events, and no signal mask is given.
    // rustix leaves the mask's size unset, which valgrind reports.
    let count = unsafe {
        libc::syscall(libc::SYS_epoll_pwait, epoll, events.as_mut_ptr(), events.len(), milliseconds, 0usize, 8usize)
    };
    match usize::try_from(count).map_err(|_| io::Error::last_os_error()) {
        Ok(count) => {
            events[..count].iter().for_each(|event| visit(event.u64, Interest::from_bits_retain(event.events)))
        }
        Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
        Err(error) => return Err(error),
    }
    Ok(())
}

fn timespec(span: Duration) -> Timespec {
    Timespec { tv_sec: span.as_secs().cast_signed(), tv_nsec: span.subsec_nanos().into() }
}
