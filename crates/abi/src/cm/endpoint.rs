//! `rdma_create_ep` and its companions, which are sequences of calls on a synchronous id.

use std::ptr;

use nicless_core::refuse;
use nicless_verbs_sys::*;

use super::id::{self, IdHandle, eventual};
use super::{queues, route};
use crate::argument::Ptr;
use crate::boundary::control;
use crate::error::{errno, set_errno};
use crate::object::Handle;

/// Destroys an id that a failed call has made, keeping that call's `errno`.
fn abandon(id: IdHandle) -> i32 {
    let errno = errno();
    destroy(id);
    set_errno(errno);
    -1
}

/// Whether every step succeeded; the one that did not has explained itself.
fn prepare(id: &IdHandle, info: &rdma_addrinfo, pd: *mut ibv_pd, mut init: Ptr<ibv_qp_init_attr>) -> bool {
    const TIMEOUT_MS: i32 = 2000;
    // SAFETY: these are members of the caller's structure.
    let (source, peer) = unsafe { (Ptr::from_member(info.ai_src_addr), Ptr::from_member(info.ai_dst_addr)) };
    let template = init.get("qp_init_attr").ok().map(|init| ibv_qp_init_attr { qp_type: info.ai_qp_type, ..*init });
    if let Some(listener) = id.optional().filter(|_| info.ai_flags & RAI_PASSIVE != 0) {
        set!(listener, pd = pd);
        listener.template.set(template);
        return route::bind(id.again(), source) == 0;
    }
    if let Ok(init) = init.get_mut("qp_init_attr") {
        init.qp_type = info.ai_qp_type;
    }
    route::resolve_address(id.again(), source, peer, TIMEOUT_MS) == 0
        && route::resolve_route(id.again(), TIMEOUT_MS) == 0
        && (template.is_none() || queues::create_qp(id.again(), pd, init) == 0)
}

pub extern "C" fn create(
    out: Ptr<*mut rdma_cm_id>,
    info: Ptr<rdma_addrinfo>,
    pd: *mut ibv_pd,
    init: Ptr<ibv_qp_init_attr>,
) -> i32 {
    let outcome = control("rdma_create_ep", || {
        let (out, info, mut made) = (out.required("id")?, info.get("res")?, ptr::null_mut());
        // SAFETY: NULL is a valid handle, and `made` outlives the call.
        let (no_channel, place) = unsafe { (Handle::from_member(ptr::null_mut()), Ptr::from_member(&raw mut made)) };
        if id::create(no_channel, place, ptr::null_mut(), info.ai_port_space) != 0 {
            return Ok(-1);
        }
        // SAFETY: it was just made.
        let id = unsafe { IdHandle::from_member(made) };
        if !prepare(&id, info, pd, init) {
            return Ok(abandon(id));
        }
        out.store(made);
        Ok(0)
    });
    outcome.unwrap_or(-1)
}

pub extern "C-unwind" fn get_request(listener: IdHandle, out: Ptr<*mut rdma_cm_id>) -> i32 {
    let waited = eventual("rdma_get_request", &listener, |listener| {
        out.required("id")?;
        if !listener.is_synchronous() {
            refuse!(Invalid, "the listener has an event channel; take its requests with rdma_get_cm_event");
        }
        Ok(true)
    });
    let Some(listener) = listener.optional().filter(|_| waited == 0) else { return -1 };
    let event = get!(listener, event);
    // SAFETY: `eventual` has left the event there, and the event's id lives at least as long.
    let (kind, request) = unsafe { ((*event).event, IdHandle::from_member((*event).id)) };
    let Some(id) = request.optional().filter(|_| kind == RDMA_CM_EVENT_CONNECT_REQUEST) else {
        set_errno(libc::EINVAL);
        return -1;
    };
    set!(listener, event = ptr::null_mut());
    set!(id, event = event);
    if let Some(mut init) = listener.template.get() {
        // SAFETY: `init` outlives the call.
        if queues::create_qp(request.again(), get!(listener, pd), unsafe { Ptr::from_member(&raw mut init) }) != 0 {
            return abandon(request);
        }
    }
    out.store(request.raw());
    0
}

pub extern "C" fn destroy(id: IdHandle) {
    if id.optional().is_some_and(|id| !get!(id, qp).is_null()) {
        queues::destroy_qp(id.again());
    }
    queues::destroy_srq(id.again());
    id::destroy(id);
}
