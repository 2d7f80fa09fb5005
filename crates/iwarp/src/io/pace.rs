//! Saving system calls: which socket to read unasked, and when a post may wait for the next.

use std::time::{Duration, Instant};

use super::connections::ConnectionId;

/// While one connection has all the traffic, the others are asked after in one poll of this many.
const POLLS_PER_SURVEY: u32 = 16;
/// Posts that follow each other this closely, with nothing received between, are a burst.
const BURST_GAP: Duration = Duration::from_micros(5);
/// The first posts of a burst go at once: a WRITE or two and the SEND that announces them.
const PROMPT_POSTS: u32 = 4;
/// Later ones go together: at the next empty poll, or after this long.
pub(super) const LONGEST_DELAY: Duration = Duration::from_micros(200);

/// The connection that alone has had traffic lately. Reading it outright saves asking epoll first.
#[derive(Default)]
pub(super) struct Favourite {
    latest: Option<ConnectionId>,
    is_alone: bool,
    polls: u32,
}

impl Favourite {
    #[inline]
    pub(super) fn heard_from(&mut self, id: ConnectionId) {
        self.is_alone = self.latest.replace(id) == Some(id);
    }

    /// Whom this poll reads, in place of a survey of all.
    #[inline]
    pub(super) fn pick(&mut self) -> Option<ConnectionId> {
        self.polls = self.polls.wrapping_add(1);
        self.latest.filter(|_| self.is_alone && !self.polls.is_multiple_of(POLLS_PER_SURVEY))
    }
}

#[derive(Default)]
pub(super) struct Burst {
    posts: u32,
    last_post: Option<Instant>,
    /// Connections whose posts wait to go in one system call.
    pub(super) delayed: Vec<ConnectionId>,
}

impl Burst {
    /// Counts a small post, and says whether it may wait.
    #[inline]
    pub(super) fn continues(&mut self) -> bool {
        let follows = || self.last_post.is_some_and(|last| last.elapsed() < BURST_GAP);
        self.posts =
            if self.posts == 0 || !self.delayed.is_empty() || follows() { self.posts.saturating_add(1) } else { 1 };
        self.posts > PROMPT_POSTS
    }

    /// The program has its thread back: the time that sending took is no gap.
    #[inline]
    pub(super) fn resume(&mut self) {
        self.last_post = (self.posts > 0).then(Instant::now);
    }

    #[inline]
    pub(super) fn end(&mut self) {
        self.posts = 0;
    }
}
