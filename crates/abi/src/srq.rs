//! Shared receive queues.

use std::ffi::c_void;

use nicless_core::{SrqAttributes, SrqId, refuse};
use nicless_verbs_sys::*;

use crate::argument::{Ptr, only_supported};
use crate::boundary::{Result, or_errno, or_null};
use crate::context::ContextHandle;
use crate::events::Acknowledged;
use crate::memory::Pd;
use crate::object::{Handle, Kind};

pub struct Srq {
    pub id: SrqId,
    acknowledged: Acknowledged,
}

impl Kind for Srq {
    type Base = ibv_srq;
    type Public = ibv_srq;
    const NAME: &str = "the shared receive queue";
}

impl AsRef<Acknowledged> for Srq {
    fn as_ref(&self) -> &Acknowledged {
        &self.acknowledged
    }
}

/// Leaves the sizes that were granted in `attr`.
fn create_queue(pd: &Handle<Pd>, srq_context: *mut c_void, attr: &mut ibv_srq_attr) -> Result<*mut ibv_srq> {
    let domain = pd.get()?;
    domain.session()?.create(|cookie| {
        let mut nic = domain.adapter.lock()?;
        let id =
            nic.create_srq(domain.id, SrqAttributes { max_wr: attr.max_wr, max_sge: attr.max_sge, limit: 0 }, cookie)?;
        SrqAttributes { max_wr: attr.max_wr, max_sge: attr.max_sge, .. } = nic.query_srq(id)?;
        let public =
            ibv_srq { context: domain.context, srq_context, pd: pd.raw(), handle: id.index(), ..Default::default() };
        Ok((public, Srq { id, acknowledged: Acknowledged::default() }))
    })
}

pub extern "C" fn create(pd: Handle<Pd>, mut init: Ptr<ibv_srq_init_attr>) -> *mut ibv_srq {
    or_null("ibv_create_srq", || {
        let init = init.get_mut("srq_init_attr")?;
        create_queue(&pd, init.srq_context, &mut init.attr)
    })
}

pub fn create_described(context: ContextHandle, init: &mut ibv_srq_init_attr_ex) -> Result<*mut ibv_srq> {
    only_supported("comp_mask", init.comp_mask, IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD)?;
    if init.comp_mask & IBV_SRQ_INIT_ATTR_TYPE != 0 && init.srq_type != IBV_SRQT_BASIC {
        refuse!(Unsupported, "srq_type is {}, but the device has only IBV_SRQT_BASIC", init.srq_type);
    }
    if init.comp_mask & IBV_SRQ_INIT_ATTR_PD == 0 {
        refuse!(Invalid, "comp_mask lacks IBV_SRQ_INIT_ATTR_PD");
    }
    // SAFETY: the mask says that the member is in use.
    let pd = unsafe { Handle::from_member(init.pd) };
    pd.of(context.session()?)?;
    create_queue(&pd, init.srq_context, &mut init.attr)
}

pub extern "C" fn create_extended(context: ContextHandle, mut init: Ptr<ibv_srq_init_attr_ex>) -> *mut ibv_srq {
    or_null("ibv_create_srq_ex", || create_described(context, init.get_mut("srq_init_attr_ex")?))
}

pub extern "C" fn modify(srq: Handle<Srq>, attr: Ptr<ibv_srq_attr>, mask: u32) -> i32 {
    or_errno("ibv_modify_srq", || {
        let (srq, attr) = (srq.get()?, attr.get("srq_attr")?);
        if mask & !(IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT) != 0 {
            refuse!(Invalid, "srq_attr_mask {mask:#x} has bits other than IBV_SRQ_MAX_WR and IBV_SRQ_LIMIT");
        }
        let chosen = |bit, value| (mask & bit != 0).then_some(value);
        srq.adapter.lock()?.modify_srq(
            srq.id,
            chosen(IBV_SRQ_MAX_WR, attr.max_wr),
            chosen(IBV_SRQ_LIMIT, attr.srq_limit),
        )
    })
}

pub extern "C" fn query(srq: Handle<Srq>, out: Ptr<ibv_srq_attr>) -> i32 {
    or_errno("ibv_query_srq", || {
        let srq = srq.get()?;
        let SrqAttributes { max_wr, max_sge, limit } = srq.adapter.lock()?.query_srq(srq.id)?;
        out.required("srq_attr")?.store(ibv_srq_attr { max_wr, max_sge, srq_limit: limit });
        Ok(())
    })
}

pub extern "C" fn destroy(srq: Handle<Srq>) -> i32 {
    or_errno("ibv_destroy_srq", || {
        srq.destroy(|srq| {
            let delivered = srq.adapter.lock()?.destroy_srq(srq.id)?;
            srq.acknowledged.wait_for("ibv_destroy_srq", delivered);
            Ok(())
        })
    })
}
