//! What a polling requester does while nothing comes back: when it looks at the responder's count,
//! and when it wakes the responder's thread.

use std::time::{Duration, Instant};

use nicless_host::wait::backoff::Backoff;

/// In a dialogue of WRITEs the acknowledgement comes with the reply. Looking at the count sooner
/// would let a program that spins on memory leave its poll just before the reply, which would then
/// have to wake the progress thread.
const AWAIT_REPLY: Duration = Duration::from_micros(10);

/// How long a responder that seemed to be polling may leave a small one-sided request unread.
pub(super) const NUDGE_SOON: Duration = Duration::from_micros(10);
/// The same where copying takes a while, or where only its program's poll can use the message.
pub(super) const NUDGE_LATE: Duration = Duration::from_micros(400);

#[derive(Default)]
pub(super) struct Pace {
    /// The peer has sent a request since our last.
    pub(super) spoken_to: bool,
    awaiting_reply: bool,
    backoff: Backoff,
    idle_polls: u32,
    idle_since: Option<Instant>,
    nudged: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Step {
    Wait,
    Look,
    LookAndNudge,
}

impl Pace {
    /// A block has gone out, and `alone` says whether it is a single WRITE with none before it.
    #[inline(always)]
    pub(super) fn sent(&mut self, rang: bool, alone: impl FnOnce() -> bool) {
        self.awaiting_reply = false;
        if self.spoken_to {
            (self.spoken_to, self.awaiting_reply) = (false, alone() && self.backoff.should_try());
        }
        if rang {
            self.nudged = true;
        }
    }

    #[inline(always)]
    pub(super) fn is_awaiting_reply(&self) -> bool {
        self.awaiting_reply
    }

    /// Something has come back.
    #[inline(always)]
    pub(super) fn answered(&mut self) {
        if self.awaiting_reply {
            self.backoff.succeeded();
        }
        (self.idle_polls, self.idle_since, self.nudged, self.awaiting_reply) = (0, None, false, false);
    }

    /// A poll has found no news in the rings.
    #[inline]
    pub(super) fn idle(&mut self, now: impl FnOnce() -> Instant, nudge_after: impl FnOnce() -> Duration) -> Step {
        self.idle_polls = self.idle_polls.wrapping_add(1);
        // The clock costs as much as a poll, so it is read rarely; but early, for slow pollers.
        let due = self.awaiting_reply && matches!(self.idle_polls, 1 | 4) || self.idle_polls.is_multiple_of(32);
        if due && (self.awaiting_reply || !self.nudged) {
            let now = now();
            let waited = now - *self.idle_since.get_or_insert(now);
            if self.awaiting_reply && waited > AWAIT_REPLY {
                self.awaiting_reply = false;
                self.backoff.failed();
            }
            if !self.nudged && waited > nudge_after() {
                return Step::LookAndNudge;
            }
        }
        if self.awaiting_reply { Step::Wait } else { Step::Look }
    }

    pub(super) fn nudged(&mut self) {
        self.nudged = true;
    }
}
