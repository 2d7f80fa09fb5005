//! When a polling requester wakes the thread of a responder that seemed to be polling too, but is silent.

use std::time::{Duration, Instant};

use nicless_host::wait::spin::{SPIN, WAKE_UP};

use super::flight::Sent;
use crate::wire::records::Request;

/// The clock costs as much as a poll.
const POLLS_BETWEEN_LOOKS: u32 = 32;
/// A responder that is at work copies at least this fast.
const BYTES_PER_NANOSECOND: u32 = 4;

#[derive(Default)]
pub(super) struct Pace {
    idle_polls: u32,
    idle_since: Option<Instant>,
    pub(super) has_rung: bool,
}

impl Pace {
    /// Something has come back.
    #[inline(always)]
    pub(super) fn answered(&mut self) {
        *self = Self::default();
    }

    /// A poll has found no news in the rings. Returns whether it is time to ask [`Self::should_ring`].
    #[inline(always)]
    pub(super) fn idle(&mut self) -> bool {
        self.idle_polls = self.idle_polls.wrapping_add(1);
        self.idle_polls.is_multiple_of(POLLS_BETWEEN_LOOKS) && !self.has_rung
    }

    /// Whether the `oldest` request in flight is overdue.
    pub(super) fn should_ring(&mut self, now: Instant, oldest: &Sent) -> bool {
        // Only its program's poll can use a message, so the thread would gain less.
        let margin = if matches!(oldest.kind, Request::SEND | Request::DATAGRAM) { SPIN } else { WAKE_UP };
        let copying = Duration::from_nanos((oldest.length / BYTES_PER_NANOSECOND).into());
        self.has_rung = now - *self.idle_since.get_or_insert(now) > margin + copying;
        self.has_rung
    }
}
