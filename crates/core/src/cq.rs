//! Completion queues.

use std::collections::TryReserveError;
use std::sync::Arc;

use nicless_host::code::Code;
use nicless_host::explain;

use crate::clock;
use crate::completion::{Completion, Status};
use crate::events::{CompletionChannel, Delivered, EventKind, Reporter, Tickets};
use crate::fifo::Fifo;
use crate::qp::{Qp, QpId};
use crate::receive_queue::Srq;
use crate::table::{Id, Table};
use crate::verbs::ContextId;

pub type CqId = Id<Cq>;

#[derive(Clone, Debug, Default)]
pub struct CqOptions {
    pub capacity: u32,
    pub channel: Option<Arc<CompletionChannel>>,
    pub timestamps: bool,
    /// Comes back with each of this queue's events.
    pub cookie: u64,
}

/// Which completion fires the next notification; each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Notify {
    /// A solicited receive, or an error.
    Solicited,
    Any,
}

/// The queue slots that polling a completion frees. As on a card, nothing else frees them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Frees {
    /// This many of the send queue's: the request's own, and the unsignalled ones' before it.
    Sends(u32),
    Receive,
    /// One of the shared receive queue with this index, which outlives its completions.
    Shared {
        srq: u32,
    },
}

#[derive(Clone, Copy)]
pub(crate) struct Entry {
    pub(crate) completion: Completion,
    /// An XRC target may be gone, since its completions belong to the shared receive queue.
    pub(crate) qp: QpId,
    pub(crate) frees: Frees,
}

impl Frees {
    /// Frees the slots of `times` such completions.
    #[inline(always)]
    pub(crate) fn free(self, times: u32, qp: QpId, qps: &mut Table<Qp>, srqs: &mut Table<Srq>) {
        match self {
            Self::Sends(count) => qps[qp].sends.free_slots(times * count),
            Self::Receive => qps[qp].receives.free_slots(times),
            Self::Shared { srq } => srqs.id_at(srq).into_iter().for_each(|srq| srqs[srq].queue.free_slots(times)),
        }
    }
}

pub struct Cq {
    pub(crate) context: ContextId,
    pub(crate) entries: Fifo<Entry>,
    pub(crate) capacity: u32,
    /// Send and receive queues that complete here.
    pub(crate) users: u32,
    pub(crate) overrun: bool,
    timestamps: bool,
    armed: Option<Notify>,
    /// When a poll last found it empty, and how many completions the device had handed over by then.
    found_empty: Option<(u64, u64)>,
    channel: Option<Arc<CompletionChannel>>,
    notifications: Tickets,
    reporter: Reporter,
}

impl Cq {
    pub(crate) fn new(context: ContextId, options: CqOptions, reporter: Reporter) -> Result<Self, TryReserveError> {
        let entries = Fifo::new(options.capacity as usize)?;
        Ok(Self {
            context,
            entries,
            capacity: options.capacity,
            users: 0,
            overrun: false,
            timestamps: options.timestamps,
            armed: None,
            found_empty: None,
            channel: options.channel,
            notifications: Tickets::default(),
            reporter,
        })
    }

    #[inline(always)]
    pub(crate) fn note_empty_poll(&mut self, handed_over: u64) {
        if self.channel.is_some() {
            self.found_empty = Some((clock::roughly_now(), handed_over));
        }
    }

    /// Completions that are already there fire nothing, unless the program has only just found the
    /// queue empty, and had no completion since. It cannot tell them from ones that come after this
    /// call, and UCX would sleep on them for ever: Mellanox cards fire for any that are unpolled.
    pub(crate) fn arm(&mut self, id: CqId, notify: Notify, handed_over: u64) {
        const JUST_NOW: u64 = 50_000_000;
        let is_fresh =
            |(when, handed_over_then)| handed_over_then == handed_over && clock::roughly_now() - when < JUST_NOW;
        if self.found_empty.take().is_some_and(is_fresh) && notify == Notify::Any && !self.entries.is_empty() {
            self.armed = None;
            self.notify(id);
        } else {
            self.armed = self.armed.max(Some(notify));
        }
    }

    #[inline(always)]
    pub(crate) fn is_full(&self) -> bool {
        self.entries.len() >= self.capacity as usize
    }

    /// Adds an entry, or returns false: once it has overflowed, the queue takes no more.
    #[inline(always)]
    pub(crate) fn push(&mut self, id: CqId, entry: Entry, solicited: bool) -> bool {
        if self.overrun || self.is_full() {
            self.overflow();
            return false;
        }
        let urgent = solicited || entry.completion.status != Status::Success;
        self.entries.push_back(entry);
        if self.timestamps {
            self.stamp_latest();
        }
        if self.armed.take_if(|armed| urgent || *armed == Notify::Any).is_some() {
            self.notify(id);
        }
        true
    }

    /// Slots for up to `most` unsolicited successes, if adding those would do nothing else.
    #[inline(always)]
    pub(crate) fn quiet_room(&mut self, most: usize) -> &mut [Entry] {
        let is_quiet = !self.overrun && !self.timestamps && self.armed != Some(Notify::Any);
        let free = (self.capacity as usize).saturating_sub(self.entries.len());
        self.entries.room_behind(if is_quiet { most.min(free) } else { 0 })
    }

    #[inline(never)]
    fn stamp_latest(&mut self) {
        self.entries.back_mut().completion.timestamp = clock::now();
    }

    #[inline(never)]
    fn notify(&mut self, id: CqId) {
        if let Some(channel) = &self.channel {
            channel.push_for(&mut self.notifications, (id, self.reporter.cookie));
        }
    }

    #[cold]
    fn overflow(&mut self) {
        if !std::mem::replace(&mut self.overrun, true) {
            explain!(
                Error,
                Code::CqOverrun,
                "a completion queue (CQ) of {} entries overflowed, and raises IBV_EVENT_CQ_ERR; poll it sooner, or make it as large as its work queues together",
                self.capacity
            );
            nicless_host::findings::count(nicless_host::log::Level::Error, Code::CqOverrun);
            self.reporter.raise(EventKind::CqError);
        }
    }

    pub(crate) fn close(self) -> Delivered {
        let completion_events = self.channel.map_or(0, |channel| channel.cancel(self.notifications));
        Delivered { completion_events, ..self.reporter.close() }
    }
}
