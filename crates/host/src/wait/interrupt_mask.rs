//! Interrupt masking: deciding when a network transport's traffic wakes the progress thread.
//!
//! A thread that is woken for each packet while the program polls doubles the latency. One that is
//! not woken once the program has stopped polling leaves packets unread until its next tick.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;

use crate::wait::reactor::{Interest, Reactor};

/// The token of the descriptor that shows the traffic.
pub const PACKETS: u64 = 1 << 33;
/// After this many polls the thread is asked to see for itself that it is not needed. Packets do
/// not tell it: the poller takes them, and it goes back to sleep within the kernel.
const POLLS_BEFORE_TELLING: u32 = 64;

pub struct InterruptMask {
    reactor: Arc<Reactor>,
    /// The thread may sleep until it is woken. Otherwise it is working, or looks in every tick.
    thread_sleeps: bool,
    poller_left: bool,
    polls: u32,
    armed: bool,
    masked: bool,
}

impl InterruptMask {
    pub fn new(reactor: Arc<Reactor>) -> Self {
        Self { reactor, thread_sleeps: true, poller_left: false, polls: 0, armed: false, masked: false }
    }

    pub fn reactor(&self) -> &Arc<Reactor> {
        &self.reactor
    }

    pub fn set_thread_sleeps(&mut self, sleeps: bool) {
        (self.thread_sleeps, self.polls) = (sleeps, 0);
    }

    /// While nobody reads the traffic, it must not wake anybody.
    pub fn set_masked(&mut self, masked: bool) {
        self.masked = masked;
    }

    #[inline]
    pub fn poller_may_leave(&mut self) {
        self.poller_left = true;
    }

    #[inline]
    pub fn polled(&mut self) {
        self.poller_left = false;
        self.polls = self.polls.saturating_add(1);
        if self.polls == POLLS_BEFORE_TELLING {
            self.wake_by(Instant::now());
        }
    }

    /// Makes sure that somebody calls the transport at `deadline`, or a tick later.
    #[inline]
    pub fn wake_by(&self, deadline: Instant) {
        if self.thread_sleeps {
            self.reactor.wake_by(deadline);
        }
    }

    /// Puts the socket in the thread's set or takes it out, as is now due.
    #[inline]
    pub fn apply(&mut self, socket: impl AsFd) {
        match (self.armed, (self.thread_sleeps || self.poller_left) && !self.masked) {
            (false, true) => self.armed = self.reactor.add(socket, PACKETS, Interest::IN).is_ok(),
            (true, false) => {
                self.reactor.remove(socket);
                self.armed = false;
            }
            _ => {}
        }
    }
}
