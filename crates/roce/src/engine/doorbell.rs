//! Whether doorbell batching is safe with this program.
//!
//! A post that waits leaves with the next poll. If the program does not come back, it waits for the progress
//! thread's tick. So posts wait only for a program that has shown, while they did not, that it comes back.

use std::time::{Duration, Instant};

/// A poll this soon after the last post is in time.
const PROMPT: Duration = Duration::from_micros(200);
/// Posts may wait after this many such polls in a row.
const TRUSTED: u32 = 8;

#[derive(Default)]
pub(super) struct Doorbell {
    /// When the last post was made, if it waits or could have.
    last_post: Option<Instant>,
    prompt_polls: u32,
}

impl Doorbell {
    /// Notes a post, and returns whether it waits.
    #[inline]
    pub(super) fn defers(&mut self, could_wait: bool, now: Instant) -> bool {
        self.last_post = could_wait.then_some(now);
        could_wait && self.prompt_polls >= TRUSTED
    }

    /// Notes a call that sends the posts that wait.
    #[inline]
    pub(super) fn polled(&mut self, now: Instant) {
        if let Some(post) = self.last_post.take() {
            self.prompt_polls = if now - post < PROMPT { self.prompt_polls.saturating_add(1) } else { 0 };
        }
    }
}
