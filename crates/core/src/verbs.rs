//! The queues of one worker, and how a queue pair's requests complete or are flushed.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Weak};
use std::time::Instant;

use crate::address::Gid;
use crate::cm::{CmId, CmIdEntry, PendingIndication};
use crate::completion::{Completion, Opcode, Origin, Status};
use crate::counter::{Counter, Counters};
use crate::cq::{Cq, CqId, Entry, Frees, HeldEvents};
use crate::events::{AsyncEvent, EventKind, EventQueue};
use crate::explain::Victim;
use crate::fault::Fault;
use crate::memory::Memory;
use crate::nic::{PortState, Workers};
use crate::profile::Profile;
use crate::qp::{Qp, QpAttributes, QpId, QpState};
use crate::receive_queue::Srq;
use crate::strict::Checker;
use crate::sweep::Unswept;
use crate::table::{Id, SideTable, Table};
use crate::timers::Timers;
use crate::traffic::Traffic;
use crate::transport::Forwarded;
use crate::transport::Notice;
use crate::work::{SendFlags, Tag};
use crate::xrc::{Xrc, XrcRole};
use nicless_host::environment::Environment;

/// One opening of the device: it owns objects, and receives their events.
pub struct Context {
    pub(crate) events: Arc<EventQueue<AsyncEvent>>,
}

pub type ContextId = Id<Context>;

pub struct Pd {
    pub(crate) context: ContextId,
    /// Objects that belong to it.
    pub(crate) users: u32,
    pub(crate) lasts: bool,
}

pub type PdId = Id<Pd>;

/// The state of a worker, as its transport sees it.
pub struct Verbs {
    pub(crate) profile: Profile,
    pub(crate) environment: Arc<dyn Environment>,
    pub(crate) port: PortState,
    workers: Weak<Workers>,
    pub(crate) memory: Memory,
    pub(crate) cqs: SideTable<Cq>,
    pub(crate) srqs: SideTable<Srq>,
    pub(crate) qps: SideTable<Qp>,
    pub(crate) xrc: Xrc,
    pub(crate) groups: BTreeMap<Gid, Vec<QpId>>,
    /// When senders will all know of the group that was joined last.
    pub(crate) joined_by: Option<Instant>,
    pub(crate) cm_ids: Table<CmIdEntry>,
    pub(crate) cm_timers: Timers<CmId>,
    /// For the transports of their CM ids' queue pairs, once this one has returned.
    pub(crate) forwarded: VecDeque<(CmId, Forwarded)>,
    /// For the connection manager, once the transport has returned.
    pub(crate) cm_indications: VecDeque<(CmId, PendingIndication)>,
    /// For the transport, once it has returned.
    pub(crate) notices: Vec<Notice>,
    /// Queue pairs that lost a completion and have yet to fail for it.
    pub(crate) overrun: Vec<QpId>,
    pub(crate) unswept: Unswept,
    pub(crate) completions: u64,
    pub(crate) held_events: HeldEvents,
    counters: Counters,
    /// Of the queue pairs that are gone.
    pub(crate) past_traffic: Traffic,
    pub(crate) checker: Option<Box<Checker>>,
}

impl Verbs {
    pub(crate) fn new(
        workers: Weak<Workers>,
        profile: Profile,
        memory: Memory,
        environment: Arc<dyn Environment>,
    ) -> Self {
        Self {
            port: PortState::new(&profile),
            profile,
            workers,
            memory,
            environment,
            cqs: SideTable::default(),
            srqs: SideTable::default(),
            qps: SideTable::default(),
            xrc: Xrc::default(),
            groups: BTreeMap::new(),
            joined_by: None,
            cm_ids: Table::default(),
            cm_timers: Timers::default(),
            forwarded: VecDeque::new(),
            cm_indications: VecDeque::new(),
            notices: Vec::with_capacity(8),
            overrun: Vec::new(),
            unswept: Unswept::new(),
            completions: 0,
            held_events: HeldEvents::default(),
            counters: Counters::default(),
            past_traffic: Traffic::default(),
            checker: nicless_host::report::findings::are_wanted().then(Box::default),
        }
    }

    /// The device's workers, this one among them.
    pub(crate) fn workers(&self) -> Arc<Workers> {
        self.workers.upgrade().expect("a worker is reached only through its device")
    }

    /// Forgets what a key has opened. The transport hears of it when the worker settles.
    pub(crate) fn revoke(&mut self, key: u32) {
        self.memory.evict(key);
        self.notices.push(Notice::Revoked { key });
    }

    #[inline]
    pub fn now(&self) -> Instant {
        self.environment.now()
    }

    pub fn random(&self) -> u64 {
        self.environment.random()
    }

    #[inline]
    pub fn profile(&self) -> &Profile {
        &self.profile
    }

    /// A queue pair that the caller knows to exist.
    #[inline]
    pub fn qp(&self, id: QpId) -> &Qp {
        &self.qps[id]
    }

    #[inline]
    pub fn find_qp(&self, id: QpId) -> Option<&Qp> {
        self.qps.get(id)
    }

    /// Counts a rare event, such as a retransmission or a drop with its reason.
    pub fn count(&mut self, counter: Counter) {
        self.count_by(counter, 1);
    }

    #[inline(never)]
    pub fn count_by(&mut self, counter: Counter, amount: u64) {
        self.counters.add(counter, amount);
    }

    pub fn counters(&self) -> &Counters {
        &self.counters
    }

    #[inline(always)]
    pub(crate) fn push_completion(&mut self, cq: CqId, entry: Entry, solicited: bool) {
        let (qp, frees) = (entry.qp, entry.frees);
        self.completions += 1;
        if !self.unswept.is_empty() && self.cqs[cq].is_full() {
            self.sweep();
        }
        if !self.cqs[cq].push(cq, entry, solicited, &mut self.held_events, &*self.environment) {
            self.lose_completion(qp, frees);
        }
    }

    #[cold]
    fn lose_completion(&mut self, qp: QpId, frees: Frees) {
        frees.free(1, qp, &mut self.qps, &mut self.srqs);
        self.overrun.push(qp);
    }

    /// Completes the oldest send request. An error is reported even if it is unsignalled.
    #[inline]
    pub(crate) fn complete_oldest_send(&mut self, id: QpId, status: Status) {
        let qp = &mut self.qps[id];
        qp.sends.unreported += 1;
        let wqe = qp.sends.pop();
        if status == Status::Success {
            qp.traffic.note_sent(wqe.length);
            if !wqe.flags.contains(SendFlags::SIGNALED) {
                return;
            }
        }
        let (wr_id, opcode, length) = (wqe.wr_id, wqe.operation.opcode(), wqe.length);
        let completion = Completion {
            wr_id,
            status,
            opcode,
            length,
            tag: Tag::None,
            qp: qp.number,
            origin: Origin::default(),
            timestamp: 0,
        };
        let (cq, frees) = (qp.options.send_cq, Frees::Sends(std::mem::take(&mut qp.sends.unreported)));
        self.push_completion(cq, Entry { completion, qp: id, frees }, false);
    }

    /// Completes the receive that is being filled, if there is one, as `describe` says.
    #[inline]
    pub(crate) fn complete_current_receive(
        &mut self,
        id: QpId,
        solicited: bool,
        describe: impl FnOnce(&mut Completion),
    ) {
        let qp = &mut self.qps[id];
        let Some(wr_id) = qp.receiving.take() else { return };
        let (status, opcode, origin) = (Status::Success, Opcode::Receive, Origin::default());
        let mut completion =
            Completion { wr_id, status, opcode, length: 0, tag: Tag::None, qp: qp.number, origin, timestamp: 0 };
        describe(&mut completion);
        let (cq, frees) = (qp.options.receive_cq, qp.receive_slot());
        self.push_completion(cq, Entry { completion, qp: id, frees }, solicited);
    }

    pub(crate) fn flush_sends(&mut self, id: QpId) {
        while self.qps[id].sends.head() < self.qps[id].sends.tail() {
            self.complete_oldest_send(id, Status::Flushed);
        }
    }

    /// A shared queue's receives stay for its other queue pairs.
    pub(crate) fn flush_receives(&mut self, id: QpId) {
        loop {
            self.complete_current_receive(id, false, |completion| completion.status = Status::Flushed);
            let qp = &mut self.qps[id];
            qp.receiving = qp.receives.take(&mut qp.receive_list);
            if qp.receiving.is_none() {
                return;
            }
        }
    }

    pub(crate) fn raise(&mut self, id: QpId, kind: EventKind) {
        self.qps[id].holders.iter_mut().for_each(|holder| holder.reporter.raise(kind));
    }

    /// Enters a state, and does to the queues what entering it means.
    pub(crate) fn move_to(&mut self, id: QpId, to: QpState) {
        let qp = &mut self.qps[id];
        let from = std::mem::replace(&mut qp.attributes.state, to);
        self.notices.push(Notice::Moved { qp: id, from, to });
        match to {
            QpState::Reset => self.reset(id),
            QpState::Rts => qp.cause = None,
            QpState::Sqd => self.report_if_drained(id),
            QpState::Sqe => self.flush_sends(id),
            QpState::Error if from != QpState::Error => {
                self.flush_sends(id);
                self.flush_receives(id);
                if self.qps[id].options.srq.is_some() || self.qps[id].xrc == Some(XrcRole::Target) {
                    self.raise(id, EventKind::LastWqeReached);
                }
            }
            _ => {}
        }
    }

    #[inline]
    pub(crate) fn report_if_drained(&mut self, id: QpId) {
        let qp = &mut self.qps[id];
        if qp.state() == QpState::Sqd && !qp.is_draining() && std::mem::take(&mut qp.attributes.notify_when_drained) {
            self.raise(id, EventKind::SendQueueDrained);
        }
    }

    /// Forgets every request, and as a card's driver does, every completion not yet polled.
    fn reset(&mut self, id: QpId) {
        self.strictly(|checker, _| checker.qp_reset(id));
        let qp = &mut self.qps[id];
        if let (Some(_), Some(srq)) = (qp.receiving.take(), qp.options.srq) {
            self.srqs[srq].queue.free_slots(1);
        }
        qp.sends.clear();
        qp.receives.clear();
        (qp.attributes, qp.established, qp.cause) = (QpAttributes::initial(&self.profile), false, None);
        if qp.xrc != Some(XrcRole::Target) {
            [qp.options.send_cq, qp.options.receive_cq].into_iter().for_each(|cq| self.forget_completions(cq, id));
        }
    }

    fn is_live(&self, id: QpId) -> bool {
        self.qps.get(id).is_some_and(|qp| !matches!(qp.state(), QpState::Reset | QpState::Error))
    }

    /// Flushes a queue pair that has ended with its connection, through nobody's fault.
    pub fn close_qp(&mut self, id: QpId) {
        if self.is_live(id) {
            self.move_to(id, QpState::Error);
        }
    }

    /// Fails a queue pair for a fault that belongs to no request.
    #[cold]
    pub fn fail_qp(&mut self, id: QpId, fault: Fault) {
        if self.is_live(id) {
            self.blame(id, Victim::Event("IBV_EVENT_QP_FATAL"), fault);
            self.raise(id, EventKind::QpFatal);
            self.move_to(id, QpState::Error);
        }
    }
}
