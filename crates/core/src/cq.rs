//! Completion queues.

use std::collections::TryReserveError;
use std::sync::Arc;

use nicless_host::environment::Environment;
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
    /// Frees the slots of `times` such completions.
    #[inline(always)]
    pub(crate) fn free(self, times: u32, qp: QpId, qps: &mut SideTable<Qp>, srqs: &mut SideTable<Srq>) {
        match self {
            Self::Sends(count) => qps[qp].sends.free_slots(times * count),
            Self::Receive => qps[qp].receives.free_slots(times),
            Self::Shared { srq } => srqs.id_at(srq).into_iter().for_each(|srq| srqs[srq].queue.free_slots(times)),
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

    /// Fires every notification that is held or armed, although nothing may have completed.
    pub(crate) fn wake_cq_sleepers(&mut self) {
        self.release_cq_events();
        self.cqs.ids_where(|cq| cq.armed.is_some()).into_iter().for_each(|id| self.cqs[id].notify(id));
    }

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
    /// The narrowest request that the entries satisfy. `None` from an event until the queue next changes.
    unannounced: Option<Notify>,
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
            unannounced: None,
            channel: options.channel,
            notifications: Tickets::default(),
            reporter,
        })
    }

    /// Removes the oldest `count` entries, which the program has polled.
    #[inline(always)]
    pub(crate) fn drop_polled(&mut self, count: usize) {
        self.entries.drop_front(count);
        self.urgent_within = self.urgent_within.saturating_sub(count);
        self.unannounced = Some(if self.urgent_within > 0 { Notify::Solicited } else { Notify::Any });
    }

    /// Fires at once if the queue holds such a completion, as mlx5 does: UCX polls, arms and sleeps
    /// without polling again. Arming between an event and its poll does not repeat that event.
    pub(crate) fn arm(&mut self, id: CqId, notify: Notify) {
        if !self.entries.is_empty() && self.unannounced.is_some_and(|held| held <= notify) {
            self.notify(id);
        } else {
            self.armed = self.armed.max(Some(notify));
        }
    }

    #[inline(always)]
    fn note_unsolicited(&mut self) {
        self.unannounced.get_or_insert(Notify::Any);
    }

    #[inline(always)]
    pub(crate) fn is_full(&self) -> bool {
        self.entries.len() >= self.capacity as usize
    }

    /// Adds an entry, or returns false: once it has overflowed, the queue takes no more.
    #[inline(always)]
    pub(crate) fn push(
        &mut self,
        id: CqId,
        entry: Entry,
        solicited: bool,
        held: &mut HeldEvents,
        clock: &dyn Environment,
    ) -> bool {
        if self.overrun || self.is_full() {
            self.overflow();
            return false;
        }
        let urgent = solicited || entry.completion.status != Status::Success;
        self.entries.push_back(entry);
        if self.timestamps {
            self.stamp_latest(clock);
        }
        if urgent {
            (self.urgent_within, self.unannounced) = (self.entries.len(), Some(Notify::Solicited));
        } else {
            self.note_unsolicited();
        }
        if self.armed.is_some_and(|armed| urgent || armed == Notify::Any) {
            self.notify_or_hold(id, held);
        }
        true
    }

    #[inline(never)]
    fn notify_or_hold(&mut self, id: CqId, held: &mut HeldEvents) {
        if held.holding && held.due.try_reserve(1).is_ok() {
            self.armed = None;
            held.due.push(id);
        } else {
            self.notify(id);
        }
    }

    /// Slots for up to `most` unsolicited successes, if adding those would do nothing else.
    #[inline(always)]
    pub(crate) fn quiet_room(&mut self, most: usize) -> &mut [Entry] {
        let is_quiet = !self.overrun && !self.timestamps && self.armed != Some(Notify::Any);
        let free = (self.capacity as usize).saturating_sub(self.entries.len());
        self.note_unsolicited();
        self.entries.room_behind(if is_quiet { most.min(free) } else { 0 })
    }

    #[inline(never)]
    fn stamp_latest(&mut self, clock: &dyn Environment) {
        self.entries.back_mut().completion.timestamp = clock.timestamp();
    }

    #[inline(never)]
    fn notify(&mut self, id: CqId) {
        (self.armed, self.unannounced) = (None, None);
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
            nicless_host::report::findings::count(nicless_host::report::log::Level::Error, Code::CqOverrun);
            self.reporter.raise(EventKind::CqError);
        }
    }

    pub(crate) fn close(self) -> Delivered {
        let completion_events = self.channel.map_or(0, |channel| channel.cancel(self.notifications));
        Delivered { completion_events, ..self.reporter.close() }
    }
}
