//! When a responder repeats its NAK for a missing packet.
//!
//! The specification has one NAK for each gap (9.7.5.2), as a fabric seldom loses the packet again.
//! A socket that a card overruns does, and the card would then wait for its whole ACK timeout.

use std::time::{Duration, Instant};

use nicless_core::Psn;

/// Each NAK costs a card one of its at most 7 retries.
const MOST_NAKS: u32 = 6;
/// How long after a NAK we wait for the packet if the socket has been overrun. It doubles each time.
const SHORTEST_WAIT: Duration = Duration::from_millis(2);

/// A NAK has named the expected PSN, which has yet to arrive.
pub(super) struct Gap {
    /// The latest packet that could not be taken.
    latest: Psn,
    naks: u32,
    named: Instant,
    /// All that is sent again may be lost too, and then nothing shows that it was.
    was_overrun: bool,
}

impl Gap {
    pub(super) fn new(now: Instant, latest: Psn, was_overrun: bool) -> Self {
        Self { latest, naks: 1, named: now, was_overrun }
    }

    /// Takes a packet from beyond the gap, and returns whether to repeat the NAK. A PSN that does not
    /// rise shows that the requester has gone back, and that the missing packet was lost once more.
    pub(super) fn hear(&mut self, now: Instant, psn: Psn, is_overrun: bool) -> bool {
        let has_gone_back = psn.ahead_of(std::mem::replace(&mut self.latest, psn)) <= 0;
        self.was_overrun |= is_overrun;
        has_gone_back && self.repeat(now)
    }

    /// When to call [`Self::repeat`] although nothing has come.
    #[inline]
    pub(super) fn deadline(&self) -> Option<Instant> {
        (self.was_overrun && self.naks < MOST_NAKS).then(|| self.named + SHORTEST_WAIT * (1 << (self.naks - 1)))
    }

    /// Returns whether another NAK may be sent, and counts it.
    pub(super) fn repeat(&mut self, now: Instant) -> bool {
        let is_allowed = self.naks < MOST_NAKS;
        if is_allowed {
            (self.naks, self.named) = (self.naks + 1, now);
        }
        is_allowed
    }
}
