//! What the progress thread sleeps on: a set of descriptors and one alarm.
#![allow(unsafe_code)]

mod alarm;
mod system;

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use self::alarm::Alarm;
use self::system::Timer;
use crate::process::fork::PrivateFd;

/// What a descriptor is watched for.
pub type Interest = EventFlags;

/// One party's view: it says what to wait for, under tokens and with an alarm of its own.
#[derive(Debug)]
#[repr(align(128))]
pub struct Reactor {
    epoll: Arc<PrivateFd>,
    /// The top bits of its tokens.
    tag: u64,
    alarm: Alarm,
}

impl Reactor {
    /// The token that [`Self::wait`] reports for any view's alarm.
    pub const ALARM: u64 = u64::MAX;
    /// A port's tokens have at most this many bits.
    const TOKEN_BITS: u32 = 48;

    pub fn new() -> io::Result<Self> {
        let epoll = Arc::new(PrivateFd::open(|| epoll::create(CreateFlags::CLOEXEC))?);
        let reactor = Self { epoll, tag: 0, alarm: Alarm::new(Timer::new()?) };
        reactor.add(&reactor.alarm.timer().fd, Self::ALARM, Interest::IN)?;
        Ok(reactor)
    }

    /// A further view, for one instance of a transport.
    pub fn for_port(&self, port: u8) -> Self {
        let tag = (u64::from(port) + 1) << Self::TOKEN_BITS;
        Self { epoll: Arc::clone(&self.epoll), tag, alarm: self.alarm.another() }
    }

    /// The port whose view added a descriptor, if any did, and the token that it gave.
    pub fn port_of(token: u64) -> Option<(u8, u64)> {
        let port = u8::try_from((token >> Self::TOKEN_BITS).checked_sub(1)?).ok()?;
        Some((port, token & ((1 << Self::TOKEN_BITS) - 1)))
    }

    pub fn add(&self, fd: impl AsFd, token: u64, interest: Interest) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, fd, EventData::new_u64(self.tag | token), interest)?)
    }

    pub fn modify(&self, fd: impl AsFd, token: u64, interest: Interest) -> io::Result<()> {
        Ok(epoll::modify(&self.epoll, fd, EventData::new_u64(self.tag | token), interest)?)
    }

    /// Closing is not enough while a child between `vfork` and `exec` holds the descriptor too.
    pub fn remove(&self, fd: impl AsFd) {
        let _ = epoll::delete(&self.epoll, fd);
    }

    /// The lowest descriptor number that is free, which is about how many are in use.
    pub fn lowest_free_descriptor(&self) -> io::Result<i32> {
        let copy = PrivateFd::open(|| rustix::io::fcntl_dupfd_cloexec(&self.epoll, 0))?;
        Ok(copy.as_fd().as_raw_fd())
    }

    /// Wakes the thread at `deadline` or before. Free unless it moves this view's alarm forward.
    /// An alarm that has rung is forgotten, so ask again for what is still to come.
    pub fn wake_by(&self, deadline: Instant) {
        self.alarm.ring_by(self.alarm.timer().nanoseconds_to(deadline));
    }

    /// Wakes the thread now, which then sees all that the caller has stored, whatever lock it holds.
    pub fn wake(&self) {
        self.alarm.ring_now();
    }

    /// Stops the timer after [`Self::wait`] has reported it. Each view must then be asked [`Self::has_rung`].
    pub fn silence_alarm(&self) {
        self.alarm.silence();
    }

    /// Forgets this view's alarm if it is due, and otherwise sets the timer for it again.
    pub fn has_rung(&self, now: Instant) -> bool {
        self.alarm.has_rung(self.alarm.timer().nanoseconds_to(now))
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
