//! Creating and destroying domains, regions, windows, address handles, CQs and SRQs.

use std::ops::Range;

use nicless_host::memory::slots::Block;

use super::Nic;
use crate::address::{Address, AddressHandle, AhId};
use crate::cq::{Cq, CqId, CqOptions};
use crate::events::{Delivered, Reporter, Subject};
use crate::memory::{Access, MrId, MwId, Registration, WindowKind};
use crate::qp::{Qp, QpState, Service};
use crate::receive_queue::{ReceiveQueue, Srq, SrqAttributes, SrqId, SrqOptions};
use crate::refusal::{Refusal, at_most, existing, room_for};
use crate::transport::Notice;
use crate::verbs::{ContextId, Pd, PdId};
use crate::work::Sge;
use crate::{Code, limits, refuse};

impl Nic {
    pub fn allocate_pd(&mut self, context: ContextId) -> Result<PdId, Refusal> {
        self.verbs.check_present()?;
        existing("context", self.verbs.contexts.get(context))?;
        room_for("protection domains", self.verbs.pds.len(), limits::MAX_PD)?;
        Ok(self.verbs.pds.insert(Pd { context, users: 0, lasts: false }))
    }

    /// Tells `--strict` that this domain is not the program's to free.
    pub fn let_pd_last(&mut self, pd: PdId) {
        self.verbs.pds[pd].lasts = true;
    }

    pub fn free_pd(&mut self, pd: PdId) -> Result<(), Refusal> {
        let users = existing("protection domain", self.verbs.pds.get(pd))?.users;
        if users > 0 {
            refuse!(Busy, "{users} objects still belong to the protection domain");
        }
        self.verbs.pds.remove(pd);
        Ok(())
    }

    /// For a call that makes something in `pd`, which it cannot once the device has gone.
    pub(crate) fn context_of(&self, pd: PdId) -> Result<ContextId, Refusal> {
        self.verbs.check_present()?;
        Ok(existing("protection domain", self.verbs.pds.get(pd))?.context)
    }

    pub(crate) fn reporter(&self, context: ContextId, cookie: u64) -> Result<Reporter, Refusal> {
        self.verbs.check_present()?;
        Ok(Reporter::new(&existing("context", self.verbs.contexts.get(context))?.events, cookie))
    }

    /// Returns the region and its key, which serves as both lkey and rkey.
    pub fn register(&mut self, pd: PdId, registration: Registration) -> Result<(MrId, u32), Refusal> {
        self.context_of(pd)?;
        let id = self.verbs.memory.register(pd, registration)?;
        self.verbs.pds[pd].users += 1;
        self.verbs.strictly(|checker, verbs| checker.registered(verbs, id));
        Ok((id, self.verbs.memory.regions[id].key()))
    }

    /// Once this returns, nothing writes the memory, and nothing read from it later is accepted.
    pub fn deregister(&mut self, id: MrId) -> Result<(), Refusal> {
        self.verbs.memory.without_windows(id)?;
        self.verbs.strictly(|checker, verbs| checker.deregistering(verbs, id));
        let region = self.verbs.memory.deregister(id)?;
        self.verbs.pds[region.pd()].users -= 1;
        self.verbs.notices.push(Notice::Revoked { key: region.key() });
        self.verbs.notices.extend(region.allocation_id().map(|allocation| Notice::Released { allocation }));
        self.settle();
        Ok(())
    }

    /// The address that requests use for a region's first byte, and its rights.
    pub fn query_region(&self, id: MrId) -> Result<(u64, Access), Refusal> {
        Ok(existing("memory region", self.verbs.memory.regions.get(id))?.terms())
    }

    /// Gives a region other memory, rights or domain under the same key. A refusal changes nothing;
    /// otherwise the old terms end as in [`Self::deregister`].
    pub fn reregister(&mut self, id: MrId, pd: Option<PdId>, registration: Registration) -> Result<(), Refusal> {
        let pd = pd.unwrap_or(existing("memory region", self.verbs.memory.regions.get(id))?.pd());
        self.context_of(pd)?;
        let old = self.verbs.memory.reregister(id, pd, registration)?;
        self.verbs.strictly(|checker, verbs| {
            checker.unpinned(old.pinned_bytes());
            checker.registered(verbs, id);
        });
        self.verbs.pds[old.pd()].users -= 1;
        self.verbs.pds[pd].users += 1;
        self.verbs.notices.push(Notice::Revoked { key: old.key() });
        self.settle();
        Ok(())
    }

    /// Where `sge` lies in this process, if it is part of a region that is paged on demand.
    pub fn pageable_range(&self, pd: PdId, sge: &Sge, written: bool) -> Result<Range<usize>, Refusal> {
        self.verbs.memory.pageable_range(pd, sge, if written { Access::LOCAL_WRITE } else { Access::empty() })
    }

    /// Moves a queue's entries, which start on the heap and return there when it is resized.
    pub fn move_queue(&mut self, queue: Subject, block: &mut Block) {
        match queue {
            Subject::Cq(id) => self.verbs.cqs[id].entries.move_to(block),
            Subject::Srq(id) => self.verbs.srqs[id].queue.move_to(block),
            Subject::Qp(id) => {
                self.verbs.qps[id].sends.move_to(block);
                self.verbs.qps[id].receives.move_to(block);
            }
        }
    }

    /// Returns the window and its first key.
    pub fn allocate_window(&mut self, pd: PdId, kind: WindowKind) -> Result<(MwId, u32), Refusal> {
        self.context_of(pd)?;
        let id = self.verbs.memory.allocate_window(pd, kind)?;
        self.verbs.pds[pd].users += 1;
        Ok((id, self.verbs.memory.windows[id].key))
    }

    pub fn free_window(&mut self, id: MwId) -> Result<(), Refusal> {
        let window = self.verbs.memory.free_window(id)?;
        self.verbs.pds[window.pd].users -= 1;
        self.verbs.notices.push(Notice::Revoked { key: window.key });
        self.settle();
        Ok(())
    }

    pub(super) fn check_address(&self, address: &Address) -> Result<(), Refusal> {
        if address.port != limits::PORT {
            refuse!(
                Invalid as BadAddress,
                "the address has port_num {}, but the device's only port is {}",
                address.port,
                limits::PORT
            );
        }
        let device = &self.verbs.profile;
        if let Some(route) = address.route.filter(|route| device.gid(route.source_gid_index.into()).is_none()) {
            let valid: Vec<_> = device.valid_gids().map(|(index, _)| index).collect();
            refuse!(
                Invalid as BadAddress,
                "sgid_index is {}, but the port has GIDs only at the indices {valid:?}",
                route.source_gid_index
            );
        }
        self.transport.check_address(&self.verbs, address).map_err(|refusal| refusal.coded(Code::BadAddress))
    }

    pub fn create_ah(&mut self, pd: PdId, address: Address) -> Result<AhId, Refusal> {
        self.context_of(pd)?;
        self.check_address(&address)?;
        room_for("address handles", self.verbs.ahs.len(), limits::MAX_AH)?;
        self.verbs.pds[pd].users += 1;
        Ok(self.verbs.ahs.insert(AddressHandle { pd, address }))
    }

    pub fn destroy_ah(&mut self, id: AhId) -> Result<(), Refusal> {
        let handle = existing("address handle", self.verbs.ahs.remove(id))?;
        self.verbs.pds[handle.pd].users -= 1;
        Ok(())
    }

    /// The queue holds exactly `options.capacity` completions.
    pub fn create_cq(&mut self, context: ContextId, options: CqOptions) -> Result<CqId, Refusal> {
        let reporter = self.reporter(context, options.cookie)?;
        check_depth("cqe", options.capacity, limits::MAX_CQE)?;
        room_for("completion queues", self.verbs.cqs.len(), limits::MAX_CQ)?;
        Ok(self.verbs.cqs.insert(Cq::new(context, options, reporter)?))
    }

    pub fn resize_cq(&mut self, id: CqId, capacity: u32) -> Result<(), Refusal> {
        self.verbs.sweep();
        let cq = existing("completion queue", self.verbs.cqs.get_mut(id))?;
        check_depth("cqe", capacity, limits::MAX_CQE)?;
        let mut held = cq.entries.len();
        if capacity < cq.capacity {
            // A card has completed these by now. Ours wait for the receiver, so as not to flood it.
            let is_unreliable = |qp: &Qp| qp.service() != Service::Rc && qp.state() == QpState::Rts;
            let senders = self.verbs.qps.values_mut().filter(|qp| qp.options.send_cq == id && is_unreliable(qp));
            held += senders.map(|qp| qp.sends.signalled()).sum::<usize>();
        }
        if held > capacity as usize {
            refuse!(Invalid, "the queue holds {held} completions, which do not fit in {capacity}");
        }
        cq.entries.resize(capacity as usize)?;
        cq.capacity = capacity;
        Ok(())
    }

    pub fn destroy_cq(&mut self, id: CqId) -> Result<Delivered, Refusal> {
        let users = existing("completion queue", self.verbs.cqs.get(id))?.users;
        if users > 0 {
            refuse!(Busy, "{users} work queues still use the completion queue; destroy their queue pairs first");
        }
        if self.verbs.unswept.contains_key(&id) {
            self.verbs.sweep();
        }
        Ok(existing("completion queue", self.verbs.cqs.remove(id))?.close())
    }

    pub fn create_srq(&mut self, pd: PdId, options: SrqOptions) -> Result<SrqId, Refusal> {
        let reporter = self.reporter(self.context_of(pd)?, options.cookie)?;
        check_depth("max_wr", options.max_wr, limits::MAX_WR)?;
        at_most("max_sge", options.max_sge, limits::MAX_SGE)?;
        room_for("shared receive queues", self.verbs.srqs.len(), limits::MAX_SRQ)?;
        let queue = ReceiveQueue::new(options.max_wr, options.max_sge.max(1))?;
        let id = self.verbs.srqs.insert(Srq { pd, xrc: None, queue, limit: 0, users: 0, reporter });
        if let Some((xrcd, cq)) = options.xrc {
            self.enter_domain(id, xrcd, cq).inspect_err(|_| _ = self.verbs.srqs.remove(id))?;
        }
        self.verbs.pds[pd].users += 1;
        Ok(id)
    }

    /// Resizes the queue, arms its limit, or both. A refusal changes nothing.
    pub fn modify_srq(&mut self, id: SrqId, max_wr: Option<u32>, limit: Option<u32>) -> Result<(), Refusal> {
        self.verbs.sweep();
        let srq = existing("shared receive queue", self.verbs.srqs.get_mut(id))?;
        let resizes = max_wr.is_some();
        let (max_wr, limit) = (max_wr.unwrap_or(srq.queue.max_wr), limit.unwrap_or(srq.limit));
        check_depth("max_wr", max_wr, limits::MAX_WR)?;
        if max_wr < srq.queue.occupied() {
            refuse!(Invalid, "the queue holds {} receives, which do not fit in {max_wr}", srq.queue.occupied());
        }
        if limit > max_wr {
            refuse!(Invalid, "srq_limit is {limit}, which is more than max_wr ({max_wr})");
        }
        if resizes {
            srq.queue.resize(max_wr)?;
        }
        srq.limit = limit;
        Ok(())
    }

    pub fn query_srq(&self, id: SrqId) -> Result<SrqAttributes, Refusal> {
        let srq = existing("shared receive queue", self.verbs.srqs.get(id))?;
        Ok(SrqAttributes { max_wr: srq.queue.max_wr, max_sge: srq.queue.max_sge, limit: srq.limit })
    }

    pub fn destroy_srq(&mut self, id: SrqId) -> Result<Delivered, Refusal> {
        self.verbs.sweep();
        let users = existing("shared receive queue", self.verbs.srqs.get(id))?.users;
        if users > 0 {
            refuse!(Busy, "{users} queue pairs still use the shared receive queue");
        }
        let srq = existing("shared receive queue", self.verbs.srqs.remove(id))?;
        if let Some(xrc) = srq.xrc {
            self.leave_domain(id, xrc);
        }
        self.verbs.pds[srq.pd].users -= 1;
        Ok(srq.reporter.close())
    }
}

fn check_depth(name: &str, depth: u32, limit: u32) -> Result<(), Refusal> {
    if depth == 0 {
        refuse!(Invalid, "{name} must be at least 1");
    }
    at_most(name, depth, limit)
}
