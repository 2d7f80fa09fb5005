//! Creating, changing and destroying queue pairs.

use std::ptr;

use nicless_core::{QpId, QpMask, QpOptions, Service, refuse};
use nicless_verbs_sys::*;

use crate::argument::{Ptr, only_supported};
use crate::boundary::{Result, or_errno, or_null};
use crate::context::ContextHandle;
use crate::cq::Cq;
use crate::events::Acknowledged;
use crate::memory::Pd;
use crate::object::{Handle, Kind, Section};
use crate::qp_attributes::{self, capacity_from_c, capacity_to_c};
use crate::qp_ex::{self, Batch};
use crate::srq::Srq;

pub struct Qp {
    pub id: QpId,
    pub service: Service,
    /// Only an extended queue pair has one.
    pub batch: Option<Section<Batch>>,
    /// With the capacity that was granted.
    created_with: ibv_qp_init_attr,
    acknowledged: Acknowledged,
}

impl Kind for Qp {
    type Base = ibv_qp;
    type Public = ibv_qp_ex;
    const NAME: &str = "the queue pair";
}

impl AsRef<Acknowledged> for Qp {
    fn as_ref(&self) -> &Acknowledged {
        &self.acknowledged
    }
}

fn service(qp_type: u32) -> Result<Service> {
    Ok(match qp_type {
        IBV_QPT_RC => Service::Rc,
        IBV_QPT_UC => Service::Uc,
        IBV_QPT_UD => Service::Ud,
        IBV_QPT_RAW_PACKET | IBV_QPT_XRC_SEND | IBV_QPT_XRC_RECV => {
            refuse!(Unsupported, "the device has no raw packet or XRC queue pairs")
        }
        _ => refuse!(Invalid, "qp_type is {qp_type}; use IBV_QPT_RC, IBV_QPT_UC or IBV_QPT_UD"),
    })
}

/// Leaves the capacity that was granted in `init`. With `operations` the queue pair is extended.
fn create_pair(pd: &Handle<Pd>, init: &mut ibv_qp_init_attr, operations: Option<u64>) -> Result<*mut ibv_qp> {
    let (domain, service) = (pd.get()?, service(init.qp_type)?);
    let ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, qp_type, .. } = *init;
    // SAFETY: these members are in use for every type that `service` accepts.
    let (sends, receives, shared) = unsafe {
        (Handle::<Cq>::from_member(send_cq), Handle::<Cq>::from_member(recv_cq), Handle::<Srq>::from_member(srq))
    };
    only_supported(
        "send_ops_flags",
        operations.unwrap_or(0),
        qp_ex::operations(service, domain.adapter.device().capabilities),
    )?;
    domain.session()?.create(|cookie| {
        let options = QpOptions {
            service,
            send_cq: domain.sibling(&sends)?.id,
            receive_cq: domain.sibling(&receives)?.id,
            srq: if srq.is_null() { None } else { Some(domain.sibling(&shared)?.id) },
            capacity: capacity_from_c(init.cap),
            signal_all: init.sq_sig_all != 0,
            cookie,
        };
        let id = domain.adapter.create_qp(domain.id, options)?;
        let (qp_num, granted) =
            domain.adapter.lock()?.query_qp(id).map(|qp| (qp.number().get(), qp.options().capacity))?;
        init.cap = capacity_to_c(granted);
        let (context, pd, handle) = (domain.context, pd.raw(), id.index());
        let qp_base =
            ibv_qp { context, qp_context, pd, send_cq, recv_cq, srq, handle, qp_num, qp_type, ..Default::default() };
        let batch = operations.map(|operations| Section::new(Batch::new(granted, operations)));
        let private = Qp { id, service, batch, created_with: *init, acknowledged: Acknowledged::default() };
        Ok((ibv_qp_ex { qp_base, ..qp_ex::table() }, private))
    })
}

pub extern "C" fn create(pd: Handle<Pd>, mut init: Ptr<ibv_qp_init_attr>) -> *mut ibv_qp {
    or_null("ibv_create_qp", || create_pair(&pd, init.get_mut("qp_init_attr")?, None))
}

pub fn create_described(context: ContextHandle, init: &mut ibv_qp_init_attr_ex) -> Result<*mut ibv_qp> {
    const SUPPORTED: u32 = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    let mask = init.comp_mask;
    only_supported("comp_mask", mask, SUPPORTED)?;
    if mask & IBV_QP_INIT_ATTR_CREATE_FLAGS != 0 {
        only_supported("create_flags", init.create_flags, 0)?;
    }
    if mask & IBV_QP_INIT_ATTR_PD == 0 {
        refuse!(Invalid, "comp_mask lacks IBV_QP_INIT_ATTR_PD");
    }
    let operations = if mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS == 0 { None } else { Some(init.send_ops_flags) };
    // SAFETY: the mask says that `pd` is in use, and the extended structure begins as the plain one.
    let (pd, plain) = unsafe { (Handle::from_member(init.pd), &mut *ptr::from_mut(init).cast()) };
    pd.of(context.session()?)?;
    create_pair(&pd, plain, operations)
}

pub extern "C" fn create_extended(context: ContextHandle, mut init: Ptr<ibv_qp_init_attr_ex>) -> *mut ibv_qp {
    or_null("ibv_create_qp_ex", || create_described(context, init.get_mut("qp_init_attr_ex")?))
}

pub extern "C" fn modify(qp: Handle<Qp>, attr: Ptr<ibv_qp_attr>, mask: u32) -> i32 {
    or_errno("ibv_modify_qp", || {
        let (qp, mask) = (qp.get()?, QpMask::from_bits_retain(mask));
        let new = qp_attributes::from_c(attr.get("attr")?, mask)?;
        let mut nic = qp.adapter.lock()?;
        nic.modify_qp(qp.id, &new, mask)?;
        if mask.contains(QpMask::STATE) {
            // SAFETY: the structure is alive, and the adapter's lock keeps our other writers out.
            unsafe { (*qp.public()).qp_base.state = new.state as u32 };
        }
        Ok(())
    })
}

/// The mask is only a hint, so everything is answered.
pub extern "C" fn query(qp: Handle<Qp>, out: Ptr<ibv_qp_attr>, _mask: u32, init_out: Ptr<ibv_qp_init_attr>) -> i32 {
    or_errno("ibv_query_qp", || {
        let qp = qp.get()?;
        let nic = qp.adapter.lock()?;
        let attributes = qp_attributes::to_c(nic.query_qp(qp.id)?);
        out.required("attr")?.store(attributes);
        // SAFETY: the structure is alive, and the adapter's lock keeps our other writers out.
        let qp_context = unsafe {
            (*qp.public()).qp_base.state = attributes.qp_state;
            (*qp.public()).qp_base.qp_context
        };
        init_out.required("init_attr")?.store(ibv_qp_init_attr { qp_context, ..qp.created_with });
        Ok(())
    })
}

pub extern "C" fn destroy(qp: Handle<Qp>) -> i32 {
    or_errno("ibv_destroy_qp", || {
        qp.destroy(|qp| {
            let delivered = qp.adapter.lock()?.destroy_qp(qp.id)?;
            qp.acknowledged.wait_for("ibv_destroy_qp", delivered);
            Ok(())
        })
    })
}

/// No: a message's last byte lands last, but the bytes before it in any order.
pub extern "C" fn data_in_order() -> i32 {
    0
}
