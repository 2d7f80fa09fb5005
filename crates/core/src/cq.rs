//! Completion queues.

use std::collections::TryReserveError;
use std::sync::Arc;

use nicless_host::explain;
use nicless_host::report::code::Code;

use crate::completion::{Completion, Status};
use crate::events::{CompletionChannel, Delivered, EventKind, Reporter, Tickets};
use crate::fifo::Fifo;
use crate::qp::{Qp, QpId};
use crate::receive_queue::Srq;
use crate::table::{Id, SideTable};
use crate::verbs::{ContextId, Verbs};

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
    #[inline(always)]
    pub(crate) fn free(self, qp: QpId, qps: &mut SideTable<Qp>, srqs: &mut SideTable<Srq>) {
        #[inline(never)]
        fn free_shared(index: u32, srqs: &mut SideTable<Srq>) {
            srqs.id_at(index).into_iter().for_each(|srq| srqs[srq].queue.free_slots(1));
        }
        match self {
            Self::Sends(count) => qps[qp].sends.free_slots(count),
            Self::Receive => qps[qp].receives.free_slots(1),
            Self::Shared { srq } => free_shared(srq, srqs),
        }
    }
}

/// Queues whose event is due, but must wait for the acknowledgement of what completed.
#[derive(Default)]
pub(crate) struct HeldEvents {
    holding: bool,
    due: Vec<CqId>,
}

impl Verbs {
    /// Keeps completion events back until [`Self::release_cq_events`], which the same call of the transport must
    /// reach. A program that an event wakes may exit at once, without waiting for the device's lock.
    #[inline(always)]
    pub fn hold_cq_events(&mut self) {
        self.held_events.holding = true;
    }

    #[inline(always)]
    pub fn release_cq_events(&mut self) {
        self.held_events.holding = false;
        if !self.held_events.due.is_empty() {
            self.fire_held_events();
        }
    }

    /// Adds an entry, which may overflow its CQ, need a timestamp, or fire a notification. Where none of that
    /// applies, [`Cq::push_in_place`] does the same.
    #[inline(never)]
    pub(crate) fn push_completion(&mut self, id: CqId, mut entry: Entry, solicited: bool) {
        self.completions += 1;
        if self.cqs[id].is_full() {
            self.sweep();
        }
        let cq = &mut self.cqs[id];
        if cq.overrun || cq.is_full() {
            cq.overflow();
            entry.frees.free(entry.qp, &mut self.qps, &mut self.srqs);
            return self.overrun.push(entry.qp);
        }
        if cq.timestamps {
            entry.completion.timestamp = self.environment.timestamp();
        }
        cq.entries.push_back(entry);
        cq.has_news = true;
        let is_urgent = solicited || entry.completion.status != Status::Success;
        if is_urgent {
            (cq.urgent_within, cq.has_urgent_news) = (cq.entries.len(), true);
        }
        if cq.armed.is_some_and(|armed| is_urgent || armed == Notify::Any) {
            cq.notify_or_hold(id, &mut self.held_events);
        }
    }

    /// Fires every notification that is held or armed, although nothing may have completed.
    pub(crate) fn wake_cq_sleepers(&mut self) {
        self.release_cq_events();
        self.cqs.ids_where(|cq| cq.armed.is_some()).into_iter().for_each(|id| self.cqs[id].notify(id));
    }

    #[cold]
    #[inline(never)]
    fn fire_held_events(&mut self) {
        self.held_events.due.drain(..).for_each(|id| self.cqs[id].notify(id));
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
    /// How many entries must be polled until no solicited or failed one is left, at most.
    urgent_within: usize,
    /// An entry has been added or polled since the last event.
    has_news: bool,
    /// The same, and a solicited or failed one is left.
    has_urgent_news: bool,
    /// It is armed for any completion, takes timestamps, or has overflowed.
    notices_each_entry: bool,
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
            urgent_within: 0,
            has_news: false,
            has_urgent_news: false,
            notices_each_entry: options.timestamps,
            channel: options.channel,
            notifications: Tickets::default(),
            reporter,
        })
    }

    /// The program has polled the oldest `count` entries, which are not none.
    #[inline(always)]
    pub(crate) fn note_polled(&mut self, count: usize) {
        self.has_news = true;
        if self.urgent_within > 0 {
            std::hint::cold_path();
            self.urgent_within = self.urgent_within.saturating_sub(count);
            self.has_urgent_news = self.urgent_within > 0;
        }
    }

    /// Fires at once if the queue holds such a completion, as mlx5 does: UCX polls, arms and sleeps
    /// without polling again. Arming between an event and its poll does not repeat that event.
    pub(crate) fn arm(&mut self, id: CqId, notify: Notify) {
        if !self.entries.is_empty() && if notify == Notify::Any { self.has_news } else { self.has_urgent_news } {
            self.notify(id);
        } else {
            self.set_armed(self.armed.max(Some(notify)));
        }
    }

    fn set_armed(&mut self, armed: Option<Notify>) {
        self.armed = armed;
        self.notices_each_entry = armed == Some(Notify::Any) || self.timestamps || self.overrun;
    }

    #[inline(always)]
    fn is_full(&self) -> bool {
        self.entries.len() >= self.capacity as usize
    }

    /// Adds an unsolicited success, which the caller then writes, unless anything else would follow from that.
    #[inline(always)]
    pub(crate) fn push_in_place(&mut self) -> Option<&mut Entry> {
        if self.notices_each_entry || self.is_full() {
            return None;
        }
        self.has_news = true;
        self.entries.push_in_place()
    }

    fn notify_or_hold(&mut self, id: CqId, held: &mut HeldEvents) {
        if held.holding && held.due.try_reserve(1).is_ok() {
            self.set_armed(None);
            held.due.push(id);
        } else {
            self.notify(id);
        }
    }

    #[inline(never)]
    fn notify(&mut self, id: CqId) {
        self.set_armed(None);
        (self.has_news, self.has_urgent_news) = (false, false);
        if let Some(channel) = &self.channel {
            channel.push_for(&mut self.notifications, (id, self.reporter.cookie));
        }
    }

    /// From now on the queue takes no more.
    #[cold]
    fn overflow(&mut self) {
        self.notices_each_entry = true;
        if !std::mem::replace(&mut self.overrun, true) {
            explain!(
                Error,
                Code::CqOverrun,
                "a completion queue (CQ) of {} entries overflowed, and raises IBV_EVENT_CQ_ERR; poll it sooner, or make it as large as its work queues together",
                self.capacity
            );
            nicless_host::report::findings::count(nicless_host::report::log::Level::Error, Code::CqOverrun);
            self.reporter.raise(EventKind::CqError);
        }
    }

    pub(crate) fn close(self) -> Delivered {
        let completion_events = self.channel.map_or(0, |channel| channel.cancel(self.notifications));
        Delivered { completion_events, ..self.reporter.close() }
    }
}
