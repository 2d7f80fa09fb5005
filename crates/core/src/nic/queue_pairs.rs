//! Creating, moving and destroying queue pairs.

use super::Nic;
use crate::events::Delivered;
use crate::numbers::Qpn;
use crate::profile::{Capabilities, Protocol};
use crate::qp::{
    Holder, Qp, QpAttributes, QpCapacity, QpId, QpMask, QpOptions, QpState, Service, check_iwarp_transition,
    check_transition,
};
use crate::receive_queue::ReceiveQueue;
use crate::refusal::{Refusal, at_most, existing, room_for};
use crate::send_queue::SendQueue;
use crate::transport::Notice;
use crate::verbs::PdId;
use crate::xrc::XrcRole;
use crate::{limits, refuse};

impl Nic {
    /// [`Self::query_qp`] gives the number, and the capacity that was granted.
    pub fn create_qp(&mut self, pd: PdId, options: QpOptions) -> Result<QpId, Refusal> {
        self.create_in_pd(pd, options, None)
    }

    pub(crate) fn create_in_pd(
        &mut self,
        pd: PdId,
        mut options: QpOptions,
        xrc: Option<XrcRole>,
    ) -> Result<QpId, Refusal> {
        self.check_qp_options(pd, &options)?;
        options.capacity = granted(options.capacity, options.srq.is_none() && xrc.is_none())?;
        let context = self.context_of(pd)?;
        let holder = Holder { context, xrcd: None, reporter: self.reporter(context, options.cookie)? };
        let id = self.add_qp(pd, options, xrc, holder)?;
        self.count_as_user(pd, &options, 1);
        self.verbs.strictly(|checker, verbs| checker.count_demand(verbs, id, 1));
        Ok(id)
    }

    pub(crate) fn add_qp(
        &mut self,
        pd: PdId,
        options: QpOptions,
        xrc: Option<XrcRole>,
        holder: Holder,
    ) -> Result<QpId, Refusal> {
        room_for("queue pairs", self.verbs.qps.len(), self.verbs.profile.limits.max_qp)?;
        let id = self.insert_qp(pd, options, xrc, holder)?;
        let number = self.transport.add_qp(&self.verbs, id).inspect_err(|_| self.forget_qp(id))?;
        self.verbs.qps[id].number = number;
        Ok(id)
    }

    /// A whole queue pair is large, so it is on the stack only here and in `forget_qp`, which call no transport.
    #[inline(never)]
    fn insert_qp(
        &mut self,
        pd: PdId,
        options: QpOptions,
        xrc: Option<XrcRole>,
        holder: Holder,
    ) -> Result<QpId, Refusal> {
        let srq = options.srq.map(|srq| &self.verbs.srqs[srq]);
        let receive_sges = match xrc {
            Some(XrcRole::Target) => limits::MAX_SGE,
            _ => srq.map_or(options.capacity.max_recv_sge, |srq| srq.queue.max_sge),
        };
        let qp = Qp {
            number: Qpn::default(),
            xrc,
            pd,
            options,
            attributes: QpAttributes::initial(&self.verbs.profile),
            sends: SendQueue::new(&options.capacity, options.service == Service::Ud, xrc.is_some())?,
            receives: ReceiveQueue::new(options.capacity.max_recv_wr, options.capacity.max_recv_sge)?,
            receiving: None,
            receive_list: Vec::with_capacity(receive_sges as usize),
            receive_pd: srq.map_or(pd, |srq| srq.pd),
            established: false,
            cause: None,
            traffic: Default::default(),
            served_one_sided: 0,
            stall: Default::default(),
            holders: vec![holder],
        };
        Ok(self.verbs.qps.insert(qp))
    }

    #[inline(never)]
    fn forget_qp(&mut self, id: QpId) {
        self.verbs.qps.remove(id);
    }

    fn check_qp_options(&self, pd: PdId, options: &QpOptions) -> Result<(), Refusal> {
        let needed = match options.service {
            Service::Rc => Capabilities::empty(),
            Service::Uc => Capabilities::UNRELIABLE_CONNECTED,
            Service::Ud => Capabilities::DATAGRAMS,
        };
        if !self.verbs.profile.capabilities.contains(needed) {
            refuse!(Unsupported, "{} has no {} queue pairs", self.verbs.profile.name, options.service);
        }
        let context = self.context_of(pd)?;
        for cq in [options.send_cq, options.receive_cq] {
            if existing("completion queue", self.verbs.cqs.get(cq))?.context != context {
                refuse!(Invalid, "the completion queue belongs to another context than the protection domain");
            }
        }
        if let Some(srq) = options.srq {
            let srq = existing("shared receive queue", self.verbs.srqs.get(srq))?;
            if srq.xrc.is_some() {
                refuse!(Invalid, "an XRC shared receive queue serves only the XRC queue pairs of its domain");
            }
            if self.context_of(srq.pd)? != context {
                refuse!(Invalid, "the shared receive queue belongs to another context than the protection domain");
            }
            if options.service == Service::Uc {
                refuse!(Invalid, "only RC and UD queue pairs can use a shared receive queue");
            }
        }
        Ok(())
    }

    fn count_as_user(&mut self, pd: PdId, options: &QpOptions, change: i32) {
        let count = |users: &mut u32| *users = users.wrapping_add_signed(change);
        count(&mut self.verbs.pds[pd].users);
        count(&mut self.verbs.cqs[options.send_cq].users);
        count(&mut self.verbs.cqs[options.receive_cq].users);
        if let Some(srq) = options.srq {
            count(&mut self.verbs.srqs[srq].users);
        }
    }

    #[inline]
    pub fn query_qp(&self, id: QpId) -> Result<&Qp, Refusal> {
        existing("queue pair", self.verbs.qps.get(id))
    }

    /// Sets the attributes that `mask` selects. A refusal changes nothing.
    pub fn modify_qp(&mut self, id: QpId, new: &QpAttributes, mask: QpMask) -> Result<(), Refusal> {
        let qp = self.query_qp(id)?;
        let from = qp.state();
        let to = if mask.contains(QpMask::STATE) { new.state } else { from };
        if !matches!(to, QpState::Error | QpState::Reset) {
            self.verbs.check_present()?;
        }
        if mask.contains(QpMask::CUR_STATE) && new.assumed_state != from {
            refuse!(Invalid, "cur_qp_state is {}, but queue pair {} is in {from}", new.assumed_state, qp.number);
        }
        let ignored = qp.xrc.map_or(QpMask::empty(), XrcRole::ignores);
        match self.verbs.profile.protocol {
            Protocol::InfiniBand => check_transition(qp.service(), from, to, mask, ignored)?,
            Protocol::Iwarp => check_iwarp_transition(from, to, mask)?,
        }
        let mask = mask - ignored;
        if to == QpState::Sqd && qp.is_draining() {
            refuse!(Invalid, "queue pair {} is still draining; wait for IBV_EVENT_SQ_DRAINED", qp.number);
        }
        new.check(mask, &self.verbs.profile)?;
        if mask.contains(QpMask::AV) {
            self.check_address(&new.address)?;
        }
        self.verbs.qps[id].attributes.update(new, mask);
        self.verbs.move_to(id, to);
        self.settle();
        if from == QpState::Sqd {
            self.ring_doorbell(id);
        }
        Ok(())
    }

    pub fn destroy_qp(&mut self, id: QpId) -> Result<Delivered, Refusal> {
        self.release_qp(id, self.query_qp(id)?.options.cookie)
    }

    /// Gives up the reference that has this cookie. With its last, a queue pair is destroyed.
    pub fn release_qp(&mut self, id: QpId, cookie: u64) -> Result<Delivered, Refusal> {
        let holders = &self.query_qp(id)?.holders;
        let place = existing("queue pair", holders.iter().position(|holder| holder.reporter.cookie == cookie))?;
        let holder = if holders.len() > 1 { self.verbs.qps[id].holders.remove(place) } else { self.remove_qp(id)? };
        if let Some(xrcd) = holder.xrcd {
            self.verbs.xrc.domains[xrcd].users -= 1;
        }
        Ok(holder.reporter.close())
    }

    /// Returns its last holder.
    fn remove_qp(&mut self, id: QpId) -> Result<Holder, Refusal> {
        if let Some(group) = self.verbs.groups_of(id).first() {
            refuse!(Busy, "the queue pair is still attached to the multicast group {group}");
        }
        self.verbs.strictly(|checker, verbs| {
            checker.qp_ends(verbs, id);
            checker.count_demand(verbs, id, -1);
        });
        self.verbs.move_to(id, QpState::Reset);
        self.settle();
        let holder = self.verbs.qps[id].holders.remove(0);
        let Qp { number, xrc, pd, options, traffic, .. } = self.verbs.qps[id];
        self.forget_qp(id);
        if xrc != Some(XrcRole::Target) {
            self.count_as_user(pd, &options, -1);
        }
        self.verbs.past_traffic += traffic;
        self.verbs.notices.push(Notice::Destroyed { qp: id, number });
        self.settle();
        Ok(holder)
    }
}

/// Depths are granted exactly, so that a program that overruns them finds out here.
fn granted(mut wanted: QpCapacity, has_receives: bool) -> Result<QpCapacity, Refusal> {
    // As on mlx5, only a receive gets an SGE that was not asked for.
    wanted.max_recv_sge = wanted.max_recv_sge.max(1);
    if !has_receives {
        (wanted.max_recv_wr, wanted.max_recv_sge) = (0, 0);
    }
    wanted.check_send_limits()?;
    at_most("max_recv_wr", wanted.max_recv_wr, limits::MAX_WR)?;
    at_most("max_recv_sge", wanted.max_recv_sge, limits::MAX_SGE)?;
    Ok(wanted)
}
