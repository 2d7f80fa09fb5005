//! An id's queue pair and shared receive queue, and the completion queues that come with them.

use std::ptr;

use nicless_core::{Worker, refuse};
use nicless_verbs_sys::*;

use super::id::{Id, IdHandle, immediate};
use crate::argument::Ptr;
use crate::boundary::Result;
use crate::context::ContextHandle;
use crate::object::{Handle, Object, from_cookie};
use crate::qp::Qp;
use crate::{channel, cq, create_qp, qp, srq};

impl Object<Id> {
    pub fn context(&self) -> Result<ContextHandle> {
        self.session()?;
        if get!(self, verbs).is_null() {
            refuse!(Invalid, "the id has no device yet: bind it to one address, or take its ADDR_RESOLVED event");
        }
        Ok(self.device().context)
    }

    /// Brings `qp->state` up to date. `id->qp` is not followed: it dangles after `ibv_destroy_qp`.
    pub fn show_qp_state(&self, worker: &Worker) {
        // SAFETY: a queue pair's cookie is its structure, which is freed only after the core's
        // part has gone; its worker's lock keeps our other writers out.
        let show =
            |qp: &nicless_core::Qp| unsafe { (*from_cookie::<ibv_qp>(qp.options().cookie)).state = qp.state() as u32 };
        if let Some(qp) = worker.query_cm_id(self.id()).ok().and_then(|cm_id| cm_id.qp()) {
            let _ = worker.verbs().look_at_qp(qp, show);
        }
    }

    /// librdmacm drives whatever is in `id->qp`, and some programs set or clear that themselves.
    pub fn follow_qp_member(&self, worker: &mut Worker) -> Result<()> {
        let member: Handle<Qp> = handle!(self, qp);
        let wanted =
            member.optional().map(|_| member.of(self.device().context.session()?)).transpose()?.map(|qp| qp.id);
        if worker.query_cm_id(self.id())?.qp() != wanted {
            worker.disown_qp(self.id())?;
            wanted.map_or(Ok(()), |qp| worker.adopt_qp(self.id(), qp))?;
        }
        Ok(())
    }

    /// The caller's protection domain, or else the id's.
    fn domain(&self, given: *mut ibv_pd) -> *mut ibv_pd {
        if given.is_null() { get!(self, pd) } else { given }
    }

    /// A completion queue with a channel of its own. `<rdma/rdma_verbs.h>` relies on its context.
    fn create_cq(&self, depth: u32) -> Result<(*mut ibv_comp_channel, *mut ibv_cq)> {
        let channel = channel::create_channel(self.context()?)?;
        // SAFETY: it was just made.
        let handle = || unsafe { Handle::from_member(channel) };
        let cq = cq::create_queue(self.context()?, depth.max(1), self.public().cast(), handle(), 0);
        Ok((channel, cq.inspect_err(|_| _ = channel::destroy(handle()))?))
    }

    fn destroy_cqs(&self) {
        // A program may have put one queue or channel in both places.
        if get!(self, send_cq) == get!(self, recv_cq) {
            set!(self, send_cq = ptr::null_mut());
        }
        if get!(self, send_cq_channel) == get!(self, recv_cq_channel) {
            set!(self, send_cq_channel = ptr::null_mut());
        }
        macro_rules! destroy {
            ($($module:ident $member:ident),*) => {$(
                if !get!(self, $member).is_null() {
                    $module::destroy(handle!(self, $member));
                    set!(self, $member = ptr::null_mut());
                }
            )*};
        }
        destroy!(cq send_cq, cq recv_cq, channel send_cq_channel, channel recv_cq_channel);
    }

    /// Fills in what `init` leaves out.
    fn create_qp_and_cqs(&self, init: &mut ibv_qp_init_attr_ex) -> Result<()> {
        if init.recv_cq.is_null() && get!(self, recv_cq).is_null() {
            let (channel, cq) = self.create_cq(init.cap.max_recv_wr)?;
            set!(self, recv_cq_channel = channel);
            set!(self, recv_cq = cq);
        }
        if init.send_cq.is_null() && get!(self, send_cq).is_null() {
            let (channel, cq) = self.create_cq(init.cap.max_send_wr)?;
            set!(self, send_cq_channel = channel);
            set!(self, send_cq = cq);
        }
        for (given, own) in [(&mut init.send_cq, get!(self, send_cq)), (&mut init.recv_cq, get!(self, recv_cq))] {
            *given = if given.is_null() { own } else { *given };
        }
        if init.srq.is_null() {
            init.srq = get!(self, srq);
        }
        init.pd = self.domain(if init.comp_mask & IBV_QP_INIT_ATTR_PD == 0 { ptr::null_mut() } else { init.pd });
        init.comp_mask |= IBV_QP_INIT_ATTR_PD;
        set!(self, qp = create_qp::create_described(self.context()?, init)?);
        let adopted = self.connections().and_then(|mut worker| {
            self.follow_qp_member(&mut worker)?;
            self.show_qp_state(&worker);
            Ok(())
        });
        adopted.map(|()| set!(self, pd = init.pd))
    }

    fn create_qp(&self, init: &mut ibv_qp_init_attr_ex) -> Result<()> {
        self.context()?;
        if !get!(self, qp).is_null() {
            refuse!(Invalid, "the id has a queue pair already");
        }
        let mut completed = *init;
        self.create_qp_and_cqs(&mut completed).inspect_err(|_| self.destroy_qp())?;
        *init = completed;
        Ok(())
    }

    fn destroy_qp(&self) {
        if get!(self, qp).is_null() || qp::destroy(handle!(self, qp)) == 0 {
            self.destroy_cqs();
        }
        set!(self, qp = ptr::null_mut());
    }

    fn create_srq(&self, init: &mut ibv_srq_init_attr_ex) -> Result<()> {
        let context = self.context()?;
        if !get!(self, srq).is_null() {
            refuse!(Invalid, "the id has a shared receive queue already");
        }
        init.pd = self.domain(if init.comp_mask & IBV_SRQ_INIT_ATTR_PD == 0 { ptr::null_mut() } else { init.pd });
        init.comp_mask |= IBV_SRQ_INIT_ATTR_PD;
        set!(self, srq = srq::create_described(context, init)?);
        Ok(())
    }
}

pub extern "C" fn create_qp(id: IdHandle, pd: *mut ibv_pd, mut init: Ptr<ibv_qp_init_attr>) -> i32 {
    immediate("rdma_create_qp", &id, |id| {
        let init = init.get_mut("qp_init_attr")?;
        let ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all } = *init;
        let rest = ibv_qp_init_attr_ex { comp_mask: IBV_QP_INIT_ATTR_PD, pd, ..Default::default() };
        let mut extended = ibv_qp_init_attr_ex { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all, ..rest };
        id.create_qp(&mut extended)?;
        (init.send_cq, init.recv_cq, init.srq, init.cap) =
            (extended.send_cq, extended.recv_cq, extended.srq, extended.cap);
        Ok(())
    })
}

pub extern "C" fn create_qp_extended(id: IdHandle, mut init: Ptr<ibv_qp_init_attr_ex>) -> i32 {
    immediate("rdma_create_qp_ex", &id, |id| id.create_qp(init.get_mut("qp_init_attr")?))
}

pub extern "C" fn destroy_qp(id: IdHandle) {
    immediate("rdma_destroy_qp", &id, |id| {
        id.destroy_qp();
        Ok(())
    });
}

pub extern "C" fn create_srq(id: IdHandle, pd: *mut ibv_pd, mut init: Ptr<ibv_srq_init_attr>) -> i32 {
    immediate("rdma_create_srq", &id, |id| {
        let init = init.get_mut("attr")?;
        let ibv_srq_init_attr { srq_context, attr } = *init;
        let mut extended =
            ibv_srq_init_attr_ex { srq_context, attr, comp_mask: IBV_SRQ_INIT_ATTR_PD, pd, ..Default::default() };
        id.create_srq(&mut extended).map(|()| init.attr = extended.attr)
    })
}

pub extern "C" fn create_srq_extended(id: IdHandle, mut init: Ptr<ibv_srq_init_attr_ex>) -> i32 {
    immediate("rdma_create_srq_ex", &id, |id| id.create_srq(init.get_mut("attr")?))
}

pub extern "C" fn destroy_srq(id: IdHandle) {
    if let Some(id) = id.optional().filter(|id| !get!(id, srq).is_null()) {
        srq::destroy(handle!(id, srq));
        set!(id, srq = ptr::null_mut());
    }
}
