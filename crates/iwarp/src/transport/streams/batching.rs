//! Saving system calls: which socket to read without asking epoll, and when a post may wait for the next.

use std::time::{Duration, Instant};

use nicless_core::{Caller, Verbs};

/// While one connection has all the traffic, epoll is asked about the others in one poll of this many.
const POLLS_PER_EPOLL: u32 = 16;
/// Posts that follow each other this closely, with nothing received between, are a burst.
const BURST_GAP: Duration = Duration::from_micros(5);
/// Longer by this for each request just sent, whose completion the program takes meanwhile.
const GAP_PER_REQUEST: Duration = Duration::from_nanos(100);
const MOST_COUNTED: u64 = 256;
/// The first requests of a burst go at once: a WRITE or two and the SEND that announces them.
const PROMPT_REQUESTS: u32 = 4;
/// Later ones go together: at the next empty poll, or after this long.
const LONGEST_DELAY: Duration = Duration::from_micros(200);
/// The alarm for that is dear. After this many batches that did not need it, the thread's tick will do.
const TRUSTED: u32 = 64;

/// The connection that alone has had traffic lately. Reading it outright saves asking epoll first.
pub(super) struct DirectRead<K> {
    latest: Option<K>,
    is_alone: bool,
    polls: u32,
}

impl<K: Copy + Eq> DirectRead<K> {
    pub(super) fn new() -> Self {
        Self { latest: None, is_alone: false, polls: 0 }
    }

    #[inline]
    pub(super) fn note_input(&mut self, id: K) {
        self.is_alone = self.latest.replace(id) == Some(id);
    }

    /// The connection that this poll reads, in place of asking about all.
    #[inline]
    pub(super) fn pick(&mut self) -> Option<K> {
        self.polls = self.polls.wrapping_add(1);
        self.latest.filter(|_| self.is_alone && !self.polls.is_multiple_of(POLLS_PER_EPOLL))
    }
}

/// Doorbell batching: the later small posts of a burst share one system call.
pub(super) struct DoorbellBatch<K> {
    /// In the current burst.
    requests: u32,
    /// How many requests the latest post left to be sent.
    unsent: u32,
    last_post: Option<Instant>,
    /// The connections whose posts are in the batch.
    pub(super) waiting: Vec<K>,
    /// When they should have gone.
    due: Option<Instant>,
    /// How often in a row the program has polled before that.
    punctual: u32,
}

impl<K: Copy + Eq> DoorbellBatch<K> {
    pub(super) fn new() -> Self {
        Self { requests: 0, unsent: 0, last_post: None, waiting: Vec::new(), due: None, punctual: 0 }
    }

    /// Counts a small post, after which `unsent` requests wait, and says whether they may go on waiting.
    #[inline]
    pub(super) fn admits(&mut self, verbs: &Verbs, unsent: u64) -> bool {
        let gap = BURST_GAP + GAP_PER_REQUEST * self.unsent;
        let follows = !self.waiting.is_empty() || self.last_post.is_some_and(|last| verbs.now() - last < gap);
        let before = if follows { self.requests } else { 0 };
        self.unsent = unsent.min(MOST_COUNTED) as u32;
        self.requests = before.saturating_add(self.unsent);
        before >= PROMPT_REQUESTS
    }

    /// Lets the connection's posts wait. Returns the time for which an alarm is needed, if one is.
    #[inline]
    pub(super) fn add(&mut self, verbs: &Verbs, id: K, thread_sleeps: bool) -> Option<Instant> {
        let last = self.waiting.last().copied();
        if last != Some(id) {
            self.waiting.push(id);
        }
        let due = last.is_none().then(|| *self.due.insert(verbs.now() + LONGEST_DELAY));
        due.filter(|_| thread_sleeps || self.punctual < TRUSTED)
    }

    /// The waiting posts are about to go.
    pub(super) fn end_wait(&mut self, verbs: &Verbs, caller: Caller) {
        if caller == Caller::Poller {
            self.punctual = self.punctual.saturating_add(1);
        } else if self.due.is_some_and(|due| due <= verbs.now()) {
            self.punctual = 0;
        }
    }

    /// The program has its thread back: the time that sending took is no gap.
    #[inline]
    pub(super) fn resume(&mut self, verbs: &Verbs) {
        self.last_post = (self.requests > 0).then(|| verbs.now());
    }

    #[inline]
    pub(super) fn end_burst(&mut self) {
        (self.requests, self.last_post) = (0, None);
    }
}
