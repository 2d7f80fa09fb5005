//! What the progress thread sleeps on: a set of descriptors and one alarm.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use crate::process::fork::PrivateFd;

/// What a descriptor is watched for.
pub type Interest = EventFlags;

/// What the views of one device share.
#[derive(Debug)]
struct Shared {
    epoll: PrivateFd,
    timer: PrivateFd,
    origin: Instant,
    /// Nanoseconds from `origin` to when the timer expires: the earliest of the views' alarms.
    expiry: Mutex<u64>,
}

/// One party's view: it says what to wait for, under tokens and with an alarm of its own.
#[derive(Debug)]
#[repr(align(128))]
pub struct Reactor {
    shared: Arc<Shared>,
    /// The top bits of its tokens.
    tag: u64,
    /// Nanoseconds from `origin`.
    alarm: AtomicU64,
}

impl Reactor {
    /// The token that [`Self::wait`] reports for any view's alarm.
    pub const ALARM: u64 = u64::MAX;
    const UNSET: u64 = u64::MAX;
    /// A port's tokens have at most this many bits.
    const TOKEN_BITS: u32 = 48;

    pub fn new() -> io::Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let shared = Arc::new(Shared {
            epoll: PrivateFd::open(|| epoll::create(CreateFlags::CLOEXEC))?,
            timer: PrivateFd::open(|| time::timerfd_create(TimerfdClockId::Monotonic, flags))?,
            origin: Instant::now(),
            expiry: Mutex::new(Self::UNSET),
        });
        let reactor = Self { shared, tag: 0, alarm: AtomicU64::new(Self::UNSET) };
        reactor.add(&reactor.shared.timer, Self::ALARM, Interest::IN)?;
        Ok(reactor)
    }

    /// A further view, for one instance of a transport.
    pub fn for_port(&self, port: u8) -> Self {
        let tag = (u64::from(port) + 1) << Self::TOKEN_BITS;
        Self { shared: Arc::clone(&self.shared), tag, alarm: AtomicU64::new(Self::UNSET) }
    }

    /// The port whose view added a descriptor, if any did, and the token that it gave.
    pub fn port_of(token: u64) -> Option<(u8, u64)> {
        let port = u8::try_from((token >> Self::TOKEN_BITS).checked_sub(1)?).ok()?;
        Some((port, token & ((1 << Self::TOKEN_BITS) - 1)))
    }

    pub fn add(&self, fd: impl AsFd, token: u64, interest: Interest) -> io::Result<()> {
        Ok(epoll::add(&self.shared.epoll, fd, EventData::new_u64(self.tag | token), interest)?)
    }

    pub fn modify(&self, fd: impl AsFd, token: u64, interest: Interest) -> io::Result<()> {
        Ok(epoll::modify(&self.shared.epoll, fd, EventData::new_u64(self.tag | token), interest)?)
    }

    /// Closing is not enough while a child between `vfork` and `exec` holds the descriptor too.
    pub fn remove(&self, fd: impl AsFd) {
        let _ = epoll::delete(&self.shared.epoll, fd);
    }

    /// The lowest descriptor number that is free, which is about how many are in use.
    pub fn lowest_free_descriptor(&self) -> io::Result<i32> {
        let copy = PrivateFd::open(|| rustix::io::fcntl_dupfd_cloexec(&self.shared.epoll, 0))?;
        Ok(copy.as_fd().as_raw_fd())
    }

    /// Wakes the thread at `deadline` or before. Free unless it moves this view's alarm forward.
    /// An alarm that has rung is forgotten, so ask again for what is still to come.
    pub fn wake_by(&self, deadline: Instant) {
        let due = self.shared.nanoseconds_to(deadline);
        if due < self.alarm.load(Ordering::Relaxed) {
            self.alarm.fetch_min(due, Ordering::Relaxed);
            self.shared.expire_by(due);
        }
    }

    /// Wakes the thread now, which then sees all that the caller has stored, whatever lock it holds.
    pub fn wake(&self) {
        self.alarm.swap(0, Ordering::Release);
        self.shared.expire_by(0);
    }

    /// Stops the timer after [`Self::wait`] has reported it. Each view must then be asked [`Self::has_rung`].
    pub fn silence_alarm(&self) {
        let mut expiry = self.shared.expiry.lock().unwrap_or_else(PoisonError::into_inner);
        let _ = rustix::io::read(&self.shared.timer, &mut [0; 8]);
        *expiry = Self::UNSET;
    }

    /// Forgets this view's alarm if it is due, and otherwise sets the timer for it again.
    pub fn has_rung(&self, now: Instant) -> bool {
        let due = self.alarm.load(Ordering::Relaxed);
        let has_rung = due <= self.shared.nanoseconds_to(now);
        if has_rung {
            self.alarm.swap(Self::UNSET, Ordering::Acquire);
        } else if due != Self::UNSET {
            self.shared.expire_by(due);
        }
        has_rung
    }

    /// Sleeps until something is ready or `timeout` has passed, and lists the ready tokens.
    pub fn wait(&self, timeout: Option<Duration>, ready: &mut Vec<u64>) -> io::Result<()> {
        ready.clear();
        visit_ready(&self.shared.epoll, timeout, |token, _| ready.push(token))
    }
}

impl Shared {
    fn nanoseconds_to(&self, time: Instant) -> u64 {
        u64::try_from(time.saturating_duration_since(self.origin).as_nanos()).unwrap_or(Reactor::UNSET)
    }

    #[inline(never)]
    fn expire_by(&self, due: u64) {
        let mut expiry = self.expiry.lock().unwrap_or_else(PoisonError::into_inner);
        if due < *expiry {
            *expiry = due;
            // Zero would disarm the timer.
            let delay = Duration::from_nanos(due.saturating_sub(self.nanoseconds_to(Instant::now())).max(1));
            let once = Itimerspec { it_interval: timespec(Duration::ZERO), it_value: timespec(delay) };
            let _ = time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once);
        }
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
