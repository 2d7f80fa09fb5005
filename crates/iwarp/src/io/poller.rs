//! A worker's connections in one epoll set of their own. A poller asks it about all of them in one
//! call, and one call puts them all in the progress thread's way, or takes them out.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nicless_host::process::fork::PrivateFd;
use nicless_host::wait::interrupt_mask::InterruptMask;
use nicless_host::wait::reactor::{Interest, Reactor, visit_ready};
use rustix::event::PollFlags;
use rustix::event::epoll::{self, CreateFlags, EventData};

use super::socket::{TcpSocket, descriptor_limit};
use crate::transport::{Activity, Poller};

pub struct Epoll {
    set: Option<PrivateFd>,
    interrupts: InterruptMask,
}

fn create_set() -> rustix::io::Result<PrivateFd> {
    PrivateFd::open(|| epoll::create(CreateFlags::CLOEXEC))
}

impl Epoll {
    pub(super) fn new(reactor: Arc<Reactor>) -> Self {
        Self { set: None, interrupts: InterruptMask::new(reactor) }
    }

    /// Opens the set, if this is the first need of it.
    fn set(&mut self) -> io::Result<&PrivateFd> {
        let set = self.set.take().map_or_else(create_set, Ok)?;
        self.interrupts.apply(&set);
        Ok(self.set.insert(set))
    }
}

impl Poller for Epoll {
    type Socket = TcpSocket;

    fn open(&mut self) -> io::Result<()> {
        self.set().map(drop)
    }

    /// A new descriptor has the lowest free number, which shows how many are in use.
    fn open_spare(&mut self) -> bool {
        let is_spare = |set: &PrivateFd| (set.as_fd().as_raw_fd() as u64) < descriptor_limit() / 4;
        self.set = self.set.take().or_else(|| create_set().ok().filter(is_spare));
        self.set.is_some()
    }

    fn add(&mut self, socket: &TcpSocket, token: u32) -> io::Result<()> {
        Ok(epoll::add(self.set()?, socket, EventData::new_u64(token.into()), Interest::IN)?)
    }

    fn await_room(&mut self, socket: &TcpSocket, token: u32, wanted: bool) {
        let interest = if wanted { Interest::IN | Interest::OUT } else { Interest::IN };
        self.set.iter().for_each(|set| _ = epoll::modify(set, socket, EventData::new_u64(token.into()), interest));
    }

    /// Closing is not enough while a child between `vfork` and `exec` holds the socket too.
    fn remove(&mut self, socket: &TcpSocket) {
        self.set.iter().for_each(|set| _ = epoll::delete(set, socket));
    }

    #[inline]
    fn find_ready(&mut self, mut visit: impl FnMut(u32, bool)) {
        let Some(set) = &self.set else { return };
        let _ = visit_ready(set, Some(Duration::ZERO), |token, events| visit(token as u32, events != Interest::OUT));
    }

    #[inline]
    fn wake_by(&self, due: Instant) {
        self.interrupts.reactor().wake_by(due);
    }

    #[inline]
    fn note(&mut self, activity: Activity) {
        match activity {
            Activity::Polled => self.interrupts.polled(),
            Activity::PollerMayLeave => self.interrupts.poller_may_leave(),
            // The next poll takes the set out of the thread's way. A thread that is only busy would put it back at once.
            Activity::ThreadSleeps(false) => return self.interrupts.set_thread_sleeps(false),
            Activity::ThreadSleeps(true) => self.interrupts.set_thread_sleeps(true),
            Activity::PortActive(active) => self.interrupts.set_masked(!active),
        }
        if let Some(set) = &self.set {
            self.interrupts.apply(set);
        }
    }

    fn await_closes<'a>(&self, sockets: impl Iterator<Item = &'a TcpSocket>, limit: Duration) {
        let until = Instant::now() + limit;
        sockets
            .for_each(|socket| _ = socket.becomes(PollFlags::RDHUP, until.saturating_duration_since(Instant::now())));
    }
}
