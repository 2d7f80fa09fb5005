//! Noticing that no receiver will come, because the ticket went into a pipe whose reader has ended.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::FileType;
use rustix::io::Errno;

/// A reader such as `head -1` ends at once, and may have handed the ticket on.
const WAIT_FOR_A_RECEIVER: Duration = Duration::from_secs(10);
const FIRST_PROBE: Duration = Duration::from_secs(1);
const LONGEST_PROBE_INTERVAL: Duration = Duration::from_secs(30);

/// The pipe or socket into which the ticket was written.
pub struct TicketPipe {
    pipe: OwnedFd,
    /// Since when no receiver is connected.
    idle_since: Instant,
    /// How long after `idle_since` the next probe is due.
    next_probe: Duration,
    probes: u64,
    /// Once the reader has gone: when that was, and how long a receiver is waited for.
    closed: Option<(Instant, Duration)>,
}

impl TicketPipe {
    /// `None` for a file or a terminal, from which the ticket can be taken at any time.
    pub fn new(output: OwnedFd) -> Option<Self> {
        let kind = FileType::from_raw_mode(rustix::fs::fstat(&output).ok()?.st_mode);
        let pipe = Self { pipe: output, idle_since: Instant::now(), next_probe: FIRST_PROBE, probes: 0, closed: None };
        matches!(kind, FileType::Fifo | FileType::Socket).then_some(pipe)
    }

    /// Says whether to give up. Call it several times a second, and whenever a connection comes or goes.
    pub(super) fn is_hopeless(&mut self, has_receiver: bool, has_had_receiver: bool) -> bool {
        let now = Instant::now();
        if has_receiver {
            (self.idle_since, self.next_probe) = (now, FIRST_PROBE);
        }
        if self.closed.is_none() && self.has_lost_its_reader(now) {
            // A reader that stayed until a receiver came was that receiver, or its `ssh`.
            let is_unread = rustix::io::ioctl_fionread(&self.pipe).is_ok_and(|unread| unread > self.probes);
            self.closed = Some((now, if has_had_receiver || is_unread { Duration::ZERO } else { WAIT_FOR_A_RECEIVER }));
        }
        !has_receiver && self.closed.is_some_and(|(since, wait)| now >= since.max(self.idle_since) + wait)
    }

    /// A relay such as `cat` or `tee` learns that its own reader has gone only when it next writes.
    /// So it is given a space now and then, which does not count in a ticket.
    fn has_lost_its_reader(&mut self, now: Instant) -> bool {
        let mut watched = [PollFd::new(&self.pipe, PollFlags::OUT)];
        let _ = poll(&mut watched, Some(&Timespec::default()));
        let events = watched[0].revents();
        if events == PollFlags::OUT && now >= self.idle_since + self.next_probe {
            let idle = now - self.idle_since;
            self.next_probe = idle + idle.min(LONGEST_PROBE_INTERVAL);
            self.probes += 1;
            return rustix::io::write(&self.pipe, b" ") == Err(Errno::PIPE);
        }
        events.intersects(PollFlags::ERR | PollFlags::HUP)
    }
}
