//! Deciding whether an ACK waits for the program's reply.
//!
//! An ACK on its own doubles the cost of a ping-pong; as the last packet of the reply's block it is
//! nearly free. But the peer waits for it, so it is held only for a program that keeps replying.

use std::time::{Duration, Instant};

use nicless_core::Caller;

/// A post this soon after a message counts as the reply to it.
const PROMPT: Duration = Duration::from_micros(100);
/// Prompt replies in a row that earn trust. Each ACK that is held in vain doubles it.
const STREAK: u32 = 8;
const MOST_DOUBLINGS: u32 = 8;

#[derive(Default)]
pub(super) struct Habit {
    /// When the message arrived that has not been replied to.
    arrived: Option<Instant>,
    streak: u32,
    doublings: u32,
    holding: bool,
}

impl Habit {
    #[inline]
    pub(super) fn message_arrived(&mut self, now: Instant) {
        if self.arrived.replace(now).is_some() {
            self.streak = 0;
        }
    }

    #[inline]
    pub(super) fn posted(&mut self, now: Instant) {
        if let Some(arrived) = self.arrived.take() {
            self.streak = if now <= arrived + PROMPT { self.streak.saturating_add(1) } else { 0 };
        }
        self.holding = false;
    }

    /// Whether the ACK that is owed waits. Without a `caller` it may not.
    #[inline]
    pub(super) fn holds_ack(&mut self, caller: Option<Caller>, now: Instant) -> bool {
        let is_late = self.arrived.is_none_or(|arrived| now > arrived + PROMPT);
        let came_back = caller == Some(Caller::Poller) && self.holding;
        if self.holding && is_late && caller == Some(Caller::Thread) {
            self.doublings = (self.doublings + 1).min(MOST_DOUBLINGS);
        }
        self.holding = caller.is_some() && !is_late && !came_back && self.streak >= STREAK << self.doublings;
        self.holding
    }
}
