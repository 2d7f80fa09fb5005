//! The verbs as a program calls them. This file has the device itself; its neighbours have the
//! objects, the queue pairs and the data path.

mod data_path;
mod fatal;
mod objects;
mod port;
mod queue_pairs;

use std::sync::Arc;

pub use data_path::SendBatch;
pub(crate) use port::Port;

use crate::events::{AsyncEvent, EventQueue};
use crate::fault::Fault;
use crate::profile::Profile;
use crate::refusal::{Refusal, existing};
use crate::transport::{Caller, Transport};
use crate::verbs::{Context, ContextId, PdId, Verbs};

/// One device: its objects and its transport.
pub struct Nic {
    pub(crate) verbs: Verbs,
    pub(crate) transport: Box<dyn Transport>,
    /// Indications are taken one at a time, though acting on one settles again.
    taking_news: bool,
}

impl Nic {
    pub fn new(profile: Profile, transport: Box<dyn Transport>, environment: Arc<dyn crate::Environment>) -> Self {
        Self { verbs: Verbs::new(profile, environment), transport, taking_news: false }
    }

    /// For looking: the device, its counters and its queue pairs.
    #[inline]
    pub fn verbs(&self) -> &Verbs {
        &self.verbs
    }

    /// Opens a context, whose objects report to `events`.
    pub fn open_context(&mut self, events: Arc<EventQueue<AsyncEvent>>) -> ContextId {
        self.verbs.contexts.insert(Context { events })
    }

    /// Closes a context, and destroys whatever it still owns.
    pub fn close_context(&mut self, context: ContextId) -> Result<(), Refusal> {
        self.verbs.strictly(|checker, verbs| checker.closing(verbs, Some(context)));
        let verbs = &self.verbs;
        let owned = |pd: PdId| verbs.pds[pd].context == context;
        let qps = verbs.qps.ids_where(|qp| qp.holders.iter().any(|holder| holder.context == context));
        let windows = verbs.memory.windows.ids_where(|window| owned(window.pd));
        let regions = verbs.memory.regions.ids_where(|region| owned(region.pd()));
        let dms = verbs.memory.device.ids_where(|dm| dm.context == context);
        let ahs = verbs.ahs.ids_where(|ah| owned(ah.pd));
        let srqs = verbs.srqs.ids_where(|srq| owned(srq.pd));
        let xrcds = verbs.xrc.domains.ids_where(|xrcd| xrcd.context == context);
        let cqs = verbs.cqs.ids_where(|cq| cq.context == context);
        let pds = verbs.pds.ids_where(|pd| pd.context == context);
        for qp in qps {
            self.verbs.groups_of(qp).into_iter().try_for_each(|group| self.detach_multicast(qp, group))?;
            let holders = self.verbs.qps[qp].holders.iter().filter(|holder| holder.context == context);
            for cookie in holders.map(|holder| holder.reporter.cookie).collect::<Vec<_>>() {
                self.release_qp(qp, cookie)?;
            }
        }
        windows.into_iter().try_for_each(|window| self.free_window(window))?;
        regions.into_iter().try_for_each(|region| self.deregister(region))?;
        dms.into_iter().try_for_each(|dm| self.free_device_memory(dm))?;
        ahs.into_iter().try_for_each(|ah| self.destroy_ah(ah))?;
        srqs.into_iter().try_for_each(|srq| self.destroy_srq(srq).map(drop))?;
        xrcds.into_iter().try_for_each(|xrcd| self.close_xrcd(xrcd))?;
        cqs.into_iter().try_for_each(|cq| self.destroy_cq(cq).map(drop))?;
        pds.into_iter().try_for_each(|pd| self.free_pd(pd))?;
        existing("context", self.verbs.contexts.remove(context)).map(drop)
    }

    /// See [`Transport::progress`].
    #[inline]
    pub fn progress(&mut self, caller: Caller) -> bool {
        if caller == Caller::Thread {
            self.run_cm_timers();
        }
        let worked = self.transport.progress(&mut self.verbs, caller);
        self.settle();
        worked
    }

    /// See [`Transport::descriptor_ready`].
    pub fn descriptor_ready(&mut self, token: u64) {
        self.transport.descriptor_ready(&mut self.verbs, token);
        self.settle();
    }

    /// See [`Transport::watch`].
    pub fn watch(&mut self, on: bool) {
        self.transport.watch(on);
    }

    /// See [`Transport::flush`].
    pub fn flush(&mut self) {
        self.transport.flush(&mut self.verbs);
    }

    /// Under `--strict`, looks at what the exiting process leaves behind.
    pub fn audit_at_exit(&mut self) {
        self.verbs.strictly(|checker, verbs| checker.closing(verbs, None));
    }

    /// See [`Transport::shares_processor`].
    pub fn shares_processor(&mut self) -> Option<bool> {
        self.transport.shares_processor()
    }

    /// How many completions the device has made so far.
    pub fn completions(&self) -> u64 {
        self.verbs.completions
    }

    /// Follows up on what a call has set off. Every call that can change a state or revoke a key
    /// ends here, so the transport knows before the program does.
    #[inline(always)]
    pub(crate) fn settle(&mut self) {
        if !(self.verbs.notices.is_empty()
            && self.verbs.overrun.is_empty()
            && self.verbs.cm_indications.is_empty()
            && self.verbs.forwarded.is_empty())
        {
            self.deliver_forwarded();
            self.deliver_notices();
            self.deliver_news();
        }
    }

    #[inline(never)]
    fn deliver_forwarded(&mut self) {
        while let Some((id, message)) = self.verbs.forwarded.pop_front() {
            self.transport.take_forwarded(&mut self.verbs, message.0, id, message.1);
        }
    }

    #[inline(never)]
    fn deliver_news(&mut self) {
        if !std::mem::replace(&mut self.taking_news, true) {
            while let Some((id, indication)) = self.verbs.cm_indications.pop_front() {
                self.act_on(id, indication);
            }
            // A rush of connections must not keep its room.
            self.verbs.cm_indications.shrink_to(16);
            self.taking_news = false;
        }
    }

    #[inline(never)]
    fn deliver_notices(&mut self) {
        let mut delivered = 0;
        loop {
            if let Some(&notice) = self.verbs.notices.get(delivered) {
                delivered += 1;
                self.transport.notice(&mut self.verbs, notice);
            } else if let Some(qp) = self.verbs.overrun.pop() {
                self.verbs.fail_qp(qp, Fault::CqOverrun);
            } else {
                return self.verbs.notices.clear();
            }
        }
    }
}
